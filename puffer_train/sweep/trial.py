"""One run of a sweep: train, watch for a reason to stop early, and score."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from puffer_train.config import Config, names
from puffer_train.core.errors import RunError, UsageError
from puffer_train.environments.recipe import is_native
from puffer_train.evaluation.scoring import evaluate
from puffer_train.learn.metrics import metric_key
from puffer_train.report import Reporter, RunInfo
from puffer_train.sweep.folder import Question
from puffer_train.sweep.pruning import QUARTERS, PruningLimits
from puffer_train.sweep.records import Run
from puffer_train.trainer import Trainer

_ALWAYS_THERE = ("episode_return", "episode_length")
_EPISODES_TO_SHOW_A_FIGURE = 1000  # a Python environment does not declare its figures


class UnknownMetricError(UsageError):
    def __init__(self, metric: str, reported: Iterable[str]) -> None:
        known = _metrics_among(reported)
        super().__init__(
            f"sweep.metric is {metric!r}, which the environment does not report."
            f"{names.suggestion(metric, known)} It reports {', '.join(known)}."
        )


def _metrics_among(reported: Iterable[str]) -> list[str]:
    return [*_ALWAYS_THERE, *(name for name in reported if metric_key(name) == name)]


class _Pruned(Exception):
    pass


def perform(
    run: Run, question: Question, limits: PruningLimits, logger: Reporter | None, logs: Path
) -> None:
    """Fill in `run`, as far as it gets before any exception."""
    config = question.config.replace({**run.values, "base.seed": run.seed})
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
        agent = trainer.agent()
    began = time.perf_counter()
    scores = evaluate(
        agent,
        episodes=question.episodes,
        greedy=question.greedy,
        seed=run.seed,
        device=trainer.device,
        engine=config.base.engine,
    ).to_dict()
    run.scoring_seconds = time.perf_counter() - began
    metric = config.sweep.metric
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
        self._total_steps = 0
        self._unexplained = 0  # episodes that have ended without the metric ever being reported
        self._sum = self._episodes = 0.0  # of the current quarter

    def start(self, info: RunInfo) -> None:
        self._run.engine, self._run.device = info.engine, info.device
        self._total_steps = info.total_steps
        figures = [metric_key(name) for name in info.figure_names]
        if self._native and self._metric not in _metrics_among(figures):
            raise UnknownMetricError(self._metric, figures)
        if self._logger:
            with contextlib.suppress(OSError):  # the logger says so if it cannot write
                self._logs.mkdir(parents=True, exist_ok=True)
            self._logger.start(dataclasses.replace(info, run_dir=self._logs))

    def report(self, metrics: Mapping[str, Any]) -> None:
        if self._logger:
            self._logger.report(metrics)
        if self._metric not in metrics:
            self._unexplained += metrics["episodes"]
            if self._unexplained >= _EPISODES_TO_SHOW_A_FIGURE:
                raise UnknownMetricError(self._metric, metrics)
        elif metrics[self._metric] is not None:
            self._sum += metrics[self._metric] * metrics["episodes"]
            self._episodes += metrics["episodes"]
        curve = self._run.curve
        while len(curve) < metrics["step"] * QUARTERS // self._total_steps:
            curve.append(self._sum / self._episodes if self._episodes else None)
            self._sum = self._episodes = 0.0
        # Reports come in batches. Training that is over by now is paid for, and so is scored.
        if self.trainer.step < self._total_steps and (
            reason := self._limits.broken_by(curve, metrics["seconds"])
        ):
            raise _Pruned(reason)

    def finish(self, summary: Mapping[str, Any]) -> None:
        """The logger is finished by its owner, once the score is known."""

    def close(self) -> None:
        pass
