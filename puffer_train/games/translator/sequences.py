"""Indexing, slicing, searching and going through tuples, lists, tables, ranges and strings."""

import enum
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from puffer_train.games.language.fields import BOOL, INT, TEXT, ArrayKind, NumberKind, array_of
from puffer_train.games.translator.memory import Slot, holds_objects
from puffer_train.games.translator.operators import (
    Operators,
    constant_of,
    usable,
    whole_kind,
)
from puffer_train.games.translator.values import (
    CONSTANT,
    LONGEST_TUPLE,
    ROW,
    STATE,
    Held,
    Known,
    Reference,
    RefusalError,
    Value,
    Walk,
    as_bundle,
    as_number,
    bundle,
    described,
    is_table,
    known,
    scalar_kind,
    table_kind,
)

FIXED_LENGTH = (
    "Give it a length that is a constant or a games.Size: the largest that it needs, with a count "
    "of the elements in use."
)
_OUT_OF_RANGE = "IndexError: an index is out of range"


@dataclass(frozen=True)
class TableKey:
    """A `games.Table`. Its shape is fixed for a run, and its numbers are read where they lie."""

    member: str  # of the header's Parameters
    element: NumberKind
    rows: int
    columns: int
    described_as = "games.Table"


def is_array(value: Value) -> bool:
    return isinstance(value, Reference) and isinstance(value.kind, ArrayKind)


class Sequences(Operators):
    reads_letters = False  # of a string that is chosen at run time

    def checked_index(self, index: Value, length: Value) -> Value:
        """From 0 to `length` - 1, with a negative one counted from the end; else 0, and raised."""
        code, count = self.as_int(index, "an index"), constant_of(length)
        if (at := constant_of(index)) is not None and count and -count <= at < count:
            return Known(at % count)
        site = self.site(_OUT_OF_RANGE + (f" for a length of {count}" if count is not None else ""))
        return self.compute(
            INT, f"py::index({code}, {self.converted(length, INT)}, raised, {site})"
        )

    def walk(self, value: Value) -> Walk:
        value = usable(value)
        constant: Any = value.value if isinstance(value, Known) else None
        if isinstance(constant, Walk):
            return constant
        if isinstance(constant, range):
            return self.range_walk(
                Known(constant.start), Known(constant.stop), Known(constant.step)
            )
        if isinstance(constant, TableKey):
            return Walk(Known(constant.rows * constant.columns), lambda i: self._entry(constant, i))
        if isinstance(constant, enum.EnumType | dict):
            constant = tuple(constant)
        if is_table(constant) or isinstance(constant, str):
            uneven = len(constant) <= LONGEST_TUPLE and not _fits_a_table(constant)
            return Walk(
                Known(len(constant)), lambda i: self._constant_at(constant, i), False, uneven
            )
        if isinstance(value, Reference) and isinstance(value.kind, ArrayKind):
            return Walk(
                Known(value.kind.length), lambda i: self.element(value, self.converted(i, INT))
            )
        if (parts := as_bundle(value)) and issubclass(parts.cls or tuple, tuple):
            return Walk(
                Known(len(parts.items)), lambda i: self._chosen(parts.items, i), uneven=True
            )
        if isinstance(value, Held) and value.kind == TEXT:
            self.reads_letters = True
            start = f"text_starts[{value.code}]"
            length = self.compute(INT, f"text_starts[{value.code} + 1] - {start}")
            return Walk(
                length, lambda i: self.compute(TEXT, f"letters[{start} + {self.converted(i, INT)}]")
            )
        fix = "Use range, a tuple, a list or an array."
        if hasattr(constant, "once"):
            fix = "A generator goes straight into a `for`, sum, min, max, any, all or list."
        raise RefusalError(f"{described(value)} has no items that a game can reach. {fix}")

    def _constant_at(self, rows: Any, index: Value) -> Value:
        if isinstance(index, Known):
            return known(rows[index.value])
        return self.element(self.table(rows), self.converted(index, INT))

    def _chosen(self, items: tuple[Value, ...], index: Value) -> Value:
        if isinstance(index, Known):
            return items[index.value]
        result = items[0]
        for place, item in enumerate(items[1:], 1):
            result = self.either(self.compare("==", index, Known(place)), item, result)
        return usable(result, "this tuple's item")

    def _entry(self, table: TableKey, index: Value) -> Value:
        kind = as_number(table.element)
        assert kind
        empty = not table.rows * table.columns
        return self.compute(
            kind, "0" if empty else f"p.{table.member}[{self.converted(index, INT)}]"
        )

    def table_entry(self, table: TableKey, row: Value, column: Value) -> Value:
        row = self.checked_index(row, Known(table.rows))
        column = self.checked_index(column, Known(table.columns))
        first = self.binary("*", row, Known(table.columns))
        return self._entry(table, self.binary("+", first, column))

    def range_walk(self, start: Value, stop: Value, step: Value) -> Walk:
        bounds = start, stop, step
        for bound in bounds:
            if whole_kind(bound, "range") != INT:
                code = self.converted(bound, whole_kind(bound, "range"))
                self.raise_if(f"py::saturated({code}) != {code}", "a range needs more than 32 bits")
        first, last, stride = (self.as_int(bound, "range") for bound in bounds)
        constants = [constant_of(bound) for bound in bounds]
        if not constants[2]:
            self.raise_if(f"{stride} == 0", "ValueError: the step of a range is 0")
        length: Value
        if None not in constants and constants[2] and max(map(abs, constants)) < 2**30:
            length = Known(len(range(*constants)))
        elif constants[0] == 0 and constants[2] == 1:
            length = self.compute(INT, f"puffer::max({last}, 0)")
        else:
            length = self.compute(INT, f"py::range_length({first}, {last}, {stride})")

        def at(turn: Value) -> Value:
            if isinstance(turn, Known):
                return self.binary("+", start, self.binary("*", turn, step))
            i = self.converted(turn, INT)
            if constants[2] in (1, -1):  # no overflow, which the C++ compiler may rely on
                return self.compute(INT, f"{first} {'+' if constants[2] > 0 else '-'} {i}")
            return self.compute(INT, f"py::add({first}, py::mul({i}, {stride}))")

        return Walk(length, at, bounds=(start, stop) if constants[2] == 1 else None)

    def item(self, container: Value, index: Value) -> Value:
        constant = container.value if isinstance(container, Known) else None
        if isinstance(index, Known) and isinstance(index.value, slice):
            return self._slice(container, index.value)
        if isinstance(constant, dict):
            return self.looked_up(constant, index, None)
        if isinstance(index, Known) and constant is not None and hasattr(constant, "__members__"):
            return self.looked_up(dict(constant.__members__), index, None)
        if (parts := as_bundle(index)) and parts.items:
            if isinstance(constant, TableKey) and len(parts.items) == 2:
                return self.table_entry(constant, *parts.items)
            if not isinstance(constant, np.ndarray):
                return self.load(self.item_slot(container, index))
            for part in parts.items:
                container = self.item(container, part)
            return container
        walk = self.walk(container)
        if walk.once or (constant_of(walk.length) == 0 and not isinstance(constant, TableKey)):
            raise RefusalError(
                f"{described(container)} has no item to give. Index a list or tuple."
            )
        return walk.at(self.checked_index(index, walk.length))

    def item_slot(self, container: Value, index: Value) -> Slot:
        if (parts := as_bundle(index)) and parts.items:
            if not (isinstance(container, Reference) and self.has_array_methods(container)):
                raise RefusalError("only a field takes [row, column]. Write [row][column].")
            if any(isinstance(x, Known) and isinstance(x.value, slice) for x in parts.items):
                raise RefusalError("[row, column] takes no slice. Write a loop over the rows.")
            *outer, index = parts.items
            for part in outer:
                container = self.item(container, part)
        if isinstance(container, Known) and isinstance(
            container.value, list | dict | np.ndarray | TableKey
        ):
            self.check_writable(frozenset({(CONSTANT,)}))
        if not (isinstance(container, Reference) and isinstance(container.kind, ArrayKind)):
            raise RefusalError(f"{described(usable(container))} has no element to set. Use a list.")
        at = self.checked_index(index, Known(container.kind.length))
        return self.element_slot(container, self.converted(at, INT))

    def has_array_methods(self, array: Reference) -> bool:
        """Uncompiled, it is `Cells`, and no plain list."""
        return all(
            place[0] in (STATE, ROW) or (place[0], "cells") in self.lessons
            for place in array.places
        )

    def looked_up(self, mapping: dict[Any, Any], key: Value, default: Value | None) -> Value:
        """In a constant dict. Without a default, a key that is not there raises."""
        if isinstance(key, Known) and getattr(key.value, "__hash__", None) and key.value in mapping:
            return known(mapping[key.value])
        if isinstance(key, Known) and default:
            return default
        place = self.place_of(list(map(known, mapping)), key)
        missing = self.compare("<", place, Known(0))
        if not default:
            self.raise_if(self.converted(missing, BOOL), "KeyError: no such key or member")
        found = self._constant_at(tuple(mapping.values()), self.either(missing, Known(0), place))
        return self.either(missing, default, found) if default else found

    def place_of(self, items: list[Value], wanted: Value) -> Value:
        """Of the first that is equal, or -1."""
        place: Value = self.compute(INT, "-1")
        for index, item in reversed(list(enumerate(items))):
            equal = self.converted(self.compare("==", item, wanted), BOOL)
            place = self.compute(INT, f"{equal} ? {index} : {self.converted(place, INT)}")
        return place

    def _slice(self, container: Value, bounds: slice) -> Value:
        constant = container.value if isinstance(container, Known) else None
        if isinstance(constant, tuple | str | range | np.ndarray):
            return known(constant[bounds])
        if (parts := as_bundle(container)) and issubclass(parts.cls or tuple, tuple):
            return bundle(parts.items[bounds])
        if not (is_array(container) or isinstance(constant, list)):
            raise RefusalError(f"{described(container)} cannot be sliced. Use a loop over a range.")
        return self.listed(self.sliced(self.walk(container), bounds))

    def between(self, container: Value, start: Value, stop: Value) -> Value:
        """`container[start:stop]`. One whose length varies can only be gone through."""
        bounds = [x.value if isinstance(x, Known) else x for x in (start, stop)]
        if all(isinstance(bound, int | None) for bound in bounds):
            return self._slice(container, slice(*bounds))
        if isinstance(container, Reference) and not holds_objects(container.kind):
            container = self.copy_of(container)  # the loop may change the original
        walk, born = self.walk(container), self.tick()
        length = self.converted(walk.length, INT)
        first, last = (
            Held(INT, whole)
            if bound is None
            else self.compute(INT, f"py::slice_end({self.as_int(end, 'a slice')}, {length})")
            for bound, end, whole in zip(bounds, (start, stop), ("0", length), strict=True)
        )
        places = self.range_walk(first, last, Known(1))

        def at(turn: Value) -> Value:
            item = walk.at(places.at(turn))
            return replace(item, born=born) if isinstance(item, Reference) else item

        return Known(Walk(places.length, at, once=True))

    def repeated(self, items: Value, times: Value) -> Value:
        """`[0] * 8`."""
        if not isinstance(constant_of(times), int):
            raise RefusalError(f"a list's length must be known. {FIXED_LENGTH}")
        walk = self.walk(items)

        def at(turn: Value) -> Value:
            once = constant_of(walk.length) == 1
            item = walk.at(Known(0) if once else self.binary("%", turn, walk.length))
            if isinstance(item, Reference):
                raise RefusalError(
                    "every element would be the same row or record. Make each anew, as in "
                    "[[0] * 3 for _ in range(3)]."
                )
            return item

        return self.listed(Walk(self.binary("*", walk.length, times), at))

    def sliced(self, walk: Walk, bounds: slice) -> Walk:
        chosen = self.walk(Known(range(constant_of(walk.length))[bounds]))
        return Walk(chosen.length, lambda i: walk.at(chosen.at(i)))

    def set_slice(self, container: Value, bounds: slice, value: Value) -> None:
        if not (isinstance(container, Reference) and isinstance(container.kind, ArrayKind)):
            self.item_slot(container, Known(0))  # which refuses it
        assert isinstance(container, Reference) and isinstance(container.kind, ArrayKind)
        targets = range(container.kind.length)[bounds]
        count = constant_of(self.walk(value).length)
        if count != len(targets) or holds_objects(container.kind):
            raise RefusalError(
                f"this slice takes exactly {len(targets)} numbers, as an array keeps its length. "
                "Set rows and records in a loop."
            )
        if len(targets) <= LONGEST_TUPLE:
            for target, item in zip(targets, self.unpacked(value, count), strict=True):
                self.store(self.element_slot(container, str(target)), item)
            return
        source, places = self.listed(self.walk(value)), self.walk(Known(targets))
        self.repeat(
            count,
            lambda i: self.store(
                self.element_slot(container, self.converted(places.at(Held(INT, i)), INT)),
                self.element(source, i),
            ),
        )

    def listed(self, walk: Walk) -> Reference:
        """A new list of its items."""
        count, made = constant_of(walk.length), list[Reference]()
        if count is None:
            raise RefusalError(f"a list's length must be known. {FIXED_LENGTH}")
        self.replace_all(frozenset({(self.position(),)}))

        def put(i: str) -> None:
            item = walk.at(Held(INT, i))
            made.append(self.allocate(array_of(self.stored_kind(item), count)))
            self.store(self.element_slot(made[0], i), item)

        array_of(INT if count < 1 else BOOL, count)
        self.repeat(count, put)
        return made[0]

    def unpacked(self, value: Value, count: int | None = None) -> list[Value]:
        walk = self.walk(value)
        length = constant_of(walk.length)
        if length is None or length > (count or LONGEST_TUPLE) or length != (count or length):
            wanted = f"{count} are needed" if count else f"at most {LONGEST_TUPLE} can be unpacked"
            has = "no fixed number of" if length is None else length
            raise RefusalError(f"{described(value)} has {has} items here, and {wanted}.")
        return [walk.at(Known(index)) for index in range(length)]

    def contains(self, container: Value, wanted: Value) -> Value:
        constant = container.value if isinstance(container, Known) else None
        if (
            isinstance(constant, str | range)
            and isinstance(wanted, Known)
            and scalar_kind(wanted) == (TEXT if isinstance(constant, str) else INT)
        ):
            return Known(wanted.value in constant)
        if scalar_kind(container) == TEXT:
            if scalar_kind(wanted) != TEXT:
                raise RefusalError(f"a string cannot hold {described(wanted)}. Look for a letter.")
            long = self.converted(self.compare("!=", self.walk(wanted).length, Known(1)), BOOL)
            self.raise_if(long, "compiled, `in` looks for one letter in a string")
        if isinstance(constant, set | frozenset):  # a set's own order changes from run to run
            container = Known(tuple(sorted(constant, key=repr)))
        walk = self.walk(container)
        count = constant_of(walk.length)
        found: Value = Known(False)
        if count is not None and count <= 16:
            for item in self.unpacked(Known(walk)):
                found = self.binary("|", found, self.compare("==", item, wanted))
            return found
        edges = []

        def test(item: Value) -> None:
            yes, no = self.fork(self.compare("==", item, wanted))
            if self.arrive(yes):
                edges.extend(self.leave_with(Known(True)))
            self.arrive(no)

        self.loop(walk, (), test)
        return self.arrive_with(edges + self.leave_with(found))


def _fits_a_table(rows: Any) -> bool:
    try:
        table_kind(rows)
    except RefusalError:
        return False
    return True
