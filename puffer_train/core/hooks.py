"""What the training loop tells its hooks, and what they may tell it."""

import math
import signal
from dataclasses import dataclass, field
from typing import Any

Report = dict[str, Any]  # one row of metrics.jsonl


@dataclass
class RunState:
    steps_per_iteration: int
    total_iterations: int
    iteration: int = 0  # how many are done, or on a GPU queued
    iteration_seconds: float = math.inf  # as last measured
    latest: Report = field(default_factory=dict)  # each metric's last value that was not null
    whole: bool = True  # false while the state is that of no iteration, or has diverged
    pauses_at_reports: bool = False  # the caller is iterating over the trainer
    # For hooks to set. Under torchrun, every process must set them at the same iteration.
    wants_sync: bool = False
    wants_report: bool = False  # of this iteration, whatever its number
    reached_target: bool = False
    stopped_by: signal.Signals | None = None

    @property
    def step(self) -> int:
        return self.iteration * self.steps_per_iteration

    @property
    def finished(self) -> bool:
        return self.iteration >= self.total_iterations or self.reached_target


class Hook:
    """All that a run does beside collecting and learning. A hook overrides what it needs."""

    def start(self, run: RunState) -> None:
        """Before the first step, and again whenever a stopped run goes on."""

    def before_rollout(self, run: RunState) -> None:
        """At every iteration, so it must not make the host wait for a GPU."""

    def after_rollout(self, run: RunState) -> None:
        """Likewise."""

    def after_update(self, run: RunState) -> None:
        """The update is queued, so it may wait for the rollout, and for nothing later."""

    def before_reports(self, run: RunState) -> None:
        """At a sync whose metrics are sound, while the newest report can still be added to."""

    def on_reports(self, reports: list[Report]) -> None:
        """Those that have fallen due since the last call."""

    def after_sync(self, run: RunState) -> None:
        """The device has caught up and its metrics are sound: about four times a second."""

    def finish(self, run: RunState) -> None:
        """The run has ended, or been stopped at a whole iteration."""

    def fail(self, run: RunState, error: BaseException) -> None:
        """In place of `finish`. Other processes may be elsewhere, or gone."""

    def close(self) -> None:
        """Nothing more will come."""
