"""What an expression can stand for during translation, and how two such things unite."""

import enum
import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from puffer_train.games.language.fields import (
    BOOL,
    FLOAT,
    INT,
    LONG,
    TEXT,
    ArrayKind,
    EnumKind,
    Kind,
    NumberKind,
    RecordKind,
    TupleKind,
    enum_kind,
    fits,
    is_frozen,
    is_record,
    items_of,
    record_kind,
)

# Where an array or record may lie: a root, then field names and ELEMENT. A root is one of the three
# below, or the position in the program that makes the object.
Place = tuple[Hashable, ...]
STATE, CONSTANT, ROW, ELEMENT = "state", "constant", "row", "[]"

NOTHING_YET: Any = object()  # the value of a variable whose first real one a loop will give it
LONGEST_TUPLE = 64
_RANK = (BOOL, INT, LONG, FLOAT)


class RefusalError(Exception):
    """The program is outside the language. The translator adds the place."""


@dataclass(frozen=True, eq=False)
class Known:
    """Any Python object that is known during translation."""

    value: Any


@dataclass(frozen=True, eq=False)
class Held:
    """A number, an enum or a string, in a C++ variable that does not change."""

    kind: NumberKind | EnumKind
    code: str


@dataclass(frozen=True, eq=False)
class Bundle:
    """A tuple, or an instance of a class that `is_frozen`."""

    items: tuple["Value", ...]
    cls: Any = None


@dataclass(frozen=True, eq=False)
class Reference:
    """A pointer to a record, or to an array's first element."""

    kind: ArrayKind | RecordKind
    code: str
    places: frozenset[Place]
    born: int  # on the translator's clock, to tell whether what it names was replaced afterwards
    stale: str = ""  # where that happened, if it is known already


@dataclass(frozen=True, eq=False)
class Unusable:
    """What a variable holds where paths meet that disagree. It is an error only to use it."""

    why: str


Value = Known | Held | Bundle | Reference | Unusable


@dataclass(frozen=True, eq=False)
class Walk:
    """What a loop can go through: `at` gives the item for a count from 0 to `length` - 1."""

    length: Value
    at: Callable[[Value], Value]
    once: bool = False  # it cannot be kept, as Python would use an iterator up
    uneven: bool = False  # its items are best reached by a constant count
    bounds: tuple[Value, Value] | None = None  # of a range with a step of 1
    described_as = "sequence"


@dataclass(frozen=True)
class PointerForm:
    kind: ArrayKind | RecordKind
    places: frozenset[Place]
    stale: str = ""

    @property
    def name(self) -> str:
        return self.kind.name


Form = NumberKind | EnumKind | TupleKind | PointerForm  # a variable's type


def known(value: Any) -> Known:
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "if" or (value.ndim and value.itemsize < 4):
            if value.ndim:
                raise RefusalError(
                    f"a NumPy array of {value.dtype} does not count as Python's numbers do. Make "
                    "it a list where it is defined, with .tolist()."
                )
            return Known(value.item())
        return Known(value if value.ndim else value.item())
    return Known(value)


def bundle(items: Iterable[Value], cls: Any = None) -> Value:
    items = tuple(items)
    constants = [item.value for item in items if isinstance(item, Known)]
    if cls is None and len(constants) == len(items):
        return Known(tuple(constants))
    if len(items) > LONGEST_TUPLE:
        raise RefusalError(f"a tuple that is no constant may have {LONGEST_TUPLE} items.")
    return Bundle(items, cls)


def as_bundle(value: Value) -> Bundle | None:
    if isinstance(value, Known):
        cls = type(value.value)
        if cls is tuple or is_frozen(cls):
            return Bundle(tuple(map(known, items_of(value.value))), None if cls is tuple else cls)
    return value if isinstance(value, Bundle) else None


def scalar_kind(value: Value) -> NumberKind | EnumKind | None:
    if not isinstance(value, Known):
        return value.kind if isinstance(value, Held) else None
    constant = value.value
    if isinstance(constant, enum.Enum):
        return enum_kind(type(constant))
    if isinstance(constant, bool | float | str):
        return BOOL if isinstance(constant, bool) else TEXT if isinstance(constant, str) else FLOAT
    if not isinstance(constant, int):
        return None
    if not -(2**63) <= constant < 2**63:
        raise RefusalError("a whole number may have 63 bits and a sign. Use a float, or two ints.")
    return INT if -(2**31) <= constant < 2**31 else LONG


def as_number(kind: object) -> NumberKind | None:
    """What it is in arithmetic."""
    if isinstance(kind, EnumKind):
        return INT if issubclass(kind.cls, int) else None
    if isinstance(kind, NumberKind) and kind != TEXT:
        return kind if kind in _RANK else INT
    return None


def described(value: Value) -> str:
    if isinstance(value, Held | Reference):
        name = value.kind.name
    elif isinstance(value, Known):
        if value.value is None:
            return "None"
        name = getattr(value.value, "described_as", type(value.value).__name__)
    else:
        name = value.cls.__name__ if isinstance(value, Bundle) and value.cls else "tuple"
    return f"{'an' if str(name)[0] in 'aeiouAEIOU' else 'a'} {name}"


def united(first: Any, second: Any) -> Any:
    """The form, or the kind, that holds all values of both; None if there is none."""
    if first is NOTHING_YET or second is NOTHING_YET:
        return second if first is NOTHING_YET else first
    if first is None or second is None or first == second:
        return first and second
    if (left := as_number(first)) and (right := as_number(second)):
        return max(left, right, key=_RANK.index)
    match first, second:
        case TupleKind(), TupleKind() if len(first.items) == len(second.items):
            items = tuple(map(united, first.items, second.items))
            alike = first.cls is second.cls
            tuples = all(issubclass(x.cls or tuple, tuple) for x in (first, second))
            if all(items) and (alike or tuples):
                return TupleKind(items, first.cls if alike else None)
        case ArrayKind(), ArrayKind() if first.length == second.length:
            element = united(first.element, second.element)
            return element and ArrayKind(element, first.length)
        case PointerForm(), PointerForm() if first.kind == second.kind:
            places = first.places | second.places
            return PointerForm(first.kind, places, first.stale or second.stale)
    return None


def is_table(constant: Any) -> bool:
    return isinstance(constant, tuple | list | range | bytes | np.ndarray)


def table_kind(rows: Any) -> ArrayKind:
    """How a constant sequence lies in memory."""
    kinds = {_constant_kind(row, 0) for row in rows}
    element = functools.reduce(united, kinds) if kinds else None
    if element is None:
        raise RefusalError(
            "a table that is read by a run-time index needs items of one type, and rows of one "
            "length, at least 1. Pad the short rows, or use `if`."
        )
    return ArrayKind(_settled(element), len(rows))


def _constant_kind(constant: Any, depth: int) -> Any:
    value, cls = known(constant), type(constant)
    if kind := scalar_kind(value):
        return kind
    if depth > 8:
        return None
    if cls is tuple or is_frozen(cls):
        items = tuple(_constant_kind(item, depth + 1) for item in items_of(constant))
        return TupleKind(items, None if cls is tuple else cls) if all(items) else None
    if is_table(constant) and len(constant):
        element = functools.reduce(united, {_constant_kind(x, depth + 1) for x in constant})
        return element and ArrayKind(element, len(constant))
    if is_record(cls) and fits(constant, record := record_kind(cls, {})):
        return record
    return None


def _settled(kind: Kind) -> Kind:
    """A long tuple stays in its table, where a short one is read whole."""
    if isinstance(kind, ArrayKind):
        return ArrayKind(_settled(kind.element), kind.length)
    if not isinstance(kind, TupleKind):
        return kind
    if kind.cls is None and len(kind.items) > 4:
        element = functools.reduce(united, kind.items)
        if element and (len(set(kind.items)) == 1 or len(kind.items) > 16):
            return ArrayKind(_settled(element), len(kind.items))
    return TupleKind(tuple(map(_settled, kind.items)), kind.cls)


def form_of(value: Value) -> Any:
    """None for what no variable can hold at run time."""
    if kind := scalar_kind(value):
        return kind
    if isinstance(value, Reference):
        return PointerForm(value.kind, value.places, value.stale)
    constant: Any = value.value if isinstance(value, Known) else None
    if constant is NOTHING_YET:
        return NOTHING_YET
    if (parts := as_bundle(value)) and (len(parts.items) <= 16 or parts is value or parts.cls):
        items = tuple(map(form_of, parts.items))
        return TupleKind(items, parts.cls) if all(items) else None
    if (is_table(constant) and len(constant)) or is_record(type(constant)):
        try:
            stored: Any = table_kind([constant]).element
        except RefusalError:
            return None
        if isinstance(stored, ArrayKind | RecordKind):
            return PointerForm(stored, frozenset({(CONSTANT,)}))
    return None


def same(first: Value, second: Value) -> bool:
    if not (isinstance(first, Known) and isinstance(second, Known)):
        return first is second
    a, b = first.value, second.value
    return a is b or (type(a) is type(b) and type(a) in (int, float, str) and repr(a) == repr(b))
