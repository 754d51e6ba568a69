"""What a game's `spec` must keep to, and the spaces that follow from it."""

import math
from typing import Any

from puffer_train.core.errors import UsageError
from puffer_train.games import interface as c


def check_spec(spec: c.GameSpec, name: str, file: object, masked: bool, max_agents: int) -> None:
    if spec.error:
        raise UsageError(f"the parameters of {name} do not fit: {spec.error.decode()}.")
    heads = spec.heads[: spec.head_count]
    rules = {
        f"features must be 1 to {c.MAX_FEATURES}": 1 <= spec.features <= c.MAX_FEATURES,
        "it needs an action: call add_head, or set continuous": heads or spec.continuous,
        "continuous and time_limit cannot be negative": min(spec.continuous, spec.time_limit) >= 0,
        "a head needs at least one choice": all(choices >= 1 for choices in heads),
        "a game with `mask` needs a head": heads or not masked,
        f"agents must be 1 to Game::max_agents, which is {max_agents}": 1
        <= spec.agents
        <= max_agents,
        "low must be below high": spec.low < spec.high,
        "action_low must be below action_high": 0 < spec.action_high - spec.action_low < 1e38,
        "steps_per_second must be above 0": 0 < spec.steps_per_second < math.inf,
    }
    for rule, holds in rules.items():
        if not holds:
            raise UsageError(f"the spec in {file} is wrong: {rule}.")


def structure_of(spec: c.GameSpec) -> tuple[Any, ...]:
    """What cannot change during a run."""
    actions = list(spec.heads), spec.continuous, spec.action_low, spec.action_high
    return spec.features, actions, spec.agents, spec.time_limit > 0


def feature_bounds(spec: c.GameSpec) -> tuple[float, float]:
    low, high = (
        math.copysign(math.inf, x) if abs(x) > 3.4e38 else x for x in (spec.low, spec.high)
    )
    return low, high
