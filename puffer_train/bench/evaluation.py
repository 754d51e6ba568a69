"""What [eval] costs: a run that evaluates ten times, beside its training and those episodes."""

import argparse
import tempfile
import time
from typing import Any

from puffer_train.bench.measuring import add_pair_arguments, seconds_a_call, show_over_seeds
from puffer_train.config import Config, load_config
from puffer_train.core import notes
from puffer_train.core.results import Summary
from puffer_train.environments import is_native
from puffer_train.evaluation.during_training import DEFAULT_EPISODES
from puffer_train.evaluation.scoring import evaluate
from puffer_train.trainer import Trainer

POINTS = 10

add_arguments, show = add_pair_arguments, show_over_seeds


def run(args: argparse.Namespace) -> dict[str, list[float]]:
    results: dict[str, list[float]] = {}
    config = load_config(args.env, {entry.name: entry.value for entry in args.keys})
    with notes.only(lambda _, topic: topic != "lag"):
        for seed in range(1, args.pairs + 1):
            for name, value in _measure(config.replace({"base.seed": seed})).items():
                results.setdefault(name, []).append(value)
    return results


def _measure(config: Config) -> dict[str, float]:
    with Trainer(config, reporters=[], run_folder=False) as trainer:
        every = trainer.config.train.total_timesteps // POINTS
    evaluating = config.replace({"eval.every_steps": every})
    apart = _episodes_alone(evaluating)  # first, as it also warms the caches
    runs = {"plain": config, "evaluating": evaluating}
    timed = {name: _whole(runs[name]) for name in sorted(runs, reverse=config.base.seed % 2 == 0)}
    (plain, _), (whole, summary) = timed["plain"], timed["evaluating"]
    return {
        "the run alone, s": plain,
        "its episodes, by calls of `evaluate`, s": apart,
        "the run with [eval], s": whole,
        "of that eval_seconds": summary.eval_seconds,
        "with [eval], over the two apart": whole / (plain + apart),
    }


def _whole(config: Config) -> tuple[float, Summary]:
    """From opening the environments to the last checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        with Trainer(config.replace({"base.run_dir": folder}), reporters=[]) as trainer:
            summary = trainer.run()
        return time.perf_counter() - began, summary


def _episodes_alone(config: Config) -> float:
    """Of the policies that the run has at its evaluations."""
    with Trainer(config, reporters=[], run_folder=False) as trainer:
        agents = [trainer.agent() for report in trainer if report["eval_return"] is not None]
        settings = trainer.config.eval
    options: dict[str, Any] = {"greedy": settings.greedy, "device": config.base.device}
    options["episodes"] = settings.episodes or DEFAULT_EPISODES[is_native(config.base.env_name)]
    return seconds_a_call(lambda: [evaluate(agent, **options) for agent in agents])
