"""The sides of a game with several agents."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.core.spaces import Layout, Spaces

Item = TypeVar("Item")
ELO = 400 / math.log(10)  # rating points for a unit of the log odds that one side wins


class Team(NamedTuple):
    name: str
    seats: tuple[int, ...]  # its agents' places in a world
    spaces: Spaces

    def rows(self, agents: int, per_world: int) -> np.ndarray:
        """Its agents among those of all worlds."""
        return (np.arange(0, agents, per_world)[:, None] + self.seats).ravel()

    def to_data(self) -> list[Any]:
        return [self.name, self.seats, json.loads(self.spaces.to_json())]

    @classmethod
    def all_from(cls, data: list[Any]) -> tuple["Team", ...]:
        """Raises ValueError or TypeError for what `to_data` cannot have given."""
        teams = [cls(str(n), tuple(s), Spaces.from_json(json.dumps(x))) for n, s, x in data]
        seats = sorted(seat for team in teams for seat in team.seats)
        if seats != list(range(len(seats))) or not all(team.seats for team in teams):
            raise ValueError("its teams do not share out the seats")
        return tuple(teams)


def seats_by_name(agents: Sequence[Any]) -> dict[str, tuple[int, ...]]:
    """red_0 and red_1 are the team red. Where all are named alike, each is a team of its own."""
    names = [str(agent) for agent in agents]
    stems = [name.rstrip("0123456789").rstrip("_-") or name for name in names]
    keys = stems if len(set(stems)) > 1 else names
    seats: dict[str, list[int]] = {}
    for seat, key in enumerate(keys):
        seats.setdefault(key, []).append(seat)
    return {key: tuple(own) for key, own in seats.items()}


def common_spaces(teams: Sequence[Team]) -> Spaces:
    """Those of rows that can hold any team's, each in its first columns."""
    first, layouts = teams[0].spaces, [team.spaces.layout for team in teams]
    if all(team.spaces == first for team in teams):
        return first
    if any(layout.pixels for layout in layouts):
        raise UsageError("teams that see pictures must all have the same spaces.")
    logits = max(layout.logits * layout.masked for layout in layouts)
    wide = Layout(max(x.features for x in layouts), (logits,) * bool(logits), masked=bool(logits))
    actions = max(layout.action_size for layout in layouts)
    return Spaces.from_layout(replace(wide, continuous=actions - len(wide.heads)))


def of_team(number: int, saved: Mapping[str, Item]) -> dict[str, Item]:
    """A team's arrays by their names in a checkpoint, each still in its section."""
    return {name.replace(".", f".teams.{number}.", 1): array for name, array in saved.items()}


def check_teams(trained_for: Sequence[Team], source: object, env: str, own: Sequence[Team]) -> None:
    """A team may have another number of agents than it trained with."""
    if [team.name for team in trained_for] != [team.name for team in own]:
        ours, theirs = (", ".join(x.name for x in teams) or "none" for teams in (trained_for, own))
        raise UsageError(f"{source} has the teams {ours}, and {env} has {theirs}.")
    for old, new in zip(trained_for, own, strict=True):
        if not old.spaces.fits(new.spaces):
            raise UsageError(
                f"{source} was trained for other spaces than team {new.name} of {env} has.\n"
                f"  trained for: {old.spaces}\n  environment: {new.spaces}"
            )


def find_team(teams: Sequence[Team], name: object) -> int:
    names = [team.name for team in teams]
    if not names:
        raise UsageError(f"There is no team {name!r}, as the game has no teams.")
    if str(name) not in names:
        problem = "Each team has its own policy" if name is None else f"There is no team {name!r}"
        raise UsageError(
            f"{problem}. Name one with --team, or in Python with team=: {', '.join(names)}."
        )
    return names.index(str(name))
