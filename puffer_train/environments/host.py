"""The instances that live in one process, and all that can be asked of them."""

import hashlib
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.core.spaces import SpaceError, Spaces
from puffer_train.environments.adapters import Adapter, adapt
from puffer_train.environments.adapters.gym import VectorAdapter
from puffer_train.environments.buffers import Buffers
from puffer_train.environments.recipe import Recipe
from puffer_train.environments.shard import Outcome, Rules, Shard
from puffer_train.environments.wrappers import (
    call_attribute,
    has_attribute,
    set_attribute,
)


class OnlyOnceError(Exception):
    """The environment could be made once in this process, but not twice."""


@dataclass(frozen=True)
class EnvDescription:
    """What the first instance shows of them all."""

    kind: str
    spaces: Spaces
    agents: int
    batched: bool
    turn_based: bool
    always_acting: bool
    gives_tensors: bool
    frames_per_second: float
    reset_seconds: float


def instance_seed(seed: int, first_agent: int) -> int:
    """Unrelated for every pair, so that runs with nearby seeds share no episodes.

    It leaves room in 31 bits for a vector to add each member's number.
    """
    digest = hashlib.sha256(f"{seed} {first_agent}".encode()).digest()
    return int.from_bytes(digest[:4], "little") >> 2


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, dict | tuple):
        return any(map(_holds_tensor, value.values() if isinstance(value, dict) else value))
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


class Host:
    def __init__(self, recipe: Recipe, seed: int, first_agent: int, render: bool) -> None:
        self.recipe, self.seed, self.first_agent, self.render = recipe, seed, first_agent, render
        self.adapters: dict[int, Adapter] = {}  # by the number of the instance
        self.shards: dict[int, Shard] = {}  # by group

    def describe(self) -> EnvDescription:
        adapter = self.adapters[0] = self._make(0)
        start = time.perf_counter()
        self._reset(0)
        reset_seconds = time.perf_counter() - start
        metadata = getattr(adapter.env, "metadata", None) or {}
        return EnvDescription(
            kind=adapter.kind,
            spaces=adapter.describe(),
            agents=adapter.agents,
            batched=adapter.batched,
            turn_based=adapter.turn_based,
            always_acting=adapter.always_acting,
            gives_tensors=isinstance(adapter, VectorAdapter) and _holds_tensor(adapter.first[0]),
            frames_per_second=metadata.get("render_fps") or 30,
            reset_seconds=reset_seconds,
        )

    def open(self, instances: list[int]) -> None:
        """Have these and no others. One that exists already may take another's number."""
        spare = [self.adapters.pop(number) for number in set(self.adapters) - set(instances)]
        for number in instances:
            if number not in self.adapters:
                self.adapters[number] = spare.pop() if spare else self._make(number)
                self._reset(number)

    def _reset(self, number: int) -> None:
        adapter = self.adapters[number]
        try:
            adapter.reset(instance_seed(self.seed, self.first_agent + number * adapter.agents))
        except SpaceError as error:
            raise UsageError(f"{self.recipe.name}: {error}.") from None

    def _make(self, number: int) -> Adapter:
        try:
            env = self.recipe.make(render=self.render and number == 0)
            if any(env is other.env for other in self.adapters.values()):
                raise ValueError("the callable returns the same object every time")
        except Exception as error:
            if len(self.adapters) == 1:
                raise OnlyOnceError(f"{type(error).__name__}: {error}") from error
            raise
        return adapt(env)

    def attach(self, buffers: Buffers, groups: list[range], rules: Rules) -> None:
        """`groups` has this process's instances of each group."""
        for group, instances in enumerate(groups):
            if instances:
                adapters = [self.adapters[number] for number in instances]
                width = adapters[0].agents
                rows = buffers[instances.start * width : instances.stop * width]
                self.shards[group] = Shard(adapters, instances.start, rows, rules)
                self.shards[group].begin(reset=False)

    def step(self, group: int) -> Outcome | None:
        return self.shards[group].step()

    def restart(self) -> None:
        for shard in self.shards.values():
            shard.begin(reset=True)

    def call(self, name: str, args: Any, kwargs: Any) -> dict[int, list[Any]]:
        return {n: call_attribute(one.env, name, args, kwargs) for n, one in self.adapters.items()}

    def set_parameter(self, key: str, value: Any) -> None:
        for adapter in self.adapters.values():
            if self.recipe.asks_for(key) and not has_attribute(adapter.env, key):
                raise UsageError(
                    f"{self.recipe.name} takes '{key}' when it is made, but a change in mid-run "
                    f"needs an attribute of that name. Keep it as self.{key}, or change it with a "
                    "method and trainer.call_env."
                )
            set_attribute(adapter.env, key, value)

    def frame(self) -> np.ndarray:
        try:
            picture = self.adapters[0].env.render()
        except NotImplementedError:
            picture = None
        if isinstance(picture, list | tuple) and picture:
            picture = picture[0]  # a vector gives one for each member
        picture = np.asarray(picture.cpu() if _holds_tensor(picture) else picture)
        picture = picture[0] if picture.ndim == 4 else picture
        if picture.ndim != 3 or picture.shape[2] < 3:
            raise UsageError(
                f"{self.recipe.name} gives no picture. With render_mode 'rgb_array', render() "
                "must return a (height, width, 3) array of uint8."
            )
        return np.array(picture[..., :3], np.uint8)

    def close(self) -> None:
        """A ready environment stays open: it is its maker's."""
        adapters, self.adapters = self.adapters, {}
        for adapter in () if self.recipe.ready else adapters.values():
            with suppress(NotImplementedError, AttributeError):
                adapter.env.close()
