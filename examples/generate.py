"""Generate text with distilgpt2 while its logits stay sharded, and check each step against one process.

    meshfold run --ranks 3 --strict examples/generate.py

It needs the extra `examples`.
"""

import copy
import math

import gpt2
import torch
from common import all_ranks, check, parser, say, whole
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

PROMPT = "The best thing about a library is"
NEW_TOKENS = 16


def top_k(logits, k=20, margin=0):
    return logits.masked_fill(logits < logits.topk(k).values[:, -1:] - margin, -math.inf)


def top_p(logits, p=0.8, margin=0):
    ranked, order = logits.sort(descending=True, stable=True)
    chances = ranked.softmax(-1)
    beyond = chances.cumsum(-1) - chances > p + margin
    return logits.masked_fill(beyond.scatter(1, order, beyond), -math.inf)


def penalized(logits, tokens, banned, penalty=1.3):
    seen = logits.gather(1, tokens)
    logits = logits.scatter(1, tokens, torch.where(seen < 0, seen * penalty, seen / penalty))
    logits[:, banned] = -math.inf
    return logits


def check_chances(chances, logits, narrow):
    """Rounding decides on a token right at the cut, so that one may go either way."""
    kept = whole(chances) > 0
    fewest, most = (narrow(logits, margin=each).isfinite() for each in (-1e-4, 1e-4))
    assert (fewest <= kept).all() and (kept <= most).all()
    check({"chances": chances}, {"chances": logits.masked_fill(~kept, -math.inf).softmax(-1)})


@torch.inference_mode()
def generate(body, head, whole_head, tokens, banned, narrow):
    """Greedy without `narrow`. Each step also runs on an unsharded head, for the check."""
    for _ in range(NEW_TOKENS):
        hidden = body(tokens).last_hidden_state[:, -1]
        logits, alone = (penalized(each(hidden), tokens, banned) for each in (head, whole_head))
        if narrow is None:
            chosen = whole(logits.argmax(-1, keepdim=True))
            assert torch.equal(chosen, alone.argmax(-1, keepdim=True))
        else:
            chances = narrow(logits).softmax(-1)
            chosen = whole(torch.multinomial(chances, 1))
            check_chances(chances, alone.double(), narrow)
            assert whole(chances.gather(1, chosen)).min() > 0
        tokens = torch.cat([tokens, chosen], 1)
    return tokens


def main(mesh, options):
    body, whole_head, encode, decode = gpt2.load(options.tiny)
    head = parallelize_module(copy.deepcopy(whole_head), mesh, ColwiseParallel(use_local_output=False))
    prompt, banned = torch.tensor([encode(PROMPT)]), encode("\n that")
    torch.manual_seed(mesh.get_rank())  # the ranks agree on each draw all the same
    for name, narrow in (("greedy", None), ("top-k", top_k), ("top-p", top_p)):
        new = generate(body, head, whole_head, prompt, banned, narrow)[0, prompt.shape[1] :].tolist()
        assert not set(new) & set(banned)
        say(f"{name:7} {PROMPT}{decode(new)}")
    say(f"The greedy tokens and all distributions on {mesh.size()} ranks match one process.")


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    with all_ranks() as mesh:
        main(mesh, options)
