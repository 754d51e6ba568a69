"""Trains Breakout on each engine, and times it beside the machine's own limits.

A ratio is of two timings made one right after the other.
"""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.profiler import ProfilerActivity, profile

from puffer_train.backend import cpu
from puffer_train.backend.devices import choose_device, selected
from puffer_train.backend.group import Group
from puffer_train.bench import sizes, startup
from puffer_train.bench.measuring import (
    add_seed_arguments,
    bare_trainer,
    seconds_a_call,
    seeds_of,
    show_over_seeds,
    steps_per_second,
)
from puffer_train.cli import flags
from puffer_train.config import Config, load_config
from puffer_train.core import paths
from puffer_train.core.device import Device
from puffer_train.core.environment import EnvOptions
from puffer_train.core.notes import note
from puffer_train.engines.fused_cpu import arithmetics, has_bfloat16
from puffer_train.environments import bundled_names
from puffer_train.evaluation.scoring import evaluate
from puffer_train.games.environment import open_game
from puffer_train.learn.schedule import Plan
from puffer_train.policy.weights import new_weights
from puffer_train.report.text import rounded
from puffer_train.runs.assembly import Parts

# Agents, horizon, minibatch size and replay ratio, all with a MinGRU policy of 64 × 2.
SHAPES = {"recipe": (512, 32, 4096, 1.0), "yardstick": (4096, 64, 65536, 1.25)}
SOLVED, EPISODES = 850, 4096
TIMED_STEPS = 500_000  # of a timed run on a CPU, rounded up to whole iterations
MATRIX_SIDE = 2048
BUDGET = 3e12  # operations of torch.mm: a unit of time that follows the machine's speed
ENGINES = ("fused", "ops")  # that are compared on a GPU
KERNELS = ("fused_collect", "fused_gradient", "sum_shares", "fused_step")
_ITERATIONS = 20  # over which the kernels are timed


@dataclass(frozen=True)
class Setup:
    """One seed's configs."""

    seed: int
    device: Device
    threads: int

    def bundled(self, engine: str, name: str | Path = "breakout") -> Config:
        own = {"base.seed": self.seed, "base.device": str(self.device), "base.engine": engine}
        own |= {"vec.num_threads": self.threads}
        return load_config(name).for_device(self.device).replace(own)

    def yardstick(self, engine: str, keys: dict[str, Any] | None = None) -> Config:
        return self.bundled(engine, paths.CONFIGS / "yardstick.ini").replace(keys or {})

    def shaped(self, shape: str, engine: str = "fused", times_agents: int = 1) -> Config:
        agents, horizon, minibatch_size, replay_ratio = SHAPES[shape]
        keys = {
            "vec.total_agents": agents * times_agents,
            "policy.hidden_size": 64,
            "policy.num_layers": 2,
            "policy.cell": "mingru",
            "train.horizon": horizon,
            "train.minibatch_size": minibatch_size,
            "train.replay_ratio": replay_ratio,
            "train.total_timesteps": TIMED_STEPS,
            "train.precision": "float32",
        }
        return self.bundled(engine).replace(keys)


Part = Callable[[Setup], dict[str, Any]]

show = show_over_seeds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", metavar="auto|cpu|cuda[:N]")
    add_seed_arguments(parser, first=1000)
    parser.add_argument("--threads", type=flags.count, help="default: all that are allowed")
    for kind, parts in (("cpu", CPU_PARTS), ("gpu", GPU_PARTS)):
        parser.add_argument(
            f"--{kind}-parts",
            nargs="*",
            choices=list(parts),
            metavar="PART",
            help=f"the {kind.upper()}'s comparisons, of {', '.join(parts)} (default: all)",
        )


def run(args: argparse.Namespace) -> dict[str, list[Any]]:
    device, threads = choose_device(args.device), cpu.set_threads(args.threads)
    results: dict[str, list[Any]] = {}
    if device.type == "cuda":
        note(f"Measuring on {torch.cuda.get_device_name(device)}.")
        parts, chosen = GPU_PARTS, args.gpu_parts or list(GPU_PARTS)
    else:
        results |= {"threads": [threads], "instruction set": [cpu.isa()]}
        results["fastest products"] = [arithmetics()[-1]]
        parts, chosen = CPU_PARTS, list(CPU_PARTS) if args.cpu_parts is None else args.cpu_parts
        if args.cpu_parts is None and find_spec("sb3_contrib") is None:
            note("Leaving out the comparison with sb3, which needs the `benchmarks` extra.")
            chosen.remove("sb3")
    for part in chosen:
        for seed in seeds_of(args):
            found = parts[part](Setup(seed, device, threads))
            listing = "; ".join(f"{name} {rounded(value)}" for name, value in found.items())
            note(f"{part}, seed {seed}: {listing}")
            for name, value in found.items():
                results.setdefault(f"{part}: {name}", []).append(value)
    return results


def _solve(config: Config) -> dict[str, Any]:
    with bare_trainer(config) as trainer:
        summary = trainer.run()
        score = evaluate(trainer.agent(), episodes=EPISODES, device=summary.device).score
    solved = bool(score >= SOLVED)
    return {"seconds": summary.seconds, "steps/s": summary.sps, "score": score, "solved": solved}


def _weights(config: Config) -> torch.Tensor:
    with bare_trainer(config) as trainer:
        trainer.run()
        return torch.cat([weight.detach().flatten() for weight in trainer.policy.parameters()])


def matrix_rate(threads: int) -> float:
    """torch.mm's float32 operations a second on a CPU: the best of several products."""
    cpu.set_threads(threads)
    a, b, out = torch.rand(3, MATRIX_SIDE, MATRIX_SIDE)
    best = min(seconds_a_call(lambda: torch.mm(a, b, out=out)) for _ in range(4))
    return 2 * MATRIX_SIDE**3 / best


def operations_per_step(encoder: int, others: int, replays: float) -> float:
    """Of the policy's matrix products, given their weights: once to act, and on each replay forward
    and twice back. The observation needs no gradient. Muon and bootstrapping are not counted."""
    return 2 * (encoder + others + replays * (2 * encoder + 3 * others))


def _arithmetic(setup: Setup) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for shape in SHAPES:
        config = setup.shaped(shape)
        plan = Plan.of(config.train, config.vec.total_agents, 1)
        with bare_trainer(config) as trainer:
            speed = trainer.run().sps or 0.0
            encoder, *others = (weight.numel() for weight in trainer.policy.trained().values())
        replays = plan.updates * plan.sequences / plan.agents
        ours = speed * operations_per_step(encoder, sum(others), replays)
        theirs = matrix_rate(setup.threads)
        found |= {
            f"{shape}, steps/s": speed,
            f"{shape}, GFLOP/s": ours / 1e9,
            f"{shape}, torch.mm's GFLOP/s": theirs / 1e9,
            f"{shape}, share of torch.mm": ours / theirs,
        }
    return found


def _engines(setup: Setup) -> dict[str, Any]:
    speeds = {
        name: steps_per_second(setup.shaped("recipe", name))
        for name in ("fused", "ops", "reference")
    }
    ratios = {
        f"{name} / reference": speeds[name] / speeds["reference"] for name in ("fused", "ops")
    }
    return {f"{name}, steps/s": speed for name, speed in speeds.items()} | ratios


def _threads(setup: Setup) -> dict[str, Any]:
    configs = {n: setup.shaped("recipe").replace({"vec.num_threads": n}) for n in (1, 2)}
    ours, theirs = (
        steps_per_second(configs[2]) / steps_per_second(configs[1]),
        matrix_rate(2) / matrix_rate(1),
    )
    return {"gain of two": ours, "torch.mm's gain": theirs, "share of that": ours / theirs}


def _yardstick_for(setup: Setup, threads: int, iterations: int, **keys: Any) -> Config:
    steps = iterations * SHAPES["yardstick"][0] * SHAPES["yardstick"][1]
    return setup.yardstick(
        "fused", keys | {"vec.num_threads": threads, "train.total_timesteps": steps}
    )


def _cores(setup: Setup) -> dict[str, Any]:
    """Beside as many runs of one thread each at once, which share only the machine."""
    found: dict[str, Any] = {}
    count = setup.threads
    for precision in ("float32", "bfloat16")[: 1 + has_bfloat16()]:
        keys = {"train.precision": precision}
        alone = _yardstick_for(setup, 1, 3, **keys)
        one, whole = map(steps_per_second, (alone, _yardstick_for(setup, count, 2 * count, **keys)))
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(count, context, context.Barrier(count).wait) as pool:
            apart = sum(pool.map(steps_per_second, [alone] * count))
        found |= {
            f"{precision}, one thread, steps/s": one,
            f"{precision}, all threads, steps/s": whole,
            f"{precision}, gain": whole / one,
            f"{precision}, gain of separate runs": apart / one,
        }
    return found


def _precision(setup: Setup) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for width in (64, 256):
        config = _yardstick_for(setup, setup.threads, 2 + setup.threads // 4)
        config = config.replace({"policy.hidden_size": width})
        slow, fast = (
            steps_per_second(config.replace({"train.precision": x}))
            for x in ("float32", "bfloat16")
        )
        found |= {f"{width} × 2, float32, steps/s": slow, f"{width} × 2, bfloat16, steps/s": fast}
        found[f"{width} × 2, ratio"] = fast / slow
    return found


def _cpu_bits(setup: Setup) -> dict[str, Any]:
    keys = {"train.total_timesteps": TIMED_STEPS // 5, "train.precision": "bfloat16"}
    config = setup.shaped("recipe").replace(keys)
    one, *others = (_weights(config.replace({"vec.num_threads": n})) for n in (1, 2, 5))
    return {"the same on 1, 2 and 5 threads": all(torch.equal(one, other) for other in others)}


def _speed_and_growth(config: Config) -> tuple[float, int]:
    before = psutil.Process().memory_info().rss
    with bare_trainer(config) as trainer:
        return trainer.run().sps or 0.0, psutil.Process().memory_info().rss - before


def _cpu_agents(setup: Setup) -> dict[str, Any]:
    """Each run has a new process, as an old one would reuse the memory that it has freed."""
    configs = [setup.shaped("recipe", times_agents=times) for times in (1, 10)]
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        (speed, memory), (speed_of_ten, memory_of_ten) = pool.map(_speed_and_growth, configs)
    return {
        "steps/s with ten times, ratio": speed_of_ten / speed,
        "MB added": memory / 1e6,
        "MB added with ten times": memory_of_ten / 1e6,
    }


def _cpu_solve(setup: Setup) -> dict[str, Any]:
    found = _solve(setup.bundled("auto"))
    budget = BUDGET / matrix_rate(setup.threads)
    return found | {
        "torch.mm's seconds for 3 TFLOP": budget,
        "share of that": found["seconds"] / budget,
    }


CPU_PARTS: dict[str, Part] = {
    "arithmetic": _arithmetic,
    "engines": _engines,
    "threads": _threads,
    "cores": _cores,
    "precision": _precision,
    "bits": _cpu_bits,
    "agents": _cpu_agents,
    "solve": _cpu_solve,
    "sb3": lambda setup: import_module("puffer_train.bench.recurrent_ppo").compare(setup),
}


def _gpu_solve(config_for: Callable[[str], Config]) -> dict[str, Any]:
    found = {
        f"{engine}, {name}": value
        for engine in ENGINES
        for name, value in _solve(config_for(engine)).items()
    }
    return found | {"fused / ops": found["fused, steps/s"] / found["ops, steps/s"]}


def kernel_times(config: Config, device: Device) -> dict[str, float]:
    """Microseconds, over the last iterations of a run, whose games are a good player's."""
    env_options = EnvOptions(config.vec.total_agents, config.base.seed, device, config.env)
    environment = open_game(str(config.base.env_name), env_options)
    with selected(device), torch.cuda.device(device):
        parts = Parts(config, environment, new_weights(environment.spaces, config, device), Group())
        parts.warm_up()

        def iterate() -> None:
            parts.learner.update(parts.collector.collect())

        for _ in range(parts.learner.total_iterations - 2 * _ITERATIONS):
            iterate()
        whole = 1e6 * seconds_a_call(iterate, _ITERATIONS, on_gpu=True)
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
            seconds_a_call(iterate, _ITERATIONS, on_gpu=True)
        events = {event.key: event for event in profiler.key_averages() if event.key in KERNELS}
        found = {f"{name}, µs a call": events[name].device_time for name in KERNELS}
        in_kernels = sum(event.device_time_total for event in events.values()) / _ITERATIONS
        found |= {"an iteration, µs": whole, "of that outside these, µs": whole - in_kernels}
        return found | _limits(device)


def _limits(device: Device) -> dict[str, float]:
    side = 8192
    a, b, out = torch.randn(3, side, side, device=device, dtype=torch.bfloat16)
    source, target = torch.rand(2, 2**28, device=device)
    rates = {}
    for name, work, amount in (
        ("torch.mm, TFLOP/s", lambda: torch.mm(a, b, out=out), 2 * side**3),
        ("a copy, TB/s", lambda: target.copy_(source), 2 * source.nbytes),
    ):
        work()
        rates[name] = amount / seconds_a_call(work, 10, on_gpu=True) / 1e12
    return rates


def _games(setup: Setup) -> dict[str, Any]:
    """Each game's own config, cut to a tenth of its steps. `puffer bench games` has the scores."""
    found: dict[str, Any] = {}
    for game in bundled_names():
        configs = [setup.bundled(engine, game) for engine in ENGINES]
        keys = {"train.total_timesteps": configs[0].train.total_timesteps // 10}
        fused, plain = (steps_per_second(config.replace(keys)) for config in configs)
        found |= {f"{game}, fused, steps/s": fused, f"{game}, fused / ops": fused / plain}
    return found


def _gpu_agents(setup: Setup) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for agents in (SHAPES["yardstick"][0], 10 * SHAPES["yardstick"][0]):
        config = setup.yardstick("fused", {"vec.total_agents": agents})
        speed, size, _ = sizes.speed_and_memory(config, setup.device)
        found |= {f"{agents:,}, steps/s": speed, f"{agents:,}, MB": size / 1e6}
    return found


def _gpu_bits(setup: Setup) -> dict[str, Any]:
    configs = {f"{name}, the same twice": setup.bundled(name) for name in ENGINES}
    return {name: torch.equal(_weights(one), _weights(one)) for name, one in configs.items()}


GPU_PARTS: dict[str, Part] = {
    "solve": lambda setup: _gpu_solve(setup.bundled),
    "yardstick": lambda setup: _gpu_solve(setup.yardstick),
    "kernels": lambda setup: kernel_times(setup.yardstick("fused"), setup.device),
    "widths": lambda setup: sizes.compare(setup.yardstick, setup.device),
    "games": _games,
    "agents": _gpu_agents,
    "bits": _gpu_bits,
    "startup": lambda setup: startup.measure(setup.device, setup.seed),
}
