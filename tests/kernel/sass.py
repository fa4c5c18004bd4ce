"""Read a kernel's machine code: NVRTC compiles it, and NVIDIA's disassembler prints it."""

import re
import subprocess
import tempfile
from importlib import metadata
from typing import NamedTuple

from meshfold.kernel.targets.cuda.driver import compile_cubin


class Code(NamedTuple):
    instructions: list[str]  # from the entry to the last exit; slow paths of a division lie beyond
    loops: list[list[str]]
    registers: int


def disassembled(source, architecture=90):
    tool = next(each for each in metadata.files("nvidia-cuda-nvdisasm") if each.name == "nvdisasm").locate()
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compile_cubin(source, architecture))
        cubin.flush()
        text = subprocess.run([tool, "-c", cubin.name], capture_output=True, text=True, check=True, timeout=60).stdout
    instructions, labels, loops = [], {}, []
    for label, instruction in re.findall(r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]{4,}\*/\s+(.*?) ?;", text, re.M):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(instruction)
        if (target := re.search(r"BRA.*?(\.L_x_\d+)", instruction)) and target[1] in labels:
            loops.append(range(labels[target[1]], len(instructions)))
    end = 1 + max(n for n, each in enumerate(instructions) if "EXIT" in each)
    registers = 1 + max(int(n) for each in instructions for n in re.findall(r"\bR(\d+)", each))
    return Code(instructions[:end], [instructions[x.start : x.stop] for x in loops if x.stop <= end], registers)


def count(instructions, pattern):
    return sum(bool(re.search(pattern, each)) for each in instructions)
