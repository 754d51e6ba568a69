"""Shorthands for the tests of native games."""

from pathlib import Path

import emulator
import torch

from puffer_train.core.device import CPU
from puffer_train.core.environment import EnvOptions
from puffer_train.games import environment


def header(name):
    return str(Path(__file__).with_name("games") / f"{name}.h")


def open_game(name, count=1, *, seed=0, device=CPU, use_cuda=False, env_options=None, **parameters):
    env_options = EnvOptions(count, seed, device, parameters, **(env_options or {}))
    with emulator.serving(use_cuda):
        return environment.open_game(name, env_options)


def generator(seed=0, device=CPU):
    return torch.Generator(device).manual_seed(seed)
