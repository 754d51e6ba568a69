"""Writes random programs of the language for games, many to a game so that one compile serves all.

Every stored number is kept small, and every float is a multiple of 1/4, so 32 bits hold all results
exactly. A few indices and divisors are left unguarded, so that some programs raise.
"""

import random

# Keywords of C++, names that a header uses, and names that shadow a global or a built-in.
NAMES = [
    "new",
    "double",
    "this",
    "union",
    "auto",
    "goto",
    "raised",
    "row",
    "p",
    "v1",
    "LIMIT",
    "id",
]

GAME = """\
from puffer_train import games

LIMIT = 5
TABLE = (3, -1, 4, -1, -5)
PAIRS = ((0, 1), (-2, 3), (4, -4))


class Pair(games.Record):
    first: int
    second: int


def small(x):
    return (x + 20) % 41 - 20


def limited(x):
    if x > LIMIT:
        return LIMIT, True
    return x, False


class Generated(games.Game):
    a: int
    b: int
    f: float
    trace: int
    cells: games.Array[int, 5]
    grid: games.Array[games.i16, 2, 3]
    pairs: games.Array[Pair, 2]

    def spec(self):
        return games.Spec(19, [{count}])

    def observe(self, agent, features):
        features[:9] = self.a, self.b, self.f, self.trace, *self.cells
        features[9:15] = *self.grid[0], *self.grid[1]
        for index, pair in enumerate(self.pairs):
            features[15 + 2 * index] = pair.first
            features[16 + 2 * index] = pair.second

    def note(self, x):
        self.trace = (self.trace * 31 + x) % 9973
        self.b = -self.b
        return x

    def step(self, step):
        x, y = step.random.below(19) - 9, step.random.below(19) - 9
        self.cells[x % 5] = y
{calls}
{programs}
"""


def generated_game(seed, count):
    chance = random.Random(seed)
    calls = [
        f"        if step.choice() == {n}: self.a = self.program_{n}(x, y)" for n in range(count)
    ]
    programs = [Program(chance).text(f"program_{n}") for n in range(count)]
    return GAME.format(count=count, calls="\n".join(calls), programs="\n".join(programs))


class Program:
    def __init__(self, chance):
        self.chance, self.pick = chance, chance.choice
        self.names = chance.sample(NAMES, 4)
        self.loops = 0

    def text(self, name):
        first, second, third, fourth = self.names
        lines = [f"{third}, {fourth} = {self.literal()}, self.b", "local = [1, -2, 3]"]
        lines += ["pair, mixed = self.pairs[0], 0", *self.block(2, False, 4), "self.f = mixed"]
        lines += [f"return small({' + '.join(self.names)} + local[0] - local[2])"]
        return "\n    ".join([f"\n    def {name}(self, {first}, {second}):", *indented(lines)])

    def literal(self):
        return f"({self.chance.randint(-7, 7)})"

    def index(self, length, depth):
        if self.chance.random() < 0.02:
            return self.whole(0)
        return f"{self.whole(depth)} % {self.pick([length, -length])}"

    def place(self, depth):
        return self.pick(
            [
                lambda: self.pick(self.names),
                lambda: self.pick(self.names),
                lambda: self.pick(["self.a", "self.b", "pair.first", "self.pairs[-1].second"]),
                lambda: f"self.cells[{self.index(5, depth)}]",
                lambda: (
                    f"self.grid[{self.index(2, 0)}{self.pick([', ', ']['])}{self.index(3, depth)}]"
                ),
                lambda: f"local[{self.index(3, depth)}]",
            ]
        )()

    def whole(self, depth):
        """Under 2**20, at the depths that are used."""
        if depth <= 0:
            return self.pick([*self.names, "self.a", "self.b", "pair.first", self.literal()])
        a, b = (self.whole(self.chance.randrange(depth)) for _ in range(2))
        divisor = b if self.chance.random() < 0.05 else self.pick([f"({b} or -3)", "4", "-2", "3"])
        name = self.pick(self.names)
        return self.pick(
            [
                lambda: self.place(depth - 1),
                lambda: f"({a} {self.pick('+-*&|^')} {b})",
                lambda: f"({a} {self.pick(['//', '%'])} {divisor})",
                lambda: f"({a} {self.pick(['<<', '>>'])} {b} % 4)",
                lambda: f"({self.pick('-~')}{a})",
                lambda: f"({a} {self.pick(['and', 'or'])} {b})",
                lambda: f"({a} if {self.condition(depth - 1)} else {b})",
                lambda: f"(0 + {self.condition(depth - 1)})",
                lambda: f"{self.pick(['min', 'max'])}({a}, {b})",
                lambda: f"{self.pick(['abs', 'self.note', 'self.note'])}({a})",
                lambda: f"{self.pick(['int', 'round'])}({self.real(depth - 1)})",
                lambda: f"limited({a})[{self.pick([0, 1, -1])}]",
                lambda: f"TABLE[{self.index(5, depth - 1)}]",
                lambda: f"sum({a} for {name} in {self.items()} if {self.condition(0)})",
                lambda: f"max(({a} for {name} in {self.items()}), default={b})",
            ]
        )()

    def real(self, depth):
        quarter = f"({self.whole(depth)} / 4)"
        if depth <= 0:
            return self.pick([quarter, "self.f", "mixed", "-1.5"])
        sign = self.pick(["+", "-", "//", "%"])
        return f"({self.real(depth - 1)} {sign} ({quarter} or 0.75))"

    def condition(self, depth):
        a, b, c = (self.whole(depth) for _ in range(3))
        first, second = (self.pick(["<", "<=", "==", "!=", ">", ">="]) for _ in range(2))
        options = [
            lambda: f"({a} {first} {b})",
            lambda: f"({a} {first} {b} {second} {c})",
            lambda: f"({self.real(0)} {first} {a})",
            lambda: f"({a} {self.pick(['in', 'not in'])} {self.items()})",
            lambda: f"(not {a})",
        ]
        if depth:
            join = self.pick(["and", "or"])
            options += [lambda: f"({self.condition(depth - 1)} {join} {self.condition(depth - 1)})"]
        return self.pick(options)()

    def items(self):
        a, b = self.whole(0), self.whole(0)
        stepped = f"range({a} % 5, {b} % 7 - 3, {self.pick([1, 2, -1, -2])})"
        fixed = ["TABLE", "self.cells", "local", "self.grid[1]", "range(3)"]
        return self.pick([*fixed, f"range({a} % 4)", stepped, f"({a}, {b})"])

    def block(self, depth, in_loop, most=2):
        count = self.chance.randint(most // 2, most)
        return [line for _ in range(count) for line in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop):
        jump = self.pick(["break", "continue"]) if in_loop else f"return small({self.whole(1)})"
        first, second = self.chance.sample(self.names, 2)
        simple = [
            lambda: [f"{self.place(1)} = small({self.whole(2)})"],
            lambda: [f"{self.place(0)} = {self.place(0)} = small({self.whole(2)})"],
            lambda: [f"{self.place(1)} {self.pick(['%=', '//='])} {self.whole(1)} % 9 + 2"],
            lambda: [f"{self.place(0)}, {self.place(0)} = {self.place(0)}, {self.place(0)}"],
            lambda: [f"{first}, {second} = {second}, small({first} + {second})"],
            lambda: [f"{first}, {second} = PAIRS[{self.index(3, 1)}]"],
            lambda: [f"pair = self.pairs[{self.index(2, 1)}]"],
            lambda: [f"mixed = {self.real(1)} % 16"],
            lambda: [f"if {self.condition(1)}:", f"    {jump}"],
        ]
        nested = [self.branches, self.for_loop, self.while_loop]
        if depth and self.chance.random() < 0.5:
            return self.pick(nested)(depth - 1, in_loop)
        return self.pick(simple)()

    def branches(self, depth, in_loop):
        heads = [f"if {self.condition(1)}:", f"elif {self.whole(1)}:", "else:"]
        chosen = [heads[0], *(head for head in heads[1:] if self.chance.random() < 0.4)]
        return [line for head in chosen for line in (head, *indented(self.block(depth, in_loop)))]

    def for_loop(self, depth, in_loop):
        lines = [
            f"for {self.pick(self.names)} in {self.items()}:",
            *indented(self.block(depth, True)),
        ]
        return lines + self.otherwise(in_loop)

    def while_loop(self, depth, in_loop):
        self.loops += 1
        turns = f"turns_{self.loops}"
        body = [f"{turns} += 1", *self.block(depth, True)]
        lines = [f"{turns} = 0", f"while {turns} < 3 and {self.condition(1)}:", *indented(body)]
        return lines + self.otherwise(in_loop)

    def otherwise(self, in_loop):
        return ["else:", *indented(self.block(0, in_loop))] * (self.chance.random() < 0.3)


def indented(lines):
    return [f"    {line}" for line in lines]
