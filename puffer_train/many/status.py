"""What is known of a group's runs while they train, and the ways to show it."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from puffer_train.many.orders import Ended, Opened, Progressed
from puffer_train.report.text import duration, printable, rounded

_BAR, _FAILURES_SHOWN = 40, 4
_PERIOD = 30.0  # seconds, at most, between plain lines


class GroupStatus:
    """One thread changes it and another draws it."""

    def __init__(self, title: str, runs: int) -> None:
        self.title, self.runs, self.how = title, runs, "starting"
        self.ended: dict[str, Ended] = {}
        self._latest: dict[str, tuple[float, float | None]] = {}
        self._began = time.monotonic()

    def take(self, message: object, jobs: int) -> None:
        if isinstance(message, Opened):
            way = "sharing launches" if message.shares_launches else "each run alone"
            processes = f"{jobs} process{'es' * (jobs > 1)}"
            self.how = f"{message.engine} engine on {message.device}, {way}, {processes}"
        elif isinstance(message, Progressed):
            self._latest |= {k: x for k, x in message.latest.items() if k not in self.ended}
        elif isinstance(message, Ended):
            self.ended[message.name] = message
            summary = message.summary or {}
            done = self._latest.get(message.name, (0.0,))[0] if summary.get("stopped_by") else 1.0
            self._latest[message.name] = (
                done,
                None if message.failure else summary["episode_return"],
            )

    @property
    def fraction(self) -> float:
        return sum(done for done, _ in list(self._latest.values())) / self.runs

    def failures(self) -> list[Ended]:
        return [ended for ended in list(self.ended.values()) if ended.failure]

    def tally(self) -> str:
        failed = len(self.failures())
        parts = f"{len(self.ended) - failed} of {self.runs} runs ended", f"{failed} failed"
        return ", ".join([*parts, duration(time.monotonic() - self._began)])

    def spread(self) -> str:
        returns = sorted(x for _, x in list(self._latest.values()) if x is not None)
        if not returns:
            return "episode_return -"
        twice = returns * (1 if len(returns) > 1 else 2)
        low, middle, high = map(rounded, statistics.quantiles(twice, method="inclusive"))
        ends = f"all {rounded(returns[0])} to {rounded(returns[-1])}"
        return f"episode_return median {middle}, middle half {low} to {high}, {ends}"


Display = Callable[[GroupStatus], contextlib.AbstractContextManager[Callable[[], None]]]


@contextlib.contextmanager
def unseen(status: GroupStatus) -> Iterator[Callable[[], None]]:
    yield lambda: None


@contextlib.contextmanager
def group_lines(status: GroupStatus) -> Iterator[Callable[[], None]]:
    """One for every tenth of the work, and more when that is slow."""
    tenth, looked_at, printed_at = -1, 0.0, 0.0

    def update() -> None:
        nonlocal tenth, looked_at, printed_at
        now = time.monotonic()
        if status.how == "starting" or now - looked_at < 0.1:
            return
        looked_at, fraction = now, status.fraction
        if tenth < 0:
            _say(f"Training {status.runs} runs of {status.title}: {status.how}")
        elif int(10 * fraction) == tenth and now - printed_at < _PERIOD:
            return
        else:
            _say(f"{fraction:4.0%}  {status.tally()}; {status.spread()}")
        tenth, printed_at = int(10 * fraction), now

    yield update


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


@contextlib.contextmanager
def group_dashboard(status: GroupStatus) -> Iterator[Callable[[], None]]:
    from rich.text import Text  # which takes a while to load

    from puffer_train.report.dashboard import ACCENT, FAINT, LABEL, TITLE, VALUE, WARM
    from puffer_train.report.terminal import LivePicture

    def picture(width: int, height: int) -> Any:
        fraction = status.fraction
        filled = round(_BAR * fraction)
        bar = ("━" * filled, ACCENT), ("━" * (_BAR - filled), FAINT), f" {fraction:.0%}"
        lines = [Text(printable(status.title), TITLE), Text(status.how, LABEL), Text.assemble(*bar)]
        lines += [Text(status.tally()), Text(status.spread(), VALUE)]
        for ended in status.failures()[-_FAILURES_SHOWN:]:
            lines.append(Text(printable(f"{ended.name}: {ended.failure}".partition("\n")[0]), WARM))
        lines.append(Text("Ctrl-C saves and stops", FAINT))
        return Text("\n", no_wrap=True, overflow="ellipsis").join(lines[: max(1, height - 1)])

    with contextlib.closing(LivePicture(picture)):
        yield lambda: None
