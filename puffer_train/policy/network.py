"""The built-in network: an encoder, residual layers with memory, and one output matrix."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from puffer_train.backend.buffers import Observed
from puffer_train.policy.arithmetic import Arithmetic
from puffer_train.policy.scaling import ObservationScaler

if TYPE_CHECKING:
    from puffer_train.config import PolicyConfig

NORM_EPS = 1e-5


def matrix(rows: int, columns: int, gain: float = 1.0) -> nn.Parameter:
    bound = gain / math.sqrt(columns)
    return nn.Parameter(torch.empty(rows, columns).uniform_(-bound, bound))


class LinearEncoder(nn.Module):
    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        self.weight = matrix(hidden, features + 1, gain=math.sqrt(2))  # the last column is the bias


class Decoder(nn.Module):
    def __init__(self, hidden: int, head_size: int) -> None:
        super().__init__()
        self.weight = matrix(head_size + 1, hidden)  # the last row gives the value


class MinGruLayer(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.weight = matrix(3 * hidden, hidden)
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

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.weight = matrix(hidden, hidden)

    def forward(
        self, x: Tensor, state: Tensor, resets: Tensor, arithmetic: Arithmetic
    ) -> tuple[Tensor, Tensor]:
        return arithmetic.linear(x, self.weight).relu(), state


def _layer(cell: str, hidden: int) -> Any:
    if cell == "gated_delta":
        from puffer_train.policy.gated_delta import GatedDeltaLayer

        return GatedDeltaLayer(hidden)
    return {"mingru": MinGruLayer, "mlp": MlpLayer}[cell](hidden)


class Network(nn.Module):
    def __init__(self, encoder: nn.Module, config: "PolicyConfig", head_size: int) -> None:
        super().__init__()
        layers = [_layer(config.cell, config.hidden_size) for _ in range(config.num_layers)]
        self.encoder = encoder
        self.layers = nn.ModuleList(layers)
        self.decoder = Decoder(config.hidden_size, head_size)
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
        if isinstance(self.encoder, LinearEncoder):
            x = arithmetic.linear(arithmetic.inputs(scaler, observed.features), self.encoder.weight)
        else:
            x = self.encoder(scaler(observed.features), observed)
        states = []
        for layer, own in zip(self.layers, state.split(self._state_sizes, dim=1), strict=True):
            out, own = layer(arithmetic.ops.rmsnorm(x, None, NORM_EPS), own, resets, arithmetic)
            x = x + out
            states.append(own)
        head, value = arithmetic.linear(x, self.decoder.weight).tensor_split([-1], dim=-1)
        return head, value.squeeze(-1), torch.cat(states, dim=1, out=state_out)
