"""List the bundled environments, or the parameters of one."""

import argparse
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from puffer_train.config import load_config
from puffer_train.core import paths
from puffer_train.report.text import printable

if TYPE_CHECKING:
    from puffer_train.games.game import PlayableGame
    from puffer_train.games.keys import GameKey


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", nargs="?", metavar="GAME", help="a bundled game, GAME.h or FILE.py:Class"
    )


def run(args: argparse.Namespace) -> Any:
    if args.name:
        return _describe_compiled(args.name)
    games = [
        _describe_compiled(name) if file.suffix == ".h" else _describe_uncompiled(name)
        for name, file in paths.bundled_games().items()
    ]
    configs = sorted(paths.CONFIGS.glob("gym/*.ini"))
    return games + [_describe_config(path) for path in configs]


def show(result: Any) -> None:
    if isinstance(result, dict):
        _show_parameters(result)
        return
    width = 1 + max(len(entry["name"]) for entry in result if entry["native"])
    print(f"{'game':{width}}{'features':>8}  {'actions':14}summary")
    for game in (entry for entry in result if entry["native"]):
        print(f"{game['name']:{width}}{game['features']:8}  {_actions(game):14}{game['summary']}")
    print("\nPython environments with a bundled config:")
    for entry in (entry for entry in result if not entry["native"]):
        print(f"  {entry['name']:42}{'tuned' if entry['tuned'] else 'the defaults'}")
    print("\n`puffer train NAME` trains one, and `puffer envs GAME` lists a game's parameters.")


def _describe_compiled(name: str) -> dict[str, Any]:
    from puffer_train.games.naming import FORMS, load_game

    game = load_game(name, {})
    chooser = {forms.key.name: forms.key} if (forms := FORMS.get(name)) else {}
    return _describe(game, game.parameters | chooser, game.metric_names)


def _describe_uncompiled(name: str) -> dict[str, Any]:
    """A bundled game in Python, so that the list needs no compiler."""
    from puffer_train.games import Report
    from puffer_train.games.interpreter import InterpretedGame
    from puffer_train.games.naming import define_game

    definition, report = define_game(name, {}), Report()
    world: Any = definition.new_world()
    world.report(0, report)
    return _describe(InterpretedGame(definition), definition.keys, report.metrics)


def _describe(
    game: "PlayableGame", parameters: Mapping[str, "GameKey"], metrics: Iterable[str]
) -> dict[str, Any]:
    text = game.file.read_text(errors="replace").partition("\n")[0]
    summary = opening[1].strip() if (opening := re.match(r'(?://|""")(.*?)(?:"""|$)', text)) else ""
    config = f"ocean/{game.name}.ini"
    bundled = game.file.parent == paths.GAMES and (paths.CONFIGS / config).exists()
    return {
        "name": game.name,
        "native": True,
        "config": config if bundled else None,
        "summary": summary.partition(". ")[0].removesuffix("."),
        "features": game.layout.features + game.layout.pixels,
        "heads": list(game.layout.heads),
        "continuous": game.layout.continuous,
        "masked": game.layout.masked,
        "agents": game.agents,
        "time_limit": game.spec.time_limit or None,
        "figures": list(metrics),
        "parameters": {
            key: {"default": p.default, "allowed": p.allowed, "fixed": p.fixed, "help": p.help}
            for key, p in parameters.items()
        },
    }


def _describe_config(path: Path) -> dict[str, Any]:
    config = load_config(path)
    name = config.base.env_name
    tuned = config != load_config().replace({"base.env_name": name})
    return {"name": name, "native": False, "config": f"gym/{path.name}", "tuned": tuned}


def _actions(game: dict[str, Any]) -> str:
    parts = [" x ".join(map(str, game["heads"])) + " masked" * game["masked"]]
    parts += [f"{game['continuous']} continuous" if game["continuous"] else ""]
    return ", ".join(filter(None, parts))


def _show_parameters(game: dict[str, Any]) -> None:
    lines = [
        game["summary"] or game["name"],
        f"features: {game['features']}   actions: {_actions(game)}   agents: {game['agents']}   "
        f"time limit: {game['time_limit'] or 'none'}",
        f"metrics: {', '.join(game['figures']) or 'none'}",
    ]
    for key, parameter in game["parameters"].items():
        fixed = ", fixed for a run" if parameter["fixed"] else ""
        default = str(parameter["default"]).removesuffix(".0").replace("None", "none")
        lines += ["", f"--env.{key} {default}"]
        lines += [f"    {parameter['help']} ({parameter['allowed']}{fixed})"]
    print(printable("\n".join(lines), keep_lines=True))
