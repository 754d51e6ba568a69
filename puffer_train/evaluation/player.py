"""Plays an environment, without learning, until every agent has finished its episodes."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from puffer_train.agent import Agent
from puffer_train.backend import graphs
from puffer_train.core.environment import EnvOptions
from puffer_train.engines.base import RngKey
from puffer_train.engines.choice import make_engine
from puffer_train.environments import open_environment
from puffer_train.games.environment import NativeEnvironment
from puffer_train.runs.restoring import check_spaces

_HORIZON = 32
_GPU_ROLLOUTS_PER_LOOK = 8
_SHRINK_BELOW = 0.8  # the share of worlds still playing at which the others are dropped
_FEWEST_WORLDS = 16  # that are worth the trouble


class Player:
    def __init__(
        self, agent: Agent, source: Any, env_options: EnvOptions, engine: str, greedy: bool
    ) -> None:
        self._source, self._opening = source, env_options
        self._horizon = 1 if env_options.render else _HORIZON
        self.environment = environment = open_environment(source, env_options)
        try:
            check_spaces(agent.spaces, "The agent", environment.spaces, environment.name)
            self._policy = copy.deepcopy(agent.policy).to(env_options.device)
            self._precision = agent.config.train.precision
            step = torch.zeros(1, dtype=torch.int64, device=env_options.device)
            self._draws = RngKey(env_options.seed, step, greedy=greedy)
            self._connect(engine)
        except BaseException:
            self.close()
            raise

    def play(self, quota: int, steps: int) -> Tensor:
        """The sums of `totals`, once each agent has had `quota` episodes or after `steps`."""
        replay: Callable[[], object] | None = None
        if (
            self.environment.on_device
            and self.engine.capturable
            and self._opening.device.type == "cuda"
        ):
            self.collector.collect()
            replay = graphs.capture(self.collector.collect)
        per_look = _GPU_ROLLOUTS_PER_LOOK if replay else 1
        dropped = 0.0
        for _ in range(0, steps, per_look * self._horizon):
            if self.environment.totals[:, 0].sum().item() >= quota * self.environment.num_agents:
                break
            # A GPU steps few worlds no faster than many, but a CPU's time goes by their number.
            if self._opening.device.type == "cpu":
                dropped += self._drop_finished_worlds(quota)
            for _ in range(per_look):
                (replay or self.collector.collect)()
            self.environment.raise_fault()
        return self.environment.totals.sum(0) + dropped

    def close(self) -> None:
        self.environment.close()

    def _connect(self, engine: str) -> None:
        environment, policy = self.environment, self._policy
        self.engine = make_engine(engine, policy, environment, precision=self._precision)
        state = policy.initial_state(environment.num_agents)
        self.collector = environment.collector(self.engine, self._draws, state, self._horizon)

    def _drop_finished_worlds(self, quota: int) -> Any:
        """Move the others to a smaller environment. Returns the sums of the totals left behind."""
        old = self.environment
        if not isinstance(old, NativeEnvironment) or old.num_worlds <= _FEWEST_WORLDS:
            return 0.0
        worlds = old.num_worlds
        playing = (old.totals[:, 0] < quota).view(worlds, -1).any(1)
        kept = int(playing.sum())
        if kept > _SHRINK_BELOW * worlds:
            return 0.0
        before = self.collector.state_tensors() | {"totals": old.totals}
        env_options = replace(self._opening, agents=kept * old.agents_per_world)
        self.environment = open_environment(self._source, env_options)
        self._connect(self.engine.name)
        after = self.collector.state_tensors() | {"totals": self.environment.totals}
        for name, tensor in after.items():
            tensor.copy_(
                before[name].unflatten(0, (worlds, len(tensor) // kept))[playing].flatten(0, 1)
            )
        return old.totals.unflatten(0, (worlds, -1))[~playing].sum((0, 1))
