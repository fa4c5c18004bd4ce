"""Jobs for trainers. Each must give the same with a process for each replica as with a group of ranks for each.

    python trainer_jobs.py FOLDER REPLICAS RANKS JOB...

A trainer takes all ranks of its world, so each run needs a world of its own. Their ranks are forked from this process.
"""

import datetime
import multiprocessing
import os
import pickle
import random
import sys
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import accelerate
import datasets
import numpy as np
import peft
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from transformers import Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer

import meshfold

WORDS = 50
OPTIONS = {
    "use_cpu": True, "bf16": False, "per_device_train_batch_size": 2, "per_device_eval_batch_size": 2,
    "logging_steps": 1, "learning_rate": 0.1, "optim": "sgd", "save_strategy": "no", "report_to": [],
    "num_train_epochs": 1, "include_num_input_tokens_seen": "non_padding", "dataloader_pin_memory": False,
    "disable_tqdm": True,
}  # fmt: skip


def llama(kind=transformers.LlamaForCausalLM, **config):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    return kind(transformers.LlamaConfig(vocab_size=WORDS, initializer_range=0.2, pad_token_id=0, **sizes, **config))


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")


def documents(count, seed=0, lengths=(5, 20)):
    chance = random.Random(seed)
    return [chance.choices(range(3, WORDS), k=chance.randint(*lengths)) for _ in range(count)]


def rows(count, **options):
    return [{"input_ids": each} for each in documents(count, **options)]


def texts(count, seed):
    return [" ".join(f"w{n}" for n in each) + " " for each in documents(count, seed)]


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def collate_at_random(rows):
    batch = collate(rows)
    is_dropped = torch.rand(batch["labels"].shape) < (random.random() + np.random.rand()) / 4
    return batch | {"labels": batch["labels"].masked_fill(is_dropped, -100)}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(rows(self.count, lengths=(9, 9)))


class Run:
    """One rank's part in a job."""

    def __init__(self, folder, ranks):
        self.folder, self.ranks, self.sharded_calls = folder, ranks, 0

    def options(self, kind=TrainingArguments, **changed):
        return kind(str(self.folder), **OPTIONS | changed)

    def sharded(self, trainer, is_watched=True, **options):
        """A hook on a layer shows that its input was sharded. In a compiled model it would break the graph."""

        def note(module, args, output):
            self.sharded_calls += isinstance(output, DTensor) and output.to_local().shape[1] < output.shape[1]

        trainer.remove_callback(transformers.PrinterCallback)
        self.is_watched = is_watched
        for model in filter(None, [trainer.model, getattr(trainer, "ref_model", None)] * is_watched):
            layers = (each for name, each in model.named_modules() if name.endswith((".mlp", ".DenseReluDense")))
            next(layers).register_forward_hook(note)
        return meshfold.hf.shard_input(trainer, self.ranks, **options) if self.ranks > 1 else trainer


def with_fsdp(trainer, **options):
    """accelerate offers FSDP2 only on accelerators, though it works on CPUs."""
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type="FULL_STATE_DICT", **options
    )
    state = trainer.accelerator.state
    state.distributed_type = accelerate.PartialState().distributed_type = accelerate.DistributedType.FSDP
    state.fsdp_plugin, trainer.is_fsdp_enabled = plugin, True
    return trainer


def outcome(trainer):
    """The log without its times, and the weights."""
    timed = "runtime", "per_second", "preparation_time"
    log = [{k: float(v) for k, v in each.items() if not k.endswith(timed)} for each in trainer.state.log_history]
    weights = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in trainer.model.state_dict().items()}
    return {"log": log, "weights": weights}


def predicted(trainer, data):
    found = trainer.predict(data)
    return {"predictions": found.predictions, "labels": found.label_ids, "loss": found.metrics["test_loss"]}


def accuracy(found):
    return {"right": (found.predictions[:, :-1] == found.label_ids[:, 1:]).sum(), "rows": len(found.predictions)}


# ---- transformers


def epochs_and_evaluation(run):
    """Shuffled epochs with a short last step, a random collator, and test data that does not fill the last batch."""

    class OnOneRank(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, model, **_):
            if state.is_world_process_zero:
                with torch.random.fork_rng():
                    model.generate(torch.tensor(documents(1)), max_new_tokens=2)

    options = run.options(num_train_epochs=2, gradient_accumulation_steps=2, eval_strategy="epoch")
    metrics = {"compute_metrics": accuracy, "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}
    trainer = Trainer(llama(), options, collate_at_random, rows(11), rows(5, seed=1), callbacks=[OnOneRank], **metrics)
    run.sharded(trainer).train()
    trainer.compute_metrics = trainer.preprocess_logits_for_metrics = None
    return outcome(trainer) | predicted(trainer, rows(3, seed=2))


def resuming(run, prepared=lambda trainer: trainer):
    """The sharded run resumes from the plain run's checkpoint too."""

    def trained(checkpoint=None):
        options = run.options(save_strategy="steps", save_steps=2, optim="adamw_torch", learning_rate=0.01)
        trainer = run.sharded(prepared(Trainer(llama(), options, collate, rows(12))))
        trainer.train(checkpoint and str(checkpoint))
        trainer.save_model()
        dist.barrier()
        saved = transformers.LlamaForCausalLM.from_pretrained(run.folder).state_dict()
        return outcome(trainer) | {"saved": saved}

    found = [trained(), trained(run.folder / "checkpoint-2"), trained(run.folder.with_name("1") / "checkpoint-2")]
    assert b"meshfold" not in (run.folder / "training_args.bin").read_bytes().replace(bytes(run.folder), b"")
    return found, [len([*run.folder.glob(f"checkpoint-2/{each}*")]) for each in ("rng_state", "")]


def resuming_with_fsdp(run):
    return resuming(run, with_fsdp)


def streams(run):
    found = []
    for dispatches in (None, False):
        options = run.options(max_steps=4, accelerator_config={"dispatch_batches": dispatches})
        trainer = run.sharded(Trainer(llama(), options, collate_at_random, Stream(11)))
        trainer.train()
        found.append(outcome(trainer) | predicted(trainer, Stream(5)))
    return found


def loaders(run):
    found = []
    for changed in (
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "num_train_epochs": 2},
        {"train_sampling_strategy": "group_by_length", "dataloader_drop_last": True},
        {"train_sampling_strategy": "batch_rebalance", "gradient_accumulation_steps": 2},
        {"accelerator_config": {"split_batches": True, "use_seedable_sampler": False}, "max_steps": 2},
        {"average_tokens_across_devices": False, "eval_on_start": True},
    ):
        trainer = Trainer(llama(), run.options(**changed), collate_at_random, rows(9), rows(3))
        run.sharded(trainer).train()
        found.append(outcome(trainer))
    return found


def own_loss_and_loader(run):
    class Own(Trainer):
        def get_train_dataloader(self):
            data, args = self.train_dataset, self.args
            sampler = torch.utils.data.DistributedSampler(data, args.world_size, args.process_index)
            return torch.utils.data.DataLoader(data, 2, sampler=sampler, collate_fn=collate)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(inputs["input_ids"]).logits
            total = self.accelerator.reduce(inputs["attention_mask"].sum())
            assert self.accelerator.gather_for_metrics(["one"]) == ["one"] * self.accelerator.num_processes
            return (logits.logsumexp(-1) * torch.rand(logits.shape[:2])).sum() / total * self.accelerator.num_processes

    trainer = run.sharded(Own(llama(), run.options(), train_dataset=rows(8)))
    if dist.get_rank() % run.ranks:
        torch.manual_seed(dist.get_rank())
    trainer.train()
    return outcome(trainer)


def smoothing_and_checkpoints(run):
    options = run.options(label_smoothing_factor=0.1, activation_checkpointing=True, gradient_accumulation_steps=2)
    trainer = run.sharded(run.sharded(Trainer(llama(), options, collate, rows(8), rows(3))), low_memory=True)
    trainer.train()
    trainer.evaluate()
    return outcome(trainer)


def mixed_precision(run):
    trainer = run.sharded(Trainer(llama(), run.options(bf16=True, learning_rate=0.01), collate, rows(8)))
    trainer.train()
    return outcome(trainer)


def classification(run):
    def labelled(rows):
        return (batch := collate(rows)) | {"labels": batch["input_ids"][:, 0] % 2}

    def model_init():
        return llama(transformers.LlamaForSequenceClassification)

    trainer = run.sharded(Trainer(None, run.options(), labelled, rows(8), model_init=model_init))
    found = predicted(trainer, rows(3))
    trainer.train()
    return outcome(trainer), found, predicted(trainer, rows(3))


def compiled(run):
    options = run.options(torch_compile=True, torch_compile_backend="aot_eager", eval_strategy="epoch")
    data = rows(8, lengths=(9, 9))
    trainer = Trainer(llama(), options, collate, data, data[:3])
    run.sharded(trainer, is_watched=False).train()
    return outcome(trainer)


def predictions_by_generating(run):
    def model():
        torch.manual_seed(0)
        sizes = {"vocab_size": WORDS, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
        return transformers.T5ForConditionalGeneration(config)

    options = run.options(transformers.Seq2SeqTrainingArguments, predict_with_generate=True, generation_max_length=4)
    trainer = run.sharded(transformers.Seq2SeqTrainer(model(), options, collate, rows(4)))
    trainer.train()
    return outcome(trainer) | predicted(trainer, rows(3))


def refusals(run):
    def failing(rows):
        raise KeyError("no such column")

    trainer = run.sharded(Trainer(llama(), run.options(), collate, rows(4)))
    trainer.train()
    for ranks, words in [(3, "divide"), (0, "divide"), (1 + (dist.get_rank() > 0), "the same")]:
        with pytest.raises(ValueError, match=words):
            meshfold.hf.shard_input(trainer, ranks)
    with pytest.raises(TypeError, match=r"meshfold\.shard_input\(model, mesh\)"):
        meshfold.hf.shard_input(trainer.model)
    trainer.data_collator = failing
    with pytest.raises((KeyError, RuntimeError), match="no such column"):
        trainer.train()
    data = datasets.Dataset.from_dict({"chosen": texts(2, 0), "rejected": texts(2, 1)})
    model = llama(transformers.LlamaForSequenceClassification, num_labels=1)
    other = RewardTrainer(model, run.options(RewardConfig), train_dataset=data, processing_class=tokenizer())
    with pytest.raises(TypeError, match="RewardTrainer"):
        meshfold.hf.shard_input(other)
    return outcome(trainer)


# ---- TRL


def lora():
    return peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")


def sft(run, adapter=None, prepared=lambda trainer: trainer, **changed):
    data = datasets.Dataset.from_dict({"prompt": texts(8, 0), "completion": texts(8, 1)})
    options = run.options(SFTConfig, **changed)
    trainer = SFTTrainer(llama(), options, None, data, data.take(3), tokenizer(), peft_config=adapter)
    run.sharded(prepared(trainer)).train()
    trainer.evaluate()
    return outcome(trainer)


def sft_with_lora(run):
    return sft(run, lora())


def sft_with_lora_and_fsdp(run):
    return sft(run, lora(), with_fsdp, gradient_accumulation_steps=2)


def recipe_of_the_guide(run):
    def prepared(trainer):
        with_fsdp(trainer, activation_checkpointing=True).accelerator.state.fsdp_plugin.set_mixed_precision("bf16")
        return trainer

    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "learning_rate": 0.01}
    return sft(run, None, prepared, bf16=True, activation_checkpointing=False, **options)


def sft_of_smollm(run):
    text = "\n".join(topics.values())
    data = datasets.Dataset.from_dict({"text": [text[n * 5000 :][: 300 + 50 * n] for n in range(6)]})
    options = run.options(SFTConfig, per_device_train_batch_size=1, learning_rate=0.01, activation_checkpointing=False)
    trainer = SFTTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", options, train_dataset=data)
    run.sharded(trainer).train()
    return outcome(trainer)["log"]


def sft_with_packing(run):
    return sft(run, packing=True, max_length=50, per_device_train_batch_size=1)


def dpo(run, adapter=None, prepared=lambda trainer: trainer, **changed):
    data = datasets.Dataset.from_dict({"prompt": texts(8, 0), "chosen": texts(8, 1), "rejected": texts(8, 2)})
    options, reference = run.options(DPOConfig, **changed), None if adapter else llama()
    given = {"train_dataset": data, "eval_dataset": data.take(3), "processing_class": tokenizer()}
    trainer = DPOTrainer(llama(), reference, options, peft_config=adapter, **given)
    run.sharded(prepared(trainer)).train()
    trainer.evaluate()
    for each in trainer.state.log_history[:1]:  # The first margins are zero, but for rounding.
        del each["rewards/accuracies"]
    return outcome(trainer)


def dpo_with_lora(run):
    return dpo(run, lora())


def dpo_with_fsdp(run):
    return dpo(run, None, with_fsdp, loss_type=["sigmoid", "sft"])


def _as_rank(folder, job, rank, world, ranks):
    torch.set_num_threads(1)  # A fork has no thread pool yet, and threads that start together would race to make it.
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", meshfold.GatherWarning)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=300), world, rank)
    run = Run(folder, ranks)
    found = globals()[job](run)
    assert (run.sharded_calls > 0) == (ranks > 1 and run.is_watched)
    (folder / f"rank {rank}").write_bytes(pickle.dumps(found))
    dist.barrier()


def main(root, replicas, most_ranks, *jobs):
    os.environ.update(CI="1", GLOO_SOCKET_IFNAME="lo")  # With `CI`, TRL sends no telemetry.
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    torch.set_num_threads(1)
    for job in jobs:
        for ranks in (1, int(most_ranks)):
            (folder := Path(root, job, str(ranks))).mkdir(parents=True)
            world, start = int(replicas) * ranks, multiprocessing.get_context("fork").Process
            processes = [start(target=_as_rank, args=(folder, job, rank, world, ranks)) for rank in range(world)]
            for each in processes:
                each.start()
            for each in processes:
                each.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
