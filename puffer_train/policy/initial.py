"""The numbers that a new policy starts with, as far as they need no torch."""

import math

import numpy as np

from puffer_train.backend.buffers import Buffers
from puffer_train.config import PolicyConfig
from puffer_train.core import schema
from puffer_train.core.device import CPU

LIMIT = 5.0  # of a scaled feature
ENCODER_GAIN = math.sqrt(2)
HEAD_SIZE = 32  # of a gated delta layer's keys and values
DT_BIAS = -4.0  # at first its hidden state lasts about 50 steps


class Scaling(Buffers, table=schema.OBSERVATION_SCALING):
    @classmethod
    def initial(cls, kind: str | None, scaled: np.ndarray) -> "Scaling":
        """`scaled` is false for the features that pass as they are, such as one-hot ones."""
        scaling = cls.of_sizes({"features": len(scaled)}, CPU)
        scaling.adapts[:] = np.asarray(scaled, bool) & (kind is not None)
        scaling.limit[:] = np.where(scaling.adapts, LIMIT, math.inf)
        if kind == "range":
            scaling.largest = np.zeros(len(scaled), np.float32)
        elif kind == "standard":
            scaling.moments = np.zeros((3, len(scaled)))
        return scaling


def delta_heads(hidden: int) -> int:
    return -(-hidden // HEAD_SIZE)


def layer_shapes(config: PolicyConfig) -> dict[str, tuple[int, ...]]:
    hidden, heads = config.hidden_size, delta_heads(config.hidden_size)
    if config.cell != "gated_delta":
        return {"weight": ((3 if config.cell == "mingru" else 1) * hidden, hidden)}
    inner = heads * HEAD_SIZE
    matrices = {"weight": (3 * inner + 2 * heads, hidden), "out_weight": (hidden, inner)}
    return matrices | {"A_log": (heads,), "dt_bias": (heads,)}


def plain_state_size(config: PolicyConfig) -> int:
    delta = delta_heads(config.hidden_size) * HEAD_SIZE**2
    each = {"mingru": config.hidden_size, "mlp": 0, "gated_delta": delta}
    return config.num_layers * each[config.cell]


def plain_shapes(layout: schema.Layout, config: PolicyConfig) -> dict[str, tuple[int, ...]]:
    """Of the parameters of the built-in network on flat features, by their names in its module."""
    hidden = config.hidden_size
    shapes: dict[str, tuple[int, ...]] = {"network.encoder.weight": (hidden, layout.features + 1)}
    for layer in range(config.num_layers):
        shapes |= {f"network.layers.{layer}.{name}": x for name, x in layer_shapes(config).items()}
    shapes["network.decoder.weight"] = (layout.head_size + 1, hidden)
    return shapes | ({"log_std": (layout.continuous,)} if layout.continuous else {})


def plain_parameters(layout: schema.Layout, config: PolicyConfig, seed: int) -> np.ndarray:
    """End to end. They are what the module's own `matrix` draws from torch's generator."""
    twister, parts = np.random.RandomState(seed % 2**32), []
    starts = {"A_log": 0.0, "dt_bias": DT_BIAS, "log_std": config.initial_log_std}
    for number, (name, shape) in enumerate(plain_shapes(layout, config).items()):
        if len(shape) == 1:
            parts.append(np.full(shape, starts[name.rpartition(".")[2]], np.float32))
            continue
        bound = float(np.float32((1 if number else ENCODER_GAIN) / math.sqrt(shape[1])))
        words = twister.randint(2**32, size=math.prod(shape), dtype=np.uint32)
        parts.append(((words % 2**24) * (2 * bound / 2**24) - bound).astype(np.float32))
        if name == "network.decoder.weight":
            parts[-1].reshape(shape)[:-1] *= config.initial_action_gain
    return np.concatenate(parts)
