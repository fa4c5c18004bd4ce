"""The linear recurrences step by step, as their papers define them, and operands for them."""

import torch
import torch.nn.functional as F


def _stepped(step, state, length, ids, return_state):
    outputs = []
    for t in range(length):
        if ids is not None and t:
            state = state * (ids[:, t] == ids[:, t - 1]).view(-1, *[1] * (state.ndim - 1))
        output, state = step(t, state)
        outputs.append(output)
    return (torch.stack(outputs, 1), state) if return_state else torch.stack(outputs, 1)


def _by_head(x, heads):
    return x.repeat_interleave(heads // x.shape[2], 2)


def gated_delta_rule(
    q, k, v, g, beta, *, scale=None, normalize=False, initial_state=None, document_ids=None, return_state=False
):
    (batch, length, heads, values), keys = v.shape, k.shape[3]
    q, k = (_by_head(x / (x.square().sum(3, keepdim=True) + 1e-6).sqrt() if normalize else x, heads) for x in (q, k))
    g = g if g.ndim == 4 else g[..., None]

    def step(t, state):
        state = state * g[:, t, :, :, None].exp()
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        return torch.einsum("bhk,bhkv->bhv", q[:, t], state) * (scale or keys**-0.5), state

    first = v.new_zeros(batch, heads, keys, values) if initial_state is None else initial_state
    return _stepped(step, first, length, document_ids, return_state)


def mamba2_scan(x, dt, A, B, C, *, initial_state=None, document_ids=None, return_state=False):
    B, C = _by_head(B, x.shape[2]), _by_head(C, x.shape[2])

    def step(t, state):
        state = state * (dt[:, t] * A).exp()[..., None, None] + torch.einsum(
            "bh,bhp,bhn->bhpn", dt[:, t], x[:, t], B[:, t]
        )
        return torch.einsum("bhpn,bhn->bhp", state, C[:, t]), state

    first = x.new_zeros(len(x), *x.shape[2:], B.shape[3]) if initial_state is None else initial_state
    return _stepped(step, first, x.shape[1], document_ids, return_state)


def selective_scan(x, dt, A, B, C, *, initial_state=None, document_ids=None, return_state=False):
    def step(t, state):
        state = state * (dt[:, t, :, None] * A).exp() + (dt[:, t] * x[:, t])[..., None] * B[:, t, None]
        return torch.einsum("bdn,bn->bd", state, C[:, t]), state

    first = x.new_zeros(len(x), *A.shape) if initial_state is None else initial_state
    return _stepped(step, first, x.shape[1], document_ids, return_state)


def operands(kind, length, heads=4, groups=2, dtype=torch.float64):
    """The name of the op, its five tensors, and an initial state. Decays are slow, so that states reach far."""

    def normal(*shape):
        return torch.randn(2, length, *shape, dtype=torch.float64)

    if kind.startswith("delta"):
        gate = -normal(heads, *[3] * (kind == "delta_by_channel")).sigmoid() / 8
        keys = F.normalize(normal(groups, 3), dim=3)
        name, state = "gated_delta_rule", (heads, 3, 2)
        tensors = normal(groups, 3), keys, normal(heads, 2), gate, normal(heads).sigmoid() / 4
    elif kind == "mamba2":
        name, state = "mamba2_scan", (heads, 2, 3)
        tensors = (
            normal(heads, 2),
            normal(heads).sigmoid(),
            -torch.rand(heads) / 8,
            normal(groups, 3),
            normal(groups, 3),
        )
    else:
        name, state = "selective_scan", (heads, 3)
        tensors = normal(heads), normal(heads).sigmoid(), -torch.rand(heads, 3) / 8, normal(3), normal(3)
    *tensors, state = (x.to(dtype).requires_grad_() for x in (*tensors, torch.randn(2, *state)))
    return name, tensors, state


def documents(length):
    """Some start within a shard, some at its edge, and some span several."""
    place = torch.arange(length)
    return torch.stack([(place >= length // 2).long() + (place >= length - 2), (place == 1).long()])
