"""The policy's layers: MinGRU and RMSNorm."""

import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    """In the type that arithmetic is done in: float32, or float64 if it is that already."""
    return x if x.dtype == torch.float64 else x.float()


def candidate(hidden: Tensor) -> Tensor:
    return torch.where(hidden >= 0, hidden + 0.5, hidden.sigmoid())


def mingru_gate(
    state: Tensor, combined: Tensor, reset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """One step: `state` (B, H), `combined` (B, 3H), `reset` (B,). Gives (out, state)."""
    hidden, gate, proj = widened(combined).chunk(3, dim=-1)
    if reset is not None:
        state = torch.where(reset[:, None], 0.0, state)
    state = state + gate.sigmoid() * (candidate(hidden) - state)
    return (proj.sigmoid() * state).to(combined.dtype), state


def mingru_scan(
    combined: Tensor, state: Tensor, reset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """T steps: `combined` (B, T, 3H), `state` (B, H), `reset` (B, T). Gives (out, state)."""
    hidden, gate, proj = widened(combined).chunk(3, dim=-1)
    steps = zip(candidate(hidden).unbind(1), gate.sigmoid().unbind(1), strict=True)
    states = []
    for step, (target, update) in enumerate(steps):
        if reset is not None:
            state = torch.where(reset[:, step, None], 0.0, state)
        state = state + update * (target - state)
        states.append(state)
    history = torch.stack(states, dim=1) if states else hidden
    return (proj.sigmoid() * history).to(combined.dtype), state


def rmsnorm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """`x` over the root of its mean square along the last dimension, times `weight`."""
    wide = widened(x)
    normed = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (normed if weight is None else normed * weight).to(x.dtype)
