"""Play two players against each other, and say which is stronger.

A player is a run, a checkpoint file or `random`. They change sides after each game.
"""

import argparse
from collections.abc import Mapping
from typing import Any

from puffer_train.cli import flags
from puffer_train.config import Config
from puffer_train.report.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="A")
    parser.add_argument("second", metavar="B")
    add_game_arguments(parser, 1000)


def add_game_arguments(parser: argparse.ArgumentParser, episodes: int) -> None:
    add = parser.add_argument
    add("--env", metavar="ENV", help="by default, that of the first trained player")
    add("--episodes", type=int, default=episodes, metavar="N", help=f"of a match ({episodes:,})")
    add("--greedy", action="store_true", help="take the likeliest action instead of sampling")
    add("--seed", type=int, default=0, metavar="N", help="decides the episodes and the actions")
    flags.accept_keys(parser, "env")


def game_from(args: argparse.Namespace) -> tuple[str | None, dict[str, Any]]:
    """The environment, if it is named, and the [env] keys that are given."""
    config = Config().replace({"base.env_name": args.env} | flags.overrides_from(args))
    return config.base.env_name, config.env


def run(args: argparse.Namespace) -> dict[str, Any]:
    from puffer_train.matches.match import match

    env, keys = game_from(args)
    how = {"episodes": args.episodes, "greedy": args.greedy, "seed": args.seed}
    result = match(args.first, args.second, env, parameters=keys, **how)
    return {"players": [args.first, args.second]} | result.to_dict()


def show(result: Mapping[str, Any]) -> None:
    (first, second), (low, high) = map(printable, result["players"]), result["score_ci95"]
    tally = "{wins} won, {draws} drawn, {losses} lost".format_map(result)
    print(f"{first} against {second}: {tally}.")
    print(f"Its score is {result['score']:.3f} (95% interval {low:.3f} to {high:.3f}).")
    if None not in (seats := result["score_by_seat"]):
        print("On the first side it is {:.3f}, and on the second {:.3f}.".format(*seats))
    if low <= 0.5 <= high:
        print("These games do not show which is stronger.")
