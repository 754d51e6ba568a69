"""The writing side of a group's folder. Its runs write their own."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from puffer_train.config import Config, recorded
from puffer_train.config.task_defaults import open_keys
from puffer_train.core.atomic import write_atomically
from puffer_train.core.errors import RunError, UsageError
from puffer_train.environments import is_native
from puffer_train.runs.folder import CONFIG, LOCK, new_folder, writing
from puffer_train.runs.group import FAILURE, GROUP_CONFIG, MANIFEST, Manifest


def new_group_folder(config: Config) -> Path:
    path = new_folder(Path.cwd(), config.base.run_dir, config.base.env_name or "group")
    if (path / MANIFEST).exists() or (path / CONFIG).exists():
        raise UsageError(
            f"{path} already holds {'a run' if (path / CONFIG).exists() else 'a group of runs'}. "
            "Continue it with --resume, or choose another --run-dir."
        )
    if found := next(path.glob(f"**/seed-*/{CONFIG}"), None):
        raise UsageError(f"{found.parent} already holds a run. Choose another --run-dir.")
    return path


@contextlib.contextmanager
def held(folder: Path) -> Iterator[None]:
    lock = filelock.FileLock(folder / LOCK)
    with writing(folder, UsageError):
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UsageError(f"{folder} is in use by a command that is still going.") from None
    try:
        yield
    finally:
        lock.release()


def write_manifest(folder: Path, manifest: Manifest, config: Config | None = None) -> None:
    with writing(folder, UsageError):
        if config is not None:
            # Each run settles those for itself, also after a resume.
            left_open = () if is_native(config.base.env_name) else open_keys(config)
            text = recorded.text_of(config, folder, left_open)
            write_atomically(folder / GROUP_CONFIG, text.encode(errors="replace"))
        write_atomically(folder / MANIFEST, manifest.to_bytes())


def withdraw(folder: Path) -> None:
    """A group that a mistake stopped at once must not stand in the way of the correction."""
    with contextlib.suppress(OSError):
        for name in (MANIFEST, GROUP_CONFIG, LOCK):
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()


def mark(run: Path, failure: str | None) -> None:
    with contextlib.suppress(RunError), writing(run, RunError):  # a full disk may be the failure
        if failure is None:
            (run / FAILURE).unlink(missing_ok=True)
        else:
            run.mkdir(parents=True, exist_ok=True)
            (run / FAILURE).write_text(failure + "\n", "utf-8", "replace")
