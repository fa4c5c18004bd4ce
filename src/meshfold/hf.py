"""For models and trainers of the transformers library."""

from meshfold.adapters import generation  # noqa: F401 (`shard_input` then wraps `generate` too)
from meshfold.adapters.logits import shard_logits
from meshfold.adapters.trainer.wrap import shard_input

__all__ = ["shard_input", "shard_logits"]
