"""Attributes and methods of the game, its records, tuples and enums; and making new ones."""

import dataclasses
import enum
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from puffer_train.core.errors import did_you_mean
from puffer_train.games.language.arrays import ArrayOf
from puffer_train.games.language.classes import Record, signature_of
from puffer_train.games.language.fields import (
    INT,
    LONG,
    NO_DEFAULT,
    ArrayKind,
    EnumKind,
    RecordKind,
    default_of,
    is_frozen,
    item_names,
    kind_of,
    record_kind,
)
from puffer_train.games.language.parameters import Declared
from puffer_train.games.translator import prelude
from puffer_train.games.translator.memory import Slot, holds_objects
from puffer_train.games.translator.operators import is_own, usable
from puffer_train.games.translator.sequences import FIXED_LENGTH, Sequences, TableKey, is_array
from puffer_train.games.translator.values import (
    CONSTANT,
    Bundle,
    Held,
    Known,
    Reference,
    RefusalError,
    Value,
    as_bundle,
    described,
    is_table,
    known,
    scalar_kind,
)

_RESIZING = ("append", "extend", "insert", "pop", "remove", "clear")


@dataclass(frozen=True, eq=False)
class Intrinsic:
    """A function that the translator carries out itself, on values."""

    name: str
    run: Callable[..., Value | None]
    described_as = "function"


@dataclass(frozen=True, eq=False)
class Bound:
    function: Any
    receiver: Value
    described_as = "method"


@dataclass(frozen=True, eq=False)
class Members:
    """An object whose attributes are all that there is to it, such as `step`."""

    described_as: str
    members: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Super:
    receiver: Value
    after: type
    described_as = "super()"


def class_of(value: Value) -> Any:
    """None for numbers, strings, tuples and arrays that are not known."""
    if isinstance(value, Known):
        return type(value.value)
    return getattr(getattr(value, "kind", value), "cls", None)


def bound_arguments(
    name: str, signature: inspect.Signature, values: list[Value], named: dict[str, Value]
) -> dict[str, Any]:
    try:
        return signature.bind(*values, **named).arguments
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "nothing"
        raise RefusalError(f"`{name}`: {error}. In a compiled game it takes: {takes}.") from None


class Objects(Sequences):
    state: Reference  # `self` of the game
    keys: dict[str, Callable[[], Value]]  # reads each of its parameters

    def call(self, function: Any, values: list[Value], named: dict[str, Value]) -> Value:
        raise NotImplementedError

    def attribute(self, owner: Value, name: str) -> Value:
        constant = owner.value if isinstance(owner, Known) else None
        cls = class_of(usable(owner))
        if isinstance(owner, Reference) and isinstance(owner.kind, RecordKind):
            if name in owner.kind.names:
                return self.load(self.member(owner, name))
            if owner.kind is self.state.kind and name in self.keys:
                return self.keys[name]()
            if name == "copy" and getattr(cls, name, None) is Record.copy:
                return Known(Intrinsic(name, lambda: self.copy_of(owner)))
            return self._of_class(owner, cls.__mro__, name)
        if isinstance(constant, Members):
            if name not in constant.members:
                raise _no_attribute(constant.described_as, name, constant.members)
            return Known(constant.members[name])
        if isinstance(constant, Super):
            order = class_of(constant.receiver).__mro__
            return self._of_class(constant.receiver, order[order.index(constant.after) + 1 :], name)
        if (parts := as_bundle(owner)) and parts.cls and name in item_names(parts.cls):
            return parts.items[item_names(parts.cls).index(name)]
        if method := self._built_in_method(owner, name):
            return Known(method)
        member = inspect.getattr_static(cls, name, None)
        runs = isinstance(member, types.FunctionType | property) and name not in ("name", "value")
        if isinstance(owner, Held) and isinstance(owner.kind, EnumKind) and not runs:
            return self._of_enum_member(owner, name)
        if isinstance(owner, Known) and not runs:
            if not hasattr(constant, name):
                raise _no_attribute(
                    getattr(constant, "__name__", cls.__name__), name, dir(constant)
                )
            if isinstance(getattr(constant, name), Declared):
                raise RefusalError(f"a parameter's value belongs to a game. Write self.{name}.")
            return known(getattr(constant, name))
        if cls:
            return self._of_class(owner, cls.__mro__, name)
        raise RefusalError(
            f"{described(owner)} has no `{name}` when compiled. Use operators or a loop."
        )

    def _of_class(self, owner: Value, order: tuple[type, ...], name: str) -> Value:
        cls = class_of(owner)
        member = next((vars(base)[name] for base in order if name in vars(base)), NO_DEFAULT)
        if member is NO_DEFAULT:
            raise _no_field(cls, name)
        if isinstance(member, types.FunctionType):
            return Known(Bound(member, self.kept(owner)))
        if isinstance(member, property):
            return self.call(member.fget, [owner], {})
        if isinstance(member, staticmethod | classmethod):
            return Known(member.__get__(None, cls))
        if hasattr(type(member), "__get__"):
            raise RefusalError(
                f"`{name}` is a {type(member).__name__}, which is not compiled. Make it a method "
                "or a plain @property."
            )
        return known(member)

    def _of_enum_member(self, member: Held, name: str) -> Value:
        assert isinstance(member.kind, EnumKind)
        whole, members = issubclass(member.kind.cls, int), list(member.kind.cls)
        if whole and name == "value":
            return Held(INT, member.code)
        if not all(hasattr(each, name) for each in members):
            raise _no_attribute(member.kind.name, name, dir(members[0]))
        place = self.place_of(list(map(Known, members)), member) if whole else member
        values = Known(tuple(getattr(each, name) for each in members))
        assert isinstance(place, Held)
        return self.walk(values).at(Held(INT, place.code))

    def _built_in_method(self, owner: Value, name: str) -> Any:
        constant = owner.value if isinstance(owner, Known) else None
        parts, cls = as_bundle(owner), class_of(owner)
        if cls and is_own(cls, name) and name != "_replace":
            return None
        if isinstance(constant, TableKey):
            methods = {
                "at": Intrinsic(name, lambda row, column: self.table_entry(constant, row, column)),
                "size": Intrinsic(name, lambda: self.walk(owner).length),
            }
            if name not in (*methods, "rows", "columns"):
                raise _no_attribute("games.Table", name, (*methods, "rows", "columns"))
            return methods.get(name)
        if isinstance(constant, dict) and name == "get":
            nothing = Known(None)
            return Intrinsic(name, lambda key, x=nothing, /: self.looked_up(constant, key, x))
        if isinstance(constant, dict) and name in ("keys", "values", "items"):
            return Intrinsic(name, lambda: Known(tuple(getattr(constant, name)())))
        if parts and parts.cls and name == "_replace":
            return Intrinsic(name, lambda **changes: self.with_changes(owner, **changes))
        if scalar_kind(owner) in (INT, LONG) and name in ("bit_count", "bit_length"):
            return Bound(getattr(prelude, name), self.kept(owner))
        listed = is_array(owner) or isinstance(constant, list)
        if (listed or parts or is_table(constant)) and name in ("count", "index"):
            return Bound(getattr(prelude, name), self.kept(owner))
        return self._list_method(owner, name) if listed else None

    def _list_method(self, owner: Value, name: str) -> Any:
        if name in _RESIZING:
            raise RefusalError(f"`{name}` would change a list's length. {FIXED_LENGTH}")
        if name in ("sort", "reverse"):
            return Bound(getattr(prelude, name), self.kept(owner))
        if name == "copy":
            return Intrinsic(name, lambda: self.shallow_copy(owner))
        if name != "fill":
            return None
        if not (isinstance(owner, Reference) and self.has_array_methods(owner)):
            raise RefusalError("only a games.Array has `fill`. Set a list's elements in a loop.")
        return Intrinsic(name, lambda value: self.fill(self.whole(owner), value))

    def shallow_copy(self, value: Value) -> Value:
        if as_bundle(value) or scalar_kind(value):
            return value
        copy = self.copy_of(value)
        if holds_objects(copy.kind):
            raise RefusalError(
                "this copy would share its rows or records with the original. Use copy.deepcopy."
            )
        return copy

    def attribute_slot(self, owner: Value, name: str) -> Slot:
        if isinstance(owner, Reference) and isinstance(owner.kind, RecordKind):
            if name in owner.kind.names:
                return self.member(owner, name)
            if owner.kind is self.state.kind and name in self.keys:
                raise RefusalError(
                    f"`{name}` is a parameter, which all worlds share. Copy it to a field in "
                    "`reset`, and change that."
                )
            raise _no_field(owner.kind.cls, name)
        if isinstance(usable(owner), Known) and not as_bundle(owner):
            self.check_writable(frozenset({(CONSTANT,)}))
        raise RefusalError(f"{described(owner)} cannot be changed. Make it a games.Record.")

    def set_attribute(self, owner: Value, name: str, value: Value) -> None:
        if self.has_setter(owner, name):
            self.call(inspect.getattr_static(class_of(owner), name).fset, [owner, value], {})
        else:
            self.store(self.attribute_slot(owner, name), value)

    @staticmethod
    def has_setter(owner: Value, name: str) -> bool:
        return bool(getattr(inspect.getattr_static(class_of(owner), name, None), "fset", None))

    def new_array(self, annotation: ArrayOf) -> Value:
        kind = kind_of(annotation, {})
        assert isinstance(kind, ArrayKind)
        array = self.allocate(kind)
        self.lessons[self.position(), "cells"] = True
        self.initialise(self.whole(array))
        return array

    def new_object(self, cls: Any, values: list[Value], named: dict[str, Value]) -> Value:
        if issubclass(cls, enum.Enum):
            return self.call(
                Intrinsic(cls.__name__, lambda x, /: self._member(cls, x)), values, named
            )
        _check_plain(cls)
        if is_frozen(cls):
            given = bound_arguments(cls.__name__, inspect.signature(cls), values, named)
            names = item_names(cls)
            return Bundle(tuple(given.get(x) or known(default_of(cls, x)) for x in names), cls)
        kind = record_kind(cls, {})
        signature = signature_of(kind) if issubclass(cls, Record) else inspect.signature(cls)
        given = bound_arguments(cls.__name__, signature, values, named)
        record = self.allocate(kind)
        for name, default in zip(kind.names, kind.defaults, strict=True):
            if name in given:
                self.store(self.member(record, name), given[name])
            else:
                self.initialise(self.member(record, name), default)
        return record

    def _member(self, cls: type[enum.Enum], value: Value) -> Value:
        if issubclass(cls, enum.IntFlag):
            return self.binary("|", value, Known(0))
        if class_of(value) is cls:
            return value
        return self.looked_up({member.value: member for member in cls}, value, None)

    def with_changes(self, value: Value, /, **changes: Value) -> Value:
        cls = class_of(value)
        if not (is_frozen(cls) or dataclasses.is_dataclass(cls)):
            raise RefusalError(f"{described(value)} is no dataclass. Take a .copy() and change it.")
        fields = {name: self.attribute(value, name) for name in item_names(cls)}
        return self.new_object(cls, [], fields | changes)


def _check_plain(cls: type) -> None:
    """Refuse a class whose instances would hold or do more than their fields say."""
    for name in ("__init__", "__post_init__", "__new__", "__setattr__", "__getattribute__"):
        if is_own(cls, name):
            raise RefusalError(
                f"{cls.__name__} has its own `{name}`, which is not compiled. Declare each field "
                "in the class, as `score: int = 0`, and let a function make it."
            )


def _no_attribute(owner: str, name: str, names: Any) -> RefusalError:
    public = [each for each in names if not each.startswith("_")]
    hint = did_you_mean(name, public)
    if len(public) < 10 or not hint:
        hint += f" It has: {', '.join(public[:20])}."
    return RefusalError(f"{owner} has no `{name}`.{hint}")


def _no_field(cls: type, name: str) -> RefusalError:
    fields = [x for base in cls.__mro__ for x in (*inspect.get_annotations(base), *vars(base))]
    hint = did_you_mean(name, (x for x in fields if x != name and not x.startswith("_")))
    return RefusalError(
        f"{cls.__name__} has no field `{name}`.{hint} A field is declared in the class with its "
        f"type, as `{name}: int`."
    )
