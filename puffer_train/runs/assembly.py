"""From a config to an environment, a policy and their training, with every check made first."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import torch

from puffer_train.backend import memory
from puffer_train.config import Config
from puffer_train.core.environment import Environment, EnvOptions
from puffer_train.core.errors import UsageError
from puffer_train.core.schema import Layout
from puffer_train.core.spaces import Spaces
from puffer_train.core.user_code import load_callable
from puffer_train.environments import open_environment
from puffer_train.environments.recipe import is_native_name
from puffer_train.learn.training import Training
from puffer_train.policy import Policy, build_policy
from puffer_train.runs import restoring
from puffer_train.runs.ranks import Ranks
from puffer_train.runs.saved import Code, SavedRun


@dataclass
class Parts:
    environment: Environment
    policy: Policy
    training: Training
    state_layout: str  # empty for a Python environment
    own_code: list[str]  # the [policy] keys that the user's code stands in for

    def close(self) -> None:
        self.training.close()
        self.environment.close()


def with_code(config: Config, env: Any, encoder: Code, factory: Code) -> Config:
    """The config names what was given by name, and nothing that an object takes the place of."""
    given = {"base.env_name": env, "policy.encoder": encoder, "policy.factory": factory}
    names = {key: code if isinstance(code, str) else None for key, code in given.items()}
    changes = {key: names[key] for key, code in given.items() if code is not None}
    return config.replace(changes) if changes else config


def is_native(source: Any) -> bool:
    return isinstance(source, str) and is_native_name(source)


def make_policy(spaces: Spaces, config: Config, encoder: Code, factory: Code) -> Policy:
    def found(given: Code, named: str | None) -> Any:
        return given if callable(given) else named and load_callable(named)

    return build_policy(
        spaces,
        config.policy,
        config.base.seed,
        encoder=found(encoder, config.policy.encoder),
        factory=found(factory, config.policy.factory),
    )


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
    budget = memory.Budget(config, device)
    with contextlib.ExitStack() as on_failure:
        environment = _open(
            config, source, budget, ranks, resumed.checkpoint.step if resumed else 0
        )
        on_failure.callback(environment.close)
        spaces = environment.spaces
        if saved:
            restoring.check_spaces(saved.spaces, saved.path, spaces, environment.name)
            keys = restoring.RUN_SHAPE if resumed else restoring.POLICY_SHAPE
            restoring.check_unchanged(saved, config, keys)
        agents = environment.num_agents
        budget.check(spaces.layout, agents)
        policy = make_policy(spaces, config, encoder, factory)
        if init:
            restoring.load_weights(policy, init)
        policy.to(device)
        training = Training(config, environment, policy, device, ranks.gradient_group(device))
        budget.check(spaces.layout, agents, training.engine.name)
        training.warm_up()
        state_layout = str(getattr(environment, "layout_hash", ""))
        if resumed:
            restoring.restore_training(training, resumed, state_layout, ranks)
        on_failure.pop_all()
    own = {"encoder": encoder or config.policy.encoder, "factory": factory or config.policy.factory}
    return Parts(environment, policy, training, state_layout, [key for key in own if own[key]])


def _open(
    config: Config, source: Any, budget: memory.Budget, ranks: Ranks, step: int
) -> Environment:
    agents = ranks.agents_each(config.vec.total_agents)
    env_options = EnvOptions(
        agents=agents,
        seed=config.base.seed,
        device=budget.device,
        parameters=config.env,
        first_agent=ranks.rank * agents,
        max_episode_steps=config.vec.max_episode_steps,
        num_threads=config.vec.num_threads,
        num_workers=config.vec.num_workers,
        on_fault=config.vec.on_fault,
    )
    layout = Layout(features=1)  # the least, as a Python environment may be made only once
    if not is_native(source):
        # A resumed run must not replay the episodes that it began with.
        env_options = replace(env_options, seed=(env_options.seed + step) % 2**63)
    elif agents * 2**16 > budget.bytes:  # opening it in full could itself be too much
        one_world = replace(env_options, agents=1, first_agent=0, device=torch.device("cpu"))
        with contextlib.closing(open_environment(source, one_world)) as probe:
            layout = probe.spaces.layout
    budget.check(layout, agents)
    environment = open_environment(source, env_options)
    if ranks.size > 1 and environment.num_agents != agents:
        environment.close()
        raise UsageError(
            f"{environment.name} has {environment.num_agents} agents in each of {ranks.size} "
            f"processes. Set vec.total_agents = {environment.num_agents * ranks.size}."
        )
    return environment
