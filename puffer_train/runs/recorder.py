"""Where a run's reports and checkpoints go: its folder and its reporters, in rank 0 alone."""

import time
from collections.abc import Sequence
from pathlib import Path

from puffer_train.runs.checkpoint import Checkpoint
from puffer_train.config import Config
from puffer_train.core.errors import UsageError
from puffer_train.report import Reporter, RunInfo
from puffer_train.runs.pacing import STRETCH_SECONDS, Report
from puffer_train.runs.ranks import Ranks
from puffer_train.runs.folder import RunFolder, list_checkpoints


class Recorder:
    def __init__(self, reporters: Sequence[Reporter], ranks: Ranks) -> None:
        self.reporters = list(reporters) if ranks.rank == 0 else []
        self.run_dir: Path | None = None
        self.checkpoint: Path | None = None  # the newest
        self.latest: Report = {}  # each metric's last value that was not null
        self._ranks = ranks
        self._folder: RunFolder | None = None
        self._waiting: list[Report] = []
        self._published_at = 0.0
        self._left_with: list[int] | None = None  # the checkpoints' steps, while unlocked

    def open(self, config: Config, environment: str, step: int, held: RunFolder | None) -> None:
        """Take up a folder that is being resumed, or else make one."""

        def begin() -> Path:
            self._folder = held or RunFolder.create(config.base.run_dir, environment)
            self._folder.begin(config.to_ini(without=["base.run_dir"]), step)
            return self._folder.path

        self.run_dir = self._ranks.by_first(begin)

    def start(self, info: RunInfo) -> None:
        for reporter in self.reporters:
            reporter.start(info)
        self._published_at = time.perf_counter()

    def add(self, reports: list[Report], *, at_once: bool) -> None:
        self._waiting += reports
        if at_once or time.perf_counter() - self._published_at > STRETCH_SECONDS / 2:
            self.publish()

    def finish(self, summary: Report) -> None:
        for reporter in self.reporters:
            reporter.finish(summary)

    def publish(self) -> None:
        reports, self._waiting = self._waiting, []
        self._published_at = time.perf_counter()
        for report in reports:
            self.latest |= {
                k: v for k, v in report.items() if v is not None or k not in self.latest
            }
        if reports and self._folder:
            self._folder.append_metrics(reports)
        for reporter in self.reporters:
            for report in reports:
                reporter.report(report)

    def save(self, checkpoint: Checkpoint, keep: int | None) -> Path:
        def write() -> Path:
            assert self._folder is not None
            return self._folder.save(checkpoint, keep)

        self.checkpoint = self._ranks.by_first(write)
        return self.checkpoint

    def release(self) -> None:
        """Let others resume the folder: this run has stopped."""
        if self._folder and self._left_with is None:
            self._left_with = list(list_checkpoints(self._folder.path))
            self._folder.unlock()

    def reclaim(self) -> None:
        if self._folder and self._left_with is not None:
            self._folder.lock()
            if list(list_checkpoints(self._folder.path))[-1:] > self._left_with[-1:]:
                self._folder.unlock()
                raise UsageError(
                    f"Another run has gone on in {self._folder.path} since this one stopped. "
                    "Take it up with Trainer.resume."
                )
            self._left_with = None

    def close(self) -> None:
        if self._folder:
            self._folder.unlock()
        while self.reporters:
            self.reporters.pop().close()
