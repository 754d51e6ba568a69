"""Numbers and names, written for people."""

import contextlib
import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, keep_lines: bool = False) -> str:
    """`text` with its control characters spelt out, so that a terminal shows and does not obey."""
    kept = "\n\t" if keep_lines else ""
    return _CONTROLS.sub(lambda m: m[0] if m[0] in kept else ascii(m[0])[1:-1], text)


def count(value: float | None) -> str:
    """1234567 as 1.23M."""
    if value is None or not math.isfinite(value):
        return "-"
    for unit in ("", "k", "M", "B"):
        if abs(value) < 999.5:
            return f"{value:.3g}{unit}"
        value /= 1000
    return f"{value:.3g}T"


def rounded(value: object) -> str:
    """A metric in about four digits."""
    if not isinstance(value, int | float) or not math.isfinite(value):
        return "-"
    if 9999.5 <= abs(value) < 1e15:
        return count(value)
    if value == 0 or abs(value) >= 0.1:
        return f"{value:.4g}"
    return f"{value:.4f}" if abs(value) >= 1e-3 else f"{value:.1e}"


def duration(seconds: float | None) -> str:
    if seconds is None or not math.isfinite(seconds):
        return "-"
    if seconds < 59.5:
        return f"{seconds:.{2 if seconds < 1 else 1 if seconds < 9.95 else 0}f}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"


def short_path(path: Path, start: str = os.curdir) -> str:
    """From the folder `start`, where it lies within that."""
    with contextlib.suppress(ValueError, OSError):
        return str(path.relative_to(Path(start).absolute()))
    return str(path)


def shell_path(path: str) -> str:
    """For a command that the user may paste."""
    return printable(shlex.quote(short_path(Path(path))))


def short_name(env_name: str) -> str:
    """An environment's name without the folder of its file."""
    return Path(env_name).name if Path(env_name).is_absolute() else env_name


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [printable("  ".join(map(str.rjust, row, widths))) for row in rows]


def listing(values: Mapping[str, object], indent: str = "") -> str:
    """A line for each name, with the values in one column."""
    width = max(map(len, values), default=0)
    texts = {name: rounded(v) if isinstance(v, float) else v for name, v in values.items()}
    return "\n".join(printable(f"{indent}{name:{width}}  {text}") for name, text in texts.items())
