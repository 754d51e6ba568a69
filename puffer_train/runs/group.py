"""A group's folder: group.json lists its runs, and each is an ordinary run folder inside it."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from puffer_train.config import Config, recorded
from puffer_train.config.config import entries_of, respelt
from puffer_train.core.errors import UsageError

FORMAT_VERSION = 1
MANIFEST, GROUP_CONFIG = "group.json", "group.ini"
FAILURE = "failure.txt"  # in a run's folder
_FIXED = ("base.seed", "base.run_dir", "base.device", "base.env_name")


@dataclass(frozen=True)
class Member:
    name: str  # its folder, from the group's
    seed: int
    settings: dict[str, Any]  # that are varied


@dataclass
class Manifest:
    runs: list[Member]
    init: str | None = None  # whose weights each run starts from
    overrides: dict[str, Any] = field(default_factory=dict)  # given since, to --resume

    def to_bytes(self) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION} | asdict(self)).encode()

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        try:
            stored = json.loads(path.read_bytes())
            is_newer = stored["format_version"] > FORMAT_VERSION
            runs = [] if is_newer else [_member(**run) for run in stored["runs"]]
            found = cls(runs, stored.get("init"), dict(stored.get("overrides", {})))
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{path} is damaged ({error}). Each run beside it still opens alone."
            ) from error
        if is_newer:
            raise UsageError(f"{folder} was written by a later puffer-train. Upgrade to open it.")
        return found


def _member(name: str, seed: int, settings: dict[str, Any]) -> Member:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"{name!r} lies outside the group")
    return Member(name, int(seed), dict(settings))


def members_of(config: Config, seeds: Iterable[int], vary: Mapping[str, Any]) -> list[Member]:
    """Each seed under each combination of the varied values, all of them checked."""
    seeds = [_checked(config, "base.seed", seed)[1] for seed in _listed("seeds", seeds)]
    _check_distinct("seeds", seeds)
    axes = [_axis(config, key, values) for key, values in vary.items()]
    _check_distinct("vary", [axis[0][0] for axis in axes])
    members = []
    for chosen in itertools.product(*axes):
        config.replace(settings := dict(chosen))
        folder = ",".join(_label(*setting, settings) for setting in chosen)
        members += [Member(f"{folder}/seed-{x}".lstrip("/"), x, settings) for x in seeds]
    _check_distinct("the runs' folders", [member.name for member in members])
    return members


def _axis(config: Config, key: str, values: Any) -> list[tuple[str, Any]]:
    axis = [_checked(config, key, value) for value in _listed(key, values)]
    if axis[0][0] in _FIXED:
        raise UsageError(f"{axis[0][0]} cannot be varied within a group.")
    for _, value in axis:
        if not isinstance(value, int | float | str | None):
            raise UsageError(f"{key} can be varied over numbers and words, not {value!r:.60}.")
    _check_distinct(key, [value for _, value in axis])
    return axis


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise UsageError(f"{name} takes a list or a range, not {values!r:.60}.")
    if not (listed := list(values)):
        raise UsageError(f"{name} is empty, so there is nothing to train.")
    return listed


def _checked(config: Config, key: str, value: Any) -> tuple[str, Any]:
    """In our own spelling, and of the key's own type."""
    (entry,) = respelt(entries_of({key: value}), config.base.env_name)
    return entry.name, config.layered([entry])[entry.name]


def _check_distinct(name: str, values: Sequence[Any]) -> None:
    seen = set()
    for value in values:
        if value in seen:
            raise UsageError(f"{value} is twice in {name}, which would count one run as two.")
        seen.add(value)


def _label(key: str, value: Any, settings: Mapping[str, Any]) -> str:
    short = key.partition(".")[2]
    is_clear = sum(other.endswith(f".{short}") for other in settings) == 1
    return re.sub(r"[^\w.=+-]", "-", f"{short if is_clear else key}={str(value)[-40:]}")


def is_group(path: str | Path) -> bool:
    """A whole one, or the part of one that has one setting."""
    return _home(Path(path).expanduser().absolute()) is not None


def runs_in(path: str | Path) -> dict[Path, Member]:
    """Of a path that `is_group`, by their folders. One that has not begun has no folder yet."""
    path = Path(path).expanduser().resolve()
    home = _home(path)
    assert home is not None
    runs = {home / run.name: run for run in Manifest.read(home).runs}
    return {folder: run for folder, run in runs.items() if path in (home, folder.parent)}


def recorded_environment(path: str | Path) -> str | None:
    home = next(iter(runs_in(path))).parent
    file = (_home(home) or home) / GROUP_CONFIG
    return recorded.read(file, None)[0].base.env_name


def failure_of(run: Path) -> str | None:
    path = run / FAILURE
    return path.read_text("utf-8", "replace").strip() if path.is_file() else None


def _home(path: Path) -> Path | None:
    if (path / MANIFEST).is_file():
        return path
    is_part = "=" in path.name and path.is_dir() and (path.parent / MANIFEST).is_file()
    return path.parent if is_part else None
