"""One process's trials: each is trained, watched for a reason to stop early, and scored."""

import contextlib
import dataclasses
import gc
import math
import time
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from puffer_train.backend import devices
from puffer_train.config import Config
from puffer_train.core import lazy_torch, notes
from puffer_train.core.device import Device
from puffer_train.core.errors import PufferError, RunError, UsageError, did_you_mean
from puffer_train.core.paths import returning_here
from puffer_train.environments import is_native
from puffer_train.evaluation.scoring import evaluate
from puffer_train.learn.metrics import metric_key
from puffer_train.report import Reporter, RunInfo
from puffer_train.report.loggers import WandbLogger
from puffer_train.sweep.ranking import QUARTERS, PruningLimits
from puffer_train.sweep.records import FAILURES, History, Options, Question, Run, Show
from puffer_train.sweep.space import with_values
from puffer_train.sweep.study import Study
from puffer_train.trainer import Trainer

_ALWAYS_THERE = ("episode_return", "episode_length")
_EVALUATED = ("eval_", "best_eval_")  # how the metrics of [eval] begin
_EPISODES_TO_SHOW_A_METRIC = 1000  # a Python environment does not declare its metrics
POLL_SECONDS = 0.2
_HOPELESS = 10  # failures with no success


class UnknownMetricError(UsageError):
    def __init__(self, metric: str, reported: Iterable[str]) -> None:
        known = _metrics_among(reported)
        super().__init__(
            f"sweep.metric is {metric!r}, which the environment does not report."
            f"{did_you_mean(metric, known)} It reports {', '.join(known)}."
        )


def _metrics_among(reported: Iterable[str]) -> list[str]:
    own = (name for name in reported if name.startswith("env_") or metric_key(name) == name)
    return [*_ALWAYS_THERE, *own]


class _Pruned(Exception):
    pass


def perform(
    run: Run, question: Question, limits: PruningLimits, logger: Reporter | None, logs: Path
) -> None:
    """Fill in `run`, as far as it gets before any exception."""
    config = with_values(question.config, {**run.values, "base.seed": run.seed})
    metric = config.sweep.metric
    by_evaluations = metric.startswith(_EVALUATED)
    if by_evaluations and config.eval.every_steps is None:
        config = config.replace({"eval.every_steps": config.train.total_timesteps})
    watch = _Watch(run, config, limits, logger, logs)
    with Trainer(config, reporters=[watch], run_folder=False) as trainer:
        watch.trainer = trainer
        try:
            trainer.run()
        except _Pruned as reason:
            run.state, run.reason = "pruned", str(reason)
            return
        finally:
            run.steps, run.seconds = trainer.step, trainer.summary().seconds
            del watch.trainer
        agent, summary = trainer.agent(), trainer.summary()
    if by_evaluations:
        scores, run.scoring_seconds = summary.to_dict(), summary.eval_seconds
    else:
        began = time.perf_counter()
        scores = evaluate(
            agent,
            episodes=question.episodes,
            greedy=question.greedy,
            seed=run.seed,
            device=summary.device,
            engine=config.base.engine,
        ).to_dict()
        run.scoring_seconds = time.perf_counter() - began
    if metric not in _metrics_among(scores):
        raise UnknownMetricError(metric, scores)
    if not math.isfinite(scores[metric]):
        raise RunError(f"{metric} came out as {scores[metric]}.")
    run.state, run.score = "scored", scores[metric]


class _Watch:
    """Follows a run as a reporter, which unlike iterating over it never makes a GPU wait."""

    trainer: Trainer

    def __init__(
        self, run: Run, config: Config, limits: PruningLimits, logger: Reporter | None, logs: Path
    ) -> None:
        self._run, self._limits, self._logger, self._logs = run, limits, logger, logs
        self._metric, self._native = config.sweep.metric, is_native(config.base.env_name)
        self._by_evaluations = self._metric.startswith(_EVALUATED)
        self._total_steps = 0
        self._unexplained = 0  # episodes that have ended without the metric ever being reported
        self._sum = self._episodes = 0.0  # of the current quarter

    def start(self, info: RunInfo) -> None:
        self._run.engine, self._run.device = info.engine, info.device
        self._total_steps = info.total_steps
        declared = [metric_key(name, info.figure_names) for name in info.figure_names]
        if (
            self._native
            and not self._by_evaluations
            and self._metric not in _metrics_among(declared)
        ):
            raise UnknownMetricError(self._metric, declared)
        if self._logger:
            with contextlib.suppress(OSError):  # the logger says so if it cannot write
                self._logs.mkdir(parents=True, exist_ok=True)
            self._logger.start(dataclasses.replace(info, run_dir=self._logs))

    def report(self, metrics: Mapping[str, Any]) -> None:
        if self._logger:
            self._logger.report(metrics)
        if self._by_evaluations:
            if metrics.get(self._metric) is not None:
                self._sum, self._episodes = self._sum + metrics[self._metric], self._episodes + 1
        elif self._metric not in metrics:
            self._unexplained += metrics["episodes"]
            if self._unexplained >= _EPISODES_TO_SHOW_A_METRIC:
                raise UnknownMetricError(self._metric, metrics)
        elif metrics[self._metric] is not None:
            self._sum += metrics[self._metric] * metrics["episodes"]
            self._episodes += metrics["episodes"]
        curve = self._run.curve
        while len(curve) < metrics["step"] * QUARTERS // self._total_steps:
            curve.append(self._sum / self._episodes if self._episodes else None)
            self._sum = self._episodes = 0.0
        # Reports come in batches. Training that is over by now is paid for, and so is scored.
        is_over = self.trainer.step >= self._total_steps or self.trainer.summary().reached_target
        if not is_over and (reason := self._limits.broken_by(curve, metrics["seconds"])):
            raise _Pruned(reason)

    def finish(self, summary: Mapping[str, Any]) -> None:
        """The logger is finished by its owner, once the score is known."""

    def close(self) -> None:
        pass


class DeviceLostError(RunError):
    """A new process can go on."""


def work(study: Study, options: Options, device: Device, show: Show) -> None:
    with study.folder.as_worker() as name, notes.only(notes.first_of_its_kind("lag", "postmortem")):
        gc.freeze()  # a collection that walks all that is imported takes as long as a short trial
        try:
            while True:
                run, history = study.claim(name, options)
                show(history)
                if run is not None:
                    _attempt(run, study, options, history)
                    _free_memory(device)
                elif any(run.state == "running" for run in history.runs):
                    time.sleep(POLL_SECONDS)
                else:
                    return
        except BaseException:
            # Opened anew, as a signal may have come in the middle of a change to the old one.
            with contextlib.suppress(PufferError):
                Study(study.folder, study.question).release(name)
            raise
        finally:
            gc.unfreeze()


def _attempt(run: Run, study: Study, options: Options, history: History) -> None:
    """A failure is the run's own, unless it shows that no run can succeed."""
    limits = PruningLimits()
    if options.prune and run.rerun is None:
        limits = PruningLimits.learned_from(history, study.goal, options)
    logger = WandbLogger(**options.wandb) if options.wandb else None
    try:
        with returning_here():
            perform(run, study.question, limits, logger, study.folder.path / "wandb" / run.name)
    except Exception as error:
        untried = not history.scored
        if untried and (isinstance(error, UnknownMetricError) or _is_the_configs(error, study)):
            raise
        run.state, run.reason = "failed", str(error)
        if not isinstance(error, PufferError):
            run.reason = f"{type(error).__name__}: {error}"
        study.folder.write(f"{FAILURES}/{run.name}.txt", traceback.format_exc().encode())
        study.finish(run)
        if untried and _is_hopeless(study.history(), min(_HOPELESS, options.trials)):
            notes.note("No trial has worked. The last one failed like this:")
            raise
    else:
        study.finish(run)
    finally:
        if logger:
            outcome = {"sweep_score": run.score, "trial": run.trial, "rerun": run.rerun}
            if run.engine:
                logger.finish(outcome | {"seconds": run.seconds, "steps": run.steps})
            logger.close()


def _is_hopeless(history: History, enough: int) -> bool:
    first = [trial.state for trial in history.trials[:enough]]
    return not history.scored and first == ["failed"] * enough


def _is_the_configs(error: Exception, study: Study) -> bool:
    """Whether the config makes the same mistake without any of the trial's values."""
    if not isinstance(error, UsageError):
        return False
    try:
        with returning_here():
            Trainer(study.question.config, reporters=[], run_folder=False).close()
    except Exception as own:
        return str(own) == str(error)
    return False


def _free_memory(device: Device) -> None:
    gc.collect()  # a Trainer has cycles, and the collector does not know how much they hold
    if device.type != "cuda":
        return
    try:
        devices.synchronize(device)
    except RuntimeError as error:
        raise DeviceLostError(
            f"A trial has left {device} unusable by this process ({str(error).splitlines()[0]}). "
            "Run the command again to go on."
        ) from error
    if not (torch := lazy_torch.on_gpu()):
        return
    # Each finished trial's graphs leave a pool that nothing else can use. Emptying takes time.
    total = torch.cuda.get_device_properties(device).total_memory
    if torch.cuda.memory_reserved(device) > total / 8:
        torch.cuda.empty_cache()
