"""Plays one game at a time between two players, through PettingZoo's interface."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from puffer_train.agent import Agent
from puffer_train.core.errors import UsageError
from puffer_train.core.spaces import Spaces
from puffer_train.core.spaces.description import MASK_KEY
from puffer_train.environments import is_native
from puffer_train.environments.recipe import Recipe
from puffer_train.environments.wrappers import is_a
from puffer_train.evaluation.scoring import MAX_STEPS
from puffer_train.games.gym import make


class Contestant(NamedTuple):
    name: str
    agent: Agent | None  # None plays legal actions at random


class _Seat:
    """One of the game's agents, for one episode."""

    def __init__(self, player: Contestant, space: Any, greedy: bool) -> None:
        self._agent, self._space, self._greedy = player.agent, space, greedy
        self._state: Any = None

    def choose(self, observation: Any, info: Any, mask: Any) -> Any:
        info = info or {}
        mask = info.get(MASK_KEY, mask)
        if self._agent is None:
            return self._random(observation, mask)
        state = None if info.get("respawned") else self._state
        action, self._state = self._agent.act(observation, state, greedy=self._greedy, mask=mask)
        return action

    def _random(self, observation: Any, mask: Any) -> Any:
        if mask is None and isinstance(observation, Mapping):
            mask = observation.get(MASK_KEY)
        if mask is None or isinstance(mask, tuple):
            return self._space.sample(mask)
        flags = np.asarray(mask, bool).astype(np.int8)
        if (sizes := getattr(self._space, "nvec", None)) is None:
            return self._space.sample(flags)
        return self._space.sample(tuple(np.split(flags.ravel(), np.cumsum(sizes)[:-1])))


class Arena:
    def __init__(
        self, source: Any, parameters: Mapping[str, Any], max_steps: int | None, seed: int
    ) -> None:
        self._max_steps, self._seeds = max_steps or MAX_STEPS, np.random.default_rng(seed)
        self.name = source if isinstance(source, str) else "The environment"
        native = is_native(source)
        self._env = env = (
            make(source, **parameters) if native else Recipe(source, parameters).make()
        )
        try:
            self._sides = self._find_sides(native)
        except UsageError:
            env.close()
            raise
        for name in env.possible_agents:
            env.action_space(name).seed(self._next_seed())

    def check(self, player: Contestant) -> None:
        """It must be able to take every seat."""
        env, agent = self._env, player.agent
        for name in env.possible_agents:
            spaces = Spaces.from_gymnasium(env.observation_space(name), env.action_space(name))
            if agent and not agent.spaces.fits(spaces):
                raise UsageError(
                    f"{player.name} was trained for other spaces than {name} of {self.name} has.\n"
                    f"  trained for: {agent.spaces}\n  environment: {spaces}"
                )

    def play(self, first: Contestant, second: Contestant, greedy: bool) -> tuple[float, int]:
        """By how much the first side's mean return was higher, and a hash of all the moves."""
        env, moves = self._env, list[str]()
        seats = {
            name: _Seat(player, env.action_space(name), greedy)
            for player, side in zip((first, second), self._sides, strict=True)
            for name in side
        }
        returns = (self._in_turns if is_a(env, "AECEnv") else self._at_once)(seats, moves)
        ours, theirs = (np.mean([returns[name] for name in side]) for side in self._sides)
        if not np.isfinite(ours - theirs):
            raise UsageError(f"{self.name} gave a reward that is not finite.")
        return float(ours - theirs), hash(tuple(moves))

    def close(self) -> None:
        self._env.close()

    def _in_turns(self, seats: Mapping[Any, _Seat], moves: list[str]) -> Mapping[Any, float]:
        env, returns = self._env, defaultdict[Any, float](float)
        env.reset(seed=self._next_seed())
        for name in env.agent_iter(self._max_steps):
            observation, _, terminated, truncated, info = env.last()
            if terminated or truncated:
                env.step(None)
                continue
            action = seats[name].choose(observation, info, self._own_masks())
            moves.append(str(action))
            env.step(action)
            for paid, reward in env.rewards.items():
                returns[paid] += float(reward)
        return returns

    def _at_once(self, seats: Mapping[Any, _Seat], moves: list[str]) -> Mapping[Any, float]:
        env, returns = self._env, defaultdict[Any, float](float)
        seen, infos = env.reset(seed=self._next_seed())
        playing = list(env.agents)
        for _ in range(self._max_steps):
            masks = self._own_masks() or {}
            actions = {x: seats[x].choose(seen[x], infos.get(x), masks.get(x)) for x in playing}
            moves.append(str(actions))
            seen, rewards, terminated, truncated, infos = env.step(actions)
            for paid, reward in rewards.items():
                returns[paid] += float(reward)
            if not (
                playing := [x for x in env.agents if not (terminated.get(x) or truncated.get(x))]
            ):
                break
        return returns

    def _own_masks(self) -> Any:
        method = getattr(self._env.unwrapped, "action_masks", None)
        return method() if callable(method) else None

    def _next_seed(self) -> int:
        return int(self._seeds.integers(2**31))

    def _find_sides(self, native: bool) -> list[list[Any]]:
        names = list(getattr(self._env, "possible_agents", ()))
        sides = getattr(self._env, "teams", None) if native else None
        if not sides and len(names) == 2:
            sides = [[name] for name in names]
        if not sides:
            by_stem = itertools.groupby(names, lambda name: str(name).rpartition("_")[0])
            sides = [list(side) for _, side in by_stem]
        if len(sides) != 2:
            raise UsageError(
                f"{self.name} does not have two sides. A match needs two agents, two teams of a "
                "native game, or two kinds of name, as red_0 and blue_0. Its [env] keys may give "
                "it those."
            )
        return sides
