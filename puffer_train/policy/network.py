"""The built-in network: an encoder, residual layers with a hidden state, and one output matrix."""

import math
from typing import Any

import torch
from torch import Generator, Tensor, nn

from puffer_train.backend.buffers import Observed
from puffer_train.config import PolicyConfig
from puffer_train.policy.arithmetic import Arithmetic
from puffer_train.policy.encoders import BuiltinEncoder
from puffer_train.policy.initial import DT_BIAS, ENCODER_GAIN, HEAD_SIZE, delta_heads
from puffer_train.policy.scaling import ObservationScaler

NORM_EPS = 1e-5


def matrix(rows: int, columns: int, generator: Generator, gain: float = 1.0) -> nn.Parameter:
    bound = gain / math.sqrt(columns)
    return nn.Parameter(torch.empty(rows, columns).uniform_(-bound, bound, generator=generator))


class LinearEncoder(nn.Module):
    def __init__(self, features: int, hidden: int, generator: Generator) -> None:
        super().__init__()
        self.weight = matrix(hidden, features + 1, generator, ENCODER_GAIN)  # the bias comes last


class Decoder(nn.Module):
    def __init__(
        self, hidden: int, head_size: int, action_gain: float, generator: Generator
    ) -> None:
        super().__init__()
        self.weight = matrix(head_size + 1, hidden, generator)  # the last row gives the value
        self.weight.data[:-1] *= action_gain


class MinGruLayer(nn.Module):
    def __init__(self, hidden: int, generator: Generator) -> None:
        super().__init__()
        self.weight = matrix(3 * hidden, hidden, generator)
        self.state_size = hidden

    def forward(
        self, x: Tensor, state: Tensor, resets: Tensor, arithmetic: Arithmetic
    ) -> tuple[Tensor, Tensor]:
        combined = arithmetic.linear(x, self.weight)
        if x.shape[1] > 1 or combined.requires_grad:
            return arithmetic.ops.mingru_scan(combined, state, resets)
        out, state = arithmetic.ops.mingru_gate(state, combined[:, 0], resets[:, 0])
        return out[:, None], state


class MlpLayer(nn.Module):
    state_size = 0

    def __init__(self, hidden: int, generator: Generator) -> None:
        super().__init__()
        self.weight = matrix(hidden, hidden, generator)

    def forward(
        self, x: Tensor, state: Tensor, resets: Tensor, arithmetic: Arithmetic
    ) -> tuple[Tensor, Tensor]:
        return arithmetic.linear(x, self.weight).relu(), state


class GatedDeltaLayer(nn.Module):
    """Its state is a matrix for each head: values stored under keys."""

    def __init__(self, hidden: int, generator: Generator) -> None:
        super().__init__()
        self.heads = delta_heads(hidden)
        inner = self.heads * HEAD_SIZE
        self.sizes = [inner, inner, inner, self.heads, self.heads]  # q, k, v, a, b
        self.weight = matrix(sum(self.sizes), hidden, generator)
        self.out_weight = matrix(hidden, inner, generator)
        self.A_log = nn.Parameter(torch.zeros(self.heads))
        self.dt_bias = nn.Parameter(torch.full((self.heads,), DT_BIAS))
        self.state_size = inner * HEAD_SIZE

    def forward(
        self, x: Tensor, state: Tensor, resets: Tensor, arithmetic: Arithmetic
    ) -> tuple[Tensor, Tensor]:
        *vectors, a, b = arithmetic.linear(x, self.weight).split(self.sizes, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, HEAD_SIZE)) for part in vectors)
        matrices = state.unflatten(-1, (self.heads, HEAD_SIZE, HEAD_SIZE))
        # One step of the scan is the kernel of `gated_delta_update`, writing to a new state.
        out, matrices = arithmetic.ops.gated_delta_scan(
            self.A_log, self.dt_bias, q, k, v, a, b, matrices, resets, scale=1.0
        )
        return arithmetic.linear(out.flatten(-2), self.out_weight), matrices.flatten(-3)


CELLS: dict[str, Any] = {"mingru": MinGruLayer, "gated_delta": GatedDeltaLayer, "mlp": MlpLayer}


class Network(nn.Module):
    def __init__(
        self, encoder: nn.Module, config: PolicyConfig, head_size: int, generator: Generator
    ) -> None:
        super().__init__()
        hidden, cell = config.hidden_size, CELLS[config.cell]
        layers = [cell(hidden, generator) for _ in range(config.num_layers)]
        self.encoder = encoder
        self.layers = nn.ModuleList(layers)
        self.decoder = Decoder(hidden, head_size, config.initial_action_gain, generator)
        self._state_sizes = [layer.state_size for layer in layers]
        self.state_size = sum(self._state_sizes)

    def initial_state(self, agents: int) -> Tensor:
        return torch.zeros(agents, self.state_size)

    def forward(
        self,
        scaler: ObservationScaler,
        observed: Observed,
        state: Tensor,
        resets: Tensor,
        arithmetic: Arithmetic,
        state_out: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        x, states = self.embed(scaler, observed, state, resets, arithmetic)
        return *self.decode(x, arithmetic), torch.cat(states, dim=1, out=state_out)

    def embed(
        self,
        scaler: ObservationScaler,
        observed: Observed,
        state: Tensor,
        resets: Tensor,
        arithmetic: Arithmetic,
    ) -> tuple[Tensor, list[Tensor]]:
        """The last layer's output, and each layer's last state."""
        if isinstance(self.encoder, LinearEncoder):
            x = arithmetic.linear(arithmetic.inputs(scaler, observed.features), self.encoder.weight)
        elif isinstance(self.encoder, BuiltinEncoder):
            x = self.encoder(scaler(observed.features), observed, arithmetic.image_dtype)
        else:
            x = self.encoder(scaler(observed.features), observed)
        states = []
        for layer, own in zip(self.layers, state.split(self._state_sizes, dim=1), strict=True):
            out, own = layer(arithmetic.ops.rmsnorm(x, None, NORM_EPS), own, resets, arithmetic)
            x = x + out
            states.append(own)
        return x, states

    def decode(self, x: Tensor, arithmetic: Arithmetic) -> tuple[Tensor, Tensor]:
        head, value = arithmetic.linear(x, self.decoder.weight).tensor_split([-1], dim=-1)
        return head, value.squeeze(-1)
