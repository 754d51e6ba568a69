"""Which game a name or a class means. A game in C++ loads nothing of the language for Python."""

import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from puffer_train.core import paths
from puffer_train.core.errors import UsageError
from puffer_train.core.registries import is_registered
from puffer_train.core.user_code import load_callable, may_define_a_game
from puffer_train.games.interface import SIZE
from puffer_train.games.keys import GameKey

if TYPE_CHECKING:
    from puffer_train.games.game import CompiledGame
    from puffer_train.games.language.definition import GameDefinition


class Forms(NamedTuple):
    """An [env] key that chooses among bundled games."""

    key: GameKey
    games: dict[int, str]


# Stored runs hold a header's hash, so another form of a game is another header.
FORMS = {
    "connect4": Forms(
        GameKey("players", SIZE, np.dtype("int32"), 0, 1, 1, 2, "2 is connect4_selfplay, in turns"),
        {1: "connect4", 2: "connect4_selfplay"},
    ),
    "pong": Forms(
        GameKey("players", SIZE, np.dtype("int32"), 0, 1, 1, 2, "2 is pong_selfplay"),
        {1: "pong", 2: "pong_selfplay"},
    ),
}


def is_game_class(thing: Any) -> bool:
    language = sys.modules.get("puffer_train.games.language.classes")
    return language is not None and isinstance(thing, type) and issubclass(thing, language.Game)


def is_python_game(source: Any) -> bool:
    """It imports the user's file only if that uses the language."""
    if not isinstance(source, str):
        return is_game_class(source)
    if ":" not in source or source.endswith(".h"):
        return _bundled_file(source) is not None
    if not may_define_a_game(source):
        return False
    with paths.returning_here():
        return is_game_class(load_callable(source))


def load_game(source: Any, values: Mapping[str, Any]) -> "CompiledGame":
    """`source` is a bundled game's name, a header's path, `file.py:Class` or such a class."""
    from puffer_train.games.game import CompiledGame

    if isinstance(source, str) and (forms := FORMS.get(source.removeprefix("puffer_"))):
        values = dict(values)
        chosen = forms.key.checked(values.pop(forms.key.name, forms.key.default), source)
        source = forms.games[chosen]
    if isinstance(source, str) and not _is_meant_as_python(source):
        return CompiledGame(source, values)
    from puffer_train.games.translated import TranslatedGame

    return TranslatedGame(define_game(source, values))


def define_game(source: Any, values: Mapping[str, Any]) -> "GameDefinition":
    from puffer_train.games.language.definition import GameDefinition

    if isinstance(source, str) and (file := _bundled_file(source)):
        return GameDefinition(_bundled_class(file), file.stem, values)
    if isinstance(source, str) and source.endswith(".py"):
        raise UsageError(f"say which class of {source} is the game, as in {source}:Catch")
    cls = (
        load_callable(source) if isinstance(source, str) and _is_meant_as_python(source) else source
    )
    if not is_game_class(cls):
        instance = " Pass its class, and its parameters as keywords." * is_game_class(type(cls))
        shown = source if isinstance(source, str) else f"{source!r:.80}"
        raise UsageError(f"{shown} is no subclass of games.Game, as a game in Python is.{instance}")
    return GameDefinition(cls, cls.__name__, values)


def _is_meant_as_python(name: str) -> bool:
    reference = ":" in name and not name.endswith(".h") and not name.startswith("gym:")
    reference &= not is_registered(name)
    return reference or name.endswith(".py") or _bundled_file(name) is not None


def _bundled_file(name: str) -> Path | None:
    file = paths.bundled_games().get(name.removeprefix("puffer_"))
    return file if file and file.suffix == ".py" else None


def _bundled_class(file: Path) -> Any:
    name = f"puffer_train_bundled_{file.stem}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    (cls,) = (
        x for x in vars(sys.modules[name]).values() if is_game_class(x) and x.__module__ == name
    )
    return cls
