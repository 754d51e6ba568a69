"""The benchmark's games in Python are the headers' games, so that their speeds can be compared."""

import numpy as np
import pytest
from native_games import generator, open_game

import puffer_train as pt
from puffer_train.bench.players import random_player
from puffer_train.bench.python import TWINS

CASES = [
    ("cartpole", {"max_steps": 30}),
    ("cartpole", {"continuous": 1, "gravity": 3}),
    ("snake", {"patience": 20}),
    ("snake", {"size": 5, "window": 3, "max_steps": 12}),
]


@pytest.mark.parametrize(("game", "parameters"), CASES)
def test_a_twin_plays_as_its_header_does(game, parameters):
    header, twin = (open_game(name, 256, **parameters) for name in (game, TWINS[game]))
    source = generator()
    for _ in range(300):
        np.testing.assert_array_equal(twin.observed.features, header.observed.features)
        actions = random_player(header, source)
        header.step(actions)
        twin.step(actions)
        for name in ("rewards", "terminated", "truncated"):
            np.testing.assert_array_equal(getattr(twin, name), getattr(header, name), name)
    assert header.totals[:, 0].min() > 2  # episodes
    np.testing.assert_array_equal(twin.totals, header.totals)


@pytest.mark.parametrize("game", TWINS)
def test_a_twin_has_its_headers_parameters_and_picture(game):
    both = [pt.make(name, render_mode="rgb_array") for name in (game, TWINS[game])]
    for environment in both:
        environment.reset(seed=0)
        environment.step(1)
    np.testing.assert_array_equal(*(environment.render() for environment in both))
    header, twin = (open_game(name).game.parameters for name in (game, TWINS[game]))
    assert {key: (p.default, p.allowed, p.fixed) for key, p in twin.items()} == {
        key: (p.default, p.allowed, p.fixed) for key, p in header.items()
    }
