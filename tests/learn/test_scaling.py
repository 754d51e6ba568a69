from types import SimpleNamespace

import numpy as np
import pytest
import torch

from puffer_train.backend.group import Group
from puffer_train.core.device import CPU
from puffer_train.learn.observation_scaling import ObservationStatistics
from puffer_train.learn.reward_scaling import RewardScaler
from puffer_train.policy.initial import Scaling
from puffer_train.policy.scaling import ObservationScaler


def rollouts(count=10, features=1):
    return torch.randn(count, 64, 32, features, generator=torch.Generator().manual_seed(0))


def fitted(batches, valid=None, scaled=None):
    scaled = np.array(scaled or [True] * batches.shape[-1])
    scaler = ObservationScaler("standard", scaled)
    scaling = Scaling(*(getattr(scaler, name, None) for name in Scaling.table)).map(np.asarray)
    statistics = ObservationStatistics(scaling, batches[0, ..., 0].numel(), Group())
    for batch in batches.numpy():
        with np.errstate(all="ignore"):
            statistics.observe(SimpleNamespace(features=batch), valid)
    return scaler


def observe(scaler, rewards, resets, gamma):
    rollout = SimpleNamespace(resets=resets, valid=np.ones_like(resets))
    scaler.observe(rewards.numpy(), rollout, np.float32([gamma]))


def test_standard_scaling_finds_the_mean_and_deviation_in_any_units():
    batches = rollouts(features=4) * torch.tensor([1, 1e-8, 1e12, 1]) + torch.tensor([0, 0, 0, 1e3])
    scaler, rows = fitted(batches), batches.flatten(0, 2).double().numpy()
    np.testing.assert_allclose(scaler.center, rows.mean(0), rtol=1e-5)
    np.testing.assert_allclose(scaler.scale, 1 / rows.std(0), rtol=1e-5)


def test_a_constant_is_only_centred_and_a_one_hot_column_is_left_alone():
    batches = torch.cat([torch.full((3, 4, 5, 1), 0.1), 100 * torch.rand(3, 4, 5, 1)], -1)
    scaled = fitted(batches, scaled=[True, False])(torch.tensor([2.1, 77.0]))
    assert scaled.tolist() == pytest.approx([2, 77])


def test_invalid_rows_count_for_nothing():
    batches, valid = rollouts() + 3, torch.arange(64 * 32).reshape(64, 32) % 2 == 0
    scaler = fitted(batches * valid[..., None], valid.numpy())
    assert (scaler.center.item(), scaler.scale.item()) == pytest.approx((3, 1), abs=0.03)


@pytest.mark.parametrize(
    "place",
    [(5, 0, 0), (5, slice(None), 7), (5, 9), (0, 0, 0)],
    ids=["one", "step", "agent", "first"],
)
@pytest.mark.parametrize("size", [1e6, -3e38])
def test_wild_observations_hardly_move_the_scale(place, size):
    batches = rollouts()
    batches[place] = size
    scaler = fitted(batches)
    assert (scaler.center.item(), scaler.scale.item()) == pytest.approx((0, 1), abs=0.15)


def test_a_feature_that_really_moves_is_followed_at_once():
    batches = rollouts()
    batches[9] += 1000
    assert fitted(batches).center.item() == pytest.approx(100, abs=0.1)


@pytest.mark.parametrize("unit", [1e-4, 1.0, 1e6])
def test_rewards_are_divided_by_the_deviation_of_discounted_returns(unit):
    """At a gamma of a half the returns are 2, 4, 4, 5 and 4, 5, 7, 9, whose deviation is 2."""
    rewards = unit * torch.tensor([[2, 3, 2, 5], [4, 3, 7, 5.5]])
    resets = np.array([[True, False, False, True], [True, False, True, False]])
    scaler = RewardScaler(2, 2, CPU, Group())
    for half in (slice(0, 2), slice(2, 4)):
        observe(scaler, rewards[:, half], resets[:, half], 0.5)
    assert scaler.state.reward_scale.item() == pytest.approx(1 / (2 * unit), rel=1e-5)


def reward_scale(rollouts):
    """Episodes of 16 steps."""
    scaler, resets = RewardScaler(32, 64, CPU, Group()), np.tile(np.arange(64) % 16 == 0, (32, 1))
    for rewards in rollouts:
        observe(scaler, rewards, resets, 0.99)
    return scaler.state.reward_scale.item()


def test_one_wild_reward_does_not_ruin_the_scale():
    rewards = torch.ones(10, 32, 64)
    usual = reward_scale(rewards)
    rewards[2, 0, 0] = -1e6
    assert usual / 10 < reward_scale(rewards) < usual


def test_a_rare_prize_that_keeps_coming_sets_the_scale():
    rewards = torch.full((60, 32, 64), -0.01)
    rewards[5:, :2, 15] = 100
    deviation = (110 * 100**2 / rewards.numel()) ** 0.5
    assert reward_scale(rewards) == pytest.approx(1 / deviation, rel=0.1)
