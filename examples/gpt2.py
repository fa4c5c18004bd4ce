"""distilgpt2 as a transformer and a separate head, for the examples that shard that head."""

import torch
import transformers
from torch import nn

MODEL = "distilbert/distilgpt2"


def load(tiny):
    """The transformer, its head, and functions from text to tokens and back."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    if tiny:
        sizes = {"vocab_size": 1009, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
        encode, decode = (lambda text: list(text.encode())), str
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        encode, decode = tokenizer.encode, tokenizer.decode
    model.eval()  # no dropout, so that runs can be compared
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())  # untie it from the embedding
    return model.transformer, model.lm_head, encode, decode
