"""Optuna's journal file, written so that a process may be killed at any moment.

Optuna's own backend leaves a lock behind that blocks others for 30 s, cannot read on past a
half-written line, and syncs the disk for every parameter of every trial.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock
from optuna.storages.journal import BaseJournalBackend

from puffer_train.core.errors import RunError, UsageError


class Journal(BaseJournalBackend):
    """Use it only within `transaction`."""

    def __init__(self, path: Path, lock: filelock.BaseFileLock) -> None:
        self._path, self._lock = path, lock
        self._logs: list[dict[str, Any]] = []
        self._unwritten: list[str] = []
        self._known_bytes = 0

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return self._logs[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        lines = [json.dumps(log, separators=(",", ":")) + "\n" for log in logs]
        self._unwritten += lines
        self._logs += map(json.loads, lines)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Keep other processes out. After an exception nothing is written: open it anew."""
        try:
            with self._lock.acquire(poll_interval=0.002), self._path.open("ab+") as file:
                self._catch_up(file)
                yield
                self._known_bytes += file.write("".join(self._unwritten).encode())
                self._unwritten.clear()
        except OSError as error:
            raise RunError(
                f"Cannot write to {self._path}: {error.strerror or error}. Make room or restore "
                "write access, and run the command again. The trials so far are kept."
            ) from error

    def _catch_up(self, file: BinaryIO) -> None:
        file.seek(self._known_bytes)
        *lines, torn = file.read().split(b"\n")
        for line in lines:
            self._logs.append(self._parse(line))
            self._known_bytes += len(line) + 1
        if torn:
            file.truncate(self._known_bytes)

    def _parse(self, line: bytes) -> dict[str, Any]:
        with contextlib.suppress(ValueError):
            if isinstance(log := json.loads(line), dict) and "op_code" in log:
                return log
        raise UsageError(
            f"{self._path}:{len(self._logs) + 1} is damaged. Delete that line and all after it to "
            "keep the earlier trials, or choose another --run-dir."
        )
