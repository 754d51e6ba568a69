"""Finds a config's layers: the defaults, the environment's own config, a file, and overrides."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from puffer_train.config import ini, ocean, pufferlib, recorded
from puffer_train.config.config import Config, entries_of, is_bundled, named_environment, respelt
from puffer_train.config.ini import Entry
from puffer_train.config.pufferlib import VERSIONS
from puffer_train.config.sections import default_entries
from puffer_train.core import paths
from puffer_train.core.errors import UsageError, did_you_mean
from puffer_train.core.notes import note
from puffer_train.core.ocean import OceanFolder, names_a_folder
from puffer_train.core.user_code import may_define_a_game


def load_config(
    path_or_name: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | Iterable[Entry] | None = None,
    *,
    preset: str | None = None,
) -> Config:
    """The defaults, then the environment's bundled config, then the file, then `overrides`.

    `path_or_name` is a file, a bundled config such as "ocean/breakout.ini", or an environment's
    name. `overrides` maps "SECTION.KEY" to a value. `preset`, such as "pufferlib-4.0", reads the
    file as that version of PufferLib would; it is found by the file's keys where they tell.
    """
    if not isinstance(path_or_name, str | os.PathLike | None):
        raise UsageError(
            f"load_config takes a file or a name first, not a {type(path_or_name).__name__}. "
            "For settings alone, write load_config(None, {...}); to change a config, "
            "config.replace({...})."
        )
    last = entries_of(overrides)
    file, from_file = None, []
    if path_or_name is not None and _names_an_environment(os.fspath(path_or_name)):
        from_file = [Entry("base", "env_name", os.fspath(path_or_name))]
    elif path_or_name is not None:
        file = find_file(os.fspath(path_or_name))
        from_file = recorded.entries_to_repeat(file)
    env_name = named_environment(last) or named_environment(from_file)
    if env_name and names_a_folder(env_name):
        return _of_ocean_game(OceanFolder.at(env_name), preset, from_file, last)
    config = defaults()
    own = own_config(env_name) if env_name else None
    if own and not (file and own.samefile(file)):
        if own.parent.parent != paths.CONFIGS and file is None:
            game = Path(str(env_name)).name.partition(":")[0]
            note(f"Using {own.name}, which lies beside {game}.")
        config = _with_file(config, ini.read_file(own))
    if env_name:  # first, as it decides how [env] keys are spelt
        config = config.replace({"base.env_name": env_name})
    from_file, last = respelt(from_file, env_name), respelt(last, env_name)
    if preset := pufferlib.choose_preset(preset, from_file):
        config = config.replace(VERSIONS[preset].defaults).taken_whole()
        theirs = [e for e in last if pufferlib.is_foreign(e) or e.name == "env.num_envs"]
        last = [entry for entry in last if entry not in theirs]
        from_file = pufferlib.translate(preset, from_file + theirs, is_bundled(env_name))
    return _with_file(config, from_file).layered(last)


def _with_file(config: Config, entries: list[Entry]) -> Config:
    """A file with a learning rate has been tuned, and with the values that it leaves out."""
    config = config.layered(entries)
    is_tuned = any(name == "train.learning_rate" for _, name in config.device_values)
    return config.taken_whole() if is_tuned or "train.learning_rate" in config.chosen else config


def _of_ocean_game(
    folder: OceanFolder, preset: str | None, from_file: list[Entry], last: list[Entry]
) -> Config:
    own, name = ocean.preset_of(folder), str(folder.path)
    if preset is not None and pufferlib.choose_preset(preset, []) != own:
        raise UsageError(f"{name} is in the form of {own}, and is read so. Drop --preset.")
    config = defaults().replace(VERSIONS[own].defaults | {"base.env_name": name})
    from_file, last = (respelt(entries, name) for entries in (from_file, last))
    if any(map(pufferlib.is_foreign, from_file)):
        from_file, last = [], [*from_file, *last]
        theirs = [e for e in last if e.name != "base.env_name"]
    else:
        theirs = list(filter(pufferlib.is_foreign, last))
    if file := ocean.config_file(folder):
        note(f"Using {file}, which is read with --preset {own}.")
    config = config.layered(ocean.translated(folder, theirs)).layered(from_file)
    return config.layered(e for e in last if e not in theirs and e.name != "base.env_name")


def parse_config(text: str, source: str = "config") -> Config:
    """The config that `Config.to_ini` wrote. It opens no file but the defaults."""
    return defaults().layered(ini.read_text(text, source))


def defaults() -> Config:
    return dataclasses.replace(Config().layered(default_entries()), chosen=frozenset())


def find_file(name: str) -> Path:
    """The file `name`, else the bundled config of that name."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (never raises)
    if os.path.isdir(path) and (path / "config.ini").is_file():  # noqa: PTH112 (never raises)
        return path / "config.ini"
    if os.path.exists(path):  # noqa: PTH110 (never raises)
        return path
    bundled = {file.relative_to(paths.CONFIGS).as_posix(): file for file in _bundled_files()}
    for known, file in bundled.items():
        if name.lower() in (known.lower(), file.name.lower(), known.lower().removesuffix(".ini")):
            return file
    advice = did_you_mean(name, bundled) or " `puffer envs` lists the bundled games."
    raise UsageError(f"there is no config {name!r}, as a file or among the bundled ones.{advice}")


def own_config(env_name: str) -> Path | None:
    """The bundled config of an environment; for the user's game, the GAME.ini beside its file."""
    file = Path(env_name.rpartition(":")[0] or env_name)
    if file.suffix == ".py":
        beside = file.with_suffix(".ini")
        if not (os.path.isfile(beside) and may_define_a_game(env_name)):  # noqa: PTH113
            return None
        # A file may hold several games.
        return beside if named_environment(ini.read_file(beside)) in (None, env_name) else None
    if env_name.endswith(".h"):
        beside = Path(env_name).with_suffix(".ini")
        return beside if os.path.isfile(beside) else None  # noqa: PTH113 (never raises)
    return _bundled_by_environment().get(env_name.lower().removeprefix("puffer_"))


def _names_an_environment(name: str) -> bool:
    if name.endswith(".h") or OceanFolder.find(name):
        return True
    if name.lower().endswith(".ini") or os.path.isfile(name):  # noqa: PTH113 (never raises)
        return False
    return ":" in name[2:] or own_config(name) is not None


def _bundled_files() -> list[Path]:
    return [*sorted(paths.CONFIGS.glob("ocean/*.ini")), *sorted(paths.CONFIGS.glob("gym/*.ini"))]


@functools.cache
def _bundled_by_environment() -> dict[str, Path]:
    found: dict[str, Path] = {}
    for file in _bundled_files():
        name = (named_environment(ini.read_file(file)) or "").lower().removeprefix("puffer_")
        if name not in found or file.stem == name:  # GAME.ini wins over a variant of it
            found[name] = file
    return found
