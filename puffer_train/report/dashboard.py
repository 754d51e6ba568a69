"""The dashboard, in a terminal and in a notebook. Names go in as plain text, never as markup."""

import contextlib
import dataclasses
import io
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from puffer_train.report.base import RunInfo
from puffer_train.report.progress import LEARNING, Progress
from puffer_train.report.terminal import LivePicture, Picture
from puffer_train.report.text import count, duration, printable, rounded, short_name, short_path
from puffer_train.report.usage import Gauge, Usage

# Of the 256 standard colours, and of middle brightness, to read on dark and light backgrounds.
ACCENT, WARM, FAINT, LABEL = "color(38)", "color(214)", "color(240)", "color(245)"
TITLE, VALUE = f"bold {ACCENT}", "bold"
_WATER = [f"color({number})" for number in (25, 26, 32, 38, 44)]

_MAX_WIDTH = 120
_ROWS = 6  # of metrics, below their heading
_FIXED_LINES = 8 + _ROWS  # all but the curve
_ROOM_BELOW = 5  # lines kept for the summary and the prompt
_BLOCKS = " ▁▂▃▄▅▆▇█"
_HTML = '<pre style="font-family:Menlo,Consolas,monospace;line-height:1.15">{code}</pre>'


class Dashboard:
    def __init__(self) -> None:
        self._live: LivePicture | None = None
        self._under_way = False
        self._here = os.curdir
        with contextlib.suppress(OSError):
            self._here = str(Path.cwd())  # an environment may call os.chdir

    def open(self) -> LivePicture:
        """Take the terminal until `close`. Otherwise it is taken from `start` to `finish`."""
        self._live = self._live or LivePicture(
            lambda *_: Text(f"Starting{'.' * (int(time.monotonic() * 2) % 4)}", LABEL)
        )
        return self._live

    def start(self, info: RunInfo) -> None:
        if info.run_dir:
            info = dataclasses.replace(info, run_dir=Path(short_path(info.run_dir, self._here)))
        self._closes_at_finish, self._under_way = self._live is None, True
        self._progress, self._usage = Progress(info), Usage(info.device)
        self.open().picture = self._picture("Ctrl-C saves and stops")

    def report(self, metrics: Mapping[str, Any]) -> None:
        self._progress.add(metrics)

    def finish(self, summary: Mapping[str, Any]) -> None:
        self._leave()
        if self._closes_at_finish:
            self.close()

    def close(self) -> None:
        try:
            self._leave()
        finally:
            if self._live:
                self._live.close()
                self._live = None

    def _leave(self) -> None:
        if self._live and self._under_way:
            self._under_way = False
            self._live.leave(self._picture(self._progress.outcome))

    def _picture(self, hint: str) -> Picture:
        return lambda width, height: draw(self._progress, self._usage.read(), width, height, hint)


class NotebookDashboard:
    """One output, updated in place, in the cell that starts or continues the run."""

    def start(self, info: RunInfo) -> None:
        from IPython.display import display

        self._progress, self._usage = Progress(info), Usage(info.device)
        self._output = display(self._picture("starting"), raw=True, display_id=True)

    def report(self, metrics: Mapping[str, Any]) -> None:
        self._progress.add(metrics)
        if time.monotonic() - self._drawn_at >= 1:
            self._output.update(self._picture("an interrupt saves and stops"), raw=True)

    def finish(self, summary: Mapping[str, Any]) -> None:
        self._output.update(self._picture(self._progress.outcome), raw=True)

    def close(self) -> None:
        pass

    def _picture(self, hint: str) -> dict[str, str]:
        self._drawn_at = time.monotonic()
        console = Console(file=io.StringIO(), record=True, width=88, force_jupyter=False)
        console.print(draw(self._progress, self._usage.read(), console.width, 27, hint))
        return {
            "text/plain": console.export_text(clear=False),
            "text/html": console.export_html(inline_styles=True, code_format=_HTML),
        }


def draw(progress: Progress, gauges: Sequence[Gauge], width: int, height: int, hint: str) -> Panel:
    """The dashboard for a terminal of this size. It drops parts rather than overflow."""
    info, inner = progress.info, max(8, min(width, _MAX_WIDTH) - 4)
    name, percent = progress.headline, Text(f"{int(progress.fraction * 100):3}%", VALUE)
    scores = Text.assemble((name, TITLE), (f" {rounded(progress.latest.get(name))}", VALUE))
    for label, key in (("   eval_return", "eval_return"), (" best", "best_eval_return")):
        if key in progress.latest:
            scores.append(label, TITLE if key == "eval_return" else LABEL)
            scores.append(f" {rounded(progress.latest[key])}", VALUE)
    headline = _ends(scores, Text(f"{count(info.parameters)} weights", LABEL), inner)
    curve_rows = min(10, height - _FIXED_LINES - _ROOM_BELOW)
    curve = (
        [Text(), headline, _curve(progress, inner, curve_rows)] if curve_rows > 1 else [headline]
    )
    body = Group(
        _grid([(_bar(progress.fraction, ACCENT), percent)], Column(ratio=1), Column()),
        _pace(progress, inner),
        *curve,
        Text(),
        _columns(progress, gauges, inner),
    )
    machine = Text(
        f"{info.engine} · {info.device} · {info.precision} · {count(info.agents)} agents", WARM
    )
    foot = Text(hint, LABEL)
    if info.run_dir:
        foot = _ends(_text([short_path(Path(info.run_dir))], LABEL), foot, inner - 2, "─")
    return Panel(
        body,
        title=_ends(_text([short_name(info.env_name)], TITLE), machine, inner - 2, "─"),
        subtitle=foot,
        title_align="left",
        subtitle_align="right",
        border_style=FAINT,
        width=inner + 4,
        height=max(2, height - 1) if height < _FIXED_LINES else None,
    )


def _text(lines: Sequence[str], style: str = "") -> Text:
    return Text("\n".join(map(printable, lines)), style, no_wrap=True, overflow="ellipsis")


def _ends(left: Text, right: Text, width: int, fill: str = " ") -> Text:
    """One line with a text at each end. The left is shortened first, then the right dropped."""
    if right.cell_len + 12 > width:
        right = Text()
    left.truncate(width - right.cell_len - 3 * bool(right), overflow="ellipsis")
    gap = fill * (width - left.cell_len - right.cell_len - 2)
    parts = (left, " ", (gap, FAINT), " ", right) if right else (left,)
    return Text.assemble(*parts, no_wrap=True)


def _grid(rows: Sequence[Sequence[RenderableType]], *columns: Column, gap: int = 1) -> Table:
    table = Table.grid(*columns, padding=(0, gap), expand=True)
    for row in rows:
        table.add_row(*row)
    return table


def _bar(fraction: float, style: str) -> ProgressBar:
    return ProgressBar(1, fraction, style=FAINT, complete_style=style, finished_style=style)


def _pace(progress: Progress, width: int) -> Text:
    parts = [
        (count(progress.steps_per_second), " steps/s"),
        (count(progress.step), f" of {count(progress.info.total_steps)} steps"),
        (duration(progress.seconds), " so far" if progress.outcome == "stopped" else " in all"),
    ]
    if progress.outcome == "stopped":
        parts.append((duration(progress.seconds_left), " left"))
    if sum(len(value + unit) + 4 for value, unit in parts) - 4 > width:
        del parts[2]
    texts = (Text.assemble((value, VALUE), (unit, LABEL)) for value, unit in parts)
    return Text("    ", no_wrap=True).join(texts)


def _curve(progress: Progress, width: int, rows: int) -> Text:
    """The headline metric as a filled area, from the first step to the last that is planned."""
    levels = _resample(progress, max(1, width - 9))
    known = [level for level in levels if level is not None]
    low, high = (min(known), max(known)) if known else (0.0, 0.0)
    heights = [
        0 if level is None else 1 + round((level - low) / (high - low or 1) * (8 * rows - 1))
        for level in levels
    ]
    labels = {rows - 1: rounded(high), 0: rounded(low)} if known else {}
    lines = []
    for row in reversed(range(rows)):
        area = "".join([_BLOCKS[max(0, min(8, height - 8 * row))] for height in heights])
        label, axis = labels.get(row, "").rjust(7), " ┤" if row in labels else " │"
        colour = _WATER[row * len(_WATER) // rows]
        lines.append(Text.assemble((label, LABEL), (axis, FAINT), (area, colour)))
    return Text("\n", no_wrap=True, overflow="crop").join(lines)


def _resample(progress: Progress, columns: int) -> list[float | None]:
    """The mean of the reports in each column; an empty column repeats the one before."""
    first = progress.info.first_step
    span = max(1, progress.info.total_steps - first)
    buckets: dict[int, list[float]] = {}
    for step, value in list(progress.curves[progress.headline]):
        column = min(columns - 1, int((step - first) / span * columns))
        buckets.setdefault(column, []).append(value)
    levels: list[float | None] = []
    level = None
    for column in range(max(buckets, default=-1) + 1):
        if values := buckets.get(column):
            level = sum(value / len(values) for value in values)
        levels.append(level)
    return levels


def _columns(progress: Progress, gauges: Sequence[Gauge], width: int) -> Table:
    latest = progress.latest
    phases = [Gauge(name, share, f"{share:.0%}") for name, share in progress.phases().items()]
    machine: list[RenderableType] = [
        _heading("Time"),
        _gauges(phases[: _ROWS - len(gauges)], ACCENT),
    ]
    machine += [_heading("Machine")] if len(phases) + len(gauges) < _ROWS else []
    cells = [
        _metrics("Environment", progress.environment_metrics()),
        _metrics("Learning", {key: latest[key] for key in LEARNING if key in latest}),
        Group(*machine, _gauges(gauges, WARM)),
    ][: max(1, (width + 3) // 24)]
    return _grid([cells], *(Column(ratio=1) for _ in cells), gap=3)


def _heading(title: str) -> Text:
    return _text([title], TITLE)


def _metrics(title: str, values: Mapping[str, float]) -> Group:
    """Each column is one cell of several lines, which rich lays out in half the time."""
    names = [*values, *[""] * _ROWS][:_ROWS]
    numbers = [rounded(values[name]) for name in names if name in values]
    row = _text(names, LABEL), _text(numbers)
    return Group(_heading(title), _grid([row], Column(ratio=1), Column(justify="right")))


def _gauges(gauges: Sequence[Gauge], style: str) -> Table:
    rows = [(_text([g.name], LABEL), _bar(g.fraction, style), _text([g.text])) for g in gauges]
    return _grid(rows, Column(width=7), Column(ratio=1), Column(width=6, justify="right"))
