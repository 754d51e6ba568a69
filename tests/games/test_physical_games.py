"""The rules of cartpole, pendulum, pong and drone."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from native_games import CPU

import puffer_train as pt
from puffer_train.bench.players import first_episodes, random_player


@pytest.mark.parametrize(("name", "theirs"), [("cartpole", "CartPole"), ("pendulum", "Pendulum")])
def test_each_step_is_gymnasiums(name, theirs):
    ours, theirs = pt.make(name), gym.make(f"{theirs}-v1")
    assert ours.action_space == theirs.action_space
    ours.action_space.seed(0)
    endings = set()
    for seed in range(6):
        seen, _ = ours.reset(seed=seed)
        theirs.reset(seed=seed)
        ending = (False, False)
        while not any(ending):
            state = seen if name == "cartpole" else [np.arctan2(seen[1], seen[0]), seen[2]]
            theirs.unwrapped.state = np.array(state, np.float64)
            action = ours.action_space.sample()
            if name == "cartpole" and seed == 0:  # balances until the time limit
                action = int(seen @ [0.1, 0.3, 3, 1] > 0)
            seen, reward, *ending, _ = ours.step(action)
            wanted, wanted_reward, *wanted_ending, _ = theirs.step(action)
            np.testing.assert_allclose(seen, wanted, atol=3e-6)
            assert reward == pytest.approx(wanted_reward, abs=1e-5) and ending == wanted_ending
        endings.add(tuple(ending))
    assert (False, True) in endings and len(endings) == 1 + (name == "cartpole")


def test_starts_are_spread_as_gymnasiums():
    starts, _ = pt.make_vec("cartpole", 2000).reset(seed=0)
    assert np.abs(starts).max(0) == pytest.approx([0.05] * 4, rel=0.01)
    (cos, sin, spin) = pt.make_vec("pendulum", 2000).reset(seed=0)[0].T
    assert np.ptp(np.arctan2(sin, cos)) == pytest.approx(2 * np.pi, rel=0.01)
    assert np.ptp(spin) == pytest.approx(2, rel=0.01)


def test_pongs_opponent_beats_a_random_player_99_times_in_100():
    assert first_episodes("pong", random_player, 1000, CPU)["lost"] >= 0.99


def test_pongs_opponent_never_misses_a_ball_that_it_can_keep_up_with():
    def follow(environment, _):
        gap = environment.observed.tensors().features[:, 6:7]
        return (gap < 0) + 2.0 * (gap > 0)

    options = {"frameskip": 1, "ball_max_speed_y": 8, "max_steps": 3000, "max_score": 1}
    means = first_episodes("pong", follow, 50, CPU, options)
    assert means["episode_length"] == 3000 and means["score"] == 0
    options |= {"ball_initial_speed_y": 13, "ball_max_speed_y": 13, "paddle_speed": 1}
    assert first_episodes("pong", follow, 200, CPU, options)["won"] > 0


@pytest.mark.parametrize(("push", "change"), [(0, 0), (0.5, 1.5), (-1, -3)])
def test_a_moving_paddle_spins_the_ball(push, change):
    game = pt.make("pong", frameskip=1, continuous=1, paddle_height=640)
    seen, _ = game.reset(seed=0)
    climb = 13 * seen[5]
    while seen[4] > 0:
        seen, *_ = game.step([push])
    assert 13 * seen[5] == pytest.approx(climb + change)


def fly(throttles, steps, **parameters):
    game = pt.make("drone", **{"mass_spread": 0, "motor_lag": 0.02} | parameters)
    first, _ = game.reset(seed=0)
    for _ in range(steps):
        seen, *_ = game.step(2 * np.array(throttles) - 1)
    return first, seen


def test_the_drone_hovers_when_thrust_equals_weight_and_falls_without():
    first, seen = fly([2 * 9.81 / 4 / 5] * 4, 100, mass=2)
    assert np.linalg.norm(first[:3]) == pytest.approx(2)
    np.testing.assert_allclose(seen[:12], first[:12], atol=1e-4)
    _, seen = fly([0] * 4, 25)
    assert seen[5] == pytest.approx(-9.81 / 0.2 * (1 - np.exp(-0.2 * 0.5)), rel=0.01)


@pytest.mark.parametrize(
    ("more", "torque", "inertia"),
    [
        ([0, 1, 0, -1], [2 * 0.12, 0, 0], 0.01),
        ([1, 0, -1, 0], [0, -2 * 0.12, 0], 0.01),
        ([1, -1, 1, -1], [0, 0, 4 * 0.02], 0.02),
    ],
)
def test_uneven_thrust_turns_the_drone_as_a_rigid_body(more, torque, inertia):
    _, seen = fly(0.5 + 0.1 * np.array(more), 1)
    spin = np.array(torque) * 0.5 / inertia * 0.02
    np.testing.assert_allclose(seen[9:12], spin, atol=1e-5)
    np.testing.assert_allclose(seen[6:9], [0, 0, 1] - np.cross(spin * 0.02, [0, 0, 1]), atol=1e-4)


def test_each_flight_has_another_mass():
    games = pt.make_vec("drone", 500)
    games.reset(seed=0)
    mass = 10 / (games.step(np.zeros((500, 4)))[0][:, 5] / 0.02 + 9.81)
    assert [mass.min(), mass.max()] == pytest.approx([0.75, 1.25], abs=0.01)


def test_waypoints_are_passed_missed_or_forfeited(tmp_path):
    (tmp_path / "track.txt").write_text("0 0 0.1\n1 0 0\n0 0.1 0\n0 0.21 0\n")
    options = {"track": tmp_path / "track.txt", "waypoints": 4, "mass": 10 / 9.81, "mass_spread": 0}

    def flight(action):
        return first_episodes("drone", lambda *_: torch.full((1, 4), action), 1, CPU, options)

    assert (flight(0.0)["reached"], flight(0.0)["episode_length"]) == (0.5, 502)
    assert flight(-1.0)["reached"] == 0.25 and flight(-1.0)["episode_length"] < 100
