"""What a stopped run goes on from, and with which settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from puffer_train.config import Config
from puffer_train.config.config import entries_of, respelt
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note
from puffer_train.runs.ranks import Ranks
from puffer_train.runs.folder import CONFIG, RunFolder
from puffer_train.runs.saved import RunPath, SavedRun, find_saved, folder_config


@dataclass
class Resumption:
    config: Config  # as config.ini is to hold it
    changes: dict[str, Any] = field(default_factory=dict)  # made by `Trainer.set`, over `config`
    saved: SavedRun | None = None  # None if the run was stopped before its first checkpoint
    in_place: bool = False  # in its own folder, not from a lone file
    folder: RunFolder | None = None  # that folder, locked; in rank 0 alone


def plan_resume(run: RunPath, overrides: Mapping[str, Any] | None, ranks: Ranks) -> Resumption:
    """Only rank 0 reads the run, so other machines need not see its files."""
    folder: RunFolder | None = None

    def read() -> Resumption:
        nonlocal folder
        path = Path(run).expanduser()
        if (path / CONFIG).is_file():
            folder = RunFolder(path)  # first, so that no live run moves on from what is read
        try:
            return _plan(path, overrides, in_place=folder is not None)
        except BaseException:
            if folder:
                folder.unlock()
            raise

    plan = ranks.by_first(read)
    plan.folder = folder
    return plan


def _plan(path: Path, overrides: Mapping[str, Any] | None, in_place: bool) -> Resumption:
    saved = find_saved(path)
    config = folder_config(path) if in_place else saved.config if saved else None
    assert config is not None
    if saved is None:
        note(f"{path} was stopped before its first checkpoint, so it starts from the beginning.")
    entries = respelt(entries_of(overrides), config.base.env_name)
    config = config.layered(entries)
    if in_place and config.base.run_dir and Path(config.base.run_dir).resolve() != path.resolve():
        raise UsageError(
            f"A run folder is resumed where it is. To branch off into {config.base.run_dir}, "
            f"resume one of the files in {path / 'checkpoints'}."
        )
    changes = dict(saved.checkpoint.changes) if saved and in_place else {}
    for entry in entries:
        changes.pop(entry.name, None)
    return Resumption(config, changes, saved, in_place)
