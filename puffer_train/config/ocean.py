"""An Ocean game's own config, from where PufferLib keeps it."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from puffer_train.config import ini, names, pufferlib
from puffer_train.config.ini import Entry
from puffer_train.config.kinds import LITERAL
from puffer_train.config.sections import read_value
from puffer_train.core.errors import UsageError
from puffer_train.core.ocean import OceanFolder


def preset_of(folder: OceanFolder) -> str:
    return f"pufferlib-{folder.version}"


def config_file(folder: OceanFolder) -> Path | None:
    """The one that lists the game in its `env_name`, or else has its name."""
    named = [folder.root / "config" / f"{folder.name}.ini", folder.path / f"{folder.name}.ini"]
    named = [file for file in named if file.is_file()]
    if folder.version == "4.0":
        for file in [*named, *sorted((folder.root / "config").glob("**/*.ini"))]:
            with contextlib.suppress(UsageError):  # another game's
                listed = (str(x.value) for x in ini.read_file(file) if x.name == "base.env_name")
                if folder.name in " ".join(listed).split():
                    return file
    return next(iter(named), None)


def entries_for(folder: OceanFolder) -> dict[str, Entry]:
    """Its file over the checkout's default.ini, whose ranges count only where the file has one."""
    default, file = folder.root / "config" / "default.ini", config_file(folder)
    own = _by_name(ini.read_file(file) if file else [])
    swept = {entry.section for entry in own.values()}
    usual = {
        name: entry
        for name, entry in _by_name(ini.read_file(default) if default.is_file() else []).items()
        if not entry.section.startswith("sweep.") or entry.section in swept
        if name not in pufferlib.VERSIONS[preset_of(folder)].ignored
        or name in pufferlib.HARMLESS_AT
    }
    return {name: entry for name, entry in (usual | own).items() if name != "base.env_name"}


def env_keys(folder: OceanFolder) -> dict[str, Any]:
    entries = entries_for(folder).values()
    return {entry.key: read_value(LITERAL, entry) for entry in entries if entry.section == "env"}


def translated(folder: OceanFolder, later: Iterable[Entry]) -> list[Entry]:
    """In our keys. `later` are keys of PufferLib's that the user has given."""
    entries = entries_for(folder)
    version = pufferlib.VERSIONS[preset_of(folder)]
    unknown = [
        name
        for name, entry in entries.items()
        if entry.section != "env" and name not in version.keys and not _is_ours(entry)
        if not (entry.section.startswith("sweep.") and entry.key in pufferlib.RANGE_HINTS)
    ]
    known = {name: entry for name, entry in entries.items() if name not in unknown}
    return pufferlib.translate(
        preset_of(folder), [*(known | _by_name(later)).values()], False, unknown
    )


def _is_ours(entry: Entry) -> bool:
    try:
        names.check_known(entry)
    except UsageError:
        return False
    return True


def _by_name(entries: Iterable[Entry]) -> dict[str, Entry]:
    respelt = (names.respell(entry, env_keeps_case=True) for entry in entries)
    # A path in [env] starts from the checkout's root, which the game sees to.
    return {x.name: Entry(x.section, x.key, x.value, x.where, Path("/dev/null")) for x in respelt}
