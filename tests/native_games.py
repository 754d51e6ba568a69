"""Shorthands for the tests of native games."""

from pathlib import Path

import torch

from puffer_train.core.environment import EnvOptions
from puffer_train.games.environment import NativeEnvironment

CPU = torch.device("cpu")


def header(name):
    return str(Path(__file__).with_name("games") / f"{name}.h")


def open_game(name, count=1, *, seed=0, device=CPU, use_cuda=None, env_options=None, **parameters):
    env_options = EnvOptions(count, seed, device, parameters, **(env_options or {}))
    return NativeEnvironment(name, env_options, use_cuda=use_cuda)


def generator(seed=0, device=CPU):
    return torch.Generator(device).manual_seed(seed)
