"""What `auto` comes to in [train]."""

import gymnasium as gym
import numpy as np
import pytest
from probes import Annuity
from small_runs import differing

import puffer_train as pt

TICTACTOE = "pettingzoo.classic.tictactoe_v3:env"


def config(keys):
    sizes = {"vec.total_agents": 4, "vec.num_workers": 0, "train.minibatch_size": 256}
    sizes |= {"train.horizon": 64, "train.total_timesteps": 4 * 64 * 6, "base.device": "cpu"}
    return pt.load_config(None, sizes | keys)


def in_force(trainer, key):
    return pytest.approx(trainer._parts.learner.settings[key].item())


def after_a_run(env, keys, key):
    with pt.Trainer(config(keys), env, reporters=[], run_folder=False) as trainer:
        trainer.run()
        return in_force(trainer, key)


class Patience(gym.Env):
    """Truncated at 20 steps. The first action takes 1 at once, or 3 at step 16."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.age = self.choice = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.age += 1
        self.choice = self.choice or 2 * action - 1
        reward = {(-1, 1): 1.0, (1, 16): 3.0}.get((self.choice, self.age), 0.0)
        return np.array([self.age / 20, self.choice], np.float32), reward, False, self.age == 20, {}


def test_a_short_time_limit_does_not_make_the_agent_impatient():
    keys = {"vec.num_workers": 0, "base.device": "cpu", "train.total_timesteps": 60_000}
    with pt.Trainer(pt.load_config(None, keys), Patience, run_folder=False) as trainer:
        trainer.run()
    assert pt.evaluate(trainer.agent(), Patience, episodes=4, greedy=True).episode_return == 3


@pytest.mark.parametrize(
    ("env", "keys", "centred"),
    [
        (Patience, {}, True),
        (Patience, {"train.gamma": 0.9}, False),
        (Patience, {"train.center_rewards": "off"}, False),
        ("pendulum", {}, False),
        ("pendulum", {"vec.max_episode_steps": 30}, True),
        ("gym:Acrobot-v1", {"vec.max_episode_steps": 30}, False),  # every reward is the same
        ("gym:Blackjack-v1", {}, False),  # episodes terminate
    ],
)
def test_rewards_are_centred_where_short_episodes_are_only_truncated(env, keys, centred):
    with pt.Trainer(config(keys), env, run_folder=False) as trainer:
        next(iter(trainer))
        assert trainer.config.train.center_rewards is centred


@pytest.mark.parametrize(("truncates", "value"), [(True, 5), (False, (1 + 1.8 + 2.44) / 3)])
def test_centring_leaves_the_values_what_they_are(device, truncates, value):
    keys = {"train.gamma": 0.8, "train.center_rewards": True, "train.total_timesteps": 15_000}
    keys |= {"base.device": str(device), "train.horizon": 63, "train.minibatch_size": 126}
    with pt.Trainer(config(keys), lambda: Annuity(truncates, 3), run_folder=False) as trainer:
        assert trainer.run().value_mean == pytest.approx(value, rel=0.02)


class Alternating(Patience):
    """Pays 0 and then 2, and is truncated on the very observation that precedes the 2."""

    def step(self, action):
        self.age += 1
        return np.array([1, 0], np.float32), 2.0 * (self.age - 1), False, self.age == 2, {}


def test_centring_halves_what_a_final_observation_is_worth_beyond_the_typical():
    # Less the typical reward of 1, the second step is worth v = 1 + γ·v/2, and the first γ·v − 1.
    gamma, second = 0.8, 1 / (1 - 0.8 / 2)
    keys = {"train.gamma": gamma, "train.center_rewards": True, "policy.cell": "mlp"}
    keys |= {"train.total_timesteps": 15_000}
    with pt.Trainer(config(keys), Alternating, run_folder=False) as trainer:
        expected = (second + gamma * second - 1) / 2 + 1 / (1 - gamma)
        assert trainer.run().value_mean == pytest.approx(expected, rel=0.02)


def test_what_auto_comes_to_is_recorded_and_repeats_the_run(tmp_path):
    with pt.Trainer(config({"base.run_dir": tmp_path}), Patience) as trainer:
        trainer.run()
    recorded = pt.load_config(tmp_path / "config.ini")
    for train in (x.train for x in (recorded, pt.load_agent(tmp_path).config, trainer.config)):
        assert (train.gamma, train.ent_coef, train.center_rewards) == (0.99, 0.01, True)
    with pt.Trainer(recorded, Patience, run_folder=False) as again:
        again.run()
    assert not differing(trainer.policy.state_dict(), again.policy.state_dict())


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


def test_a_key_can_be_set_back_to_auto_in_mid_run():
    with pt.Trainer(config({"train.gamma": 0.5}), "cartpole", run_folder=False) as trainer:
        trainer.set("train.gamma", "auto")
        next(iter(trainer))
        assert in_force(trainer, "gamma") == trainer.config.train.gamma == 0.99
