"""Keep the logits of a tensor-parallel transformers model sharded by vocabulary."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from meshfold._options import Options
from meshfold.adapters.generation import plain_between_calls
from meshfold.dtensor import patches
from meshfold.ops.order.sampling import nucleus

Model = TypeVar("Model", bound=nn.Module)


def _plain_if_whole(x: DTensor) -> Tensor:
    return x.full_tensor() if all(each.is_replicate() or each.is_partial() for each in x.placements) else x


def _generate(model: nn.Module, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with plain_between_calls(model):
        return generate(*args, **kwargs)


def _top_p(warper: Any, ids: Tensor, scores: Tensor) -> Any:
    if not isinstance(scores, DTensor):
        return warper(ids, scores)
    kept = nucleus(scores, warper.top_p)
    if warper.min_tokens_to_keep > 1:
        kept = kept | (scores >= scores.topk(warper.min_tokens_to_keep).values[..., -1:])
    return scores.masked_fill(~kept, warper.filter_value)


def _processors(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Top-p would sort the vocabulary, which sends more than a gather."""
    from transformers import TopPLogitsWarper

    found = stock(*args, **kwargs)
    for n, each in enumerate(found):
        if type(each) is TopPLogitsWarper:
            found[n] = functools.partial(_top_p, each)
    return found


def _logits(head: Any, hidden: Tensor) -> Tensor:
    return F.linear(hidden, head.weight, head.bias)


def _with_plain_loss(model: nn.Module, args: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(_plain_if_whole(x) if isinstance(x, DTensor) else x for x in output)
    if isinstance(getattr(output, "loss", None), DTensor):
        output.loss = _plain_if_whole(output.loss)
    return output


def shard_logits(model: Model) -> Model:
    """Keep the logits of a tensor-parallel model sharded by vocabulary, in training and in `generate`.

    They become DTensors, and the loss and generated tokens stay plain. This enables meshfold with `replicate_plain`.
    """
    own: Any = model
    head = own.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if not (isinstance(head, nn.Linear) and Shard(0) in getattr(head.weight, "placements", ())):
        raise ValueError('shard_logits needs a model whose head is sharded by vocabulary, as by tp_plan="auto"')
    patches.switch(replace(patches.chosen() or Options(), replicate_plain=True), patches.serves_models())
    if getattr(head.forward, "func", None) is not _logits:
        head.forward = functools.partial(_logits, head)  # type: ignore[method-assign]
        model.register_forward_hook(_with_plain_loss)
        if hasattr(model, "generate"):
            own.generate = functools.partial(_generate, model, own.generate)
            own._get_logits_processor = functools.partial(_processors, own._get_logits_processor)
    return model
