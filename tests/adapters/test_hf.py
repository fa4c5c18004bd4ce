import pytest
import torch
import transformers
from support import S, exhaustive_except, on
from torch.distributed.tensor import DTensor

import meshfold
from meshfold.tools.meter import Meter

WORDS = 20002
PROMPTS = {
    "input_ids": torch.tensor([[0, 5, 9, 700], [3, 19999, 8, 8]]),
    "attention_mask": torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]]),
}
WAYS = {
    "greedy": {},
    "penalties": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 2},
    "bans": {"suppress_tokens": [4, 9], "begin_suppress_tokens": [3], "bad_words_ids": [[7], [8, 9]]},
    "biases": {"sequence_bias": [[[15000], 50.0]], "forced_eos_token_id": 2, "renormalize_logits": True},
    "valid values": {"remove_invalid_values": True, "exponential_decay_length_penalty": (1, 1.5)},
    "beams": {"num_beams": 2},
    "sampling": {"do_sample": True, "temperature": 0.3, "top_k": 40, "top_p": 0.8, "min_p": 0.1},
    "top-p alone": {"do_sample": True, "temperature": 0.1, "top_k": 0, "top_p": 0.5},
    "cutoffs": {"do_sample": True, "temperature": 0.1, "top_k": 0, "epsilon_cutoff": 3e-3, "eta_cutoff": 1e-3},
}


@pytest.fixture(scope="module", params=["tied", "untied"])
def checkpoint(request, tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 4, "num_hidden_layers": 1}
    options = {"tie_word_embeddings": request.param == "tied", "initializer_range": 0.3, "pad_token_id": 0}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=WORDS, **sizes, **options))
    model.save_pretrained(folder := tmp_path_factory.mktemp("checkpoint"))
    return folder


def with_and_without(gloo, checkpoint, work):
    """What each rank gets, what one process gets, and the most that a rank sent at once."""

    def job(mesh):
        meshfold.disable()
        parallel = transformers.DistributedConfig(tp_plan="auto")
        model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, distributed_config=parallel)
        assert meshfold.hf.shard_logits(meshfold.hf.shard_logits(model)) is model
        torch.manual_seed(mesh.get_rank())
        with Meter() as meter:
            found = work(model)
        whole = [x.full_tensor() if isinstance(x, DTensor) else x for x in found]
        return [x.detach() for x in whole], max(each.sent for each in meter.transfers)

    found, sent = zip(*on(gloo, (4,), job), strict=True)
    return found, work(transformers.AutoModelForCausalLM.from_pretrained(checkpoint)), max(sent)


def test_training(gloo, checkpoint):
    def work(model):
        output = model(**PROMPTS, labels=PROMPTS["input_ids"])
        assert type(output.loss) is torch.Tensor
        assert not isinstance(model.lm_head.weight, DTensor) or output.logits.placements == (S(2),)
        output.loss.backward()
        return [output.loss, output.logits, *(each.grad for each in model.parameters())]

    found, wanted, sent = with_and_without(gloo, checkpoint, work)
    torch.testing.assert_close(found, [wanted] * 4, rtol=1e-4, atol=1e-4)
    assert sent < WORDS / 4


@pytest.mark.parametrize("checkpoint", ["untied"], indirect=True)
@pytest.mark.parametrize("way", exhaustive_except(WAYS, "greedy", "penalties", "bans", "biases", "beams", "sampling"))
def test_generating(gloo, checkpoint, way):
    options = WAYS[way] | {"max_new_tokens": 4, "output_scores": True, "return_dict_in_generate": True}

    def work(model):
        output = model.generate(**PROMPTS, **options)
        assert type(output.sequences) is torch.Tensor
        return [output.sequences, *output.scores]

    found, wanted, sent = with_and_without(gloo, checkpoint, work)
    assert all(torch.equal(each[0], found[0][0]) for each in found)
    if options.get("do_sample"):  # only the first step has the same tokens before it
        assert found[0][1].gather(1, found[0][0][:, 4:5]).isfinite().all()
        torch.testing.assert_close(found[0][1], wanted[1], rtol=1e-4, atol=1e-3)
    else:
        torch.testing.assert_close(found[0], wanted, rtol=1e-4, atol=1e-4)
    assert sent < WORDS / 4


def test_a_model_that_is_not_tensor_parallel_is_refused():
    with pytest.raises(ValueError, match="tp_plan"):
        meshfold.hf.shard_logits(torch.nn.Linear(2, 2))
