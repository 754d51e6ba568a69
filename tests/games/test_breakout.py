import math

import numpy as np
import pytest
from native_games import generator, header, open_game

import puffer_train as pt
from puffer_train.bench.envs import CALIBRATION, calibrate
from puffer_train.bench.players import breakout_tracker


def test_the_start_and_the_serve_are_where_the_rules_put_them():
    game = pt.make("breakout", frameskip=1)
    seen, _ = game.reset(seed=0)
    start = [257 / 576, 312 / 330, 272 / 576, 135 / 330, 0, 0, 0, 0, 1, 1]
    assert seen.tolist() == pytest.approx(start + [0] * 108)
    seen, *_ = game.step(2)
    across, down = (256 / 60 * f(math.pi / 3.25) for f in (math.sin, math.cos))
    across *= np.sign(seen[4])
    served = [257 / 576, 312 / 330, (272 + across) / 576, (135 + down) / 330]
    assert seen[:7].tolist() == pytest.approx([*served, across / 512, down / 512, 0.2])
    assert game.step(2)[0][0] == pytest.approx((257 + 620 / 60) / 576)


# At 1,500 pixels a second the ball crosses two rows of bricks in a frame.
@pytest.mark.parametrize(("speed", "frameskip", "steps"), [(448, 4, 4500), (1500, 4, 1500)])
def test_it_plays_as_a_sweep_of_every_face_does(speed, frameskip, steps):
    parameters = {"max_ball_speed": speed, "frameskip": frameskip}
    fast, plain = (open_game(x, 24, **parameters) for x in ("breakout", header("plain_breakout")))
    player, source, worst = breakout_tracker(0.02), generator(), 0.0
    for _ in range(steps):
        actions = player(fast, source)
        fast.step(actions)
        plain.step(actions)
        worst = np.maximum(worst, abs(fast.observed.features - plain.observed.features).max())
    assert worst < 1e-6
    assert np.array_equal(fast.totals[:, :5], plain.totals[:, :5]) and fast.totals[:, 0].sum() > 10
    assert speed > 448 or (fast.totals[:, 1] == 864).any()


@pytest.mark.parametrize(("row", "games"), [(0, 100), (1, 100), (2, 20_000), (4, 2000)])
def test_means_are_within_3_percent_of_pufferlibs(device, row, games):
    assert calibrate(CALIBRATION[row], games, device)["error"] < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("row", CALIBRATION)
def test_the_whole_table_is_within_3_percent_of_pufferlibs(device, row):
    # A random player's mean score over 20,000 games has a standard error of 1.1%.
    assert calibrate(row, 200_000 if row[0] == "random" else 20_000, device)["error"] < 0.03


def test_sizes_follow_the_parameters_and_a_small_wall_comes_back_once():
    sizes = {"brick_rows": 2, "brick_cols": 3, "brick_width": 192}
    environment = open_game("breakout", 32, env_options={"episodes": 32}, **sizes)
    assert environment.spaces.layout.features == 16
    source = generator()
    for _ in range(1500):
        environment.step(breakout_tracker(0.02)(environment, source))
    assert environment.totals[:, 1].max() == 2 * 6 * 7


def test_continuous_steering_is_in_proportion():
    game = pt.make("breakout", continuous=1, frameskip=1)
    game.reset(seed=0)
    game.step([0])
    assert game.step([-0.5])[0][0] == pytest.approx((257 - 310 / 60) / 576)
