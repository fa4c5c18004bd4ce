"""Random numbers inside fused functions."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from forms import transposing
from support import R, S, on

import meshfold
from meshfold.kernel.targets.cpu.toolchain import find_compiler
from meshfold.kernel.targets.cuda.driver import compile_cubin
from meshfold.kernel.targets.printing import headers
from meshfold.tools.shards import distribute

# Counter, key and result, from the known-answer file of D. E. Shaw Research's Random123.
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]


def philox(*words):
    entry = 'extern "C" void run(u32* x) { *(Words*)x = philox_words(*(Words*)x, x[4], x[5]); }'
    words = (ctypes.c_uint32 * 6)(*words)
    find_compiler().load(f"#define INLINE static inline\n{headers('scalars.h')}{entry}").run(words)
    return words[:4]


@pytest.mark.parametrize("line", KNOWN_ANSWERS)
def test_philox_gives_the_published_answers(line):
    words = [int(word, 16) for word in line.split()]
    assert philox(*words[:6]) == words[6:]


def noisy(x, y):
    return torch.rand_like(x) + 0 * y


def test_values_depend_on_the_logical_index_alone():
    x = torch.zeros(7, 31)
    seed = int(torch.randint(2**63 - 1, (), generator=torch.manual_seed(1)))
    wanted = torch.tensor([philox(n, 0, 0, 0, seed, seed >> 32)[0] % 2**24 / 2**24 for n in range(x.numel())]).view(
        7, 31
    )
    for target, schedule, given in (
        ("cpu", None, x),
        ("cpu", None, x.T.contiguous().T),
        ("cuda-emulator", transposing("t0"), x.T.contiguous().T),
    ):
        torch.manual_seed(1)
        assert torch.equal(meshfold.fuse(noisy, target=target, schedule=schedule)(given, given), wanted)
    assert all(compile_cubin(meshfold.fuse(noisy, target="cuda").source(x, x), each) for each in (80, 90))


def test_distributions():
    def draw(x):
        return (
            torch.rand(x.shape),
            torch.randn_like(x),
            torch.empty_like(x).uniform_(2, 4),
            F.dropout(x, 0.25),
            torch.rand_like(x.bfloat16()),
        )

    fused = meshfold.fuse(draw)
    first, again = fused(torch.ones(200_000)), fused(torch.ones(200_000))
    for x, mean, variance in zip(first, (0.5, 0, 3, 1, 0.498), (1 / 12, 1, 1 / 3, 1 / 3, 1 / 12), strict=True):
        assert (x.float().mean().item(), x.float().var().item()) == pytest.approx((mean, variance), abs=0.012)
    assert first[4].max() < 1
    assert (torch.corrcoef(torch.stack([*first[:4], *again[:4]])) - torch.eye(8)).abs().max() < 0.012


def test_the_backward_draws_the_same_mask():
    x = torch.ones(999, requires_grad=True)
    y = meshfold.fuse(F.dropout)(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_a_mesh_draws_what_its_first_rank_would_alone(gloo):
    def job(mesh):
        torch.manual_seed(mesh.get_rank())
        return meshfold.fuse(torch.rand_like)(distribute(torch.zeros(5, 7), mesh, [R, S(1)])).full_tensor()

    wanted = meshfold.fuse(torch.rand_like)(torch.zeros(5, 7))
    assert all(torch.equal(each, wanted) for each in on(gloo, (2, 2), job))
