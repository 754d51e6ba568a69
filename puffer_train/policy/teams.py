"""A policy for each team, which a run holds as if they were one."""

from collections.abc import Mapping, Sequence
from typing import NoReturn

import numpy as np

from puffer_train.backend import arrays, cuda
from puffer_train.backend.arrays import Array
from puffer_train.config import Config
from puffer_train.core.device import CPU, Device
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note
from puffer_train.core.schema import Layout
from puffer_train.core.teams import Team, common_spaces, find_team, of_team
from puffer_train.policy import Code
from puffer_train.policy.weights import Weights, new_weights

_SEED_STEP = 1 << 40  # from one team's to the next's


class TeamWeights(Weights):
    """An agent's hidden state is its team's number, and then that team's own."""

    def __init__(self, teams: Sequence[Team], each: Sequence[Weights]) -> None:
        self.teams, self._each, self.spaces = tuple(teams), tuple(each), common_spaces(teams)
        self.layout, self.config, self.device = self.spaces.layout, each[0].config, each[0].device
        self.own_code, self.is_plain = each[0].own_code, False
        self.state_size = 1 + max(weights.state_size for weights in each)
        self.per_world = sum(len(team.seats) for team in teams)

    @classmethod
    def new(
        cls, teams: Sequence[Team], config: Config, device: Device, encoder: Code, factory: Code
    ) -> "TeamWeights":
        seeds = [team_seed(config.base.seed, number) for number in range(len(teams))]
        each = [
            new_weights(team.spaces, config.replace({"base.seed": seed}), device, encoder, factory)
            for team, seed in zip(teams, seeds, strict=True)
        ]
        return cls(teams, each)

    @property
    def each(self) -> tuple[Weights, ...]:
        return self._each

    @property
    def module(self) -> NoReturn:
        raise UsageError("Each team has its own policy. Take one with trainer.agent(team=NAME).")

    @property
    def count(self) -> int:
        return sum(weights.count for weights in self.each)

    def initial_state(self, agents: int) -> Array:
        state = np.zeros((agents, self.state_size), np.float32)
        for number, (team, weights) in enumerate(zip(self.teams, self.each, strict=True)):
            rows = team.rows(agents, self.per_world)
            state[rows, 0] = number
            state[rows, 1 : 1 + weights.state_size] = arrays.on_host(
                weights.initial_state(len(rows))
            )
        return arrays.placed(state, self.device)

    def saved(self) -> dict[str, Array]:
        each = (of_team(number, weights.saved()) for number, weights in enumerate(self.each))
        return {name: array for saved in each for name, array in saved.items()}

    def load(self, saved: Mapping[str, Array]) -> None:
        for number, weights in enumerate(self.each):
            names = of_team(number, {name: name for name in weights.saved()})
            weights.load({own: saved[stored] for stored, own in names.items()})

    def copy_to(self, device: Device, layout: Layout | None = None) -> "TeamWeights":
        return self.copy_for(self.teams, device)

    def copy_for(self, teams: Sequence[Team], device: Device) -> "TeamWeights":
        """Their spaces fit those of its own."""
        pairs = zip(self.each, teams, strict=True)
        return TeamWeights(teams, [own.copy_to(device, team.spaces.layout) for own, team in pairs])


def team_seed(seed: int, number: int) -> int:
    return (seed + number * _SEED_STEP) % 2**63


def device_for_teams(separate: bool, asked: object, chosen: Device) -> Device:
    if not separate or chosen == CPU or not (obstacle := cuda.unavailable(chosen)):
        return chosen
    reason = f"on a GPU selfplay.teams = separate needs the kernels, and {obstacle}"
    if str(asked) != "auto":
        raise UsageError(f"Pass --device cpu, as {reason}.")
    note(f"Running on the CPU, as {reason}.")
    return CPU


def weights_of_team(weights: Weights, name: object) -> Weights:
    """`name` is None for a policy that all agents share."""
    if weights.teams:
        return weights.each[find_team(weights.teams, name)]
    if name is not None:
        raise UsageError(
            f"There is no team {name!r}, as all agents share one policy. Leave the team out, or "
            "train with --selfplay.teams separate."
        )
    return weights
