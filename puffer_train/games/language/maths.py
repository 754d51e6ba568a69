"""The contract's integer types, and those of its functions that Python lacks."""

from typing import TYPE_CHECKING, TypeVar

_Number = TypeVar("_Number", int, float)


class SizedInt:
    """An `int` that a compiled game holds in another number of bits than 32."""

    def __init__(self, name: str, dtype: str) -> None:
        self.__name__, self.dtype = name, dtype

    def __call__(self, number: float = 0) -> int:
        return int(number)

    def __repr__(self) -> str:
        return f"games.{self.__name__}"


if TYPE_CHECKING:
    u8 = int
    i8 = int
    u16 = int
    i16 = int
    i64 = int
else:
    u8, i8 = SizedInt("u8", "uint8"), SizedInt("i8", "int8")
    u16, i16 = SizedInt("u16", "uint16"), SizedInt("i16", "int16")
    i64 = SizedInt("i64", "int64")


def clamp(x: _Number, low: _Number, high: _Number) -> _Number:
    return min(max(x, low), high)


def nearest(x: float) -> int:
    """With halves rounded away from zero, where `round` takes the even neighbour."""
    return int(x - 0.5 if x < 0 else x + 0.5)


def product(a: float, b: float) -> float:
    """`a * b`, which a GPU does not fuse with a sum, so that both devices get the same bits."""
    return a * b


def count_bits(mask: int) -> int:
    """Of 64 bits."""
    return (mask % 2**64).bit_count()


def lowest_bit(mask: int) -> int:
    """The place of the lowest set bit, or -1 for 0."""
    return (mask & -mask).bit_length() - 1


def interpreted() -> bool:
    """False once compiled: what stands under `if games.interpreted():` may be any Python."""
    return True
