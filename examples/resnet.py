"""Train ResNet-50 for one step with the batch sharded, and one with the image height, and check both.

    meshfold run --ranks 3 --strict examples/resnet.py

It needs the extra `examples`.
"""

import copy

import torch
import torch.nn.functional as F
import transformers
from common import all_ranks, check, parser, say, whole
from torch.distributed.tensor import Shard, distribute_module, distribute_tensor

MODEL = "microsoft/resnet-50"


def load(tiny):
    transformers.logging.disable_progress_bar()
    if not tiny:
        return transformers.ResNetForImageClassification.from_pretrained(MODEL)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=10)
    return transformers.ResNetForImageClassification(config)


def step(model, images, labels):
    """The loss, and how far one step moves each weight and running statistic."""
    before = {name: value.clone() for name, value in model.state_dict().items()}
    loss = F.cross_entropy(model(images).logits, labels)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return {"loss": loss} | {name: value - before[name] for name, value in model.state_dict().items()}


def main(mesh, options):
    torch.manual_seed(0)
    # In float32, rounding alone flips a few ReLUs, which would hide a fault as small.
    model = load(options.tiny).train().double()
    size = 20 if options.tiny else 100
    images = F.interpolate(torch.randn(5, 3, 7, 7, dtype=torch.float64), size, mode="bicubic")
    labels = torch.randint(10, (5,))
    alone = step(copy.deepcopy(model), images, labels)
    for name, dim in (("batch", 0), ("height", 2)):
        replicated = distribute_module(copy.deepcopy(model), mesh)
        sharded = step(replicated, distribute_tensor(images, mesh, [Shard(dim)]), labels)
        check(sharded, alone, tolerance=1e-6)
        say(f"{name} sharded: loss {whole(sharded['loss']):.4f}")
    say(f"All weights and running statistics on {mesh.size()} ranks match one process.")


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    with all_ranks() as mesh:
        main(mesh, options)
