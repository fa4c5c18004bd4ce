"""For models and trainers of the transformers library."""

from meshfold.adapters.logits import shard_logits

__all__ = ["shard_logits"]
