"""Fused ops for language models, on plain tensors and DTensors. Only the names listed here are public.

The rest of this package is what `meshfold.enable()` takes over: a folder for each family of ops.
"""

from meshfold.ops.fused.gate import swiglu
from meshfold.ops.fused.grouped_matmul import grouped_matmul_add_
from meshfold.ops.fused.linear_loss import linear_cross_entropy
from meshfold.ops.fused.loss import cross_entropy
from meshfold.ops.fused.norms import add_rms_norm, rms_norm
from meshfold.ops.fused.rotary import rotary_mul
from meshfold.ops.order.sampling import sample
from meshfold.ops.recurrent.delta import gated_delta_rule
from meshfold.ops.recurrent.state_space import mamba2_scan, selective_scan
from meshfold.ops.sdpa.attend import attention

__all__ = [
    "add_rms_norm",
    "attention",
    "cross_entropy",
    "gated_delta_rule",
    "grouped_matmul_add_",
    "linear_cross_entropy",
    "mamba2_scan",
    "rms_norm",
    "rotary_mul",
    "sample",
    "selective_scan",
    "swiglu",
]
