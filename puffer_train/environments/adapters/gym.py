"""Gymnasium's `Env` and `VectorEnv`, 0.29 and 1.x, and the simulators that resemble them."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.core.spaces import ObservedArrays, Spaces
from puffer_train.core.spaces.description import MASK_KEY
from puffer_train.core.spaces.infos import as_columns, is_listed, is_one_each
from puffer_train.core.spaces.values import Converter
from puffer_train.environments.adapters.base import (
    MASK_METHOD,
    Adapter,
    tell_of_missing_final_observation,
)
from puffer_train.environments.buffers import TERMINATED, TRUNCATED, TRUNCATED_UNSEEN
from puffer_train.environments.wrappers import (
    find_attribute,
    find_layer,
    is_a,
    layers,
    members_have,
)

NEXT_STEP, SAME_STEP, DISABLED = "NextStep", "SameStep", "Disabled"
BATCH_ADVICE = (
    "A batch needs num_envs, single_observation_space, single_action_space, a reset() that "
    "returns (observations, info) and a step() that returns (observations, rewards, terminated, "
    "truncated, info). One in the style of rsl_rl needs num_actions and get_observations()"
)


class GymAdapter(Adapter):
    kind = "Gymnasium Env"
    always_acting = True

    def own_spaces(self) -> tuple[Any, Any]:
        return self.env.observation_space, self.env.action_space

    def attach(self, spaces: Spaces, *others: Any) -> None:
        super().attach(spaces, *others)
        self._rows, self._rewards = self.out.observed(0), self.out.rewards
        self._features = self._rows.features
        # One vector without a mask is most environments' whole observation, and a mere copy.
        part = spaces.observation_parts[0]
        plain = not part.path and part.leaf.use == "numbers" and len(part.leaf.shape) == 1
        self._plain_shape = part.leaf.shape if plain and not self.has_masks else None

    def publish(self) -> None:
        self._observe(*self.first)
        self.out.acting[0] = True

    def step(self, actions: Any) -> None:
        # Each value is first tried for its usual type, which is quicker than any call.
        outcome = self.env.step(actions[0])
        if type(outcome) is not tuple or len(outcome) != 5 or type(outcome[4]) is not dict:
            outcome = self.read_step(outcome)
        observation, reward, terminated, truncated, self._info = outcome
        self._rewards[0] = reward if isinstance(reward, float) else self.converter.reward(reward)
        if self.sums:
            self.sums.add(0, self._info)
        if terminated is not False or truncated is not False:
            terminated = self.converter.flag(terminated, "terminated")
            if self.converter.flag(truncated, "truncated") or terminated:
                self._end_episode(observation, terminated)
                return
        self._observe(observation, self._info)

    def truncate(self, rows: np.ndarray) -> None:
        self.metrics[0] = self.converter.metrics(self._info)
        super().truncate(rows)

    def _end_episode(self, observation: Any, terminated: bool) -> None:
        self.out.endings[0] = TERMINATED if terminated else TRUNCATED
        if not terminated:
            self.converter.write(observation, None, self.out.final(0))
        self.metrics[0] = self.converter.metrics(self._info)
        self._observe(*self.read_reset(self.env.reset()))

    def _observe(self, observation: Any, info: Mapping[Any, Any]) -> None:
        if (
            type(observation) is np.ndarray
            and observation.shape == self._plain_shape
            and observation.dtype in self.converter.copied_types
            and MASK_KEY not in info
        ):
            self._features[...] = observation
        else:
            self.converter.write(observation, self.mask(info), self._rows)
        if self.is_atari:
            self.write_lives(info)


class DoneStreaks:
    """Finds members of a batch that stay done, from arrays or tensors of their flags."""

    SHORTEST, FEWEST_STEPS = 4, 32  # games of chance have runs of one-step episodes too

    def __init__(self) -> None:
        self.cleared = False  # every member has been seen to start anew
        self._streaks: Any = 0
        self._went_on: Any = False  # who has had a step that ended nothing
        self._restarted: Any = False  # and who has had one after an episode's end

    def add(self, done: Any, truncated: Any) -> None:
        going = ~done
        self._restarted = self._restarted | (going & (self._streaks > 0))
        self._went_on = self._went_on | going
        self._streaks, self._truncated = (self._streaks + 1) * done, truncated

    def begin_in(self, counts: Any, flags: Any) -> list[Any]:
        """Tensors like these, for a kernel that does the adding."""
        self._streaks = counts.new_zeros(len(counts))
        self._went_on, self._restarted, self._truncated = flags.new_zeros(3, len(flags))
        return [self._streaks, self._went_on, self._restarted, self._truncated]

    def tell(self, converter: Converter) -> None:
        self.cleared = bool(self._restarted.all())
        streaks = self._streaks * self._went_on
        if streaks.max() >= self.SHORTEST and (
            (streaks * self._truncated).max() >= self.SHORTEST
            or (streaks.sum() >= self.FEWEST_STEPS and not self._restarted.any())
        ):
            converter.tell(
                "episodes",
                "its members stay done after their first episode, so every step counts as an "
                "episode of length 1 and nothing can be learned.",
                "Reset them in step(), or set metadata['autoreset_mode'] = 'Disabled' and reset "
                "those that reset(options={'reset_mask': flags}) names.",
            )


class VectorAdapter(Adapter):
    """A batch of arrays. A `Simulator` steps a batch of tensors by the conventions found here."""

    kind = "Gymnasium VectorEnv"
    batched = True
    interface_advice = BATCH_ADVICE

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._pool, self._ale = find_layer(env, "EnvPoolMixin"), find_layer(env, "AtariVectorEnv")
        self.agents = find_attribute(env, "num_envs") or self._pool.config["num_envs"]
        self._is_unseeded = self._pool is not None and not is_a(env, "SeededPool")
        answering = getattr(self._ale, "batch_size", 0)
        if self._pool is not None:
            answering = self._pool.config["batch_size"]
        if answering not in (0, self.agents):
            raise UsageError(
                f"the vector answers for only {answering} of its {self.agents} environments at a "
                "step. Make it without batch_size."
            )
        own = find_layer(env, "SyncVectorEnv") or find_layer(env, "AsyncVectorEnv")
        self._own_vector = own is not None
        # ManiSkill's tasks, and mjlab's without auto_reset, wait to be reset by their indices.
        self._maniskill = any(
            base.__module__.startswith("mani_skill.")
            for layer in layers(env)
            for base in type(layer).__mro__
        )
        mjlab = find_layer(env, "ManagerBasedRlEnv")
        self._manual_mjlab = not getattr(getattr(mjlab, "cfg", None), "auto_reset", True)
        self.mode, self._mode_is_guess = self._autoreset_mode()
        self.always_acting = self.mode != NEXT_STEP
        # Other vectors may ignore the option, and reset every member.
        self._resets_singly = self.mode == DISABLED or (
            env is own and hasattr(env, "autoreset_mode")
        )
        self.streaks = DoneStreaks()
        if self.mask_method is None and members_have(env, MASK_METHOD):
            call = find_attribute(env, "call")
            self.mask_method = lambda: np.fromiter(call(MASK_METHOD), object, self.agents)

    def _autoreset_mode(self) -> tuple[str, bool]:
        """And whether it is a guess."""
        env = self.env
        if self._manual_mjlab or (self._maniskill and not find_attribute(env, "auto_reset")):
            return DISABLED, True
        is_vector = is_a(env, "VectorEnv") or is_a(env, "VectorWrapper")
        # Vectors write their mode into their first member's metadata, which may be every Env's.
        metadata = getattr(env, "metadata", None) or {}
        declared = find_attribute(env, "autoreset_mode") if is_vector else None
        if declared is None and (is_vector or metadata is not gymnasium.Env.metadata):
            declared = metadata.get("autoreset_mode")
        spelling = "".join(filter(str.isalpha, str(getattr(declared, "value", declared)))).lower()
        for mode in (NEXT_STEP, SAME_STEP, DISABLED):
            if spelling == mode.lower():
                return mode, False
        if self._pool is not None:
            return NEXT_STEP, False
        if is_vector and not gymnasium.__version__.startswith("0."):
            return NEXT_STEP, not self._own_vector
        return SAME_STEP, True

    def own_spaces(self) -> tuple[Any, Any]:
        """A simulator may declare only its batched spaces, or only one agent's."""
        observations = find_attribute(self.env, "single_observation_space")
        actions = find_attribute(self.env, "single_action_space")
        batched = False
        if observations is None:
            observations = _unbatched(self.env.observation_space, self.agents)
            batched = observations != self.env.observation_space
        if actions is None:
            actions = _unbatched(self.env.action_space, self.agents, batched)
        return observations, actions

    def review(self, spaces: Spaces, converter: Converter) -> None:
        super().review(spaces, converter)
        if self._is_unseeded:
            converter.tell(
                "seeding",
                "an EnvPool pool is seeded when it is made, so --seed does not reach it.",
                "Make one pool in a callable that takes num_envs and seed, and pass --env.seed N.",
            )

    def seeded_reset(self, seed: int | None) -> Any:
        return self.env.reset() if self._is_unseeded else super().seeded_reset(seed)

    def reset_members(self, rows: Any) -> tuple[Any, Mapping[Any, Any]]:
        """`rows` are flags: a tensor for a batch of tensors. The answer is for every member."""
        env, is_tensor = self.env, hasattr(rows, "cpu")
        indices = rows.nonzero()[:, 0] if is_tensor else np.flatnonzero(rows)
        if self._manual_mjlab:
            return self.read_reset(env.reset(env_ids=indices))
        if self._maniskill:
            return self.read_reset(env.reset(options={"env_idx": indices}))
        flags = rows.cpu().numpy() if is_tensor else rows
        return self.read_reset(env.reset(options={"reset_mask": flags.copy()}))

    def read_info(self, info: Any) -> Mapping[Any, Any]:
        listed = isinstance(info, list | tuple) and len(info) == self.agents
        if listed and all(own is None or isinstance(own, Mapping) for own in info):
            return as_columns(info)
        return super().read_info(info)

    def read_step(self, outcome: Any) -> tuple[Any, Any, Any, Any, Mapping[Any, Any]]:
        outcome = super().read_step(outcome)
        info = outcome[4]
        if self._mode_is_guess and (final_observation(info) is not None or "final_info" in info):
            self.mode = SAME_STEP
        return outcome

    @property
    def may_stay_done(self) -> bool:
        return self.mode == SAME_STEP and not (self._own_vector or self.streaks.cleared)

    def tell_of_reset_rows(self, converter: Converter, eventful: bool) -> None:
        """After a step that was taken for a reset. `eventful`: it paid, or ended something."""
        fix = "If it resets in the step that ends an episode, set metadata['autoreset_mode'] = "
        if self._mode_is_guess:
            converter.tell(
                "episodes",
                "it declares no autoreset mode, so the step after each episode is taken for a "
                "reset, and its reward is left out.",
                f"{fix}'SameStep', and otherwise 'NextStep'.",
            )
        elif eventful:
            converter.tell(
                "episodes",
                "the step after an episode, which is a reset by its autoreset mode, gave a reward "
                "or an ending, and that is left out.",
                f"{fix}'SameStep'.",
            )

    def last_entries(
        self, converter: Converter, info: Mapping[Any, Any]
    ) -> dict[str, tuple[Any, Any]]:
        """As `Converter.entries`, for the episodes that have ended at the step of this info."""
        entries = converter.entries(info.get("final_info", info), self.agents)
        if "final_info" in info and "_episode" in info:  # from a wrapper outside the vector
            statistics = {key: info[key] for key in ("episode", "_episode")}
            entries |= converter.entries(statistics, self.agents)
        if self._ale is None and self._pool is None:
            return entries
        return {name: entry for name, entry in entries.items() if not name.endswith("env_id")}

    def step_entries(
        self, converter: Converter, info: Mapping[Any, Any], acted: Any, ended: Any
    ) -> list[tuple[Any, dict[str, tuple[Any, Any]]]]:
        """Each agent's own of this step, as flags of agents with their entries.

        Beside a `final_info`, the info of those who have ended is their next episode's.
        """
        usual = converter.entries({k: x for k, x in info.items() if k != "final_info"}, self.agents)
        if "final_info" not in info:
            return [(acted, usual)]
        return [
            (acted & ~ended, usual),
            (ended, converter.entries(info["final_info"], self.agents)),
        ]

    def publish(self) -> None:
        self._observe(*self.first, self.out.observed())
        self.out.acting[:] = True

    def step(self, actions: Any) -> None:
        out, converter, agents = self.out, self.converter, self.agents
        outcome = self.read_step(self.env.step(self.spaces.decode_batch(actions)))
        observation, rewards, terminated, truncated, self._info = outcome
        self._observe(observation, self._info, out.observed())
        rewards = converter.rewards(rewards, agents)
        terminated = converter.flags(terminated, "terminated", agents)
        truncated = converter.flags(truncated, "truncated", agents)
        if self.mode == NEXT_STEP and False in out.acting.tobytes():
            eventful = np.logical_or(rewards, terminated | truncated) > out.acting
            self.tell_of_reset_rows(converter, True in eventful.tobytes())
        np.copyto(out.rewards, rewards, where=out.acting)
        terminated, truncated = terminated & out.acting, truncated & out.acting
        ended = terminated | truncated
        if self.sums:
            for rows, entries in self.step_entries(converter, self._info, out.acting, ended):
                self.sums.add_batch(rows, entries)
        out.acting[:] = ~ended if self.mode == NEXT_STEP else True
        if self.may_stay_done:
            self.streaks.add(ended, truncated)
        if True in ended.tobytes():  # a tenth of the time that `any` takes on so few
            self._end_episodes(ended, terminated)

    def truncate(self, rows: np.ndarray) -> None:
        info = {key: value for key, value in self._info.items() if key != "final_info"}
        self._keep_metrics(rows, info)
        super().truncate(rows)

    def restart(self, rows: np.ndarray) -> None:
        if rows.all() or not self._resets_singly:
            super().restart(rows)
        else:
            current = self.out.observed()
            fresh = ObservedArrays(*(np.empty_like(array) for array in current))
            self._observe(*self.reset_members(rows), fresh)
            for array, new in zip(current, fresh, strict=True):
                array[rows] = new[rows]
            self.out.acting[rows] = True

    def _observe(self, observation: Any, info: Mapping[Any, Any], rows: ObservedArrays) -> None:
        self.converter.write(observation, self.mask(info), rows)
        if f"_{MASK_KEY}" in info:
            rows.masks[~info[f"_{MASK_KEY}"]] = True
        if self.is_atari:
            self.write_lives(info)

    def _end_episodes(self, ended: np.ndarray, terminated: np.ndarray) -> None:
        self.out.endings[terminated] = TERMINATED
        if self.mode == SAME_STEP:
            self._keep_final_observations(ended & ~terminated)
        else:
            self.out.truncate(ended & ~terminated)
        if self.may_stay_done:
            self.streaks.tell(self.converter)
        if self._ale is not None and self.mode == SAME_STEP:
            self.converter.tell(
                "metrics",
                "in same-step mode ALE's info at an episode's end is that of the next episode, so "
                "lives and frame numbers are not reported.",
                "For those, make it with autoreset_mode='NextStep'.",
            )
        else:
            self._keep_metrics(ended, self._info)
        if self.mode == DISABLED:
            self.restart(ended)

    def _keep_final_observations(self, truncated: np.ndarray) -> None:
        if not truncated.any():
            return
        final = final_observation(self._info)
        self.out.endings[truncated] = TRUNCATED_UNSEEN if final is None else TRUNCATED
        if final is None:
            tell_of_missing_final_observation(self.converter)
        elif is_listed(final):
            for row in np.flatnonzero(truncated).tolist():
                self.converter.write(final[row], None, self.out.final(row))
        else:
            self.converter.write(final, None, self.out.final())

    def _keep_metrics(self, ended: np.ndarray, info: Mapping[Any, Any]) -> None:
        if not (entries := self.last_entries(self.converter, info)):
            return
        for row in np.flatnonzero(ended).tolist():
            self.metrics[row] = self.converter.numbers(
                {
                    name: value[row] if is_one_each(value, self.agents) else value
                    for name, (value, given) in entries.items()
                    if given is None or given[row]
                }
            )


def final_observation(info: Mapping[Any, Any]) -> Any:
    return info.get("final_obs", info.get("final_observation"))


def _unbatched(space: Any, count: int, surely: bool = False) -> Any:
    """A MultiDiscrete of `count` could be one agent's, unless the spaces are `surely` batched."""
    if is_a(space, "Dict"):
        parts = [(key, _unbatched(part, count, surely)) for key, part in space.spaces.items()]
        return gymnasium.spaces.Dict(parts)
    if is_a(space, "Box") and len(space.shape) > 1 and space.shape[0] == count:
        return gymnasium.spaces.Box(space.low[0], space.high[0], dtype=space.dtype)
    if is_a(space, "MultiDiscrete") and surely and space.shape == (count,):
        return gymnasium.spaces.Discrete(space.nvec[0], start=space.start[0])
    return space
