"""The calls that make a formula inside `shard_input`, and those that use one without storing it."""
