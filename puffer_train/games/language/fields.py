"""The types of a game's state, read from its annotations."""

import copy
import dataclasses
import enum
import inspect
import linecache
import numbers
import re
import sys
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.games.language.maths import SizedInt
from puffer_train.games.language.parameters import Declared, Length

MOST_STATE_BYTES, MOST_FIELDS, MOST_TYPE_DEPTH = 2**26, 1024, 8
NO_DEFAULT: Any = object()


@dataclass(frozen=True)
class ArrayAnnotation:
    element: Any
    lengths: tuple[Any, ...]


class RecordBase:
    """Of `Record` and `Game`. It remembers where a class stands, which a notebook cannot tell."""

    _defined_at: typing.ClassVar[tuple[str, int]]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name in ("__init_subclass__", "__new__"):
            frame = frame.f_back
        cls._defined_at = frame.f_code.co_filename, frame.f_lineno


@dataclass(frozen=True)
class NumberKind:
    name: str  # as a user writes it
    dtype: np.dtype[Any]


BOOL, INT = NumberKind("bool", np.dtype(bool)), NumberKind("int", np.dtype("int32"))
LONG, FLOAT = NumberKind("games.i64", np.dtype("int64")), NumberKind("float", np.dtype("float32"))
TEXT = NumberKind("str", np.dtype("int32"))  # a string's place among those of the program


@dataclass(frozen=True)
class EnumKind:
    """An IntEnum is held as its value, and any other as its place among the members."""

    cls: type[enum.Enum]
    dtype = INT.dtype

    @property
    def name(self) -> str:
        return self.cls.__name__

    @cached_property
    def codes(self) -> dict[Any, int]:
        return {x: int(x) if isinstance(x, int) else place for place, x in enumerate(self.cls)}


@dataclass(frozen=True)
class ArrayKind:
    element: "Kind"
    length: int

    @property
    def name(self) -> str:
        return f"list of {self.length} {self.element.name}"

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype((self.element.dtype.base, (self.length, *self.element.dtype.shape)))


@dataclass(frozen=True)
class TupleKind:
    """What cannot change: a tuple, or with `cls` a NamedTuple or a frozen dataclass."""

    items: tuple[Any, ...]  # kinds
    cls: Any = None

    @property
    def name(self) -> str:
        inside = ", ".join(item.name for item in self.items)
        return self.cls.__name__ if self.cls else f"tuple[{inside}]"

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return _struct(self.items)


@dataclass(frozen=True)
class RecordKind:
    cls: type
    names: tuple[str, ...]
    items: tuple["Kind", ...]
    defaults: tuple[Any, ...] = dataclasses.field(compare=False)

    @property
    def name(self) -> str:
        return self.cls.__name__

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return _struct(self.items)


Kind = NumberKind | EnumKind | ArrayKind | TupleKind | RecordKind


def _struct(items: tuple[Kind, ...]) -> np.dtype[Any]:
    """Laid out as C++ does it, where an empty struct has one byte."""
    members: list[Any] = [(f"m{place}", item.dtype) for place, item in enumerate(items)]
    return np.dtype(members or [("empty", "u1")], align=True)


class BadTypeError(UsageError):
    """Its message lacks the place."""


def kind_of(
    annotation: Any, sizes: Mapping[str, Any], default: Any = NO_DEFAULT, depth: int = 0
) -> Kind:
    """`sizes` are the values of the game's parameters. A list's length is that of its default."""
    if depth > MOST_TYPE_DEPTH:
        raise BadTypeError(
            f"types may nest {MOST_TYPE_DEPTH} deep, and none may hold itself. Keep an index into "
            "an array in place of the object."
        )
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    for plain, kind in ((bool, BOOL), (int, INT), (float, FLOAT)):
        if annotation is plain:
            return kind
    if isinstance(annotation, SizedInt):
        return NumberKind(repr(annotation), np.dtype(annotation.dtype))
    if isinstance(annotation, ArrayAnnotation) and annotation.lengths:
        array = kind_of(annotation.element, sizes, depth=depth + len(annotation.lengths))
        for length in reversed(annotation.lengths):
            array = array_of(array, _length(length, sizes))
        return array
    if origin is list and isinstance(default, list) and default:
        return array_of(kind_of(arguments[0], sizes, default[0], depth + 1), len(default))
    if origin is tuple and arguments and ... not in arguments:
        return _tuple_of([kind_of(item, sizes, depth=depth + 1) for item in arguments])
    if isinstance(annotation, type) and issubclass(annotation, enum.Enum):
        return enum_kind(annotation)
    if is_record(annotation) and not hasattr(annotation, "_parameters"):
        record = record_kind(annotation, sizes, depth + 1)
        return _tuple_of(record.items, annotation) if is_frozen(annotation) else record
    if origin is list or annotation is list or isinstance(annotation, ArrayAnnotation):
        raise BadTypeError(
            "an array needs a fixed length. Write games.Array[int, 8], or `list[int] = [0] * 8`, "
            "and keep a count of the elements in use."
        )
    raise BadTypeError(
        f"a compiled game cannot hold a {getattr(annotation, '__name__', annotation)}. Use int, "
        "float, bool, an enum, a tuple, a games.Record or a games.Array[int, 8]."
    )


def enum_kind(cls: type[enum.Enum]) -> NumberKind | EnumKind:
    if issubclass(cls, enum.IntFlag):
        return INT
    if issubclass(cls, enum.Flag | str | float | tuple) or not len(cls):
        raise BadTypeError(f"make {cls.__name__} an Enum, IntEnum or IntFlag, with members.")
    if not all(-(2**31) <= code < 2**31 for code in EnumKind(cls).codes.values()):
        raise BadTypeError(f"the values of {cls.__name__} must fit in 32 bits.")
    return EnumKind(cls)


def array_of(element: Kind, length: int) -> ArrayKind:
    if length < 1:
        raise BadTypeError(f"an array needs at least one element, not {length}.")
    _check_bytes(length * element.dtype.itemsize)
    return ArrayKind(element, length)


def _check_bytes(count: int) -> None:
    if count > MOST_STATE_BYTES:
        raise BadTypeError(
            f"this makes {count:,} bytes, and the limit is {MOST_STATE_BYTES >> 20} MiB. Use "
            "games.u8 for small numbers, and a games.Table for what never changes."
        )


def _length(length: Any, sizes: Mapping[str, Any]) -> int:
    if typing.get_origin(length) is typing.Literal:
        length = typing.get_args(length)[0]
    try:
        length = length.of(sizes) if isinstance(length, Length) else length
    except (KeyError, TypeError):
        length = None
    if not isinstance(length, numbers.Integral):
        raise BadTypeError(
            "an array's length must be a whole number or, in the game's own fields, a games.Size."
        )
    return int(length)


def _tuple_of(items: typing.Sequence[Kind], cls: Any = None) -> TupleKind:
    if any(isinstance(item, ArrayKind | RecordKind) for item in items):
        raise BadTypeError("a tuple in a field cannot hold an array or a record. Use games.Record.")
    return TupleKind(tuple(items), cls)


def is_record(cls: Any) -> bool:
    return isinstance(cls, type) and (
        issubclass(cls, RecordBase) or dataclasses.is_dataclass(cls) or is_frozen(cls)
    )


def is_frozen(cls: Any) -> bool:
    if dataclasses.is_dataclass(cls):
        return bool(cls.__dataclass_params__.frozen)  # type: ignore[union-attr]
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


def item_names(cls: Any) -> tuple[str, ...]:
    """Of a class that `is_frozen`."""
    return cls._fields if issubclass(cls, tuple) else tuple(x.name for x in dataclasses.fields(cls))


def items_of(value: Any) -> tuple[Any, ...]:
    """Of a tuple, or of an instance of a frozen dataclass."""
    if isinstance(value, tuple):
        return value
    return tuple(getattr(value, name) for name in item_names(type(value)))


def record_kind(cls: type, sizes: Mapping[str, Any], depth: int = 0) -> RecordKind:
    found: dict[str, tuple[Kind, Any]] = {}
    owners = {name: c for c in reversed(cls.__mro__) for name in inspect.get_annotations(c)}
    for name, owner in owners.items():
        default = default_of(cls, name)
        if owner.__module__.startswith(__package__) or isinstance(default, Declared):
            continue
        try:
            annotation = _evaluated(inspect.get_annotations(owner)[name], owner)
            if (typing.get_origin(annotation) or annotation) in (typing.ClassVar, typing.Final):
                continue
            kind = kind_of(annotation, sizes, default, depth)
            if default is not NO_DEFAULT and not fits(default, kind):
                raise BadTypeError(f"its default, {default!r:.60}, is no {kind.name}.")
            found[name] = kind, default
            if len(found) > MOST_FIELDS:
                raise BadTypeError(f"a class may have {MOST_FIELDS:,} fields. Use an array.")
            _check_bytes(sum(kind.dtype.itemsize for kind, _ in found.values()))
        except BadTypeError as error:
            raise UsageError(f"{place_of(owner, name)}: field `{name}`: {error}") from None
    kinds, defaults = zip(*found.values(), strict=True) if found else ((), ())
    return RecordKind(cls, tuple(found), kinds, defaults)


def default_of(cls: Any, name: str) -> Any:
    if issubclass(cls, tuple):
        return cls._field_defaults.get(name, NO_DEFAULT)
    if field := getattr(cls, "__dataclass_fields__", {}).get(name):
        if field.default_factory is not dataclasses.MISSING:
            return field.default_factory()
        return NO_DEFAULT if field.default is dataclasses.MISSING else field.default
    return getattr(cls, name, NO_DEFAULT)


def _evaluated(annotation: Any, owner: type) -> Any:
    """Under `from __future__ import annotations` it is text."""
    annotation = getattr(annotation, "__forward_arg__", annotation)
    if not isinstance(annotation, str):
        return annotation
    inherited = {name: x for cls in reversed(owner.__mro__) for name, x in vars(cls).items()}
    fields = inspect.get_annotations(owner)
    names = {n: x for n, x in inherited.items() if n not in fields or isinstance(x, Declared)}
    module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    methods = (x.__globals__ for x in vars(owner).values() if inspect.isfunction(x))
    try:
        return _evaluated(eval(annotation, next(methods, {}) | module, names), owner)
    except Exception as error:
        raise BadTypeError(
            f"its type cannot be worked out ({error}). Define what it names at the top of the file."
        ) from None


def place_of(cls: type, member: str = "") -> str:
    """FILE:LINE of a class, or of the line that declares one of its members."""
    try:
        file, first = vars(cls).get("_defined_at") or (
            inspect.getfile(cls),
            inspect.getsourcelines(cls)[1],
        )
    except (OSError, TypeError):
        return cls.__name__
    declares = re.compile(rf"\s*(def\s+)?{re.escape(member)}\s*[:=(]")
    lines = enumerate(linecache.getlines(file)[first:] if member else [], first + 1)
    return f"{file}:{next((number for number, line in lines if declares.match(line)), first)}"


def fits(value: Any, kind: Kind) -> bool:
    match kind:
        case EnumKind():
            return isinstance(value, kind.cls)
        case ArrayKind():
            whole = isinstance(value, list) and len(value) == kind.length
            return whole and all(fits(item, kind.element) for item in value)
        case TupleKind():
            whole = type(value) is (kind.cls or tuple) and len(items_of(value)) == len(kind.items)
            return whole and all(map(fits, items_of(value), kind.items))
        case RecordKind():
            parts = (getattr(value, name, None) for name in kind.names)
            return type(value) is kind.cls and all(map(fits, parts, kind.items))
    if kind == FLOAT or not isinstance(value, numbers.Integral):
        return kind == FLOAT and isinstance(value, numbers.Real)
    low, high = (0, 1) if kind == BOOL else (np.iinfo(kind.dtype).min, np.iinfo(kind.dtype).max)
    return low <= int(value) <= high


def zero_of(kind: Kind, default: Any = NO_DEFAULT) -> Any:
    """A new value: a copy of the default that shares nothing, even with itself, or else zeros."""
    given = default is not NO_DEFAULT
    match kind:
        case ArrayKind():
            if not given and isinstance(kind.element, NumberKind):
                return [zero_of(kind.element)] * kind.length
            items = default if given else [NO_DEFAULT] * kind.length
            return [zero_of(kind.element, item) for item in items]
        case RecordKind():
            record: Any = object.__new__(kind.cls)
            for name, item, own in zip(kind.names, kind.items, kind.defaults, strict=True):
                setattr(record, name, zero_of(item, getattr(default, name) if given else own))
            return record
        case _ if given:
            return copy.copy(default)
        case EnumKind():
            return next(iter(kind.cls))
        case TupleKind(cls=None):
            return tuple(map(zero_of, kind.items))
        case TupleKind():
            own_defaults = (default_of(kind.cls, name) for name in item_names(kind.cls))
            return kind.cls(*map(zero_of, kind.items, own_defaults))
    return kind.dtype.type(0).item()
