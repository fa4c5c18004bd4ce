"""PyTorch's own operator samples and error inputs, for every op that has one answer on a mesh."""

import collections
import math
import random
import re
import warnings
import zlib
from itertools import islice

import pytest
import torch
from support import exhaustive_except
from torch.testing._internal.common_methods_invocations import op_db

from meshfold.tools.placements import choices
from meshfold.tools.samples import CALLS
from meshfold.tools.shards import Mismatch
from meshfold.tools.trial import Trial

NO_ONE_ANSWER = re.compile(
    "|".join(
        [
            r"(new_)?empty.*",  # leave memory as it is
            r"bernoulli|cauchy|exponential|geometric|log_normal|multinomial|normal.*|rand.*|uniform|.*_lowrank",
            r".*dropout.*|.*rrelu|.*multi_head_attention_forward",  # random too
            r"as_strided.*|resize.*|sparse.*|to_sparse",  # about memory, or not strided
            r"jiterator.*|.*_scaled_mm.*|torch.ops.aten._(flash|efficient)_attention_forward",  # for GPUs only
        ]
    )
)
INFOS = {
    info.full_name: info
    for info in op_db
    if not NO_ONE_ANSWER.fullmatch(info.full_name) and info.supported_dtypes("cpu")
}
CHOSEN = {  # for `make test`, by the way that meshfold takes
    "local": ["add", "where", "addmm", "matmul", "permute", "nn.functional.gelu"],
    "folds": ["var", "logsumexp", "max.reduction_with_dim", "topk", "nn.functional.cross_entropy"],
    "norms": ["nn.functional.layer_norm", "nn.functional.batch_norm"],
    "scans and order": ["cumsum", "sort", "quantile", "unique", "searchsorted"],
    "indices": ["__getitem__", "index_put", "scatter_reduce.amax", "nn.functional.embedding", "masked_scatter"],
    "exchanges": ["cat", "roll", "nn.functional.pad.reflect", "fft.rfft2"],
    "views and copies": ["view", "expand", "split", "unsafe_split", "unfold"],
    "windows": ["nn.functional.conv1d", "nn.functional.avg_pool2d", "nn.functional.interpolate.linear"],
    "matrices": ["einsum", "linalg.solve", "linalg.cholesky"],
    "formulas and decompositions": ["masked.mean", "nn.functional.normalize", "logit", "trapezoid"],
    "proposals that are wrong": ["addmm.decomposed", "complex"],
    "gathered": ["take", "renorm", "nn.functional.multi_margin_loss"],
}
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.complex128, torch.int64, torch.bool]


def values_only(function):
    """PyTorch leaves open which of several equal values it points to, so the indices are left out."""

    def call(x, *args, **kwargs):
        return function(x, *args, **kwargs)[0]

    return call


def as_exponential(function):
    """A complex logarithm is open by multiples of 2 pi i."""
    return lambda *args, **kwargs: function(*args, **kwargs).exp()


def has_ties(x):
    return x.unique().numel() < x.numel()


def trial_of(name, info, sample):
    """The trial of a sample, or the reason to skip it."""
    function, args, kwargs = info.op, [sample.input, *sample.args], sample.kwargs
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
    if any(x.layout != torch.strided for x in tensors):
        return "DTensors cannot be sparse"
    if not tensors or kwargs.get("dropout_p"):
        return "no tensor, or random"
    if name.startswith("linalg.lstsq") and kwargs.get("driver") == "gelsy":
        return "one process gives other bits at each call"
    if name in ("topk", "kthvalue", "mode", "sort") and has_ties(sample.input) and not kwargs.get("stable"):
        function, args[0] = values_only(function), args[0].detach()
    if name.endswith("layer_norm") and math.prod(args[1]) == 1:
        # These gradients are exactly zero, where PyTorch leaves a rounding error.
        args[:3] = [x.detach() if isinstance(x, torch.Tensor) else x for x in args[:3]]
    if "fractional" in name and kwargs.get("_random_samples") is None:  # ranks that are threads share one generator
        axes, x = int(name[-2]), sample.input
        drawn = torch.rand(len(x) if x.ndim > axes + 1 else 1, x.shape[-axes - 1], axes, dtype=x.dtype, device=x.device)
        kwargs = {**kwargs, "_random_samples": drawn}
    if name == "cov" and getattr(kwargs.get("aweights"), "dtype", None) == torch.float32:
        # PyTorch adds up float32 weights in float32, which is too coarse to compare a float64 result with.
        weights = kwargs["aweights"].double()
        # The unbiased covariance of two observations does not depend on their weights, but for rounding.
        kwargs = {**kwargs, "aweights": weights.detach() if len(weights) == 2 else weights}
    if name == "logcumsumexp" and sample.input.is_complex():
        function = as_exponential(function)
    if "out" in kwargs and not isinstance(Trial(function, args, kwargs).expected, Exception):
        return "out= overlaps an input, which a copy onto a mesh cannot keep"
    if name == "argsort" and has_ties(sample.input) and not kwargs.get("stable"):
        return "the order of ties is open"
    return Trial(function, args, kwargs)


def layouts(name, trial, chance, each):
    """DTensor takes seconds to plan some of its own ops on two mesh dims, so those are for the long form."""
    for mesh in [(2,), (4,), (2, 3)] if each > 1 or name.removeprefix("nn.functional.") in CALLS else [(2,), (4,)]:
        found = [
            c
            for c in choices(trial.tensors, len(mesh), 16, chance)
            if not all(p.is_replicate() for own in c for p in own)
        ]
        yield from ((mesh, placements) for placements in chance.sample(found, min(each, len(found))))


def sweep_samples(ranks, device, record_property, name, most_samples, layouts_each):
    info, chance, counts = INFOS[name], random.Random(zlib.crc32(name.encode())), collections.Counter()
    samples = []
    first, *others = [dtype for dtype in DTYPES if info.supports_dtype(dtype, device)] or info.supported_dtypes(device)
    for dtype in [first, *chance.sample(others, min(1, len(others)))] if most_samples else [first, *others]:
        gradients = info.supports_autograd and dtype in (torch.float64, torch.complex128)
        made = islice(info.sample_inputs(device, dtype, gradients), most_samples and 60)  # some ops have thousands
        samples += [(sample, dtype == torch.float64) for sample in made]
    errors = [(each.sample_input, False) for each in info.error_inputs(device)] if info.error_inputs_func else []
    if most_samples:
        samples, errors = (chance.sample(each, min(most_samples, len(each))) for each in (samples, errors))
    failures = []
    for sample, thorough in [*samples, *errors]:
        trial = trial_of(name, info, sample)
        if isinstance(trial, str):
            counts[f"skipped: {trial}"] += 1
            continue
        counts["errors" if isinstance(trial.expected, Exception) else "samples"] += 1
        for mesh, placements in layouts(name, trial, chance, layouts_each if thorough else 1):
            counts["layouts"] += 1
            try:
                trial.check(ranks, mesh, placements)
            except Mismatch as mismatch:
                failures.append(f"{str(mismatch)[:300]} <- {sample.summary()} on {mesh} {placements}")
                break
    record_property("op_db", dict(counts))
    assert counts["layouts"] or not (counts["samples"] or counts["errors"])
    assert not failures, "\n".join([f"{len(failures)} samples fail", *failures[:4]])


@pytest.fixture(autouse=True)
def _quiet():
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "meshfold runs PyTorch ops")
        yield


@pytest.mark.parametrize("name", exhaustive_except(INFOS, *(name for names in CHOSEN.values() for name in names)))
def test_some_samples(ranks, device, record_property, name):
    sweep_samples(ranks, device, record_property, name, most_samples=2, layouts_each=1)


@pytest.mark.exhaustive
@pytest.mark.timeout(3600)  # max_pool2d has thousands of samples
@pytest.mark.parametrize("name", INFOS)
def test_all_samples(ranks, device, record_property, name):
    sweep_samples(ranks, device, record_property, name, most_samples=None, layouts_each=4)
