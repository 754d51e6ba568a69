"""Rate players on the Elo scale, from a match between every two.

A player is a run, a checkpoint file or `random`. One run alone stands for its pool of opponents
and its latest policy; without a pool, for each of its checkpoints and `random`.
"""

import argparse
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from puffer_train.cli.match import add_game_arguments, game_from
from puffer_train.core.errors import UsageError
from puffer_train.matches.match import RANDOM, Given, arena_for, play_match
from puffer_train.matches.ratings import fit_ratings
from puffer_train.report.text import aligned
from puffer_train.runs.folder import list_checkpoints
from puffer_train.runs.saved import open_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("players", nargs="+", metavar="PLAYER")
    add_game_arguments(parser, 200)


def run(args: argparse.Namespace) -> dict[str, Any]:
    given: dict[str, Given] = {name: name for name in args.players}
    if len(given) == 1:
        given = _players_of(args.players[0])
    names = list(given)
    points, matches = np.zeros((len(names), len(names))), []
    with arena_for([*given.values()], *game_from(args), args.episodes, args.seed) as (
        arena,
        players,
    ):
        players = [x._replace(name=name) for x, name in zip(players, names, strict=True)]
        for i, j in itertools.combinations(range(len(names)), 2):
            result = play_match(arena, players[i], players[j], args.episodes, args.greedy)
            points[i, j], points[j, i] = (
                args.episodes * x for x in (result.score, 1 - result.score)
            )
            matches.append({"players": [names[i], names[j]]} | result.to_dict())
    rated = [
        {"name": name, "elo": elo, "elo_ci95": [elo - half, elo + half]}
        for name, elo, half in zip(names, *fit_ratings(points), strict=True)
    ]
    return {"players": sorted(rated, key=lambda player: -player["elo"]), "matches": matches}


def _players_of(run: str) -> dict[str, Given]:
    path = Path(run).expanduser()
    checkpoints = list_checkpoints(path)
    saved = open_run(path) if checkpoints or path.is_file() else None
    if saved and (pool := saved.pool()):
        members = pool | {saved.checkpoint.step: saved}
        return {f"step {step}": own.load_policy() for step, own in members.items()}
    if not checkpoints:
        raise UsageError("name two players or more, or one run folder with checkpoints.")
    return {name: name for name in [*map(str, checkpoints.values()), RANDOM]}


def show(result: Mapping[str, Any]) -> None:
    rows = [
        [x["name"], f"{x['elo']:.0f}", "{:.0f} to {:.0f}".format(*x["elo_ci95"])]
        for x in result["players"]
    ]
    print(*aligned([["player", "Elo", "95% interval"], *rows]), sep="\n")
