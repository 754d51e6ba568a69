"""How a game in Python declares its [env] keys."""

import numbers
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.games import interface as c
from puffer_train.games.keys import GameKey
from puffer_train.games.language.maths import u8

_Held = TypeVar("_Held")
_Number = TypeVar("_Number", bool, int, float)
_Element = TypeVar("_Element", int, float)
_DTYPES: dict[Any, str] = {bool: "bool", int: "int32", float: "float32"}


class Declared(Generic[_Held]):
    """In a game's class, it stands for the value that each instance holds under its name."""

    def __init__(
        self, kind: int, dtype: str, default: Any, low: float, high: float, help: str
    ) -> None:
        self.name, self._key = "", (kind, np.dtype(dtype), 0, default, low, high, str(help))

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    if TYPE_CHECKING:

        def __get__(self, game: object, owner: type | None = None) -> _Held: ...

    def key(self, name: str) -> GameKey:
        return GameKey(name, *self._key)


def _declaring_file() -> tuple[str, int]:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _require(holds: object, rule: str) -> None:
    if not holds:
        file, line = _declaring_file()
        raise UsageError(f"{file}:{line}: {rule}.")


def _require_range(default: Any, low: Any, high: Any, whole: bool) -> None:
    given: list[Any] = [default, low, high]
    _require(
        all(isinstance(x, numbers.Real) for x in given),
        "a parameter takes three numbers and its help: (default, low, high, help)",
    )
    _require(
        not whole or all(isinstance(x, numbers.Integral) and abs(int(x)) < 2**31 for x in given),
        "a whole number's default, low and high must be 32-bit ints. For a float, write the "
        "default with a point, as in games.Parameter(1.0, ...)",
    )
    _require(low <= default <= high, f"the default, {default}, must be from {low} to {high}")


class Parameter(Declared[_Number]):
    """An `int`, `float` or `bool`, as its default is, that `trainer.set` may change in a run."""

    def __init__(self, default: _Number, low: float = 0, high: float = 1, help: str = "") -> None:
        whole = isinstance(default, numbers.Integral)
        _require_range(default, low, high, whole)
        held = bool if isinstance(default, bool) else int if whole else float
        super().__init__(c.TUNABLE, _DTYPES[held], held(default), low, high, help)


class Length:
    """A whole number that follows from sizes, such as `rows * columns` in an array's type."""

    def __init__(self, of: Callable[[Mapping[str, Any]], int]) -> None:
        self.of = of

    @staticmethod
    def _combining(operation: Callable[[int, int], int]) -> Callable[["Length", Any], "Length"]:
        def combined(self: "Length", other: Any) -> "Length":
            right = other.of if isinstance(other, Length) else lambda _: other
            return Length(lambda values: operation(self.of(values), right(values)))

        return combined

    __add__ = __radd__ = _combining(operator.add)
    __mul__ = __rmul__ = _combining(operator.mul)
    __sub__ = _combining(operator.sub)
    __floordiv__ = _combining(operator.floordiv)
    __pow__ = _combining(operator.pow)


class Size(Declared[int], Length):
    """An `int` that is fixed for a run. It is compiled in, and may be an array's length."""

    def __init__(self, default: int, low: int, high: int, help: str = "") -> None:
        _require_range(default, low, high, whole=True)
        Declared.__init__(self, c.SIZE, "int32", int(default), low, high, help)
        Length.__init__(self, lambda values: values[self.name])


class LoadedTable(Generic[_Element]):
    """What a `Table` holds. One index counts through all rows."""

    def __init__(self, table: np.ndarray) -> None:
        self.rows: int = table.shape[0]
        self.columns: int = table.shape[1]
        self._numbers: list[_Element] = table.ravel().tolist()

    def size(self) -> int:
        return self.rows * self.columns

    def at(self, row: int, column: int) -> _Element:
        return self._numbers[range(self.rows)[row] * self.columns + range(self.columns)[column]]

    def __getitem__(self, index: int | tuple[int, int]) -> _Element:
        return self.at(*index) if isinstance(index, tuple) else self._numbers[index]

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[_Element]:
        return iter(self._numbers)


class Table(Declared[LoadedTable[_Element]]):
    """A constant table of `float`, `int` or `games.u8`, read from the file that the key names.

    `file` is the default, relative to the game's own file. With "" the table is empty.
    """

    def __init__(self, element: type[_Element], file: str | Path = "", help: str = "") -> None:
        dtypes = {int: "int32", float: "float32", u8: "uint8"}
        _require(
            any(element is known for known in dtypes) and isinstance(file, str | Path),
            'write games.Table(float, "file.txt", "help"), with float, int or games.u8',
        )
        declaring = Path(_declaring_file()[0])
        # A notebook's cell is no file.
        folder = declaring.resolve().parent if declaring.is_file() else Path.cwd()
        super().__init__(c.ARRAY, dtypes[element], str(folder / file) if file else None, 0, 0, help)
