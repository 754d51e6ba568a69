"""The copies of an environment that live in one process, and all that can be asked of them."""

import hashlib
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.core.spaces import SpaceError, Spaces
from puffer_train.core.teams import Team
from puffer_train.environments.adapters import Adapter, adapt
from puffer_train.environments.adapters.gym import VectorAdapter
from puffer_train.environments.buffers import StepArrays
from puffer_train.environments.frames import frame_of
from puffer_train.environments.isolation import current_folder
from puffer_train.environments.recipe import Recipe
from puffer_train.environments.shard import RAISED, Rules, Shard, users_traceback
from puffer_train.environments.wrappers import (
    call_attribute,
    has_attribute,
    layers,
    set_attribute,
)


class OnlyOnceError(Exception):
    """The environment could be made once in this process, but not twice."""


@dataclass(frozen=True)
class EnvDescription:
    """What the first copy shows of them all."""

    kind: str
    spaces: Spaces
    agents: int
    batched: bool
    turn_based: bool
    always_acting: bool
    gives_tensors: bool
    on_gpu: bool  # its tensors are
    is_atari: bool
    frames_per_second: float
    reset_seconds: float
    teams: tuple[Team, ...]
    whole_spaces: Spaces  # with the privileged parts that `spaces` withholds
    actor_spaces: Spaces | None = None  # once `spaces` has what a separate critic sees too


def copy_seed(seed: int, first_agent: int) -> int:
    """Unrelated for every pair, so that runs with nearby seeds share no episodes.

    It leaves room in 31 bits for a vector to add each member's number.
    """
    digest = hashlib.sha256(f"{seed} {first_agent}".encode()).digest()
    return int.from_bytes(digest[:4], "little") >> 2


def _tensors_in(value: Any) -> list[Any]:
    if isinstance(value, dict | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in _tensors_in(part)]
    return [value] * ("torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor))


class Host:
    def __init__(self, recipe: Recipe, seed: int, first_agent: int, render: bool) -> None:
        self.recipe, self.seed, self.first_agent, self.render = recipe, seed, first_agent, render
        self.adapters: dict[int, Adapter] = {}  # by the number of the copy
        self.shards: dict[int, Shard] = {}  # by group
        self.isolation = recipe.isolation

    def serve(self, method: str, args: tuple[Any, ...]) -> Any:
        """The way in to the methods below."""
        if method == "step":
            return self.isolation.step(self.shards[args[0]].step)
        with self.isolation:
            return getattr(self, method)(*args)

    def describe(self) -> EnvDescription:
        adapter = self.adapters[0] = self._make(0)
        start = time.perf_counter()
        self._reset(0)
        reset_seconds = time.perf_counter() - start
        metadata = getattr(adapter.env, "metadata", None) or {}
        tensors = _tensors_in(adapter.first[0]) if isinstance(adapter, VectorAdapter) else []
        return EnvDescription(
            kind=adapter.kind,
            spaces=(spaces := adapter.describe()),
            agents=adapter.agents,
            batched=adapter.batched,
            turn_based=adapter.turn_based,
            always_acting=adapter.always_acting,
            gives_tensors=bool(tensors),
            on_gpu=any(tensor.is_cuda for tensor in tensors),
            is_atari=adapter.is_atari,
            frames_per_second=metadata.get("render_fps") or 30,
            reset_seconds=reset_seconds,
            teams=adapter.teams,
            whole_spaces=adapter.describe_whole()
            if spaces.unused and not adapter.by_team
            else spaces,
        )

    def open(self, copies: list[int]) -> None:
        """Have these and no others. One that exists already may take another's number."""
        spare = sorted(set(self.adapters) - set(copies))
        for number in copies:
            if number in self.adapters:
                continue
            self.adapters[number] = self.adapters.pop(spare.pop()) if spare else self._make(number)
            self._reset(number)
        for number in spare:
            self._close(number)
        self.recipe.tell_of_changed_parameters()

    def _reset(self, number: int) -> None:
        adapter = self.adapters[number]
        first_agent = self.first_agent + number * adapter.agents
        # Anew, as a constructor may have given every copy the same seed. They differ from reset's.
        self.isolation.seed(number, copy_seed(~self.seed, first_agent))
        try:
            adapter.seed_spaces(copy_seed(self.seed, first_agent))
            adapter.reset(copy_seed(self.seed, first_agent))
        except SpaceError as error:
            raise UsageError(f"{self.recipe.name}: {error}.") from None

    def _make(self, number: int) -> Adapter:
        self.isolation.seed(number, copy_seed(~self.seed, ~(self.first_agent + number)))
        folder = current_folder()
        try:
            env = self.recipe.make(render=self.render and number == 0)
            if any(env is other.env for other in self.adapters.values()):
                raise ValueError("the callable returns the same object every time")
        except Exception as error:
            if len(self.adapters) == 1:
                raise OnlyOnceError(f"{type(error).__name__}: {error}") from error
            raise
        if not self.adapters:
            self.isolation.expect(map(type, layers(env)))
        elif current_folder() != folder:
            self.isolation.tell(
                f"Each copy of {self.recipe.name} moves to another folder, but those in one "
                "process all work in the last one's. Use whole paths in place of os.chdir."
            )
        adapter = adapt(env)
        adapter.by_team = self.recipe.by_team
        return adapter

    def attach(self, file: int, agents: int, groups: list[range], rules: Rules) -> None:
        """`file` holds the arrays of all `agents`. `groups` has this process's copies of each."""
        buffers = StepArrays.in_file(file, rules.spaces.layout, agents)
        for group, copies in enumerate(groups):
            if adapters := [self.adapters[number] for number in copies]:
                width = adapters[0].agents
                rows = buffers[copies.start * width : copies.stop * width]
                self.shards[group] = Shard(adapters, copies.start, rows, rules, self.isolation)
                self.shards[group].begin(reset=False)

    def restart(self) -> None:
        for shard in self.shards.values():
            shard.begin(reset=True)

    def rewind(self) -> None:
        for number in self.adapters:
            self._reset(number)
        for shard in self.shards.values():
            shard.finished = [0] * len(shard.finished)
            shard.begin(reset=False)

    def call(self, name: str, args: Any, kwargs: Any) -> dict[int, list[Any]]:
        results = {}
        for number, adapter in self.adapters.items():
            self.isolation.switch(number)
            results[number] = call_attribute(adapter.env, name, args, kwargs)
        return results

    def set_parameter(self, key: str, value: Any) -> None:
        for number, adapter in self.adapters.items():
            self.isolation.switch(number)
            if self.recipe.asks_for(key) and not has_attribute(adapter.env, key):
                raise UsageError(
                    f"{self.recipe.name} takes '{key}' when it is made, but a change in mid-run "
                    f"needs an attribute of that name. Keep it as self.{key}, or change it with a "
                    "method and trainer.call_env."
                )
            set_attribute(adapter.env, key, value)

    def frame(self) -> np.ndarray:
        name, env = self.recipe.name, self.adapters[0].env
        self.isolation.switch(0)
        return frame_of(
            env,
            name,
            "recorded or watched",
            lambda problem: self.isolation.tell(f"{name}: {problem}"),
        )

    def close(self, before_each: Callable[[], None]) -> None:
        self.shards.clear()  # a library may complain of a copy that outlives it, as ALE does
        with self.isolation.closing():
            for number in list(self.adapters):
                before_each()
                self._close(number)

    def _close(self, number: int) -> None:
        """A ready environment stays open: it is its maker's."""
        env = self.adapters.pop(number).env
        if self.recipe.ready or not hasattr(env, "close"):
            return
        self.isolation.switch(number)
        try:
            with suppress(NotImplementedError):
                env.close()
        except RAISED as error:
            self.isolation.tell(f"{self.recipe.name} failed to close:\n{users_traceback(error)}")
