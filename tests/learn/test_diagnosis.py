"""What would spoil learning in silence is learned through, or told."""

import itertools

import gymnasium as gym
import numpy as np
import pytest

import puffer_train as pt


class Altered(gym.Wrapper):
    """`change` gets the copy's number, its count of steps, the observation and the reward."""

    def __init__(self, name, copy, change):
        super().__init__(gym.make(name))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.observation_space.shape)
        self.copy, self.change, self.steps = copy, change, 0

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return self.change(self.copy, -1, observation, 0)[0], info

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.steps += 1
        return *self.change(self.copy, self.steps, observation, reward), *rest


def trained(change, name="CartPole-v1", steps=4096, **keys):
    copies = itertools.count()
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    keys |= {"vec.num_workers": 0, "base.device": "cpu", "train.total_timesteps": steps}
    config = pt.load_config(None, keys)
    with pt.Trainer(config, lambda: Altered(name, next(copies), change), run_folder=False) as t:
        return list(t)


def one_wild_reward(copy, step, observation, reward):
    return observation, -1e6 if (copy, step) == (0, 10) else reward


def one_wild_feature(copy, step, observation, reward):
    return observation + np.float32([0, 0, 1e6, 0]) * ((copy, step) == (0, 10)), reward


def offset_feature(copy, step, observation, reward):
    return observation + np.float32([0, 0, 1e4, 0]), reward


def offset_rewards(copy, step, observation, reward):
    return observation, reward + 1000


def frequent_wild_rewards(copy, step, observation, reward):
    return observation, -1e9 if copy < 16 and step % 64 == 10 else reward


@pytest.mark.parametrize("change", [one_wild_reward, offset_rewards])
def test_cartpole_is_learned_through_odd_rewards(change):
    assert max(report["episode_length"] or 0 for report in trained(change, steps=45_000)) > 200


@pytest.mark.parametrize("change", [one_wild_feature, offset_feature])
@pytest.mark.parametrize("scaling", ["range", "standard"])
def test_a_feature_that_scaling_drowns_is_named(change, scaling, caplog):
    trained(change, policy__normalize_observations=scaling)
    assert caplog.text.count("Feature 2 of the observation") == (scaling == "range")


@pytest.mark.parametrize("scaling", ["range", "standard"])
def test_a_constant_that_is_rounded_two_ways_gets_no_note(scaling, caplog):
    def nearly_constant(copy, step, observation, reward):
        own = np.float32([*observation[:3], 0.275])
        own[3] += copy % 2 * np.spacing(own[3])
        return own, reward

    trained(nearly_constant, policy__normalize_observations=scaling)
    assert "of the observation varies" not in caplog.text


def test_rewards_that_differ_little_beside_their_size_are_told(caplog):
    trained(offset_rewards, "Pendulum-v1", train__gamma=0.99)
    assert caplog.text.count("Take the constant out") == 1


def test_rewards_that_others_dwarf_are_told(caplog):
    trained(frequent_wild_rewards, steps=20_000)
    assert caplog.text.count("set train.reward_clip") == 1


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1"])
def test_ordinary_features_and_rewards_get_no_note(name, caplog):
    trained(lambda copy, step, *unchanged: unchanged, name)
    assert "hardly" not in caplog.text


@pytest.mark.parametrize(("steps", "told"), [(40_000, True), (600_000, False)])
def test_a_return_that_lags_behind_the_policy_is_told(steps, told, caplog):
    keys = {"base.device": "cpu", "vec.total_agents": 32, "train.minibatch_size": 512}
    config = pt.Config().replace(keys | {"train.total_timesteps": steps, "train.replay_ratio": 1})
    pt.Trainer(config, "cartpole", run_folder=False).run()
    assert ("mostly shows earlier policies" in caplog.text) == told
