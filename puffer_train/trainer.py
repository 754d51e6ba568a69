"""A run, from its config to its last checkpoint."""

import contextlib
import copy
import json
import math
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from puffer_train.agent import Agent
from puffer_train.backend import cpu, memory
from puffer_train.backend.clock import Clock, startup_origin
from puffer_train.backend.devices import choose_device, selected
from puffer_train.config import Config
from puffer_train.core.errors import PufferError, RunError, UsageError
from puffer_train.core.notes import note
from puffer_train.core.results import Summary
from puffer_train.report import Reporter, RunInfo, default_reporters
from puffer_train.runs.assembly import assemble, is_native, with_code
from puffer_train.runs.checkpoint import Checkpoint
from puffer_train.runs.mid_run import checked_change, storable
from puffer_train.runs.pacing import Pacer, Report
from puffer_train.runs.ranks import Ranks
from puffer_train.runs.recorder import Recorder
from puffer_train.runs.restoring import with_policy_shape
from puffer_train.runs.resuming import Resumption, plan_resume
from puffer_train.runs.saved import Code, RunPath, open_run
from puffer_train.runs.signals import pass_on


class Trainer:
    """Trains a policy. Call `run`, or iterate over it for one report at a time.

    `env` is a name, a callable or a ready environment; without it, the config's `env_name`.
    `encoder` and `policy` are the user's own code. `init` is a run whose weights to start from.
    With `run_folder=False` nothing is written.
    """

    def __init__(
        self,
        config: Config,
        env: Any = None,
        *,
        encoder: Code = None,
        policy: Code = None,
        init: RunPath | None = None,
        reporters: Sequence[Reporter] | None = None,
        run_folder: bool = True,
        _plan: Resumption | None = None,
    ) -> None:
        self._origin = startup_origin()
        if not isinstance(config, Config):
            raise UsageError(
                f"Trainer takes a config first, not a {type(config).__name__}. Write "
                'Trainer(load_config("breakout", overrides)) or Trainer(load_config(), env=make).'
            )
        plan = _plan or Resumption(config)
        self._ranks = ranks = Ranks.join()
        self.device = choose_device(config.base.device, ranks.local_rank)
        first_config = with_code(config, env, encoder, policy).for_device(self.device)
        initial = None if init is None else ranks.by_first(lambda: open_run(init))
        if initial:
            first_config = with_policy_shape(first_config, initial, self.device)
        self._changes = plan.changes
        self.config = first_config.replace(plan.changes) if plan.changes else first_config
        source = self.config.base.env_name or env
        if source is None:
            raise UsageError(
                "No environment is named. Give one (puffer train breakout), set env_name in "
                "[base], or in Python pass env=."
            )
        cpu.set_threads(self.config.vec.num_threads)
        with self._working(UsageError):
            parts = assemble(
                self.config, source, encoder, policy, self.device, ranks, initial, plan.saved
            )
        self.policy, self._parts = parts.policy, parts
        self._environment, self._training = parts.environment, parts.training
        self._close_parts = weakref.finalize(self, parts.close)
        self._clock = Clock(self.device, plan.saved.checkpoint.seconds if plan.saved else 0.0)
        interval = self.config.base.checkpoint_seconds
        self._save_every = interval if run_folder and interval is not None else math.inf
        self._pacer = Pacer(self._training, self._clock, ranks, is_native(source), self._save_every)
        self._recorder = Recorder(default_reporters() if reporters is None else reporters, ranks)
        self._startup_seconds: float | None = None
        self._under_way = self._failed = False
        self._saved_at, self._saved = self._clock.seconds, self._progress()
        try:
            if run_folder:
                self._recorder.open(first_config, parts.environment.name, self.step, plan.folder)
                if initial or (plan.saved and not plan.in_place):
                    self.save()  # so that the new folder can be resumed without the old one
            if plan.saved:
                self._recorder.latest = plan.saved.checkpoint.metrics
                self._recorder.checkpoint = self._recorder.checkpoint or plan.saved.path.absolute()
        except BaseException:
            self.close()
            raise

    @classmethod
    def resume(
        cls,
        run: RunPath,
        env: Any = None,
        *,
        overrides: Mapping[str, Any] | None = None,
        encoder: Code = None,
        policy: Code = None,
        reporters: Sequence[Reporter] | None = None,
    ) -> Self:
        """Go on in a run folder, or from one checkpoint file in a new folder."""
        plan = plan_resume(run, overrides, Ranks.join())
        try:
            if plan.saved and env is None and plan.config.base.env_name is None:
                env = plan.saved.environment(None)
            trainer = cls(
                plan.config, env, encoder=encoder, policy=policy, reporters=reporters, _plan=plan
            )
        except BaseException:
            if plan.folder:
                plan.folder.unlock()
            raise
        if trainer._pacer.finished:
            note(f"The run is done. Raise train.total_timesteps above {trainer.step:,} for more.")
        return trainer

    def run(self, *, reraise: bool = True) -> Summary:
        """Train to the end. SIGINT or SIGTERM saves the run, which can go on later.

        The signal then raises KeyboardInterrupt or SystemExit, unless `reraise` is false.
        """
        self._train(until_report=False, after_pause=True)
        if self._pacer.stopped_by and reraise:
            pass_on(self._pacer.stopped_by)
        return self.summary()

    def __iter__(self) -> Iterator[Report]:
        """Training waits at each report, so `set` and `save` act at the step that it names."""
        after_pause = True
        while not self._pacer.finished:
            reports = self._train(until_report=True, after_pause=after_pause)
            after_pause = False
            if self._pacer.stopped_by:
                pass_on(self._pacer.stopped_by)
            yield from reports

    def _train(self, *, until_report: bool, after_pause: bool) -> list[Report]:
        pacer, recorder = self._pacer, self._recorder
        reports: list[Report] = []
        with pacer.stop.listening(), self._working(RunError), self._keeping_what_is_good():
            self._begin(after_pause)
            while not (pacer.finished or pacer.stopped_by or (until_report and reports)):
                pacer.play(until_report=until_report)
                reports = pacer.take_reports()
                recorder.add(reports, at_once=until_report)
                due = self._clock.seconds - self._saved_at >= self._save_every
                if pacer.agree(due) and not pacer.finished:
                    self.save()
            if pacer.finished or pacer.stopped_by:
                self._end()
        if pacer.finished:  # a signal that came during the last save is still the caller's
            pacer.stopped_by = pacer.stopped_by or pacer.stop.received
        return reports

    @property
    def step(self) -> int:
        return self._training.iteration * self._training.steps_per_iteration

    @property
    def run_dir(self) -> Path | None:
        return self._recorder.run_dir

    @property
    def rank(self) -> int:
        """Under torchrun, rank 0 alone reports and writes."""
        return self._ranks.rank

    def summary(self) -> Summary:
        seconds, checkpoint = self._clock.seconds, self._recorder.checkpoint
        fields = {
            "steps": self.step,
            "seconds": seconds,
            "startup_seconds": self._startup_seconds,
            "sps": self.step / seconds if seconds else None,
            "episode_return": self._recorder.latest.get("episode_return"),
            "engine": self._training.engine.name,
            "device": str(self.device),
            "run_dir": self.run_dir and str(self.run_dir),
            "checkpoint": checkpoint and str(checkpoint),
            "stopped_by": self._pacer.stopped_by and self._pacer.stopped_by.name,
        }
        latest = {k: v for k, v in self._recorder.latest.items() if k not in (*fields, "step")}
        return Summary(**fields, **latest)

    def set(self, key: str, value: Any) -> None:
        """Change "train.KEY" or "env.KEY" from the next iteration on. Checkpoints keep it."""
        self._check_usable()
        name, config = checked_change(self.config, key, value)
        with selected(self.device):
            if name.startswith("env."):
                self._environment.set_parameter(name.removeprefix("env."), config[name])
            else:
                self._training.reconfigure(config)
        self.config, self._changes = config, self._changes | {name: config[name]}

    def call_env(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every Python environment, in its worker, and list the results."""
        self._check_usable()
        call = getattr(self._environment, "call", None)
        if call is None:
            raise UsageError(
                f"{self._environment.name} is a native game, which has no methods to call. "
                'Change its parameters with trainer.set("env.KEY", value).'
            )
        return call(name, *args, **kwargs)

    def agent(self) -> Agent:
        """A copy of the policy as it is now."""
        environment = self._environment
        return Agent(copy.deepcopy(self.policy).cpu(), environment.spaces, self.config)

    def save(self) -> Path:
        self._check_usable()
        if self.run_dir is None:
            raise UsageError("This Trainer has run_folder=False, so it has nowhere to save.")
        with self._working(RunError):
            self._recorder.reclaim()
            self._recorder.publish()
            checkpoint = Checkpoint(
                tensors=self._ranks.gather(self._training.state_tensors()),
                step=self.step,
                seconds=self._clock.seconds,
                config=storable(self.config.to_flat() | {"base.run_dir": None}),
                spaces=json.loads(self._environment.spaces.to_json()),
                environment=self._environment.name,
                state_layout=self._parts.state_layout,
                changes=storable(self._changes),
                own_code=self._parts.own_code,
                metrics=self._recorder.latest,
            )
            path = self._recorder.save(checkpoint, self.config.base.keep_checkpoints)
        self._saved_at, self._saved = self._clock.seconds, self._progress()
        if not self._under_way:
            self._recorder.release()
        return path

    def close(self) -> None:
        """Save what is unsaved, and free the environment and the run folder."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._recorder.close)
            stack.callback(self._close_parts)
            if self._close_parts.alive and self._pacer.whole and not self._failed:
                self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if failure and self._ranks.size > 1:  # saving takes all, and the others may be elsewhere
            self._failed = True
        self.close()

    def _begin(self, after_pause: bool) -> None:
        self._check_usable()
        self._pacer.go_on()
        self._failed = False
        if not self._under_way:
            self._recorder.reclaim()
            self._recorder.start(self._info())
            self._under_way = after_pause = True
        if after_pause:
            self._clock.start()
        if self._startup_seconds is None:
            self._startup_seconds = time.perf_counter() - self._origin

    def _end(self) -> None:
        self._recorder.add(self._pacer.take_reports(last=True), at_once=True)
        stopped_unsaved = self._pacer.stopped_by and not self._recorder.checkpoint
        if self.run_dir and (self._progress() != self._saved or stopped_unsaved):
            self.save()
        self._recorder.release()
        if self._under_way:
            self._under_way = False
            self._recorder.finish(self.summary().to_dict())

    def _info(self) -> RunInfo:
        training = self._training
        return RunInfo(
            env_name=self._environment.name,
            engine=training.engine.name,
            device=str(self.device),
            total_steps=training.total_iterations * training.steps_per_iteration,
            first_step=self.step,
            parameters=sum(weight.numel() for weight in self.policy.parameters()),
            agents=self._environment.num_agents * self._ranks.size,
            run_dir=self.run_dir,
            config=storable(self.config.to_flat()),
            figure_names=self._environment.metric_names,
        )

    def _progress(self) -> tuple[int, str]:
        return self.step, json.dumps(storable(self._changes))

    def _check_usable(self) -> None:
        if not self._close_parts.alive:
            raise UsageError("This Trainer is closed. Go on with Trainer.resume.")
        if not self._pacer.whole:
            raise RunError("This Trainer failed part-way. Go on with Trainer.resume.")

    @contextlib.contextmanager
    def _working(self, failure: type[PufferError]) -> Iterator[None]:
        with selected(self.device), self._ranks.together(), memory.explained(self.device, failure):
            yield

    @contextlib.contextmanager
    def _keeping_what_is_good(self) -> Iterator[None]:
        """After a failure, save the last whole iteration if it is still at hand."""
        try:
            yield
        except BaseException as error:
            self._failed = True
            if isinstance(error, Exception) and self.run_dir and self.rank == 0:
                with contextlib.suppress(PufferError):  # the first failure is the one to report
                    self._recorder.add(self._pacer.take_reports(last=True), at_once=True)
                    if self._ranks.size == 1 and self._progress() != self._saved:
                        self.save()
                if self._recorder.checkpoint:
                    note(f"The last good checkpoint is {self._recorder.checkpoint}.")
            self._under_way = False
            self._recorder.release()
            raise
