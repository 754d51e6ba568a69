"""A layer whose memory is a matrix for each head: values stored under keys."""

import torch
from torch import Tensor, nn

from puffer_train.policy.arithmetic import Arithmetic
from puffer_train.policy.network import matrix

HEAD_SIZE = 32  # of keys and of values


class GatedDeltaLayer(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.heads = -(-hidden // HEAD_SIZE)
        inner = self.heads * HEAD_SIZE
        self.sizes = [inner, inner, inner, self.heads, self.heads]  # q, k, v, a, b
        self.weight = matrix(sum(self.sizes), hidden)
        self.out_weight = matrix(hidden, inner)
        self.A_log = nn.Parameter(torch.zeros(self.heads))
        # At first a memory lasts about 50 steps.
        self.dt_bias = nn.Parameter(torch.full((self.heads,), -4.0))
        self.state_size = inner * HEAD_SIZE

    def forward(
        self, x: Tensor, state: Tensor, resets: Tensor, arithmetic: Arithmetic
    ) -> tuple[Tensor, Tensor]:
        *vectors, a, b = arithmetic.linear(x, self.weight).split(self.sizes, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, HEAD_SIZE)) for part in vectors)
        memory = state.unflatten(-1, (self.heads, HEAD_SIZE, HEAD_SIZE))
        # One step of the scan is the kernel of `gated_delta_update`, writing to a new state.
        out, memory = arithmetic.ops.gated_delta_scan(
            self.A_log, self.dt_bias, q, k, v, a, b, memory, resets, scale=1.0
        )
        return arithmetic.linear(out.flatten(-2), self.out_weight), memory.flatten(-3)
