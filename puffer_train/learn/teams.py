"""A learner for each team, with scales, advantages and an optimiser of its own."""

from dataclasses import replace
from functools import partial

from puffer_train.backend import arrays
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Rollout
from puffer_train.backend.graphs import Replayed
from puffer_train.backend.group import Group
from puffer_train.config import TrainConfig
from puffer_train.core.environment import Environment
from puffer_train.core.teams import of_team
from puffer_train.engines.teams import TeamsEngine
from puffer_train.learn.learner import Learner
from puffer_train.learn.ring import MEANS, MetricsRing
from puffer_train.learn.schedule import Plan


class _TeamsRing(MetricsRing):
    """Its means are over the teams. The first takes the totals, and leaves the others zeros."""

    def __init__(self, each: list[MetricsRing]) -> None:
        self._each = each

    def record_python_totals(self) -> None:
        for ring in self._each:
            ring.record_python_totals()

    def read(self, iterations: range) -> list[tuple[dict[str, float], list[float]]]:
        return [
            ({name: sum(means[name] for means, _ in own) / len(own) for name in MEANS}, own[0][1])
            for own in zip(*(ring.read(iterations) for ring in self._each), strict=True)
        ]


class TeamsLearner(Learner):
    """`train.total_timesteps` counts the steps of all teams, and a minibatch those of one."""

    def __init__(
        self, train: TrainConfig, engine: TeamsEngine, environment: Environment, group: Group
    ) -> None:
        agents, weights = environment.num_agents, engine.weights
        self.engine, self.environment, self.group = engine, environment, group
        self.plan = Plan(agents, train.horizon, group.size, sequences=0, updates=0)
        device = weights.device
        self._rows = [
            arrays.placed(x.rows(agents, weights.per_world), device) for x in weights.teams
        ]
        self._dealing = Replayed(device, True, uses_torch=False)
        self.each: list[tuple[Learner, Rollout]] = []
        for rows, own in zip(self._rows, engine.each, strict=True):
            plan = Plan.of(train, len(rows), group.size)
            sizes = len(rows), train.horizon, own.weights.state_size
            rollout = Rollout.allocate(own.weights.layout, *sizes, device)
            self.each.append((Learner(train, plan, own, environment, group), rollout))
        self.state, self.graph = self.each[0][0].state, self.each[0][0].graph
        self.ring = _TeamsRing([learner.ring for learner, _ in self.each])
        self.configure(train)

    def configure(self, train: TrainConfig) -> None:
        iterations = self.plan.iterations(train.total_timesteps)
        for learner, _ in self.each:
            learner.configure(replace(train, total_timesteps=iterations * learner.plan.steps))
        self.train, self.total_iterations = train, iterations

    def saved(self) -> dict[str, Array]:
        each = (of_team(n, learner.saved()) for n, (learner, _) in enumerate(self.each))
        return {name: array for saved in each for name, array in saved.items()}

    def warm_up(self, rollout: Rollout) -> None:
        self._dealing.capture(partial(self._deal, rollout))
        for learner, own in self.each:
            learner.warm_up(own)

    def update(self, rollout: Rollout) -> None:
        self._dealing.run(partial(self._deal, rollout))
        for learner, own in self.each:
            learner.update(own)

    def close(self) -> None:
        for learner, _ in self.each:
            learner.close()

    def iterate(self, rollout: Rollout) -> None:
        self._deal(rollout)
        for learner, own in self.each:
            learner.iterate(own)

    def _deal(self, rollout: Rollout) -> None:
        """Give each team its agents' rows."""
        shared = replace(rollout, initial_state=rollout.initial_state[:, 1:])
        for rows, (_, own) in zip(self._rows, self.each, strict=True):
            for name, array in own.arrays().items():
                if (source := getattr(shared, name)) is not None:
                    arrays.take_rows(array, source, rows)
