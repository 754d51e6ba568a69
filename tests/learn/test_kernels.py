"""The learner's kernels, and its definitions on tensors, against those definitions on NumPy."""

import contextlib
from types import SimpleNamespace

import emulator
import numpy as np
import pytest
import torch

from puffer_train.backend import arrays, cuda
from puffer_train.backend.buffers import Rollout, Settings
from puffer_train.backend.group import Group
from puffer_train.config import TrainConfig
from puffer_train.core.device import CPU, Device
from puffer_train.core.schema import Layout
from puffer_train.learn.learner import Learner
from puffer_train.learn.schedule import Plan
from puffer_train.policy.initial import Scaling

ON_GPU = [pytest.param(form, marks=pytest.mark.gpu) for form in ("cuda", "cuda tensors")]
pytestmark = pytest.mark.parametrize("form", ["emulated", "tensors", *ON_GPU])


def device_for(form, monkeypatch):
    """Tensors are what a GPU without kernels has."""
    if form == "emulated":
        emulator.install(monkeypatch)
    monkeypatch.setattr(cuda, "serves", lambda device: "tensors" not in form)
    if form == "tensors":
        full = arrays.full
        monkeypatch.setattr(arrays, "full", lambda *x: torch.from_numpy(full(*x)))
    return Device("cuda:0") if "cuda" in form else CPU


def taken(named):
    return {name: arrays.on_host(array).copy() for name, array in named.items()}


class RecordingEngine:
    """Keeps each minibatch that it is given, and answers with ratios that depend on the rows."""

    uses_torch = capturable = False
    threads = contextlib.nullcontext

    def __init__(self, device, scaling):
        self.optimizer = SimpleNamespace(settings=Settings(device))
        self.weights, self.seen = SimpleNamespace(device=device, scaling=scaling), []

    def gradient(self, rollout, minibatch):
        self.seen.append(batch := taken(minibatch.arrays()))
        if minibatch.ratios is not None:
            ratios = batch["ratios"].copy()
            ratios[batch["rows"]] = np.exp(np.sin(np.arange(rollout.horizon) + len(self.seen)))
            arrays.copy(minibatch.ratios, ratios)

    def step(self, gradient):
        pass


def rollout_of(random, number, agents, horizon, columns, reward):
    rollout, shape = Rollout.allocate(Layout(columns), agents, horizon, 0, CPU), (agents, horizon)
    features = rollout.features
    features[...] = random.normal(5, size=features.shape)
    features[..., 1] = 3.0
    features[..., 2] += 1000 * (number > 1)  # it really moves
    features[0, :2, 3], features[1, :2, 4] = 1e6, -1e6 * (number == 2)
    features[..., 5] *= number > 0  # constant at first
    rollout.valid[...] = random.random(shape) < 0.8
    rollout.resets[...] = random.random(shape) < 0.1
    rollout.ended[...] = (random.random(shape) < 0.1) | ~rollout.valid
    rollout.rewards[...] = reward * random.normal(0.5, size=shape) * rollout.valid
    rollout.values[...] = random.normal(size=shape) * rollout.valid
    terminated = rollout.ended & (random.random(shape) < 0.5)
    rollout.next_values[...] = random.normal(size=shape) * rollout.valid * ~terminated
    return rollout


def learned(open_device, keys, agents=70, horizon=37, columns=6, reward=1.0, kind="standard"):
    """All that the learner gives an engine, and all that it keeps, over three iterations."""
    train = TrainConfig(
        horizon=horizon,
        minibatch_size=horizon * (agents // 3),
        replay_ratio=0.7,
        total_timesteps=5 * agents * horizon,
        **{"gamma": 0.9, "gae_lambda": 0.8, "center_rewards": False, "ent_coef": 0.01} | keys,
    )
    random = np.random.default_rng(0)
    rollouts = [rollout_of(random, number, agents, horizon, columns, reward) for number in range(3)]
    scaling, device = Scaling.initial(kind, np.arange(columns) != 0), open_device()
    scaling = scaling.map(lambda x: arrays.placed(x, device))
    engine = RecordingEngine(device, scaling)
    environment = SimpleNamespace(native=False, all_rows_valid=False, num_agents=agents)
    learner = Learner(train, Plan.of(train, agents, 1), engine, environment, Group())
    for rollout in rollouts:
        learner.update(rollout.map(lambda x: arrays.placed(x, device)))
        kept = scaling.arrays() | learner.reward_scaler.state.arrays() | learner.state.arrays()
        own = {"settings": learner.settings.data, "value_offset": learner.targets.value_offset}
        engine.seen.append(taken(kept | own))
    return engine.seen


def assert_learns_alike(form, monkeypatch, keys, **sizes):
    expected = learned(lambda: CPU, keys, **sizes)
    found = learned(lambda: device_for(form, monkeypatch), keys, **sizes)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for name, values in theirs.items():
            # Sums along a sequence cancel, so they are held to the size of their terms.
            summed = name in ("advantages", "returns", "running_returns", "advantage_moments")
            floor = 1e-5 * np.abs(values).max() if summed else 0
            precision = 1e-9 if name == "moments" else 1e-5
            np.testing.assert_allclose(ours[name], values, precision, floor, err_msg=name)


@pytest.mark.parametrize(
    "keys",
    [
        {"normalize_advantages": False, "normalize_rewards": False, "anneal_lr": False},
        {"normalize_advantages": True, "normalize_rewards": True, "reward_clip": 1.5},
        {"center_rewards": True, "normalize_rewards": True},
        {"vtrace": True, "vtrace_rho_clip": 1.5, "vtrace_c_clip": 0.9, "prio_alpha": 0.7},
    ],
    ids=["plain", "normalised", "centred", "vtrace and priorities"],
)
def test_minibatches_and_their_targets(form, monkeypatch, keys):
    assert_learns_alike(form, monkeypatch, keys)


def test_more_agents_than_a_block_has_threads(form, monkeypatch):
    keys = {"center_rewards": True, "prio_alpha": 1.0}
    assert_learns_alike(form, monkeypatch, keys, agents=1100, horizon=2)


@pytest.mark.parametrize("reward", [0, 1e-4, 1e6])
def test_rewards_of_any_size(form, monkeypatch, reward):
    assert_learns_alike(form, monkeypatch, {"normalize_rewards": True}, agents=9, reward=reward)


@pytest.mark.parametrize("kind", ["standard", "range"])
def test_more_features_than_a_warp_has_threads(form, monkeypatch, kind):
    assert_learns_alike(form, monkeypatch, {}, agents=41, horizon=23, columns=37, kind=kind)
