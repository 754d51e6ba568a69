"""A game's parameters: what its header declares, and the checking of values for them."""

import ctypes
import numbers
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.games.interface import ARRAY, TUNABLE, Declaration
from puffer_train.games.library import GameLibrary


@dataclass(frozen=True)
class Parameter:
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
        return self.kind != TUNABLE

    @property
    def allowed(self) -> str:
        if self.kind == ARRAY:
            return "the path of a file"
        if self.dtype == bool:
            return "true or false"
        if self.low == self.high:
            return f"{self.low:.10g}"
        noun = "a number" if self.dtype.kind == "f" else "a whole number"
        return f"{noun} from {self.low:.7g} to {self.high:.7g}"

    def checked(self, value: Any, game: str) -> Any:
        """A number of the parameter's own type, or an array's table."""
        if self.kind == ARRAY:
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
            elif abs(number) < 3.5e38 and _single(self.low) <= _single(number) <= _single(
                self.high
            ):
                return float(number)
        raise UsageError(f"env.{self.name} of {game} must be {self.allowed}, not {value!r}.")


def _single(number: float) -> float:
    return ctypes.c_float(number).value


def declared_parameters(library: GameLibrary) -> tuple[dict[str, Parameter], np.ndarray]:
    """The parameters by name, and the bytes of a setup that holds their defaults."""
    interface = library.interface
    setup = np.zeros(interface.setup_bytes, np.uint8)
    found = (Declaration * interface.declare(setup.ctypes.data, None, 0))()
    interface.declare(setup.ctypes.data, found, len(found))
    parameters = {}
    for each in found:
        name, dtype = each.name.decode(), np.dtype(each.type.decode())
        offset = interface.parameters_offset + each.offset
        default: Any
        if each.kind == ARRAY:
            default = str(library.header.parent / os.fsdecode(each.file)) if each.file else None
        else:
            stored = setup[offset : offset + dtype.itemsize].view(dtype)[0]
            default = float(str(stored)) if dtype.kind == "f" else stored.item()
        parameters[name] = Parameter(
            name, each.kind, dtype, offset, default, each.low, each.high, each.help.decode()
        )
    return parameters, setup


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
