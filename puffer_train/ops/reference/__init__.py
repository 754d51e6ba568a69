"""Each operator's definition in plain PyTorch, for any float type on any device."""

from puffer_train.ops.reference.gated_delta import gated_delta_scan, gated_delta_update
from puffer_train.ops.reference.layers import mingru_gate, mingru_scan, rmsnorm
from puffer_train.ops.reference.log_space import (
    batch_invariant_logp,
    fused_scan,
    log_coeffs_and_values,
    logcumsumexp,
)
from puffer_train.ops.reference.ppo import advantages, fused_ppo_loss, ppo_loss
from puffer_train.ops.reference.sampling import sample_actions, sample_logits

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
    "rmsnorm",
    "sample_actions",
    "sample_logits",
]
