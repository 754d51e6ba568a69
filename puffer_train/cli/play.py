"""Take a seat by keyboard, against an agent or alone.

With a run, its agent takes the other seats. With an environment, they are played at random.
"""

import argparse
import itertools
import secrets
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from puffer_train.cli import flags
from puffer_train.config import Config, load_config
from puffer_train.core.device import CPU
from puffer_train.core.errors import UsageError
from puffer_train.evaluation.scoring import check_numbers, inherited_keys
from puffer_train.evaluation.watching import open_screen
from puffer_train.matches.arena import Arena
from puffer_train.matches.keys import Keymap
from puffer_train.matches.match import RANDOM, contestant
from puffer_train.matches.person import LeftError, Person
from puffer_train.report.text import rounded
from puffer_train.runs.folder import CONFIG
from puffer_train.runs.saved import TrainedPolicy, announce, open_run

_WAITING_RATE = 20  # frames a second, while a key is waited for
_OUTCOMES = {1: "won", 0: "drawn", -1: "lost"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="RUN|ENV", help="a run folder, a checkpoint file or an environment")
    add("--env", metavar="ENV", help="with a run: play in this environment")
    add("--best", action="store_true", help="the checkpoint with the highest eval_return")
    add("--seat", metavar="NAME", help="by default the first of each side, in turn")
    add("--render", choices=("terminal", "window"), default="terminal")
    add("--episodes", type=flags.count, metavar="N", help="by default, until you quit")
    add("--greedy", action="store_true", help="the agent takes its likeliest action")
    add("--seed", type=int, metavar="N", help="decides the episodes; by default a new one")
    flags.accept_keys(parser, "env", "play")


def run(args: argparse.Namespace) -> dict[str, Any]:
    seed = secrets.randbits(31) if args.seed is None else args.seed
    check_numbers(seed=(seed, 0))
    config, trained = _game(args)
    others, source = contestant(trained or RANDOM, 0, seed), config.base.env_name
    arena = Arena(source, config.env, config.vec.max_episode_steps, seed, drawn=True)
    games: list[dict[str, Any]] = []
    with closing(arena):
        arena.check(others._replace(name=args.target))
        names = {str(name): name for side in arena.sides for name in side}
        if args.seat is not None and args.seat not in names:
            raise UsageError(f"{source} has no seat {args.seat!r}. It has {', '.join(names)}.")
        seats = [names[args.seat]] if args.seat else [side[0] for side in arena.sides]
        keymaps = [Keymap(config.play.keys, arena.spaces(x).layout, arena.in_turns) for x in seats]
        rate = arena.frames_per_second if any(x.in_real_time for x in keymaps) else _WAITING_RATE
        turns = itertools.islice(itertools.cycle(zip(seats, keymaps, strict=True)), args.episodes)
        with open_screen(args.render, rate, arena.name) as screen, suppress(LeftError):
            for seat, keymap in turns:
                person = Person(screen, arena.frame, arena.spaces(seat), keymap)
                person.status = f"You are {seat}." if len(names) > 1 else ""
                taken = arena.seats([others] * len(arena.sides), args.greedy) | {seat: person}
                games.append(_outcome(arena, seat, arena.episode(taken)[0]))
                person.see_the_end(_sentence(games[-1]))
    return {"seed": seed, "games": games}


def show(result: Mapping[str, Any]) -> None:
    for number, game in enumerate(result["games"], 1):
        print(f"Game {number}. {_sentence(game)}")


def _game(args: argparse.Namespace) -> tuple[Config, TrainedPolicy | None]:
    path, given = Path(args.target).expanduser(), flags.overrides_from(args)
    if path.suffix != ".safetensors" and not (path / CONFIG).is_file():
        if args.env or args.best:
            raise UsageError(f"--env and --best go with a run, and {args.target} is none.")
        return load_config(args.target, given).for_device(CPU), None
    saved = open_run(path, best=args.best)
    trained, source = saved.load_policy(), saved.environment(args.env)
    announce(None if args.env else source, trained.config_file)
    usual = load_config(None, {"base.env_name": source})
    keys = (None if args.env else trained.config.play.keys) or usual.play.keys
    own = {f"env.{key}": value for key, value in inherited_keys(trained, source).items()}
    own |= {"play.keys": keys, "vec.max_episode_steps": trained.config.vec.max_episode_steps}
    return Config().replace({"base.env_name": source} | own).replace(given), trained


def _outcome(arena: Arena, seat: Any, returns: Mapping[Any, float]) -> dict[str, Any]:
    game: dict[str, Any] = {"seat": str(seat), "episode_return": returns[seat], "outcome": None}
    if len(arena.sides) == 2:
        lead = arena.lead(returns) * (1 if seat in arena.sides[0] else -1)
        game["outcome"] = _OUTCOMES[(lead > 0) - (lead < 0)]
    return game


def _sentence(game: Mapping[str, Any]) -> str:
    outcome = f"You have {game['outcome']}. " if game["outcome"] else ""
    return f"{outcome}Your return is {rounded(game['episode_return'])}."
