"""What a game's `spec` must keep to, and the spaces that follow from it."""

import itertools
import math
from typing import Any, Protocol

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.core.spaces import Layout, Spaces, description
from puffer_train.games import interface as c

_MOST_CHANNELS = 15


class Abilities(Protocol):
    """What a game's struct or class has, as its `GameInterface` says it."""

    @property
    def version(self) -> int: ...
    @property
    def max_agents(self) -> int: ...
    @property
    def masked(self) -> int: ...
    @property
    def has_observe(self) -> int: ...
    @property
    def has_bytes(self) -> int: ...
    @property
    def has_mover(self) -> int: ...


def check_spec(spec: c.GameSpec, name: str, file: object, game: Abilities) -> None:
    if spec.error:
        raise UsageError(f"the parameters of {name} do not fit: {spec.error.decode()}.")
    heads, masked, max_agents = spec.heads[: spec.head_count], game.masked, game.max_agents
    ends, sides = [0, *spec.team_ends[: spec.team_count]], list(spec.grid_sides)
    rules = {
        "bytes, turns and teams need `version = 2`": game.version > 1
        or not (spec.bytes or spec.turns or spec.team_count),
        f"features must be 1 to {c.MAX_FEATURES}": (not spec.bytes)
        <= spec.features
        <= c.MAX_FEATURES,
        "features need `observe`": game.has_observe or not spec.features,
        f"bytes must be 0 to {c.MAX_FEATURES}": 0 <= spec.bytes <= c.MAX_FEATURES,
        "bytes and `observe_bytes` go together": bool(spec.bytes) == bool(game.has_bytes),
        "byte_high must be 1 to 255": 1 <= spec.byte_high <= 255,
        f"a grid is 2 by 2 or more, with 1 to {_MOST_CHANNELS} channels, and has all the bytes": (
            not any(sides)
            or (
                min(sides[:2]) > 1
                and 1 <= sides[2] <= _MOST_CHANNELS
                and math.prod(sides) == spec.bytes
            )
        ),
        "turns need an int `mover`, which says whose turn it is": game.has_mover or not spec.turns,
        "each team needs an agent, and each agent a team": not spec.team_count
        or (ends == sorted({*ends}) and ends[-1] == spec.agents),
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
    seen = spec.features, spec.bytes, spec.byte_high, list(spec.grid_sides)
    return seen, actions, spec.agents, list(spec.team_ends), spec.turns, spec.time_limit > 0


def team_seats(spec: c.GameSpec) -> dict[str, tuple[int, ...]]:
    """By each team's number. Two agents are two teams, if the game declares none."""
    ends = spec.team_ends[: spec.team_count] or ([1, 2] if spec.agents == 2 else [])
    return {str(n): tuple(range(*span)) for n, span in enumerate(itertools.pairwise([0, *ends]))}


def spaces_of(spec: c.GameSpec, masked: bool) -> Spaces:
    """Bytes that are no grid follow the features, as floats."""
    grid = tuple(spec.grid_sides) if spec.grid_sides[0] else ()
    counts = [spec.features, 0 if grid else spec.bytes]
    low, high = (
        np.repeat([math.copysign(math.inf, x) if abs(x) > 3.4e38 else x, byte], counts)
        for x, byte in ((spec.low, 0), (spec.high, spec.byte_high))
    )
    return Spaces.from_layout(
        Layout(sum(counts), tuple(spec.heads[: spec.head_count]), spec.continuous, masked),
        observation_bounds=(low, high),
        action_bounds=(spec.action_low, spec.action_high),
        grid=description.box(0, spec.byte_high, grid, np.uint8) if grid else None,
    )
