"""Standard streams that cannot fail a process: its work goes on whether or not anyone reads."""

import errno
import io
import os
import select
import sys
from typing import Any

from puffer_train.core.notes import note

_MODES = {"stdin": "r", "stdout": "w", "stderr": "w"}


class _Outlet(io.FileIO):
    """Drops what cannot be written."""

    _has_failed = False

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            is_news, self._has_failed = not self._has_failed, True
            if is_news and self.fileno() == 1 and error.errno != errno.EPIPE:
                note(f"Standard output cannot be written, so it is incomplete: {error.strerror}.")
            return len(data)


def protect_standard_streams() -> None:
    """Call it first in a process of our own, before it opens any file."""
    for number, (name, mode) in enumerate(_MODES.items()):
        stream = getattr(sys, name)
        if stream is None or (mode == "w" and _reader_has_gone(number)):
            # Child processes get this too, and no file can take a closed stream's number.
            null = os.open(os.devnull, os.O_RDWR)
            if null != number:
                os.dup2(null, number)
                os.close(null)
            os.set_inheritable(number, True)
        if stream is None:
            stream = os.fdopen(number, mode, closefd=False)
            setattr(sys, f"__{name}__", stream)
        if mode == "w":
            outlet = _Outlet(number, mode, closefd=False)
            stream = io.TextIOWrapper(
                outlet if stream.write_through else io.BufferedWriter(outlet),
                stream.encoding,
                errors="backslashreplace",  # a name that the encoding lacks
                line_buffering=stream.line_buffering,
                write_through=stream.write_through,
            )
        setattr(sys, name, stream)


def _reader_has_gone(number: int) -> bool:
    poll = select.poll()
    poll.register(number, select.POLLERR)
    return bool(poll.poll(0))
