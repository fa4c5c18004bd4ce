"""Processes that start at once, because they are forked from a server that has imported PyTorch and meshfold.

A new interpreter spends five seconds on those imports. Only tests of importing, or of the launcher itself, need one.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch.distributed.launcher.api import elastic_launch

from meshfold.tools import launch

FORKING = multiprocessing.get_context("forkserver")
FORKING.set_forkserver_preload(
    ["meshfold.cli", "torch.distributed.fsdp", "transformers.models.llama.modeling_llama", "pytest", "cloudpickle"]
)


def _interpret(*arguments):
    """What `python ARGUMENTS` does."""
    torch.set_num_threads(1)  # A fork has no thread pool yet, and threads that start together would race to make it.
    first, *rest = arguments[1:] if arguments[0] == "-u" else arguments
    sys.argv = rest if first == "-m" else [first, *rest[first == "-c" :]]
    try:
        if first == "-m":
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        elif first == "-c":
            sys.modules["__main__"] = main = type(sys)("__main__")
            exec(rest[0], vars(main))
        else:
            sys.path.insert(0, str(Path(first).parent))
            runpy.run_path(first, run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    finally:
        sys.stdout.flush()


def _launcher_that_forks(config, executable):
    return elastic_launch(replace(config, start_method="fork"), _interpret)


def _start(arguments, folder, cwd, environment):
    os.setpgid(0, 0)  # so that its own children can be ended with it
    gc.freeze()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(os.open(folder / str(stream), os.O_WRONLY | os.O_APPEND), stream)
    launch.elastic_launch = _launcher_that_forks
    _interpret(*arguments)


def python(*arguments, cwd=".", env=(), timeout=240):
    """Like `subprocess.run([sys.executable, *arguments])` with the output as text. `env` has further variables.

    The ranks that `meshfold run`, `demo` or `bench` start are forked too.
    """
    arguments = [*map(str, arguments)]
    with tempfile.TemporaryDirectory() as name:
        outputs = [Path(name, "1"), Path(name, "2")]
        for each in outputs:
            each.touch()
        process = FORKING.Process(
            target=_start, args=(arguments, Path(name), Path(cwd).resolve(), os.environ | dict(env))
        )
        process.start()
        try:
            process.join(timeout)
            status = process.exitcode
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        stdout, stderr = (each.read_text() for each in outputs)
    assert status is not None, f"python {' '.join(arguments)} did not end in {timeout} s\n{stderr}"
    return subprocess.CompletedProcess(arguments, status, stdout, stderr)


def output_of(*arguments, **options):
    """What a `python` that must succeed has printed."""
    done = python(*arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
