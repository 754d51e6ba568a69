"""From a config to the parts of a run, with every check made first."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from puffer_train.backend import graphs, memory
from puffer_train.backend.buffers import Settings
from puffer_train.backend.devices import own_defaults
from puffer_train.backend.group import Group
from puffer_train.collect.choice import make_collector, make_engine
from puffer_train.config import Config
from puffer_train.core import schema
from puffer_train.core.environment import Environment, EnvOptions
from puffer_train.core.errors import UsageError
from puffer_train.engines.base import RngKey
from puffer_train.engines.optimizer import Optimizer
from puffer_train.environments import open_environment
from puffer_train.learn.learner import Learner
from puffer_train.learn.schedule import Plan
from puffer_train.policy import Code, Policy, PolicyTensors, make_policy
from puffer_train.runs.ranks import Ranks
from puffer_train.runs.saved import POLICY_SHAPE, RUN_SHAPE, SavedRun


class Parts:
    """An environment and a policy, with all that collects from the one and trains the other."""

    def __init__(
        self, config: Config, environment: Environment, policy: Policy, group: Group
    ) -> None:
        self.environment, self.policy = environment, policy
        train, agents = config.train, environment.num_agents
        device = policy.scaler.scale.device
        optimizer = Optimizer(policy.trained(), train.optimizer, Settings(device))
        self.tensors = PolicyTensors(policy)
        self.engine = make_engine(
            config.base.engine, policy, precision=train.precision, optimizer=optimizer
        )
        plan = Plan.of(train, agents, group.size)
        self.learner = Learner(train, plan, self.engine, environment, group)
        rng = RngKey(config.base.seed, self.learner.state.policy_steps, group.rank * agents)
        state = policy.initial_state(agents)
        self.collector = make_collector(environment, self.engine, rng, state, train.horizon)

    def warm_up(self) -> None:
        """Compile and capture what can be, and leave all state as it was."""
        if not self.learner.graph.enabled:
            return
        with graphs.preserving([*self.saved().values(), *self.environment.unsaved()]):
            self.collector.warm_up()
            self.learner.warm_up(self.collector.rollout)
        self.engine.refresh()

    def saved(self) -> dict[str, Tensor]:
        """The live tensors that decide what comes next, by their names in a checkpoint."""
        weights = {f"policy.{name}": x for name, x in self.policy.state_dict().items()}
        return weights | self.learner.saved() | self.collector.saved()

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Go on from these values of some or all of `saved`."""
        live = self.saved()
        for name, tensor in tensors.items():
            live[name].copy_(tensor)
        self.environment.totals.zero_()
        self.learner.configure(self.learner.train)
        self.engine.refresh()

    def take_up_policy(self) -> None:
        """The user's code has had a turn, and may have changed the weights."""
        self.tensors.take_back()
        self.engine.refresh()

    def close(self) -> None:
        self.learner.graph.forget()  # NCCL cannot shut down while a graph that captured it lives
        self.environment.close()


def assemble(
    config: Config,
    source: Any,
    encoder: Code,
    factory: Code,
    device: torch.device,
    ranks: Ranks,
    init: SavedRun | None,
    resumed: SavedRun | None,
) -> Parts:
    if saved := resumed or init:
        saved.check_policy_code(config, encoder, factory)
    with contextlib.ExitStack() as on_failure:
        step = resumed.checkpoint.step if resumed else 0
        environment = _open(config, source, device, ranks, step, saved)
        on_failure.callback(environment.close)
        if saved:
            saved.check_fit(environment, config, RUN_SHAPE if resumed else POLICY_SHAPE)
        with own_defaults():
            policy = make_policy(environment.spaces, config, encoder, factory)
            if init:
                init.load_weights(policy)
            parts = Parts(config, environment, policy.to(device), ranks.gradient_group(device))
            parts.warm_up()
        on_failure.pop_all()
    return parts


def _open(
    config: Config,
    source: Any,
    device: torch.device,
    ranks: Ranks,
    step: int,
    saved: SavedRun | None,
) -> Environment:
    agents = ranks.agents_each(config.vec.total_agents)
    # Making far too many instances of a Python environment would take the machine down slowly.
    least = schema.Layout(features=1).sizes(agents=agents, horizon=config.train.horizon, state=0)
    memory.require(sum(field.bytes(least) for field in schema.ROLLOUT.values()), device)
    options = EnvOptions(
        agents=agents,
        seed=config.base.seed,
        device=device,
        parameters=config.env,
        first_agent=ranks.rank * agents,
        max_episode_steps=config.vec.max_episode_steps,
        first_step=step,
        num_workers=config.vec.num_workers,
        on_fault=config.vec.on_fault,
        trained_for=saved.spaces if saved else None,
    )
    environment = open_environment(source, options)
    if ranks.size > 1 and environment.num_agents != agents:
        environment.close()
        raise UsageError(
            f"{environment.name} has {environment.num_agents} agents in each of {ranks.size} "
            f"processes. Set vec.total_agents = {environment.num_agents * ranks.size}."
        )
    return environment
