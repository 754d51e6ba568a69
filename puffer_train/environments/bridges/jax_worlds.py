"""What the simulators in JAX share: one compiled step, and one array that changes hands."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from puffer_train.backend import arrays
from puffer_train.core.notes import note
from puffer_train.environments.bridges import BatchRequest

_ALIGNMENT = 16


class Transition(NamedTuple):
    """Of every world. Where an episode has ended, `state` and `observation` begin the next."""

    state: Any
    observation: Any
    reward: Any
    terminated: Any
    truncated: Any
    final_observation: Any
    metrics: dict[str, Any]  # read where an episode has ended


class JaxWorlds(ABC):
    """On a GPU it gives and takes tensors, and the host waits for neither library's stream."""

    single_observation_space: gymnasium.Space[Any]
    single_action_space: gymnasium.Space[Any]

    def __init__(self, batch: BatchRequest) -> None:
        self.num_envs, self.metadata = batch.worlds, dict[str, Any](autoreset_mode="SameStep")
        kind, _, index = batch.device.partition(":")
        self._on_gpu = kind == "cuda" and jax.default_backend() == "gpu"
        if kind == "cuda" and not self._on_gpu:
            note("JAX steps on the CPU, as it has no GPU. `pip install 'jax[cuda13]'` mends that.")
        self._device = (
            jax.devices("gpu")[int(index or 0)] if self._on_gpu else jax.devices("cpu")[0]
        )
        self._reset_all, self._step_all = jax.jit(self._first), jax.jit(self._next)
        self._metric_names: list[str] = []
        self._key: Any = None
        self.state: Any = None
        self._outcome: Any = None  # views of `_bytes`, which every step fills again

    @abstractmethod
    def begin(self, keys: Any) -> tuple[Any, Any]:
        """The state and the observation, from a key for each world."""

    @abstractmethod
    def advance(self, keys: Any, state: Any, actions: Any) -> Transition: ...

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None or self._key is None:
            self._key = jax.device_put(jax.random.PRNGKey(seed or 0), self._device)
        self._key, self.state, self._given = self._reset_all(self._key)
        return jax.tree.map(self._exported, self._given), {}

    def step(self, actions: Any) -> tuple[Any, ...]:
        if self._on_gpu:
            actions = jax.tree.map(lambda x: jax.dlpack.from_dlpack(x.contiguous()), actions)
        # The last step's arrays live until this one is queued, which waits for all who read them.
        self._key, self.state, self._given = self._step_all(self._key, self.state, actions)
        packed = self._exported(self._given)
        if self._outcome is None:
            self._bytes = packed.clone() if self._on_gpu else packed.copy()
            self._outcome = _unpacked(self._bytes, self._form)
        self._bytes[...] = packed
        *said, final, metrics = self._outcome
        return *said, dict(zip(self._metric_names, metrics, strict=True)) | {"final_obs": final}

    def _first(self, key: Any) -> tuple[Any, Any, Any]:
        key, own = jax.random.split(key)
        state, observation = self.begin(jax.random.split(own, self.num_envs))
        # Without weak types, or the step would be compiled again for its own result.
        return key, jax.tree.map(lambda x: jnp.asarray(x, x.dtype), state), observation

    def _next(self, key: Any, state: Any, actions: Any) -> tuple[Any, Any, Any]:
        key, own = jax.random.split(key)
        step = self.advance(jax.random.split(own, self.num_envs), state, actions)
        numbers = {name: x for name, x in step.metrics.items() if jnp.shape(x) == (self.num_envs,)}
        self._metric_names = list(numbers)
        metrics = [x.astype(jnp.float32) for x in numbers.values()]
        flags = step.terminated.astype(bool), step.truncated.astype(bool)
        reward = step.reward.astype(jnp.float32)
        outcome = step.observation, reward, *flags, step.final_observation, metrics
        self._form = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), outcome)
        following = jax.tree.map(lambda x: jnp.asarray(x, x.dtype), step.state)
        return key, following, _packed(outcome)

    def _exported(self, array: Any) -> Any:
        if not self._on_gpu:
            return np.asarray(array)
        import torch

        return torch.from_dlpack(array)


def _packed(tree: Any) -> Any:
    """Its arrays' bytes, one after another, as each array that changes hands costs the host."""
    parts = [x.ravel().view(jnp.uint8) for x in jax.tree.leaves(tree)]
    return jnp.concatenate([jnp.pad(x, (0, -len(x) % _ALIGNMENT)) for x in parts])


def _unpacked(packed: Any, form: Any) -> Any:
    """Views of a tensor or a NumPy array."""
    library, start = arrays.namespace(packed), 0

    def take(part: jax.ShapeDtypeStruct) -> Any:
        nonlocal start
        size, name = part.size * part.dtype.itemsize, part.dtype.name
        own, start = packed[start : start + size], start + size + -size % _ALIGNMENT
        return own.view(part.dtype if library is np else getattr(library, name)).reshape(part.shape)

    return jax.tree.map(take, form)
