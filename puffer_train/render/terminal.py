"""Frames as coloured text, two pixels to a character."""

import logging
import os
import re
import select
import sys
import termios
import textwrap
import time
import tty
from contextlib import suppress
from typing import Any, TextIO

import numpy as np
from PIL import Image

from puffer_train.core import notes
from puffer_train.core.errors import UsageError
from puffer_train.render import Label, LabelledFrame, Screen

_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l", "\x1b[0m\x1b[?25h\x1b[?1049l"
_CLEAR, _HOME, _CLEAR_BELOW = "\x1b[2J", "\x1b[H", "\x1b[J"
_CLEAR_LINE = "\x1b[K"
_KEY = re.compile(r"\x1b(?:\[[0-9;]*|O).|.", re.DOTALL)
_KEY_NAMES = {" ": "space", "\n": "enter", "\r": "enter", "\x1b": "escape"}
_ARROWS = {"A": "up", "B": "down", "C": "right", "D": "left"}
_REPEAT_SECONDS = 0.05  # a terminal tells of no release, but repeats a key that is held
_CUBE = np.array([0, 95, 135, 175, 215, 255])  # the levels of a 256-colour terminal


def picture(frame: np.ndarray, columns: int, lines: int, true_color: bool = True) -> str:
    """The frame, as large as fits, as lines of half blocks. Its labels become characters."""
    labels = frame.labels if isinstance(frame, LabelledFrame) else ()
    if isinstance(frame, LabelledFrame) and labels:
        frame = frame.paint_without_labels()
    height, width = frame.shape[:2]
    scale = min(columns / width, 2 * lines / height)
    size = max(1, int(width * scale)), 2 * max(1, int(height * scale / 2))
    pixels = np.array(Image.fromarray(frame).resize(size, Image.Resampling.BOX))
    ink, paper = pixels[::2], pixels[1::2]
    cells = np.full(ink.shape[:2], "▀")
    for label in labels:
        if 0 <= label.x < width and 0 <= label.y < height:
            row, span, text = _place(label, label.x / width, label.y / height, cells.shape)
            cells[row, span], ink[row, span] = list(text), label.color
    shown = []
    for row_cells, *colors in zip(
        cells.tolist(), _codes(ink, true_color), _codes(paper, true_color), strict=True
    ):
        line, last = [], None
        for cell, *pair in zip(row_cells, *colors, strict=True):
            line.append(cell if pair == last else f"\x1b[38;{pair[0]};48;{pair[1]}m{cell}")
            last = pair
        shown.append("".join(line) + "\x1b[0m")
    # What the environment prints is wiped. On a full line, that would take the last character too.
    ending = _CLEAR_LINE if size[0] < columns else ""
    below = f"\n{_CLEAR_BELOW}" if len(shown) < lines else ""
    return "\n".join(line + ending for line in shown) + below


def _place(label: Label, x: float, y: float, shape: tuple[int, ...]) -> tuple[int, slice, str]:
    """`x` and `y` are fractions of the picture. A label that would stick out is moved in."""
    rows, columns = shape
    text = "".join(one if one.isascii() and one.isprintable() else "?" for one in label.text)
    text = text[:columns]
    start = round(x * columns - label.centred * len(text) / 2)
    start = min(max(start, 0), columns - len(text))
    return int(y * rows), slice(start, start + len(text)), text


def _codes(pixels: np.ndarray, true_color: bool) -> list[list[str]]:
    if true_color:
        return [[f"2;{r};{g};{b}" for r, g, b in row] for row in pixels.tolist()]
    levels = np.abs(pixels[..., None] - _CUBE).argmin(-1)
    return [[f"5;{index}" for index in row] for row in (16 + levels @ [36, 6, 1]).tolist()]


def key_names(typed: str) -> list[str]:
    return [
        _ARROWS.get(key[-1], key) if len(key) > 1 else _KEY_NAMES.get(key, key.lower())
        for key in _KEY.findall(typed)
    ]


class TerminalScreen(Screen):
    """Plays on standard error's alternate screen until Q, and leaves the terminal as it was."""

    def __init__(self, fps: float, stream: TextIO | None = None) -> None:
        self._stream = stream or sys.stderr
        if not self._stream.isatty() or os.environ.get("TERM") == "dumb":
            raise UsageError(
                "--render terminal needs standard error to be a terminal that shows colours. "
                "Use --video FILE.mp4 instead."
            )
        super().__init__(fps)
        self._last_key, self._last_key_at = "", -_REPEAT_SECONDS
        self._true_color = os.environ.get("COLORTERM") in ("truecolor", "24bit")
        self._size: tuple[int, int] | None = None
        self._modes: list[Any] | None = None  # the terminal's own, while its keys are read
        self._held_notes: list[logging.LogRecord] = []  # they would vanish with the screen

    def held(self) -> list[str]:
        return [self._last_key] * (time.monotonic() - self._last_key_at < _REPEAT_SECONDS)

    def _show(self, frame: np.ndarray) -> None:
        columns, lines = os.get_terminal_size(self._stream.fileno())
        size = (columns or 80, lines or 24)
        caption = textwrap.wrap(self.caption.strip(), max(1, size[0] - 1))
        text = picture(frame, size[0], max(1, size[1] - len(caption)), self._true_color)
        if caption:
            text = "\n".join(
                [text.removesuffix(f"\n{_CLEAR_BELOW}"), *(_CLEAR_LINE + x for x in caption)]
            )
            text += _CLEAR_BELOW
        start = (_ENTER if self._size is None else "") + (_CLEAR if size != self._size else "")
        self._pace.wait()
        if self._size is None:
            self._take_keys()
            notes.logger.addFilter(self._hold)
        self._size = size
        self._stream.write(start + _HOME + text)
        self._stream.flush()
        keys = key_names(self._keys().decode(errors="replace"))
        if "q" in keys or keys == ["escape"]:
            self.close()
        elif keys:
            self.presses.extend(keys)
            self._last_key, self._last_key_at = keys[-1], time.monotonic()

    def _hold(self, record: logging.LogRecord) -> bool:
        self._held_notes.append(record)
        return False

    def _take_keys(self) -> None:
        """One at a time and unseen. A job in the background would be stopped for trying."""
        terminal = self._stream.fileno()
        with suppress(OSError):  # it is not this process's own terminal, so has no jobs
            if os.tcgetpgrp(terminal) != os.getpgrp():
                return
        self._modes = termios.tcgetattr(terminal)
        tty.setcbreak(terminal, termios.TCSANOW)

    def _keys(self) -> bytes:
        terminal = self._stream.fileno()
        with suppress(OSError):  # it was opened only for writing
            if self._modes is not None and select.select([terminal], [], [], 0)[0]:
                return os.read(terminal, 1024)
        return b""

    def _finish(self) -> None:
        if self._modes is not None:
            with suppress(termios.error):  # the terminal has gone
                termios.tcsetattr(self._stream.fileno(), termios.TCSANOW, self._modes)
        if self._size is not None:
            notes.logger.removeFilter(self._hold)
            self._stream.write(_LEAVE)
            self._stream.flush()
            for record in self._held_notes:
                notes.logger.handle(record)
