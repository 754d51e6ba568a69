"""Trains each bundled game on its own config, and sets the score beside its target."""

import argparse
import statistics
from collections.abc import Sequence
from typing import Any

from puffer_train.bench.measuring import add_seed_arguments, bare_trainer, seeds_of
from puffer_train.cli import flags
from puffer_train.config import Config, load_config
from puffer_train.core.errors import UsageError
from puffer_train.environments import bundled_names
from puffer_train.evaluation.scoring import evaluate
from puffer_train.report.text import count, duration, rounded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("games", nargs="*", metavar="GAME", help="default: all bundled games")
    add_scoring_arguments(parser)


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    add_seed_arguments(parser, first=100)
    parser.add_argument("--episodes", type=flags.count, default=4096, help="to score a run (4,096)")
    parser.add_argument("--device", metavar="auto|cpu|cuda[:N]", help="short for --base.device")
    flags.accept_keys(parser)


def run(args: argparse.Namespace) -> dict[str, Any]:
    return scores_of(args.games or bundled_names(), args)


def scores_of(games: Sequence[str], args: argparse.Namespace) -> dict[str, Any]:
    """`args` are those of `add_scoring_arguments`."""
    configs = {game: load_config(game, flags.flag_entries(args)) for game in games}
    seeds = seeds_of(args)
    return {
        game: {
            "metric": config.sweep.metric,
            "target": config.sweep.target,
            "runs": [_train(config.replace({"base.seed": seed}), args.episodes) for seed in seeds],
        }
        for game, config in configs.items()
    }


def show(result: dict[str, Any]) -> None:
    width = 2 + max(map(len, result))
    for game, entry in result.items():
        runs, target = entry["runs"], entry["target"]
        scores = " ".join(rounded(run["score"]) for run in runs)
        reached = sum(target is not None and run["score"] >= target for run in runs)
        verdict = "" if target is None else f" ({reached} of {len(runs)} reach {rounded(target)})"
        seconds, sps = (statistics.median(run[key] for run in runs) for key in ("seconds", "sps"))
        print(
            f"{game:{width}}{entry['metric']} {scores}{verdict}; {count(runs[0]['steps'])} steps "
            f"in {duration(seconds)}, {count(sps)}/s, {runs[0]['engine']} on {runs[0]['device']}"
        )


def _train(config: Config, episodes: int) -> dict[str, Any]:
    """The score is the mean of `[sweep] metric` over fresh episodes, with sampled actions."""
    with bare_trainer(config) as trainer:
        summary = trainer.run()
        scores = evaluate(trainer.agent(), episodes=episodes, device=summary.device)
    if not hasattr(scores, config.sweep.metric):
        raise UsageError(f"{config.base.env_name} reports no metric '{config.sweep.metric}'.")
    fields = {key: getattr(summary, key) for key in ("steps", "seconds", "sps", "engine", "device")}
    return {"seed": config.base.seed, "score": getattr(scores, config.sweep.metric), **fields}
