"""The automatic GPU schedules: what they compute in the emulator, and what NVIDIA's compiler makes of them."""

import pytest
import torch
from sass import count, disassembled
from support import exhaustive_except

import meshfold
from meshfold.folds import LogSumExp
from meshfold.kernel import EmulatorError
from meshfold.kernel.targets.cuda import launch
from meshfold.ops.losses.classes import _label_gradient
from meshfold.ops.reduce.base import local_state

BFLOAT = torch.bfloat16
MOST_INSTRUCTIONS = 20  # for each element


def softmax(x):
    return x.softmax(1)


def rms_norm(x, weight):
    return (x.float() * torch.rsqrt(x.float().square().mean(1, keepdim=True) + 1e-6) * weight).to(x.dtype)


def loss_forward(x):
    return local_state.__wrapped__(x, LogSumExp(x.dtype), (1,))


def loss_backward(x, peak, log_total, slope, label, at_label):
    return _label_gradient.__wrapped__(x, peak, log_total, slope, label, at_label, None, None, 1)


def machine_code(function, length):
    x, rows = torch.empty(1024, length, dtype=BFLOAT), [torch.empty(1024, 1) for _ in range(5)]
    others = {rms_norm: [x[0]], loss_backward: [*rows[:3], rows[3].long(), rows[4]]}.get(function, [])
    return disassembled(meshfold.fuse(function, target="cuda").source(x, *others))


def assert_wide_and_unspilled(code):
    assert not count(code.instructions, r"\b(LDL|STL)\b")
    assert not count(code.instructions, r"\b(LDG|STG)\.E\.(U16|64)")


@pytest.mark.parametrize("length", exhaustive_except([4096, 12288, 16384], 12288))
@pytest.mark.parametrize("function", [softmax, rms_norm, loss_forward, loss_backward])
def test_a_row_in_registers_is_read_once_with_few_instructions(function, length):
    """There is no loop, so this counts the whole kernel, with its addresses and its merge."""
    code, vectors = machine_code(function, length), 4 if length == 4096 or function is loss_backward else 8
    assert_wide_and_unspilled(code)
    assert count(code.instructions, r"LDG\.E\.128") == vectors * (2 if function is rms_norm else 1)
    stores = 0 if function is loss_forward else vectors
    assert count(code.instructions, r"STG\.E\.128") * 4 == stores * 4 == count(code.instructions, r"F2FP\.BF16")
    assert not code.loops and len(code.instructions) <= MOST_INSTRUCTIONS * 8 * vectors


@pytest.mark.parametrize("function", exhaustive_except([softmax, rms_norm, loss_forward], softmax))
def test_the_loops_over_a_long_row_have_few_instructions_and_test_no_bounds(function):
    code = machine_code(function, 131072)
    assert_wide_and_unspilled(code)
    whole_tiles = code.loops[::2]  # each is followed by one for the ragged end
    per_element = [len(loop) / 8 / (count(loop, r"STG\.E\.128") or count(loop, r"LDG\.E\.128")) for loop in whole_tiles]
    assert len(whole_tiles) == (1 if function is loss_forward else 2) and sum(per_element) <= MOST_INSTRUCTIONS
    assert all(count(loop, r"@.*(LDG|STG)") == 0 and count(loop, r"ISETP.*\.EX") == 0 for loop in whole_tiles)
    assert all(count(loop, r"\bBRA\b") <= 3 for loop in whole_tiles)  # the loop's own, and whether a tile is the first


def test_a_row_in_shared_memory_is_read_once_while_the_first_pass_runs():
    code = machine_code(softmax, 32768)
    assert_wide_and_unspilled(code)
    assert count(code.instructions, r"LDGSTS\.E\.BYPASS\.128") and not count(code.instructions, r"\bLDG\.")
    waiting = next(loop for loop in code.loops if count(loop, "MUFU.EX2"))
    assert count(waiting, r"DEPBAR\.LE SB0, 0x[1-9]")  # for its own tile, and not for all


def everything(x, other):
    return x.softmax(1), x.var(1), x.argmax(1), (x * other).sum(1), x.amin(0), x.exp() * other[:, :1]


ROWS = {
    "registers": (BFLOAT, 1024),
    "registers, ragged": (BFLOAT, 1000),
    "shared memory": (BFLOAT, 18_440),
    "odd length": (BFLOAT, 18_441),
    "loops": (BFLOAT, 50_008),
    "float16": (torch.float16, 1034),
    "float32": (torch.float32, 9004),
}


@pytest.mark.parametrize("name", exhaustive_except(ROWS, "registers, ragged", "shared memory", "loops"))
def test_each_form_in_the_emulator(name):
    dtype, length = ROWS[name]
    x, other = torch.randn(2, 3, length).to(dtype)
    x[1, : length // 2] = -torch.inf
    got = meshfold.fuse(everything, target="cuda-emulator")(x, other)
    for found, exact in zip(got, everything(x.double(), other.double()), strict=True):
        torch.testing.assert_close(found, exact.to(found.dtype), rtol=1e-2, atol=1e-7, equal_nan=True)


def test_an_input_at_an_odd_address_is_copied(monkeypatch):
    x, fused = torch.randn(4, 520).to(BFLOAT)[:, 3:515], meshfold.fuse(softmax, target="cuda-emulator")
    torch.testing.assert_close(fused(x), softmax(x))
    monkeypatch.setattr(launch, "_aligned", lambda x: x)
    with pytest.raises(EmulatorError, match="not aligned"):
        fused(x)


def test_indices_are_64_bits_wide_only_if_they_must_be():
    def source(rows, length):
        return meshfold.fuse(softmax, target="cuda").source(torch.empty(rows, length, dtype=BFLOAT, device="meta"))

    assert "i32 size1" in source(1 << 20, 1 << 17) and "i64 size1" in source(2, 1 << 31)
