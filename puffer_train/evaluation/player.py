"""Plays an environment, without learning, until every agent has finished its episodes."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from puffer_train.backend.devices import own_defaults
from puffer_train.collect.choice import make_collector, make_engine
from puffer_train.core.environment import EnvOptions
from puffer_train.engines.base import RngKey
from puffer_train.environments import open_environment
from puffer_train.runs.saved import TrainedPolicy, check_spaces

_HORIZON = 32
_GPU_ROLLOUTS_PER_LOOK = 8
_SHRINK_BELOW = 0.8  # the share of worlds still playing at which the others are dropped
_FEWEST_WORLDS = 16  # that are worth the trouble


class Player:
    def __init__(
        self, agent: TrainedPolicy, source: Any, options: EnvOptions, engine: str, greedy: bool
    ) -> None:
        options = replace(options, trained_for=agent.spaces)
        self._source, self._options = source, options
        self._horizon = 1 if options.render else _HORIZON
        self.environment = environment = open_environment(source, options)
        try:
            check_spaces(agent.spaces, "The agent", environment)
            policy = copy.deepcopy(agent.policy).to(options.device)
            policy.layout = environment.spaces.layout  # which may differ in having masks
            step = torch.zeros(1, dtype=torch.int64, device=options.device)
            self._rng = RngKey(options.seed, step, greedy=greedy)
            with own_defaults():
                self.engine = make_engine(engine, policy, precision=agent.config.train.precision)
            self._connect()
        except BaseException:
            self.close()
            raise

    def play(self, steps: int) -> Tensor:
        """The sums of `totals`, once each agent has had its episodes, or after `steps` for each."""
        quota, native = self.environment.episode_quota or 1, self.environment.native
        on_cpu = self._options.device.type == "cpu"
        per_look = _GPU_ROLLOUTS_PER_LOOK if native and not on_cpu else 1
        dropped = 0.0
        for _ in range(0, quota * steps, per_look * self._horizon):
            if self.environment.totals[:, 0].sum().item() >= quota * self.environment.num_agents:
                break
            if native and on_cpu:  # a GPU steps few worlds no faster than many
                dropped += self._drop_finished_worlds(quota)
            for _ in range(per_look):
                self.collector.collect()
            self.environment.raise_fault()
        return self.environment.totals.sum(0) + dropped

    def close(self) -> None:
        self.environment.close()

    @own_defaults()
    def _connect(self) -> None:
        state = self.engine.policy.initial_state(self.environment.num_agents)
        self.collector = make_collector(
            self.environment, self.engine, self._rng, state, self._horizon
        )

    def _drop_finished_worlds(self, quota: int) -> Any:
        """Move the others to a smaller environment. Returns the sums of the totals left behind."""
        old = self.environment
        worlds = old.num_agents // old.agents_per_world
        playing = (old.totals[:, 0] < quota).view(worlds, -1).any(1)
        kept = int(playing.sum())
        if worlds <= _FEWEST_WORLDS or kept > _SHRINK_BELOW * worlds:
            return 0.0
        before, agents = (
            self.collector.saved() | {"totals": old.totals},
            kept * old.agents_per_world,
        )
        options = replace(self._options, agents=agents, episodes=quota * agents)
        self.environment = open_environment(self._source, options)
        old.close()
        self._connect()
        after = self.collector.saved() | {"totals": self.environment.totals}
        for name, tensor in after.items():
            by_world = before[name].unflatten(0, (worlds, len(tensor) // kept))
            tensor.copy_(by_world[playing].flatten(0, 1))
        return old.totals.unflatten(0, (worlds, -1))[~playing].sum((0, 1))
