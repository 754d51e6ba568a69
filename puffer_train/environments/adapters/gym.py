"""Gymnasium's `Env` and `VectorEnv`, 0.29 and 1.x."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from puffer_train.core.spaces import ObservedArrays, Spaces
from puffer_train.core.spaces.actions import write_mask
from puffer_train.core.spaces.observations import MASK_KEY
from puffer_train.environments.adapters.base import (
    MASK_METHOD,
    Adapter,
    as_reward,
    checked_reset,
    checked_step,
    mask_in,
)
from puffer_train.environments.buffers import (
    TERMINATED,
    TRUNCATED,
    TRUNCATED_UNSEEN,
    Buffers,
)
from puffer_train.environments.wrappers import find_attribute, is_a, members_have

NEXT_STEP, SAME_STEP, DISABLED = "NextStep", "SameStep", "Disabled"


class GymAdapter(Adapter):
    kind = "Gymnasium Env"
    always_acting = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        method = find_attribute(env, MASK_METHOD)
        self._mask_method = method if callable(method) else None

    def own_spaces(self) -> tuple[Any, Any]:
        return self.env.observation_space, self.env.action_space

    def attach(self, spaces: Spaces, out: Buffers) -> None:
        super().attach(spaces, out)
        self._rows = out.observed(0)
        self._rewards = out.rewards
        # One vector without a mask is most environments' whole observation, and a mere copy.
        part = spaces.observation_parts[0]
        plain = not part.path and part.leaf.use == "numbers" and len(part.leaf.shape) == 1
        self._plain_shape = part.leaf.shape if plain and not spaces.layout.masked else None

    def reset(self, seed: int | None) -> None:
        self._first = checked_reset(self.env.reset(seed=seed))
        self.has_masks = self._mask_method is not None or mask_in(self._first[1]) is not None

    def publish(self) -> None:
        self._observe(*self._first)
        self.out.acting[0] = True

    def step(self, actions: Any) -> None:
        observation, reward, terminated, truncated, info = checked_step(self.env.step(actions[0]))
        self._rewards[0] = reward if isinstance(reward, float) else as_reward(reward)
        self._info = info
        if terminated or truncated:
            self.out.endings[0] = TERMINATED if terminated else TRUNCATED
            if not terminated:
                self.write(observation, None, self.out.final(0))
            self.last_infos[0] = dict(info or {})
            observation, info = checked_reset(self.env.reset())
        self._observe(observation, info)

    def cut_off(self, rows: np.ndarray) -> None:
        self.last_infos[0] = dict(self._info or {})
        super().cut_off(rows)

    def _observe(self, observation: Any, info: Any) -> None:
        mask = info.get(MASK_KEY) if info else None
        if (
            mask is None
            and type(observation) is np.ndarray
            and observation.shape == self._plain_shape
        ):
            self._rows[0][:] = observation
            return
        if mask is None and self._mask_method is not None:
            mask = self._mask_method()
        self.write(observation, mask, self._rows)


def autoreset_mode(env: Any) -> str:
    if not is_a(env, "VectorEnv") and not is_a(env, "VectorWrapper"):
        return SAME_STEP  # a simulator with `num_envs`
    # Some releases share one metadata dict between vectors, so the attribute comes first.
    mode = find_attribute(env, "autoreset_mode") or env.metadata.get("autoreset_mode")
    if mode is not None:
        return getattr(mode, "value", mode)
    return SAME_STEP if gymnasium.__version__.startswith("0.") else NEXT_STEP


def final_observation(info: Any) -> Any:
    return info.get("final_obs", info.get("final_observation"))


class PrivilegedPart(gymnasium.Space):
    """Stands for a part of the observation that is withheld from the policy."""


def single_spaces(env: Any) -> tuple[Any, Any]:
    """A simulator may declare only its batched spaces, or only one agent's."""

    def single(name: str) -> Any:
        space = find_attribute(env, f"single_{name}")
        return _unbatched(getattr(env, name), count) if space is None else space

    count = find_attribute(env, "num_envs")
    observations = single("observation_space")
    if is_a(observations, "Dict") and set(observations.keys()) == {"policy", "critic"}:
        # Isaac Lab's `critic` is privileged: the policy will not have it outside the simulator.
        observations = type(observations)(policy=observations["policy"], critic=PrivilegedPart())
    return observations, single("action_space")


def _unbatched(space: Any, count: int) -> Any:
    if is_a(space, "Dict"):
        return gymnasium.spaces.Dict(
            [(key, _unbatched(part, count)) for key, part in space.items()]
        )
    if is_a(space, "Box") and len(space.shape) > 1 and space.shape[0] == count:
        return gymnasium.spaces.Box(space.low[0], space.high[0], dtype=space.dtype)
    return space


class VectorAdapter(Adapter):
    kind = "Gymnasium VectorEnv"
    batched = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.agents = find_attribute(env, "num_envs")
        self._mode = autoreset_mode(env)
        self.always_acting = self._mode != NEXT_STEP
        # Other vectors may ignore the option, and reset every member.
        self._resets_singly = self._mode == DISABLED or (
            type(env).__name__ in ("SyncVectorEnv", "AsyncVectorEnv")
            and hasattr(env, "autoreset_mode")
        )
        self._mask_method = find_attribute(env, MASK_METHOD)
        if self._mask_method is None and members_have(env, MASK_METHOD):
            self._mask_method = lambda: _objects(find_attribute(env, "call")(MASK_METHOD))

    def own_spaces(self) -> tuple[Any, Any]:
        return single_spaces(self.env)

    def reset(self, seed: int | None) -> None:
        self.first = checked_reset(self.env.reset(seed=seed))
        self.has_masks = self._mask_method is not None or mask_in(self.first[1]) is not None

    def publish(self) -> None:
        self._observe(*self.first, self.out.observed())
        self.out.acting[:] = True

    def step(self, actions: Any) -> None:
        out = self.out
        outcome = checked_step(self.env.step(self.spaces.decode_batch(actions)))
        observation, rewards, terminated, truncated, self._info = outcome
        self._observe(observation, self._info, out.observed())
        # A reset row pays nothing and ends nothing, whatever the vector says of it.
        np.copyto(out.rewards, np.reshape(rewards, -1), where=out.acting)
        terminated = np.logical_and(np.reshape(terminated, -1), out.acting)
        truncated = np.logical_and(np.reshape(truncated, -1), out.acting & ~terminated)
        ended = terminated | truncated
        out.acting[:] = ~ended if self._mode == NEXT_STEP else True
        if not ended.any():
            return
        out.endings[terminated] = TERMINATED
        if self._mode == SAME_STEP:
            self._keep_final_observations(truncated)
        else:
            out.truncate(truncated)
        self._keep_last_infos(ended, self._info.get("final_info", self._info))
        if self._mode == DISABLED:
            self.restart(ended)

    def cut_off(self, rows: np.ndarray) -> None:
        self.out.truncate(rows)
        self._keep_last_infos(rows, self._info)
        self.restart(rows)

    def restart(self, rows: np.ndarray) -> None:
        """A member that cannot be reset alone plays on, in what counts as a new episode."""
        if rows.all():
            super().restart(rows)
        elif self._resets_singly:
            current = self.out.observed()
            fresh = ObservedArrays(*(np.empty_like(array) for array in current))
            observation, info = self.env.reset(options={"reset_mask": rows.copy()})
            self._observe(observation, info, fresh)
            for array, new in zip(current, fresh, strict=True):
                array[rows] = new[rows]
            self.out.acting[rows] = True

    def _observe(self, observation: Any, info: Any, rows: ObservedArrays) -> None:
        masks = mask_in(info)
        if masks is None and self._mask_method is not None:
            masks = self._mask_method()
        one_by_one = isinstance(masks, np.ndarray) and masks.dtype == object and rows.masks.size
        self.write(observation, None if one_by_one else masks, rows)
        if one_by_one:
            for mask, row in zip(masks, rows.masks, strict=True):
                write_mask(self.spaces.action_parts, mask, row)
        elif f"_{MASK_KEY}" in info:
            rows.masks[~info[f"_{MASK_KEY}"]] = True

    def _keep_final_observations(self, truncated: np.ndarray) -> None:
        if not truncated.any():
            return
        final = final_observation(self._info)
        self.out.endings[truncated] = TRUNCATED_UNSEEN if final is None else TRUNCATED
        if isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):
            for row in np.flatnonzero(truncated).tolist():
                self.write(final[row], None, self.out.final(row))
        elif final is not None:
            self.write(final, None, self.out.final())

    def _keep_last_infos(self, ended: np.ndarray, info: Any) -> None:
        for row in np.flatnonzero(ended).tolist():
            self.last_infos[row] = self._own_info(info, row)

    def _own_info(self, info: Any, row: int) -> Any:
        if not isinstance(info, Mapping):
            return info[row]
        return {
            key: values[row] if np.ndim(values) else values
            for key, values in info.items()
            if (np.isscalar(values) or getattr(values, "shape", None) == (self.agents,))
            and not str(key).startswith("_")
            and (f"_{key}" not in info or info[f"_{key}"][row])
        }


def _objects(values: Any) -> np.ndarray:
    return np.fromiter(values, object, len(values))
