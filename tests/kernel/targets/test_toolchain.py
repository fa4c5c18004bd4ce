"""Compilers, processors and the disk cache."""

import ctypes
import os
import shutil
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from core_cases import CORE
from forms import pipeline_of
from processes import output_of
from support import R, S, agree

import meshfold
from meshfold.kernel.targets.cpu import launch, toolchain

SOURCE = 'extern "C" int answer() { return 42; }'


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """The real compiler, behind a script that adds a line to `calls` each time."""
    script = tmp_path / "c++"
    script.write_text(f'#!/bin/sh\necho >> {tmp_path}/calls\nexec {toolchain.find_compiler().command[0]} "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setenv("MESHFOLD_CACHE_DIR", str(tmp_path / "cache"))
    return toolchain.find_compiler()


def compiles(tmp_path):
    return len((tmp_path / "calls").read_text())


def test_many_at_once_compile_once(compiler, tmp_path):
    with ThreadPoolExecutor(8) as pool:  # the lock is on a file, so threads contend for it as ranks do
        answers = list(pool.map(lambda _: compiler.load(SOURCE).answer(), range(8)))
    assert (answers, compiles(tmp_path)) == ([42] * 8, 1)


def test_source_and_compiler_are_in_the_key(compiler, tmp_path):
    assert compiler.load(SOURCE).answer() == 42
    assert compiler.load(SOURCE.replace("42", "7")).answer() == 7
    toolchain.Compiler(compiler.command, "another processor").load(SOURCE)
    assert compiles(tmp_path) == 3


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:5000], lambda data: data[::-1]])
def test_a_corrupt_entry_is_replaced(compiler, tmp_path, monkeypatch, damage):
    with monkeypatch.context() as unloaded:
        unloaded.setattr(ctypes, "CDLL", str)
        library = Path(compiler.load(SOURCE))
    library.write_bytes(damage(library.read_bytes()))
    assert [compiler.load(SOURCE).answer() for _ in range(2)] == [42, 42]
    assert compiles(tmp_path) == 2


def test_a_folder_that_cannot_be_written(compiler, tmp_path, monkeypatch):
    compiler.load(SOURCE)

    def refuse(*args, **kwargs):  # file modes do not stop root
        raise PermissionError

    monkeypatch.setattr(Path, "mkdir", refuse)
    assert (compiler.load(SOURCE).answer(), compiles(tmp_path)) == (42, 1)
    assert compiler.load(SOURCE.replace("42", "7")).answer() == 7


@pytest.mark.parametrize("command", ["no-such-compiler", "false"])
def test_without_a_compiler_folds_run_as_pytorch_ops(ranks, monkeypatch, command):
    monkeypatch.setenv("CXX", command)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert meshfold.fuse(lambda x: x.sum())(torch.ones(5)) == 5
        for name in ("var", "max_dim", "cross_entropy_sum"):
            x, *others = CORE[name].build(300_007 + len(command))
            agree(ranks, CORE[name].call, (x, S(1)), *((other, R) for other in others), mesh=(2,))
    assert [command in str(each.message) for each in caught] == [True]


def varied(x, low):
    return x.softmax(1), x.var(1), *low.max(1), (x > 0).any(1), x.tanh().log().half(), (x.double() * low).exp()


def varied_inputs():
    return torch.randn(5, 2500), torch.randn(5, 2500).bfloat16()


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
def test_clang(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    args = varied_inputs()
    torch.testing.assert_close(meshfold.fuse(varied)(*args), varied(*args), equal_nan=True)
    torch.testing.assert_close(meshfold.fuse(lambda x: x.logsumexp(0))(args[0]), args[0].logsumexp(0))


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")), reason="needs Arm tools"
)
def test_arm_under_emulation(tmp_path, monkeypatch):
    """The kernel is built into a program that reads its tensors from stdin and writes them back."""
    monkeypatch.setattr(launch, "vector_bytes", lambda: 16)
    args = varied_inputs()
    pipeline = pipeline_of(meshfold.fuse(varied), args).load(torch.device("cpu"))
    ((_, binding),), (kernel,), (native,) = pipeline.stages, pipeline.kernels, pipeline.launches
    integers, reals = native.integers, native.reals

    def emulate(tensors):
        places = [f"data[{address.buffer}]" for address in binding.addresses if address.buffer is not None]
        main = f"""#include <cstdio>
        #include <cstdlib>
        const double inf = __builtin_inf(), nan = __builtin_nan("");
        int main() {{
          const long sizes[] = {{{", ".join(str(x.nbytes) for x in tensors)}}};
          void* data[{len(tensors)}];
          for (int n = 0; n < {len(tensors)}; ++n) fread(data[n] = malloc(sizes[n]), 1, sizes[n], stdin);
          void* places[] = {{{", ".join(places)}}};
          const long long integers[] = {{{", ".join(map(str, integers))}}};
          const double reals[] = {{{", ".join(map(str, [*reals, 0]))}}};
          meshfold::kernel(places, integers, reals, 1, nullptr, false);
          for (int n = 0; n < {len(tensors)}; ++n) fwrite(data[n], 1, sizes[n], stdout);
        }}"""
        flags = [flag for flag in toolchain.FLAGS if flag != "-shared"]
        build = ["aarch64-linux-gnu-g++", *flags, "-static", "-x", "c++", "-", "-o", tmp_path / "arm"]
        subprocess.run(build, input=kernel.source + main, text=True, check=True, timeout=120)
        raw = [x.view(-1).view(torch.uint8) for x in tensors]
        sent = torch.cat(raw).numpy().tobytes()
        back = subprocess.run(
            ["qemu-aarch64", tmp_path / "arm"], input=sent, capture_output=True, check=True, timeout=120
        )
        for x, data in zip(raw, torch.tensor(list(back.stdout)).split([len(x) for x in raw]), strict=True):
            x.copy_(data)

    pipeline.launches = [emulate]
    torch.testing.assert_close(tuple(pipeline(args)), varied(*args), equal_nan=True)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads through /proc")
def test_kernels_use_as_many_threads_as_pytorch_is_told_to():
    script = """
import os, torch, meshfold
x, fused = torch.empty(1 << 20, dtype=torch.int32), meshfold.fuse(torch.amax)
counts = []
for threads in (1, 4):
    torch.set_num_threads(threads)
    before = len(os.listdir("/proc/self/task"))
    fused(x)
    counts.append(len(os.listdir("/proc/self/task")) - before)
assert counts == [0, 3], counts
"""
    output_of("-c", script)
