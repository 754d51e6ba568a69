"""Training's speed on a Python environment, against the same workers stepping it at random."""

import argparse
import contextlib
import time
from typing import Any

import numpy as np
import psutil

import puffer_train as pt
from puffer_train.bench.measuring import bare_trainer, show_over_seeds
from puffer_train.cli import flags
from puffer_train.config import Config
from puffer_train.core.device import CPU
from puffer_train.core.environment import EnvOptions
from puffer_train.core.errors import UsageError
from puffer_train.environments import open_environment
from puffer_train.environments.hosted import HostEnvironment

RANDOM_SECONDS = 2.0

show = show_over_seeds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config_arguments(parser)
    parser.add_argument("--seeds", type=int, default=3, help="runs (default: 3)")


def run(args: argparse.Namespace) -> dict[str, Any]:
    args.env = args.env or (None if args.config else "gym:LunarLander-v3")
    config = flags.config_from(args)
    first = config.base.seed
    runs = [_measure(config.replace({"base.seed": first + n})) for n in range(max(args.seeds, 1))]
    return {key: [run[key] for run in runs] for key in runs[0]}


def _measure(config: Config) -> dict[str, float]:
    with bare_trainer(config) as trainer:
        before = _random_rate(trainer.config)
        memory = [_megabytes() for _ in trainer]
        summary, agent = trainer.summary(), trainer.agent()
    training = summary.steps / summary.seconds
    random = (before + _random_rate(trainer.config)) / 2
    return {
        "training_sps": training,
        "random_sps": random,
        "share": training / random,
        "greedy_return": pt.evaluate(agent, episodes=32, greedy=True).episode_return,
        "seconds": summary.seconds,
        "megabytes_at_a_tenth": memory[len(memory) // 10],
        "megabytes_at_the_end": memory[-1],
    }


def _megabytes() -> float:
    trainer = psutil.Process()
    return sum(one.memory_info().rss for one in [trainer, *trainer.children(recursive=True)]) / 1e6


def _random_rate(config: Config) -> float:
    """With no policy and no rollout: a group is given its next actions as soon as it is done."""
    vec, seed = config.vec, config.base.seed
    env_options = EnvOptions(vec.total_agents, seed, CPU, config.env, num_workers=vec.num_workers)
    random = np.random.default_rng(seed)
    with contextlib.closing(open_environment(config.base.env_name, env_options)) as environment:
        layout = environment.spaces.layout
        if not isinstance(environment, HostEnvironment) or layout.masked:
            raise UsageError("this benchmark takes a Python environment without masks or tensors.")
        pool, shape = environment.pool, (256, environment.num_agents)
        choices = random.integers(layout.heads or 1, size=(*shape, len(layout.heads)))
        actions = np.concatenate([choices, random.uniform(-1, 1, (*shape, layout.continuous))], -1)
        steps, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < RANDOM_SECONDS:
            for group, rows in enumerate(pool.groups):
                if steps:
                    pool.finish_step(group)
                pool.buffers.actions[rows] = actions[steps % len(actions), rows]
                pool.begin_step(group)
            steps += 1
        return (steps - 1) * environment.num_agents / seconds
