"""Arrays, records and constant tables: their C++ types, and reading and writing them.

In Python two names may share a list or a record, and replacing one in its field leaves the old one
to those who hold it. In C++ a field is its bytes. The two agree under two rules: only a new object
may be stored, and nothing may use an object once its bytes were given to another.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from puffer_train.games.keys import single
from puffer_train.games.language.fields import (
    BOOL,
    FLOAT,
    INT,
    LONG,
    NO_DEFAULT,
    TEXT,
    ArrayKind,
    EnumKind,
    Kind,
    NumberKind,
    RecordKind,
    TupleKind,
    array_of,
    items_of,
    zero_of,
)
from puffer_train.games.translator.flow import Flow
from puffer_train.games.translator.values import (
    CONSTANT,
    ELEMENT,
    ROW,
    STATE,
    Bundle,
    Held,
    Known,
    Place,
    PointerForm,
    Reference,
    RefusalError,
    Unusable,
    Value,
    as_bundle,
    as_number,
    described,
    form_of,
    known,
    scalar_kind,
    table_kind,
    united,
)

MOST_LOCAL_BYTES, MOST_CONSTANT_BYTES = 2**16, 2**19
_C_TYPES = {
    "bool": "bool",
    "float32": "float",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "pt::i64",
    "uint8": "pt::u8",
    "uint16": "pt::u16",
}


@dataclass(frozen=True)
class Slot:
    """A field or an element: something that can be assigned to."""

    kind: Kind
    code: str
    places: frozenset[Place]


class Memory(Flow):
    def __init__(self, lessons: dict[Hashable, Any], strict: bool) -> None:
        super().__init__(lessons)
        self.strict = strict  # whether a whole number that overflows raises
        self.read_only = ""  # the method under way, if it may not change the state
        self.definitions: list[str] = []  # of types and tables
        self.texts: dict[str, int] = {}
        self._type_names: dict[Kind, str] = {}
        self._tables: dict[tuple[Kind, str], str] = {}
        self._constant_bytes = 0

    def begin_function(self) -> None:
        super().begin_function()
        self._local_bytes = 0

    def c_type(self, kind: Any) -> str:
        if isinstance(kind, PointerForm):
            return self.c_type(getattr(kind.kind, "element", kind.kind)) + "*"
        if isinstance(kind, NumberKind | EnumKind):
            return _C_TYPES[kind.dtype.name]
        if kind not in self._type_names:
            if isinstance(kind, ArrayKind):
                text = f"using NAME = {self.c_type(kind.element)}[{kind.length}];"
            else:
                members = (f"{self.c_type(item)} m{i}; " for i, item in enumerate(kind.items))
                text = f"struct NAME {{ {''.join(members)}}};"
            name = self._type_names[kind] = f"Type{len(self._type_names)}"
            self.definitions.append(text.replace("NAME", name))
        return self._type_names[kind]

    def literal(self, constant: Any, kind: Kind) -> str:
        if isinstance(kind, EnumKind):
            return self.literal(kind.codes[constant], INT)
        if isinstance(kind, ArrayKind):
            return "{" + ", ".join(self.literal(item, kind.element) for item in constant) + "}"
        if not isinstance(kind, NumberKind):
            record = isinstance(kind, RecordKind)
            names: Any = getattr(kind, "names", ())
            items = [getattr(constant, name) for name in names] if record else items_of(constant)
            return "{" + ", ".join(map(self.literal, items, kind.items)) + "}"
        if kind == TEXT:
            return str(self.texts.setdefault(constant, len(self.texts)))
        if kind == BOOL:
            return "true" if constant else "false"
        if kind == FLOAT:
            number = single(constant)
            special = "PT_NAN" if math.isnan(number) else "PT_INFINITY"
            text = f"{abs(number)!r}f" if math.isfinite(number) else special
            return f"(-{text})" if math.copysign(1, number) < 0 else text
        whole, suffix = int(constant), "LL" * (kind == LONG)
        if whole in (-(2**31), -(2**63)):  # its magnitude would be a literal of a wider type
            return f"({whole + 1}{suffix} - 1)"
        return f"({whole}{suffix})" if whole < 0 else f"{whole}{suffix}"

    def converted(self, value: Value, form: Any) -> str:
        if isinstance(value, Known):
            if isinstance(form, PointerForm):
                return self.element(self.table([value.value], form.kind), "0").code
            return self.literal(value.value, form)
        assert isinstance(value, Held | Reference)
        if isinstance(value, Reference) or value.kind.dtype == form.dtype:
            return value.code
        return f"static_cast<{self.c_type(form)}>({value.code})"

    def narrowed(self, value: Value, kind: NumberKind) -> str:
        """A whole number in a type that may have fewer bits."""
        own = as_number(scalar_kind(value))
        assert own
        code = self.converted(value, own)
        if own.dtype.itemsize <= kind.dtype.itemsize:
            return self.converted(value, kind)
        cast = f"static_cast<{self.c_type(kind)}>({code})"
        if self.strict:
            self.raise_if(f"{cast} != {code}", f"a number does not fit in its {kind.name}")
        return cast

    def table(self, rows: Any, element: Kind | None = None) -> Reference:
        """A constant sequence in memory."""
        self._check_constant_bytes(len(rows))
        kind = array_of(element, len(rows)) if element else table_kind(rows)
        self._check_constant_bytes(kind.dtype.itemsize)
        key = kind, self.literal(rows, kind)
        if key not in self._tables:
            self._constant_bytes += kind.dtype.itemsize
            self._check_constant_bytes(self._constant_bytes)
            name = self._tables[key] = f"table{len(self._tables)}"
            self.definitions.append(f"const {self.c_type(kind)} {name} = {key[1]};")
        code = f"const_cast<{self.c_type(kind.element)}*>({self._tables[key]})"
        return Reference(kind, code, frozenset({(CONSTANT,)}), self.tick())

    @staticmethod
    def _check_constant_bytes(count: int) -> None:
        if count > MOST_CONSTANT_BYTES:
            raise RefusalError(
                f"constant tables may take {MOST_CONSTANT_BYTES >> 10} KiB. Save a larger one in "
                "a file, and declare it as a games.Table."
            )

    def allocate(self, kind: ArrayKind | RecordKind) -> Reference:
        """A new object, whose bytes are those of the last that this line made."""
        position = self.position()
        kind = _with_leaf(kind, self.lessons.get((position, ELEMENT)))
        self._local_bytes += kind.dtype.itemsize
        if self._local_bytes > MOST_LOCAL_BYTES:
            raise RefusalError(
                f"the lists and records that one method makes may take {MOST_LOCAL_BYTES >> 10} "
                "KiB. Keep a large array in a field, and clear it with .fill(0)."
            )
        name, places = self.declare(self.c_type(kind)), frozenset({(position,)})
        self.replace_all(places)
        return Reference(
            kind, name if isinstance(kind, ArrayKind) else f"(&{name})", places, self.tick()
        )

    def replace_all(self, places: frozenset[Place]) -> None:
        for place in places:
            self.path.replaced[place] = self.tick(), next(iter(self.places()), "")

    def live(self, reference: Reference) -> Reference:
        if where := self.replaced_at(reference, self.path):
            raise RefusalError(
                f"this {reference.kind.name} may have been stored, replaced or made again at "
                f"{where}, and a compiled game keeps no second one. Read it from its field again, "
                "take a .copy() before that line, or change it in place."
            )
        return reference

    def member(self, record: Reference, name: str) -> Slot:
        assert isinstance(record.kind, RecordKind)
        index = record.kind.names.index(name)
        places = frozenset((*place, name) for place in self.live(record).places)
        return Slot(record.kind.items[index], f"{record.code}->m{index}", places)

    def element_slot(self, array: Reference, index: str) -> Slot:
        """`index` is within the array."""
        assert isinstance(array.kind, ArrayKind)
        places = frozenset((*place, ELEMENT) for place in self.live(array).places)
        return Slot(array.kind.element, f"{array.code}[{index}]", places)

    def element(self, array: Reference, index: str) -> Any:
        return self.load(self.element_slot(array, index))

    def load(self, slot: Slot) -> Value:
        kind = slot.kind
        if isinstance(kind, TupleKind):
            return Bundle(tuple(map(self.load, _parts(slot))), kind.cls)
        if isinstance(kind, ArrayKind | RecordKind):
            code = slot.code if isinstance(kind, ArrayKind) else f"(&{slot.code})"
            return Reference(kind, code, slot.places, self.tick())
        key = "load", slot.code
        if key not in self.path.remembered:
            small = isinstance(kind, NumberKind) and kind != TEXT
            self.path.remembered[key] = self.compute((small and as_number(kind)) or kind, slot.code)
        return self.path.remembered[key]

    def check_writable(self, places: frozenset[Place]) -> None:
        roots = {place[0] for place in places}
        if CONSTANT in roots:
            raise RefusalError(
                "this changes a constant, which all worlds share. Keep what changes in a field "
                "of the game, such as `cells: games.Array[int, 8]`."
            )
        if STATE in roots and self.read_only:
            raise RefusalError(
                f"`{self.read_only}` may not change the game's state. Do this in `step`."
            )

    def store(self, slot: Slot, value: Value) -> None:
        self.check_writable(slot.places)
        if not isinstance(slot.kind, ArrayKind | RecordKind):
            return self.write(slot, value)
        if not is_new(value):
            if not isinstance(form_of(value), PointerForm) or as_bundle(value):
                raise _mismatch(slot.kind, value)
            copy = "Store a .copy() of it, or for rows of rows a copy.deepcopy()"
            raise RefusalError(
                f"this would leave {described(value)} in two places, so that a change to one "
                f"showed in the other. {copy}. What was read from a field needs no storing back."
            )
        assert isinstance(value, Reference)
        self.write(slot, value)
        return self.replace_all(slot.places | value.places)

    def write(self, slot: Slot, value: Value) -> None:
        """Copy a value's numbers into the slot."""
        kind = slot.kind
        self.spend()
        self.forget_loads()
        if isinstance(kind, ArrayKind | RecordKind):
            return self._write_object(slot, value)
        if self._widens(slot, value):
            return None
        if isinstance(kind, TupleKind):
            parts = as_bundle(value)
            plain = parts and kind.cls is None and issubclass(parts.cls or tuple, tuple)
            if not (
                parts and len(parts.items) == len(kind.items) and (plain or parts.cls is kind.cls)
            ):
                raise _mismatch(kind, value)
            for part, item in zip(_parts(slot), parts.items, strict=True):
                self.write(part, item)
            return None
        own = scalar_kind(value)
        number, flag = (
            as_number(own),
            isinstance(value, Known) and own == INT and value.value in (0, 1),
        )
        if own == kind or (kind == FLOAT and number) or (kind == BOOL and flag):
            code = self.converted(value, kind)
        elif (
            isinstance(kind, NumberKind)
            and as_number(kind) in (INT, LONG)
            and number not in (None, FLOAT)
        ):
            code = self.narrowed(value, kind)
        else:
            raise _mismatch(kind, value)
        return self.emit(f"{slot.code} = {code};")

    def _widens(self, slot: Slot, value: Value) -> bool:
        """Whether the slot is in a local list, such as [0] * 4, that needs a wider type."""
        if not all(_is_local(place) and set(place[1:]) == {ELEMENT} for place in slot.places):
            return False
        wider = united(slot.kind, form_of(value))
        if (
            not slot.places
            or wider in (None, slot.kind)
            or (
                wider == INT
                and slot.kind.dtype.kind in "iu"
                and not isinstance(slot.kind, EnumKind)
            )
        ):
            return False
        for place in slot.places:
            self.learn(
                (place[0], ELEMENT), united(wider, self.lessons.get((place[0], ELEMENT), wider))
            )
        return self.learned

    def _write_object(self, slot: Slot, value: Value) -> None:
        kind = slot.kind
        if isinstance(value, Known) and isinstance(form := form_of(value), PointerForm):
            value = Reference(form.kind, self.converted(value, form), form.places, self.tick())
        if not isinstance(value, Reference):
            raise _mismatch(kind, value)
        source = self.live(value)
        if isinstance(kind, RecordKind) and kind == source.kind:
            self.emit(f"{slot.code} = *{source.code};")
        elif isinstance(kind, ArrayKind) and kind.length == getattr(source.kind, "length", 0):
            target: Any = self.load(slot)
            self.repeat(
                kind.length,
                lambda i: self.write(self.element_slot(target, i), self.element(source, i)),
            )
        else:
            raise _mismatch(kind, value)

    def repeat(self, count: int, body: Callable[[str], None]) -> None:
        """A loop that sets no variable and never jumps."""
        i = self.declare("int")
        self.emit(f"for ({i} = 0; {i} < {count}; ++{i}) {{")
        self.forget_loads()
        body(i)
        self.emit("}")
        self.forget_loads()

    def whole(self, reference: Reference) -> Slot:
        array = isinstance(reference.kind, ArrayKind)
        code = reference.code if array else f"(*{reference.code})"
        return Slot(reference.kind, code, self.live(reference).places)

    def copy_of(self, value: Value) -> Reference:
        form = form_of(value)
        if not isinstance(form, PointerForm):
            raise RefusalError(f"{described(value)} cannot be copied.")
        copy = self.allocate(form.kind)
        self.write(self.whole(copy), value)
        return copy

    def fill(self, slot: Slot, value: Value) -> None:
        """Set every element, of every row."""
        if isinstance(slot.kind, ArrayKind):
            array: Any = self.load(slot)
            self.repeat(slot.kind.length, lambda i: self.fill(self.element_slot(array, i), value))
        elif isinstance(slot.kind, RecordKind):
            raise RefusalError("every element would be the same record. Set them in a loop.")
        else:
            self.store(slot, value)

    def initialise(self, slot: Slot, default: Any = NO_DEFAULT, zeroed: bool = False) -> None:
        """As `zero_of`. With `zeroed`, zeros need not be written."""
        kind = slot.kind
        if isinstance(kind, RecordKind):
            record: Any = self.load(slot)
            for name, own in zip(kind.names, kind.defaults, strict=True):
                given = own if default is NO_DEFAULT else getattr(default, name)
                self.initialise(self.member(record, name), given, zeroed)
        elif not isinstance(kind, ArrayKind):
            constant = zero_of(kind, default)
            if not zeroed or set(self.literal(constant, kind)) - set("{}, 0.falseL"):
                self.write(slot, known(constant))
        elif default is NO_DEFAULT or len({self.literal(x, kind.element) for x in default}) == 1:
            array: Any = self.load(slot)
            first = default if default is NO_DEFAULT else default[0]
            self.repeat(
                kind.length, lambda i: self.initialise(self.element_slot(array, i), first, zeroed)
            )
        else:
            self.write(slot, self.table(default, kind.element))

    def stored_kind(self, value: Value) -> Kind:
        """Of a list that holds the value."""
        form = form_of(value)
        if isinstance(form, PointerForm):
            return form.kind
        if not form or _has_pointer(form):
            raise RefusalError(
                f"a list cannot hold {described(value)}"
                + (" that holds a list or a record." if form else ". Use -1 or a bool for None.")
            )
        return form


def is_new(value: Value) -> bool:
    """Whether it is all of an object that a method made, and that no field or list holds."""
    return isinstance(value, Reference) and all(_is_local(x) and len(x) == 1 for x in value.places)


def holds_objects(kind: Kind) -> bool:
    """Whether a shallow copy of it would share something."""
    parts = [kind.element] if isinstance(kind, ArrayKind) else getattr(kind, "items", ())
    return any(isinstance(part, ArrayKind | RecordKind) for part in parts)


def _is_local(place: Place) -> bool:
    return place[0] not in (STATE, CONSTANT, ROW)


def _has_pointer(form: Any) -> bool:
    return isinstance(form, PointerForm) or any(map(_has_pointer, getattr(form, "items", ())))


def _parts(slot: Slot) -> list[Slot]:
    assert isinstance(slot.kind, TupleKind)
    places = frozenset((*place, "item") for place in slot.places)
    return [Slot(item, f"{slot.code}.m{i}", places) for i, item in enumerate(slot.kind.items)]


def _with_leaf(kind: Any, leaf: Any) -> Any:
    if isinstance(kind, ArrayKind):
        return replace(kind, element=_with_leaf(kind.element, leaf))
    return united(kind, leaf) or kind


def _mismatch(kind: Kind, value: Value) -> RefusalError:
    if isinstance(value, Unusable):
        return RefusalError(f"this {value.why}.")
    number, fix = as_number(scalar_kind(value)), "Give it a value of that type"
    if number and kind == BOOL:
        fix = "Write bool(...) or a comparison, or declare it as a number"
    elif number and isinstance(kind, EnumKind):
        fix = f"Write {kind.name}(...), or declare it as an int"
    elif number and as_number(kind):
        fix = "Write int(...), round(...) or //, or declare it as a float"
    elif isinstance(kind, ArrayKind) and as_bundle(value):
        fix = "Write list(...)"
    return RefusalError(f"{described(value)} is stored where the type is {kind.name}. {fix}.")
