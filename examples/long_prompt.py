"""Continue a long prompt that is sharded by position, as is its cache, and check the tokens against one process.

    meshfold run --ranks 3 --strict examples/long_prompt.py

Each rank has a seed of its own. Sampling follows the first rank's.
"""

import copy

import torch
import torch.distributed as dist
import transformers
from common import all_ranks, parser, say
from smollm import CHECKPOINT, model_and_tokens

import meshfold

NEW_TOKENS = 16
WAYS = {"greedy": {"do_sample": False}, "sampled": {"do_sample": True, "temperature": 0.8, "top_p": 0.9}}


def continued(model, ids, seed, way):
    torch.manual_seed(seed)
    return model.generate(ids, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, **way)[0, ids.shape[1] :]


def main(mesh, options):
    model, ids = model_and_tokens(options)
    alone = copy.deepcopy(model) if dist.get_rank() == 0 else None
    decode = str if options.tiny else transformers.AutoTokenizer.from_pretrained(CHECKPOINT).decode

    meshfold.shard_input(model, mesh)

    for name, way in WAYS.items():
        tokens = continued(model, ids, options.seed + dist.get_rank(), way)
        if alone:
            assert torch.equal(tokens, continued(alone, ids, options.seed, way))
        say(f"{name}: {decode(tokens.tolist())!r}")
    say(f"After a prompt of {ids.numel()} tokens over {mesh.size()} ranks, the new tokens match one process.")
    dist.barrier(mesh.get_group())


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--length", type=int, default=2048, help="of the prompt, in tokens (default: 2048)")
    arguments.add_argument("--seed", type=int, default=0, help="to which each rank adds its number (default: 0)")
    options = arguments.parse_args()
    with all_ranks() as mesh:
        main(mesh, options)
