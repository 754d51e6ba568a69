import itertools
import math

import gymnasium as gym
import numpy as np
import pytest
import torch

import puffer_train as pt
from puffer_train.core.spaces import Spaces
from puffer_train.engines import fused_cpu
from puffer_train.policy.encoders import ImageEncoder, space_to_depth


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shape", [(4, 84, 84), (70, 65, 3), (33, 32, 3)])
def test_convolutions_in_bfloat16_are_those_of_float32_but_for_rounding(shape, device):
    torch.manual_seed(0)
    spaces = Spaces.from_gymnasium(gym.spaces.Box(0, 255, shape, "uint8"), gym.spaces.Discrete(2))
    encoder = ImageEncoder(spaces.observation_parts[0], 32).to(device)
    pixels = torch.randint(256, (3, math.prod(shape)), dtype=torch.uint8).to(device)
    exact, rounded = encoder(pixels), encoder(pixels, torch.bfloat16)
    assert 1e-4 < (rounded - exact).norm() / exact.norm() < 2e-2
    first = encoder.convolutions[0].weight
    slopes = [torch.autograd.grad(code.sum(), first)[0].flatten() for code in (exact, rounded)]
    assert torch.cosine_similarity(*slopes, dim=0) > 0.98


@pytest.mark.parametrize("stride", [2, 4])
@pytest.mark.parametrize("channels", [1, 3])
def test_space_to_depth_gives_the_strided_convolution_at_every_remainder(stride, channels):
    torch.manual_seed(0)
    strided = torch.nn.Conv2d(channels, 5, 2 * stride, stride, stride // 2, bias=False).double()
    for height, width in itertools.product(range(8, 12), range(12, 16)):
        pictures = torch.randint(256, (2, channels, height, width), dtype=torch.uint8)
        x, weight = space_to_depth(pictures, strided.weight)
        assert x.dtype == torch.uint8 and x.is_contiguous(memory_format=torch.channels_last)
        torch.testing.assert_close(torch.conv2d(x.double(), weight), strided(pictures.double()))


class Flashes(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (16, 16, 3), "uint8")
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(256, size=(16, 16, 3), dtype=np.uint8), {}

    def step(self, action):
        return self.reset()[0], float(action), False, False, {}


@pytest.mark.parametrize(
    ("engine", "asked", "processor", "used"),
    [
        ("ops", "bfloat16", ("float32", "AMX"), "bfloat16"),
        ("ops", "bfloat16", ("float32",), "float32"),
        ("ops", "float32", ("float32", "AMX"), "float32"),
        ("reference", "bfloat16", ("float32", "AMX"), "float32"),
    ],
)
def test_a_cpu_convolves_in_the_precision_that_the_run_names(
    engine, asked, processor, used, monkeypatch
):
    monkeypatch.setattr(fused_cpu, "arithmetics", lambda: processor)
    keys = {"base.device": "cpu", "base.engine": engine, "train.precision": asked}
    keys |= {"vec.total_agents": 2, "vec.num_workers": 0, "train.horizon": 8}
    config, seen = pt.load_config(None, keys | {"train.total_timesteps": 32}), set()
    with pt.Trainer(config, Flashes, reporters=[], run_folder=False) as trainer:
        first = next(x for x in trainer.policy.modules() if isinstance(x, torch.nn.Conv2d))
        first.register_forward_hook(lambda _, inputs, output: seen.add(output.dtype))
        assert trainer.run().precision == used
    assert seen == {getattr(torch, used)}
