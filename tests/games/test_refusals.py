"""What is outside the language is refused with its file, its line and a way to write it."""

import re

import pytest
from python_games import write_game

import puffer_train as pt
from puffer_train.games.naming import define_game
from puffer_train.games.translator.header import translate

RECORD = "class Point(games.Record):\n    x: int\n"
POINTS = {"top": RECORD, "members": "points: games.Array[Point, 2]"}

# What `step` holds, the advice, and the game's other parts.
REFUSED = [
    ("print(f'{self.x}')  # here", "games.interpreted()", {}),
    ("self.x = random.randint(0, 3)  # here", "step.random.below", {}),
    ("self.y = random.random()  # here", "step.random.below", {}),
    ("self.y = np.random.rand()  # here", "step.random.below", {}),
    ("self.y = np.sum(self.cells)  # here", "loops and `math`", {}),
    ("self.y = np.clip(self.y, 0, 1)  # here", "loops and `math`", {}),
    ("self.y = TABLE.sum()  # here", "loops and `math`", {"top": "TABLE = np.ones(2)"}),
    ("name = f'{1:q}'  # here", "interpret=True", {}),
    ("self.grid[:, 0] = 1  # here", "a loop over the rows", {}),
    ("self.cells.append(1)  # here", "a count", {}),
    ("seen = []  # here", "a count", {}),
    ("seen = {}  # here", "use an array", {}),
    ("seen = set()  # here", "bits of an int", {}),
    ("cells = [0] * self.speed  # here", "games.Size", {}),
    ("rows = [[0] * 2] * 2  # here", "for _ in range", {}),
    ("big = [x for x in self.cells if x]  # here", "no `if`", {}),
    ("self.cells += [1]  # here", "each element", {}),
    ("self.cells = [1, 2]  # here", "list of 4 int", {}),
    ("self.score = 1  # here", "`score: int`", {}),
    ("self.x = self.cels[0]  # here", "Did you mean 'cells'", {}),
    ("self.x = speed  # here", "Write self.speed", {}),
    ("self.speed = 2  # here", "Copy it to a field", {}),
    ("self.x = self.x / 2  # here", "declare it as a float", {}),
    ("self.flag = self.x  # here", "bool(...)", {}),
    ("self.x = self.cells[self.y]  # here", "int(...)", {}),
    ("self.x = round(self.y, 2)  # here", "it takes: number", {}),
    ("self.x = 'a' + self.x  # here", "takes a number", {}),
    ("name = f'{self.x}'  # here", "`draw`", {}),
    ("step.rewards(1)  # here", "Did you mean 'reward'", {}),
    ("step.reward()  # here", "amount, agent", {}),
    ("self.x = step.choice + 1  # here", "Call it", {}),
    ("self.y = step.value()  # here", "`spec`", {}),
    ("if self.x:\n    z = 1\nself.x = z  # here", "before the `if`", {}),
    ("z = None\nif self.x:\n    z = 1\nself.x = z  # here", "Use -1", {}),
    ("z = (1, 2) if self.x else 3\nself.x = z  # here", "one type", {}),
    ("while True:  # here\n    self.x += 1", "`break`", {}),
    ("try:  # here\n    pass\nfinally:\n    pass", "Test with `if`", {}),
    ("global LIMIT  # here", "a field", {}),
    ("import os  # here", "top of the file", {}),
    ("del self.cells[0]  # here", "a count", {}),
    ("first, *rest = self.cells  # here", "Name each", {}),
    ("a, b = self.cells  # here", "2 are needed", {}),
    ("TABLE[0] = 1  # here", "a field", {"top": "TABLE = [1, 2]"}),
    ("TABLE[self.x] += 1  # here", "a field", {"top": "TABLE = [1, 2]"}),
    ("f(3)", "Use a loop", {"top": "def f(n):\n    return n and f(n - 1)  # here"}),
    ("for x in f(): pass", "Fill an array", {"top": "def f():\n    yield 1  # here"}),
    ("f()  # here", "decorator", {"top": "@functools.cache\ndef f():\n    pass"}),
    ("Plain()  # here", "games.Record", {"top": "class Plain:\n    pass"}),
    ("self.points[0] = self.points[1]  # here", ".copy()", POINTS),
    ("self.grid[0] = self.grid[1]  # here", ".copy()", {}),
    ("rows = self.grid.copy()  # here", "deepcopy", {}),
    ("old = self.cells\nself.cells = [1] * 4\nself.x = old[0]  # here", "take a .copy()", {}),
    ("p = Point()\nself.points[0] = p\np.x = 1  # here", "Read it from its field", POINTS),
    ("pass", "Do this in `step`", {"observe": "self.x += 1  # here"}),
    ("pass", "features[0] = ", {"observe": "return [self.x]  # here"}),
    ("return 1.0, self.flag  # here", "step.reward", {}),
    ("pass", "games.Array[int, 8]", {"members": "body: list[int]  # here"}),
    ("pass", "Use int", {"members": "name: str  # here"}),
    ("pass", "games.Size", {"members": "body: games.Array[int, speed]  # here"}),
    ("pass", "`reset`", {"members": "def __init__(self):  # here\n    self.x = 1"}),
    ("pass", "def reset(self, random)", {"members": "def reset(self):  # here\n    pass"}),
    ("pass", "Choose another", {"members": "mask: int  # here"}),
]

DOUBLING = "def f0(x):\n    return x + 1\n" + "".join(
    f"def f{n + 1}(x):\n    return f{n}(x) + f{n}(x)\n" for n in range(28)
)
CHAIN = "def g0(x):\n    return x\n" + "".join(
    f"def g{n + 1}(x):\n    return g{n}(x)\n" for n in range(40)
)
TOO_MUCH = [
    ("self.x = f28(self.x)", "20,000 operations", {"top": DOUBLING}),
    ("self.x = f28(1)", "20,000 operations", {"top": DOUBLING}),
    ("self.x = g40(self.x)", "32 deep", {"top": CHAIN}),
    ("self.x = " + " + ".join(["self.x"] * 400), "200 deep", {}),
    ("self.x = 9 ** 9 ** 9", "63 bits", {}),
    ("self.x = pow(9, 9 ** 9)", "63 bits", {}),
    ("self.x = 1 << 70", "63 bits", {}),
    ("self.x = ((1,) * 10**10)[self.x]", "games.Table", {}),
    ("self.x = len([0] * 10**9)", "64 MiB", {}),
    ("self.x = len([0] * 10**5)", "64 KiB", {}),
    ("self.x = TABLE[self.x]", "512 KiB", {"top": "TABLE = list(range(200_000))"}),
    ("pass", "64 MiB", {"members": "huge: games.Array[int, 10**6, 10**6]"}),
]


def refusal(name):
    with pytest.raises(pt.UsageError) as raised:
        translate(define_game(name, {}))
    return str(raised.value)


@pytest.mark.parametrize(("step", "advice", "parts"), REFUSED, ids=range(len(REFUSED)))
def test_a_refusal_names_the_line_and_a_way_to_write_it(tmp_path, step, advice, parts):
    name, place = write_game(tmp_path, step, **parts)
    message = refusal(name)
    assert message.startswith(f"{place}: ") and advice in message.partition("\n")[0]


@pytest.mark.parametrize(("step", "limit", "parts"), TOO_MUCH, ids=range(len(TOO_MUCH)))
def test_a_limit_is_named_before_the_work_is_done(tmp_path, step, limit, parts):
    message = refusal(write_game(tmp_path, step, **parts)[0])
    assert re.match(rf"{tmp_path}/game.py:\d+: .*{limit}", message)


def test_a_refusal_in_a_helper_shows_the_line_and_its_callers(tmp_path):
    name, place = write_game(tmp_path, "f()  # here", top="def f():\n    open('x')")
    assert refusal(name).splitlines()[1:] == ["    open('x')", f"  called from {place}"]


def test_a_long_chain_of_elifs_is_no_deep_nesting(tmp_path):
    chain = "if self.x == 0: pass\n" + "".join(
        f"elif self.x == {n}: self.y = {n}\n" for n in range(250)
    )
    assert translate(define_game(write_game(tmp_path, chain)[0], {})).text.count("==") == 251


def test_what_cannot_be_compiled_can_be_interpreted(tmp_path, capsys):
    env = pt.make(write_game(tmp_path, "print({'chose': step.choice()})")[0], interpret=True)
    env.reset()
    env.step(1)
    assert capsys.readouterr().out == "{'chose': 1}\n"


def test_a_failure_of_the_compiler_shows_no_cpp(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "c++ -Draised=1")
    monkeypatch.setenv("PUFFER_CACHE", str(tmp_path))
    with pytest.raises(pt.RunError, match=r"^Test is within the language.*\.log\.$"):
        pt.make(write_game(tmp_path)[0])
