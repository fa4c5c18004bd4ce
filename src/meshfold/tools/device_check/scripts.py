"""Find the programs in some files, and run one on every process of a team.

A program is a function `check_NAME(mesh)`, in any file of the folder `programs` or in one given by `--script`:

    def check_mean(mesh):
        meshfold.enable()
        x = torch.arange(9.0, device=mesh.device_type)
        torch.testing.assert_close(distribute_tensor(x, mesh, [Shard(0)]).mean().full_tensor(), x.mean())

Each of 4 processes calls it, with meshfold disabled and the seed 0. It fails by raising on any rank. It may return a
dict of figures, and the first rank's go into the report; `{"verdict": "skipped", "message": why}` skips it.
"""

import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

import meshfold
from meshfold.tools.device_check.ranks import mesh_at
from meshfold.tools.device_check.workers import Record, Seat

RANKS = 4
BUILT_IN = sorted(Path(__file__).with_name("programs").glob("[!_]*.py"))

_PREFIX = "check_"


class Program(NamedTuple):
    file: Path
    function: str

    @property
    def name(self) -> str:
        return f"{self.file.stem}.{self.function.removeprefix(_PREFIX)}"


def find(files: Sequence[Path]) -> list[Program]:
    return [Program(file, name) for file in files for name in runpy.run_path(str(file)) if name.startswith(_PREFIX)]


def run(device: str, program: Program, seat: Seat) -> Record:
    mesh = mesh_at(seat, device)
    meshfold.disable()
    torch.manual_seed(0)
    return runpy.run_path(str(program.file))[program.function](mesh) or {}
