"""Simulators with the defaults: what training costs them, and how soon it learns."""

import argparse
import contextlib
import time
from collections import deque
from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any
from unittest import mock

import numpy as np

import puffer_train as pt
from puffer_train.bench import measuring
from puffer_train.cli import flags
from puffer_train.config import Config
from puffer_train.core import extras, paths
from puffer_train.core.device import Device
from puffer_train.core.hooks import Report
from puffer_train.core.notes import note
from puffer_train.environments.recipe import Recipe
from puffer_train.evaluation.player import Player
from puffer_train.evaluation.scoring import MAX_STEPS, score, scoring_options

BARE_SECONDS = 2.0
YARDSTICK_SIZES = ["policy.hidden_size", "policy.cell"]
YARDSTICK_SIZES += ["train.horizon", "train.minibatch_size", "train.replay_ratio"]
WAGES = 5.0  # the deviation of the part of Drift's reward that only its critic can foresee
PERIODS, EPISODES = 10, 128  # of a run on Brax, and those that score it after each
# The settings of Brax's own training notebook, and the return that is timed.
_BRAX: dict[str, Any] = {"num_timesteps": 50_000_000, "episode_length": 1000}
_BRAX |= {"num_minibatches": 32, "num_evals": PERIODS + 1, "num_eval_envs": EPISODES}
_BRAX |= {"discounting": 0.97, "learning_rate": 3e-4, "normalize_observations": True}
BRAX_PPO: dict[str, dict[str, Any]] = {
    "ant": {"reward_scaling": 10, "unroll_length": 5, "num_updates_per_batch": 4}
    | {"entropy_cost": 1e-2, "num_envs": 4096, "batch_size": 2048},
    "humanoid": {"reward_scaling": 0.1, "unroll_length": 10, "num_updates_per_batch": 8}
    | {"entropy_cost": 1e-3, "num_envs": 2048, "batch_size": 1024},
    "halfcheetah": {"reward_scaling": 1, "unroll_length": 20, "num_updates_per_batch": 8}
    | {"entropy_cost": 1e-3, "num_envs": 2048, "batch_size": 512, "discounting": 0.95},
    "pusher": {"reward_scaling": 5, "unroll_length": 30, "num_updates_per_batch": 8}
    | {"entropy_cost": 1e-2, "num_envs": 2048, "batch_size": 512, "discounting": 0.95}
    | {"num_minibatches": 16},
}
TIMED_RETURN = 5000
PONG_SCORE, GAMES = 18, 32  # an Atari score is that of training's latest games
ATARI_GAMES = ("Breakout", "Qbert", "SpaceInvaders", "Seaquest", "MsPacman")

show = measuring.show_over_seeds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument(
        "--drift", default="examples/simulator.py:Drift", help="(default: %(default)s)"
    )
    measuring.add_seed_arguments(parser, first=101)
    flags.accept_keys(parser)


def run(args: argparse.Namespace) -> dict[str, list[Any]]:
    results: dict[str, list[Any]] = {}
    for name in flags.chosen(args.parts, PARTS, "part"):
        for seed in measuring.seeds_of(args):
            keys = {"base.env_name": args.drift, "base.seed": seed} | flags.overrides_from(args)
            found = PARTS[name](Config().replace(keys))
            note(f"{name}, seed {seed}: {found}")
            for key, value in found.items():
                results.setdefault(f"{name}: {key}", []).append(value)
    return results


def free(config: Config) -> dict[str, Any]:
    """A simulator that costs almost nothing, so that the trainer's own share shows."""
    keys = {"vec.total_agents": 4096, "train.total_timesteps": 10_000_000}
    sizes = pt.load_config(paths.CONFIGS / "yardstick.ini")
    yardstick = {key: sizes[key] for key in YARDSTICK_SIZES}
    found = {}
    for name, own in (("defaults", {}), ("yardstick", yardstick)):
        for how, capture in (("plain", False), ("captured", True)):
            changed = config.replace(keys | own | {"vec.capture": capture})
            with measuring.bare_trainer(changed) as trainer:
                *_, third = islice(trainer, 3)
                summary = trainer.run()
            found[f"{name}, {how}, steps/s"] = _rate_since(third, summary)
    return found | {"bare steps/s": _bare_torch_rate(changed, summary.device)}


def _rate_since(report: Report, summary: pt.Summary) -> float:
    """The first iterations make the graphs."""
    return float((summary.steps - report["step"]) / (summary.seconds - report["seconds"]))


def _bare_torch_rate(config: Config, device: str) -> float:
    """The simulator's own plain step."""
    import torch

    worlds = config.vec.total_agents
    env = Recipe(config.base.env_name, {"num_envs": worlds, "device": device}).make()
    actions = torch.rand(worlds, *env.single_action_space.shape, device=device) * 2 - 1
    env.reset()
    step = partial(env.step, actions)
    return worlds * measuring.calls_a_second(step, BARE_SECONDS, on_gpu=actions.is_cuda)


def critic(config: Config) -> dict[str, Any]:
    """Both runs have a separate critic. One is not told the wage."""
    found = {}
    for name, keys in (("with", None), ("without", "policy")):
        own = {"env.wages": WAGES, "policy.critic_observations": keys}
        with measuring.bare_trainer(config.replace(own)) as trainer:
            trainer.run()
            agent = trainer.agent()
        score = pt.evaluate(agent, episodes=256, greedy=True, parameters={"wages": 0.0})
        found[f"return {name} the critic's observation"] = score.episode_return
    return found


def ours_on_brax(task: str, config: Config) -> dict[str, Any]:
    config = config.replace({"base.env_name": f"brax:{task}", "env.backend": "positional"})
    began = time.perf_counter()
    with measuring.bare_trainer(config) as trainer:
        rate, kept = _trained_in_periods(trainer)
        config, device = trainer.config, Device(trainer.summary().device)
    whole, bare = time.perf_counter() - began, _bare_rate(config)
    last, seconds = kept[-1]
    name = config.base.env_name
    options = scoring_options(config, name, config.env, EPISODES, MAX_STEPS, 0, device, False)
    with contextlib.closing(Player(last, name, options, config.base.engine, False)) as player:

        def return_of(agent: pt.Agent) -> float:
            player.rewind(agent.weights)
            return float(score(player, MAX_STEPS, config)["episode_return"])

        return {
            "steps/s": rate,
            "bare steps/s": bare,
            "share": rate / bare,
            "return": return_of(last),
            f"s to {TIMED_RETURN:,}": _first_at((return_of(agent), at) for agent, at in kept),
            "s of training": seconds,
            "s with compiling": whole,
        }


def _trained_in_periods(trainer: pt.Trainer) -> tuple[float, list[tuple[pt.Agent, float]]]:
    """Its steps a second, and the agent and the seconds after each period.

    The first two iterations compile, and count for as long as two later ones.
    """
    reports, kept = iter(trainer), list[tuple[pt.Agent, float]]()
    first = [next(reports), next(reports)][-1]["step"]
    period = trainer.config.train.total_timesteps / PERIODS
    began, rate = time.perf_counter(), 0.0
    for report in reports:
        rate = (report["step"] - first) / (time.perf_counter() - began)
        if report["step"] >= (len(kept) + 1) * period:
            kept.append((trainer.agent(), report["step"] / rate))
    if len(kept) < PERIODS:
        kept.append((trainer.agent(), trainer.summary().steps / rate))
    return rate, kept


def _first_at(marks: Iterable[tuple[float, float]]) -> float:
    return next((when for reached, when in marks if reached >= TIMED_RETURN), float("inf"))


def _bare_rate(config: Config) -> float:
    """Brax's own wrapped step, jitted, at random."""
    import jax
    from brax import envs

    worlds, name = config.vec.total_agents, str(config.base.env_name).partition(":")[2]
    env, key = envs.create(name, batch_size=worlds, **config.env), jax.random.PRNGKey(0)
    actions = jax.random.uniform(key, (worlds, env.action_size), minval=-1)
    step, state = jax.jit(env.step), jax.jit(env.reset)(key)
    state = jax.block_until_ready(step(step(state, actions), actions))
    steps, began = 0, time.perf_counter()
    while (seconds := time.perf_counter() - began) < BARE_SECONDS:
        for _ in range(50):
            state = step(state, actions)
        steps += 50 * len(jax.block_until_ready(state).reward)
    return steps / seconds


def braxs_own(task: str, config: Config) -> dict[str, Any]:
    """Its training's clock leaves out its evaluations. A period counts as the median one, as the
    first two compile."""
    envs = extras.require("brax.envs", extra="brax", purpose="This benchmark")
    import jax
    from brax.training.agents.ppo import train as ppo

    def replicated(tree: Any, devices: Any) -> Any:  # JAX 0.11 has dropped it
        return jax.tree.map(lambda x: jax.numpy.stack([x] * len(devices)), tree)

    marks: list[tuple[Any, float]] = []

    def progress(_: int, metrics: dict[str, Any]) -> None:
        marks.append((float(metrics["eval/episode_reward"]), metrics.get("training/walltime", 0)))
        note(f"Brax's PPO returns {marks[-1][0]:,.0f} after {marks[-1][1]:.1f} s.")

    began, env = time.perf_counter(), envs.get_environment(task, backend="positional")
    with mock.patch.dict(vars(jax), device_put_replicated=replicated):
        ppo.train(env, seed=config.base.seed, progress_fn=progress, **_BRAX | BRAX_PPO[task])
    returns, clock = zip(*marks, strict=True)
    period = float(np.median(np.diff(clock)))
    return {
        "return": returns[-1],
        f"s to {TIMED_RETURN:,}": _first_at((x, n * period) for n, x in enumerate(returns)),
        "s of training": PERIODS * period,
        "s with compiling": time.perf_counter() - began,
    }


def atari(game: str, enough: float, config: Config) -> dict[str, Any]:
    """Until training's latest games score `enough`, or the run is over."""
    config = config.replace({"base.env_name": f"atari:{game}"})
    games = deque[float](maxlen=GAMES)
    with measuring.bare_trainer(config) as trainer:
        *_, third = islice(trainer, 3)
        for report in trainer:
            games += [report["episode_return"]] * report["episodes"]
            if len(games) == GAMES and np.mean(games) >= enough:
                break
        summary, agents = trainer.summary(), trainer.config.vec.total_agents
    recipe = Recipe(config.base.env_name, {"num_envs": agents, **config.env})
    with contextlib.closing(recipe.make()) as env:
        env.reset(seed=config.base.seed)
        random = np.random.default_rng(0)
        bare = agents * measuring.calls_a_second(
            lambda: env.step(random.integers(env.single_action_space.n, size=agents)), BARE_SECONDS
        )
    rate = _rate_since(third, summary)
    return {
        "steps/s": rate,
        "bare steps/s": bare,
        "share": rate / bare,
        "score": float(np.mean(games)) if games else np.nan,
        "steps": summary.steps,
        "s of training": summary.seconds,
    }


PARTS: dict[str, Any] = {"free": free, "critic": critic, "pong": partial(atari, "Pong", PONG_SCORE)}
PARTS |= {game.lower(): partial(atari, game, np.inf) for game in ATARI_GAMES}
for _task in BRAX_PPO:
    PARTS |= {_task: partial(ours_on_brax, _task), f"{_task}-by-brax": partial(braxs_own, _task)}
