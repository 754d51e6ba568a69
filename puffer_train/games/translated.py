"""A game in Python, compiled through its header."""

import dataclasses
import hashlib
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from puffer_train.core import paths
from puffer_train.games import interface as c
from puffer_train.games.game import CompiledGame, declared_parameters, write_parameter
from puffer_train.games.language.classes import Game
from puffer_train.games.language.definition import GameDefinition
from puffer_train.games.library import translated_library
from puffer_train.games.translator.header import translate


class TranslatedGame(CompiledGame):
    """Its sizes are in its header. `spec` and `draw` stay in Python."""

    fixed_sizes = ""

    def __init__(self, definition: GameDefinition, strict: bool = False) -> None:
        self.definition, translation = definition, translate(definition, strict)
        self.sites = translation.sites
        library = translated_library(_stored(translation.text), definition.name, definition.file)
        declared, setup = declared_parameters(library)
        *slots, self._time_limit = declared.values()
        keys = zip(definition.keys.items(), slots, strict=True)
        parameters = {name: dataclasses.replace(key, offset=x.offset) for (name, key), x in keys}
        self._set_up(library, parameters, setup, definition.values)

    def _specify(self, setup: np.ndarray, values: Mapping[str, Any]) -> c.GameSpec:
        spec = self.definition.specify(values)
        write_parameter(setup, self._time_limit, spec.time_limit)
        return spec

    def in_python(self, world: np.ndarray) -> Game:
        """An instance of the class with the fields of one world, which is given as its bytes."""
        return self.definition.world_from(world[np.dtype(c.world_head(self.agents)).itemsize :])

    def frame(self, world: np.ndarray) -> np.ndarray:
        return self.definition.picture(self.in_python(world))

    def raised_at(self, site: int) -> str:
        return f"{self.sites[site - 1].place}: {self.sites[site - 1].problem}"


def _stored(text: str) -> Path:
    """A file with this text, under a name that stays, as a GPU's kernels are cached by it."""
    name = f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.h"
    try:
        return _written(paths.cache_dir().absolute() / "translated" / name, text)
    except OSError:
        return _written(Path(_scratch().name, name), text)


def _written(file: Path, text: str) -> Path:
    if not (file.is_file() and file.read_bytes() == text.encode()):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as partial:
            partial.write(text)
        Path(partial.name).replace(file)
    return file


@cache
def _scratch() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="puffer-game-")
