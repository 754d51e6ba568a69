"""A trial: it is trained, watched for a reason to stop early, and scored."""

import contextlib
import dataclasses
import math
import time
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from puffer_train.agent import Agent
from puffer_train.config import Config
from puffer_train.core import notes
from puffer_train.core.device import Device
from puffer_train.core.errors import PufferError, RunError, UsageError, did_you_mean
from puffer_train.core.paths import returning_here
from puffer_train.environments import is_native
from puffer_train.evaluation.scoring import evaluate, score_together
from puffer_train.learn.metrics import metric_key
from puffer_train.report import Reporter, RunInfo
from puffer_train.report.loggers import WandbLogger
from puffer_train.sweep.ranking import QUARTERS, PruningLimits
from puffer_train.sweep.records import FAILURES, History, Options, Question, Run
from puffer_train.sweep.space import with_values
from puffer_train.sweep.study import Study
from puffer_train.trainer import Company, Trainer

_ALWAYS_THERE = ("episode_return", "episode_length")
_EVALUATED = ("eval_", "best_eval_")  # how the metrics of [eval] begin
_EPISODES_TO_SHOW_A_METRIC = 1000  # a Python environment does not declare its metrics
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


class Attempt:
    """A run, as an entrant of a wave. It fills in its record as far as it gets."""

    def __init__(
        self, run: Run, study: Study, options: Options, limits: PruningLimits, pace: float | None
    ) -> None:
        """`pace` is the seconds that a step takes alone, for a run that trains with others."""
        self.run, self._study, self._options, self._pace = run, study, options, pace
        self._limits = limits if run.rerun is None else PruningLimits()
        self.logger = WandbLogger(**options.wandb) if options.wandb else None
        self.error: Exception | None = None
        self.agent: Agent | None = None  # once it is trained, if it is yet to be scored

    def open(self, company: Company) -> Trainer:
        run = self.run
        config = with_values(self._study.question.config, {**run.values, "base.seed": run.seed})
        if config.sweep.metric.startswith(_EVALUATED) and config.eval.every_steps is None:
            config = config.replace({"eval.every_steps": config.train.total_timesteps})
        logs = self._study.folder.path / "wandb" / run.name
        watch = _Watch(run, config, self._limits, self.logger, logs, self._pace)
        watch.trainer = Trainer(config, reporters=[watch], run_folder=False, _company=company)
        return watch.trainer

    def end(self, trainer: Trainer | None, error: Exception | None) -> None:
        run = self.run
        if isinstance(error, _Pruned):
            run.state, run.reason = "pruned", str(error)
        else:
            self.error = error
        if trainer is None:
            return
        summary = trainer.summary()
        run.steps = summary.steps
        run.seconds = summary.steps * self._pace if self._pace else summary.seconds
        if error or summary.stopped_by:
            return
        if self._study.goal.metric.startswith(_EVALUATED):
            self.take(summary.to_dict(), summary.eval_seconds)
        else:
            self.agent = trainer.agent()

    def take(self, scores: Mapping[str, Any] | Exception, seconds: float) -> None:
        metric, self.run.scoring_seconds = self._study.goal.metric, seconds
        if isinstance(scores, Exception):
            self.error = scores
        elif metric not in _metrics_among(scores):
            self.error = UnknownMetricError(metric, scores)
        elif not math.isfinite(scores[metric]):
            self.error = RunError(f"{metric} came out as {scores[metric]}.")
        else:
            self.run.state, self.run.score = "scored", scores[metric]

    def record(self, history: History) -> None:
        """A failure is the run's own, unless it shows that no run can succeed."""
        run, study, error, untried = self.run, self._study, self.error, not history.scored
        if error is None:
            study.finish(run)
            return
        if untried and (isinstance(error, UnknownMetricError) or _is_the_configs(error, study)):
            raise error
        run.state, run.reason = "failed", str(error)
        if not isinstance(error, PufferError):
            run.reason = f"{type(error).__name__}: {error}"
        trace = "".join(traceback.format_exception(error))
        study.folder.write(f"{FAILURES}/{run.name}.txt", trace.encode())
        study.finish(run)
        if untried and _is_hopeless(study.history(), min(_HOPELESS, self._options.trials)):
            notes.note("No trial has worked. The last one failed like this:")
            raise error

    def close(self) -> None:
        run = self.run
        if self.logger:
            outcome = {"sweep_score": run.score, "trial": run.trial, "rerun": run.rerun}
            if run.engine:
                self.logger.finish(outcome | {"seconds": run.seconds, "steps": run.steps})
            self.logger.close()


def score_attempts(attempts: list[Attempt], question: Question, device: Device) -> None:
    agents = {attempt: (attempt.agent, attempt.run.seed) for attempt in attempts if attempt.agent}
    began, outcomes = time.perf_counter(), list[Any]()
    if len(agents) > 1:
        outcomes = score_together([*agents.values()], question.episodes, question.greedy, device)
    for agent, seed in agents.values() if len(agents) == 1 else ():
        how: Any = {"episodes": question.episodes, "greedy": question.greedy, "device": device}
        try:
            outcomes = [
                evaluate(agent, seed=seed, engine=agent.config.base.engine, **how).to_dict()
            ]
        except Exception as error:
            outcomes = [error]
    seconds = time.perf_counter() - began
    for attempt, outcome in zip(agents, outcomes, strict=True):
        attempt.take(outcome, seconds / len(agents))


class _Watch:
    """Follows a run as a reporter, which unlike iterating over it never makes a GPU wait."""

    trainer: Trainer

    def __init__(
        self,
        run: Run,
        config: Config,
        limits: PruningLimits,
        logger: Reporter | None,
        logs: Path,
        pace: float | None,
    ) -> None:
        self._pace = pace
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
        seconds = metrics["step"] * self._pace if self._pace else metrics["seconds"]
        if (reason := self._limits.broken_by(curve, seconds)) and not self._is_over():
            raise _Pruned(reason)

    def _is_over(self) -> bool:
        """Reports come in batches. Training that is over by now is paid for, and so is scored."""
        trainer = self.trainer
        return trainer.step >= self._total_steps or bool(trainer.summary().reached_target)

    def finish(self, summary: Mapping[str, Any]) -> None:
        """The logger is finished by its owner, once the score is known."""

    def close(self) -> None:
        pass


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
