"""Python's built-in functions, `math`, and the functions of `games`."""

import builtins
import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from puffer_train.games.language import maths
from puffer_train.games.language.fields import BOOL, FLOAT, INT, LONG, NO_DEFAULT
from puffer_train.games.translator import prelude
from puffer_train.games.translator.objects import Objects
from puffer_train.games.translator.operators import constant_of, number_kind, whole_kind
from puffer_train.games.translator.values import (
    NOTHING_YET,
    Held,
    Known,
    RefusalError,
    Value,
    Walk,
    as_bundle,
    as_number,
    bundle,
    is_table,
    known,
    scalar_kind,
    united,
)

ZERO, NONE = Known(0), Known(None)
_FALSE, _NOT_GIVEN = Known(False), Known(NO_DEFAULT)

# The C library's functions of floats, and for which x and y Python raises in their place.
_OUTSIDE_DOMAIN = {
    "acos": "puffer::abs({0}) > 1",
    "asin": "puffer::abs({0}) > 1",
    "atan": "",
    "atan2": "",
    "cbrt": "",
    "copysign": "",
    "cosh": "",
    "erf": "",
    "exp": "",
    "exp2": "",
    "expm1": "",
    "fabs": "",
    "fmod": "{1} == 0",
    "log10": "{0} <= 0",
    "log1p": "{0} <= -1",
    "log2": "{0} <= 0",
    "sinh": "",
    "sqrt": "{0} < 0",
    "tan": "",
    "tanh": "",
}
_OF_TWO = ("atan2", "copysign", "fmod")
_PURE = (abs, bool, chr, divmod, float, int, len, max, min, ord, range, round, str, sum)
_TOO_COSTLY = (math.factorial, math.comb, math.perm)


def folded(function: Any, values: list[Value], named: dict[str, Value]) -> Value | None:
    """The result of a function that changes nothing, if it can be had now."""
    owner = getattr(function, "__self__", None)
    if not (owner is math or isinstance(owner, str) or any(function is x for x in _PURE)):
        return None
    given: list[Any] = [*values, *named.values()]
    if not all(isinstance(x, Known) and _is_plain(x.value) for x in given):
        return None
    if function in _TOO_COSTLY and not all(
        isinstance(x.value, int) and x.value < 999 for x in given
    ):
        return None
    keywords = {name: x.value for name, x in zip(named, given[len(values) :], strict=True)}
    try:
        return known(function(*(x.value for x in given[: len(values)]), **keywords))
    except (ArithmeticError, ValueError, TypeError):
        return None


def _is_plain(constant: Any) -> bool:
    if is_table(constant) or isinstance(constant, dict | set | frozenset):
        return len(constant[: 2**20 + 1] if isinstance(constant, range) else constant) <= 2**20
    return isinstance(constant, int | float | str)


class Functions(Objects):
    @functools.cached_property
    def intrinsics(self) -> dict[Any, Callable[..., Value]]:
        table: dict[Any, Callable[..., Value]] = {
            abs: self._abs,
            bool: lambda x=_FALSE, /: self.truth(x),
            enumerate: self._enumerate,
            float: lambda x=ZERO, /: self.compute(FLOAT, self.as_float(x, "float")),
            int: lambda x=ZERO, /: self._whole(x, "int", ""),
            len: lambda items, /: self.walk(items).length,
            list: lambda items, /: self.listed(self.walk(items)),
            max: functools.partial(self._extreme, True),
            min: functools.partial(self._extreme, False),
            range: self._range,
            reversed: self._reversed,
            round: lambda number: self._whole(number, "round", "PT_LIBM(rintf)"),
            tuple: lambda items, /: bundle(self.unpacked(items)),
            zip: self._zip,
            copy.copy: lambda x: self.shallow_copy(x),
            copy.deepcopy: lambda x: x if as_bundle(x) or scalar_kind(x) else self.copy_of(x),
            dataclasses.replace: self.with_changes,
            math.ceil: lambda x, /: self._whole(x, "math.ceil", "PT_LIBM(ceilf)"),
            math.floor: lambda x, /: self._whole(x, "math.floor", "puffer::floor"),
            math.trunc: lambda x, /: self._whole(x, "math.trunc", ""),
            math.sin: lambda x, /: self._sine_and_cosine(x)[0],
            math.cos: lambda x, /: self._sine_and_cosine(x)[1],
            math.log: self._log,
            maths.count_bits: lambda mask: self._of_bits("count_bits", mask),
            maths.lowest_bit: lambda mask: self._of_bits("lowest_bit", mask),
            maths.interpreted: lambda: _FALSE,
            maths.product: self._product,
            maths.i64: lambda number=ZERO: self.widened(number),
            prelude.is_unset: lambda x: Known(isinstance(x, Known) and x.value is NOTHING_YET),
        }
        for sized in (maths.u8, maths.i8, maths.u16, maths.i16):
            table[sized] = table[builtins.int]
        for name in _OUTSIDE_DOMAIN:
            run = self._of_two_floats if name in _OF_TWO else self._of_float
            table[getattr(math, name)] = functools.partial(run, name)
        return table

    def _abs(self, x: Value, /) -> Value:
        if number_kind(x, "abs") == FLOAT:
            return self.compute(FLOAT, f"puffer::abs({self.converted(x, FLOAT)})")
        return self._pick(self.compare("<", x, ZERO), self.binary("-", ZERO, x), x)

    def _pick(self, condition: Value, first: Value, second: Value) -> Value:
        """As `either`, and for numbers with no jump."""
        kinds = scalar_kind(first), scalar_kind(second)
        if isinstance(condition, Known) or not all(map(as_number, kinds)):
            return self.either(condition, first, second)
        kind = united(*kinds)
        choice = f"{self.converted(first, kind)} : {self.converted(second, kind)}"
        return self.compute(kind, f"{self.converted(condition, BOOL)} ? {choice}")

    def _extreme(
        self,
        greatest: bool,
        first: Value,
        /,
        *more: Value,
        key: Value = NONE,
        default: Value = _NOT_GIVEN,
    ) -> Value:
        if not more or key is not NONE:
            items = bundle((first, *more)) if more else first
            given = [] if default is _NOT_GIVEN else [default]
            return self.call(prelude.extreme, [items, Known(greatest), key, *given], {})
        for other in more:
            first = self._pick(self.compare(">" if greatest else "<", other, first), other, first)
        return first

    def _whole(self, x: Value, use: str, rounding: str, kind: Any = INT) -> Value:
        if number_kind(x, use) != FLOAT:
            return self.compute(whole_kind(x, use), self.converted(x, whole_kind(x, use)))
        site = self.site(f"OverflowError: a float is NaN, or too large for an {kind.name}")
        rounded = f"{rounding}({self.converted(x, FLOAT)})"
        return self.compute(kind, f"py::truncated<{self.c_type(kind)}>({rounded}, raised, {site})")

    def widened(self, number: Value) -> Value:
        """As a whole number of 64 bits."""
        return self.compute(LONG, self.converted(self._whole(number, "games.i64", "", LONG), LONG))

    def _of_float(self, name: str, x: Value, /) -> Value:
        return self._from_library(name, x)

    def _of_two_floats(self, name: str, x: Value, y: Value, /) -> Value:
        return self._from_library(name, x, y)

    def _from_library(self, name: str, *values: Value) -> Value:
        codes = [self.as_float(value, f"math.{name}") for value in values]
        if outside := _OUTSIDE_DOMAIN.get(name, "{0} <= 0"):
            self.raise_if(outside.format(*codes), f"ValueError: math.{name} is not defined there")
        return self.compute(FLOAT, f"PT_LIBM({name}f)({', '.join(codes)})")

    def _log(self, x: Value, base: Value = NONE, /) -> Value:
        log = self._from_library("log", x)
        return log if base is NONE else self.binary("/", log, self.call(math.log, [base], {}))

    def _sine_and_cosine(self, angle: Value) -> tuple[Value, ...]:
        """A game that needs one mostly needs the other, and the two share their work."""
        key = "sincos", self.as_float(angle, "math.sin or math.cos")
        if key not in self.path.remembered:
            both = self.declare("puffer::SinCos")
            self.emit(f"{both} = py::sincos({key[1]});")
            self.path.remembered[key] = bundle(Held(FLOAT, f"{both}.{x}") for x in ("sin", "cos"))
        parts = as_bundle(self.path.remembered[key])
        assert parts
        return parts.items

    def _of_bits(self, name: str, mask: Value) -> Value:
        return self.compute(INT, f"puffer::{name}({self.as_bits(mask, f'games.{name}')})")

    def as_bits(self, mask: Value, use: str) -> str:
        whole_kind(mask, use)
        return f"pt::u64({self.converted(mask, LONG)})"

    def _product(self, a: Value, b: Value) -> Value:
        if FLOAT not in (number_kind(x, "games.product") for x in (a, b)):
            return self.binary("*", a, b)
        factors = f"{self.converted(a, FLOAT)}, {self.converted(b, FLOAT)}"
        return self.compute(FLOAT, f"puffer::product({factors})")

    def _range(self, start: Value, stop: Value = NONE, step: Value = NONE, /) -> Value:
        start, stop = (ZERO, start) if stop is NONE else (start, stop)
        walk = self.range_walk(start, stop, Known(1) if step is NONE else step)
        return Known(dataclasses.replace(walk, once=True))

    def _enumerate(self, iterable: Value, start: Value = ZERO) -> Value:
        walk = self.walk(iterable)
        whole_kind(start, "enumerate")

        def at(turn: Value) -> Value:
            return bundle((turn if start is ZERO else self.binary("+", turn, start), walk.at(turn)))

        return Known(Walk(walk.length, at, once=True, uneven=walk.uneven))

    def _reversed(self, items: Value, /) -> Value:
        walk = self.walk(items)
        last = self.binary("-", walk.length, Known(1))
        backwards = dataclasses.replace(walk, at=lambda i: walk.at(self.binary("-", last, i)))
        return Known(dataclasses.replace(backwards, once=True))

    def _zip(self, first: Value, /, *more: Value, strict: Value = _FALSE) -> Value:
        walks = [self.walk(each) for each in (first, *more)]
        length = walks[0].length
        if constant_of(strict) is None:
            raise RefusalError("`strict` must be True or False.")
        for walk in walks[1:]:
            unequal = self.compare("!=", walk.length, length)
            if constant_of(strict) and constant_of(unequal) is not False:
                self.raise_if(self.converted(unequal, BOOL), "ValueError: zip of unequal lengths")
            length = self._extreme(False, length, walk.length)
        uneven = any(walk.uneven for walk in walks)
        return Known(Walk(length, lambda i: bundle(x.at(i) for x in walks), True, uneven))
