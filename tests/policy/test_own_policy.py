"""The encoders for images and embeddings, and the user's own encoder or whole module."""

import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from probes import Cue
from python_envs import Noise
from torch import nn

import puffer_train as pt
from puffer_train.backend.buffers import Observed
from puffer_train.core.errors import UsageError
from puffer_train.core.spaces import Spaces
from puffer_train.policy.encoders import BuiltinEncoder


def encoded(space, observation):
    spaces = Spaces.from_gymnasium(space, gym.Discrete(2))
    torch.manual_seed(0)
    encoder = BuiltinEncoder(spaces, 8)
    observed = Observed(*(torch.from_numpy(row)[None, None] for row in spaces.encode(observation)))
    return encoder(observed.features, observed)[0, 0], encoder


def test_an_embedding_is_the_matrix_of_the_one_hot_features():
    space = gym.Dict(a=gym.MultiDiscrete([700, 900], start=[5, 0]), b=gym.Box(0, 9, (1,)))
    observation = {"a": np.array([6, 899]), "b": np.array([2.0])}
    x, encoder = encoded(space, observation)
    matrix = torch.cat([encoder.embeddings, encoder.weight], 1)
    flat = torch.tensor([*gym.flatten(space, observation), 1.0], dtype=torch.float32)
    torch.testing.assert_close(x, matrix @ flat)


@pytest.mark.parametrize("size", [(16, 16), (17, 90), (84, 84), (210, 160)])
def test_a_picture_is_the_same_with_its_colours_first_or_last(size):
    last = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    first = last.transpose(2, 0, 1)
    codes = [encoded(gym.Box(0, 255, one.shape, np.uint8), one)[0] for one in (last, first)]
    torch.testing.assert_close(*codes)


class Lstm(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.cell = nn.LSTMCell(observation_space.shape[0], 16)
        self.head, self.value = nn.Linear(16, int(action_space.n)), nn.Linear(16, 1)

    def initial_state(self, n):
        return torch.zeros(n, 16), torch.zeros(n, 16)

    def forward(self, observations, state, reset):
        steps = []
        for x, fresh in zip(observations.unbind(1), reset.unbind(1), strict=True):
            state = self.cell(x, tuple(part * ~fresh[:, None] for part in state))
            steps.append(state[0])
        return self.head(torch.stack(steps, 1)), self.value(torch.stack(steps, 1)), state


class Memoryless(nn.Module):
    def __init__(self, observation_space, action_space, extra=0):
        super().__init__()
        self.out = nn.Linear(observation_space.shape[0], int(action_space.n) + extra + 1)

    def initial_state(self, n):
        return None

    def forward(self, observations, state, reset):
        out = self.out(observations)
        return out[..., :-1], out[..., -1], None


def own_encoder(observation_space, hidden_size):
    return nn.Sequential(nn.LazyLinear(hidden_size), nn.BatchNorm1d(hidden_size), nn.Dropout())


def trainer(env, device="cpu", steps=1536, keys=(), **code):
    settings = {"base.device": str(device), "vec.num_workers": 0, "train.total_timesteps": steps}
    settings |= {"train.horizon": 4, "train.minibatch_size": 128, "train.replay_ratio": 1}
    config = pt.load_config(None, settings | dict(keys))
    return pt.Trainer(config, env=env, reporters=[], run_folder=False, **code)


@pytest.mark.parametrize(
    "code", [{"encoder": own_encoder}, {"policy": Lstm}, {"policy": Memoryless}]
)
def test_the_users_code_is_replayed_exactly_and_all_of_it_is_trained(code, device):
    with trainer(Noise, device, **code) as run:
        before = [weight.detach().clone() for weight in run.policy.parameters()]
        reports = list(run)
        assert not any(map(torch.equal, before, run.policy.parameters()))
        assert run.agent().act(np.zeros(3), None)[0] in range(3)
    assert max(report["replay_error"] for report in reports) < (1e-2 if device.index == 0 else 1e-5)


class ShortCue(Cue):
    length = 3

    def pay(self, action):
        return float(self.age == 3 and action == self.secret)


def test_the_users_memory_is_carried_from_step_to_step():
    keys = {"train.learning_rate": 0.1, "train.horizon": 3, "train.minibatch_size": 96}
    with trainer(ShortCue, steps=4000, keys=keys, policy=Lstm) as run:
        run.run()
        assert pt.evaluate(run.agent(), ShortCue, episodes=20, greedy=True).episode_return == 1


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ({"encoder": lambda space, hidden: nn.Linear(3, 5)}, r"result must have shape \(\d+, 64\)"),
        ({"encoder": lambda space, hidden: torch.tanh}, "must return a torch.nn.Module"),
        ({"encoder": nn.Linear(3, 64)}, "give the class or function"),
        ({"policy": lambda *spaces: nn.Linear(3, 3)}, r"needs initial_state\(n\)"),
        (
            {"policy": lambda *spaces: Memoryless(*spaces, extra=1)},
            r"head must have shape \(\d+, 1, 3\)",
        ),
    ],
)
def test_a_module_of_the_wrong_shape_is_told_the_right_one(code, message):
    with pytest.raises(UsageError, match=message), trainer(Noise, **code) as run:
        run.run()
