"""All of a run's state, declared once: each field's type and shape, and its name in a checkpoint.

Buffers (backend/buffers.py), a checkpoint's arrays and the kernels' structs (csrc/schema.h, which
the build writes from `c_header`) follow from these tables. It imports nothing of the package, so
that the build can run it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Layout:
    """The widths of one agent's rows.

    An observation is `features` float32 numbers and `pixels` bytes. An action is float32: one
    index per discrete head, then the continuous values as sampled, where ±1 stands for the bounds.
    A policy's head is every discrete head's logits, then the continuous means. A mask has one flag
    per logit, true where the action is legal.
    """

    features: int
    heads: tuple[int, ...] = ()
    continuous: int = 0
    masked: bool = False
    pixels: int = 0

    @property
    def logits(self) -> int:
        return sum(self.heads)

    @property
    def head_size(self) -> int:
        return self.logits + self.continuous

    @property
    def action_size(self) -> int:
        return len(self.heads) + self.continuous

    def sizes(self, **more: int) -> dict[str, int]:
        """The sizes that shapes name: those of a row, and `more`, such as `agents`."""
        masks = self.logits if self.masked else 0
        row = {"features": self.features, "pixels": self.pixels, "masks": masks}
        return row | {"actions": self.action_size} | more


class DataType(NamedTuple):
    name: str  # in NumPy and in torch
    c_name: str
    size: int


BOOL, UINT8 = DataType("bool", "bool", 1), DataType("uint8", "unsigned char", 1)
FLOAT32, FLOAT64 = DataType("float32", "float", 4), DataType("float64", "double", 8)
INT64 = DataType("int64", "i64", 8)


@dataclass(frozen=True)
class Field:
    dtype: DataType
    axes: tuple[str | int, ...] = ()  # each a number, or the name of a size
    fill: float = 0
    saved_in: str | None = None  # the section of a checkpoint that holds it
    optional: bool = False  # None, and a null pointer, until its user makes it

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in self.axes)

    def bytes(self, sizes: Mapping[str, int]) -> int:
        return math.prod(self.shape(sizes)) * self.dtype.size


Table = dict[str, Field]


def for_each(axes: tuple[str, ...], table: Table) -> Table:
    """The table with leading axes."""
    return {
        name: Field(field.dtype, (*axes, *field.axes), field.fill, field.saved_in, field.optional)
        for name, field in table.items()
    }


# What an agent sees, unscaled. A part of width 0 is empty.
OBSERVED: Table = {
    "features": Field(FLOAT32, ("features",)),
    "pixels": Field(UINT8, ("pixels",)),
    "masks": Field(BOOL, ("masks",), fill=True),
}

# What the policy makes of it.
DECISION: Table = {
    "actions": Field(FLOAT32, ("actions",)),
    "logprobs": Field(FLOAT32),
    "values": Field(FLOAT32),  # in the learner's reward scale
}

# A row that is not `valid` holds finite numbers, a mask that allows its action, and 0 for its
# reward, value and next value. No advantage flows back through it.
_ROLLOUT_STEP: Table = {
    **OBSERVED,
    "resets": Field(BOOL),  # the hidden state was cleared before this step
    **DECISION,
    "rewards": Field(FLOAT32),  # as the environment paid them
    "next_values": Field(FLOAT32),  # 0 if terminated, the final observation's if truncated
    "ended": Field(BOOL),  # terminated, truncated or not valid
    "valid": Field(BOOL, fill=True),
}
ROLLOUT: Table = {
    "initial_state": Field(FLOAT32, ("agents", "state")),  # before step 0 and before its reset
    **for_each(("agents", "horizon"), _ROLLOUT_STEP),
    # Each feature's largest since it was last zeroed, from an engine that finds them cheaply.
    "magnitudes": Field(FLOAT32, ("features",), optional=True),
}

# Means over a minibatch's valid rows.
STATISTICS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "replay_error")

# The sequences of one update, with their targets, and where its by-products go.
MINIBATCH: Table = {
    "rows": Field(INT64, ("sequences",)),  # agents, which may repeat
    "weights": Field(FLOAT32, ("sequences",)),  # of each sequence's advantages
    "advantages": Field(FLOAT32, ("agents", "horizon")),
    "returns": Field(FLOAT32, ("agents", "horizon")),
    "advantage_moments": Field(FLOAT32, (2,)),  # mean and deviation; 0 and 1 without normalisation
    "valid_count": Field(FLOAT32, (1,)),  # at least 1: what sums over rows are divided by
    # The chosen rows receive new / stored probability.
    "ratios": Field(FLOAT32, ("agents", "horizon"), optional=True),
    "statistics": Field(FLOAT32, (len(STATISTICS),)),
}

# Sections of a checkpoint. Those under PER_AGENT are split over processes along their first axis.
PER_AGENT, _GAME, _SCALER = "collector", "collector.game", "policy.scaler"

HIDDEN_STATE: Table = {
    "state": Field(FLOAT32, ("agents", "state"), saved_in=PER_AGENT),  # the layers' end to end
    "resets": Field(BOOL, ("agents",), fill=True, saved_in=PER_AGENT),  # clear it before the step
}

LEARNER_STATE: Table = {
    "iteration": Field(INT64, (1,), saved_in="learner"),
    "policy_steps": Field(INT64, (1,), saved_in="learner"),  # keys the sampled actions
}

# What `train.target_kl` multiplies the rates by. A checkpoint holds it only while that is set.
RATE_CONTROL: Table = {"rate_factor": Field(FLOAT32, (1,), fill=1, saved_in="learner")}

REWARD_SCALING: Table = {
    "reward_scale": Field(FLOAT32, fill=1, saved_in="learner"),  # rewards are multiplied by it
    "return_moments": Field(FLOAT64, (3,), saved_in="learner"),  # count, sum, sum of squares
    "running_returns": Field(FLOAT32, ("agents",), saved_in=PER_AGENT),
    "first_limit": Field(FLOAT64, (1,), fill=math.inf),  # on a reward, until there are moments
}

# An observation becomes clamp((x - center) * scale, ±limit). Only a feature that `adapts` changes.
OBSERVATION_SCALING: Table = {
    "center": Field(FLOAT32, ("features",), saved_in=_SCALER),
    "scale": Field(FLOAT32, ("features",), fill=1, saved_in=_SCALER),
    "limit": Field(FLOAT32, ("features",)),
    "adapts": Field(BOOL, ("features",)),
    "largest": Field(FLOAT32, ("features",), saved_in=_SCALER, optional=True),  # for `range`
    # For `standard`: count, sum, sum of squares.
    "moments": Field(FLOAT64, (3, "features"), saved_in=_SCALER, optional=True),
}

OPTIMIZER_STATE: Table = {
    "first_moment": Field(FLOAT32, ("parameters",), saved_in="optimizer"),  # Muon's is a sum
    "second_moment": Field(FLOAT32, ("parameters",), saved_in="optimizer"),  # 0 under Muon
    "updates": Field(INT64, (1,), saved_in="optimizer"),
}

# A native game's worlds, what they show, and what their last step led to.
GAME_STATE: Table = {
    "worlds": Field(UINT8, ("worlds", "world_bytes"), saved_in=_GAME),
    "features": Field(FLOAT32, ("agents", "features"), saved_in=_GAME),
    "pixels": Field(UINT8, ("agents", "pixels"), saved_in=_GAME),
    "masks": Field(BOOL, ("agents", "masks"), fill=True, saved_in=_GAME),
    "valid": Field(BOOL, ("agents",), saved_in=_GAME),
    "rewards": Field(FLOAT32, ("agents",)),
    "terminated": Field(BOOL, ("agents",)),
    "truncated": Field(BOOL, ("agents",)),
    "final_features": Field(FLOAT32, ("agents", "features")),
    "final_pixels": Field(UINT8, ("agents", "pixels")),
    "totals": Field(FLOAT64, ("agents", "totals")),
}

# The games against a pool of past policies that are under way.
OPPONENT_SEATS: Table = {
    "opponent": Field(INT64, ("worlds",), fill=-1, saved_in=PER_AGENT),  # its slot, once chosen
    "opponent_state": Field(FLOAT32, ("agents", "state"), saved_in=PER_AGENT),
    "between_episodes": Field(BOOL, ("agents",), fill=True, saved_in=PER_AGENT),
    "returns": Field(FLOAT64, ("agents",), saved_in=PER_AGENT),
}

OPPONENT_POOL: Table = {
    "is_member": Field(BOOL, ("slots",), saved_in="selfplay"),
    "joined_at": Field(INT64, ("slots",), saved_in="selfplay"),  # a step
    "ratings": Field(FLOAT64, ("slots",), saved_in="selfplay"),  # the learner's at that step
    # The learner's against each, where older games count for less.
    "points": Field(FLOAT64, ("slots",), saved_in="selfplay"),
    "games": Field(FLOAT64, ("slots",), saved_in="selfplay"),
    "rating": Field(FLOAT64, (1,), saved_in="selfplay"),
}

# The first columns of `Environment.totals`: sums over an agent's finished episodes. `unfinished`
# counts those that `max_episode_steps` truncated. The sums of the environment's own metrics follow.
TOTALS = ("episodes", "episode_return", "episode_return_squared", "episode_length", "unfinished")

# One step of a Python environment, which its workers and the policy share.
STEP: Table = for_each(
    ("agents",),
    {
        "actions": DECISION["actions"],
        # What the actions led to.
        "rewards": Field(FLOAT64),
        "endings": Field(UINT8),  # see environments/buffers.py
        "final_features": OBSERVED["features"],  # where truncated
        "final_pixels": OBSERVED["pixels"],
        "totals": Field(FLOAT64, (len(TOTALS),)),  # since the rollout began
        # What the next actions answer.
        **OBSERVED,
        "acting": Field(BOOL),  # false for the dead, for a reset row, and out of turn
        "lives": Field(INT64),  # an Atari game's
    },
)

# The continuous settings, which are float32 data on the device. A limit that is off is infinite.
LOSS_COEFFICIENTS = ("clip_coef", "vf_clip_coef", "vf_coef", "ent_coef")
SETTINGS = (
    *LOSS_COEFFICIENTS,
    *("learning_rate", "vector_learning_rate", "momentum", "max_grad_norm"),
    *("gamma", "gae_lambda", "vtrace_rho_clip", "vtrace_c_clip"),
    *("reward_clip", "prio_alpha", "prio_beta"),
)


def c_header() -> str:
    """The text of csrc/schema.h."""

    def block(title: str, lines: list[str]) -> str:
        return "\n".join([f"{title} {{", *(f"  {line}" for line in lines), "};"])

    def pointers(table: Table) -> list[str]:
        return [f"{field.dtype.c_name}* {name};" for name, field in table.items()]

    def constants(*names: str) -> list[str]:
        return [f"k{name.title().replace('_', '')}," for name in names]

    others = [f"float {name};" for name in SETTINGS if name not in LOSS_COEFFICIENTS]
    blocks = [
        "// The build writes this file from puffer_train/core/schema.py, which explains each field."
        '\n#pragma once\n\n#include "portable.h"\n\nnamespace pt {',
        block("struct RolloutView", pointers(ROLLOUT)),
        block("struct MinibatchView", pointers(MINIBATCH)),
        block("struct LossCoefficients", [f"float {name};" for name in LOSS_COEFFICIENTS]),
        block("struct Settings", ["LossCoefficients loss;", *others]),
        block("enum Statistic", constants(*STATISTICS, "statistics")),
        block("enum Total", constants(*TOTALS, "first_metric")),
        "}  // namespace pt\n",
    ]
    return "\n\n".join(blocks)
