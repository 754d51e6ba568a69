"""Those of Python's functions that the language can say itself. They are inlined like a user's."""

import math
from typing import Any

from puffer_train.games.translator.values import NOTHING_YET


def is_unset(value: Any) -> bool:
    """The translator answers this itself: true until a loop has taught it the variable's type."""
    return value is NOTHING_YET


def total(items: Any, /, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def product(items: Any, /, *, start: Any = 1) -> Any:
    for item in items:
        start = start * item
    return start


def length(items: Any, /) -> int:
    return sum(1 for _ in items)


def any_of(items: Any, /) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def all_of(items: Any, /) -> bool:
    return not any(not item for item in items)


def first(items: Any, /, *default: Any) -> Any:
    for item in items:
        return item
    if not default:
        raise StopIteration("`next` finds no item")
    return default[0]


def extreme(items: Any, greatest: bool, key: Any, *default: Any) -> Any:
    best = best_score = NOTHING_YET
    found = False
    for item in items:
        score = item if key is None else key(item)
        if is_unset(best) or not found or (score > best_score if greatest else score < best_score):
            best, best_score = item, score
        found = True
    if found:
        return best
    if not default:
        raise ValueError("min or max of no items")
    return default[0]


def count(items: Any, wanted: Any, /) -> int:
    return sum(item == wanted for item in items)


def index(items: Any, wanted: Any, /) -> int:
    for place, item in enumerate(items):
        if item == wanted:
            return place
    raise ValueError("`index` does not find the item")


def reverse(items: Any, /) -> None:
    for place in range(len(items) // 2):
        items[place], items[-1 - place] = items[-1 - place], items[place]


def sort(items: Any, /, *, reverse: bool = False) -> None:
    for end in range(1, len(items)):
        item, place = items[end], end
        while place and (items[place - 1] < item if reverse else item < items[place - 1]):
            items[place] = items[place - 1]
            place -= 1
        items[place] = item


def in_order(items: Any, /, *, reverse: bool = False) -> Any:
    result = list(items)
    sort(result, reverse=reverse)
    return result


def quotient_and_rest(a: Any, b: Any, /) -> Any:
    return a // b, a % b


def power(base: Any, exp: Any) -> Any:
    return base**exp


def float_power(base: Any, exponent: Any, /) -> Any:
    return float(base) ** exponent


def bit_count(x: int, /) -> int:
    from_zero, count = abs(x), 0
    while from_zero > 0:
        from_zero, count = from_zero & from_zero - 1, count + 1
    return count


def bit_length(x: int, /) -> int:
    length = 0
    while abs(x) >> length > 0:
        length += 1
    return length


def gcd(a: int, b: int, /) -> int:
    while b:
        a, b = b, a % b
    return abs(a | 0)


def isqrt(n: int, /) -> int:
    if n < 0:
        raise ValueError("isqrt of a negative number")
    root = n | 0
    while root > 1 and root > n // root:
        root = n // root + (root - n // root) // 2
    return root


def hypot(*sides: float) -> float:
    return math.sqrt(sum(float(side) * side for side in sides))


def dist(p: Any, q: Any, /) -> float:
    return math.sqrt(sum(float(a - b) ** 2 for a, b in zip(p, q, strict=True)))


def degrees(angle: float, /) -> float:
    return angle * (180 / math.pi)


def radians(angle: float, /) -> float:
    return angle * (math.pi / 180)


def isclose(a: float, b: float, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> bool:
    return a == b or abs(a - b) <= max(rel_tol * max(abs(a), abs(b)), abs_tol) < math.inf


def isnan(x: float, /) -> bool:
    return x != x


def isinf(x: float, /) -> bool:
    return abs(x) == math.inf


def isfinite(x: float, /) -> bool:
    return abs(x) < math.inf


FUNCTIONS: dict[Any, Any] = {
    sum: total,
    any: any_of,
    all: all_of,
    next: first,
    sorted: in_order,
    divmod: quotient_and_rest,
    pow: power,
    math.prod: product,
    math.pow: float_power,
    math.gcd: gcd,
    math.isqrt: isqrt,
    math.hypot: hypot,
    math.dist: dist,
    math.degrees: degrees,
    math.radians: radians,
    math.isclose: isclose,
    math.isnan: isnan,
    math.isinf: isinf,
    math.isfinite: isfinite,
}
NAMES = {ours: theirs.__name__ for theirs, ours in FUNCTIONS.items()}
