"""Tells a run's reporters what the training loop does."""

from collections.abc import Callable, Sequence

from puffer_train.core.hooks import Hook, Report, RunState
from puffer_train.core.results import Summary
from puffer_train.report import Reporter, RunInfo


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

    def finish(self, run: RunState) -> None:
        under_way, self._under_way = self._under_way, False
        for reporter in self._reporters if under_way else ():
            reporter.finish(self._summary().to_dict())

    def close(self) -> None:
        while self._reporters:
            self._reporters.pop().close()
