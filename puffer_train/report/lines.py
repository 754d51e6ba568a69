"""Progress as plain lines, for a pipe or a log file."""

import contextlib
import itertools
import sys
import time
from collections.abc import Mapping
from typing import Any

from puffer_train.report.base import RunInfo
from puffer_train.report.progress import Progress
from puffer_train.report.text import count, duration, printable, rounded, short_name

_PERIOD = 30.0  # seconds, at most, between lines


class PlainLines:
    """A line on standard error for every tenth of the run, and more on a long one."""

    def start(self, info: RunInfo) -> None:
        self._progress = Progress(info)
        self._tenth = -1
        self._printed_at = time.monotonic()
        _say(
            f"Training {short_name(info.env_name)} to {count(info.total_steps)} steps: "
            f"{info.engine} engine on {info.device}, {info.agents} agents, "
            f"{count(info.parameters)} weights" + (f", in {info.run_dir}" if info.run_dir else "")
        )

    def report(self, metrics: Mapping[str, Any]) -> None:
        progress = self._progress
        progress.add(metrics)
        tenth, now = int(progress.fraction * 10), time.monotonic()
        if tenth == self._tenth and now - self._printed_at < _PERIOD:
            return
        self._tenth, self._printed_at = tenth, now
        shown = {progress.headline: progress.latest.get(progress.headline)}
        shown |= itertools.islice(progress.figures().items(), 2)
        shown["entropy"] = progress.latest.get("entropy")
        _say(
            f"{int(progress.fraction * 100):3}%  step {count(progress.step):>5}  "
            f"{count(progress.steps_per_second):>5} steps/s  "
            f"{duration(progress.seconds_left):>5} left  "
            + "  ".join(f"{name} {rounded(value)}" for name, value in shown.items())
        )

    def finish(self, summary: Mapping[str, Any]) -> None:
        pass

    def close(self) -> None:
        pass


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # training goes on when its reader has gone
        print(printable(line) + "\n", end="", file=sys.stderr, flush=True)  # in one write
