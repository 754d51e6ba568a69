"""The games in a checkout of PufferLib: which compile, step and learn, and how fast.

table  each game, in a process of its own: random play, then training on its own config
speed  one game's training, beside its bare stepping and our own Breakout on the same settings
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from puffer_train.backend import cpu
from puffer_train.bench import measuring
from puffer_train.cli import flags
from puffer_train.config import Config, load_config
from puffer_train.core import notes, schema
from puffer_train.core.device import CPU
from puffer_train.core.environment import EnvOptions
from puffer_train.core.errors import PufferError, UsageError
from puffer_train.evaluation.scoring import evaluate
from puffer_train.games.ocean.environment import OceanEnvironment
from puffer_train.games.worlds import choose_randomly
from puffer_train.report.text import count, printable, rounded

_RANDOM_AGENTS, _RANDOM_STEPS = 256, 3000
_BARE_STEPS, _BARE_BATCHES = 1000, 32
_EPISODES = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkout", type=flags.absolute_path, help="the folder that holds ocean/")
    parser.add_argument("games", nargs="*", metavar="GAME", help="default: all")
    parser.add_argument("--speed", action="store_true", help="measure speed in place of the table")
    parser.add_argument("--device", metavar="auto|cpu|cuda[:N]", help="short for --base.device")
    parser.add_argument(
        "--most-steps",
        type=flags.count,
        default=16_000_000,
        metavar="N",
        help="of a game in the table",
    )
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    measuring.add_seed_arguments(parser, first=1)
    flags.accept_keys(parser)


def run(args: argparse.Namespace) -> dict[str, Any]:
    known = sorted(path.name for path in (args.checkout / "ocean").glob("*/"))
    if not known:
        raise UsageError(f"{args.checkout} has no games in ocean/.")
    measure = _speed if args.speed else _row if args.here else _row_apart
    games = flags.chosen(args.games, known, "game")
    results = {}
    for game in games:
        results[game] = measure(args.checkout / "ocean" / game, args)
        notes.note(f"{game}: {results[game].get('stage', 'measured')}")
    return results


def show(result: dict[str, Any]) -> None:
    for game, row in result.items():
        if "stage" not in row:
            print(game)
            measuring.show_over_seeds(row)
        elif "cause" in row:
            cause = " ".join(row["cause"].split())[:200]
            print(printable(f"{game:20}{row['stage']:10}{cause}"))
        else:
            change = " to ".join(rounded(row[key]) for key in ("random", "trained"))
            cost = f"{count(row['steps'])} steps at {count(row['sps'])}/s on {row['engine']}"
            print(f"{game:20}{row['stage']:10}{row['metric']} from {change}; {cost}")


def _config(folder: Path, args: argparse.Namespace, seed: int) -> Config:
    with notes.silenced():
        return load_config(folder, flags.flag_entries(args)).replace({"base.seed": seed})


def _row_apart(folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    """So that a crash costs only its own row."""
    keys = [f"--{entry.name}={entry.value}" for entry in flags.flag_entries(args)]
    own = (
        str(args.checkout),
        folder.name,
        "--here",
        "--json",
        f"--first-seed={args.first_seed}",
        f"--most-steps={args.most_steps}",
    )
    command = [sys.executable, "-m", "puffer_train", "bench", "ocean", *own, *keys]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        return {"stage": "crashes", "cause": done.stderr.rpartition("error:")[2]}
    return dict(json.loads(done.stdout)[folder.name])


def _row(folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    """Its `stage` is the last that it reaches."""
    stage = "refused"
    try:
        config = _config(folder, args, args.first_seed)
        steps = min(config.train.total_timesteps, args.most_steps)
        config, random = config.replace({"train.total_timesteps": steps}), _random_play(config)
        stage = "steps"
        with measuring.bare_trainer(config) as trainer:
            reports = list(trainer)
            summary = trainer.summary()
    except PufferError as error:
        return {"stage": stage, "cause": str(error).replace(f"{folder.parent}/", "")}
    late = reports[-max(1, len(reports) // 10) :]
    has_score = "score" in random and any(report.get("score") is not None for report in late)
    metric = "score" if has_score else "reward_per_step"
    known = [report[metric] for report in late if report.get(metric) is not None]
    trained = float(np.median(known))
    learns = trained - random[metric] > 0.5 * abs(random[metric]) and min(known) > random[metric]
    found = {"metric": metric, "random": random[metric], "trained": trained}
    cost = {key: getattr(summary, key) for key in ("steps", "sps", "engine")}
    return {"stage": "learns" if learns else "trains", **found, **cost}


def _opened(config: Config, agents: int) -> "closing[OceanEnvironment]":
    options = EnvOptions(agents, config.base.seed, CPU, config.env)
    return closing(OceanEnvironment(str(config.base.env_name), options))


def _random_actions(game: OceanEnvironment, random: np.random.Generator) -> np.ndarray:
    actions = np.zeros((game.num_agents, game.spaces.layout.action_size), np.float32)
    choose_randomly(actions, game.observed.masks, game.spaces.layout, random)
    return actions


def _random_play(config: Config) -> dict[str, float]:
    random, paid = np.random.default_rng(config.base.seed), 0.0
    with _opened(config, _RANDOM_AGENTS) as game:
        for _ in range(_RANDOM_STEPS):
            game.step(_random_actions(game, random))
            paid += float(game.rewards.sum() / game.valid.sum())
        game.raise_fault()
        own = game.metric_sums(game.totals.sum(0).tolist())
    means = {key: total / n for key, (total, n) in own.items() if n and key not in schema.TOTALS}
    return means | {"reward_per_step": paid / _RANDOM_STEPS}


def _speed(folder: Path, args: argparse.Namespace) -> dict[str, list[Any]]:
    results: dict[str, list[Any]] = {}
    for seed in measuring.seeds_of(args):
        config = _config(folder, args, seed)
        with measuring.bare_trainer(config) as trainer:
            summary = trainer.run()
            score = evaluate(trainer.agent(), episodes=_EPISODES, device=summary.device).score
        own = {k: x for k, x in config.to_flat().items() if not k.startswith("env.")}
        ours = measuring.steps_per_second(Config.from_flat(own | {"base.env_name": "breakout"}))
        bare = _bare_rate(config)
        found = {
            "threads": cpu.thread_count(),
            "training, steps/s": summary.sps,
            "bare stepping, steps/s": bare,
            "our Breakout's training, steps/s": ours,
            "training over the lesser of those": summary.steps / summary.seconds / min(bare, ours),
            "seconds": summary.seconds,
            "score": score,
        }
        for name, value in found.items():
            results.setdefault(name, []).append(value)
    return results


def _bare_rate(config: Config) -> float:
    """On all threads, with random actions that were drawn beforehand, and observations copied."""
    random = np.random.default_rng(config.base.seed)
    with _opened(config, config.vec.total_agents) as game:
        batches = [_random_actions(game, random) for _ in range(_BARE_BATCHES)]
        began = time.perf_counter()
        for step in range(_BARE_STEPS):
            game.step(batches[step % _BARE_BATCHES])
        return _BARE_STEPS * game.num_agents / (time.perf_counter() - began)
