"""Operators, with Python's meaning. csrc/game/python.h has the C++ that they call."""

import ast
import enum
import operator
from collections.abc import Callable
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
    NumberKind,
)
from puffer_train.games.translator.memory import MOST_CONSTANT_BYTES, Memory
from puffer_train.games.translator.values import (
    CONSTANT,
    LONGEST_TUPLE,
    Bundle,
    Held,
    Known,
    Reference,
    RefusalError,
    Unusable,
    Value,
    as_bundle,
    as_number,
    bundle,
    described,
    known,
    scalar_kind,
    united,
)

OPERATORS: dict[type, tuple[str, Callable[[Any, Any], Any]]] = {
    ast.Add: ("+", operator.add),
    ast.Sub: ("-", operator.sub),
    ast.Mult: ("*", operator.mul),
    ast.Div: ("/", operator.truediv),
    ast.FloorDiv: ("//", operator.floordiv),
    ast.Mod: ("%", operator.mod),
    ast.Pow: ("**", operator.pow),
    ast.LShift: ("<<", operator.lshift),
    ast.RShift: (">>", operator.rshift),
    ast.BitAnd: ("&", operator.and_),
    ast.BitOr: ("|", operator.or_),
    ast.BitXor: ("^", operator.xor),
    ast.MatMult: ("@", operator.matmul),
    ast.Eq: ("==", operator.eq),
    ast.NotEq: ("!=", operator.ne),
    ast.Lt: ("<", operator.lt),
    ast.LtE: ("<=", operator.le),
    ast.Gt: (">", operator.gt),
    ast.GtE: (">=", operator.ge),
}
_FUNCTIONS = dict(OPERATORS.values())
_WRAPPING = {"+": "add", "-": "sub", "*": "mul"}
_OVERFLOW = "a whole number overflows its bits"
_BY_ZERO = "ZeroDivisionError: division by zero"


def usable(value: Value, what: str = "this value") -> Value:
    if isinstance(value, Unusable):
        raise RefusalError(f"{what} {value.why}.")
    return value


def number_kind(value: Value, use: str) -> NumberKind:
    if kind := as_number(scalar_kind(usable(value))):
        return kind
    fix = " Use its .value, or make it an IntEnum." * isinstance(scalar_kind(value), EnumKind)
    if isinstance(value, Reference):
        fix = " Work on its parts, one at a time."
    if described(value) in ("a function", "a method"):
        fix = " Call it, with ()."
    raise RefusalError(f"{use} takes a number, not {described(value)}.{fix}")


def whole_kind(value: Value, use: str) -> NumberKind:
    if (kind := number_kind(value, use)) == FLOAT:
        raise RefusalError(
            f"{use} takes a whole number, and this is or may be a float. Write int(...), or "
            "divide with //."
        )
    return united(kind, INT)


def constant_of(value: Value) -> Any:
    """The number, if it is known."""
    return (
        value.value if isinstance(value, Known) and isinstance(value.value, int | float) else None
    )


class Operators(Memory):
    def as_float(self, value: Value, use: str) -> str:
        number_kind(value, use)
        return self.converted(value, FLOAT)

    def as_int(self, value: Value, use: str) -> str:
        """A 64-bit number that does not fit becomes the nearest int, which no check lets pass."""
        if whole_kind(value, use) == LONG:
            return f"py::saturated({self.converted(value, LONG)})"
        return self.converted(value, INT)

    def truth(self, value: Value) -> Value:
        cls = getattr(getattr(usable(value), "kind", value), "cls", None)
        if isinstance(value, Known):
            cls = type(value.value)
            if isinstance(value.value, np.ndarray) or hasattr(value.value, "once"):
                raise RefusalError(f"{described(value)} is neither true nor false. Test its len().")
            return Known(bool(value.value))
        if cls and any(is_own(cls, name) for name in ("__bool__", "__len__")):
            raise RefusalError(f"call the method of {cls.__name__} that tells if it is true.")
        if not isinstance(value, Held):
            return Known(not isinstance(value, Bundle) or bool(value.items))
        if value.kind == TEXT:
            return self.compute(BOOL, f"{value.code} != {self.literal('', TEXT)}")
        if not as_number(value.kind):
            return Known(True)
        return value if value.kind == BOOL else self.compute(BOOL, f"{value.code} != 0")

    def negation(self, value: Value) -> Value:
        truth = self.truth(value)
        if isinstance(truth, Known):
            return Known(not truth.value)
        return self.compute(BOOL, f"!{self.converted(truth, BOOL)}")

    def unary(self, node: ast.unaryop, value: Value) -> Value:
        if isinstance(node, ast.Not):
            return self.negation(value)
        if isinstance(node, ast.Invert):
            if isinstance(value, Known) and isinstance(value.value, enum.IntFlag):
                return Known(~value.value)
            whole_kind(value, "~")
            return self.binary("^", value, Known(-1))
        negative = isinstance(node, ast.USub)
        if (constant := constant_of(value)) is not None:
            return Known(-constant if negative else +constant)
        if number_kind(value, "a sign") == FLOAT:
            return self.compute(FLOAT, "-" * negative + self.converted(value, FLOAT))
        return self.binary("-" if negative else "+", Known(0), value)

    def binary(self, sign: str, left: Value, right: Value) -> Value:
        if folded := _folded(sign, left, right):
            return folded
        first, second = as_bundle(left), as_bundle(right)
        if sign == "+" and first and second and all(map(_is_tuple, (first, second))):
            return bundle(first.items + second.items)
        if sign == "*" and first and _is_tuple(first) and isinstance(constant_of(right), int):
            return bundle(first.items * min(constant_of(right), LONGEST_TUPLE + 1))
        kind = united(number_kind(left, f"`{sign}`"), number_kind(right, f"`{sign}`"))
        if sign == "@":
            raise RefusalError("`@` is not compiled. Write the sum in a loop.")
        if sign == "**":
            return self._power(left, right, united(kind, INT))
        if sign in ("&", "|", "^", "<<", ">>"):
            whole_kind(left, f"`{sign}`"), whole_kind(right, f"`{sign}`")
        if sign in ("<<", ">>"):
            return self._shift(sign, left, right)
        kind = FLOAT if sign == "/" else kind if sign in "&|^" else united(kind, INT)
        a, b, divisor = self.converted(left, kind), self.converted(right, kind), constant_of(right)
        if sign in ("/", "//", "%") and not divisor:
            self.raise_if(f"{b} == 0", _BY_ZERO)
        if sign in ("//", "%"):
            if kind != FLOAT and divisor and divisor > 0 and not divisor & (divisor - 1):
                shift = int(divisor).bit_length() - 1
                return self.compute(kind, f"{a} >> {shift}" if sign == "//" else f"{a} & {b} - 1")
            return self.compute(
                kind, f"py::{'modulo' if sign == '%' else 'floor_divide'}({a}, {b})"
            )
        if sign not in _WRAPPING or kind == FLOAT:
            return self.compute(kind, f"{a} {sign} {b}")
        result = self.compute(kind, f"py::{_WRAPPING[sign]}({a}, {b})")
        if self.strict:
            self.raise_if(
                f"__builtin_{_WRAPPING[sign]}_overflow({a}, {b}, &{result.code})", _OVERFLOW
            )
        return result

    def _shift(self, sign: str, left: Value, right: Value) -> Value:
        # So that `1 << cell` is right on a board of up to 63 cells.
        kind = LONG if sign == "<<" else whole_kind(left, sign)
        a, count = self.converted(left, kind), self.as_int(right, sign)
        if constant_of(right) is None or constant_of(right) < 0:
            self.raise_if(f"{count} < 0", "ValueError: negative shift count")
        if sign == ">>":
            return self.compute(kind, f"py::shift_right({a}, {count})")
        result = self.compute(kind, f"py::shift_left({a}, {count})")
        if self.strict:
            self.raise_if(f"py::shift_right({result.code}, {count}) != {a}", _OVERFLOW)
        return result

    def _power(self, base: Value, exponent: Value, kind: NumberKind) -> Value:
        power = constant_of(exponent)
        if power is not None and power < 0:
            kind = FLOAT
        if power in (2, 3, 4):
            factor = result = self.compute(kind, self.converted(base, kind))
            for _ in range(int(power) - 1):
                result = self.binary("*", result, factor)  # type: ignore[assignment]
            return result
        a, b = self.converted(base, kind), self.converted(exponent, kind)
        if kind == FLOAT:
            self.raise_if(f"{a} == 0 && {b} < 0", "ZeroDivisionError: 0 to a negative power")
            fractional = "ValueError: a negative number to a fractional power"
            self.raise_if(f"{a} < 0 && {b} != puffer::floor({b})", fractional)
            return self.compute(
                kind, f"puffer::sqrt({a})" if power == 0.5 else f"puffer::pow({a}, {b})"
            )
        self.raise_if(f"{b} < 0", "an int to a negative power is a float: write float(x) ** y")
        result = self.compute(kind, f"py::power({a}, {b})")
        if self.strict:
            self.raise_if(f"py::power_overflows({a}, {b})", _OVERFLOW)
        return result

    def compare(self, sign: str, left: Value, right: Value) -> Value:
        if sign == "!=":
            return self.negation(self.compare("==", left, right))
        if folded := _folded(sign, left, right):
            return folded
        kinds = scalar_kind(usable(left)), scalar_kind(usable(right))
        if all(map(as_number, kinds)):
            kind = united(as_number(kinds[0]), as_number(kinds[1]))
        elif sign == "==" and all(kinds):
            if kinds[0] != kinds[1]:
                raise RefusalError(
                    f"{described(left)} never equals {described(right)}. Compare things of one "
                    "type: an Enum has a .value."
                )
            kind = kinds[0]
        else:
            return self._compare_items(sign, left, right)
        return self.compute(
            BOOL, f"{self.converted(left, kind)} {sign} {self.converted(right, kind)}"
        )

    def _compare_items(self, sign: str, left: Value, right: Value) -> Value:
        (first, first_type), (second, second_type) = self._items(left), self._items(right)
        if (
            not first_type
            or first_type is not second_type
            or (sign != "==" and first_type not in (tuple, list))
        ):
            raise RefusalError(
                f"`{sign}` cannot compare {described(left)} with {described(right)}. Compare their "
                "parts, or for two records ask whether one `is` the other."
            )
        result: Value = Known(_FUNCTIONS[sign](len(first), len(second)))
        for a, b in reversed(list(zip(first, second, strict=False))):
            result = self.binary("&", self.compare("==", a, b), result)
            if sign != "==":
                result = self.binary("|", self.compare(sign[0], a, b), result)
        return result

    def _items(self, value: Value) -> tuple[list[Value], Any]:
        """Of something that Python compares item by item, and its class."""
        if parts := as_bundle(value):
            if parts.cls and any(is_own(parts.cls, f"__{x}__") for x in ("eq", "lt", "gt")):
                return [], None
            return list(parts.items), tuple if _is_tuple(parts) else parts.cls
        if isinstance(value, Known) and isinstance(value.value, list):
            return list(map(known, value.value)), list
        # A table's row may have been a list or a tuple.
        if (
            isinstance(value, Reference)
            and isinstance(value.kind, ArrayKind)
            and not _is_constant(value)
        ):
            self.spend(value.kind.length)
            return [self.element(value, str(i)) for i in range(value.kind.length)], list
        return [], None

    def identical(self, left: Value, right: Value) -> Value:
        sides = usable(left), usable(right)
        if isinstance(left, Reference) and isinstance(right, Reference):
            if left.kind != right.kind:
                return Known(False)
            if not (_is_constant(left) or _is_constant(right)):
                return self.compute(BOOL, f"{self.live(left).code} == {self.live(right).code}")
        elif isinstance(left, Known) and isinstance(right, Known):
            return Known(left.value is right.value)
        elif any(isinstance(side, Known) and side.value is None for side in sides):
            return Known(False)
        elif (kind := scalar_kind(left)) == scalar_kind(right) and (
            kind == BOOL or isinstance(kind, EnumKind)
        ):
            return self.compare("==", left, right)
        raise RefusalError("`is` compares records and enums. For anything else write == or !=.")


def _is_constant(reference: Reference) -> bool:
    return any(place[0] == CONSTANT for place in reference.places)


def _is_tuple(parts: Bundle) -> bool:
    return issubclass(parts.cls or tuple, tuple)


def is_own(cls: type | None, method: str) -> bool:
    """Whether the user wrote it, and not a library or a decorator."""
    function = getattr(cls, method, None)
    code, module = getattr(function, "__code__", None), str(getattr(function, "__module__", ""))
    given = module in ("enum", "collections") or module.startswith("puffer_train.games.")
    return code is not None and code.co_filename != "<string>" and not given


def _folded(sign: str, left: Value, right: Value) -> Known | None:
    """None if it is to be left until the game runs, where it may raise or never be reached."""
    if not (isinstance(left, Known) and isinstance(right, Known)):
        return None
    a: Any = left.value
    b: Any = right.value
    plain = (int, float, str, tuple, enum.Enum, type(None), type)
    if not (isinstance(a, plain) and isinstance(b, plain)):
        return None
    if sign in ("**", "<<") and isinstance(a, int) and isinstance(b, int):
        bits = b if sign == "<<" else b * (a.bit_length() - 1)
        if bits > 4096:
            raise RefusalError("this number is far too large: a whole number may have 63 bits.")
    if sign in ("*", "+"):
        lengths = [len(x) if isinstance(x, str | tuple) else x for x in (a, b)]
        sized = any(isinstance(x, str | tuple) for x in (a, b))
        if (
            sized
            and all(isinstance(x, int) for x in lengths)
            and _FUNCTIONS[sign](*lengths) > MOST_CONSTANT_BYTES
        ):
            raise RefusalError("this constant is too long. Read it from a file, as a games.Table.")
    try:
        result = _FUNCTIONS[sign](a, b)
    except (ArithmeticError, ValueError, TypeError):
        return None
    return None if isinstance(result, complex) else known(result)
