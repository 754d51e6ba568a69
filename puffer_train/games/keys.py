"""A game's [env] keys, and the values that they allow."""

import ctypes
import numbers
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from puffer_train.core.errors import UsageError, did_you_mean
from puffer_train.games import interface as c


@dataclass(frozen=True)
class GameKey:
    name: str
    kind: int  # TUNABLE, SIZE or ARRAY
    dtype: np.dtype[Any]  # an array's is that of its elements
    offset: int  # in the setup's bytes
    default: Any  # an array's is a path or None
    low: float
    high: float
    help: str

    @property
    def fixed(self) -> bool:
        return self.kind != c.TUNABLE

    @property
    def allowed(self) -> str:
        if self.kind == c.ARRAY:
            return "the path of a file"
        if self.dtype == bool:
            return "true or false"
        if self.low == self.high:
            return f"{self.low:.10g}"
        noun = "a number" if self.dtype.kind == "f" else "a whole number"
        return f"{noun} from {self.low:.7g} to {self.high:.7g}"

    def checked(self, value: Any, game: str) -> Any:
        """A number of the parameter's own type, or an array's table."""
        if self.kind == c.ARRAY:
            if value is None:
                return np.zeros((0, 0), self.dtype)
            if isinstance(value, str | os.PathLike):
                return _read_table(Path(value), self.dtype, f"env.{self.name}")
        elif isinstance(value, numbers.Real | np.bool_):
            number: Any = value
            if self.dtype.kind != "f":
                if self.low <= number <= self.high and number == int(number):
                    return self.dtype.type(number).item()
            # As float32, so that a limit such as 0.1 is itself within the limits.
            elif abs(number) < 3.5e38 and single(self.low) <= single(number) <= single(self.high):
                return float(number)
        raise UsageError(f"env.{self.name} of {game} must be {self.allowed}, not {value!r}.")


def single(number: float) -> float:
    """Rounded to float32."""
    return ctypes.c_float(number).value


def find_key(keys: Mapping[str, GameKey], name: str, game: str) -> GameKey:
    if name not in keys:
        hint = did_you_mean(name, keys) or f" It has: {', '.join(keys) or 'none'}."
        raise UsageError(f"{game} has no parameter '{name}' (env.{name}).{hint}")
    return keys[name]


def checked_values(
    keys: Mapping[str, GameKey], given: Mapping[str, Any], game: str
) -> dict[str, Any]:
    """A value for every key: the given one, else its default."""
    chosen = {name: key.default for name, key in keys.items()} | dict(given)
    return {name: find_key(keys, name, game).checked(x, game) for name, x in chosen.items()}


def _read_table(path: Path, dtype: np.dtype[Any], key: str) -> np.ndarray:
    """A .npy file; else a row a line, of characters for bytes and of numbers for other types."""
    try:
        if path.suffix == ".npy":
            table = np.load(path, allow_pickle=False)
        elif dtype == np.uint8:
            lines = path.read_bytes().splitlines()
            width = max(map(len, lines), default=0)
            table = np.array([list(line.ljust(width)) for line in lines], np.uint8)
        else:
            with warnings.catch_warnings(action="ignore"):  # about an empty file, refused below
                table = np.loadtxt(path.read_text().replace(",", " ").splitlines(), ndmin=2)
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"{key}: {path} cannot be read as a table: {error}") from error
    if table.dtype.kind not in "biuf" or not 0 < table.size < 2**31:
        raise UsageError(f"{key}: {path} must hold at least one number, and fewer than 2^31.")
    with np.errstate(all="ignore"):
        converted = np.ascontiguousarray(table, dtype)
    fits = np.isfinite(converted) if dtype.kind == "f" else converted == table
    if not fits.all():
        raise UsageError(f"{key}: {path} holds a number that is no finite {dtype.name}.")
    return converted.reshape(len(converted), -1)
