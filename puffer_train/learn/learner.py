"""PPO: turns a rollout into updates of the parameters. Nothing here waits for a GPU."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from puffer_train.backend.buffers import Rollout
from puffer_train.backend.group import Group
from puffer_train.backend.settings import Settings
from puffer_train.engines.base import STATISTICS, Engine, Minibatch
from puffer_train.engines.choice import operators_of
from puffer_train.learn.minibatches import in_turn, prioritized
from puffer_train.learn.reward_scaling import RewardScaler
from puffer_train.learn.schedule import Plan, Schedule
from puffer_train.policy import Policy, cuda_statistics

if TYPE_CHECKING:
    from puffer_train.config import TrainConfig


class Learner:
    def __init__(
        self,
        train: "TrainConfig",
        plan: Plan,
        policy: Policy,
        engine: Engine,
        settings: Settings,
        group: Group,
        all_rows_valid: bool,
    ) -> None:
        self.plan, self.policy, self.engine, self.settings = plan, policy, engine, settings
        self.group, self.all_rows_valid = group, all_rows_valid
        self.ops = operators_of(engine)
        self.schedule = Schedule(settings)
        device = settings.data.device
        self.iteration = torch.zeros(1, dtype=torch.int64, device=device)
        self.reward_scaler = RewardScaler(plan.agents, device)
        self.statistics = torch.zeros(plan.updates, len(STATISTICS), device=device)
        self._order = torch.arange(plan.updates * plan.sequences, device=device)
        self._equal_weights = torch.ones(plan.sequences, device=device)
        self._unit_moments = torch.tensor([0.0, 1.0], device=device)
        self._whole_count = torch.full((1,), float(plan.sequences * plan.horizon), device=device)
        self.configure(train)

    def configure(self, train: "TrainConfig") -> None:
        self.train = train
        if not train.normalize_rewards:
            self.reward_scaler.scale.fill_(1.0)
        self.schedule.configure(train, self.plan.iterations(train.total_timesteps))

    def update(self, rollout: Rollout) -> None:
        """All of an iteration's updates. `statistics` then has a row for each."""
        train, plan = self.train, self.plan
        self.schedule.apply(self.iteration)
        rewards = self._clipped(rollout.rewards)
        if train.normalize_rewards:
            rewards = rewards * self.reward_scaler.scale
        ratios = torch.ones_like(rewards) if train.vtrace else None
        turns = in_turn(self._order, self.iteration, plan.agents).view(plan.updates, -1)
        for number in range(plan.updates):
            if number == 0 or train.vtrace:
                advantages = self._advantages(rollout, rewards, ratios)
                returns = advantages + rollout.values
                moments = self._moments(advantages, rollout.valid)
            rows, weights = turns[number], self._equal_weights
            if train.prio_alpha > 0:
                draw = self.iteration * plan.updates + number
                rows, weights = prioritized(advantages, plan.sequences, draw, self.settings)
            count = self._valid_count(rollout, rows)
            minibatch = Minibatch(
                rows, weights, advantages, returns, moments, count, ratios, self.statistics[number]
            )
            self.engine.step(self.group.mean_(self.engine.gradient(rollout, minibatch)))

    def finish(self, rollout: Rollout) -> None:
        """Move on to the next iteration. Scales change only now, so that replay is exact."""
        valid = None if self.all_rows_valid else rollout.valid
        scaler = self.policy.scaler
        if scaler.kind == "range" and rollout.magnitudes is not None:
            scaler.observe_magnitudes(rollout.magnitudes, self.group)
            rollout.magnitudes.zero_()
        else:
            scaler.observe(rollout.observed.features, valid, self.group)
        if self.train.normalize_rewards:
            rewards, gamma = self._clipped(rollout.rewards), self.settings["gamma"]
            self.reward_scaler.observe(rewards, rollout, gamma, self.ops, self.group)
        self.iteration += 1

    def _clipped(self, rewards: Tensor) -> Tensor:
        if self.train.reward_clip is None:
            return rewards
        limit = self.settings["reward_clip"]
        return rewards.clamp(-limit, limit)

    def _advantages(self, rollout: Rollout, rewards: Tensor, ratios: Tensor | None) -> Tensor:
        settings = self.settings
        return self.ops.advantages(
            rewards,
            rollout.values,
            rollout.next_values,
            rollout.ended if self.all_rows_valid else rollout.ended | ~rollout.valid,
            gamma=settings["gamma"],
            gae_lambda=settings["gae_lambda"],
            ratios=ratios,
            rho_clip=settings["vtrace_rho_clip"],
            c_clip=settings["vtrace_c_clip"],
        )

    def _moments(self, advantages: Tensor, valid: Tensor) -> Tensor:
        """Over the whole rollout's valid rows. The others' advantages are 0."""
        if not self.train.normalize_advantages:
            return self._unit_moments
        if cuda_statistics.serves(advantages):
            return cuda_statistics.mean_and_deviation(advantages, valid, self.group)
        wide = advantages.double()
        sums = self.group.sum_(torch.stack([valid.sum().double(), wide.sum(), wide.square().sum()]))
        mean, square = sums[1:] / sums[0].clamp(min=1)
        return torch.stack([mean, (square - mean.square()).clamp(min=0).sqrt()]).float()

    def _valid_count(self, rollout: Rollout, rows: Tensor) -> Tensor:
        """The processes' mean count, as it is their mean gradient that is applied."""
        if self.all_rows_valid:
            return self._whole_count
        count = self.group.sum_(rollout.valid[rows].sum(dtype=torch.float32).view(1))
        return count.clamp(min=1) / self.group.size
