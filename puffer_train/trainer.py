"""A run, from its config to its last checkpoint. `Trainer._loop` is where training happens."""

import contextlib
import math
import time
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from puffer_train.agent import Agent
from puffer_train.backend import cpu, memory
from puffer_train.backend.clock import Clock, Event, PhaseTimer, startup_origin
from puffer_train.backend.devices import choose_device, selected
from puffer_train.backend.lockstep import Lockstep
from puffer_train.config import Config
from puffer_train.core.device import CPU
from puffer_train.core.errors import PufferError, RunError, UsageError
from puffer_train.core.hooks import Hook, Report, RunState
from puffer_train.core.notes import note
from puffer_train.core.results import Summary
from puffer_train.core.stopping import Abandoned, StopRequest, pass_on
from puffer_train.environments import is_native
from puffer_train.evaluation import during_training
from puffer_train.learn.automatic import AutoSettings
from puffer_train.learn.diagnosis import Diagnosis
from puffer_train.learn.metrics import MetricsReader
from puffer_train.learn.postmortem import Postmortem
from puffer_train.learn.schedule import checked_change
from puffer_train.policy import Code, Loss, with_code
from puffer_train.policy.teams import device_for_teams, weights_of_team
from puffer_train.report import Reporter, RunInfo, default_reporters
from puffer_train.report.base import Reporting
from puffer_train.runs.assembly import OwnCode, assemble
from puffer_train.runs.checkpoint import storable
from puffer_train.runs.pacing import Pacer
from puffer_train.runs.ranks import Ranks
from puffer_train.runs.recorder import Recorder
from puffer_train.runs.resume import Resumption, plan_resume, restore
from puffer_train.runs.saved import RunPath, SavedRun, open_run
from puffer_train.runs.signals import Interruptions

if TYPE_CHECKING:
    import torch

    from puffer_train.policy.module import Policy


class Company(NamedTuple):
    """What the runs of one process share, when they train together."""

    lockstep: Lockstep | None
    stop: StopRequest
    local_rank: int | None = None  # of the torchrun process that has them as its share

    def shares_launches(self, trainer: "Trainer") -> bool:
        return trainer._parts.in_lockstep

    @staticmethod
    def could_share_launches(trainer: "Trainer") -> bool:
        return trainer._parts.can_share_launches

    def phases(self, trainer: "Trainer") -> Generator[None, None, None]:
        return trainer._phases([])


class Trainer:
    """Trains a policy. Call `run`, or iterate over it for one report at a time.

    `env` is a name, a callable or a ready environment; without it, the config's `env_name`.
    `encoder`, `policy` and `loss` are the user's own code. `init` is a run or an agent whose
    weights to start from. `eval_env` is what [eval] plays in, if not new copies of `env`.
    With `run_folder=False` nothing is written.
    """

    def __init__(
        self,
        config: Config,
        env: Any = None,
        *,
        encoder: Code = None,
        policy: Code = None,
        loss: Loss | None = None,
        init: RunPath | Agent | None = None,
        eval_env: Any = None,
        reporters: Sequence[Reporter] | None = None,
        run_folder: bool = True,
        _plan: Resumption | None = None,
        _company: Company | None = None,
    ) -> None:
        self._origin, home = startup_origin(), Path.cwd()  # an environment may change the folder
        if not isinstance(config, Config):
            raise UsageError(
                f"Trainer takes a config first, not a {type(config).__name__}. Write "
                'Trainer(load_config("breakout", overrides)) or Trainer(load_config(), env=make).'
            )
        plan = _plan or Resumption(config)
        self._ranks = ranks = Ranks.join()
        config = with_code(config, env, encoder, policy)
        source = config.base.env_name or env
        if source is None:
            raise UsageError(
                "No environment is named. Give one (puffer train breakout), set env_name in "
                "[base], or in Python pass env=."
            )
        lockstep, stop, local_rank = _company or (None, None, ranks.local_rank)
        device = choose_device(config.base.device, local_rank, native_game=is_native(source))
        separate = config.for_device(device).selfplay.teams == "separate"
        device = device_for_teams(separate, config.base.device, device)
        self._device, config = device, config.for_device(device)
        during_training.check_settings(config, source, eval_env, run_folder)
        initial = SavedRun.of(init) if isinstance(init, Agent) else None
        if not (init is None or isinstance(init, Agent)):
            initial = ranks.by_first(lambda: open_run(init))
        if initial:
            config = initial.lend_policy_shape(config, device)
        in_force = config.replace(plan.changes)
        cpu.set_threads(config.vec.num_threads)
        with self._working(UsageError), contextlib.ExitStack() as on_failure:
            code = OwnCode(encoder, policy, loss)
            parts = assemble(in_force, source, code, device, ranks, initial, plan.saved, lockstep)
            self._parts = parts
            config = config.replace(
                {k: parts.config[k] for k in parts.config.differs_from(in_force)}
            )
            self._close_parts = weakref.finalize(self, parts.close)
            on_failure.callback(self._close_parts)
            self._run = RunState(parts.learner.plan.steps, parts.learner.total_iterations)
            self._event = lockstep.event if lockstep and parts.in_lockstep else Event
            seconds = plan.saved.checkpoint.seconds if plan.saved else 0.0
            self._clock = Clock(device, seconds, self._event)
            self._recorder = Recorder(parts, self._run, self._clock, ranks, config, plan.changes)
            on_failure.callback(self._recorder.close)
            reporters = default_reporters() if reporters is None else reporters
            self._add_hooks(reporters, run_folder, stop)
            if plan.saved:
                restore(parts, self._run, plan, ranks)
                self._timer.go_on_from(self._run.latest)
            if evaluator := self._evaluator:
                on_failure.callback(evaluator.close)
                evaluator.open(config, source, eval_env)
                self._run.reached_target = evaluator.has_reached_target(self._run)
            if run_folder:
                self._recorder.open(home, plan, initial)
            self._postmortem.go_on_from(
                self._recorder.earlier_reports(), trained=initial is not None
            )
            parts.lend_policy()
            on_failure.pop_all()
        self._startup_seconds: float | None = None
        self._under_way = self._failed = False

    def _add_hooks(
        self, reporters: Sequence[Reporter], saves: bool, stop: StopRequest | None
    ) -> None:
        parts, ranks, clock = self._parts, self._ranks, self._clock
        queues = parts.environment.native or parts.environment.steps_by in ("threads", "tensors")
        self._timer = PhaseTimer(self._device, parts.learner.graph.enabled and queues, self._event)
        self._interruptions = Interruptions(parts, ranks, clock, stop)
        self._metrics = MetricsReader(
            parts.learner, clock, self._timer, parts.pool.metrics if parts.pool else dict
        )
        reporting = Reporting(reporters if ranks.rank == 0 else [], self._info, self.summary)
        self._evaluator = None
        if self.config.eval.every_steps:
            others = (self._metrics, self._recorder, self._interruptions, reporting.add_video)
            self._evaluator = during_training.Evaluator(parts, ranks, clock, *others)
        self._postmortem = Postmortem(parts.learner, parts.collector.rollout)
        self._hooks: list[Hook] = [
            self._interruptions,
            AutoSettings(parts.learner, parts.collector.rollout, self._recorder.settle),
            *filter(None, [parts.pool, self._evaluator]),
            self._metrics,
            Pacer(
                clock, ranks, self._recorder.save_every if saves else math.inf, parts.in_lockstep
            ),
            *(Diagnosis(*own) for own in parts.learners),
            self._recorder,
            reporting,
        ]
        # Against opponents who improve too, a return that does not rise says nothing.
        if not parts.pool and not parts.weights.teams:
            self._hooks.append(self._postmortem)

    def _loop(self, reports: list[Report]) -> Iterator[None]:
        """On a GPU this only queues work, until a hook wants a sync."""
        run, hooks, timer = self._run, self._hooks, self._timer
        collector, learner = self._parts.collector, self._parts.learner
        while not (run.finished or run.stopped_by or (run.pauses_at_reports and reports)):
            for hook in hooks:
                hook.before_rollout(run)
            with timer.phase("rollout"):
                rollout = collector.collect()
                yield from self._let_others_catch_up()
            for hook in hooks:
                hook.after_rollout(run)
            with timer.phase("update"):
                learner.update(rollout)
                yield from self._let_others_catch_up()
            run.iteration += 1
            for hook in hooks:
                hook.after_update(run)
            if run.wants_sync or run.finished:
                reports[:] = self._sync()

    def _let_others_catch_up(self) -> list[None]:
        return [None] if self._parts.in_lockstep else []

    def _sync(self) -> list[Report]:
        """Wait for the device, and give the reports that have fallen due."""
        self._run.wants_sync = False
        self._metrics.read(self._run)
        for hook in self._hooks:
            hook.before_reports(self._run)
        reports = self._publish()
        self._parts.take_up_policy()
        for hook in self._hooks:
            hook.after_sync(self._run)
        return reports

    def _publish(self, *, last: bool = False) -> list[Report]:
        reports = self._metrics.take_reports(self._run, last=last)
        for hook in self._hooks:
            hook.on_reports(reports)
        return reports

    def run(self, *, reraise: bool = True) -> Summary:
        """Train to the end. SIGINT or SIGTERM saves the run, which can go on later.

        The signal then raises KeyboardInterrupt or SystemExit, unless `reraise` is false.
        """
        self._train(until_report=False, after_pause=True)
        if self._run.stopped_by and reraise:
            pass_on(self._run.stopped_by)
        return self.summary()

    def __iter__(self) -> Iterator[Report]:
        """Training waits at each report, so `set` and `save` act at the step that it names."""
        after_pause = True
        while not self._run.finished:
            reports = self._train(until_report=True, after_pause=after_pause)
            after_pause = False
            if self._run.stopped_by:
                pass_on(self._run.stopped_by)
            yield from reports

    def _train(self, *, until_report: bool, after_pause: bool) -> list[Report]:
        self._check_usable()
        run, reports = self._run, list[Report]()
        run.pauses_at_reports = until_report
        with self._interruptions.listening(run), selected(self._device):
            for _ in self._phases(reports, after_pause):
                raise AssertionError("only a run in lockstep waits for others")
        return reports

    def _phases(
        self, reports: list[Report], after_pause: bool = True
    ) -> Generator[None, None, None]:
        """The loop, between its beginning and whichever end it comes to.

        A run in lockstep yields whenever it has asked for launches, which must be made first.
        """
        run = self._run
        with self._ranks.together(), memory.explained(self._device, RunError):
            try:
                self._begin(after_pause)
                try:
                    yield from self._loop(reports)
                except Abandoned:
                    self._interruptions.undo(run)
                    self._sync()
                if run.finished or run.stopped_by:
                    yield from self._let_others_catch_up()  # or their clocks would count the saving
                    self._finish()
                self._parts.lend_policy()
            except BaseException as error:
                self._fail(error)
                raise

    def _begin(self, after_pause: bool) -> None:
        self._failed = False
        if not self._under_way:
            for hook in self._hooks:
                hook.start(self._run)
            self._under_way = after_pause = True
        self._take_up_policy()
        if after_pause:
            self._clock.start()
        if self._startup_seconds is None:
            self._startup_seconds = time.perf_counter() - self._origin

    def _take_up_policy(self) -> None:
        self._parts.take_up_policy()
        if self._parts.policy_was_edited():
            self._recorder.weights_edited()

    def _finish(self) -> None:
        self._publish(last=True)
        self._under_way = False
        for hook in self._hooks:
            hook.finish(self._run)

    def _fail(self, error: BaseException) -> None:
        """Keep the last whole iteration, if it is still at hand."""
        self._failed, self._under_way = True, False
        if isinstance(error, Exception):
            self._interruptions.undo(self._run)
            if self._run.whole and self._ranks.size == 1:
                with contextlib.suppress(Exception):  # the first failure is the one to report
                    self._metrics.read(self._run)
            with contextlib.suppress(Exception):
                self._publish(last=True)
        for hook in self._hooks:
            hook.fail(self._run, error)

    @classmethod
    def resume(
        cls,
        run: RunPath,
        env: Any = None,
        *,
        overrides: Mapping[str, Any] | None = None,
        encoder: Code = None,
        policy: Code = None,
        loss: Loss | None = None,
        eval_env: Any = None,
        reporters: Sequence[Reporter] | None = None,
        _company: Company | None = None,
    ) -> Self:
        """Go on in a run folder, or from one checkpoint file in a new folder."""
        plan = plan_resume(run, overrides, Ranks.join())
        try:
            plan.check_code(with_code(plan.config, env, encoder, policy), env)
            given = {"encoder": encoder, "policy": policy, "loss": loss, "eval_env": eval_env}
            trainer = cls(
                plan.config, env, **given, reporters=reporters, _plan=plan, _company=_company
            )
        except BaseException:
            if plan.folder:
                plan.folder.unlock()
            raise
        if trainer._run.reached_target:
            note(
                "The run has reached its eval.target. Raise that, or set it to none, for more.",
                "done",
            )
        elif trainer._run.finished:
            note(
                f"The run is done. Raise train.total_timesteps above {trainer.step:,} for more.",
                "done",
            )
        return trainer

    @property
    def config(self) -> Config:
        """The settings in force."""
        return self._recorder.config

    @cached_property
    def policy(self) -> "Policy":
        """The live torch module. Asking for it imports torch."""
        return self._parts.policy

    @property
    def device(self) -> "torch.device":
        """Asking for it imports torch. `summary().device` is its name."""
        import torch

        return torch.device(self._device)

    @property
    def step(self) -> int:
        return self._run.step

    @property
    def run_dir(self) -> Path | None:
        return self._recorder.run_dir

    @property
    def rank(self) -> int:
        """Under torchrun, rank 0 alone reports and writes."""
        return self._ranks.rank

    def summary(self) -> Summary:
        run, seconds, checkpoint = self._run, self._clock.seconds, self._recorder.checkpoint
        fields = {
            "steps": run.step,
            "seconds": seconds,
            "startup_seconds": self._startup_seconds,
            "sps": run.step / seconds if seconds else None,
            "episode_return": run.latest.get("episode_return"),
            "engine": self._parts.engine.name,
            "precision": self._parts.engine.precision,
            "device": str(self._device),
            "run_dir": self.run_dir and str(self.run_dir),
            "checkpoint": checkpoint and str(checkpoint),
            "stopped_by": run.stopped_by and run.stopped_by.name,
        }
        latest = {k: v for k, v in run.latest.items() if k not in (*fields, "step")}
        has_target = self.config.eval.target is not None
        reached = run.reached_target if has_target else latest.get("reached_target")
        return Summary(**fields | latest | {"reached_target": reached})

    def log(self, name: str, value: Any) -> None:
        """Add a number of your own to the next report. Of several before it, the last counts."""
        self._metrics.log(self._run, name, value)

    def set(self, key: str, value: Any) -> None:
        """Change "train.KEY" or "env.KEY" from the next iteration on. Checkpoints keep it."""
        self._check_usable()
        environment, learner = self._parts.environment, self._parts.learner
        name, config = checked_change(self.config, key, value)
        with selected(self._device):
            if name.startswith("env."):
                environment.set_parameter(name.removeprefix("env."), config[name])
            else:
                learner.configure(config.train)
                self._run.total_iterations = learner.total_iterations
        self._recorder.change(name, config)

    def call_env(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every Python environment, in its worker, and list the results."""
        self._check_usable()
        results = self._parts.environment.call(name, *args, **kwargs)
        self._recorder.remark("Trainer.call_env may have changed the environment")
        return results

    def agent(self, team: str | int | None = None) -> Agent:
        """A copy of the policy as it is now. Name the `team` if each has its own."""
        weights = weights_of_team(self._parts.weights, team)
        return Agent(weights.copy_to(CPU), weights.spaces, self.config)

    def save(self) -> Path:
        """Write a checkpoint, which `keep_checkpoints` never deletes."""
        self._check_usable()
        if self.run_dir is None:
            raise UsageError("This Trainer has run_folder=False, so it has nowhere to save.")
        with self._working(RunError):
            self._take_up_policy()
            self._parts.lend_policy()
            return self._recorder.save(kept=True)

    def close(self) -> None:
        """Save what is unsaved, and free the environment and the run folder."""
        with contextlib.ExitStack() as stack:
            for hook in reversed(self._hooks):
                stack.callback(hook.close)
            stack.callback(self._close_parts)
            if self._close_parts.alive and self._run.whole and not self._failed:
                with self._working(RunError):
                    self._take_up_policy()
                    self._finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if failure and self._ranks.size > 1:  # saving takes all, and the others may be elsewhere
            self._failed = True
        self.close()

    def _info(self) -> RunInfo:
        environment = self._parts.environment
        return RunInfo(
            env_name=environment.name,
            engine=self._parts.engine.name,
            device=str(self._device),
            total_steps=self._run.total_iterations * self._run.steps_per_iteration,
            first_step=self.step,
            parameters=self._parts.weights.count,
            agents=environment.num_agents * self._ranks.size,
            run_dir=self.run_dir,
            config=storable(self.config.to_flat()),
            figure_names=environment.metric_names,
            precision=self._parts.engine.precision,
        )

    def _check_usable(self) -> None:
        if not self._close_parts.alive:
            raise UsageError("This Trainer is closed. Go on with Trainer.resume.")
        if not self._run.whole:
            raise RunError("This Trainer failed part-way. Go on with Trainer.resume.")

    @contextlib.contextmanager
    def _working(self, failure: type[PufferError]) -> Iterator[None]:
        with (
            selected(self._device),
            self._ranks.together(),
            memory.explained(self._device, failure),
        ):
            yield
