"""Take one training step of a 3-D U-Net on a volume in a file, write its prediction to another, and check both.

    meshfold run --ranks 3 --strict examples/segmentation.py

Each rank reads and writes only its own slices. The volume is made up: a noisy ball inside a shell.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import all_ranks, check, parser, say
from torch import nn
from torch.distributed.tensor import Shard

import meshfold

CLASSES = 3


def block(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv3d(inputs, outputs, 3, stride, 1, bias=False), nn.InstanceNorm3d(outputs), nn.GELU())


class UNet(nn.Module):
    """Nothing here knows of ranks."""

    def __init__(self, width=8):
        super().__init__()
        self.first, self.down, self.last = block(1, width), block(width, 2 * width, 2), block(3 * width, width)
        self.head = nn.Conv3d(width, CLASSES, 1)

    def forward(self, volume, labels):
        fine = self.first(volume)
        coarse = F.interpolate(self.down(fine), fine.shape[2:], mode="trilinear")
        chances = self.head(self.last(torch.cat([fine, coarse], 1))).softmax(1)
        wanted = torch.zeros(chances.shape).scatter_(1, labels.long(), 1)  # The labels make this sharded.
        dice = 2 * (chances * wanted).sum((2, 3, 4)) / (chances + wanted).sum((2, 3, 4))
        return 1 - dice.mean(), chances


def write_files(folder, shape):
    radius = np.linalg.norm(np.stack(np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij")), axis=0)
    labels = np.digitize(radius, [0.5, 0.8]).astype(np.uint8)[None, None]
    np.save(folder / "labels.npy", labels)
    np.save(folder / "volume.npy", (labels + np.random.default_rng(0).normal(size=labels.shape)).astype(np.float32))
    np.lib.format.open_memmap(folder / "chances.npy", "w+", np.float32, (1, CLASSES, *shape))


def step(model, volume, labels):
    loss, chances = model(volume, labels)
    loss.backward()
    return chances, {"loss": loss} | {name: each.grad for name, each in model.named_parameters()}


def main(mesh, options):
    shared = [Path(tempfile.mkdtemp()) if dist.get_rank() == 0 else None]
    if dist.get_rank() == 0:
        write_files(shared[0], (41, 12, 12) if options.tiny else (155, 64, 64))
    dist.broadcast_object_list(shared, group=mesh.get_group())
    (folder,) = shared
    files = [np.load(folder / f"{name}.npy", mmap_mode="r") for name in ("volume", "labels")]

    model = meshfold.shard_input(UNet(), mesh)
    chances, found = step(model, *(meshfold.from_array(each, mesh, [Shard(2)]) for each in files))
    meshfold.store(chances, np.load(folder / "chances.npy", mmap_mode="r+"))

    if dist.get_rank() == 0:
        alone = UNet()
        alone.load_state_dict(model.state_dict())
        chances, expected = step(alone, *(torch.tensor(each) for each in files))
        check(found | {"file": torch.tensor(np.load(folder / "chances.npy"))}, expected | {"file": chances}, 1e-3)
        shutil.rmtree(folder)
    say(f"On {mesh.size()} ranks the loss, {found['loss']:.4f}, all gradients and the file match one process.")
    dist.barrier(mesh.get_group())


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    with all_ranks() as mesh:
        main(mesh, options)
