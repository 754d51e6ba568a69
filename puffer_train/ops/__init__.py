"""Fused operators for CUDA and the CPU. `puffer_train.ops.reference` defines them."""

from puffer_train.ops.gated_delta import gated_delta_scan, gated_delta_update
from puffer_train.ops.log_space import fused_scan, log_coeffs_and_values, logcumsumexp
from puffer_train.ops.logp import batch_invariant_logp
from puffer_train.ops.mingru import mingru_gate, mingru_scan
from puffer_train.ops.norm import rmsnorm
from puffer_train.ops.ppo import advantages, fused_ppo_loss, ppo_loss
from puffer_train.ops.sampling import sample_actions, sample_logits

__all__ = [
    "advantages",
    "batch_invariant_logp",
    "fused_ppo_loss",
    "fused_scan",
    "gated_delta_scan",
    "gated_delta_update",
    "log_coeffs_and_values",
    "logcumsumexp",
    "mingru_gate",
    "mingru_scan",
    "ppo_loss",
    "reference",
    "rmsnorm",
    "sample_actions",
    "sample_logits",
]
