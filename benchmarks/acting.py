"""A trained agent's time for a step on one core, also as a C header, beside Stable-Baselines3."""

import argparse
import ctypes
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import puffer_train as pt
from puffer_train.backend import cpu
from puffer_train.backend.cxx import cxx_command
from puffer_train.bench import measuring
from puffer_train.bench.measuring import Work
from puffer_train.cli import flags
from puffer_train.core.extras import require

TASKS = ("CartPole-v1", "Pendulum-v1")  # discrete and continuous actions
STEPS = 64  # in a round, and the rows of a batch
TRAINING = {"train.total_timesteps": 8192, "vec.num_workers": 0, "base.device": "cpu"}

_EPISODE = """#include "agent.h"
extern "C" void play(const float* observations, float* actions, int steps) {
  static agent_state state;
  agent_reset(&state);
  for (int i = 0; i < steps; ++i) {
    agent_act(&state, observations + i * AGENT_FEATURES, 0, actions + i * AGENT_ACTIONS, 0);
  }
}
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    measuring.add_seed_arguments(parser, first=1)
    parser.add_argument("--rounds", type=flags.count, default=50, help="for a seed (default: 50)")
    flags.accept_keys(parser, "policy")


def run(args: argparse.Namespace) -> dict[str, Any]:
    sb3 = require("stable_baselines3", extra="benchmarks", purpose="This benchmark")
    results: dict[str, Any] = {task: defaultdict(list) for task in TASKS}
    for task, own in results.items():
        for seed in measuring.seeds_of(args):
            keys = TRAINING | {"base.seed": seed} | flags.overrides_from(args)
            # Not by `load_config`, which would take the task's bundled, smaller policy.
            config = pt.Config().replace({"base.env_name": f"gym:{task}"} | keys)
            with measuring.bare_trainer(config) as trainer:
                trainer.run()
                agent = trainer.agent()
            cpu.set_threads(1)
            model = sb3.PPO("MlpPolicy", gym.make(task), seed=seed, device="cpu")
            with tempfile.TemporaryDirectory() as folder:
                works = _works(agent, model, _observations(task, seed), Path(folder))
                times = _microseconds_a_step(works, args.rounds)
            shape = agent.config.policy
            own["policy"].append(f"{shape.cell}, {shape.hidden_size}×{shape.num_layers}")
            for name, microseconds in times.items():
                own[f"{name}_us"].append(microseconds)
            own["sb3_over_act"].append(times["sb3_predict"] / times["act"])
    return results


def show(result: dict[str, Any]) -> None:
    for task, own in result.items():
        print(f"{task}, µs a step; a batch has {STEPS} rows, and its time is for one of them")
        measuring.show_over_seeds(own)


def _observations(task: str, seed: int) -> np.ndarray:
    """Of a player that acts at random."""
    env = gym.make(task)
    env.action_space.seed(seed)
    seen = [env.reset(seed=seed)[0]]
    while len(seen) < STEPS:
        observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
        seen.append(env.reset()[0] if terminated or truncated else observation)
    return np.stack(seen)


def _works(agent: pt.Agent, model: Any, observations: np.ndarray, folder: Path) -> dict[str, Work]:
    """Each takes the likeliest action for every observation: the quicker way for SB3."""
    each, ended = list(observations), np.arange(STEPS) % 8 == 0
    _, states = agent.act_batch(observations)

    def act() -> list[Any]:
        actions, state = [], None
        for observation in each:
            action, state = agent.act(observation, state, greedy=True)
            actions.append(action)
        return actions

    header = _compiled(agent, observations, folder)
    np.testing.assert_allclose(header().ravel(), np.ravel(act()), atol=1e-4)
    return {
        "header": header,
        "act": act,
        "sb3_predict": lambda: [model.predict(one, deterministic=True) for one in each],
        "act_batch": lambda: agent.act_batch(observations, states, reset=ended, greedy=True),
        "sb3_predict_batch": lambda: model.predict(observations, deterministic=True),
    }


def _compiled(agent: pt.Agent, observations: np.ndarray, folder: Path) -> Work:
    """For any processor of this family: no -march and no -ffast-math."""
    pt.export(agent, folder / "agent.h")
    (folder / "play.cpp").write_text(_EPISODE)
    options = ["-O2", "-shared", "-fPIC", "play.cpp", "-o", "play.so"]
    subprocess.run([*cxx_command(), *options], cwd=folder, check=True)
    play = ctypes.CDLL(str(folder / "play.so")).play
    actions = np.zeros((STEPS, agent.spaces.layout.action_size), np.float32)
    arguments = observations.ctypes, actions.ctypes, STEPS

    def work() -> np.ndarray:
        play(*arguments)
        return actions

    return work


def _microseconds_a_step(works: dict[str, Work], rounds: int) -> dict[str, float]:
    """The median of this thread's processor time. They take turns, so all meet the same load."""
    seconds = defaultdict(list)
    for _ in range(rounds):
        for name, work in works.items():
            work()  # the others have emptied the caches
            began = time.thread_time()
            work()
            seconds[name].append(time.thread_time() - began)
    return {name: 1e6 * statistics.median(own) / STEPS for name, own in seconds.items()}
