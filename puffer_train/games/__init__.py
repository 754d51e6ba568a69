"""Native games: the names that a game in Python is written with (docs/python-games.md).

The modules beside this one translate, compile and step games, and are internal.
"""

from puffer_train.games.language.arrays import Array, Features, Mask
from puffer_train.games.language.classes import Game, Record
from puffer_train.games.language.contract import Canvas, Random, Report, Spec, Step
from puffer_train.games.language.maths import (
    clamp,
    count_bits,
    i8,
    i16,
    i64,
    interpreted,
    lowest_bit,
    nearest,
    product,
    u8,
    u16,
)
from puffer_train.games.language.parameters import Parameter, Size, Table

__all__ = [
    "Array",
    "Canvas",
    "Features",
    "Game",
    "Mask",
    "Parameter",
    "Random",
    "Record",
    "Report",
    "Size",
    "Spec",
    "Step",
    "Table",
    "clamp",
    "count_bits",
    "i8",
    "i16",
    "i64",
    "interpreted",
    "lowest_bit",
    "nearest",
    "product",
    "u8",
    "u16",
]
