"""Plays one game at a time, through Gymnasium's or PettingZoo's interface."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from puffer_train.agent import Agent
from puffer_train.core.errors import UsageError
from puffer_train.core.spaces import Spaces
from puffer_train.core.spaces.description import MASK_KEY
from puffer_train.core.teams import seats_by_name
from puffer_train.environments import is_native
from puffer_train.environments.frames import frame_of
from puffer_train.environments.recipe import Recipe
from puffer_train.environments.wrappers import is_a
from puffer_train.evaluation.scoring import MAX_STEPS
from puffer_train.games.gym import make

_ALONE = "player"


class Contestant(NamedTuple):
    name: str
    # One for every seat, or one for each side. With none it plays legal actions at random.
    agents: tuple[Agent, ...] = ()

    def agent_for(self, side: int) -> Agent | None:
        return self.agents[side % len(self.agents)] if self.agents else None


class Chooser(Protocol):
    def choose(self, observation: Any, info: Any, mask: Any) -> Any: ...


class _Seat:
    """One of the game's agents, for one episode."""

    def __init__(self, agent: Agent | None, space: Any, greedy: bool) -> None:
        self._agent, self._space, self._greedy = agent, space, greedy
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
    """`sides` holds the names of each side's seats. A game without teams has one side."""

    def __init__(
        self,
        source: Any,
        parameters: Mapping[str, Any],
        max_steps: int | None,
        seed: int,
        drawn: bool = False,
    ) -> None:
        self._max_steps, self._seeds = max_steps or MAX_STEPS, np.random.default_rng(seed)
        self.name = source if isinstance(source, str) else "The environment"
        native = is_native(source)
        env = make(source, **parameters) if native else Recipe(source, parameters).make(drawn)
        self._env, self.in_turns = env, is_a(env, "AECEnv")
        self._is_for_one = not hasattr(env, "possible_agents")
        names = [_ALONE] if self._is_for_one else list(env.possible_agents)
        seats = getattr(env, "team_seats", {}) if native else seats_by_name(names)
        self.sides = [[names[seat] for seat in own] for own in seats.values()] or [names]
        if self._is_for_one and (hasattr(env, "num_envs") or not hasattr(env, "action_space")):
            env.close()
            raise UsageError(f"{self.name} must be one game, of Gymnasium's or PettingZoo's kind.")
        for name in names:
            self._space("action", name).seed(self._next_seed())

    @property
    def frames_per_second(self) -> float:
        return float(getattr(self._env, "metadata", {}).get("render_fps") or 30)

    def frame(self) -> np.ndarray:
        if hasattr(self._env, "labelled_frame"):
            return self._env.labelled_frame()
        return frame_of(self._env, self.name, "played")

    def spaces(self, seat: Any) -> Spaces:
        return Spaces.from_gymnasium(self._space("observation", seat), self._space("action", seat))

    def require_two_sides(self) -> None:
        if len(self.sides) != 2:
            raise UsageError(
                f"{self.name} does not have two sides. A match needs two agents, two teams of a "
                "native game, or two kinds of name, as red_0 and blue_0. Its [env] keys may give "
                "it those."
            )

    def check(self, player: Contestant) -> None:
        """It must be able to take every seat."""
        for side, name in ((n, name) for n, names in enumerate(self.sides) for name in names):
            agent, spaces = player.agent_for(side), self.spaces(name)
            if agent and not agent.spaces.fits(spaces):
                raise UsageError(
                    f"{player.name} was trained for other spaces than {name} of {self.name} has.\n"
                    f"  trained for: {agent.spaces}\n  environment: {spaces}"
                )

    def seats(self, players: Sequence[Contestant], greedy: bool) -> dict[Any, Chooser]:
        """For one episode, with a player on each side."""
        return {
            name: _Seat(player.agent_for(number), self._space("action", name), greedy)
            for number, (player, side) in enumerate(zip(players, self.sides, strict=True))
            for name in side
        }

    def episode(self, seats: Mapping[Any, Chooser]) -> tuple[Mapping[Any, float], int]:
        """Each seat's return, and a hash of all the moves."""
        loop = self._in_turns if self.in_turns else self._at_once
        moves = list[str]()
        returns = (self._alone if self._is_for_one else loop)(seats, moves)
        if not np.isfinite(sum(returns.values())):
            raise UsageError(f"{self.name} gave a reward that is not finite.")
        return returns, hash(tuple(moves))

    def lead(self, returns: Mapping[Any, float]) -> float:
        """By how much the first side's mean return is higher than the second's."""
        ours, theirs = (np.mean([returns[name] for name in side]) for side in self.sides)
        return float(ours - theirs)

    def close(self) -> None:
        self._env.close()

    def _alone(self, seats: Mapping[Any, Chooser], moves: list[str]) -> Mapping[Any, float]:
        (observation, info), total = self._env.reset(seed=self._next_seed()), 0.0
        for _ in range(self._max_steps):
            action = seats[_ALONE].choose(observation, info, self._own_masks())
            moves.append(str(action))
            observation, reward, terminated, truncated, info = self._env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return {_ALONE: total}

    def _in_turns(self, seats: Mapping[Any, Chooser], moves: list[str]) -> Mapping[Any, float]:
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

    def _at_once(self, seats: Mapping[Any, Chooser], moves: list[str]) -> Mapping[Any, float]:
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

    def _space(self, kind: str, seat: Any) -> Any:
        space = getattr(self._env, f"{kind}_space")
        return space if self._is_for_one else space(seat)
