"""A run folder: config.ini, metrics.jsonl and checkpoints/, written by one process at a time."""

import contextlib
import itertools
import json
import math
import os
import re
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import filelock

from puffer_train.config import Config, recorded
from puffer_train.core.atomic import PARTIAL_SUFFIX, write_atomically
from puffer_train.core.errors import PufferError, RunError, UsageError
from puffer_train.core.notes import note
from puffer_train.runs.checkpoint import (
    Checkpoint,
    DamagedCheckpointError,
    is_kept,
    read_checkpoint,
    write_checkpoint,
)
from puffer_train.runs.group import MANIFEST

if TYPE_CHECKING:
    from concurrent.futures import Future

CONFIG = "config.ini"
METRICS = "metrics.jsonl"
DROPPED_METRICS = "metrics.dropped.jsonl"
CHECKPOINTS = "checkpoints"
BEST = f"{CHECKPOINTS}/best.safetensors"
LOCK = ".lock"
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
    """The writing side. The lock is the operating system's, so it ends with the process.

    A name can be taken from under a live run. So the run holds its metrics.jsonl open, and a folder
    is its own for as long as that very file lies in it.
    """

    def __init__(self, path: Path) -> None:
        self._lock_at(path.absolute())
        self._left_with: list[int] | None = None  # the newest checkpoint's step, while released
        self._writing_best: Future[None] | None = None

    @classmethod
    def create(cls, home: Path, chosen: str | None, environment: str) -> "RunFolder":
        """Claim a `new_folder`."""
        path = new_folder(home, chosen, environment)
        folder = cls(path)
        if (path / MANIFEST).exists():
            folder.unlock()
            raise UsageError(
                f"{path} holds a group of runs. Continue it with --resume, or choose another "
                "--run-dir."
            )
        if any((path / name).exists() for name in (CONFIG, METRICS)) or list_checkpoints(path):
            folder.unlock()
            raise UsageError(
                f"{path} already holds a run. Continue it with --resume, or choose another "
                "--run-dir."
            )
        return folder

    def unlock(self) -> None:
        self._lock.release()

    def release(self) -> None:
        """Let others resume the folder: this run has stopped."""
        if self._left_with is None:
            self._left_with = list(list_checkpoints(self.path))[-1:]
            self.unlock()

    def reclaim(self) -> None:
        if self._left_with is not None:
            self._keep_hold()
            self._lock_at(self.path)
            if list(list_checkpoints(self.path))[-1:] > self._left_with:
                self.unlock()
                raise UsageError(
                    f"Another run has gone on in {self.path} since this one stopped. "
                    "Take it up with Trainer.resume."
                )
            self._left_with = None

    def begin(self, config: Config, step: int) -> None:
        """Get ready to record from `step` on, and set aside what was recorded after it."""
        self._config, self._remarks = config, ""
        with writing(self.path, UsageError):
            self._write_config()
            (self.path / CHECKPOINTS).mkdir(exist_ok=True)
            for pattern in (f".*{PARTIAL_SUFFIX}", f"{CHECKPOINTS}/.*{PARTIAL_SUFFIX}"):
                for leftover in self.path.glob(pattern):
                    leftover.unlink()
            # Only damaged files are newer than the one resumed from. Left under their names they
            # would outlive whole ones in `save`.
            for saved_step, path in list_checkpoints(self.path).items():
                if saved_step > step:
                    path.replace(path.with_suffix(".damaged"))
            self._open_metrics()
            self._drop_reports_after(step)

    def record(self, config: Config) -> None:
        self._keep_hold()
        self._config = config
        with writing(self.path, RunError):
            self._write_config()

    def remark(self, reason: str) -> None:
        """Say in config.ini why it does not repeat the run."""
        line = recorded.remark_line(reason)
        with writing(self.path, RunError):
            self._keep_hold()
            self._remarks += line
            with (self.path / CONFIG).open("a", encoding="utf-8", errors="replace") as file:
                file.write(line)

    def append_metrics(self, reports: Sequence[Mapping[str, Any]]) -> None:
        text = "".join(json.dumps(report, allow_nan=False) + "\n" for report in reports)
        self._keep_hold()
        with writing(self.path / METRICS, RunError):
            size = os.fstat(self._metrics).st_size
            try:
                with self._metrics_file() as file:
                    file.write(text.encode())
            except OSError:
                with contextlib.suppress(OSError):
                    os.ftruncate(self._metrics, size)  # a full disk may have taken half a line
                raise

    def has(self, checkpoint: Path | None) -> bool:
        self._keep_hold()
        return checkpoint is not None and checkpoint in list_checkpoints(self.path).values()

    def save(self, checkpoint: Checkpoint, keep: int | None, edited: bool = False) -> Path:
        """Write a checkpoint, and only then delete the automatic ones but for the newest `keep`.

        Weights that the user has `edited` do not overwrite those saved at the same step.
        """
        self._keep_hold()
        path = self.path / CHECKPOINTS / f"step-{checkpoint.step}.safetensors"
        with writing(self.path, RunError):
            if not (self.path / CONFIG).exists():
                self._write_config()
            if not path.parent.exists():
                path.parent.mkdir()
                note(f"{path.parent} was deleted. It is made again, for {path.name}.")
            if edited and path.exists():
                names = (path.with_stem(f"{path.stem}-earlier-{n}") for n in itertools.count(1))
                aside = next(name for name in names if not name.exists())
                write_atomically(aside, path.read_bytes())
                note(f"The weights that were saved at this step before are now in {aside}.")
        checkpoint.kept |= is_kept(path)
        write_checkpoint(path, checkpoint)
        if keep:
            automatic = [old for old in list_checkpoints(self.path).values() if not is_kept(old)]
            with writing(path.parent, RunError):
                for old in automatic[:-keep]:
                    old.unlink(missing_ok=True)
        return path

    def save_best(self, checkpoint: Checkpoint) -> None:
        """A copy is written on another thread."""
        from concurrent.futures import ThreadPoolExecutor

        self.wait_for_best()
        self._keep_hold()
        with writing(self.path, RunError):
            (self.path / CHECKPOINTS).mkdir(exist_ok=True)
        writer = ThreadPoolExecutor(1)
        self._writing_best = writer.submit(write_checkpoint, self.path / BEST, checkpoint.copy())
        writer.shutdown(wait=False)

    def wait_for_best(self) -> None:
        """Raises what writing it raised."""
        writing, self._writing_best = self._writing_best, None
        if writing:
            writing.result()

    def read_best(self) -> Checkpoint | None:
        try:
            return read_checkpoint(self.path / BEST) if (self.path / BEST).exists() else None
        except DamagedCheckpointError as error:
            note(f"{error} The next evaluation replaces it.")
            return None

    def read_metrics(self) -> list[dict[str, Any]]:
        """The reports so far, but for lines that are none."""
        with self._metrics_file() as file:
            return [json.loads(line) for line in file if _is_report_until(line, math.inf)]

    def _lock_at(self, path: Path) -> None:
        lock = filelock.FileLock(path / LOCK, thread_local=False)
        if hasattr(self, "_lock"):
            self.unlock()
        with writing(path, UsageError):
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                raise UsageError(
                    f"{path} is in use by a run that is still going. Stop that run (in "
                    "Python, close its Trainer), or choose another --run-dir."
                ) from None
        self.path, self._lock = path, lock

    def _write_config(self) -> None:
        text = recorded.text_of(self._config, self.path) + self._remarks
        write_atomically(self.path / CONFIG, text.encode(errors="replace"))

    def _open_metrics(self) -> None:
        self._metrics = os.open(self.path / METRICS, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, self._metrics).atexit = False

    def _metrics_file(self) -> BinaryIO:
        file = os.fdopen(self._metrics, "ab+", closefd=False)
        file.seek(0)
        return file

    def _drop_reports_after(self, step: int) -> None:
        with self._metrics_file() as file:
            lines = file.readlines()
            kept = max((n for n, x in enumerate(lines, 1) if _is_report_until(x, step)), default=0)
            if dropped := [line for line in lines[kept:] if line.endswith(b"\n")]:
                with (self.path / DROPPED_METRICS).open("ab") as aside:
                    aside.writelines(dropped)
                note(
                    f"The {len(dropped)} reports after step {step:,} are now in {DROPPED_METRICS}."
                )
            file.truncate(sum(map(len, lines[:kept])))

    def _is_own(self, folder: Path) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat((folder / METRICS).stat(), os.fstat(self._metrics))
        return False

    def _keep_hold(self) -> None:
        """Follow the folder if it was renamed, and make another if it was deleted."""
        old = self.path
        if self._is_own(old):
            return
        renamed = Path(f"/proc/self/fd/{self._metrics}").resolve().parent
        if self._is_own(renamed):
            self._lock_at(renamed)
            note(f"{old} has been renamed, so the run goes on in {renamed}.")
            return
        with writing(old, RunError):
            if (old / CONFIG).exists() and not (old / METRICS).exists():
                self._lock_at(old)
            else:  # the name is left free, as another run may be about to take it
                old.parent.mkdir(parents=True, exist_ok=True)
                self._lock_at(_new_subfolder(old.parent, f"{old.name}-recovered"))
                (self.path / CHECKPOINTS).mkdir()
                self._write_config()
            with self._metrics_file() as file:
                write_atomically(self.path / METRICS, file.read())
            self._open_metrics()
        note(f"{old / METRICS} has been deleted or replaced, so the run goes on in {self.path}.")


def new_folder(home: Path, chosen: str | None, environment: str) -> Path:
    """`chosen`, which may be there already, or a new runs/ENV-DATE-TIME."""
    path = home / Path(chosen or "runs").expanduser()
    with writing(path, UsageError):
        path.mkdir(parents=True, exist_ok=True)
        if chosen is not None:
            return path
        return _new_subfolder(path, f"{folder_stem(environment)}-{time.strftime('%Y%m%d-%H%M%S')}")


def folder_stem(environment: str) -> str:
    """An environment's name, made fit for a folder's."""
    words = re.findall(r"[\w.-]+", re.split(r"[/\\]", environment)[-1])
    return "-".join(words)[:48].lstrip(".-") or "run"


def _new_subfolder(parent: Path, stem: str) -> Path:
    path = parent / stem
    for attempt in itertools.count(2):
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
        path = parent / f"{stem}-{attempt}"
    return path


def _is_report_until(line: bytes, step: float) -> bool:
    try:
        return line.endswith(b"\n") and bool(json.loads(line)["step"] <= step)
    except (ValueError, KeyError, TypeError):
        return False


@contextlib.contextmanager
def writing(path: Path, failure: type[PufferError]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise failure(
            f"Cannot write to {path}: {error.strerror or error}. Make room, restore write access "
            "or choose another --run-dir. Checkpoints saved earlier are whole."
        ) from error
