"""A compiled game means what Python means. Python itself gives the answers."""

import itertools
import random
import re

import numpy as np
import pytest
from generated_programs import generated_game
from python_games import FOLDER, assert_same_play, write_game

import puffer_train as pt
from puffer_train.backend import nvrtc
from puffer_train.core.user_code import load_callable
from puffer_train.games.naming import load_game

IDIOMS = f"{FOLDER}/idioms.py:Idioms"
CASES = [name for name in vars(load_callable(IDIOMS)) if name.startswith("case_")]


@pytest.fixture(scope="module")
def idioms():
    return pt.make(IDIOMS), pt.make(IDIOMS, interpret=True)


@pytest.mark.parametrize("case", CASES)
def test_an_idiom_gives_what_python_gives_or_fails_on_the_same_line(idioms, case):
    actions = [(CASES.index(case), a, b) for a, b in itertools.product(range(9), repeat=2)]
    harmless = [action for action in actions if assert_same_play(*idioms, [action], seed=0)]
    assert len(harmless) >= 20
    assert_same_play(*idioms, random.Random(0).sample(harmless, 20), seed=0)


def test_each_function_of_math_in_the_reference_is_pythons_and_compiles_for_a_gpu(tmp_path):
    page = (FOLDER.parents[2] / "docs" / "python-games.md").read_text()
    names = re.search(r"\| `math` \| `(.*?)`", page)[1].split()
    arguments = dict.fromkeys(["pow", "atan2", "fmod", "copysign", "hypot", "isclose"], "x, -1.5")
    arguments |= {"dist": "(x, 1), (2, x)", "prod": "(x, 3)", "gcd": "n, 12", "isqrt": "n"}
    calls = ", ".join(f"math.{name}({arguments.get(name, 'x')})" for name in names)
    observe = f"n = self.x + 1\nx = n / 21\nfeatures[:] = {calls}"
    game, _ = write_game(tmp_path, "self.x += 1", observe=observe, features=len(names))
    both = [pt.make(game, interpret=way) for way in (False, True)]
    for env in both:
        env.reset()
    for _ in range(19):
        np.testing.assert_allclose(*(env.step(0)[0] for env in both), rtol=2e-6)
    source = nvrtc.Source.of("game.cu", load_game(game, {}).kernel_constants | {"PT_STAGED": 0})
    assert nvrtc.compile_source(source, 80, "--Ofast-compile=max")[0]


def play_generated(folder, seed, programs):
    file = folder / f"generated_{seed}.py"
    file.write_text(generated_game(seed, programs))
    both = [pt.make(f"{file}:Generated", interpret=way) for way in (False, True)]
    plays = itertools.product(range(programs), range(4))
    finished = [assert_same_play(*both, [program] * 12, seed=n) for program, n in plays]
    assert sum(finished) > len(finished) / 3


def test_generated_programs_give_what_python_gives(tmp_path):
    play_generated(tmp_path, seed=0, programs=24)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 41))
def test_many_more_generated_programs_do_too(tmp_path, seed):
    play_generated(tmp_path, seed, programs=24)
