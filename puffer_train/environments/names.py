"""What an environment's name stands for."""

import difflib
import functools
from collections.abc import Callable
from typing import Any

from puffer_train.core import paths
from puffer_train.core.errors import UsageError
from puffer_train.core.extras import require
from puffer_train.core.user_code import import_module, load_callable

GYM = "gym:"


def bundled_names() -> list[str]:
    return sorted(header.stem for header in paths.GAMES.glob("*.h"))


def is_native_name(name: str) -> bool:
    return name.endswith(".h") or name.removeprefix("puffer_") in bundled_names()


def names_user_code(name: str) -> bool:
    """Whether opening it would import or compile something that the name itself chooses."""
    return name.endswith(".h") or ":" in name.removeprefix(GYM)


def find_factory(name: str) -> Callable[..., Any]:
    """The callable that makes the Python environment of this name."""
    if name.startswith(GYM):
        gym_spec(name)
        return functools.partial(_gymnasium().make, name.rpartition(":")[2])
    if ":" in name:
        return load_callable(name)
    if name.endswith(".py"):
        raise UsageError(
            f"say which function or class of {name} makes the environment: {name}:make"
        )
    raise UsageError(
        f"unknown environment '{name}'.{_suggestion(name)} `puffer envs` lists the bundled ones; "
        "others are named gym:Id-v0, package.module:make, path/to/file.py:make or path/to/game.h."
    )


def gym_spec(name: str) -> Any:
    """The entry of Gymnasium's registry for `gym:Id-v0` or `gym:module:Id-v0`."""
    module, _, identifier = name.removeprefix(GYM).rpartition(":")
    if module:
        import_module(module)
    registry = _gymnasium().registry
    versions = [spec for key, spec in registry.items() if key.rpartition("-v")[0] == identifier]
    if identifier in registry:
        return registry[identifier]
    if versions:
        return max(versions, key=lambda spec: spec.version)
    prefix = name.removesuffix(identifier)
    hint = _closest(identifier, {key: prefix + key for key in registry})
    raise UsageError(
        f"Gymnasium has no environment '{identifier}'.{hint} If a package registers it when "
        f"imported, write gym:PACKAGE:{identifier}."
    )


def _gymnasium() -> Any:
    return require("gymnasium", extra="gym", purpose="A gym: environment")


def _suggestion(name: str) -> str:
    known = {game: game for game in bundled_names()}
    if "-" not in name and (hint := _closest(name.removeprefix("puffer_"), known)):
        return hint
    try:
        return _closest(name, {key: GYM + key for key in _gymnasium().registry})
    except UsageError:
        return ""


def _closest(word: str, full_names: dict[str, str]) -> str:
    """Compares without regard to case, and suggests the full name."""
    by_lower_case = {key.lower(): full for key, full in full_names.items()}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[close[0]]}'?" if close else ""
