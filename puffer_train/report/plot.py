"""Draws runs' curves, in the terminal or to a file."""

import importlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from puffer_train.core import extras
from puffer_train.core.errors import UsageError
from puffer_train.report.curves import Curve
from puffer_train.report.text import printable, rounded

_COLOURS = ("#00afd7", "#ffaf00", "#5faf5f", "#d75f87", "#af87ff", "#d75f00", "#5f87af", "#afaf00")
_MARKS = "*o+x#@%&"  # tell curves apart where there is no colour
_BRAILLE_BITS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])  # of the dot at [row, column]
_GUTTER = 9


def print_chart(curves: Sequence[Curve], metric: str, against: str, console: Console) -> None:
    columns = max(20, min(console.width, 160) - _GUTTER - 1)
    rows = max(6, min(24, console.height - len(curves) - 6))
    left, right = _limits([curve.x for curve in curves])
    low, high = _limits([edge for curve in curves for edge in (curve.ci95_low, curve.ci95_high)])
    dotted = console.color_system is not None and not console.no_color
    dotted = dotted and console.encoding.startswith("utf")

    def dots(curve: Curve, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(row, column) of points all along the line, counted in dots: a cell has 4 by 2."""
        x = np.linspace(curve.x[0], curve.x[-1], 32 * columns)
        down = (high - np.interp(x, curve.x, values)) / (high - low) * (4 * rows - 1)
        across = (x - left) / (right - left) * (2 * columns - 1)
        return down.round().astype(int), across.round().astype(int)

    cells = [[(" ", "")] * columns for _ in range(rows)]
    for curve, colour in zip(curves, itertools.cycle(_COLOURS)):
        if len(curve.runs) > 1:
            (top, across), (bottom, _) = dots(curve, curve.ci95_high), dots(curve, curve.ci95_low)
            for first, last, column in set(zip(top // 4, bottom // 4, across // 2, strict=True)):
                for row in range(first, last + 1):
                    cells[row][column] = ("░" if dotted else ".", f"dim {colour}")
    legend = []
    for curve, colour, mark in zip(curves, itertools.cycle(_COLOURS), itertools.cycle(_MARKS)):
        down, across = dots(curve, curve.median)
        bits = np.zeros((rows, columns), int)
        np.bitwise_or.at(bits, (down // 4, across // 2), _BRAILLE_BITS[down % 4, across % 2])
        for row, column in np.argwhere(bits):
            cells[row][column] = (chr(0x2800 + bits[row, column]) if dotted else mark, colour)
        last = f"  {rounded(float(curve.median[-1]))}"
        key = (f"{'━━' if dotted else mark:>{_GUTTER}} ", colour)
        legend.append(Text.assemble(key, printable(curve.label), (last, "bold")))

    bar, tick, corner, rule = "│┤└─" if dotted else "|++-"
    console.print(Text(printable(metric), style="bold"))
    for row, line in enumerate(cells):
        labelled = row in (0, rows // 2, rows - 1)
        label = rounded(high - (high - low) * row / (rows - 1)) if labelled else ""
        axis = (f"{label:>{_GUTTER - 1}} {tick if labelled else bar}", "dim")
        console.print(Text.assemble(axis, *line), soft_wrap=True)
    console.print(Text(" " * _GUTTER + corner + rule * columns, style="dim"), soft_wrap=True)
    middle = against.center(columns - 16)
    console.print(Text(f"{'':{_GUTTER + 1}}{rounded(left):<8}{middle}{rounded(right):>8}", "dim"))
    for entry in legend:
        console.print(entry, soft_wrap=True)


def new_chart(across: str, up: str) -> tuple[Any, Any]:
    """matplotlib's `Figure`, and its axes with these labels."""
    extras.require("matplotlib", extra="plot", purpose="A plot in a file")
    picture = importlib.import_module("matplotlib.figure").Figure((8, 4.5), layout="constrained")
    axes = picture.subplots()
    axes.set(xlabel=across, ylabel=_literal(up))
    axes.xaxis.set_major_formatter(lambda value, _: rounded(float(value)))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return picture, axes


def save_chart(curves: Sequence[Curve], metric: str, against: str, path: Path) -> None:
    picture, axes = new_chart(against, metric)
    lines = []
    for curve, colour in zip(curves, itertools.cycle(_COLOURS)):
        lines += axes.plot(curve.x, curve.median, color=colour, marker="o" * (len(curve.x) == 1))
        if len(curve.runs) > 1:
            band = curve.ci95_low, curve.ci95_high
            axes.fill_between(curve.x, *band, color=colour, alpha=0.2, linewidth=0)
    axes.legend(lines, [_literal(curve.label) for curve in curves], frameon=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.savefig(path, dpi=150)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}. Choose another --out.") from error


def _limits(arrays: Sequence[np.ndarray]) -> tuple[float, float]:
    values = np.concatenate(arrays)
    low, high = float(values.min()), float(values.max())
    margin = 0.0 if high > low else abs(low) / 10 or 1.0
    return low - margin, high + margin


def _literal(text: str) -> str:
    """matplotlib reads $...$ as a formula."""
    return printable(text).replace("$", r"\$")
