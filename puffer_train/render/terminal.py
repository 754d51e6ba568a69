"""Frames as coloured text, two pixels to a character."""

import os
import sys
from typing import TextIO

import numpy as np
from PIL import Image

from puffer_train.core.errors import UsageError
from puffer_train.render import Pace, Sink

_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l", "\x1b[0m\x1b[?25h\x1b[?1049l"
_CLEAR, _HOME = "\x1b[2J", "\x1b[H"
_CUBE = np.array([0, 95, 135, 175, 215, 255])  # the levels of a 256-colour terminal


def picture(frame: np.ndarray, columns: int, lines: int, true_color: bool = True) -> str:
    """The frame, as large as fits, as lines of half blocks."""
    height, width = frame.shape[:2]
    scale = min(columns / width, 2 * lines / height)
    size = max(1, int(width * scale)), 2 * max(1, int(height * scale / 2))
    pixels = np.asarray(Image.fromarray(frame).resize(size, Image.Resampling.BOX))
    if true_color:
        colors = [[f"2;{r};{g};{b}" for r, g, b in row] for row in pixels.tolist()]
    else:
        levels = np.abs(pixels[..., None] - _CUBE).argmin(-1)
        colors = [[f"5;{index}" for index in row] for row in (16 + levels @ [36, 6, 1]).tolist()]
    text = []
    for upper, lower in zip(colors[::2], colors[1::2], strict=True):
        line, last = [], None
        for pair in zip(upper, lower, strict=True):
            line.append("▀" if pair == last else f"\x1b[38;{pair[0]};48;{pair[1]}m▀")
            last = pair
        text.append("".join(line) + "\x1b[0m")
    return "\n".join(text)


class TerminalScreen(Sink):
    """Plays on standard error's alternate screen, and leaves the terminal as it was."""

    def __init__(self, fps: float, stream: TextIO | None = None) -> None:
        self._stream = stream or sys.stderr
        if not self._stream.isatty() or os.environ.get("TERM") == "dumb":
            raise UsageError(
                "--render terminal needs standard error to be a terminal that shows colours. "
                "Use --video FILE.mp4 instead."
            )
        self._pace = Pace(fps)
        self._true_color = os.environ.get("COLORTERM") in ("truecolor", "24bit")
        self._size: tuple[int, int] | None = None

    def _show(self, frame: np.ndarray) -> None:
        columns, lines = os.get_terminal_size(self._stream.fileno())
        size = (columns or 80, lines or 24)
        text = picture(frame, *size, self._true_color)
        start = (_ENTER if self._size is None else "") + (_CLEAR if size != self._size else "")
        self._pace.wait()
        self._size = size
        self._stream.write(start + _HOME + text)
        self._stream.flush()

    def _finish(self) -> None:
        if self._size is not None:
            self._stream.write(_LEAVE)
            self._stream.flush()
