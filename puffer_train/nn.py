"""Layers on the fused operators, for any PyTorch model."""

import torch
from torch import Tensor, nn

from puffer_train import ops
from puffer_train.core.errors import UsageError

__all__ = ["MinGRU"]


class MinGRU(nn.Module):
    """A MinGRU layer with an output gate: one matrix product, then `ops.mingru_scan`."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool = False) -> None:
        super().__init__()
        self.input_size, self.hidden_size = input_size, hidden_size
        self.linear = nn.Linear(input_size, 3 * hidden_size, bias=bias)

    def initial_state(self, batch: int) -> Tensor:
        """Zeros of (batch, hidden_size). The state is float32 whatever the weights are."""
        return self.linear.weight.new_zeros(batch, self.hidden_size, dtype=torch.float32)

    def forward(
        self, x: Tensor, state: Tensor | None = None, reset: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Gives (out, state) for sequences `x` (B, T, input_size) or one step (B, input_size).

        `reset`, (B, T) or (B,), zeroes the state before the steps where it is true.
        """
        if x.dim() not in (2, 3) or x.shape[-1] != self.input_size:
            size = self.input_size
            raise UsageError(f"x must be (B, T, {size}) or (B, {size}), not {tuple(x.shape)}")
        combined = self.linear(x)
        state = self.initial_state(x.shape[0]) if state is None else state
        if x.dim() == 2:
            return ops.mingru_gate(state, combined, reset)
        return ops.mingru_scan(combined, state, reset)
