"""MinGRU in logarithms, and log-probabilities."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from puffer_train.core.errors import UsageError
from puffer_train.ops.reference.layers import widened


def log_coeffs_and_values(gate: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """log(1 - sigmoid(gate)), and log sigmoid(gate) + log candidate."""
    dtype, gate, hidden = gate.dtype, widened(gate), widened(hidden)
    log_candidate = torch.where(hidden >= 0, (hidden.clamp(min=0) + 0.5).log(), logsigmoid(hidden))
    return logsigmoid(-gate).to(dtype), (logsigmoid(gate) + log_candidate).to(dtype)


def fused_scan(log_coeffs: Tensor, log_values: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """h = exp(log_coeff) * h + exp(log_value) along T of (B, T, H); `state` is (B, 1, H)."""
    coeffs, values = widened(log_coeffs).exp(), widened(log_values).exp()
    states = [widened(state[:, 0])]
    for coeff, value in zip(coeffs.unbind(1), values.unbind(1), strict=True):
        states.append(coeff * states[-1] + value)
    out = torch.stack(states[1:], dim=1) if len(states) > 1 else values
    return out.to(log_coeffs.dtype), states[-1][:, None].to(state.dtype)


def logcumsumexp(x: Tensor) -> Tensor:
    """Along T of (B, T, H)."""
    return widened(x).logcumsumexp(1).to(x.dtype)


def batch_invariant_logp(
    logits: Tensor, target_ids: Tensor, ignore_index: int = -100, validate: bool = True
) -> Tensor:
    """The log-probability of each row's target, 0 where it is ignored and NaN if out of range."""
    targets = target_ids.long()
    ignored, columns = targets == ignore_index, targets.clamp(0, logits.shape[-1] - 1)
    wrong = (columns != targets) & ~ignored
    if validate and wrong.any():
        raise UsageError(f"target_ids must be ignore_index, or in 0 to {logits.shape[-1] - 1}")
    chosen = widened(logits).log_softmax(-1).gather(-1, columns[..., None])[..., 0]
    return chosen.masked_fill(ignored, 0.0).masked_fill(wrong, torch.nan)
