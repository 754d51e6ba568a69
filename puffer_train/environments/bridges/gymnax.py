"""gymnax's environments, which reset themselves."""

from functools import partial
from typing import Any

import gymnasium
import jax
import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.environments.bridges import BatchRequest
from puffer_train.environments.bridges.jax_worlds import JaxWorlds, Transition

_NO_METRICS = ("terminated", "truncated", "final_observation", "discount")


class GymnaxWorlds(JaxWorlds):
    def __init__(self, env: Any, params: Any, batch: BatchRequest) -> None:
        super().__init__(batch)
        self.simulator, self._params = env, params
        self.single_action_space = _converted(env.action_space(params))
        observations = env.observation_space(params)
        # Some declare another shape than they give.
        given, _ = jax.eval_shape(partial(env.reset, params=params), jax.random.PRNGKey(0))
        self.single_observation_space = _converted(observations, getattr(given, "shape", None))

    def begin(self, keys: Any) -> tuple[Any, Any]:
        observation, state = jax.vmap(partial(self.simulator.reset, params=self._params))(keys)
        return state, observation

    def advance(self, keys: Any, state: Any, actions: Any) -> Transition:
        outcome = jax.vmap(partial(self.simulator.step, params=self._params))(keys, state, actions)
        if len(outcome) != 6:
            raise UsageError(
                "this gymnax does not tell a time limit from an episode's end. "
                "Run: pip install 'gymnax>=1.1'"
            )
        observation, state, reward, terminated, truncated, info = outcome
        metrics = {name: x for name, x in info.items() if name not in _NO_METRICS}
        final = info["final_observation"]
        return Transition(state, observation, reward, terminated, truncated, final, metrics)

    def render(self) -> np.ndarray | None:
        if not hasattr(self.simulator, "render"):
            return None
        from matplotlib import pyplot  # which the environment draws with

        figure, _ = self.simulator.render(jax.tree.map(lambda x: x[0], self.state), self._params)
        figure.canvas.draw()
        frame = np.array(figure.canvas.buffer_rgba())
        pyplot.close(figure)
        return frame


def _converted(space: Any, shape: tuple[int, ...] | None = None) -> gymnasium.Space[Any]:
    parts = getattr(space, "spaces", None)
    if isinstance(parts, dict):
        return gymnasium.spaces.Dict({key: _converted(part) for key, part in parts.items()})
    if parts is not None:
        return gymnasium.spaces.Tuple([*map(_converted, parts)])
    if hasattr(space, "n"):
        return gymnasium.spaces.Discrete(space.n)
    declared = tuple(np.atleast_1d(space.shape).astype(int)) if space.shape != () else ()
    if shape not in (None, declared):
        return gymnasium.spaces.Box(-np.inf, np.inf, shape)
    low, high = (np.full(declared, bound, np.float32) for bound in (space.low, space.high))
    return gymnasium.spaces.Box(low, high)
