import random
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from native_games import generator, open_game

import puffer_train as pt
from puffer_train.backend import arrays, nvrtc
from puffer_train.bench.players import random_player
from puffer_train.check.game import GameCheck, check_native, check_play
from puffer_train.core import paths
from puffer_train.core.device import Device
from puffer_train.core.errors import UsageError
from puffer_train.environments import bundled_names
from puffer_train.games.naming import load_game

pytestmark = pytest.mark.parametrize("name", bundled_names())
ROUNDED = ("cartpole", "pendulum", "pong", "drone")  # a GPU fuses their products and sums


def test_it_keeps_the_contract(name):
    check = GameCheck(load_game(name, {}))
    check_play(check, seed=0, steps=400)
    assert check.report.findings == []
    assert check.game.interface.drawn and check.game.metric_names
    assert pt.load_config(paths.CONFIGS / "ocean" / f"{name}.ini").base.env_name == name


@pytest.mark.slow
def test_it_passes_under_the_sanitisers(name):
    assert check_native(name, {}, steps=2000, seed=0).findings == []


def test_parameters_at_their_limits_play_or_are_refused(name):
    chance, played = random.Random(0), 0
    limits = {key: p for key, p in load_game(name, {}).parameters.items() if p.default is not None}
    for _ in range(25):
        chosen = chance.sample(sorted(limits), min(2, len(limits)))
        values = {key: chance.choice([limits[key].low, limits[key].high]) for key in chosen}
        try:
            environment = open_game(name, 4, **values)
        except UsageError as error:
            assert "do not fit" in str(error)
            continue
        source, spec = generator(), environment.game.spec
        for _ in range(30):
            environment.step(random_player(environment, source))
            features = environment.observed.features
            assert ((spec.low <= features) & (features <= spec.high)).all(), values
        environment.raise_fault()
        played += 1
    assert played >= 5


def skip_if_host_only(name):
    if load_game(name, {}).interface.host_only:
        pytest.skip("its worlds stay where they are, on the host")


def test_copying_the_state_makes_another_environment_go_on_alike(name):
    skip_if_host_only(name)
    first, second, source = open_game(name, 8), open_game(name, 8, seed=1), generator()
    for step in range(60):
        if step == 20:
            for key, array in second.saved().items():
                array[...] = first.saved()[key]
        actions = random_player(first, source)
        first.step(actions)
        second.step(actions)
    torch.testing.assert_close(second.saved(), first.saved(), rtol=0, atol=0)


def assert_builds_agree(name, other, steps):
    """Rounding would grow in a float game, so each step starts from the CPU's state."""
    host, source = open_game(name, other.num_agents), generator()
    tolerance = {"rtol": 1e-4, "atol": 1e-5} if name in ROUNDED else {"rtol": 0, "atol": 0}

    def assert_close(theirs, ours):
        torch.testing.assert_close(arrays.on_host(theirs), ours, **tolerance)

    for _ in range(steps):
        for field in ("features", "masks"):
            assert_close(getattr(other.observed, field), getattr(host.observed, field))
        if name in ROUNDED:
            arrays.copy(other.worlds, host.worlds)
        actions = random_player(host, source).numpy()
        host.step(actions)
        other.step(arrays.placed(actions, other.device))
        for field in ("rewards", "terminated", "truncated", "valid"):
            assert_close(getattr(other, field), getattr(host, field))
    assert_close(other.totals, host.totals)
    other.raise_fault()


@pytest.mark.gpu
def test_the_gpu_plays_as_the_cpu_does(name):
    skip_if_host_only(name)
    assert_builds_agree(name, open_game(name, 100, device=Device("cuda:0")), steps=320)


@pytest.mark.slow
def test_the_emulated_kernel_plays_as_the_cpu_does(name, emulated_cuda):
    skip_if_host_only(name)
    assert_builds_agree(name, open_game(name, 40, use_cuda=True), steps=320)


def test_it_compiles_for_a_gpu(name):
    skip_if_host_only(name)
    source = nvrtc.Source.of("game.cu", load_game(name, {}).kernel_constants | {"PT_STAGED": 0})
    code, messages = nvrtc.compile_source(source, 80, "--Ofast-compile=max")
    assert code and not messages


def test_it_passes_its_librarys_own_checker(name):
    environment = pt.make(name, render_mode="rgb_array")
    if isinstance(environment, gym.Env):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            check_env(environment.unwrapped, skip_render_check=True)
        advice = ("infinity", "symmetric and normalized")  # as for Gymnasium's own Pendulum
        assert [w.message for w in caught if not any(x in str(w.message) for x in advice)] == []
    elif load_game(name, {}).takes_turns:
        from pettingzoo.test import api_test

        api_test(environment, num_cycles=100)
    else:
        from pettingzoo.test import parallel_api_test, parallel_seed_test

        parallel_api_test(environment, num_cycles=100)
        parallel_seed_test(lambda: pt.make(name))
    environment.reset(seed=0)
    frame = environment.render()
    assert frame.dtype == np.uint8 and frame.shape[2] == 3 and frame.std() > 5
