"""Takes over what this process and its children write to the terminal.

The output goes to a file and not a pipe: a C library that fills a pipe while it holds the
interpreter's lock would wait for ever for the thread that empties it.
"""

import codecs
import contextlib
import os
import subprocess
import sys
import tempfile

_MAX_FILE_BYTES = 64 << 20
_MAX_LINE = 10_000
# Waits for this process to end or to close it, then prints what was not read: after a crash in
# native code, that is the reason. Its standard error is the file, at the reader's position.
_LAST_WORDS = 'trap "" INT TERM; read -r _; exec cat <&2'


class Capture:
    """Diverts standard error, and standard output if it goes to a terminal."""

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
        chunks = []
        while chunk := os.read(self._reader, 1 << 20):
            chunks.append(chunk)
            if len(chunk) < 1 << 20:
                break
        if os.lseek(self._reader, 0, os.SEEK_CUR) > _MAX_FILE_BYTES:
            os.ftruncate(self._reader, 0)
            os.lseek(self._reader, 0, os.SEEK_SET)
        text = self._partial + self._decoder.decode(b"".join(chunks))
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
