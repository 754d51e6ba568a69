"""Keeps a live picture at the foot of the terminal, below what anything else prints."""

import codecs
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.segment import Segment, Segments

from puffer_train.report.text import printable

Picture = Callable[[int, int], RenderableType]  # for a terminal of so many columns and lines

_PERIOD = 0.25  # seconds between pictures, at least
_BUDGET = 0.008  # the share of the time that drawing may take
_COLOUR_CODE = re.compile(r"(\x1b\[[0-9;]*m)")
_MAX_FILE_BYTES = 64 << 20
_MAX_LINE = 10_000
# Waits for this process to end or to close it, then prints what was not read: after a crash in
# native code, that is the reason. Its standard error is the file, at the reader's position.
_LAST_WORDS = 'trap "" INT TERM; read -r _; exec cat <&2'


class LivePicture:
    """Draws on standard error, from a thread of its own, until it is closed."""

    def __init__(self, picture: Picture) -> None:
        self.picture: Picture | None = picture
        self._file = os.fdopen(os.dup(2), "w", encoding="utf-8", errors="backslashreplace")
        self._console = Console(file=self._file, force_terminal=True, force_interactive=True)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._console.size = self._size()
        self._live.start()
        self._console.show_cursor()  # or a crash would leave the shell without one
        self._capture = _Capture()
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._loop, name="dashboard", daemon=True)
        self._thread.start()

    def leave(self, last: Picture) -> None:
        """Print one for good, in the live one's place."""
        with self._lock, contextlib.suppress(OSError):
            self.picture = None
            self._draw(self._capture.read_lines())
            self._console.print(last(*self._size()))

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self.picture, rest = None, self._capture.close()
        with contextlib.suppress(OSError), self._file:
            self._draw(rest)
            self._live.stop()

    def _loop(self) -> None:
        pause = _PERIOD
        with contextlib.suppress(OSError):  # training goes on without its terminal
            while not self._closing.wait(pause):
                began = time.thread_time()
                with self._lock:
                    self._draw(self._capture.read_lines())
                pause = min(2.0, max(_PERIOD, (time.thread_time() - began) / _BUDGET))

    def _draw(self, printed: str) -> None:
        size, picture = self._size(), self.picture
        with self._console:  # in one write, so that no half-drawn screen is seen
            if size != self._console.size:
                self._console.size = size
                self._console.clear()  # terminals differ in how they wrap the old picture
            # The empty line is the cursor's, for an echoed ^C or a crash's last words.
            self._live.update(Group(picture(*size), "") if picture else "", refresh=True)
            if printed:
                self._console.print(Segments([Segment(_harmless(printed))]), crop=False)

    def _size(self) -> tuple[int, int]:
        columns, lines = os.get_terminal_size(self._file.fileno())
        return columns or 80, lines or 24


def _harmless(printed: str) -> str:
    """Others' output keeps its colours, but may not move the cursor."""
    printed = re.sub(r"(?m)^[^\n]*\r(?=[^\r\n])", "", printed).replace("\r", "")
    parts = _COLOUR_CODE.split(printed)
    parts[::2] = [printable(part, keep_lines=True) for part in parts[::2]]
    return "".join(parts) + ("\x1b[0m" if len(parts) > 1 else "")


class _Capture:
    """Diverts standard error, and standard output if it goes to a terminal.

    rich diverts only Python's streams, which C libraries and workers do not use. The output goes
    to a file and not a pipe: a C library that fills a pipe while it holds the interpreter's lock
    would wait for ever for the thread that empties it.
    """

    def __init__(self) -> None:
        _flush()
        self._saved = {number: os.dup(number) for number in (1, 2) if os.isatty(number)}
        self._reader, path = tempfile.mkstemp(prefix="puffer-output-")
        writer = os.open(path, os.O_WRONLY | os.O_APPEND)
        os.unlink(path)  # noqa: PTH108
        self._watcher = subprocess.Popen(
            ["/bin/sh", "-c", _LAST_WORDS], stdin=subprocess.PIPE, stdout=2, stderr=self._reader
        )
        for number in self._saved:
            os.dup2(writer, number)
        os.close(writer)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._partial = ""

    def read_lines(self) -> str:
        """The whole lines that were written since the last call."""
        written = os.read(self._reader, os.fstat(self._reader).st_size)
        if os.lseek(self._reader, 0, os.SEEK_CUR) > _MAX_FILE_BYTES:
            os.ftruncate(self._reader, 0)
            os.lseek(self._reader, 0, os.SEEK_SET)
        text = self._partial + self._decoder.decode(written)
        lines, newline, self._partial = text.rpartition("\n")
        if len(self._partial) > _MAX_LINE:
            lines, newline, self._partial = text, "\n", ""
        return lines + newline

    def close(self) -> str:
        """Give the terminal back, and return what is left."""
        _flush()
        for number, saved in self._saved.items():
            os.dup2(saved, number)
            os.close(saved)
        rest = self.read_lines()
        rest += self._partial and self._partial + "\n"
        self._watcher.communicate()
        os.close(self._reader)
        return rest


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
