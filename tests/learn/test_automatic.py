"""What `auto` comes to in [train]."""

import itertools

import pytest
from probes import Annuity
from torch_simulator import Clocks

import puffer_train as pt

TICTACTOE = "pettingzoo.classic.tictactoe_v3:env"


def config(keys):
    sizes = {"vec.total_agents": 4, "vec.num_workers": 0, "train.minibatch_size": 256}
    sizes |= {"train.horizon": 64, "train.total_timesteps": 4 * 64 * 6, "base.device": "cpu"}
    return pt.load_config(None, sizes | keys)


def in_force(trainer, key):
    return pytest.approx(trainer._training.learner.settings[key].item())


def after_a_run(env, keys, key):
    with pt.Trainer(config(keys), env, reporters=[], run_folder=False) as trainer:
        trainer.run()
        return in_force(trainer, key)


def two_time_limits():
    lengths = itertools.cycle((25, 40))
    return lambda: Annuity(True, next(lengths))


@pytest.mark.parametrize(
    ("env", "keys", "gamma"),
    [
        (lambda: Annuity(True, 25), {}, 0.92),
        (lambda: Annuity(True, 5), {}, 0.9),
        (lambda: Annuity(True, 300), {}, 0.99),
        (lambda: Annuity(False, 25), {}, 0.99),
        (lambda: Annuity(False, 300), {"vec.max_episode_steps": 40}, 0.95),
        (lambda: Annuity(True, 25), {"train.gamma": 0.995}, 0.995),
        (two_time_limits(), {}, 0.99),
        ("cartpole", {"env.max_steps": 50}, 0.96),
        (Clocks, {"vec.max_episode_steps": 40}, 0.95),
    ],
)
def test_gamma_looks_half_a_time_limit_ahead_and_says_so(caplog, env, keys, gamma):
    assert after_a_run(env, keys, "gamma") == gamma
    assert caplog.text.count(f"train.gamma = auto is {gamma},") == (gamma < 0.99)
    assert caplog.text.count("= auto") == (gamma < 0.99)


def test_an_episode_that_a_fault_ends_is_no_time_limit():
    class Brittle(Annuity):
        def pay(self, action):
            assert self.age < 25
            return 1.0

    assert after_a_run(lambda: Brittle(False, 300), {"vec.on_fault": "reset"}, "gamma") == 0.99


@pytest.mark.parametrize(
    ("env", "keys", "coefficient"),
    [
        (TICTACTOE, {}, 0.2),
        (TICTACTOE, {"train.ent_coef": 0}, 0),
        ("mpe2.simple_spread_v4:env", {"train.total_timesteps": 1}, 0.01),  # turns, but no masks
        ("gym:Taxi-v4", {}, 0.01),  # masks, but one player
    ],
)
def test_a_board_game_gets_more_entropy_and_says_so(caplog, env, keys, coefficient):
    assert after_a_run(env, keys, "ent_coef") == coefficient
    assert caplog.text.count("train.ent_coef = auto is 0.2,") == (coefficient == 0.2)


def test_gamma_follows_changes_in_mid_run_and_a_resume(tmp_path):
    keys = {"env.max_steps": 50, "base.run_dir": str(tmp_path)}
    with pt.Trainer(config(keys), "cartpole", reporters=[]) as trainer:
        reports = iter(trainer)
        changes = [("env.max_steps", 100), ("train.gamma", 0.5), ("train.gamma", "auto")]
        for change, gamma in zip(changes, (0.98, 0.5, 0.98), strict=True):
            trainer.set(*change)
            next(reports)
            assert in_force(trainer, "gamma") == gamma
    with pt.Trainer.resume(tmp_path, reporters=[]) as trainer:
        trainer.run()
        assert in_force(trainer, "gamma") == 0.98
