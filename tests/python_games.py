"""Shorthands for the tests of games in Python."""

import textwrap
import traceback
from pathlib import Path

import pytest

import puffer_train as pt

FOLDER = Path(__file__).with_name("games") / "python"
CATCH, ARENA = f"{FOLDER}/catch.py:Catch", f"{FOLDER}/arena.py:Arena"

_GAME = """\
import copy, dataclasses, enum, functools, math, random, typing
import numpy as np
from puffer_train import games
{top}

class Test(games.Game):
    speed = games.Parameter(1, 0, 9)
    x: int
    y: float
    flag: bool
    cells: games.Array[int, 4]
    grid: games.Array[int, 2, 2]
{members}

    def spec(self):
        return games.Spec({features}, [2], time_limit=20)

    def observe(self, agent, features):
{observe}

    def step(self, step):
{step}
"""


def write_game(
    folder, step="pass", *, top="", members="", observe="features[0] = self.x", features=1
):
    """Its name, and FILE:LINE of the line that ends in `# here`."""
    parts = {"top": (top, 0), "members": (members, 4), "observe": (observe, 8), "step": (step, 8)}
    text = _GAME.format(
        features=features,
        **{key: textwrap.indent(textwrap.dedent(x), " " * n) for key, (x, n) in parts.items()},
    )
    file = folder / "game.py"
    file.write_text(text)
    marked = [n for n, line in enumerate(text.splitlines(), 1) if line.endswith("# here")]
    return f"{file}:Test", f"{file}:{marked[0]}" if marked else None


def assert_same_play(compiled, interpreted, actions, seed):
    """Exactly; or Python raises, and the compiled game fails in that step and names that line."""
    assert compiled.reset(seed=seed)[0].tolist() == interpreted.reset(seed=seed)[0].tolist()
    for action in actions:
        try:
            wanted = interpreted.step(action)
        except (ArithmeticError, LookupError, ValueError, AssertionError) as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [
                x
                for x in frames
                if "/puffer_train/" not in x.filename and "/enum" not in x.filename
            ]
            with pytest.raises(pt.RunError) as raised:
                compiled.step(action)
            assert str(raised.value).startswith(f"{own[-1].filename}:{own[-1].lineno}: ")
            return False
        found = compiled.step(action)
        assert (found[0].tolist(), *found[1:]) == (wanted[0].tolist(), *wanted[1:]), (action, seed)
    return True
