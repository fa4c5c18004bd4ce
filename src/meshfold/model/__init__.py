"""`shard_input`: run a whole model on a sharded input."""

from meshfold.model import rows  # noqa: F401 (it adds its calls to the scope's table)
