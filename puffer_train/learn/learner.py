"""PPO: turns a rollout into updates of the parameters. Only the first waits for a GPU."""

from functools import partial

import numpy as np

from puffer_train.backend import arrays
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Buffers, Rollout
from puffer_train.backend.devices import own_defaults
from puffer_train.backend.graphs import Replayed
from puffer_train.backend.group import Group
from puffer_train.config import TrainConfig
from puffer_train.core import schema
from puffer_train.core.environment import Environment
from puffer_train.core.errors import UsageError
from puffer_train.engines.base import Engine
from puffer_train.learn.minibatches import Minibatches
from puffer_train.learn.observation_scaling import ObservationStatistics
from puffer_train.learn.rate_control import RateControl
from puffer_train.learn.reward_scaling import RewardScaler
from puffer_train.learn.ring import MetricsRing
from puffer_train.learn.schedule import Plan, Schedule
from puffer_train.learn.targets import Targets


class LearnerState(Buffers, table=schema.LEARNER_STATE):
    pass


class Learner:
    def __init__(
        self, train: TrainConfig, plan: Plan, engine: Engine, environment: Environment, group: Group
    ) -> None:
        self.train, self.plan, self.engine = train, plan, engine
        self.environment, self.group = environment, group
        self.settings, device = engine.optimizer.settings, engine.weights.device
        self.schedule, self.state = Schedule(self.settings), LearnerState.of_sizes({}, device)
        self.rate_control = RateControl(self.settings, group)
        self.reward_scaler = RewardScaler(plan.agents, plan.horizon, device, group)
        self.reward_scale = self.reward_scaler.state.reward_scale
        self.targets = Targets(plan.agents, plan.horizon, self.settings, self.reward_scale, group)
        self.minibatches = Minibatches(plan, self.settings, self.state.iteration, group)
        self.observations = ObservationStatistics(
            engine.weights.scaling, plan.agents * plan.horizon, group
        )
        self.ring = MetricsRing(environment, self.minibatches.statistics)
        uses_torch = engine.uses_torch or group.uses_torch
        self.graph = Replayed(device, engine.capturable, uses_torch=uses_torch)
        self._first_update = True
        self.minibatches.reset(train)
        self.configure(train)

    def configure(self, train: TrainConfig) -> None:
        """Take up [train] settings that leave the sizes as they are."""
        if train.center_rewards and train.gamma == 1:
            raise UsageError("train.center_rewards needs a train.gamma below 1.")
        if _structure(train) != _structure(self.train):
            self.graph.forget()
            self.minibatches.reset(train)
        self.train, self.total_iterations = train, self.plan.iterations(train.total_timesteps)
        if not train.normalize_rewards:
            arrays.fill(self.reward_scale, 1.0)
        self.schedule.configure(train, self.total_iterations)
        self.rate_control.configure(train)

    def saved(self) -> dict[str, Array]:
        own = self.state.saved() | self.reward_scaler.state.saved()
        own |= self.rate_control.state.saved() if self.train.target_kl else {}
        return self.engine.saved() | own

    def learned_from(self, rollout: Rollout) -> Rollout:
        """What its policy sees of a collector's rollout."""
        return rollout

    def warm_up(self, rollout: Rollout) -> None:
        self.graph.capture(partial(self.iterate, rollout))

    def update(self, rollout: Rollout) -> None:
        """All of an iteration's updates."""
        with own_defaults(), self.engine.threads(), np.errstate(all="ignore"):
            if self._first_update and self.train.normalize_rewards:
                self._first_update = False
                self.reward_scaler.set_first_limit(rollout.rewards)
            self.graph.run(partial(self.iterate, rollout))

    def close(self) -> None:
        self.graph.forget()  # NCCL cannot shut down while a graph that captured it lives

    def iterate(self, rollout: Rollout) -> None:
        """What `update` repeats."""
        self.schedule.apply(self.state.iteration)
        if self.train.target_kl:
            self.rate_control.apply()
        if self.train.center_rewards:
            self.targets.find_center(rollout)
        self._optimize(rollout)
        units = (self.settings["learning_rate"], self.reward_scale, self.targets.value_offset)
        self.ring.record(self.state.iteration, rollout, *units)
        if self.train.target_kl:
            self.rate_control.observe(self.minibatches.statistics)
        self._adapt_scales(rollout)
        arrays.advance(self.state.iteration, 1)

    def _optimize(self, rollout: Rollout) -> None:
        train, minibatches = self.train, self.minibatches
        minibatches.begin()
        has_gaps = not self.environment.all_rows_valid
        if has_gaps and train.prio_alpha == 0:
            minibatches.count_valid(slice(None), rollout)
        for number, batch in enumerate(minibatches.each):
            if number == 0 or train.vtrace:
                self.targets.find(rollout, batch, centred=bool(train.center_rewards))
                if train.normalize_advantages:
                    self.targets.measure(rollout, batch)
            if train.prio_alpha > 0:
                minibatches.prioritize(number)
                if has_gaps:
                    minibatches.count_valid(slice(number, number + 1), rollout)
            self._update(rollout, number)

    def _update(self, rollout: Rollout, number: int) -> None:
        gradient = self.engine.gradient(rollout, self.minibatches.each[number])
        self.engine.step(self.group.mean_(gradient))

    def _adapt_scales(self, rollout: Rollout) -> None:
        """Only after the updates, so that they replay exactly what acting did."""
        self.observations.observe(
            rollout, None if self.environment.all_rows_valid else rollout.valid
        )
        if self.train.normalize_rewards:
            self.reward_scaler.observe(self.targets.rewards, rollout, self.settings["gamma"])


def _structure(train: TrainConfig) -> tuple[bool, ...]:
    """What decides which operations an update is made of."""
    flags = (train.vtrace, train.normalize_advantages, train.normalize_rewards)
    return (*flags, train.prio_alpha > 0, bool(train.center_rewards), bool(train.target_kl))
