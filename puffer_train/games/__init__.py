"""Native games: the names that a game in Python is written with (docs/python-games.md).

Each is imported when first used, so that a game in C++ does not pay for them. The modules beside
this one translate, compile and step games, and are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

_HOMES = {
    "arrays": "Array Bytes Features Mask",
    "classes": "Game Record",
    "contract": "Canvas Random Report Spec Step",
    "maths": "clamp count_bits i8 i16 i64 interpreted lowest_bit nearest product u8 u16",
    "parameters": "Parameter Size Table",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

if TYPE_CHECKING:  # for editors and type checkers
    from puffer_train.games.language.arrays import Array as Array
    from puffer_train.games.language.arrays import Bytes as Bytes
    from puffer_train.games.language.arrays import Features as Features
    from puffer_train.games.language.arrays import Mask as Mask
    from puffer_train.games.language.classes import Game as Game
    from puffer_train.games.language.classes import Record as Record
    from puffer_train.games.language.contract import Canvas as Canvas
    from puffer_train.games.language.contract import Random as Random
    from puffer_train.games.language.contract import Report as Report
    from puffer_train.games.language.contract import Spec as Spec
    from puffer_train.games.language.contract import Step as Step
    from puffer_train.games.language.maths import clamp as clamp
    from puffer_train.games.language.maths import count_bits as count_bits
    from puffer_train.games.language.maths import i8 as i8
    from puffer_train.games.language.maths import i16 as i16
    from puffer_train.games.language.maths import i64 as i64
    from puffer_train.games.language.maths import interpreted as interpreted
    from puffer_train.games.language.maths import lowest_bit as lowest_bit
    from puffer_train.games.language.maths import nearest as nearest
    from puffer_train.games.language.maths import product as product
    from puffer_train.games.language.maths import u8 as u8
    from puffer_train.games.language.maths import u16 as u16
    from puffer_train.games.language.parameters import Parameter as Parameter
    from puffer_train.games.language.parameters import Size as Size
    from puffer_train.games.language.parameters import Table as Table
else:
    __all__ = list(_HOME_OF)

    def __getattr__(name: str) -> Any:
        if name not in _HOME_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.language.{_HOME_OF[name]}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return __all__
