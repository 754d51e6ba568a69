"""The GPU's part of `puffer bench train`: `fused` beside `ops`, in the same run."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from puffer_train.bench.figures import Figures, bare_trainer, over_seeds, steps_per_second
from puffer_train.bench.kernel_times import kernel_times
from puffer_train.bench.train_cpu import SHAPES
from puffer_train.config import Config, load_config
from puffer_train.core import paths
from puffer_train.core.notes import note
from puffer_train.environments.recipe import bundled_names
from puffer_train.evaluation.scoring import evaluate

ENGINES = ("fused", "ops")
SOLVED, EPISODES = 850, 4096
_OPEN_DEVICE = """
import time, torch
torch.zeros(1, device="{}").item()
from puffer_train.backend.clock import startup_origin
print(-startup_origin() + time.perf_counter())
"""


@dataclass(frozen=True)
class Trial:
    seed: int
    device: torch.device

    def bundled(self, engine: str, name: str | Path = "breakout") -> Config:
        own = {"base.seed": self.seed, "base.device": str(self.device), "base.engine": engine}
        return load_config(name).for_device("cuda").replace(own)

    def yardstick(self, engine: str, keys: dict[str, Any] | None = None) -> Config:
        return self.bundled(engine, paths.CONFIGS / "yardstick.ini").replace(keys or {})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu-parts",
        nargs="*",
        choices=list(PARTS),
        metavar="PART",
        help=f"the GPU's comparisons, of {', '.join(PARTS)} (default: all)",
    )


def measure(seeds: Sequence[int], parts: Sequence[str] | None, device: torch.device) -> Figures:
    note(f"Measuring on {torch.cuda.get_device_name(device)}.")
    trials = [Trial(seed, device) for seed in seeds]
    return over_seeds({part: PARTS[part] for part in parts or PARTS}, trials)


def _scored(make_config: Callable[[str], Config]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for engine in ENGINES:
        with bare_trainer(make_config(engine)) as trainer:
            summary = trainer.run()
            score = evaluate(trainer.agent(), episodes=EPISODES, device=trainer.device).score
        own = {"seconds": summary.seconds, "steps/s": summary.sps, "score": score}
        own["solved"] = bool(score >= SOLVED)
        found |= {f"{engine}, {name}": value for name, value in own.items()}
    return found | {"fused / ops": found["fused, steps/s"] / found["ops, steps/s"]}


def _widths(trial: Trial) -> dict[str, Any]:
    keys = {"train.total_timesteps": 10_000_000}
    return {
        f"{width} × {layers}, {engine}, steps/s": steps_per_second(
            trial.yardstick(
                engine, keys | {"policy.hidden_size": width, "policy.num_layers": layers}
            )
        )
        for width, layers in ((32, 2), (64, 2), (64, 4), (128, 2), (128, 4))
        for engine in ENGINES
    }


def _games(trial: Trial) -> dict[str, Any]:
    """Each game's own config, cut to a tenth of its steps. `puffer bench games` has the scores."""
    found: dict[str, Any] = {}
    for game in bundled_names():
        configs = [trial.bundled(engine, game) for engine in ENGINES]
        if configs[0].policy.cell != "gated_delta":
            keys = {"train.total_timesteps": configs[0].train.total_timesteps // 10}
            fused, plain = (steps_per_second(config.replace(keys)) for config in configs)
            found |= {f"{game}, fused, steps/s": fused, f"{game}, fused / ops": fused / plain}
    return found


def _agents(trial: Trial) -> dict[str, Any]:
    found = {}
    for agents in (SHAPES["yardstick"][0], 10 * SHAPES["yardstick"][0]):
        before = torch.cuda.memory_allocated(trial.device)
        torch.cuda.reset_peak_memory_stats(trial.device)
        found[f"{agents:,}, steps/s"] = steps_per_second(
            trial.yardstick("fused", {"vec.total_agents": agents})
        )
        found[f"{agents:,}, MB"] = (torch.cuda.max_memory_allocated(trial.device) - before) / 1e6
    return found


def _bits(trial: Trial) -> dict[str, Any]:
    def weights(engine: str) -> torch.Tensor:
        with bare_trainer(trial.bundled(engine)) as trainer:
            trainer.run()
            return torch.cat([weight.detach().flatten() for weight in trainer.policy.parameters()])

    return {
        f"{name}, the same twice": torch.equal(weights(name), weights(name)) for name in ENGINES
    }


def _startup(trial: Trial) -> dict[str, Any]:
    """Each in a new process, timed from that process's start."""
    with tempfile.TemporaryDirectory() as folder:

        def output(*arguments: str) -> str:
            # The driver keeps NVRTC's results too, which would make a cold start look warm.
            caches = {"PUFFER_CACHE": f"{folder}/ours", "CUDA_CACHE_PATH": f"{folder}/driver"}
            variables = os.environ | caches
            command = [sys.executable, *arguments]
            return subprocess.run(
                command, env=variables, capture_output=True, check=True, text=True
            ).stdout

        train = ("-m", "puffer_train", "train", "breakout", "--json", f"--device={trial.device}")
        cold, warm = (
            json.loads(output(*train, f"--run-dir={folder}/{name}"))["startup_seconds"]
            for name in ("cold", "warm")
        )
        floor = float(output("-c", _OPEN_DEVICE.format(trial.device)))
    return {
        "seconds to import torch and open the device": floor,
        "more with a warm cache": warm - floor,
        "more again with a cold one": cold - warm,
    }


PARTS: dict[str, Callable[[Trial], dict[str, Any]]] = {
    "solve": lambda trial: _scored(trial.bundled),
    "yardstick": lambda trial: _scored(trial.yardstick),
    "kernels": lambda trial: kernel_times(trial.yardstick("fused"), trial.device),
    "widths": _widths,
    "games": _games,
    "agents": _agents,
    "bits": _bits,
    "startup": _startup,
}
