"""The lists that a game's fields, features and masks are when it runs uncompiled."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from puffer_train.games.language.fields import ArrayAnnotation, kind_of, zero_of

_Item = TypeVar("_Item")


class Cells(list[_Item]):
    def fill(self, value: Any) -> None:
        """Set every element, of every row."""
        self[:] = [value] * len(self)


class Grid(Cells[Any]):
    """Rows, which `grid[row, column]` also reaches."""

    def fill(self, value: Any) -> None:
        for row in self:
            row.fill(value)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            row = super().__getitem__(index[0])
            return row[index[1] if len(index) == 2 else index[1:]]
        return super().__getitem__(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, tuple):
            self[index[0]][index[1] if len(index) == 2 else index[1:]] = value
        else:
            super().__setitem__(index, as_cells(value))


def as_cells(value: Any) -> Any:
    """A plain list as `Cells` or a `Grid`, and anything else as it is."""
    if type(value) is not list:
        return value
    return Grid(map(as_cells, value)) if value and isinstance(value[0], list) else Cells(value)


class ArrayOf(ArrayAnnotation):
    """`games.Array[int, 8]` or `games.Array[float, rows, columns]`. Calling it gives zeros."""

    def __class_getitem__(cls, arguments: Any) -> "ArrayOf":
        element, *lengths = arguments if isinstance(arguments, tuple) else (arguments,)
        return cls(element, lengths[0] if lengths and type(lengths[0]) is tuple else tuple(lengths))

    def __call__(self) -> Any:
        return as_cells(zero_of(kind_of(self, {})))


# To a type checker, a number cannot be a type's argument, so there it stands for anything.
if TYPE_CHECKING:
    Array: Any = ArrayOf
else:
    Array = ArrayOf


class Features(Cells[float]):
    """One agent's observation. `observe` must write every element."""

    UNWRITTEN = math.nan + 0  # a NaN that `is` no other

    def __init__(self, length: int | Iterable[float]) -> None:
        super().__init__([self.UNWRITTEN] * length if isinstance(length, int) else length)


Bytes = Cells[Any]  # zeros, for `observe_bytes` to set: in a grid, as cells[row][column][channel]


class Mask(Cells[bool]):
    """A flag for each choice, head after head. `mask` clears the illegal ones."""

    def __init__(self, length: int | Iterable[bool]) -> None:
        super().__init__([True] * length if isinstance(length, int) else length)
