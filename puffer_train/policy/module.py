"""The policy as a torch module."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from puffer_train.backend.buffers import Observed
from puffer_train.config import PolicyConfig
from puffer_train.core.notes import note
from puffer_train.core.spaces import Spaces
from puffer_train.core.user_code import GENERATORS_LOCK
from puffer_train.policy.arithmetic import PLAIN, Arithmetic
from puffer_train.policy.custom import UserEncoder, UserNetwork
from puffer_train.policy.encoders import BuiltinEncoder
from puffer_train.policy.network import LinearEncoder, Network
from puffer_train.policy.scaling import ObservationScaler


class Policy(nn.Module):
    def __init__(
        self, spaces: Spaces, config: PolicyConfig, network: Any, own_code: list[str]
    ) -> None:
        super().__init__()
        self.layout, self.config = spaces.layout, config
        self.own_code = own_code  # the [policy] keys that the user's code stands in for
        self.scaler = ObservationScaler(config.normalize_observations, spaces.scaled_features)
        self.network = network
        continuous = self.layout.continuous
        self.log_std = (
            nn.Parameter(torch.full((continuous,), config.initial_log_std)) if continuous else None
        )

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

    def flatten(self) -> Tensor:
        """Move the parameters that learn, or all if none does, into one buffer of views."""
        every = [
            weight for weight in (*self.network.parameters(), self.log_std) if weight is not None
        ]
        return flatten(list(self.trained().values()) or every)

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


def flatten(weights: list[nn.Parameter]) -> Tensor:
    """One buffer, of which the weights become views."""
    flat = torch.cat([weight.detach().flatten() for weight in weights])
    for weight, place in zip(weights, flat.split([x.numel() for x in weights]), strict=True):
        weight.data = place.view(weight.shape)
    return flat


class PolicyTensors:
    """Engines and graphs hold the addresses of a policy's tensors, which a user may replace.

    `load_state_dict(assign=True)` does so, and so does `weight.data = ...`.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy, self._trained = policy, list(policy.trained())
        self._places = [
            (module, name, tensor, tensor.data)
            for module in policy.modules()
            for name, tensor in (
                *module.named_parameters(recurse=False),
                *(module.named_buffers(recurse=False) if module is policy.scaler else ()),
            )
        ]
        self._lent: Tensor | None = None

    def lend(self) -> None:
        """The user's code is about to have a turn."""
        self._lent = self._values()

    def were_edited(self) -> bool:
        """Since they were lent, and now taken back."""
        lent, self._lent = self._lent, None
        return lent is not None and not torch.equal(lent, self._values())

    def _values(self) -> Tensor:
        places = (place.flatten() for *_, place in self._places if place.numel())
        return torch.cat([place.view(torch.uint8) for place in places])

    def take_back(self) -> None:
        """Put the new values where the old ones lay."""
        for module, name, own, place in self._places:
            if (current := getattr(module, name)).data_ptr() != place.data_ptr():
                place.copy_(current.data)
                if not isinstance(module, nn.RNNBase):  # cuDNN's have a buffer of their own
                    own.data = place
                setattr(module, name, own)
        if list(self._policy.trained()) != self._trained:
            for name, weight in self._policy.named_parameters():
                weight.requires_grad_(name in self._trained)
            note(
                "Weights cannot be frozen or thawed once a Trainer is made. Do it in an encoder or "
                "a policy of your own."
            )


def build_policy(
    spaces: Spaces,
    config: PolicyConfig,
    seed: int,
    *,
    encoder: Any = None,
    factory: Any = None,
) -> Policy:
    """A new policy on the CPU, which depends on `seed` alone."""
    own_code = [key for key, code in (("encoder", encoder), ("factory", factory)) if code]
    generator, hidden = torch.Generator().manual_seed(seed), config.hidden_size
    first: nn.Module
    if factory:
        with _seeded_globally(seed, generator):
            return Policy(spaces, config, UserNetwork(spaces, factory), own_code)
    if encoder or spaces.needs_encoder:
        with _seeded_globally(seed, generator):
            first = (
                UserEncoder(spaces, hidden, encoder) if encoder else BuiltinEncoder(spaces, hidden)
            )
    else:
        first = LinearEncoder(spaces.layout.features, hidden, generator)
    network = Network(first, config, spaces.layout.head_size, generator)
    return Policy(spaces, config, network, own_code)


@contextlib.contextmanager
def _seeded_globally(seed: int, generator: torch.Generator) -> Iterator[None]:
    """For modules that draw from the process's own generators, which are then put back.

    `generator` goes on from where they left torch's.
    """
    with GENERATORS_LOCK, torch.random.fork_rng(devices=[]), contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        yield
        generator.set_state(torch.default_generator.get_state())
