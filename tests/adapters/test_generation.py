"""`generate` on a model from `shard_input` gives every rank the tokens of one process, and keeps the cache sharded."""

import copy
import itertools
import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from support import exhaustive_except, on
from torch.distributed.tensor import DTensor

import meshfold
from meshfold.tools.meter import Meter

SMALL = {
    "vocab_size": 97, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0, "eos_token_id": None, "initializer_range": 0.2,
}  # fmt: skip
RECURRENT = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
LATENT = dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8)
LATENT |= {"num_key_value_heads": 4, "first_k_dense_replace": 2}
MODELS = {
    "llama": ("llama", {}),
    "window": ("mistral", {"sliding_window": 7}),
    "long window": ("mistral", {"sliding_window": 25}),
    "eager": ("gemma2", {"sliding_window": 7, "attn_implementation": "eager"}),
    "sinks": ("gpt_oss", {"sliding_window": 7, "num_local_experts": 2, "num_experts_per_tok": 1}),
    "alibi": ("bloom", {}),
    "latent": ("deepseek_v3", LATENT),
    "recurrent": ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, **RECURRENT}),
}
SAMPLED, STATIC = {"do_sample": True, "temperature": 0.8, "top_p": 0.9}, {"cache_implementation": "static"}
CASES = {
    "greedy": ("llama", {}),
    "sampling": ("llama", SAMPLED),
    "beams": ("llama", {"num_beams": 3}),
    "sampled beams": ("llama", SAMPLED | {"num_beams": 2, "num_return_sequences": 2}),
    "chunked prefill": ("llama", {"prefill_chunk_size": 10}),
    "no cache": ("llama", {"use_cache": False, "max_new_tokens": 3}),
    "static": ("llama", STATIC),
    "static beams": ("llama", STATIC | {"num_beams": 2}),
    "static chunks": ("llama", STATIC | {"prefill_chunk_size": 10}),
    "window": ("window", {}),
    "window with beams": ("window", {"num_beams": 2}),
    "window that fills": ("long window", {}),
    "static window": ("window", STATIC),
    "eager": ("eager", {}),
    "eager beams": ("eager", {"num_beams": 2}),
    "sinks": ("sinks", {}),
    "alibi": ("alibi", {}),
    "latent": ("latent", {}),
    "recurrent": ("recurrent", {}),
    "recurrent beams": ("recurrent", {"num_beams": 2}),
}


def built(name="llama", seed=0):
    torch.manual_seed(seed)
    kind, changed = MODELS[name]
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SMALL | changed)
    ).eval()


def prompts(length=22, padding=(0, 13)):
    """The padding is on the left, and covers whole shards."""
    ids = torch.randint(1, 97, (len(padding), length), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(length) >= torch.tensor(padding)[:, None]).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def compare(gloo, make, work, mesh=(3,)):
    """Each rank has weights and a seed of its own."""

    def job(mesh):
        model = meshfold.shard_input(make(seed=mesh.get_rank()), mesh)
        torch.manual_seed(5 + mesh.get_rank())
        found = work(model)
        assert all(type(x) is torch.Tensor for x in found)
        return found

    alone = make(seed=0)
    torch.manual_seed(5)
    expected = work(alone)
    for found in on(gloo, mesh, job):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def generated(model, **options):
    output = model.generate(**{"max_new_tokens": 9} | options, return_dict_in_generate=True, output_logits=True)
    return [output.sequences, *output.logits]


@pytest.mark.parametrize("case", exhaustive_except(CASES, "sampling", "beams", "static", "window", "chunked prefill"))
def test_tokens_and_logits_are_those_of_one_process(gloo, case):
    name, options = CASES[case]
    compare(gloo, lambda seed: built(name, seed), lambda model: generated(model, **prompts(), **options))


@pytest.mark.exhaustive
@pytest.mark.parametrize("length", [1, 3, 5, 22])
def test_on_a_mesh_of_two_dims(gloo, length):
    compare(gloo, lambda seed: built("window", seed), lambda model: generated(model, **prompts(length, [0])), (2, 2))


@pytest.mark.exhaustive
def test_other_ways_in(gloo):
    def work(model):
        prompt = prompts(padding=[0])
        embedded = model.get_input_embeddings()(prompt["input_ids"]).detach()
        first = model.generate(**prompt, max_new_tokens=3, return_dict_in_generate=True)
        longer = torch.cat([first.sequences, prompt["input_ids"][:, :6]], 1)
        with torch.inference_mode():
            inferred = generated(model, **prompt)
        return [
            *inferred,
            *generated(model, inputs_embeds=embedded, attention_mask=prompt["attention_mask"]),
            *generated(model, input_ids=longer, cache=copy.deepcopy(first.cache)),
            *generated(model, input_ids=first.sequences, cache=first.cache),
            model.generate(**prompt, max_new_tokens=9, assistant_model=built(seed=7)),
            model.generate(longer, max_new_tokens=9, prompt_lookup_num_tokens=4),
            *generated(copy.deepcopy(model), **prompt),
            *generated(pickle.loads(pickle.dumps(model)), **prompt),
        ]

    compare(gloo, lambda seed: built(seed=seed), work)


def with_lora(seed):
    import peft

    options = peft.LoraConfig(r=2, target_modules=["k_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(built(seed=seed), options).eval()


def t5(seed):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 97, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=None)
    return transformers.T5ForConditionalGeneration(config).eval()


@pytest.mark.exhaustive
@pytest.mark.parametrize("make", [with_lora, t5])
def test_a_model_that_calls_its_parts(gloo, make):
    def work(model):
        output = model.generate(**prompts(), max_new_tokens=4, num_beams=2, return_dict_in_generate=True)
        keys = getattr(output.cache, "cross_attention_cache", output.cache).layers[0].keys
        assert isinstance(keys, DTensor) == ("generate" in vars(model))
        return [output.sequences, *generated(model, **prompts(), **SAMPLED)]

    compare(gloo, make, work)


def test_a_loop_of_ones_own(gloo):
    class Own(torch.nn.Module):
        def __init__(self, seed):
            super().__init__()
            self.inner = built(seed=seed)

        def forward(self, ids):
            return self.inner(ids, use_cache=False).logits

        @torch.no_grad()
        def generate(self, ids):
            for _ in range(2):
                ids = torch.cat([ids, self(ids)[:, -1].softmax(-1).multinomial(1)], 1)
            return ids

    compare(gloo, Own, lambda model: [model.generate(prompts()["input_ids"])])


@pytest.mark.parametrize("case", exhaustive_except(sorted(CASES.keys() - {"no cache"}), "greedy", "sinks"))
def test_a_token_takes_one_collective_for_each_layer(gloo, case):
    name, options = CASES[case]
    options = options | {"prefill_chunk_size": 500} if "prefill_chunk_size" in options else options

    def job(mesh):
        model, costs = meshfold.shard_input(built(name), mesh), []
        for count in (2, 3):
            with Meter() as meter:
                model.generate(**prompts(1100), **options, max_new_tokens=count, max_cache_len=1110)
            costs.append((len(meter.transfers), meter.sent))
        return [more - fewer for fewer, more in zip(*costs, strict=True)]

    for collectives, sent in on(gloo, (3,), job):
        assert collectives <= 2 and sent < 5e3


@pytest.mark.parametrize("case", exhaustive_except(["static", "static chunks", "static beams"], "static chunks"))
def test_a_static_cache_that_is_large_enough_to_be_sharded(gloo, case):
    options = CASES[case][1] | ({"prefill_chunk_size": 250} if "chunks" in case else {})

    def work(model):
        output = model.generate(
            **prompts(600), **options, max_new_tokens=4, return_dict_in_generate=True, output_logits=True
        )
        assert isinstance(output.cache.layers[0].keys, DTensor) == ("generate" in vars(model))
        return [output.sequences, *output.logits]

    compare(gloo, lambda seed: built(seed=seed), work)


def test_each_rank_holds_its_share_of_the_cache(gloo):
    def job(mesh):
        model, peaks = built(), []
        for each in (copy.deepcopy(model), meshfold.shard_input(model, mesh)):
            with torch.no_grad():
                cache = each(prompts(1200, [0])["input_ids"]).cache
                with Meter() as meter:
                    for _ in range(3):
                        each(torch.ones(1, 1, dtype=torch.long), cache=cache)
            peaks.append(meter.peak_bytes)
        return peaks[1] / peaks[0]

    assert max(on(gloo, (3,), job)) < 0.4


def test_ranks_stop_together_and_refuse_different_prompts(gloo):
    def job(mesh):
        model, prompt = meshfold.shard_input(built(), mesh), prompts(padding=[0])["input_ids"]
        with pytest.raises(ValueError, match="not the same"):
            model.generate(prompt.roll(mesh.get_rank()), max_new_tokens=2)
        clock = SimpleNamespace(time=itertools.count(step=mesh.get_rank()).__next__)  # The first rank's stands still.
        streamer = None if mesh.get_rank() else mock.Mock()
        with mock.patch("transformers.generation.stopping_criteria.time", clock):
            return model.generate(prompt, max_time=2.5, max_new_tokens=9, streamer=streamer)

    first, second = on(gloo, (2,), job)
    assert torch.equal(first, second) and first.shape[1] == 22 + 3
