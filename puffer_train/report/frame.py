"""One picture of the dashboard.

It is laid out by hand in rich's segments: a Table of the same figures takes ten times as long,
and training waits for the interpreter meanwhile. Names go in as plain text, never as markup.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment, Segments
from rich.style import Style

from puffer_train.report.progress import LEARNING, Progress
from puffer_train.report.text import count, duration, printable, rounded, short_name, short_path
from puffer_train.report.usage import Gauge

Line = list[Segment]

# Of the 256 standard colours, and of middle brightness, to read on dark and light backgrounds.
ACCENT = Style.parse("color(38)")
TITLE = Style.parse("bold color(38)")
WARM = Style.parse("color(214)")
FAINT = Style.parse("color(240)")
LABEL = Style.parse("color(245)")
VALUE = Style.parse("bold")
_WATER = [Style.parse(f"color({number})") for number in (25, 26, 32, 38, 44)]

_MAX_WIDTH = 120
_ROWS = 7  # of figures
_FIXED_LINES = 7 + _ROWS  # all but the curve
_ROOM_BELOW = 5  # lines kept for the summary and the prompt
_BLOCKS = " ▁▂▃▄▅▆▇█"


def draw(
    progress: Progress, gauges: Sequence[Gauge], width: int, height: int, hint: str
) -> Segments:
    """The dashboard for a terminal of this size. It drops parts rather than overflow."""
    inner = max(8, min(width, _MAX_WIDTH) - 4)
    body = [_bar_line(progress, inner), _pace(progress, inner)]
    curve_rows = min(10, height - _FIXED_LINES - _ROOM_BELOW)
    body.append(_headline(progress, inner))
    if curve_rows >= 2:
        body[-1:-1] = [[]]
        body += _curve(progress, inner, curve_rows)
    body += [[], *_columns(progress, gauges, inner)]
    info = progress.info
    machine = f"{info.engine} · {info.device} · {count(info.agents)} agents"
    folder = short_path(Path(info.run_dir)) if info.run_dir else ""
    side = Segment("│", FAINT)
    lines = [
        _border("╭╮", Segment(short_name(info.env_name), TITLE), Segment(machine, WARM), inner),
        *([side, *_fit([Segment(" "), *line], inner + 1), Segment(" "), side] for line in body),
    ][: max(2, height - 2)]
    lines.append(_border("╰╯", Segment(folder, LABEL), Segment(hint, LABEL), inner))
    return Segments([segment for line in lines for segment in (*line, Segment.line())])


def _fit(line: Line, width: int) -> Line:
    return Segment.adjust_line_length(line, width)


def _clip(text: str, width: int) -> str:
    text = printable(text)
    return text if cell_len(text) <= width else set_cell_size(text, max(0, width - 1)) + "…"


def _border(corners: str, left: Segment, right: Segment, inner: int) -> Line:
    right_text = f" {printable(right.text)} " if 0 < len(right.text) < inner - 12 else ""
    room = inner - cell_len(right_text)
    left_text = f" {_clip(left.text, room - 3)} " if left.text else ""
    return [
        Segment(corners[0] + "─", FAINT),
        Segment(left_text, left.style),
        Segment("─" * (room - cell_len(left_text)), FAINT),
        Segment(right_text, right.style),
        Segment("─" + corners[1], FAINT),
    ]


def _bar(fraction: float, width: int, style: Style) -> Line:
    filled = round(max(0.0, min(1.0, fraction)) * width)
    return [Segment("━" * filled, style), Segment("─" * (width - filled), FAINT)]


def _bar_line(progress: Progress, width: int) -> Line:
    percent = Segment(f"{int(progress.fraction * 100):4}%", VALUE)
    return [*_bar(progress.fraction, width - 5, ACCENT), percent]


def _pace(progress: Progress, width: int) -> Line:
    parts = [
        (count(progress.steps_per_second), " steps/s"),
        (count(progress.step), f" of {count(progress.info.total_steps)} steps"),
        (duration(progress.seconds), " so far" if progress.fraction < 1 else " in all"),
    ]
    if progress.fraction < 1:
        parts.append((duration(progress.seconds_left), " left"))
    if sum(len(value + unit) + 4 for value, unit in parts) - 4 > width:
        del parts[2]
    return [
        s for value, unit in parts for s in (Segment(value, VALUE), Segment(f"{unit}    ", LABEL))
    ]


def _headline(progress: Progress, width: int) -> Line:
    name = progress.headline
    line = [Segment(name, TITLE), Segment(f" {rounded(progress.latest.get(name))}", VALUE)]
    weights = Segment(f"{count(progress.info.parameters)} weights", LABEL)
    gap = width - Segment.get_line_length([*line, weights])
    return [*line, Segment(" " * gap), weights] if gap > 1 else line


def _curve(progress: Progress, width: int, rows: int) -> list[Line]:
    """The headline metric as a filled area, from the first step to the last that is planned."""
    columns = max(1, width - 9)
    levels = _resample(progress, columns)
    known = [level for level in levels if level is not None]
    low, high = (min(known), max(known)) if known else (0.0, 0.0)
    top = 8 * rows
    heights = [
        0 if level is None else 1 + round((level - low) / (high - low or 1) * (top - 1))
        for level in levels
    ]
    labels = {rows - 1: rounded(high), 0: rounded(low)} if known else {}
    lines = []
    for row in reversed(range(rows)):
        area = "".join([_BLOCKS[max(0, min(8, height - 8 * row))] for height in heights])
        axis = Segment(" ┤" if row in labels else " │", FAINT)
        colour = _WATER[row * len(_WATER) // rows]
        lines.append([Segment(labels.get(row, "").rjust(7), LABEL), axis, Segment(area, colour)])
    return lines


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


def _columns(progress: Progress, gauges: Sequence[Gauge], width: int) -> list[Line]:
    how_many = max(1, min(3, (width + 3) // 24))
    each = (width + 3) // how_many - 3
    last = width - (how_many - 1) * (each + 3)
    latest = progress.latest
    phases = [Gauge(name, share, f"{share:.0%}") for name, share in progress.phases().items()]
    machine = [
        [Segment("Time", TITLE)],
        *(_gauge(phase, last, ACCENT) for phase in phases[: _ROWS - 1 - len(gauges)]),
    ]
    machine += [[Segment("Machine", TITLE)]] if len(machine) + len(gauges) < _ROWS else []
    columns = [
        _table("Environment", progress.figures(), each),
        _table("Learning", {key: latest[key] for key in LEARNING if key in latest}, each),
        [*machine, *(_gauge(gauge, last, WARM) for gauge in gauges)],
    ][:how_many]
    rows = zip(*(column + [[]] * (_ROWS - len(column)) for column in columns), strict=True)
    return [[segment for cell in row for segment in _fit(cell, each + 3)] for row in rows]


def _table(title: str, values: dict[str, float], width: int) -> list[Line]:
    lines = [[Segment(title, TITLE)]]
    for name, value in itertools.islice(values.items(), _ROWS - 1):
        text = rounded(value)
        label = _clip(name, width - len(text) - 1)
        lines.append([Segment(label, LABEL), Segment(text.rjust(width - cell_len(label)))])
    return lines


def _gauge(gauge: Gauge, width: int, style: Style) -> Line:
    label = Segment(set_cell_size(_clip(gauge.name, 7), 8), LABEL)
    return [label, *_bar(gauge.fraction, width - 15, style), Segment(gauge.text.rjust(7))]
