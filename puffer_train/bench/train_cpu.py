"""The CPU's part of `puffer bench train`: each figure beside a baseline from the same run."""

import argparse
import hashlib
import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import psutil
import torch

from puffer_train.backend import cpu
from puffer_train.bench.figures import Figures, bare_trainer, over_seeds, steps_per_second
from puffer_train.config import Config, load_config
from puffer_train.core.extras import require
from puffer_train.core.notes import note
from puffer_train.evaluation.scoring import evaluate
from puffer_train.learn.schedule import Plan

# Agents, horizon, minibatch size and replay ratio, all with a MinGRU policy of 64 × 2.
SHAPES = {"recipe": (512, 32, 4096, 1.0), "yardstick": (4096, 64, 65536, 1.25)}
MATRIX_SIDE = 2048
BUDGET = 3e12  # operations of torch.mm: the time that a solved game may take


@dataclass(frozen=True)
class Trial:
    seed: int
    threads: int
    steps: int = 500_000  # of a timed run, rounded up to whole iterations
    episodes: int = 4096  # that a solved game is scored on

    def config(self, game: str, keys: dict[str, Any] | None = None) -> Config:
        own = {"base.seed": self.seed, "base.device": "cpu", "vec.num_threads": self.threads}
        return load_config(game).for_device("cpu").replace(own | (keys or {}))

    def shaped(self, shape: str, engine: str = "fused", times_agents: int = 1) -> Config:
        agents, horizon, minibatch_size, replay_ratio = SHAPES[shape]
        keys = {
            "base.engine": engine,
            "vec.total_agents": agents * times_agents,
            "policy.hidden_size": 64,
            "policy.num_layers": 2,
            "policy.cell": "mingru",
            "train.horizon": horizon,
            "train.minibatch_size": minibatch_size,
            "train.replay_ratio": replay_ratio,
            "train.total_timesteps": self.steps,
        }
        return self.config("breakout", keys)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cpu-parts",
        nargs="*",
        choices=list(PARTS),
        metavar="PART",
        help=f"the CPU's comparisons, of {', '.join(PARTS)} (default: all that can run)",
    )


def measure(seeds: Sequence[int], parts: Sequence[str] | None, threads: int | None) -> Figures:
    """`parts` are keys of `PARTS`. A ratio is of two timings made one right after the other."""
    if parts is None:
        parts = list(PARTS)
        if find_spec("sb3_contrib") is None:
            note("Leaving out the comparison with sb3, which needs the `benchmarks` extra.")
            parts.remove("sb3")
    figures: Figures = {"threads": [cpu.set_threads(threads)], "instruction set": [cpu.isa()]}
    trials = [Trial(seed, figures["threads"][0]) for seed in seeds]
    return figures | over_seeds({part: PARTS[part] for part in parts}, trials)


def matrix_rate(threads: int, side: int = MATRIX_SIDE) -> float:
    """torch.mm's float32 operations a second: the best of several products."""
    cpu.set_threads(threads)
    a, b, out = torch.rand(3, side, side)
    seconds = []
    for _ in range(4):
        began = time.perf_counter()
        torch.mm(a, b, out=out)
        seconds.append(time.perf_counter() - began)
    return 2 * side**3 / min(seconds)


def operations_per_step(encoder: int, others: int, replays: float) -> float:
    """Of the policy's matrix products, given their weights: once to act, and on each replay forward
    and twice back. The observation needs no gradient. Muon and bootstrapping are not counted."""
    return 2 * (encoder + others + replays * (2 * encoder + 3 * others))


def _arithmetic(trial: Trial) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for shape in SHAPES:
        config = trial.shaped(shape)
        plan = Plan.of(config.train, config.vec.total_agents, 1)
        with bare_trainer(config) as trainer:
            speed = trainer.run().sps or 0.0
            encoder, *others = (weight.numel() for weight in trainer.policy.trained().values())
        replays = plan.updates * plan.sequences / plan.agents
        ours = speed * operations_per_step(encoder, sum(others), replays)
        theirs = matrix_rate(trial.threads)
        found |= {
            f"{shape}, steps/s": speed,
            f"{shape}, GFLOP/s": ours / 1e9,
            f"{shape}, torch.mm's GFLOP/s": theirs / 1e9,
            f"{shape}, share of torch.mm": ours / theirs,
        }
    return found


def _engines(trial: Trial) -> dict[str, Any]:
    speeds = {
        name: steps_per_second(trial.shaped("recipe", name))
        for name in ("fused", "ops", "reference")
    }
    ratios = {
        f"{name} / reference": speeds[name] / speeds["reference"] for name in ("fused", "ops")
    }
    return {f"{name}, steps/s": speed for name, speed in speeds.items()} | ratios


def _threads(trial: Trial) -> dict[str, Any]:
    configs = {n: trial.shaped("recipe").replace({"vec.num_threads": n}) for n in (1, 2)}
    ours, theirs = (
        steps_per_second(configs[2]) / steps_per_second(configs[1]),
        matrix_rate(2) / matrix_rate(1),
    )
    return {"gain of two": ours, "torch.mm's gain": theirs, "share of that": ours / theirs}


def _bits(trial: Trial) -> dict[str, Any]:
    digests = set()
    config = trial.shaped("recipe").replace({"train.total_timesteps": trial.steps // 5})
    for threads in (1, 2, 5):
        with bare_trainer(config.replace({"vec.num_threads": threads})) as trainer:
            trainer.run()
            weights = torch.cat([w.detach().flatten() for w in trainer.policy.parameters()])
        digests.add(hashlib.sha256(weights.numpy().tobytes()).digest())
    return {"the same on 1, 2 and 5 threads": len(digests) == 1}


def _speed_and_growth(config: Config) -> tuple[float, int]:
    before = psutil.Process().memory_info().rss
    with bare_trainer(config) as trainer:
        return trainer.run().sps or 0.0, psutil.Process().memory_info().rss - before


def _agents(trial: Trial) -> dict[str, Any]:
    """Each run has a new process, as an old one would reuse the memory that it has freed."""
    configs = [trial.shaped("recipe", times_agents=times) for times in (1, 10)]
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        (speed, memory), (speed_of_ten, memory_of_ten) = pool.map(_speed_and_growth, configs)
    return {
        "steps/s with ten times, ratio": speed_of_ten / speed,
        "MB added": memory / 1e6,
        "MB added with ten times": memory_of_ten / 1e6,
    }


def _solve(trial: Trial) -> dict[str, Any]:
    config = trial.config("breakout")
    with bare_trainer(config) as trainer:
        seconds = trainer.run().seconds
        budget = BUDGET / matrix_rate(trial.threads)
        score = evaluate(trainer.agent(), episodes=trial.episodes, device="cpu").score
    return {
        "score": score,
        "solved": bool(score >= 850),
        "seconds": seconds,
        "torch.mm's seconds for 3 TFLOP": budget,
        "share of that": seconds / budget,
    }


def _sb3(trial: Trial) -> dict[str, Any]:
    """Its policy is as small as it can be made: one LSTM for both heads, and no other layers."""
    contrib = require("sb3_contrib", extra="benchmarks", purpose="The comparison with sb3")
    from stable_baselines3.common.env_util import make_vec_env

    agents, horizon, minibatch_size, epochs, width = 128, 32, 1024, 2, 64
    keys = {
        "vec.total_agents": agents,
        "policy.hidden_size": width,
        "policy.num_layers": 1,
        "policy.cell": "mingru",
        "train.horizon": horizon,
        "train.minibatch_size": minibatch_size,
        "train.replay_ratio": epochs,
        "train.total_timesteps": trial.steps,
    }
    ours = steps_per_second(trial.config("cartpole", keys))
    policy = {"lstm_hidden_size": width, "net_arch": []}
    model = contrib.RecurrentPPO(
        "MlpLstmPolicy",
        make_vec_env("CartPole-v1", agents, seed=trial.seed),
        n_steps=horizon,
        batch_size=minibatch_size,
        n_epochs=epochs,
        policy_kwargs=policy | {"shared_lstm": True, "enable_critic_lstm": False},
        seed=trial.seed,
        device="cpu",
    )
    model.learn(1)  # an iteration to warm up
    began = time.perf_counter()
    model.learn(trial.steps // 25)
    theirs = model.num_timesteps / (time.perf_counter() - began)
    return {"our steps/s": ours, "RecurrentPPO's steps/s": theirs, "ratio": ours / theirs}


PARTS: dict[str, Callable[[Trial], dict[str, Any]]] = {
    "arithmetic": _arithmetic,
    "engines": _engines,
    "threads": _threads,
    "bits": _bits,
    "agents": _agents,
    "solve": _solve,
    "sb3": _sb3,
}
