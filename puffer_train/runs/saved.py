"""What RUN stands for, a run folder or one checkpoint file, and which code it may name."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Any

from puffer_train.config import Config, ini
from puffer_train.core.errors import UsageError
from puffer_train.core.spaces import Spaces
from puffer_train.environments.recipe import names_user_code
from puffer_train.runs.checkpoint import Checkpoint, DamagedCheckpointError, read_checkpoint
from puffer_train.runs.folder import CONFIG, newest_checkpoint

RunPath = str | os.PathLike[str]
Code = Callable[..., Any] | str | None  # a callable, or its name as in a config

_POLICY_CODE = {"encoder": "encoder", "factory": "policy"}  # [policy] key: Python argument


@dataclass
class SavedRun:
    path: Path  # of the checkpoint
    checkpoint: Checkpoint
    spaces: Spaces
    config: Config  # as in force at the checkpoint; from a lone file, without the user's code

    def environment(self, given: Any) -> Any:
        """`given`, else the environment that the run may name."""
        if given is not None:
            return given
        if self.config.base.env_name is None:
            raise UsageError(
                f"{self.path} was trained on the user's own environment "
                f"({self.checkpoint.environment[:200]}), and a checkpoint never runs code. "
                "Name it with --env ENV, or in Python with env=."
            )
        return self.config.base.env_name

    def check_policy_code(self, config: Config, encoder: Code, factory: Code) -> None:
        for key, given in (("encoder", encoder), ("factory", factory)):
            if key in self.checkpoint.own_code and not (given or config[f"policy.{key}"]):
                argument = _POLICY_CODE[key]
                raise UsageError(
                    f"{self.path} was trained with the user's own {argument}, and a checkpoint "
                    f"never runs code. Name it with --policy.{key} FILE.py:NAME, or in Python "
                    f"with {argument}=."
                )


def open_run(run: RunPath) -> SavedRun:
    saved = find_saved(Path(run).expanduser())
    if saved is None:
        raise UsageError(f"{run} has no checkpoint yet.")
    return saved


def find_saved(path: Path) -> SavedRun | None:
    """None for a run folder that has not saved yet."""
    if not os.path.isdir(path):  # noqa: PTH112 (never raises)
        if not os.path.isfile(path):  # noqa: PTH113
            raise UsageError(f"There is no run folder or checkpoint file {path}.")
        return _decode(path, read_checkpoint(path), None)
    found = newest_checkpoint(path)
    if found is None and not (path / CONFIG).is_file():
        inside = sorted(child.parent for child in path.glob(f"*/{CONFIG}"))
        inside = [path.parent] if (path.parent / CONFIG).is_file() else inside
        advice = f" Did you mean {inside[-1]}?" if inside else ""
        raise UsageError(f"{path} is not a run folder: it has no {CONFIG}.{advice}")
    if found is None and (path / "sweep.json").is_file():
        raise UsageError(
            f"{path} holds a sweep, which keeps no weights. Train its best config: "
            f"puffer train --config {path / 'best.ini'}"
        )
    return None if found is None else _decode(*found, folder_config(path))


def folder_config(folder: Path) -> Config | None:
    """Its config.ini alone: a bundled config may have been retuned since."""
    path = folder / CONFIG
    return Config().layered(ini.read_file(path)) if path.is_file() else None


def _decode(path: Path, checkpoint: Checkpoint, trusted: Config | None) -> SavedRun:
    try:
        config = Config.from_flat(checkpoint.config)
        config.replace(checkpoint.changes)
        spaces = Spaces.from_json(json.dumps(checkpoint.spaces))
    except (ValueError, RecursionError) as error:
        raise DamagedCheckpointError(path, str(error).rstrip(".")) from error
    if not all(key.startswith(("train.", "env.")) for key in checkpoint.changes):
        raise DamagedCheckpointError(path, "it changes a key that cannot change mid-run")
    if not all(type(value) in (int, float, NoneType) for value in checkpoint.metrics.values()):
        raise DamagedCheckpointError(path, "one of its metrics is not a number")
    name = config.base.env_name
    if trusted is None:
        code = {"base.env_name": None if name is None or names_user_code(name) else name}
        code |= {f"policy.{key}": None for key in _POLICY_CODE}
    else:
        code = {key: trusted[key] for key in ("base.env_name", "policy.encoder", "policy.factory")}
    return SavedRun(path, checkpoint, spaces, config.replace(code | {"base.run_dir": None}))
