"""PPO: turns a rollout into updates of the parameters. Nothing here waits for a GPU."""

from functools import partial

import torch
from torch import Tensor

from puffer_train.backend.buffers import Buffers, Minibatch, Rollout, Settings
from puffer_train.backend.devices import own_defaults
from puffer_train.backend.graphs import Replayed
from puffer_train.backend.group import Group
from puffer_train.config import TrainConfig
from puffer_train.core import schema
from puffer_train.core.environment import Environment
from puffer_train.core.errors import UsageError
from puffer_train.engines.base import Engine
from puffer_train.learn.reward_scaling import RewardScaler
from puffer_train.learn.ring import MetricsRing
from puffer_train.learn.schedule import Plan, Schedule
from puffer_train.policy import cuda_statistics

_GOLDEN = 2_654_435_769  # 2³² over the golden ratio
_TICKETS = 2.0**30  # of the likeliest sequence

# A final observation is bootstrapped from but never trained on, so under a short time limit its
# value feeds on itself and drifts. With centred rewards it is drawn towards the typical value, 0.
_FINAL_VALUE_WEIGHT = 0.5


class LearnerState(Buffers, table=schema.LEARNER_STATE):
    pass


class Learner:
    def __init__(
        self, train: TrainConfig, plan: Plan, engine: Engine, environment: Environment, group: Group
    ) -> None:
        self.train, self.plan, self.engine = train, plan, engine
        self.environment, self.group = environment, group
        self.settings, self.all_rows_valid = engine.optimizer.settings, environment.all_rows_valid
        self.schedule = Schedule(self.settings)
        device = self.settings.data.device
        self.state = LearnerState.of_sizes({}, device)
        self.reward_scaler = RewardScaler.of_sizes({"agents": plan.agents}, device)
        self.statistics = torch.zeros(plan.updates, len(schema.STATISTICS), device=device)
        use_kernel = self.statistics.is_cuda and engine.name != "reference"
        self.ring = MetricsRing(environment, self.statistics, use_cuda=use_kernel)
        self.graph = Replayed(device.type == "cuda" and engine.capturable)
        self._order = torch.arange(plan.updates * plan.sequences, device=device)
        self._equal_weights = torch.ones(plan.sequences, device=device)
        self._unit_moments = torch.tensor([0.0, 1.0], device=device)
        self._whole_count = torch.full((1,), float(plan.sequences * plan.horizon), device=device)
        self._first_update = True
        self.configure(train)

    def configure(self, train: TrainConfig) -> None:
        """Take up [train] settings that leave the sizes as they are."""
        if train.center_rewards and train.gamma == 1:
            raise UsageError("train.center_rewards needs a train.gamma below 1.")
        if _structure(train) != _structure(self.train):
            self.graph.forget()
        self.train, self.total_iterations = train, self.plan.iterations(train.total_timesteps)
        if not train.normalize_rewards:
            self.reward_scaler.reward_scale.fill_(1.0)
        self.schedule.configure(train, self.total_iterations)

    def saved(self) -> dict[str, Tensor]:
        return self.engine.optimizer.state.saved() | self.state.saved() | self.reward_scaler.saved()

    def warm_up(self, rollout: Rollout) -> None:
        if self.train.normalize_rewards:
            self.reward_scaler.set_first_limit(rollout.rewards)  # so that its kernels are loaded
        self.graph.capture(partial(self._iterate, rollout))

    def update(self, rollout: Rollout) -> None:
        """All of an iteration's updates. `statistics` then has a row for each."""
        with own_defaults(), self.engine.threads():
            if self._first_update and self.train.normalize_rewards:
                self._first_update = False
                self.reward_scaler.set_first_limit(rollout.rewards)
            self.graph.run(partial(self._iterate, rollout))

    def _iterate(self, rollout: Rollout) -> None:
        self.schedule.apply(self.state.iteration)
        rewards, value_offset = self._learned_rewards(rollout)
        self._optimize(rollout, rewards)
        rate, scale = self.settings["learning_rate"], self.reward_scaler.reward_scale
        if value_offset is not None:  # for the report alone
            rollout.values.addcmul_(rollout.valid.float(), value_offset * scale)
        self.ring.record(self.state.iteration, rollout, rate, scale)
        self._adapt_scales(rollout, rewards)
        self.state.iteration.add_(1)

    def _optimize(self, rollout: Rollout, rewards: Tensor) -> None:
        train, plan, iteration = self.train, self.plan, self.state.iteration
        if train.normalize_rewards:
            rewards = rewards * self.reward_scaler.reward_scale
        ratios = torch.ones_like(rewards) if train.vtrace else None
        turns = in_turn(self._order, iteration, plan.agents).view(plan.updates, -1)
        for number, (rows, statistics) in enumerate(zip(turns, self.statistics, strict=True)):
            if number == 0 or train.vtrace:
                advantages = self._advantages(rollout, rewards, ratios)
                returns = advantages + rollout.values
                moments = self._moments(advantages, rollout.valid)
            weights = self._equal_weights
            if train.prio_alpha > 0:
                draw = iteration * plan.updates + number
                rows, weights = prioritized(advantages, plan.sequences, draw, self.settings)
            count = self._valid_count(rollout, rows)
            minibatch = Minibatch(
                rows, weights, advantages, returns, moments, count, ratios, statistics
            )
            self.engine.step(self.group.mean_(self.engine.gradient(rollout, minibatch)))

    def _adapt_scales(self, rollout: Rollout, rewards: Tensor) -> None:
        """Only after the updates, so that they replay exactly what acting did."""
        valid = None if self.all_rows_valid else rollout.valid
        scaler = self.engine.policy.scaler
        if scaler.kind == "range" and rollout.magnitudes is not None:
            scaler.observe_magnitudes(rollout.magnitudes, self.group)
            rollout.magnitudes.zero_()
        else:
            scaler.observe(rollout.features, valid, self.group)
        if self.train.normalize_rewards:
            gamma = self.settings["gamma"]
            self.reward_scaler.observe(rewards, rollout, gamma, self.engine.ops, self.group)

    def _learned_rewards(self, rollout: Rollout) -> tuple[Tensor, Tensor | None]:
        """Clipped and centred, but not scaled, and how much centring takes off every value.

        A terminated episode pays the centre for all later steps at once, so that no advantage
        changes. The centre is a median over agents, which a few wild rewards cannot move.
        """
        rewards, limit = rollout.rewards, self.settings["reward_clip"]
        if self.train.reward_clip is not None:
            rewards = rewards.clamp(-limit, limit)
        if not self.train.center_rewards:
            return rewards, None
        means = rewards.sum(1) / rollout.valid.sum(1).clamp(min=1)
        center = self.group.mean_(means.sort().values[len(means) // 2].clone())
        offset = center / (1 - self.settings["gamma"])
        return rewards - torch.where(rollout.terminated, offset, center * rollout.valid), offset

    def _advantages(self, rollout: Rollout, rewards: Tensor, ratios: Tensor | None) -> Tensor:
        settings, next_values = self.settings, rollout.next_values
        if self.train.center_rewards:
            next_values = torch.where(rollout.ended, _FINAL_VALUE_WEIGHT * next_values, next_values)
        return self.engine.ops.advantages(
            rewards,
            rollout.values,
            next_values,
            rollout.ended,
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


def in_turn(order: Tensor, iteration: Tensor, agents: int) -> Tensor:
    """Round the agents, going on from where the last iteration stopped. `order` is 0, 1, 2, …"""
    return torch.add(order, iteration, alpha=len(order)).remainder_(agents)


def prioritized(
    advantages: Tensor, count: int, draw: Tensor, settings: Settings
) -> tuple[Tensor, Tensor]:
    """`count` rows, each drawn with P ∝ (Σ|A|)^α, and their weights (N · P)^−β.

    The draws are evenly spaced along the cumulative distribution, from a start that `draw` sets.
    That keeps each row's expected share, with less noise than independent draws have.
    """
    sizes = advantages.abs().sum(1)
    shares = (sizes / sizes.max()).nan_to_num(nan=1.0) ** settings["prio_alpha"]
    # Whole numbers, as a GPU's running sum of floats differs from run to run.
    tickets = (shares * _TICKETS).long()
    ends = tickets.cumsum(0)
    start = ((draw + 1) * _GOLDEN % 2**32).double() / 2**32
    points = (torch.arange(count, device=ends.device) + start) / count * ends[-1]
    rows = torch.searchsorted(ends, points.long(), right=True).clamp(max=len(ends) - 1)
    odds = (tickets[rows].double() * len(ends) / ends[-1]).float()
    return rows, odds ** -settings["prio_beta"]


def _structure(train: TrainConfig) -> tuple[bool, ...]:
    """What decides which operations an update is made of."""
    flags = (train.vtrace, train.normalize_advantages, train.normalize_rewards)
    return (*flags, train.prio_alpha > 0, train.reward_clip is None, bool(train.center_rewards))
