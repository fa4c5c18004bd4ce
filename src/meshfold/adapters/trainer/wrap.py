"""`hf.shard_input`: a trainer in which each group of ranks does the work of one process.

DDP and FSDP2 still span all ranks. They average, so that gives the mean over the replicas. All else that the trainer
does with other processes goes by replica: it deals out batches to replicas, and collects one result from each. For
that, some methods of the trainer and its accelerator are replaced on those two objects. No class is changed.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any, TypeVar, cast
from weakref import WeakSet

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from meshfold.adapters.trainer import accelerator as by_replica
from meshfold.adapters.trainer.accelerator import Method
from meshfold.adapters.trainer.replica import Replica, StateOfReplica
from meshfold.model import wrap

Trainer = TypeVar("Trainer")

# These see the replica's number as that of their process. Elsewhere a rank keeps its own, by which it writes files.
_CHOOSE_DATA = ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader", "_load_rng_state")
_COUNT_PROCESSES = ("get_total_train_batch_size", "get_batch_samples", "evaluate", "predict")
_RUN_THE_MODEL = ("training_step", "prediction_step", "compute_loss", "compute_ref_log_probs")


class _ShardedTrainer:
    def __init__(self, trainer: Any, replica: Replica, low_memory: bool) -> None:
        self._trainer, self._replica, self._low_memory = trainer, replica, low_memory
        self._replaced: list[tuple[Any, str, Method | None]] = []
        self._wrappers = WeakSet[nn.Module]()  # those that `shard_input` has seen
        self._is_in_step = False

    def install(self) -> None:
        trainer, accelerator, replica = self._trainer, self._trainer.accelerator, self._replica
        for name in ("gather", "gather_for_metrics", "reduce", "pad_across_processes"):
            self._replace(accelerator, name, partial(getattr(by_replica, name), replica))
        self._replace(trainer, "gather_function", self._gather_predictions)
        self._replace(accelerator, "_prepare_device_mesh", lambda stock: None)  # It would count ranks again.
        self._replace(accelerator, "prepare_data_loader", partial(self._as_replica, True))
        self._replace(accelerator, "prepare_data_loader", partial(by_replica.relayed, replica))
        self._replace(trainer, "get_resumed_dataloader", partial(by_replica.relayed, replica))
        for name in (*_CHOOSE_DATA, *_COUNT_PROCESSES):
            self._replace(trainer, name, partial(self._as_replica, name in _CHOOSE_DATA))
        for name in _RUN_THE_MODEL:
            if hasattr(trainer, name):
                self._replace(trainer, name, self._step)
        self._replace(trainer, "_save_rng_state", self._save_generators)
        self._replace(trainer, "floating_point_ops", lambda stock, inputs: stock(inputs) * replica.is_first_rank)
        vars(trainer).pop("_eval_dataloaders", None)  # Those with persistent workers were dealt out by rank.

    def remove(self) -> None:
        for owner, name, before in reversed(self._replaced):
            delattr(owner, name) if before is None else setattr(owner, name, before)
        vars(self._trainer).pop("_eval_dataloaders", None)

    def _replace(self, owner: Any, name: str, method: Method) -> None:
        """`method` gets the one that it replaces as its first argument."""
        stock = getattr(owner, name)
        self._replaced.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, update_wrapper(partial(method, stock), stock, updated=()))

    def _as_replica(self, takes_index: bool, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        accelerator, options = self._trainer.accelerator, self._trainer.args
        before = accelerator.state, options.distributed_state
        accelerator.state, options.distributed_state = (StateOfReplica(x, self._replica, takes_index) for x in before)
        try:
            return stock(*args, **kwargs)
        finally:
            accelerator.state, options.distributed_state = before

    def _gather_predictions(self, stock: Method, data: Any) -> Any:
        return self._trainer.accelerator.gather_for_metrics(data, self._trainer.args.eval_use_gather_object)

    def _save_generators(self, stock: Method, output_dir: str) -> None:
        """One file for each replica, so that a run with a process for each can resume from it, and the reverse."""
        if self._replica.is_first_rank:
            self._as_replica(True, stock, output_dir)

    def _sharded_forward(self, model: nn.Module) -> wrap.ShardedForward:
        """The trainer applies DDP or FSDP2 only when it starts, and `shard_input` must come after that."""
        model = getattr(model, "_orig_mod", model)  # inside torch.compile
        bare = self._trainer.accelerator.unwrap_model(model, keep_torch_compile=False)
        forward = wrap.ShardedForward.of(bare)
        # An evaluation during training gets the model without DDP, which changes nothing.
        if not (forward and forward.mesh is self._replica.mesh and (model is bare or model in self._wrappers)):
            wrap.shard_input(model, self._replica.mesh, low_memory=self._low_memory)
            self._wrappers.add(model)
        return cast(wrap.ShardedForward, wrap.ShardedForward.of(bare))

    @contextmanager
    def _sharding(self, model: nn.Module) -> Iterator[None]:
        """Between steps a model is an ordinary one, which a callback may run on one rank alone."""
        models = model, getattr(self._trainer, "ref_model", None)
        forwards = [self._sharded_forward(each) for each in models if each is not None]
        self._is_in_step = True
        for forward in forwards:
            forward.is_paused = False
        try:
            yield
        finally:
            self._is_in_step = False
            for forward in forwards:
                forward.is_paused = True

    def _step(self, stock: Method, /, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_step:
            result = stock(model, *args, **kwargs)
        else:
            self._replica.share_generators()
            with self._sharding(model):
                result = self._as_replica(False, stock, model, *args, **kwargs)
        return (_plain(result[0]), *result[1:]) if isinstance(result, tuple) else _plain(result)


def _plain(loss: Any) -> Any:
    """The trainer adds a loss to plain totals, and may scale it in place, which `full_tensor` does not allow."""
    return loss.full_tensor().clone() if isinstance(loss, DTensor) else loss


def _check(trainer: Any) -> None:
    from transformers import Trainer

    if not isinstance(trainer, Trainer):
        advice = " For a model, use meshfold.shard_input(model, mesh)." * isinstance(trainer, nn.Module)
        raise TypeError(f"hf.shard_input needs a transformers Trainer, got {type(trainer).__name__}.{advice}")
    from_trl = {each.__name__ for each in type(trainer).__mro__ if each.__module__.startswith("trl.")}
    if from_trl and not from_trl & {"SFTTrainer", "DPOTrainer"}:
        # Some of the others exchange prompts and rewards among all ranks, past the accelerator.
        raise TypeError(f"of TRL's trainers, hf.shard_input takes SFT and DPO, not {type(trainer).__name__}")
    accelerator, parallelism = trainer.accelerator, trainer.accelerator.parallelism_config
    others = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP1": trainer.is_fsdp_enabled and not accelerator.is_fsdp2,
        "tensor parallelism": trainer.get_tp_size() > 1,
        "accelerate's own context or sequence parallelism": parallelism
        and parallelism.cp_size * parallelism.sp_size > 1,
    }
    if used := [name for name, is_used in others.items() if is_used]:
        raise ValueError(f"hf.shard_input works with DDP and FSDP2, but this trainer uses {used[0]}")


def shard_input(trainer: Trainer, ranks: int | None = None, *, low_memory: bool = False) -> Trainer:
    """Make a transformers `Trainer`, or TRL's SFT or DPO trainer, share each input among a group of ranks.

    Each group is one replica, and the run is that of one process for each replica: "per device" in the trainer's
    arguments now means for each group. The trainer is changed in place, and returned.

    ranks: in each group; by default all. It must divide the number of ranks.
    low_memory: as for `meshfold.shard_input`.
    """
    own: Any = trainer
    _check(own)
    world = dist.get_world_size() if dist.is_initialized() else 1
    if own.args.world_size != world:
        raise ValueError(f"the trainer sees {own.args.world_size} of {world} ranks. On CPUs, give it use_cpu=True")
    ranks = world if ranks is None else operator.index(ranks)
    if world > 1:
        asked: list[Any] = [None] * world
        dist.all_gather_object(asked, ranks)
        if len(set(asked)) > 1:
            raise ValueError(f"hf.shard_input needs the same `ranks` on every rank, got {asked}")
    if ranks < 1 or world % ranks:
        raise ValueError(f"hf.shard_input needs `ranks` to divide the number of ranks, {world}; got {ranks}")
    if earlier := vars(own).pop("_meshfold", None):
        earlier.remove()
    if dist.is_initialized() and (ranks > 1 or low_memory):
        own._meshfold = _ShardedTrainer(own, Replica(own.args.device, ranks), bool(low_memory))
        own._meshfold.install()
    return trainer
