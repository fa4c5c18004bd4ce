"""With `low_memory`, calls that treat each row by itself are written down, and then run a block of rows at a time.

    hidden = silu(gate(x)) * up(x)  # deferred: a product that is wider than its input starts a formula
    y = down(hidden)                # deferred too
    y.cumsum(1)                     # mixes rows, so `y` is computed in blocks, and `hidden` never exists whole

The model's Python code runs once, as written, and nothing here knows of modules.
"""

from meshfold.model.rows import experts, respellings, views  # noqa: F401 (they add their calls to tables)
