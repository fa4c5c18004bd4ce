"""Spectral layers send only the modes that they keep."""

import pytest
import torch
from support import LATE_OBSERVERS, S
from torch import fft
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from whole_models import compared


def corners(x):
    modes = fft.rfft2(x, norm="ortho")
    kept = torch.zeros_like(modes)
    weights = torch.arange(9.0).view(3, 3).to(modes.dtype) * (1 + 2j) / 9
    for rows in slice(4), slice(-4, None):
        kept[:, :, rows, :5] = torch.einsum("bixy,io->boxy", modes[:, :, rows, :5], weights)
    return fft.irfft2(kept, s=x.shape[-2:], norm="ortho")


def centred(x):
    modes = fft.fftshift(fft.fftn(x, dim=(2, 3), norm="forward"), dim=(2, 3))
    kept = torch.zeros(modes.shape, dtype=modes.dtype)
    kept[..., 30:37, 20:26] = modes[..., 30:37, 20:26].conj() * 2
    return fft.ifftn(fft.ifftshift(kept, dim=(2, 3)), dim=(2, 3), norm="forward").real


def along_one_dim(x):
    modes = fft.rfft(x, dim=2)
    kept = modes.new_zeros(modes.shape)
    kept[:, :, :2] = torch.view_as_complex(torch.view_as_real(modes[:, :, :2]) + 1)
    return fft.irfft(kept, 2 * x.shape[2], 2)


def written_through_a_view(x):
    modes = fft.rfft2(x)
    low = modes[..., :4, :4]
    before = low * 1
    low.mul_(2)
    return fft.irfft2(modes) * before.abs().mean().tanh()


class Negated(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: -x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def field():
    return torch.randn(1, 3, 67, 48, dtype=torch.float64)


@pytest.mark.parametrize(
    ("layer", "dim"),
    [(corners, 2), (corners, 3), (along_one_dim, 2), (lambda x: checkpoint(corners, x, use_reentrant=False), 2)],
)
def test_only_the_kept_modes_are_sent(gloo, layer, dim):
    found = compared(gloo, layer, x := field(), dims={0: dim})
    assert found.placements == (S(dim),) and found.sent < 0.15 * x.nbytes


def test_centred_modes_on_two_mesh_dims(gloo):
    found = compared(gloo, centred, x := field(), dims={0: 2}, mesh=(2, 2))
    assert found.placements == (S(2), S(2)) and found.sent < 0.15 * x.nbytes


@pytest.mark.parametrize(
    "layer", [written_through_a_view, fft.rfft2, lambda x: Negated.apply(fft.rfft2(x)[..., :3, :3])]
)
def test_any_other_use_runs_the_whole_transform(gloo, layer):
    compared(gloo, lambda x: layer(x / 99), field(), dims={0: 2})


def test_a_hook_on_a_spectrum_runs_or_is_refused(gloo):
    def layer(x):
        modes = fft.rfft2(x / 99)
        low, high = modes[..., :4, :4], modes[..., -4:, :4]
        used = low * 2
        if isinstance(x, DTensor):
            for each in modes, low:
                with pytest.raises(RuntimeError, match="retain_grad must come before other uses"):
                    each.retain_grad()
        high.register_hook(lambda gradient: 3 * gradient)
        return used + high

    compared(gloo, layer, field(), dims={0: 2})


@pytest.mark.parametrize("observer", LATE_OBSERVERS)
def test_a_spectrum_that_a_gradient_goes_round_is_refused_even_once_it_is_stored(gloo, observer):
    def layer(x):
        modes = fft.rfft2(x / 99)
        low = modes[..., :4, :4]
        result = low * 2 + modes.cumsum(-1)[..., :4, :4] + low.cumsum(-1)
        for each in (modes, low) if isinstance(x, DTensor) else ():
            with pytest.raises(RuntimeError, match="must come before other uses"):
                LATE_OBSERVERS[observer](each, result.abs().sum())
        return result

    compared(gloo, layer, field(), dims={0: 2})
