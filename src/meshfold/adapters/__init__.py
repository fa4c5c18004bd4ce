"""The only code that knows the kernels and trainers of other libraries by name."""

from meshfold.adapters import kernels  # noqa: F401 (it adds its step to those of shard_input)
