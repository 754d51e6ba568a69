"""Brax's and MuJoCo Playground's environments, which share their interface.

Their stock wrappers lose the final observation, and begin every episode of a world in the same
state. So those are taken off, and only their settings are kept.
"""

import contextlib
import io
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.environments.bridges import BatchRequest
from puffer_train.environments.bridges.jax_worlds import JaxWorlds, Transition
from puffer_train.environments.bridges.spaces import space_of
from puffer_train.environments.wrappers import layers

EPISODE_LENGTH = 1000  # Brax's own, where nothing says otherwise
_STOCK = {"EpisodeWrapper", "AutoResetWrapper", "BraxAutoResetWrapper", "VmapWrapper"}
_PROGRESS_BAR = re.compile(r"\r *\d+%\|[^\r\n\]]*\] *\n?")  # tqdm's


class _Episodes(NamedTuple):
    worlds: Any  # the environment's own state
    ages: Any
    sums: dict[str, Any]  # of its metrics


class BraxWorlds(JaxWorlds):
    def __init__(self, env: Any, batch: BatchRequest) -> None:
        super().__init__(batch)
        own = getattr(env.unwrapped, "_config", {})  # Playground's
        self._length, self._repeat = (
            own.get("episode_length", EPISODE_LENGTH),
            own.get("action_repeat", 1),
        )
        while (kind := type(env).__name__) in _STOCK:
            if kind == "EpisodeWrapper":
                self._length, self._repeat = env.episode_length, env.action_repeat
            env = env.env
        kinds = {type(layer).__name__ for layer in layers(env)}
        if hidden := sorted(kinds & _STOCK):
            raise UsageError(
                f"{type(env).__name__} wraps a {hidden[0]}, whose work is done for you. Give it "
                "the bare environment, as envs.get_environment or registry.load makes it."
            )
        batched = any("DomainRandomizationVmapWrapper" in kind for kind in kinds)
        self.simulator = env
        self._start, self._move = (f if batched else jax.vmap(f) for f in (env.reset, env.step))
        keys = jax.ShapeDtypeStruct((self.num_envs, 2), jnp.uint32)
        self.single_observation_space = space_of(jax.eval_shape(self._start, keys).obs)
        self.single_action_space = gymnasium.spaces.Box(-1, 1, (env.action_size,))
        if step_seconds := getattr(env, "dt", None):
            self.metadata["render_fps"] = 1 / float(step_seconds * self._repeat)

    def begin(self, keys: Any) -> tuple[Any, Any]:
        worlds = self._start(keys)
        sums = dict.fromkeys(worlds.metrics, jnp.zeros(self.num_envs))
        return _Episodes(worlds, jnp.zeros(self.num_envs, jnp.int32), sums), worlds.obs

    def advance(self, keys: Any, state: _Episodes, actions: Any) -> Transition:
        worlds, ages, sums = state
        reward, terminated = jnp.zeros(self.num_envs), jnp.zeros(self.num_envs, bool)
        for _ in range(self._repeat):
            worlds = self._move(worlds, actions)
            reward += jnp.where(terminated, 0, worlds.reward)
            sums = {
                name: x + jnp.where(terminated, 0, _each(worlds, name)) for name, x in sums.items()
            }
            terminated |= worlds.done > 0
        ages += self._repeat
        truncated = (ages >= self._length) & ~terminated
        # A world that has blown up would stay so. Its final observation names the fault.
        finite = [jnp.isfinite(x).reshape(len(x), -1).all(1) for x in jax.tree.leaves(worlds.obs)]
        truncated |= ~jnp.stack(finite).all(0) & ~terminated
        ended = terminated | truncated

        def chosen(fresh: Any, old: Any) -> Any:
            if jnp.shape(old)[:1] != ended.shape:  # all worlds share it
                return old
            return jnp.where(ended.reshape(-1, *[1] * (old.ndim - 1)), fresh, old)

        following = jax.tree.map(chosen, self.begin(keys)[0], _Episodes(worlds, ages, sums))
        outcome = (following.worlds.obs, reward, terminated, truncated, worlds.obs)
        return Transition(following, *outcome, {k: x for k, x in sums.items() if k != "reward"})

    def render(self) -> np.ndarray:
        first = jax.tree.map(
            lambda x: x[0] if jnp.shape(x)[:1] == (self.num_envs,) else x, self.state.worlds
        )
        with _without_progress_bars():  # Playground draws one for each call
            frame: np.ndarray = self.simulator.render([getattr(first, "pipeline_state", first)])[0]
        return frame


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    try:
        with contextlib.redirect_stderr(io.StringIO()) as written:
            yield
    finally:
        sys.stderr.write(_PROGRESS_BAR.sub("", written.getvalue()))


def _each(worlds: Any, metric: str) -> Any:
    values = worlds.metrics[metric]
    return values.reshape(len(values), -1).mean(1)
