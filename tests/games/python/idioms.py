"""Each `case_` method is a piece of ordinary Python. An action picks one, and gives it a and b."""

import copy
import dataclasses
import enum
import math
from typing import NamedTuple

import numpy as np

from puffer_train import games

MAP = ("#.S", "..#", "G#.")
LINES = [(0, 1, 2), (1, 2, 3), (3, 0, -1)]
RAGGED = ((1,), (2, 3), (4, 5, 6))
EXTREMES = (math.inf, -math.inf, math.nan)
COSTS = {-1: 0.5, 0: 2, 3: 7}
WEIGHTS = np.arange(6).reshape(2, 3)
AROUND = [(dx, dy) for dx in (-1, 0, 1) for dy in (-1, 0, 1) if dx or dy]


class Way(enum.IntEnum):
    LEFT = -1
    STAY = 0
    RIGHT = 2

    @property
    def doubled(self):
        return 2 * self


class Tile(enum.Enum):
    SAND = 10
    ROCK = 30


class Sides(enum.IntFlag):
    UP = 1
    DOWN = 2


class Vector(NamedTuple):
    x: int
    y: int = 1

    def __add__(self, other):
        return Vector(self.x + other.x, self.y + other.y)

    def __rmul__(self, factor):
        return Vector(factor * self.x, factor * self.y)


@dataclasses.dataclass
class Bag:
    count: int
    things: list[int] = dataclasses.field(default_factory=lambda: [1, 2])


class Unit(games.Record):
    health: int = 5
    at: Vector
    way: Way

    def hurt(self, amount=1):
        self.health -= amount
        return self.health > 0


def scaled(x, /, factor=2, *more, shift=0):
    return x * factor + sum(more) + shift


class Base(games.Game):
    LIMIT = 3
    trace: int

    def note(self, x):
        self.trace = (self.trace * 7 + x) % 1009
        return x


class Idioms(Base):
    out: games.Array[float, 8]
    cells: list[int] = [3, -1, 4, 1]
    grid: games.Array[games.i8, 2, 3]
    units: games.Array[Unit, 3]
    bag: Bag
    tile: Tile
    board: games.i64
    __hidden: int

    def spec(self):
        return games.Spec(13, [len(CASES), 9, 9])

    def step(self, step):
        self.out.fill(0)
        a, b = step.choice(1) - 4, step.choice(2) - 4
        for number, case in enumerate(CASES):
            if number == step.choice():
                for place, value in enumerate(case(self, a, b)):
                    self.out[place] = value

    def observe(self, agent, features):
        features[:] = [*self.out, *self.cells, self.trace]

    def note(self, x):
        return super().note(x + self.LIMIT) - self.LIMIT

    @property
    def hidden(self):
        return self.__hidden

    @hidden.setter
    def hidden(self, value):
        self.__hidden = value % 11

    @staticmethod
    def sign(x):
        return (x > 0) - (x < 0)

    def case_division(self, a, b):
        return a // b, a % b, *divmod(a / 2, b), a // 4, a % 4, a // -3, a % -3

    def case_rounding(self, a, b):
        half = a / 2
        whole = int(half), round(half), math.floor(half), math.ceil(half), games.nearest(half)
        return *whole, abs(b), games.clamp(a, -1, 2), self.sign(a)

    def case_bits(self, a, b):
        self.board ^= 1 << 40 + a
        counts = games.count_bits(self.board), games.lowest_bit(self.board), a.bit_count()
        return a >> b + 4, a << b, ~a & b | a ^ 5, *counts, a.bit_length(), self.board >> 36

    def case_wide_numbers(self, a, b):
        total: games.i64 = a
        for _ in range(5):
            total = total * 1000 + b
        return total % 1009, total // 10**12, games.i64(a) * 2**30 * 4 >> 31

    def case_powers(self, a, b):
        whole = a**3, 2 ** (b + 4), math.gcd(a, b), math.isqrt(a * a + b + 4)
        return *whole, 2.0**a, math.hypot(3 * a, 4 * a), math.sqrt(b * b), math.copysign(2, a)

    def case_extremes(self, a, b):
        x = EXTREMES[a % 3]
        return math.isnan(x), math.isinf(x), x > b, x != x, min(b, x) < 9, max(x, b) == b

    def case_domain(self, a, b):
        return (math.sqrt(a * abs(a)),)

    def case_negative_indices(self, a, b):
        self.cells[b] += 1
        self.grid[a % 2 - 2, b % 3 - 3] = a
        return self.cells[a], self.grid[-1][-1], LINES[a % 3 - 3][-1], WEIGHTS[a % 2, b % 3]

    def case_short_circuits(self, a, b):
        first = self.note(a) and self.note(b) or self.note(7)  # noqa: RUF021
        return first, self.note(a) < self.note(b) <= self.note(2), not (a or b), a and 12 // a

    def case_order(self, a, b):
        self.cells[self.note(a) % 4] += self.note(b)
        a, self.cells[a % 4] = self.note(b), self.note(a)
        self.trace += self.note(1)
        return (self.trace + self.note(2) - self.trace, (c := a + 1) * c)

    def case_loops(self, a, b):
        total, last = 0, -9
        for last in range(a, b, -1 if a > b else 2):
            if last == 1:
                continue
            if last == -3:
                break
            total += last / 2
        else:
            total += 100
        while b < 2:
            b += 3
        else:
            a, b = b, a
        return total, last, a, b

    def case_generators(self, a, b):
        near = sum(self.cells[(a + dx) % 4] * dy for dx, dy in AROUND if dx != b)
        best = max(range(4), key=lambda i: self.cells[i] * a)
        least = min((x for x in self.cells if x > b), default=-7)
        some, every = any(self.note(x) > a for x in self.cells), all(x > b for x in self.cells)
        ragged = sum(x * a for row in RAGGED for x in row)
        return near, best, least, some, every, ragged, len([x for x in self.cells if x > a])

    def case_empty_max(self, a, b):
        return (max(x for x in self.cells if x > a),)

    def case_searches(self, a, b):
        found = next((i for i, x in enumerate(self.cells) if x == a), -1)
        return found, math.isclose(a / 4, b / 4, abs_tol=0.3), b"\x01\xff"[a % 2]

    def case_lists(self, a, b):
        counts, rows = [0] * 3, [[a] * 2 for _ in range(2)]
        counts[a % 3] += 0.5
        alias = rows[b % 2]
        alias[0] = b
        ordered, kept = sorted([a, b, 1], reverse=True), self.cells.copy()
        self.cells.reverse()
        self.cells[1:3] = self.cells[:2]
        searched = kept.count(a), ([a, b] + [4]).index(4)  # noqa: RUF005
        return counts[0], rows[0][0], rows[1][0], ordered[1], kept[0], *searched, kept == self.cells

    def case_slices(self, a, b):
        total = 0
        for x in self.cells[a:b]:
            self.cells[-1] = x + 1
            total = 3 * total + x
        for unit in self.units[:b]:
            unit.hurt()
        pairs = sum(x * y for x, y in zip(self.cells, reversed(self.cells[1:]), strict=False))
        return total, len(self.cells[a:]), self.units[1].health, pairs, self.cells[::-2][1]

    def case_membership(self, a, b):
        ranges = a in range(-1, b), a in range(0, 4, 2)
        return *ranges, a in self.cells, (a, b) in AROUND, a not in {1, 2}, (a, b) < (b, 1)

    def case_strings(self, a, b):
        letter = MAP[a % 3][b % 3]
        return letter == "#", letter in "SG", len(MAP[0])

    def case_dicts(self, a, b):
        return COSTS.get(b, -1), sum(key * cost for key, cost in COSTS.items()), COSTS[a]

    def case_enums(self, a, b):
        self.tile = Tile.ROCK if a > 0 else Tile.SAND
        sides = Sides.UP | (Sides.DOWN if b > 0 else 0)
        self.units[0].way = way = Way(b)
        return self.tile.value, way.doubled, way.value, way == Way.LEFT, bool(sides & Sides.DOWN)

    def case_match(self, a, b):
        match (a, b % 2):
            case (0, 0) | (1, 1):
                result = 1
            case (_, 1) if a > 2:
                result = 2
            case _:
                result = 3
        match b:
            case Way.LEFT:
                return result, 5
            case other:
                return result, other

    def case_records(self, a, b):
        unit = self.units[a % 3] if b else self.units[2]
        lives = unit.hurt(amount=b)
        unit.at += 2 * Vector(a)._replace(y=b)
        self.units[0], self.units[1] = self.units[1].copy(), Unit(a, way=Way.RIGHT)
        weakest = min(self.units, key=lambda each: each.health)
        return lives, *self.units[2].at, weakest.health, weakest is self.units[0]

    def case_dataclasses(self, a, b):
        before = copy.deepcopy(self.bag)
        self.bag = Bag(before.count + a)
        self.bag.things[b % 2] += a
        return before.count, *before.things, *self.bag.things

    def case_functions(self, a, b):
        def shifted(x, by=a):
            return x + by + b

        a, b = a + 1, b * 2
        self.hidden += a
        return shifted(1), scaled(a), scaled(a, b, 1, 2, shift=b), self.hidden

    def case_names(self, double, union):
        int, new, raised, p, v0, max = double, union, 1, 2, 3, min
        for this in range(2):
            new += [this * 3 for this in range(3)][2] + this
        return int, new, raised + p + v0, max(double, union)

    def case_failures(self, a, b):
        assert a != b, "they are equal"
        if a == 3:
            raise ValueError("three")
        if games.interpreted():
            f"{a} {b}".split()
        return (a,)


CASES = [method for name, method in vars(Idioms).items() if name.startswith("case_")]
