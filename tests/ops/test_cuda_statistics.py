"""The kernels against the PyTorch code that defines them, which runs on the CPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from puffer_train.backend.group import Group
from puffer_train.learn.reward_scaling import RewardScaler
from puffer_train.ops import reference
from puffer_train.policy import cuda_statistics, scaling

pytestmark = pytest.mark.parametrize(
    "backend", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture(autouse=True)
def the_definitions_stay_in_pytorch(monkeypatch):
    monkeypatch.setattr(cuda_statistics, "serves", lambda values: False)


def assert_same(found, expected, rtol):
    torch.testing.assert_close(found.cpu(), expected, rtol=rtol, atol=0)


@pytest.mark.parametrize("columns", [6, 37])
def test_standard_scaling_follows_its_definition_through_wild_values(backend, columns):
    scaler = scaling.ObservationScaler("standard", np.arange(columns) != 0)
    state = [scaler.adapts, scaler.moments, scaler.center, scaler.scale]
    state = [backend.place(x.clone()) for x in state]
    for number in range(4):
        features = torch.randn(41, 23, columns) + 5
        valid = torch.rand(41, 23) < 0.8 if number else None
        features[..., 1] = 3.0
        features[..., 2] += 1000 * (number > 1)  # it really moves
        features[0, :2, 3], features[1, :2, 4] = 1e6, -1e6 * (number == 2)
        features[..., 5] *= number > 0  # constant at first
        scaler.observe(features, valid, Group())
        given = (backend.place(features), None if valid is None else backend.place(valid))
        cuda_statistics.observe_features(*given, Group(), (scaling.WILD, scaling.MOST_WILD), state)
        assert_same(state[1], scaler.moments, 1e-9)
        assert_same(state[2], scaler.center, 1e-6)
        assert_same(state[3], scaler.scale, 1e-6)


@pytest.mark.parametrize("size", [0, 1e-4, 1e6])
def test_reward_scaling_follows_its_definition(backend, size):
    scaler, gamma = RewardScaler.of_sizes({"agents": 70}, torch.device("cpu")), torch.tensor(0.9)
    state = [
        backend.place(x.clone())
        for x in (scaler.running_returns, scaler.return_moments, scaler.reward_scale)
    ]
    for _ in range(2):
        rewards, (resets, invalid) = torch.rand(70, 37) * size, torch.rand(2, 70, 37) < 0.1
        rollout = SimpleNamespace(resets=resets, valid=~invalid)
        scaler.observe(rewards, rollout, gamma, reference, Group())
        given = map(backend.place, (rewards, resets, ~invalid, gamma))
        cuda_statistics.observe_returns(*given, Group(), state)
        for pair in zip(
            state, (scaler.running_returns, scaler.return_moments, scaler.reward_scale), strict=True
        ):
            assert_same(*pair, 1e-5)


def test_the_mean_and_deviation_are_those_of_the_valid_values(backend):
    values, valid = backend.normal(301, 37, mean=1000), backend.flags(301, 37, chance=0.7)
    chosen = values[valid].double().cpu()
    expected = torch.stack([chosen.mean(), chosen.std(correction=0)]).float()
    assert_same(cuda_statistics.mean_and_deviation(values, valid, Group()), expected, 1e-6)
