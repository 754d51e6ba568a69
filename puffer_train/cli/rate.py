"""Rate players on the Elo scale, from a match between every two.

A player is a run, a checkpoint file or `random`. One run alone stands for each of its checkpoints,
and `random`.
"""

import argparse
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from puffer_train.cli.match import add_game_arguments, game_from
from puffer_train.core.errors import UsageError
from puffer_train.matches.match import RANDOM, arena_for, play_match
from puffer_train.matches.ratings import fit_ratings
from puffer_train.report.text import aligned
from puffer_train.runs.folder import list_checkpoints


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("players", nargs="+", metavar="PLAYER")
    add_game_arguments(parser, 200)


def run(args: argparse.Namespace) -> dict[str, Any]:
    names = list(dict.fromkeys(args.players))
    if len(names) == 1:
        if not (saved := list_checkpoints(Path(names[0]).expanduser())):
            raise UsageError("name two players or more, or one run folder with checkpoints.")
        names = [*map(str, saved.values()), RANDOM]
    points, matches = np.zeros((len(names), len(names))), []
    with arena_for(names, *game_from(args), args.episodes, args.seed) as (arena, players):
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


def show(result: Mapping[str, Any]) -> None:
    rows = [
        [x["name"], f"{x['elo']:.0f}", "{:.0f} to {:.0f}".format(*x["elo_ci95"])]
        for x in result["players"]
    ]
    print(*aligned([["player", "Elo", "95% interval"], *rows]), sep="\n")
