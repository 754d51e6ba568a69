"""From a config to the parts of a run, with every check made first."""

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from puffer_train.backend import arrays, cuda, graphs, memory
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Rollout
from puffer_train.backend.devices import own_defaults
from puffer_train.backend.group import Group
from puffer_train.backend.lockstep import Lockstep
from puffer_train.collect.choice import make_collector, make_engine, make_opponents
from puffer_train.collect.device import DeviceCollector
from puffer_train.collect.opponent_pool import OpponentPool
from puffer_train.config import Config
from puffer_train.core import notes, schema
from puffer_train.core.device import Device
from puffer_train.core.environment import Environment, EnvOptions
from puffer_train.core.errors import UsageError
from puffer_train.core.spaces.groups import critic_spaces
from puffer_train.engines.base import Engine, Optimizer, RngKey
from puffer_train.engines.critic import CriticEngine
from puffer_train.engines.teams import teams_engine
from puffer_train.environments import is_native, open_environment
from puffer_train.learn.critic import CriticLearner
from puffer_train.learn.learner import Learner
from puffer_train.learn.schedule import Plan
from puffer_train.learn.teams import TeamsLearner
from puffer_train.policy import Code, Loss
from puffer_train.policy.teams import TeamWeights
from puffer_train.policy.weights import Weights, new_weights
from puffer_train.runs.ranks import Ranks
from puffer_train.runs.saved import POLICY_SHAPE, RUN_SHAPE, SavedRun, mismatch
from puffer_train.runs.settling import observation_keys, settled, simulator_agents, total_agents

if TYPE_CHECKING:
    from puffer_train.policy.module import Policy, PolicyTensors

_CRITIC_SEED = 0x5EED


class OwnCode(NamedTuple):
    encoder: Code
    factory: Code
    loss: Loss | None


class Parts:
    """An environment and a policy, with all that collects from the one and trains the other."""

    def __init__(
        self,
        config: Config,
        environment: Environment,
        weights: Weights,
        group: Group,
        loss: Loss | None = None,
        critic: Weights | None = None,
    ) -> None:
        self.config, self.environment, self.weights = config, environment, weights
        self._tensors: PolicyTensors | None = None
        self._lent = self.in_lockstep = False
        train, agents = config.train, environment.num_agents
        self.own_code = weights.own_code + ["loss"] * (loss is not None)

        def engine_for(own: Weights, loss: Loss | None = loss) -> Engine:
            optimizer, choice = Optimizer(train.optimizer, own), config.base.engine
            engine = make_engine(
                choice, own, precision=train.precision, optimizer=optimizer, loss=loss
            )
            engine.agree(group)
            return engine

        self.engine: Engine
        self.learner: Learner
        if isinstance(weights, TeamWeights):
            with notes.only(notes.first_of_its_kind()):
                self.engine = teams_engine(weights, [*map(engine_for, weights.each)])
            self.learner = TeamsLearner(train, self.engine, environment, group)
        elif critic:
            with notes.only(notes.first_of_its_kind()):
                sides = engine_for(weights), engine_for(critic, None)
            self.engine, plan = (
                CriticEngine(*sides, environment.spaces),
                Plan.of(train, agents, group.size),
            )
            self.learner = CriticLearner(train, plan, self.engine, environment, group)
        else:
            self.engine = engine_for(weights)
            plan = Plan.of(train, agents, group.size)
            self.learner = Learner(train, plan, self.engine, environment, group)
        if weights.has_module:
            self._watch_module()
        rng = RngKey(config.base.seed, self.learner.state.policy_steps, group.rank * agents)
        opponents = self.pool = None
        if config.selfplay.pool_size:
            opponents = make_opponents(config, environment, self.engine, rng)
            self.pool = OpponentPool(config.selfplay, weights, opponents, group)
        state = self.engine.initial_state(agents)
        self.collector = make_collector(
            environment, self.engine, rng, state, train.horizon, opponents
        )
        self.collector.terminal_on_life_loss = train.terminal_on_life_loss

    @property
    def learners(self) -> list[tuple[Learner, Rollout]]:
        """Each policy's, with what it learns from."""
        learner = self.learner
        own = [(learner, learner.learned_from(self.collector.rollout))]
        return learner.each if isinstance(learner, TeamsLearner) else own

    def warm_up(self) -> None:
        """Make up for the rehearsal that the parts were made in, then compile and capture what can
        be. All state is left as a new run has it."""
        changed = [*self.saved().values(), *self.environment.unsaved()]
        if self.learner.graph.enabled and not self.engine.uses_torch:
            with cuda.rehearsal(), graphs.preserving(changed):
                self.collector.rehearse()
                self.learner.iterate(self.collector.rollout)
        if self.weights.device.type == "cuda":
            self.environment.start()
            self.engine.refresh()
        if self.learner.graph.enabled:
            with graphs.preserving(changed):
                self.collector.warm_up()
                self.learner.warm_up(self.collector.rollout)
            self.engine.refresh()

    @property
    def can_share_launches(self) -> bool:
        only_kernels = self.engine.capturable and not self.engine.uses_torch
        plain = not (self.pool or self.weights.teams)
        return (
            self.environment.native and only_kernels and plain and cuda.serves(self.weights.device)
        )

    def join(self, lockstep: Lockstep) -> None:
        """In place of `warm_up`."""
        assert isinstance(self.collector, DeviceCollector)
        self.in_lockstep = True
        self.collector.graph.join(lockstep.record)
        self.learner.graph.join(lockstep.record)
        self.collector.warm_up()
        self.learner.warm_up(self.collector.rollout)
        self.environment.start()
        self.engine.refresh()
        lockstep.wait_for_kernels()

    def saved(self) -> dict[str, Array]:
        """The live arrays that decide what comes next, by their names in a checkpoint."""
        pool = self.pool.saved() if self.pool else {}
        return self.weights.saved() | self.learner.saved() | self.collector.saved() | pool

    def restore(self, values: Mapping[str, Array]) -> None:
        """Go on from these values of some or all of `saved`."""
        live = self.saved()
        for name, array in values.items():
            arrays.copy(live[name], array)
        arrays.fill(self.environment.totals, 0)
        self.learner.configure(self.learner.train)
        self.engine.refresh()
        if self.pool:
            self.pool.refresh()

    @property
    def policy(self) -> "Policy":
        """The live module, through which the user's code may change the weights from now on."""
        if self._tensors is None:
            self._watch_module()
        return self.weights.module

    def _watch_module(self) -> None:
        from puffer_train.policy.module import PolicyTensors

        self._tensors = PolicyTensors(self.weights.module)
        if self._lent:
            self._tensors.lend()

    def lend_policy(self) -> None:
        """The user's code is about to have a turn."""
        self._lent = True
        if self._tensors:
            self._tensors.lend()

    def take_up_policy(self) -> None:
        """The user's code has had a turn, and may have changed the weights."""
        if self._tensors:
            self._tensors.take_back()
            self.engine.refresh()

    def policy_was_edited(self) -> bool:
        """Since it was lent, and now taken up."""
        self._lent = False
        return self._tensors is not None and self._tensors.were_edited()

    def close(self) -> None:
        self.learner.close()
        self.environment.close()


def assemble(
    config: Config,
    source: Any,
    code: OwnCode,
    device: Device,
    ranks: Ranks,
    init: SavedRun | None,
    resumed: SavedRun | None,
    lockstep: Lockstep | None = None,
) -> Parts:
    encoder, factory, loss = code
    if resumed and loss is None and "loss" in resumed.checkpoint.own_code:
        raise UsageError(
            f"{resumed.path} was trained with the user's own loss. Give it again, as "
            "Trainer.resume(run, loss=...), or start from its weights with --init."
        )
    if saved := resumed or init:
        saved.check_policy_code(config, encoder, factory)
    with contextlib.ExitStack() as on_failure:
        step = resumed.checkpoint.step if resumed else 0
        with cuda.rehearsal() if is_native(source) else contextlib.nullcontext():
            environment = _open(config, source, device, ranks, step, saved)
        on_failure.callback(environment.close)
        config = config.replace(settled(config, environment, ranks.size, init, resumed))
        if saved:
            saved.check_fit(environment, config, RUN_SHAPE if resumed else POLICY_SHAPE)
        weights: Weights
        if config.selfplay.teams == "shared":
            weights = new_weights(environment.actor_spaces, config, device, encoder, factory)
        elif len(environment.teams) > 1:
            weights = TeamWeights.new(environment.teams, config, device, encoder, factory)
        else:
            raise UsageError(
                f"{environment.name} has no teams, which selfplay.teams = separate needs: several "
                "agents of PettingZoo's, or two agents or `add_team` in a native game."
            )
        if init:
            init.load_weights(weights)
        critic = _new_critic(config, environment, device, init)
        with own_defaults():
            with cuda.rehearsal():
                group = ranks.gradient_group(device)
                parts = Parts(config, environment, weights, group, loss, critic)
            if lockstep and parts.can_share_launches:
                parts.join(lockstep)
            else:
                parts.warm_up()
        on_failure.pop_all()
    return parts


def _new_critic(
    config: Config, environment: Environment, device: Device, init: SavedRun | None
) -> Weights | None:
    if config.policy.critic != "separate":
        return None
    if environment.native:
        notes.note(
            "With a separate critic the game is stepped apart from the policy, which is slower."
        )
    own = {
        "base.seed": config.base.seed ^ _CRITIC_SEED,
        "policy.encoder": None,
        "policy.factory": None,
    }
    spaces = critic_spaces(environment.spaces, config.policy.critic_observations)
    critic = new_weights(spaces, config.replace(own), device)
    if init and not mismatch(critic.saved(), init.critic_tensors):
        critic.load(init.critic_tensors)
    elif init:
        notes.note(f"{init.path} has no critic of this shape, so the critic starts afresh.")
    return critic


def _open(
    config: Config,
    source: Any,
    device: Device,
    ranks: Ranks,
    step: int,
    saved: SavedRun | None,
) -> Environment:
    if config.vec.summed_metrics and is_native(source):
        raise UsageError(
            "vec.summed_metrics reads a Python environment's infos. In a native game, add the "
            "number up in the state, and give the sum in `report`."
        )
    agents = ranks.agents_each(total_agents(config, source))
    # Making far too many instances of a Python environment would take the machine down slowly.
    least = schema.Layout(features=1).sizes(agents=agents, horizon=config.train.horizon, state=0)
    memory.require(sum(field.bytes(least) for field in schema.ROLLOUT.values()), device)
    many = None if is_native(source) else simulator_agents(config, device)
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
        summed_metrics=config.vec.summed_metrics,
        trained_for=saved.spaces if saved else None,
        by_team=config.selfplay.teams == "separate",
        observations=observation_keys(config, source),
        simulator_agents=many and -(-many // ranks.size),
        capture=config.vec.capture,
    )
    environment = open_environment(source, options)
    if config.vec.capture and not (environment.captures or environment.native):
        notes.note(
            "vec.capture is for simulators that give tensors on a GPU, and does nothing here."
        )
    if ranks.size > 1 and environment.num_agents not in (agents, options.simulator_agents):
        environment.close()
        raise UsageError(
            f"{environment.name} has {environment.num_agents} agents in each of {ranks.size} "
            f"processes. Set vec.total_agents = {environment.num_agents * ranks.size}."
        )
    return environment
