"""A run that has not learned says what its metrics suggest, and a healthy one says nothing."""

import gymnasium as gym
import numpy as np
import pytest
from small_runs import train_until

import puffer_train as pt
from puffer_train.learn import postmortem

FINDINGS = {
    "reward": "No reward was ever seen",
    "episode": "No episode ended",
    "same": "Every episode earned",
    "entropy": "entropy collapsed",
    "values": "values explain nothing",
    "bounds": "actions sit at their bounds",
}


class Task(gym.Env):
    """Shows a random sign. `pay` gets it, the action and a standard normal number."""

    observation_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, pay, length=1, continuous=False):
        self.pay, self.length = pay, length
        self.action_space = self.observation_space if continuous else gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.deal(), {}

    def deal(self):
        self.sign = self.np_random.integers(2)
        return np.float32([2 * self.sign - 1])

    def step(self, action):
        self.age += 1
        reward = float(self.pay(self.sign, action, self.np_random.normal()))
        return self.deal(), reward, self.age == self.length, False, {}


def config_of(**keys):
    usual = {"vec.num_workers": 0, "base.device": "cpu", "train.horizon": 16}
    usual |= {"train.total_timesteps": 10_240, "train.minibatch_size": 256}
    return pt.load_config(None, usual | {k.replace("__", "."): x for k, x in keys.items()})


def said(caplog):
    notes = [record.message for record in caplog.records if "no sign of learning" in record.message]
    return {name for name, words in FINDINGS.items() if any(words in note for note in notes)}


def luck(sign, action, noise):
    return noise


def matching(sign, action, noise):
    return (action == sign) + 0.3 * noise


@pytest.mark.parametrize(
    ("task", "keys", "findings"),
    [
        ({"pay": lambda *_: 0}, {}, {"reward"}),
        ({"pay": lambda *_: 0}, {"train__normalize_rewards": False}, {"reward"}),
        ({"pay": luck, "length": None}, {}, {"episode", "values"}),
        ({"pay": lambda *_: -1, "length": 5}, {}, {"same"}),
        ({"pay": luck}, {}, {"values"}),
        ({"pay": luck}, {"train__learning_rate": 3, "train__ent_coef": 0}, {"entropy", "values"}),
        (
            {"pay": luck, "continuous": True},
            {"train__ent_coef": 1, "train__vector_learning_rate": 0.1},
            {"bounds", "values"},
        ),
    ],
)
def test_each_cause_is_named(caplog, task, keys, findings):
    pt.Trainer(config_of(**keys), lambda: Task(**task), run_folder=False).run()
    assert said(caplog) == findings


@pytest.mark.parametrize(
    "task",
    [
        {"pay": matching},  # whose entropy collapses
        {"pay": matching, "length": None},  # which never ends
        {"pay": lambda sign, action, noise: action[0], "continuous": True},  # best at a bound
    ],
)
def test_a_run_that_learns_says_nothing_whatever_its_other_metrics(caplog, task):
    pt.Trainer(config_of(train__ent_coef=0), lambda: Task(**task), run_folder=False).run()
    assert not said(caplog)


def test_a_policy_that_had_learned_before_is_not_blamed_for_standing_still(tmp_path, caplog):
    def env():
        return Task(matching)

    with pt.Trainer(config_of(base__run_dir=tmp_path / "run", train__ent_coef=0), env) as trainer:
        train_until(trainer, 5120 // 32)
        middle = trainer.save()
    pt.Trainer.resume(tmp_path / "run", env).run()
    pt.Trainer.resume(middle, env, overrides={"base.run_dir": tmp_path / "branch"}).run()
    pt.Trainer(config_of(train__ent_coef=0), env, init=middle, run_folder=False).run()
    assert not said(caplog)


def test_a_resumed_run_is_judged_as_a_whole_and_only_at_its_end(tmp_path, caplog):
    with pt.Trainer(config_of(base__run_dir=tmp_path), lambda: Task(luck)) as trainer:
        train_until(trainer, 9216 // 32)
    assert not said(caplog)
    pt.Trainer.resume(tmp_path, lambda: Task(luck)).run()
    assert said(caplog) == {"values"}


def test_a_zero_sum_game_is_not_judged_by_its_returns(caplog):
    config = config_of(train__total_timesteps=4096, train__horizon=8)
    pt.Trainer(config, "pettingzoo.classic.rps_v2:parallel_env", run_folder=False).run()
    assert not said(caplog)


def test_a_run_that_learns_at_once_and_then_slips_a_little_has_learned():
    steps, random = np.arange(1.0, 301), np.random.default_rng(0)
    returns = np.minimum(steps / 5, 1) - steps / 2000 + random.normal(0, 0.02, 300)
    assert returns[:30].mean() > returns[-75:].mean()
    assert postmortem._change(steps, returns, np.ones(300)) > 3
