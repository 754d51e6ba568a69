"""Plays an environment, without learning, until every agent has finished its episodes."""

from collections.abc import Generator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from puffer_train.backend import arrays, cuda
from puffer_train.backend.devices import own_defaults
from puffer_train.backend.graphs import preserving
from puffer_train.backend.lockstep import Lockstep
from puffer_train.collect.choice import make_collector, make_engine
from puffer_train.collect.device import DeviceCollector
from puffer_train.core.environment import EnvOptions
from puffer_train.core.teams import check_teams
from puffer_train.engines.base import RngKey
from puffer_train.environments import is_native, open_environment
from puffer_train.policy.teams import TeamWeights
from puffer_train.policy.weights import Weights
from puffer_train.runs.saved import TrainedPolicy, check_spaces

_HORIZON = 32
_GPU_ROLLOUTS_PER_LOOK = 8
_SHRINK_BELOW = 0.8  # the share of worlds still playing at which the others are dropped
_FEWEST_WORLDS = 16  # that are worth the trouble


class Player:
    def __init__(
        self,
        agent: TrainedPolicy,
        source: Any,
        options: EnvOptions,
        engine: str,
        greedy: bool,
        lockstep: Lockstep | None = None,
    ) -> None:
        teams = agent.weights.teams
        options = replace(options, trained_for=agent.spaces, by_team=bool(teams))
        self.seats: Sequence[int] | None = None  # those whose episodes are scored, if not all
        self._source, self.options = source, options
        self._horizon = 1 if options.render else _HORIZON
        with cuda.rehearsal() if is_native(source) else nullcontext():
            self.environment = environment = open_environment(source, options)
        try:
            weights: Weights
            if isinstance(agent.weights, TeamWeights):
                check_teams(teams, "The run", environment.name, environment.teams)
                weights = agent.weights.copy_for(environment.teams, options.device)
            else:
                check_spaces(agent.spaces, "The agent", environment)
                weights = agent.weights.copy_to(options.device, environment.spaces.layout)
            step = arrays.full((1,), "int64", options.device)
            self._rng = RngKey(options.seed, step, greedy=greedy)
            with own_defaults(), cuda.rehearsal():
                # On the CPU it plays as `Agent.act` does.
                precision = None if options.device.type == "cpu" else agent.config.train.precision
                self.engine = make_engine(engine, weights, precision=precision)
            self._connect()
            if lockstep:
                assert isinstance(self.collector, DeviceCollector)
                self.collector.graph.join(lockstep.record)
            if options.device.type == "cuda":
                self._start_on_gpu(rehearse=lockstep is None)
        except BaseException:
            self.close()
            raise

    def play(self, steps: int) -> Generator[None, None, np.ndarray]:
        """Yields after each rollout, until each agent has had its episodes or `steps` for each.

        Returns the sums of `totals`.
        """
        quota, native = self.environment.episode_quota or 1, self.environment.native
        on_cpu = self.options.device.type == "cpu" and not cuda.serves(self.options.device)
        per_look = _GPU_ROLLOUTS_PER_LOOK if native and not on_cpu else 1
        dropped = 0.0
        for _ in range(0, quota * steps, per_look * self._horizon):
            if (
                arrays.on_host(self.environment.totals)[:, 0].sum()
                >= quota * self.environment.num_agents
            ):
                break
            if native and on_cpu:  # a GPU steps few worlds no faster than many
                dropped += self._drop_finished_worlds(quota)
            for _ in range(per_look):
                self.collector.collect()
                yield
            self.environment.raise_fault()
        return np.asarray(self._scored(arrays.on_host(self.environment.totals)) + dropped)

    def rewind(self, weights: Weights) -> None:
        """Get ready to play the same episodes from their start, with these weights."""
        if self.environment.native:
            self.environment = open_environment(self._source, self.options)
        else:
            self.environment.rewind()
        self.engine.weights.load(weights.saved())
        self.engine.refresh()
        arrays.fill(self._rng.step, 0)
        self._connect()

    def close(self) -> None:
        self.environment.close()

    def _start_on_gpu(self, rehearse: bool) -> None:
        """Make up for the rehearsal, once all of the kernels are compiling."""
        if rehearse and not self.engine.uses_torch:
            with cuda.rehearsal(), preserving(self.collector.hidden.arrays().values()):
                self.collector.rehearse()
        self.environment.start()
        self.engine.refresh()

    @own_defaults()
    def _connect(self) -> None:
        state = self.engine.weights.initial_state(self.environment.num_agents)
        self.collector = make_collector(
            self.environment, self.engine, self._rng, state, self._horizon
        )

    def _drop_finished_worlds(self, quota: int) -> Any:
        """Move the others to a smaller environment. Returns the sums of the totals left behind."""
        old = self.environment
        worlds = old.num_agents // old.agents_per_world
        playing = (old.totals[:, 0] < quota).reshape(worlds, -1).any(1)
        kept = int(playing.sum())
        if worlds <= _FEWEST_WORLDS or kept > _SHRINK_BELOW * worlds:
            return 0.0
        before, agents = (
            self.collector.saved() | {"totals": old.totals},
            kept * old.agents_per_world,
        )
        options = replace(self.options, agents=agents, episodes=quota * agents)
        self.environment = open_environment(self._source, options)
        old.close()
        self._connect()
        after = self.collector.saved() | {"totals": self.environment.totals}
        for name, array in after.items():
            array[...] = before[name][playing.repeat(len(array) // kept)]
        return self._scored(old.totals[~playing.repeat(old.agents_per_world)])

    def _scored(self, totals: np.ndarray) -> Any:
        """Of whole worlds."""
        if self.seats is None:
            return totals.sum(0)
        worlds = totals.reshape(-1, self.environment.agents_per_world, totals.shape[1])
        return worlds[:, self.seats].sum((0, 1))
