"""Scales rewards by the running deviation of discounted returns."""

import math

import numpy as np

from puffer_train.backend import arrays, cuda
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Buffers, Rollout
from puffer_train.backend.group import Group
from puffer_train.core import schema
from puffer_train.core.device import Device
from puffer_train.learn import moments
from puffer_train.learn.targets import advantages_of

_WILD = 100  # times the typical reward


class RewardScaling(Buffers, table=schema.REWARD_SCALING):
    pass


class RewardScaler:
    def __init__(self, agents: int, horizon: int, device: Device, group: Group) -> None:
        self.state = RewardScaling.of_sizes({"agents": agents}, device)
        self._device, self._group, self._on_gpu = device, group, cuda.serves(device)
        if self._on_gpu:
            self._returns = arrays.full((agents, horizon), "float32", device)
            self._moments = moments.CudaMoments(agents * horizon, 1, device)

    def observe(self, rewards: Array, rollout: Rollout, gamma: Array) -> None:
        """Take in a rollout's (N, T) unscaled rewards, without waiting for the device.

        None counts as larger than the root sum of all squared returns so far. So one wild reward
        cannot shrink the scale for good, while a rare large one that keeps coming soon counts in
        full.
        """
        (self._launch if self._on_gpu else self._observe)(rewards, rollout, gamma)

    def _observe(self, rewards: Array, rollout: Rollout, gamma: Array) -> None:
        state, xp = self.state, arrays.namespace(rewards)
        squares = state.return_moments[2:]
        limit = xp.asarray(xp.where(squares > 0, squares**0.5, state.first_limit), dtype=xp.float32)
        # Discounting the past is discounting the future with time reversed.
        zeros, carried = xp.zeros_like(rewards), xp.zeros_like(rewards)
        carried[:, -1] = state.running_returns * ~rollout.resets[:, 0]
        paid, resets = (xp.flip(x, (1,)) for x in (rewards.clip(-limit, limit), rollout.resets))
        backward = advantages_of(paid, zeros, carried, resets, None, (gamma, 1.0, 1.0, 1.0))
        state.running_returns[...] = backward[:, 0]
        valid = xp.flip(rollout.valid, (1,))
        state.return_moments += moments.moments_of(backward, valid, self._group)
        mean, square = moments.mean_and_square(state.return_moments)
        # Returns that hardly vary are scaled by their size.
        deviation = xp.maximum(square - mean * mean, 1e-2 * square) ** 0.5
        state.reward_scale[...] = xp.where(deviation > 1e-30, 1 / deviation, 1.0)[0]

    def _launch(self, rewards: Array, rollout: Rollout, gamma: Array) -> None:
        state, device = self.state, self._device
        inputs = (rewards, rollout.resets, *rewards.shape, gamma)
        inputs += (state.return_moments, state.first_limit, state.running_returns)
        moments.launch("discount_past", len(rewards), device, *inputs, self._returns)
        own = self._moments(self._returns, rollout.valid, self._group)
        outputs = (state.return_moments, state.reward_scale)
        moments.launch("update_reward_scale", 1, device, own, *outputs)

    def set_first_limit(self, rewards: Array) -> None:
        """From a first rollout's own typical reward: the geometric mean of those that are not 0.

        It waits for the device.
        """
        sizes = np.abs(arrays.on_host(rewards))
        paid = sizes[sizes > 0]
        limit = _WILD * math.exp(np.log(paid).mean()) if paid.size else math.inf
        arrays.fill(self.state.first_limit, limit)
