"""What a rollout's values and actions are trained towards: its returns and advantages."""

from collections.abc import Sequence

import numpy as np

from puffer_train.backend import arrays, cpu, cuda
from puffer_train.backend.arguments import pack, view
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Minibatch, Rollout, Settings
from puffer_train.backend.group import Group
from puffer_train.learn import moments

# A final observation is bootstrapped from but never trained on, so under a short time limit its
# value feeds on itself and drifts. With centred rewards it is drawn towards the typical value, 0.
_FINAL_VALUE_WEIGHT = 0.5
_ADVANTAGE_SETTINGS = ("gamma", "gae_lambda", "vtrace_rho_clip", "vtrace_c_clip")
BLOCK = 1024  # kBlock of csrc/cuda/learner.cu


class Targets:
    """Each step is a definition, and beside it the kernel of csrc/cuda that does the same."""

    def __init__(
        self, agents: int, horizon: int, settings: Settings, reward_scale: Array, group: Group
    ) -> None:
        self._settings, self._reward_scale, self._group = settings, reward_scale, group
        self._device = device = arrays.device_of(settings.data)
        self.rewards = arrays.full((agents, horizon), "float32", device)  # clipped and centred
        self.value_offset = arrays.full((1,), "float32", device)  # what centring takes off a value
        self._center = arrays.full((1,), "float32", device)
        self._kernels = cuda.module("learner.cu") if cuda.serves(device) else None
        if self._kernels:
            self._means = arrays.full((agents,), "float32", device)
            self._moments = moments.CudaMoments(agents * horizon, 1, device)

    def find_center(self, rollout: Rollout) -> None:
        """The typical reward: a median over agents, which a few wild rewards cannot move."""
        agents, device = rollout.agents, self._device
        if self._kernels:
            arguments = (view(rollout), agents, rollout.horizon, self._settings.data, self._means)
            self._kernels.launch_over(agents * cuda.WARP, "mean_rewards", device, *arguments)
            self._kernels.launch("median", device, 1, BLOCK, self._means, agents, self._center)
        else:
            means = self._clipped(rollout).sum(1) / rollout.valid.sum(1).clip(min=1)
            self._center[...] = means[means.argsort()][agents // 2]
        self._group.mean_(self._center)

    def find(self, rollout: Rollout, batch: Minibatch, *, centred: bool) -> None:
        """Write `rewards`, and the batch's advantages and returns: by V-trace if it has ratios.

        A terminated episode pays the centre for all later steps at once, so that centring changes
        no advantage.
        """
        settings, center = self._settings, self._center if centred else None
        if self._kernels:
            inputs = (rollout.agents, rollout.horizon, settings.data, self._reward_scale, center)
            own = pack(*inputs, self.rewards, self.value_offset)
            arguments = (view(rollout), view(batch), own, _FINAL_VALUE_WEIGHT)
            threads = rollout.agents * cuda.WARP
            self._kernels.launch_over(threads, "find_targets", self._device, *arguments)
            return
        xp, next_values = arrays.namespace(self.rewards), rollout.next_values
        self.rewards[...] = self._clipped(rollout)
        self.value_offset[...] = 0 if center is None else center / (1 - settings["gamma"])
        if center is not None:
            self.rewards -= xp.where(rollout.terminated, self.value_offset, center * rollout.valid)
            next_values = xp.where(rollout.ended, _FINAL_VALUE_WEIGHT * next_values, next_values)
        steps = (self.rewards * self._reward_scale, rollout.values, next_values, rollout.ended)
        numbers = [settings[name] for name in _ADVANTAGE_SETTINGS]
        batch.advantages[...] = advantages_of(*steps, batch.ratios, numbers)
        batch.returns[...] = batch.advantages + rollout.values

    def measure(self, rollout: Rollout, batch: Minibatch) -> None:
        """Write the mean and deviation of the whole rollout's valid advantages."""
        if self._kernels:
            own = self._moments(batch.advantages, rollout.valid, self._group)
            moments.launch("mean_and_deviation", 1, self._device, own, batch.advantage_moments)
            return
        own = moments.moments_of(batch.advantages, rollout.valid, self._group)
        mean, square = moments.mean_and_square(own)
        batch.advantage_moments[:1] = mean
        batch.advantage_moments[1:] = (square - mean * mean).clip(min=0) ** 0.5

    def _clipped(self, rollout: Rollout) -> Array:
        limit = self._settings["reward_clip"]
        return rollout.rewards.clip(-limit, limit)


def advantages_of(
    rewards: Array,
    values: Array,
    next_values: Array,
    ended: Array,
    ratios: Array | None,
    settings: Sequence[Array | float],
) -> Array:
    """`ops.advantages`, with `_ADVANTAGE_SETTINGS`. The CPU's kernel needs no torch."""
    steps = (rewards, values, next_values, ended)
    if isinstance(rewards, np.ndarray) and cpu.unavailable() is None:
        out, numbers = np.empty_like(values), [np.asarray(x).item() for x in settings]
        dense = map(np.ascontiguousarray, steps)
        cpu.kernel("dense_advantages")(*dense, ratios, out, *out.shape, *numbers)
        return out
    from puffer_train.ops import reference

    def seen(x: Array) -> Array:
        return arrays.tensor(x.copy()) if isinstance(x, np.ndarray) else x

    names = ("gamma", "gae_lambda", "rho_clip", "c_clip")
    numbers_by_name = dict(zip(names, map(seen, settings), strict=True))
    found = reference.advantages(*map(seen, steps), ratios=seen(ratios), **numbers_by_name)
    return found.numpy() if isinstance(rewards, np.ndarray) else found
