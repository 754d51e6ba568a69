"""The time to a target return on Gymnasium's tasks, beside Stable-Baselines3's PPO."""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import puffer_train as pt
from puffer_train.bench.gym import TASKS, add_task_arguments
from puffer_train.bench.measuring import bare_trainer, cpu_seconds, seeds_of, spread_text
from puffer_train.cli import flags
from puffer_train.core.extras import require
from puffer_train.core.notes import note

EPISODES = 20
FIRST_LOOK = 4096
LOOK_GROWTH = 1.15
TARGETS = {"cartpole": 475, "acrobot": -100, "pendulum": -250, "lunar_lander": 200}

# RL Baselines3 Zoo's settings: environments, steps, whether it normalises, and PPO's arguments.
ZOO: dict[str, tuple[int, int, bool, dict[str, Any]]] = {
    "cartpole": (8, 100_000, False, {
        "n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8,
        "learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left,
    }),
    "acrobot": (16, 1_000_000, True, {"n_steps": 256, "n_epochs": 4, "gae_lambda": 0.94}),
    "pendulum": (4, 100_000, False, {
        "n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4,
    }),
    "lunar_lander": (16, 1_000_000, False, {
        "n_steps": 1024, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01,
    }),
}  # fmt: skip


class Race:
    """Scores a run each time that it has grown by 15%, with the clocks stopped."""

    def __init__(self, target: float, limit: float = math.inf) -> None:
        self.target, self.limit, self.next_look = target, limit, float(FIRST_LOOK)
        self.result = {"steps": 0, "seconds": 0.0, "cpu_seconds": 0.0, "reached": False}
        self._since = time.perf_counter(), cpu_seconds()

    @property
    def is_over(self) -> bool:
        return bool(self.result["reached"]) or self.result["seconds"] >= self.limit

    def look(self, steps: int, score: Callable[[], float], last: bool = False) -> bool:
        """Whether the race is over."""
        if steps >= self.next_look or last:
            self.result["seconds"] += time.perf_counter() - self._since[0]
            self.result["cpu_seconds"] += cpu_seconds() - self._since[1]
            self.result |= {"steps": steps, "reached": bool(score() >= self.target)}
            self.next_look = steps * LOOK_GROWTH
            self._since = time.perf_counter(), cpu_seconds()
        return self.is_over


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_task_arguments(parser, ZOO)
    parser.add_argument("--only", choices=list(_RACERS), help="run one of the two")
    parser.add_argument(
        "--limit",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="give a run up at its first scoring after this much training",
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    keys, results = flags.overrides_from(args), {}
    for name in flags.chosen(args.tasks, ZOO, "task"):
        runs: dict[str, list[Any]] = {who: [] for who in _RACERS if args.only in (None, who)}
        for seed in seeds_of(args):
            for who, own in runs.items():
                own.append(_RACERS[who](name, seed, keys, args.limit).result)
                note(f"{name}, seed {seed}, {who}: {own[-1]}")
        results[name] = runs
    return results


def show(result: dict[str, Any]) -> None:
    for name, runs in result.items():
        print(f"{name}, to {TARGETS[name]}")
        medians = {}
        for who, own in runs.items():
            wall, cpu = (spread_text([r[key] for r in own]) for key in ("seconds", "cpu_seconds"))
            reached = sum(run["reached"] for run in own)
            print(f"  {who:13}{wall} s, {cpu} CPU s, reached by {reached} of {len(own)}")
            # A miss counts against us: ours as endless, and the baseline's as the time it had.
            medians[who] = statistics.median(
                run["seconds"] if run["reached"] or who == "sb3" else math.inf for run in own
            )
        if len(medians) == 2:
            bound = "" if all(run["reached"] for run in runs["sb3"]) else "at most "
            print(f"  {'ratio':13}{bound}{medians['puffer-train'] / medians['sb3']:.3f}")


def _race_ours(name: str, seed: int, keys: dict[str, Any], limit: float) -> Race:
    config = pt.load_config(f"gym/{name}.ini", {"base.seed": seed, "base.device": "cpu"} | keys)

    def score() -> float:
        return pt.evaluate(
            trainer.agent(), episodes=EPISODES, greedy=True, device="cpu"
        ).episode_return

    with bare_trainer(config) as trainer:
        race = Race(TARGETS[name], limit)
        if not any(race.look(trainer.step, score) for _ in trainer):
            race.look(trainer.step, score, last=True)
    return race


def _race_sb3(name: str, seed: int, keys: dict[str, Any], limit: float) -> Race:
    sb3 = require("stable_baselines3", extra="benchmarks", purpose="This benchmark")
    from stable_baselines3.common import callbacks, env_util, evaluation, vec_env

    from puffer_train.backend import cpu

    cpu.set_threads(int(keys.get("vec.num_threads", 0)) or None)
    count, steps, normalises, arguments = ZOO[name]
    identifier = TASKS[name][0].removeprefix("gym:")
    envs = env_util.make_vec_env(identifier, count, seed=1000 * seed)
    tests = env_util.make_vec_env(identifier, EPISODES)
    if normalises:
        envs, tests = vec_env.VecNormalize(envs), vec_env.VecNormalize(tests, training=False)
    model = sb3.PPO("MlpPolicy", envs, seed=seed, device="cpu", **arguments)

    def score() -> float:
        vec_env.sync_envs_normalization(envs, tests)
        tests.seed(10**6)
        return evaluation.evaluate_policy(model, tests, EPISODES, deterministic=True)[0]

    class Referee(callbacks.BaseCallback):
        def _on_rollout_start(self) -> None:
            race.look(model.num_timesteps, score)

        def _on_step(self) -> bool:
            return not race.is_over

    race = Race(TARGETS[name], limit)
    model.learn(steps, callback=Referee())
    if not race.is_over:
        race.look(model.num_timesteps, score, last=True)
    return race


_RACERS = {"puffer-train": _race_ours, "sb3": _race_sb3}
