"""The core of a run: collect, update, repeat. It knows nothing of files or displays."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from puffer_train.backend import cpu, graphs
from puffer_train.backend.clock import PhaseTimer
from puffer_train.backend.group import Group
from puffer_train.backend.settings import Settings
from puffer_train.config import Config, TrainConfig
from puffer_train.core.environment import Environment
from puffer_train.core.notes import note
from puffer_train.engines.base import RngKey
from puffer_train.engines.choice import make_engine
from puffer_train.engines.optimizer import Optimizer
from puffer_train.learn.automatic import AutomaticSettings
from puffer_train.learn.learner import Learner
from puffer_train.learn.metrics import RING_SIZE, Metrics, MetricsRing, merge_metrics
from puffer_train.learn.schedule import Plan
from puffer_train.policy import Policy

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_REPLAY_LIMIT = 0.05  # several times what rounding to bfloat16 explains


class Training:
    ring_size = RING_SIZE

    def __init__(
        self,
        config: Config,
        environment: Environment,
        policy: Policy,
        device: torch.device,
        group: "ProcessGroup | None" = None,
    ) -> None:
        train, agents = config.train, environment.num_agents
        self.environment, self.policy, self.group = environment, policy, Group(group)
        self.plan = Plan.of(train, agents, self.group.size)
        self.steps_per_iteration = self.plan.steps
        self.total_iterations = self.plan.iterations(train.total_timesteps)
        self.iteration = self._read = 0
        self._noted_replay = False

        settings = Settings(device)
        self.optimizer = Optimizer(policy.trained(), train.optimizer, settings)
        self.engine = make_engine(
            config.base.engine,
            policy,
            environment,
            precision=train.precision,
            optimizer=self.optimizer,
        )
        step = torch.zeros(1, dtype=torch.int64, device=device)
        self.rng = RngKey(config.base.seed, step, first_agent=self.group.rank * agents)
        state = policy.initial_state(agents)
        self.collector = environment.collector(self.engine, self.rng, state, train.horizon)
        self._train, self._traits = train, environment.traits
        self._automatic = AutomaticSettings()
        train = self._automatic.fill(train, self._traits)
        self.learner = Learner(
            train, self.plan, policy, self.engine, settings, self.group, environment.all_rows_valid
        )
        self._metrics = MetricsRing(environment, self.learner)
        self._rollout = self.collector.rollout
        fused_cpu = device.type == "cpu" and self.engine.name == "fused"
        self._threads: Callable[[], Any] = cpu.apart_from_torch if fused_cpu else nullcontext
        self._graphed = device.type == "cuda" and self.engine.capturable
        self._graphs: dict[str, Callable[[], None]] = {}
        self._timer = PhaseTimer(device, queued=self._graphed and environment.on_device)
        self.phase_seconds = self._timer.seconds

    def warm_up(self) -> None:
        """Compile and capture what can be, and leave all state as it was."""
        if not self._graphed:
            return
        environment: Any = self.environment
        phases = {"update": self._update}
        changed = [*self.state_tensors().values(), environment.totals]
        if environment.on_device:
            phases = {"rollout": self._collect} | phases
            changed.append(environment.fault)
        with graphs.preserving(changed):
            for name, phase in phases.items():
                self._graphs[name] = graphs.capture(phase, [])
                self._graphs[name]()  # the first replay uploads it
        self.engine.refresh()

    def iterate(self) -> None:
        if self.environment.traits != self._traits:
            self._configure(self._train)
        self._timer.run({"rollout": self._collect, "update": self._update} | self._graphs)
        self._metrics.record_on_host(self.iteration)
        self.iteration += 1
        if self._graphed and "update" not in self._graphs:
            self._graphs["update"] = graphs.capture(self._update)

    def read_metrics(self) -> list[Metrics]:
        """Wait for the device, and give the metrics of each iteration since the last call."""
        own = self._metrics.read(range(self._read, self.iteration))
        self._read = self.iteration
        self._timer.settle()
        self.environment.raise_fault()
        self._check_replay(max((metrics["replay_error"] for metrics in own), default=0.0))
        return [merge_metrics(parts) for parts in zip(*self.group.gather(own), strict=True)]

    def state_tensors(self) -> dict[str, Tensor]:
        """The live tensors that decide what comes next. Only collector.* differ between ranks."""
        rewards = self.learner.reward_scaler
        collector = dict(self.collector.state_tensors())
        collector.pop("step", None)
        sections = {
            "policy": self.policy.state_dict(),
            "optimizer": self.optimizer.state_tensors(),
            "learner": {
                "iteration": self.learner.iteration,
                "policy_steps": self.rng.step,
                "reward_scale": rewards.scale,
                "return_moments": rewards.moments,
            },
            "collector": collector | {"running_returns": rewards.running_returns},
        }
        return {f"{name}.{key}": x for name, part in sections.items() for key, x in part.items()}

    def restore(self, iteration: int) -> None:
        """Go on from `iteration`, after `state_tensors` have been written to."""
        self.iteration = self._read = iteration
        self.learner.iteration.fill_(iteration)
        self.learner.configure(self.learner.train)
        self.engine.refresh()

    def reconfigure(self, config: Config) -> None:
        """Take up [train] settings that leave the sizes as they are."""
        if _structure(config.train) != _structure(self.learner.train):
            self._graphs.pop("update", None)
        self._configure(config.train)
        self.total_iterations = self.plan.iterations(config.train.total_timesteps)

    def close(self) -> None:
        """Free the graphs. NCCL cannot shut down while one that captured it is alive."""
        self._graphs.clear()

    def _configure(self, train: TrainConfig) -> None:
        self._train, self._traits = train, self.environment.traits
        self.learner.configure(self._automatic.fill(train, self._traits))

    def _check_replay(self, error: float) -> None:
        if error > _REPLAY_LIMIT and not self._noted_replay:
            self._noted_replay = True
            note(
                f"replay_error is {error:.2g}: training does not find the probabilities that the "
                "actions were played with, which misleads PPO. Randomness inside a policy does "
                "that, and so does a very small spread of actions in bfloat16."
            )

    def _collect(self) -> None:
        with self._threads() if self.environment.on_device else nullcontext():
            self.collector.collect()

    def _update(self) -> None:
        with self._threads():
            self.learner.update(self._rollout)
            self._metrics.record(self._rollout)
            self.learner.finish(self._rollout)


def _structure(train: TrainConfig) -> tuple[bool, ...]:
    """What decides which operations an update is made of."""
    flags = (train.vtrace, train.normalize_advantages, train.normalize_rewards)
    return (*flags, train.prio_alpha > 0, train.reward_clip is None)
