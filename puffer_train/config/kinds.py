"""The kinds of value that a key can take: how each is read, checked, described and written."""

import ast
import contextlib
import json
import math
import numbers
import os
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

from puffer_train.config.ini import Written

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?(\d[\d_]*(\.[\d_]*)?|\.\d[\d_]*)(e[-+]?\d{1,3})?", re.IGNORECASE)
_COMMA_NUMBER = re.compile(r"[-+]?\d[\d.]*,[\d,.]+(e[-+]?\d+)?", re.IGNORECASE)
_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)
_COMMA_ADVICE = "Write decimals with a point (0.5) and group digits with _ (10_000)."


class BadValueError(ValueError):
    """A value is not of its kind. The text, if any, is advice."""


def read_number(value: object) -> int | float:
    """An int where `value` is whole, so that large seeds and step counts stay exact."""
    if isinstance(value, str):
        text = value.strip().replace("−", "-")
        if _COMMA_NUMBER.fullmatch(text):
            raise BadValueError(_COMMA_ADVICE)
        if len(text) > 400 or not _NUMBER.fullmatch(text):
            raise BadValueError
        try:
            exact = Decimal(text)
        except InvalidOperation:
            raise BadValueError from None
        value = int(exact) if exact == exact.to_integral_value() else float(exact)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise BadValueError
    number = int(value) if isinstance(value, numbers.Integral) else float(value)
    if not abs(number) < 1e300:  # NaN fails this too
        raise BadValueError
    return number


@dataclass(frozen=True)
class Kind:
    allowed: str  # completes "must be ..."
    read: Callable[[Any], Any]  # from text or a Python value; raises BadValueError
    write: Callable[[Any], str] = str
    holds: type = str


def integer(low: int, high: int = 2**31 - 1) -> Kind:
    def read(value: Any) -> int:
        number = read_number(value)
        if number != int(number) or not low <= number <= high:
            raise BadValueError
        return int(number)

    bits = high.bit_length()
    most = f"2^{bits} - 1" if bits > 30 and high == 2**bits - 1 else f"{high:_}"
    allowed = f"a whole number from {low} to {most}"
    return Kind(allowed, read, lambda value: f"{value:_}" if value >= 100_000 else str(value), int)


def real(allowed: str, fits: Callable[[float], bool]) -> Kind:
    def read(value: Any) -> float:
        if not fits(number := float(read_number(value))):
            raise BadValueError
        if abs(number) > 3e38:
            raise BadValueError("It has to fit a 32-bit float.")
        return number

    return Kind(allowed, read, lambda value: repr(value).removesuffix(".0"), float)


def choice(*choices: str, **synonyms: str) -> Kind:
    meanings = {word: word for word in choices} | synonyms
    allowed = f"{', '.join(choices[:-1])} or {choices[-1]}"
    return Kind(allowed, lambda value: _look_up(_word(value).replace("-", "_"), meanings))


def text(allowed: str) -> Kind:
    def read(value: Any) -> str:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(value, str) or not value or re.search(r"[\0\r\n]", value):
            raise BadValueError
        return str(value)

    return Kind(allowed, read)


def or_none(kind: Kind, word: str = "none") -> Kind:
    """`word` stands for None; so do `none` and `off`, unless a flag takes them for false."""
    words = (word,) if kind is FLAG else (word, "none", "off")
    return Kind(
        f"{kind.allowed}, or {word}",
        lambda value: None if value is None or _word(value) in words else kind.read(value),
        lambda value: word if value is None else kind.write(value),
        kind.holds,
    )


def _word(value: object) -> str:
    return str(value).strip().lower()


def _look_up(word: str, meanings: Mapping[str, Any]) -> Any:
    if word not in meanings:
        raise BadValueError
    return meanings[word]


def _read_flag(value: Any) -> bool:
    return _look_up(_word(value), _FLAGS | {"1": True, "0": False, "none": False})


def _read_device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", _word(value)):
        raise BadValueError
    return _word(value)


def _read_literal(value: Any) -> Any:
    if not isinstance(value, Written):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    word = _word(value)
    if word in _FLAGS or word == "none":
        return _FLAGS.get(word)
    if _COMMA_NUMBER.fullmatch(word):
        raise BadValueError(f"{_COMMA_ADVICE} A list goes in brackets: [1, 2].")
    if _NUMBER.fullmatch(word.replace("−", "-")):
        number = read_number(word)
        # 1.0 stays a float, as a keyword argument's type can matter; 3e7 is a count.
        return float(number) if "." in word and "e" not in word else number
    if word.lstrip("+-") == "inf":
        return float(word[-4:])
    if value[:1] not in tuple("[({'\""):
        return str(value)
    for parse in (_python_literal, json.loads):
        with contextlib.suppress(*_PARSE_ERRORS), warnings.catch_warnings(action="ignore"):
            return parse(str(value))
    raise BadValueError("Check its brackets, and put quotes round the text inside them.")


def _python_literal(text: str) -> Any:
    """With `inf` as a number."""

    class Infinities(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return ast.Constant(math.inf) if node.id == "inf" else node

    return ast.literal_eval(Infinities().visit(ast.parse(text, mode="eval")))


def without_arrays(value: Any) -> Any:
    """As text holds it: arrays are lists, and their numbers Python's."""
    if type(value) is dict:
        return dict(map(without_arrays, value.items()))
    if type(value) in (list, tuple):
        return type(value)(map(without_arrays, value))
    return value.tolist() if hasattr(type(value), "tolist") else value


def _write_literal(value: Any) -> str:
    """Raises BadValueError for an object that text cannot stand for."""
    try:
        value = without_arrays(value)
    except RecursionError:
        raise BadValueError from None
    if value is None or isinstance(value, bool):
        return _word(value)
    if isinstance(value, float) and math.isfinite(value):
        return format(Decimal(repr(value)), "f") + (".0" if abs(value) >= 1e16 else "")
    is_bare = isinstance(value, str) and re.fullmatch(r"[^\W\d][\w./-]*|/[\w./ -]*\w", value)
    if is_bare and _read_literal(Written(value)) == value:
        return value
    # Escaped, so that nothing inside a string can be taken for a comment.
    written = repr(value).replace("#", r"\x23").replace(";", r"\x3b")
    back = _read_literal(Written(written))
    if type(back) is not type(value) or repr(back) != repr(value):
        raise BadValueError
    return written


FLAG = Kind("true or false", _read_flag, _word, bool)
DEVICE = Kind("auto, cpu, cuda or cuda:N", _read_device)
NUMBER = real("a number", lambda x: True)
# Of an [env] value. Only the environment knows its type, so text is read as a literal.
LITERAL = Kind(
    "a number, true, false, none, text, or a list or dictionary of them",
    _read_literal,
    _write_literal,
)
