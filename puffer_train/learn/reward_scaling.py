"""Scales rewards by the running deviation of discounted returns."""

import math
from types import ModuleType

import torch
from torch import Tensor

from puffer_train.backend.buffers import Buffers, Rollout
from puffer_train.backend.group import Group
from puffer_train.core import schema
from puffer_train.policy import cuda_statistics

_WILD = 100  # times the typical reward


class RewardScaler(Buffers, table=schema.REWARD_SCALING):
    def observe(
        self, rewards: Tensor, rollout: Rollout, gamma: Tensor, ops: ModuleType, group: Group
    ) -> None:
        """Take in a rollout's (N, T) unscaled rewards, without waiting for the device."""
        rewards = self._limited(rewards)
        if cuda_statistics.serves(rewards):
            state = (self.running_returns, self.return_moments, self.reward_scale)
            resets, valid = rollout.resets, rollout.valid
            cuda_statistics.observe_returns(rewards, resets, valid, gamma, group, state)
            return
        # Discounting the past is discounting the future with time reversed.
        zeros, carried = torch.zeros_like(rewards), torch.zeros_like(rewards)
        carried[:, -1] = self.running_returns * ~rollout.resets[:, 0]
        backward = ops.advantages(
            rewards.flip(1), zeros, carried, rollout.resets.flip(1), gamma=gamma, gae_lambda=1.0
        )
        self.running_returns.copy_(backward[:, 0])
        returns = backward.double() * rollout.valid.flip(1)
        sums = [rollout.valid.sum().double(), returns.sum(), returns.square().sum()]
        self.return_moments += group.sum_(torch.stack(sums))
        mean, square = self.return_moments[1:] / self.return_moments[0].clamp(min=1)
        # Returns that hardly vary are scaled by their size.
        deviation = torch.maximum(square - mean.square(), 1e-2 * square).sqrt()
        self.reward_scale.copy_(torch.where(deviation > 1e-30, deviation.reciprocal(), 1.0))

    def set_first_limit(self, rewards: Tensor) -> None:
        """From a first rollout's own typical reward: the geometric mean of those that are not 0."""
        paid = rewards != 0
        typical = (rewards.abs().where(paid, 1).log().sum() / paid.sum()).exp()
        self.first_limit.copy_((_WILD * typical).nan_to_num(math.inf, math.inf))

    def _limited(self, rewards: Tensor) -> Tensor:
        """For the statistics, no reward is larger than the root sum of all squared returns so far.

        So one wild reward cannot shrink the scale for good, while a rare large one that keeps
        coming soon counts in full.
        """
        squares = self.return_moments[2]
        limit = torch.where(squares > 0, squares.sqrt(), self.first_limit).float()
        return rewards.clamp(-limit, limit)
