"""The functions through which transformers' hybrid models run their recurrences and causal convolutions.

Each model's file has its own copies, which call fla, mamba_ssm or causal_conv1d where those are installed. The handlers
here get that copy first, and then its arguments under transformers' names.
"""

import math
import sys
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from meshfold import ops
from meshfold.adapters.kernels import scans
from meshfold.adapters.kernels.packing import document_ids
from meshfold.extend.interception import Handler, Stock
from meshfold.extend.rules import ruled

_CONVOLUTION = ruled(
    "causal_conv1d_fn",
    "x: batch time channel, weight: channel tap, bias: channel, ids: batch time -> batch time channel",
    whole="tap",
    halo={"time": lambda *, weight, dilation, **_: ((weight.shape[1] - 1) * dilation, 0)},
)
_CONVOLUTION_STEP = ruled(
    "causal_conv1d_update",
    "x: batch channel time, state: batch channel past, weight: channel tap, bias: channel -> batch channel time",
    whole="time past tap",
    writes="state",
)
_STATE_STEP = ruled(
    "selective_state_update",
    "state: batch channel n, x: batch channel, dt: batch channel, A: channel n, B: batch n, C: batch n, "
    "D: channel, dt_bias: channel, z: batch channel -> batch channel",
    whole="n",
    writes="state",
)
_STATE_STEP_BY_HEAD = ruled(
    "selective_state_update",
    "state: batch head p n, x: batch head p, dt: batch head p, A: head p n, B: batch group n, C: batch group n, "
    "D: head p, dt_bias: head p, z: batch head p -> batch head p",
    whole="head group p n",
    writes="state",
)
_EACH_DOCUMENT = ruled(
    "a delta rule with a state for each packed document",
    "query: batch time group key, key: batch time group key, value: batch time head value, gate: batch time head ..., "
    "beta: batch time head, initial_state: document head key value, cu_seqlens: end "
    "-> batch time head value, document head key value",
    whole="batch time group head key value document end ...",
)


def _convolved(stock: Stock, x: Tensor, weight: Tensor, bias: Any, ids: Any, activation: Any, dilation: int) -> Tensor:
    """On one rank's `[batch, time, channel]`. With the channels last in memory, the kernel can take documents."""
    options: dict[str, Any] = {"activation": activation} | ({"dilation": dilation} if dilation != 1 else {})
    if ids is None:
        return stock(x.mT, weight, bias, **options).mT  # type: ignore[no-any-return]
    if x.device.type in scans.DEVICES and "causal_conv1d" in sys.modules and dilation == 1:
        return stock(x.contiguous().mT, weight, bias, seq_idx=ids.contiguous(), **options).mT  # type: ignore[no-any-return]
    from transformers.activations import ACT2FN

    total, length = x * weight[:, -1], x.shape[1]
    for tap, back in enumerate(range(dilation, min(weight.shape[1] * dilation, length), dilation), 2):
        earlier = x[:, :-back] * (ids[:, back:] == ids[:, :-back])[..., None]
        total = total + F.pad(earlier * weight[:, -tap], (0, 0, back, 0))
    total = total if bias is None else total + bias
    return (total if activation is None else ACT2FN[activation](total)).to(x.dtype)


def _convolution(
    stock: Stock,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    seq_idx: Tensor | None = None,
    **_: Any,
) -> Any:
    operands = {"x": hidden_states.transpose(1, 2), "weight": weight, "bias": bias, "ids": seq_idx}
    found = _CONVOLUTION.run(partial(_convolved, stock), **operands, activation=activation, dilation=dilation)
    return found.transpose(1, 2)


def _convolution_step(
    stock: Stock, hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Any = None, activation: Any = None
) -> Any:
    def step(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        return stock(x, state, weight, bias, activation=activation)

    return _CONVOLUTION_STEP.run(step, x=hidden_states, state=conv_state, weight=weight, bias=bias)


def _delta_rule(
    stock: Stock,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **_: Any,
) -> Any:
    has_documents = cu_seqlens is not None and len(cu_seqlens) > 2
    if has_documents and (output_final_state or initial_state is not None):
        # A cache gets a state for each document, and the fold has only the last one's.
        def each(query: Tensor, key: Tensor, value: Tensor, gate: Tensor, **others: Any) -> Any:
            options = {"output_final_state": output_final_state, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
            return stock(query, key, value, g=gate, **others, **options)

        tensors = {"query": query, "key": key, "value": value, "gate": g, "beta": beta}
        return _EACH_DOCUMENT.run(each, **tensors, initial_state=initial_state, cu_seqlens=cu_seqlens)
    found = ops.gated_delta_rule(
        query,
        key,
        value,
        g,
        beta,
        normalize=use_qk_l2norm_in_kernel,
        initial_state=initial_state,
        document_ids=document_ids(cu_seqlens, query.shape[1]) if cu_seqlens is not None and has_documents else None,
        return_state=output_final_state,
    )
    return found if output_final_state else (found, None)


def _skipped_and_gated(y: Tensor, x: Tensor, skip: Tensor | None, gate: Tensor | None) -> Tensor:
    y = y if skip is None else y + x * skip
    return (y if gate is None else y * F.silu(gate)).to(x.dtype)


def _mamba2_scan(
    stock: Stock,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    z: Tensor | None = None,
    seq_idx: Tensor | None = None,
    **_: Any,
) -> Any:
    dt = dt.float() if dt_bias is None else dt.float() + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    options: Any = {"initial_state": initial_states, "document_ids": seq_idx, "return_state": return_final_states}
    found = ops.mamba2_scan(hidden_states, dt, A, B, C, **options)
    skip = None if D is None else D.view(len(D), -1)
    y = _skipped_and_gated(found[0] if return_final_states else found, hidden_states, skip, z)
    return (y, found[1]) if return_final_states else y


def _selective_scan(
    stock: Stock,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **_: Any,
) -> Any:
    x, dt, B, C = (each.transpose(1, 2) for each in (hidden_states, dt, B, C))
    dt = dt if delta_bias is None else dt + delta_bias.to(dt.dtype)
    found = ops.selective_scan(x, F.softplus(dt) if delta_softplus else dt, A, B, C, return_state=return_last_state)
    y = _skipped_and_gated(found[0] if return_last_state else found, x, D, None if z is None else z.transpose(1, 2))
    return (y.transpose(1, 2), found[1]) if return_last_state else y.transpose(1, 2)


def _state_step(
    stock: Stock,
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **_: Any,
) -> Any:
    def step(state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Any, **others: Any) -> Any:
        return stock(state, x, dt, A, B, C, D, dt_softplus=dt_softplus, **others)

    rule = _STATE_STEP if state.ndim == 3 else _STATE_STEP_BY_HEAD
    return rule.run(step, state=state, x=hidden_states, dt=dt, A=A, B=B, C=C, D=D, dt_bias=dt_bias, z=z)


def _whole_layer(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """One kernel for a layer has no place for the ranks to meet. Given None, the model takes the steps one by one."""


FUNCTIONS: dict[str, Handler] = {
    "causal_conv1d_fn": _convolution,
    "causal_conv1d_update": _convolution_step,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "torch_recurrent_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "recurrent_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2_scan,
    "mamba_selective_scan": _selective_scan,
    "mamba2_selective_state_update": _state_step,
    "mamba_selective_state_update": _state_step,
    "mamba2_split_conv1d_scan_combined": _whole_layer,
    "mamba_inner_fn": _whole_layer,
}
