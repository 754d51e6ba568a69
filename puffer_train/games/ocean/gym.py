"""An Ocean game as a Gymnasium environment. It resets itself, within the step that ends."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from puffer_train.core import schema
from puffer_train.core.device import CPU
from puffer_train.core.environment import EnvOptions
from puffer_train.core.errors import UsageError
from puffer_train.games.ocean.environment import OceanEnvironment
from puffer_train.games.session import Viewer, as_mask, check_counts, write_actions


class OceanVector(VectorEnv):
    """A row is an agent, and `num_envs` is rounded up to whole worlds."""

    def __init__(
        self,
        name: str,
        parameters: Mapping[str, Any],
        agents: int,
        render_mode: str | None,
        max_episode_steps: int | None,
    ) -> None:
        check_counts(num_envs=agents, max_episode_steps=max_episode_steps)
        options = EnvOptions(int(agents), 0, CPU, parameters, max_episode_steps=max_episode_steps)
        self.game = game = OceanEnvironment(name, replace(options, render=render_mode is not None))
        self._viewer = Viewer(game.name, render_mode, True, game.frames_per_second)
        self.num_envs, self.render_mode, self._started = game.num_agents, render_mode, False
        mode = gymnasium.vector.AutoresetMode.SAME_STEP
        self.metadata = self._viewer.metadata | {"autoreset_mode": mode}
        self.single_observation_space = game.spaces.observation_space
        self.single_action_space = game.spaces.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(copy.deepcopy(self.single_action_space), self.num_envs)
        self._actions = np.zeros((self.num_envs, game.spaces.layout.action_size), np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        if options and "reset_mask" in options:
            raise UsageError("a native game's worlds reset themselves: leave out reset_mask.")
        super().reset(seed=seed)
        if seed is None and self._started:
            self.game.reset()
        else:
            self.game.rewind(int(self.np_random.integers(2**63)) if seed is None else seed)
        self._started = True
        return self.seen()

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        game = self.game
        if not self._started:
            raise UsageError(f"call reset() on {game.name} before step().")
        write_actions(self._actions, actions, game.spaces, game.name)
        game.step(self._actions)
        game.raise_fault()
        observations, info = self.seen()
        if (ended := game.terminated | game.truncated).any():
            # The game shows no last observation of its own, so the next episode's first stands in.
            last = np.where(game.truncated[:, None], game.final_observed.features, observations)
            info |= {"final_obs": np.full(self.num_envs, None), "_final_obs": ended}
            for row in np.flatnonzero(ended):
                info["final_obs"][row] = last[row]
        for row in np.flatnonzero(game.totals[:, len(schema.TOTALS) :].any(1)):
            for key, (total, count) in game.metric_sums(game.totals[row].tolist()).items():
                info.setdefault(key, np.zeros(self.num_envs))[row] = total / (count or 1)
                info.setdefault(f"_{key}", np.zeros(self.num_envs, bool))[row] = bool(count)
        game.totals[:] = 0
        outcome = game.rewards.copy(), game.terminated.copy(), game.truncated.copy()
        return observations, *outcome, info

    def seen(self) -> tuple[np.ndarray, dict[str, Any]]:
        game, info = self.game, {}
        self._viewer.show(game.frame)
        if game.spaces.layout.masked:
            masks = as_mask(game.observed.masks, game.spaces.layout)
            info = {"action_mask": masks, "_action_mask": np.ones(self.num_envs, bool)}
        return game.observed.features.copy(), info

    def render(self) -> Any:
        """Of the first world, as a game has one window."""
        return (np.asarray(self.game.frame()),) if self.render_mode == "rgb_array" else None

    def close_extras(self, **_: Any) -> None:
        self._viewer.close()
        self.game.close()


class OceanGym(gymnasium.Env[np.ndarray, Any]):
    def __init__(self, vector: OceanVector) -> None:
        if vector.num_envs > 1:
            raise UsageError(
                f"{vector.game.name} has {vector.num_envs} agents in a world. `make_vec` gives "
                "each a row."
            )
        self._vector, self._has_reset_itself = vector, False
        self.metadata, self.render_mode = vector.metadata, vector.render_mode
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        goes_on, self._has_reset_itself = self._has_reset_itself and seed is None, False
        observations, info = self._vector.seen() if goes_on else self._vector.reset(seed=seed)
        return observations[0], _first(info)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observations, rewards, terminated, truncated, info = self._vector.step(action)
        self._has_reset_itself = "final_obs" in info
        seen = info.pop("final_obs", observations)[0]
        return seen, rewards.item(), terminated.item(), truncated.item(), _first(info)

    def render(self) -> Any:
        return (self._vector.render() or [None])[0]

    def close(self) -> None:
        self._vector.close()


def _first(info: dict[str, Any]) -> dict[str, Any]:
    return {
        key: tuple(part[0] for part in x) if isinstance(x, tuple) else x[0]
        for key, x in info.items()
        if not key.startswith("_")
    }
