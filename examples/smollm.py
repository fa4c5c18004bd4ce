"""The model and the text of the long-context examples. The text is that of Python's built-in help."""

from pydoc_data.topics import topics

import torch
import transformers

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {"vocab_size": 256, "hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 3}
TEXT = "\n".join(topics.values())


def model_and_tokens(options):
    if options.tiny:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY))
        return model, torch.tensor([list(TEXT.encode()[:201])])
    model = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
    tokenize = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
    return model, tokenize(TEXT, return_tensors="pt", truncation=True, max_length=options.length).input_ids
