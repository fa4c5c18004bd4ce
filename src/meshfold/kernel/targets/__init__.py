"""From instructions to a kernel that runs, for each kind of processor."""
