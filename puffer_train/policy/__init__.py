"""The policy: observation scaling, a network with memory, and a Gaussian head's deviations."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from puffer_train.backend.buffers import Observed
from puffer_train.policy.arithmetic import PLAIN, Arithmetic
from puffer_train.policy.network import LinearEncoder, Network
from puffer_train.policy.scaling import ObservationScaler

if TYPE_CHECKING:
    from puffer_train.config import PolicyConfig
    from puffer_train.core.spaces import Spaces


class Policy(nn.Module):
    def __init__(
        self, spaces: "Spaces", config: "PolicyConfig", network: Any, own_code: bool
    ) -> None:
        super().__init__()
        self.layout, self.config = spaces.layout, config
        self.own_code = own_code  # some of the network is the user's
        self.scaler = ObservationScaler(config.normalize_observations, spaces.scaled_features)
        self.network = network
        continuous = self.layout.continuous
        self.log_std = nn.Parameter(torch.zeros(continuous)) if continuous else None

    @property
    def state_size(self) -> int:
        return int(self.network.state_size)

    @property
    def is_plain(self) -> bool:
        """Whether it is the built-in network on flat features, as the fused engines need."""
        return isinstance(getattr(self.network, "encoder", None), LinearEncoder)

    def trained(self) -> dict[str, nn.Parameter]:
        """The parameters that learn, in the order of the flat buffer."""
        named = dict(self.network.named_parameters("network"))
        if self.log_std is not None:
            named["log_std"] = self.log_std
        return {name: weight for name, weight in named.items() if weight.requires_grad}

    def initial_state(self, agents: int) -> Tensor:
        return self.network.initial_state(agents).to(self.scaler.scale.device)

    def forward(
        self,
        observed: Observed,
        state: Tensor,
        resets: Tensor,
        arithmetic: Arithmetic = PLAIN,
        state_out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """From (B, T, ...) raw observations to the head, the (B, T) values and the last state.

        The state is written to `state_out` if that is given, which may be `state` itself.
        """
        if isinstance(self.network, Network):
            return self.network(self.scaler, observed, state, resets, arithmetic, state_out)
        head, value, state = self.network(self.scaler(observed.features), observed, state, resets)
        return head, value, state if state_out is None else state_out.copy_(state)


def build_policy(
    spaces: "Spaces",
    config: "PolicyConfig",
    seed: int,
    *,
    encoder: Callable[..., nn.Module] | None = None,
    factory: Callable[..., nn.Module] | None = None,
) -> Policy:
    """A new policy on the CPU. It leaves torch's random numbers as they were."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network: nn.Module
        if factory is not None:
            from puffer_train.policy.custom import UserNetwork

            network = UserNetwork(spaces, factory)
        else:
            first = _encoder(spaces, config.hidden_size, encoder)
            network = Network(first, config, spaces.layout.head_size)
    return Policy(spaces, config, network, own_code=bool(encoder or factory))


def _encoder(spaces: "Spaces", hidden: int, own: Callable[..., nn.Module] | None) -> nn.Module:
    if own is not None:
        from puffer_train.policy.custom import UserEncoder

        return UserEncoder(spaces, hidden, own)
    if spaces.needs_encoder:
        from puffer_train.policy.encoders import BuiltinEncoder

        return BuiltinEncoder(spaces, hidden)
    return LinearEncoder(spaces.layout.features, hidden)
