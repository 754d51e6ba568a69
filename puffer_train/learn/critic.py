"""The learner of an actor and a separate critic, which share their advantages and minibatches."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from puffer_train.backend import arrays
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Minibatch, Rollout
from puffer_train.backend.group import Group
from puffer_train.config import TrainConfig
from puffer_train.core.environment import Environment
from puffer_train.core.schema import STATISTICS
from puffer_train.engines.critic import CriticEngine, Side
from puffer_train.learn.learner import Learner
from puffer_train.learn.observation_scaling import ObservationStatistics
from puffer_train.learn.schedule import Plan, Schedule

_VALUE_LOSS = slice(STATISTICS.index("value_loss"), STATISTICS.index("value_loss") + 1)


class CriticLearner(Learner):
    """The actor has no value loss. `train.target_kl` leaves the critic's rates as scheduled."""

    engine: CriticEngine

    def __init__(
        self,
        train: TrainConfig,
        plan: Plan,
        engine: CriticEngine,
        environment: Environment,
        group: Group,
    ) -> None:
        self._critic = critic = engine.critic.engine
        self._critic_schedule = Schedule(critic.optimizer.settings)
        self._batches: list[Minibatch] = []
        self._statistics = arrays.full(
            (plan.updates, len(STATISTICS)), "float32", engine.weights.device
        )
        super().__init__(train, plan, engine, environment, group)
        rows = plan.agents * plan.horizon
        self._critic_observations = ObservationStatistics(critic.weights.scaling, rows, group)
        self._sides: dict[Rollout, tuple[Rollout, Rollout]] = {}
        self._copies: dict[Rollout, list[Callable[[], None]]] = {}

    def configure(self, train: TrainConfig) -> None:
        super().configure(train)
        self.schedule.configure(replace(train, vf_coef=0.0), self.total_iterations)
        self._critic_schedule.configure(train, self.total_iterations)
        self._batches = [
            replace(batch, ratios=None, statistics=self._statistics[number])
            for number, batch in enumerate(self.minibatches.each)
        ]

    def learned_from(self, rollout: Rollout) -> Rollout:
        return self._sides_of(rollout)[0]

    def _optimize(self, rollout: Rollout) -> None:
        self._critic_schedule.apply(self.state.iteration)
        self._sides_of(rollout)
        for copy in self._copies[rollout]:
            copy()
        super()._optimize(rollout)
        arrays.copy(self.minibatches.statistics[:, _VALUE_LOSS], self._statistics[:, _VALUE_LOSS])

    def _update(self, rollout: Rollout, number: int) -> None:
        acted, judged = self._sides_of(rollout)
        actors = partial(super()._update, acted, number)

        def critics() -> None:
            gradient = self._critic.gradient(judged, self._batches[number])
            self._critic.step(self.group.mean_(gradient))

        if self.group.uses_torch:  # processes must sum their gradients in one order
            actors()
            critics()
        else:
            self.engine.on_both_sides(actors, critics)

    def _adapt_scales(self, rollout: Rollout) -> None:
        acted, judged = self._sides_of(rollout)
        super()._adapt_scales(acted)
        valid = None if self.environment.all_rows_valid else rollout.valid
        self._critic_observations.observe(judged, valid)

    def _sides_of(self, rollout: Rollout) -> tuple[Rollout, Rollout]:
        """The actor's and the critic's, which share all that is the same."""
        if rollout not in self._sides:
            self._copies[rollout] = []
            acted, judged = (self._own(x, rollout) for x in (self.engine.actor, self.engine.critic))
            judged.masks = self._like(rollout.masks, 0)
            judged.actions = self._like(rollout.actions, 1)
            judged.logprobs = self._like(rollout.logprobs, rollout.horizon)
            self._sides[rollout] = acted, judged
        return self._sides[rollout]

    def _own(self, side: Side, rollout: Rollout) -> Rollout:
        state = self._like(rollout.initial_state, side.engine.weights.state_size)
        own, copies = replace(rollout, initial_state=state), self._copies[rollout]
        copies.append(partial(arrays.copy, state, rollout.initial_state[:, side.state]))
        for name in side.columns:
            source, width = getattr(rollout, name), getattr(side.layout, name)
            if width != source.shape[-1]:
                setattr(own, name, target := self._like(source, width))
                count = rollout.agents * rollout.horizon
                flat = (x.reshape((count, x.shape[-1])) for x in (source, target))
                copies += side.gather(name, *flat)
        return own

    def _like(self, array: Array, width: int) -> Array:
        """Zeros, with another last axis."""
        shape = (*array.shape[:-1], width)
        return arrays.full(shape, arrays.dtype_name(array), self.engine.weights.device)
