"""Untrained agents on any spaces, with numbers as uneven as training leaves them."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from small_runs import small

import puffer_train as pt
from puffer_train.backend.arrays import on_host
from puffer_train.core.device import CPU
from puffer_train.core.spaces import Spaces
from puffer_train.policy.weights import new_weights

FLAT_OBSERVATION = Dict(
    action_mask=MultiBinary(15),
    box=Box(-3, 3, (2, 2), np.float64),
    nested=Tuple([Discrete(4, start=-2), MultiBinary(3)]),
    several=MultiDiscrete([[2, 3], [4, 2]]),
)
EVERY_ACTION = Dict(
    bits=MultiBinary(2),
    box=Box(2, 5, (2,), np.float32),
    nested=Tuple([Discrete(3, start=-1), MultiDiscrete([4, 4])]),
    whole=Box(0, 1000, (1,), np.int32),
)


def new_agent(observations, actions, *, seed=0, encoder=None, factory=None, **policy):
    """`policy` has keys of [policy]."""
    keys = {f"policy__{key}": value for key, value in ({"num_layers": 2} | policy).items()}
    spaces, config = Spaces.from_gymnasium(observations, actions), small(**keys)
    weights, rng = new_weights(spaces, config, CPU, encoder, factory), np.random.default_rng(1)
    scaling = weights.scaling
    scaling.scale[scaling.adapts] = rng.uniform(0.5, 3, scaling.adapts.sum())
    if config.policy.normalize_observations == "standard":
        scaling.center[scaling.adapts] = rng.normal(size=scaling.adapts.sum())
    for name, array in weights.saved().items():
        if name.endswith(("log_std", "A_log", "dt_bias")):
            on_host(array)[:] += rng.normal(size=len(array))
    return pt.Agent(weights, spaces, config, seed)


def random_mask(agent, rng):
    """It leaves each discrete action a choice."""
    heads = agent.spaces.layout.heads
    return np.concatenate([rng.permutation(n) < rng.integers(1, n + 1) for n in heads] or [[]])
