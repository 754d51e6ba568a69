"""The kinds of value that a key can take: how each is read, checked, described and written."""

import ast
import json
import math
import numbers
import os
import re
import warnings
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

from puffer_train.config.ini import Written

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?(\d[\d_]*(\.[\d_]*)?|\.\d[\d_]*)(e[-+]?\d{1,3})?", re.IGNORECASE)
_COMMA_NUMBER = re.compile(r"[-+]?\d[\d.]*,[\d,.]+(e[-+]?\d+)?", re.IGNORECASE)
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


class Kind:
    def read(self, value: Any) -> Any:
        """The typed value, from text or a Python value. Raises BadValueError."""
        raise NotImplementedError

    def describe(self) -> str:
        """Completes "must be ..."."""
        raise NotImplementedError

    def write(self, value: Any) -> str:
        return str(value)


@dataclass(frozen=True)
class Integer(Kind):
    low: int
    high: int = 2**31 - 1

    def read(self, value: Any) -> int:
        number = read_number(value)
        if number != int(number) or not self.low <= number <= self.high:
            raise BadValueError
        return int(number)

    def describe(self) -> str:
        bits = self.high.bit_length()
        high = f"2^{bits} - 1" if bits > 30 and self.high == 2**bits - 1 else f"{self.high:_}"
        return f"a whole number from {self.low} to {high}"

    def write(self, value: int) -> str:
        return f"{value:_}" if value >= 100_000 else str(value)


@dataclass(frozen=True)
class Real(Kind):
    low: float = -math.inf
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False

    def read(self, value: Any) -> float:
        number = float(read_number(value))
        on_edge = (self.open_low and number == self.low) or (self.open_high and number == self.high)
        if on_edge or not self.low <= number <= self.high:
            raise BadValueError
        if abs(number) > 3e38:
            raise BadValueError("It has to fit a 32-bit float.")
        return number

    def describe(self) -> str:
        if self.low == -math.inf:
            return "a number"
        if self.high == math.inf:
            return f"a number {'above' if self.open_low else 'of at least'} {self.low:g}"
        low = f"above {self.low:g}, up" if self.open_low else f"from {self.low:g}"
        return f"a number {low} to {'below ' if self.open_high else ''}{self.high:g}"

    def write(self, value: float) -> str:
        return repr(value).removesuffix(".0")


class Flag(Kind):
    def read(self, value: Any) -> bool:
        flag = {**_FLAGS, "1": True, "0": False, "none": False}.get(str(value).strip().lower())
        if flag is None:
            raise BadValueError
        return flag

    def describe(self) -> str:
        return "true or false"

    def write(self, value: bool) -> str:
        return str(value).lower()


class Choice(Kind):
    def __init__(self, *choices: str, **synonyms: str) -> None:
        self.choices, self._synonyms = choices, synonyms

    def read(self, value: Any) -> str:
        choice = str(value).strip().lower().replace("-", "_")
        choice = self._synonyms.get(choice, choice)
        if choice not in self.choices:
            raise BadValueError
        return choice

    def describe(self) -> str:
        return f"{', '.join(self.choices[:-1])} or {self.choices[-1]}"


class Device(Kind):
    def read(self, value: Any) -> str:
        device = str(value).strip().lower()
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", device):
            raise BadValueError
        return device

    def describe(self) -> str:
        return "auto, cpu, cuda or cuda:N"


@dataclass(frozen=True)
class Text(Kind):
    what: str

    def read(self, value: Any) -> str:
        text = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(text, str) or not text or re.search(r"[\0\r\n]", text):
            raise BadValueError
        return str(text)

    def describe(self) -> str:
        return self.what


@dataclass(frozen=True)
class OrNone(Kind):
    """`word` stands for None; so do `none` and `off`, unless a flag takes them for false."""

    kind: Kind
    word: str = "none"

    def read(self, value: Any) -> Any:
        words = (self.word,) if isinstance(self.kind, Flag) else (self.word, "none", "off")
        if value is None or str(value).strip().lower() in words:
            return None
        return self.kind.read(value)

    def describe(self) -> str:
        return f"{self.kind.describe()}, or {self.word}"

    def write(self, value: Any) -> str:
        return self.word if value is None else self.kind.write(value)


class EnvValue(Kind):
    """An [env] value. Only the environment knows its type, so text is read as a literal."""

    def read(self, value: Any) -> Any:
        if not isinstance(value, Written):
            return os.fspath(value) if isinstance(value, os.PathLike) else value
        text, word = str(value), value.strip().lower()
        if word in _FLAGS or word == "none":
            return _FLAGS.get(word)
        if _COMMA_NUMBER.fullmatch(word):
            raise BadValueError(f"{_COMMA_ADVICE} A list goes in brackets: [1, 2].")
        if _NUMBER.fullmatch(word.replace("−", "-")):
            number = read_number(word)
            # 1.0 stays a float, as a keyword argument's type can matter; 3e7 is a count.
            return float(number) if "." in word and "e" not in word else number
        if word.lstrip("+-") == "inf":
            return float(word[-4:] if word[0] in "+-" else word)
        return _literal(text) if text[:1] in tuple("[({'\"") else text

    def describe(self) -> str:
        return "a number, true, false, none, text, or a list or dictionary of them"

    def write(self, value: Any) -> str:
        """Raises BadValueError for an object that text cannot stand for."""
        if hasattr(value, "tolist"):
            value = value.tolist()
        if value is None or isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, float) and math.isfinite(value):
            return format(Decimal(repr(value)), "f") + (".0" if abs(value) >= 1e16 else "")
        is_bare = isinstance(value, str) and re.fullmatch(r"[^\W\d][\w./-]*|/[\w./ -]*\w", value)
        if is_bare and self.read(Written(value)) == value:
            return value
        # Escaped, so that nothing inside a string can be taken for a comment.
        text = repr(value).replace("#", r"\x23").replace(";", r"\x3b")
        back = self.read(Written(text))
        if type(back) is not type(value) or repr(back) != repr(value):
            raise BadValueError
        return text


def _literal(text: str) -> Any:
    for parse in (ast.literal_eval, json.loads):
        try:
            with warnings.catch_warnings(action="ignore"):
                return parse(text)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            continue
    raise BadValueError("Check its brackets, and put quotes round the text inside them.")
