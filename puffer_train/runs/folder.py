"""A run folder: config.ini, metrics.jsonl and checkpoints/, written by one process at a time."""

import contextlib
import itertools
import json
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from puffer_train.core.atomic import PARTIAL_SUFFIX, write_atomically
from puffer_train.runs.checkpoint import (
    Checkpoint,
    DamagedCheckpointError,
    read_checkpoint,
    write_checkpoint,
)
from puffer_train.core.errors import PufferError, RunError, UsageError
from puffer_train.core.notes import note

CONFIG = "config.ini"
METRICS = "metrics.jsonl"
CHECKPOINTS = "checkpoints"
_LOCK = ".lock"
_CHECKPOINT_NAME = re.compile(r"step-(\d+)\.safetensors")


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """A run's checkpoint files by step, oldest first."""
    matches = (
        (_CHECKPOINT_NAME.fullmatch(path.name), path) for path in (folder / CHECKPOINTS).glob("*")
    )
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def newest_checkpoint(folder: Path) -> tuple[Path, Checkpoint] | None:
    """The newest whole checkpoint, or None if the run has not saved one yet."""
    damaged: list[str] = []
    for path in reversed(list_checkpoints(folder).values()):
        try:
            checkpoint = read_checkpoint(path)
        except DamagedCheckpointError as error:
            damaged.append(str(error))
            continue
        except UsageError:
            if path.exists() or path.is_symlink():
                raise
            return newest_checkpoint(folder)  # the live run has just pruned it for a newer one
        for message in damaged:
            note(f"{message} Falling back to {path.name}.")
        return path, checkpoint
    if damaged:
        raise UsageError("\n".join([f"{folder} has no whole checkpoint.", *damaged]))
    return None


class RunFolder:
    """The writing side. The lock is the operating system's, so it ends with the process."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._lock = filelock.FileLock(self.path / _LOCK, thread_local=False)
        self.lock()

    @classmethod
    def create(cls, chosen: str | Path | None, environment: str) -> "RunFolder":
        """Claim `chosen`, or a new runs/ENV-DATE-TIME."""
        path = Path("runs") if chosen is None else Path(chosen).expanduser()
        with _writing(path, UsageError):
            path.mkdir(parents=True, exist_ok=True)
            if chosen is None:
                path = _new_subfolder(path, environment)
        folder = cls(path)
        if any((path / name).exists() for name in (CONFIG, METRICS)) or list_checkpoints(path):
            folder.unlock()
            raise UsageError(
                f"{path} already holds a run. Continue it with --resume, or choose another "
                "--run-dir."
            )
        return folder

    def lock(self) -> None:
        if self._lock.is_locked:
            return
        with _writing(self.path, UsageError):
            try:
                self._lock.acquire(blocking=False)
            except filelock.Timeout:
                raise UsageError(
                    f"{self.path} is in use by a run that is still going. Stop that run (in "
                    "Python, close its Trainer), or choose another --run-dir."
                ) from None

    def unlock(self) -> None:
        self._lock.release()

    def begin(self, config_text: str, step: int) -> None:
        """Get ready to record from `step` on, and forget what an earlier sitting did after it."""
        with _writing(self.path, UsageError):
            write_atomically(self.path / CONFIG, config_text.encode())
            (self.path / CHECKPOINTS).mkdir(exist_ok=True)
            for pattern in (f".*{PARTIAL_SUFFIX}", f"{CHECKPOINTS}/.*{PARTIAL_SUFFIX}"):
                for leftover in self.path.glob(pattern):
                    leftover.unlink()
            # Only damaged files are newer than the one resumed from. Left under their names they
            # would outlive whole ones in `save`.
            for saved_step, path in list_checkpoints(self.path).items():
                if saved_step > step:
                    path.replace(path.with_suffix(".damaged"))
            with (self.path / METRICS).open("ab+") as file:
                file.seek(0)
                read = kept = 0
                for line in file:
                    read += len(line)
                    kept = read if _is_report_until(line, step) else kept
                file.truncate(kept)

    def append_metrics(self, reports: Sequence[Mapping[str, Any]]) -> None:
        text = "".join(json.dumps(report, allow_nan=False) + "\n" for report in reports)
        path = self.path / METRICS
        with _writing(path, RunError):
            size = path.stat().st_size if path.exists() else 0
            try:
                with path.open("ab") as file:
                    file.write(text.encode())
            except OSError:
                with contextlib.suppress(OSError):
                    os.truncate(path, size)  # a full disk may have taken half a line
                raise

    def save(self, checkpoint: Checkpoint, keep: int | None) -> Path:
        """Write a checkpoint, and only then delete all but the newest `keep`."""
        path = self.path / CHECKPOINTS / f"step-{checkpoint.step}.safetensors"
        write_checkpoint(path, checkpoint)
        if keep:
            with _writing(path.parent, RunError):
                for old in list(list_checkpoints(self.path).values())[:-keep]:
                    old.unlink(missing_ok=True)
        return path


def folder_stem(environment: str) -> str:
    """An environment's name, made fit for a folder's."""
    words = re.findall(r"[\w.-]+", re.split(r"[/\\]", environment)[-1])
    return "-".join(words)[:48].lstrip(".-") or "run"


def _new_subfolder(parent: Path, environment: str) -> Path:
    stem = f"{folder_stem(environment)}-{time.strftime('%Y%m%d-%H%M%S')}"
    path = parent / stem
    for attempt in itertools.count(2):
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
        path = parent / f"{stem}-{attempt}"
    return path


def _is_report_until(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and bool(json.loads(line)["step"] <= step)
    except (ValueError, KeyError, TypeError):
        return False


@contextlib.contextmanager
def _writing(path: Path, failure: type[PufferError]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise failure(
            f"Cannot write to {path}: {error.strerror or error}. Make room, restore write access "
            "or choose another --run-dir. Checkpoints saved earlier are whole."
        ) from error
