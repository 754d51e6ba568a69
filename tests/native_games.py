"""Shorthands for the tests of native games."""

from pathlib import Path

import torch

from puffer_train.environments.base import Opening
from puffer_train.environments.native import NativeEnvironment

CPU = torch.device("cpu")


def header(name):
    return str(Path(__file__).with_name("games") / f"{name}.h")


def open_game(name, count=1, *, seed=0, device=CPU, use_cuda=None, opening=None, **parameters):
    opening = Opening(count, seed, device, parameters, **(opening or {}))
    return NativeEnvironment(name, opening, use_cuda=use_cuda)


def generator(seed=0, device=CPU):
    return torch.Generator(device).manual_seed(seed)
