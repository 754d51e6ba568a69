import gymnasium as gym
import torch

from puffer_train.core.spaces import Spaces
from puffer_train.policy.encoders import ImageEncoder


def test_convolutions_in_bfloat16_are_those_of_float32_but_for_rounding():
    torch.manual_seed(0)
    spaces = Spaces.from_gymnasium(
        gym.spaces.Box(0, 255, (4, 84, 84), "uint8"), gym.spaces.Discrete(2)
    )
    encoder = ImageEncoder(spaces.observation_parts[0], 32)
    pixels = torch.randint(256, (3, 4 * 84 * 84), dtype=torch.uint8)
    exact, rounded = encoder(pixels), encoder(pixels, torch.bfloat16)
    assert 1e-4 < (rounded - exact).norm() / exact.norm() < 2e-2
