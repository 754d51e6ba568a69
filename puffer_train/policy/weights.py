"""A policy's numbers on a device. The fused engines need no more, so its module is made late."""

import copy
import math
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from puffer_train.backend import arrays, memory
from puffer_train.backend.arrays import Array
from puffer_train.backend.devices import own_defaults
from puffer_train.config import Config, PolicyConfig
from puffer_train.core.device import CPU, Device
from puffer_train.core.schema import Layout
from puffer_train.core.spaces import Spaces
from puffer_train.core.teams import Team
from puffer_train.core.user_code import load_callable
from puffer_train.policy import Code
from puffer_train.policy.initial import (
    Scaling,
    layer_shapes,
    plain_parameters,
    plain_shapes,
    plain_state_size,
)

if TYPE_CHECKING:
    from puffer_train.policy.module import Policy


class Weights:
    """`parameters` is one flat buffer. The tensors of `module` are the same memory."""

    teams: tuple[Team, ...] = ()  # if each has its own policy

    def __init__(
        self, spaces: Spaces, config: PolicyConfig, scaling: Scaling, source: "Array | Policy"
    ) -> None:
        """`source` is the built-in network's flat parameters, or any policy's module."""
        self.spaces, self.layout, self.config = spaces, spaces.layout, config
        self.scaling, self.device = scaling, arrays.device_of(scaling.scale)
        self.own_code: list[str] = getattr(source, "own_code", [])
        # Whether it is the built-in network on flat features, as the fused engines need.
        self.is_plain: bool = getattr(source, "is_plain", True)
        if callable(source):
            self.module, self.state_size = source, source.state_size
        else:
            self.parameters = source
            self.state_size = plain_state_size(config)

    @classmethod
    def of(cls, module: "Policy", spaces: Spaces) -> "Weights":
        own = (getattr(module.scaler, name, None) for name in Scaling.table)
        scaling = Scaling(*own).map(lambda x: x.numpy() if x.is_cpu else x)
        weights = cls(spaces, module.config, scaling, module)
        weights.layout = module.layout
        return weights

    @property
    def each(self) -> tuple["Weights", ...]:
        """Those of each team, or these alone."""
        return (self,)

    @property
    def has_module(self) -> bool:
        return "module" in vars(self)

    @cached_property
    def module(self) -> "Policy":
        """This imports torch."""
        from puffer_train.policy.module import build_policy

        with own_defaults():
            module = build_policy(self.spaces, self.config, seed=0)
        module.layout = self.layout
        for name, array in self._plain_parameters().items():
            module.get_parameter(name).data = arrays.tensor(array)
        for name, array in self.scaling.arrays().items():
            setattr(module.scaler, name, arrays.tensor(array))
        return module

    @cached_property
    def parameters(self) -> Array:
        """Those that learn, or all if none does. A module's own become views of it."""
        return self.module.flatten()

    @property
    def log_std(self) -> Array | None:
        """A plain policy's last parameters."""
        if not self.is_plain:
            return self.module.log_std
        return self.parameters[-self.layout.continuous :] if self.layout.continuous else None

    @property
    def count(self) -> int:
        """Of all parameters, frozen ones too."""
        if self.has_module:
            return sum(weight.numel() for weight in self.module.parameters())
        return len(self.parameters)

    @property
    def partly_frozen(self) -> bool:
        return self.has_module and 0 < len(self.module.trained()) < len([*self.module.parameters()])

    def initial_state(self, agents: int) -> Array:
        if self.own_code:
            return arrays.placed(self.module.initial_state(agents), self.device)
        memory.require(4 * agents * self.state_size, self.device)
        return arrays.full((agents, self.state_size), "float32", self.device)

    def saved(self) -> dict[str, Array]:
        """The live arrays, by their names in a checkpoint."""
        own = self.module.state_dict() if self.has_module else self._plain_parameters()
        named = {f"policy.{name}": array for name, array in own.items()}
        return named if self.has_module else named | self.scaling.saved()

    def load(self, saved: Mapping[str, Array]) -> None:
        if self.has_module:
            own = {name.removeprefix("policy."): arrays.tensor(x) for name, x in saved.items()}
            self.module.load_state_dict(own)
        else:
            for name, array in self.saved().items():
                arrays.copy(array, saved[name])

    def copy_to(self, device: Device, layout: Layout | None = None) -> "Weights":
        """`layout` may differ from its own in having masks."""
        if self.has_module:
            module = copy.deepcopy(self.module).to(device)
            module.layout = layout or self.layout
            return Weights.of(module, self.spaces)
        scaling = self.scaling.map(lambda array: arrays.placed(array, device))
        weights = Weights(self.spaces, self.config, scaling, arrays.placed(self.parameters, device))
        weights.layout = layout or self.layout
        return weights

    def _plain_parameters(self) -> dict[str, Array]:
        named, start = {}, 0
        for name, shape in plain_shapes(self.layout, self.config).items():
            named[name] = self.parameters[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
        return named


def new_weights(
    spaces: Spaces, config: Config, device: Device, encoder: Code = None, factory: Code = None
) -> Weights:
    """From the seed alone, with the user's code as it was given or as the config names it."""

    def found(given: Code, named: str | None) -> Any:
        return given if callable(given) else named and load_callable(named)

    policy, seed = config.policy, config.base.seed
    encoder, factory = found(encoder, policy.encoder), found(factory, policy.factory)
    if not factory:
        least = 4 * policy.num_layers * sum(map(math.prod, layer_shapes(policy).values()))
        memory.require(least, CPU, memory.POLICY_KEYS)
    if encoder or factory or spaces.needs_encoder:
        from puffer_train.policy.module import build_policy

        with own_defaults():
            module = build_policy(spaces, policy, seed, encoder=encoder, factory=factory)
        return Weights.of(module.to(device), spaces)
    scaling = Scaling.initial(policy.normalize_observations, spaces.scaled_features)
    parameters = plain_parameters(spaces.layout, policy, seed)
    return Weights(spaces, policy, scaling, parameters).copy_to(device)
