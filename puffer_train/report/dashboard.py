"""The live dashboard in a terminal."""

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

from rich.console import Console, RenderableType
from rich.text import Text

from puffer_train.report import frame
from puffer_train.report.base import RunInfo
from puffer_train.report.capture import Capture
from puffer_train.report.progress import Progress
from puffer_train.report.text import printable
from puffer_train.report.usage import Usage

_PERIOD = 0.25  # seconds between pictures, at least
_BUDGET = 0.005  # the share of the time that drawing may take
_HOME, _ERASE_BELOW = "\x1b[H", "\x1b[J"
_COLOUR_CODE = re.compile(r"(\x1b\[[0-9;]*m)")


def terminal_can_show_it() -> bool:
    return (
        os.name == "posix"
        and os.isatty(2)
        and sys.stderr.isatty()
        and os.environ.get("TERM", "dumb") not in ("dumb", "unknown")
        and sys.stderr.encoding.lower().replace("-", "") == "utf8"
    )


class Dashboard:
    """Draws on standard error from a thread of its own. Other output appears above it."""

    def __init__(self) -> None:
        self._progress: Progress | None = None
        self._usage: Usage | None = None
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._closes_at_finish = False
        self._hint: str | None = None  # None while nothing is being drawn
        self._rows = 0  # of the picture on the screen, which lie just above the cursor

    def open(self) -> None:
        """Take the terminal until `close`. Otherwise it is taken from `start` to `finish`."""
        if self._thread:
            return
        self._file = os.fdopen(os.dup(2), "w", encoding="utf-8", errors="backslashreplace")
        self._size = self._measure()
        self._console = Console(file=self._file)
        self._capture = Capture()
        self._closing.clear()
        self._thread = threading.Thread(target=self._loop, name="dashboard", daemon=True)
        self._hint, self._progress = "", None
        self._thread.start()

    def start(self, info: RunInfo) -> None:
        self._closes_at_finish = self._thread is None
        self.open()
        with self._lock:
            self._progress, self._usage = Progress(info), Usage(info.device)
            self._hint = "Ctrl-C saves and stops"

    def report(self, metrics: Mapping[str, Any]) -> None:
        if self._progress:
            self._progress.add(metrics)

    def finish(self, summary: Mapping[str, Any]) -> None:
        done = self._progress is not None and self._progress.fraction == 1
        self._end_drawing("done" if done else "stopped")
        if self._closes_at_finish:
            self.close()

    def close(self) -> None:
        if not self._thread:
            return
        self._closing.set()
        self._thread.join()
        self._thread = None
        try:
            self._end_drawing("stopped")
        finally:
            rest = self._capture.close()
        with contextlib.suppress(OSError), self._file:
            self._file.write(_harmless(rest))

    def _end_drawing(self, hint: str) -> None:
        """Leave the last picture on the screen, if a run was started."""
        with self._lock, contextlib.suppress(OSError):
            self._hint = hint if self._progress and self._hint is not None else None
            self._draw()
            self._hint, self._rows = None, 0

    def _loop(self) -> None:
        pause = _PERIOD
        with contextlib.suppress(OSError):  # training goes on without its terminal
            while not self._closing.wait(pause):
                began = time.thread_time()
                with self._lock:
                    self._draw()
                pause = min(2.0, max(_PERIOD, (time.thread_time() - began) / _BUDGET))

    def _draw(self) -> None:
        """Paints over the last picture. rich's Live erases it first, which flickers."""
        printed = _harmless(self._capture.read_lines())
        size = self._measure()
        self._console.size = size
        with self._console.capture() as capture:
            if self._hint is not None:
                self._console.print(self._picture(size, self._hint))
        picture = capture.get()
        rows = picture.count("\n")
        move = f"\r\x1b[{self._rows}A" if self._rows else ""
        if self._rows and size != self._size:
            move = _HOME + _ERASE_BELOW  # terminals differ in how they wrap the old picture
        elif self._rows and (printed or rows != self._rows):
            move += _ERASE_BELOW
        self._file.write(move + printed + picture + (_ERASE_BELOW if picture else ""))
        self._file.flush()
        self._size, self._rows = size, rows

    def _picture(self, size: tuple[int, int], hint: str) -> RenderableType:
        if self._progress is None or self._usage is None:
            return Text(f"Starting{'.' * (int(time.monotonic() * 2) % 4):3}", style=frame.LABEL)
        return frame.draw(self._progress, self._usage.read(), *size, hint)

    def _measure(self) -> tuple[int, int]:
        columns, lines = os.get_terminal_size(self._file.fileno())
        return columns or 80, lines or 24


def _harmless(printed: str) -> str:
    """Others' output keeps its colours, but may not move the cursor."""
    printed = re.sub(r"(?m)^[^\n]*\r(?=[^\r\n])", "", printed).replace("\r", "")
    parts = _COLOUR_CODE.split(printed)
    parts[::2] = [printable(part, keep_lines=True) for part in parts[::2]]
    return "".join(parts) + ("\x1b[0m" if len(parts) > 1 else "")
