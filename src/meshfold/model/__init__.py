"""`shard_input`: run a whole model on a sharded input."""
