"""What a trainer tells those who follow a run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from puffer_train.core.hooks import Hook, Report, RunState
from puffer_train.core.results import Summary


@dataclass(frozen=True)
class RunInfo:
    env_name: str
    engine: str
    device: str
    total_steps: int
    first_step: int  # above 0 when a run goes on
    parameters: int
    agents: int
    run_dir: Path | None
    config: Mapping[str, Any]  # by "SECTION.KEY"
    figure_names: tuple[str, ...] = ()  # the environment's own metrics, as far as they are known
    precision: str = "float32"  # of the engine's matrix products


class Reporter(Protocol):
    """Called on the training thread, so none of these may take long."""

    def start(self, info: RunInfo) -> None:
        """Before the first step, and again whenever a stopped run goes on."""

    def report(self, metrics: Mapping[str, Any]) -> None:
        """One row of metrics.jsonl."""

    def finish(self, summary: Mapping[str, Any]) -> None:
        """The run has ended or been stopped. `summary` holds the fields of `train --json`."""

    def close(self) -> None:
        """Nothing more will come. After a failure this follows `report` directly."""


class Reporting(Hook):
    def __init__(
        self,
        reporters: Sequence[Reporter],
        info: Callable[[], RunInfo],
        summary: Callable[[], Summary],
    ) -> None:
        self._reporters, self._info, self._summary = list(reporters), info, summary
        self._under_way = False

    def start(self, run: RunState) -> None:
        self._under_way = True
        for reporter in self._reporters:
            reporter.start(self._info())

    def on_reports(self, reports: list[Report]) -> None:
        for reporter in self._reporters:
            for report in reports:
                reporter.report(report)

    def add_video(self, path: Path) -> None:
        """For the reporters that have such a method."""
        for reporter in self._reporters:
            if hasattr(reporter, "add_video"):
                reporter.add_video(path)

    def finish(self, run: RunState) -> None:
        under_way, self._under_way = self._under_way, False
        for reporter in self._reporters if under_way else ():
            reporter.finish(self._summary().to_dict())

    def close(self) -> None:
        while self._reporters:
            self._reporters.pop().close()
