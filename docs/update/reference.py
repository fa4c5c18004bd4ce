"""Rewrite reference.md from the docstrings of all public names. With --check, only say whether it is current."""

import inspect
import re
import sys
from pathlib import Path

import meshfold

HEAD = """# Reference

Every public name. `python docs/update/reference.py` makes this page from their docstrings."""


def signature(name, thing):
    """Without annotations, which differ between versions of Python and PyTorch."""
    if isinstance(thing, type) and issubclass(thing, BaseException):
        return f"class {name}({thing.__base__.__name__})"
    found = inspect.signature(thing)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return f"{name}{found.replace(parameters=bare, return_annotation=found.empty)}"


def text(thing):
    """A line that starts with an argument's name becomes an item of a list."""
    if not (found := inspect.getdoc(thing)):
        sys.exit(f"{thing.__qualname__} is public, and has no docstring")
    return re.sub(r"^    (?=\S)", "  ", re.sub(r"^(\w+): ", r"- `\1`: ", found, flags=re.M), flags=re.M)


def entries(module):
    for name in module.__all__:
        thing, full_name = getattr(module, name), f"{module.__name__}.{name}"
        if callable(thing):
            yield f"### `{full_name}`\n\n`{signature(name, thing)}`\n\n{text(thing)}"
        if thing is meshfold.kernel.Schedule:
            methods = (each for each in vars(thing).items() if callable(each[1]) and not each[0].startswith("_"))
            yield from (f"`Schedule.{signature(own, method)}`\n\n{text(method)}" for own, method in methods)


modules = meshfold, meshfold.ops, meshfold.hf, meshfold.kernel
parts = [part for module in modules for part in (f"## {module.__name__}", *entries(module))]
page, updated = Path(__file__).parents[1] / "reference.md", "\n\n".join([HEAD, *parts]) + "\n"
if "--check" not in sys.argv:
    page.write_text(updated)
elif updated != page.read_text():
    sys.exit("docs/reference.md is out of date: run `python docs/update/reference.py`")
