"""Greedy scores on Python environments, with the defaults and with the bundled configs."""

import argparse
import statistics
from collections.abc import Collection
from typing import Any

import gymnasium

import puffer_train as pt
from puffer_train.bench.measuring import (
    add_seed_arguments,
    bare_trainer,
    cpu_seconds,
    seeds_of,
    spread_text,
)
from puffer_train.cli import flags
from puffer_train.config import Config, load_config
from puffer_train.core.notes import note
from puffer_train.environments.recipe import find_factory
from puffer_train.report.text import count

EPISODES = 100
GAMES = 400  # against a random player, half of them moving first


def add_task_arguments(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of {', '.join(names)}")
    add_seed_arguments(parser, first=1)
    flags.accept_keys(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_task_arguments(parser, TASKS)
    parser.add_argument(
        "--only",
        choices=("defaults", "bundled", "plain"),
        help="run one of the first two, or the plain defaults, which follow no kind of environment",
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for name in flags.chosen(args.tasks, TASKS, "task"):
        env = TASKS[name][0]
        named = Config().replace({"base.env_name": env})
        configs = {"defaults": named, "bundled": load_config(env), "plain": named.taken_whole()}
        for kind in [args.only] if args.only else ["defaults", "bundled"]:
            runs = results.setdefault(name, {})[kind] = []
            for seed in seeds_of(args):
                keys = {"base.seed": seed} | flags.overrides_from(args)
                runs.append(train_and_score(name, configs[kind].replace(keys)))
                note(f"{name}, {kind}, seed {seed}: {runs[-1]}")
    return results


def show(result: dict[str, Any]) -> None:
    for name, kinds in result.items():
        for kind, runs in kinds.items():
            seconds = statistics.median(run["cpu_seconds"] for run in runs)
            scores = spread_text([run["score"] for run in runs])
            print(
                f"{name:16}{kind:9}{TASKS[name][1].__name__} {scores}; "
                f"{count(runs[0]['steps'])} steps, {seconds:.0f} CPU s"
            )


def train_and_score(task: str, config: Config) -> dict[str, Any]:
    env, score = TASKS[task]
    with bare_trainer(config) as trainer:
        before = cpu_seconds()
        summary = trainer.run()
        spent, agent = cpu_seconds() - before, trainer.agent()
    return {
        "score": score(agent, env),
        "training_return": summary.episode_return,
        "steps": summary.steps,
        "seconds": summary.seconds,
        "cpu_seconds": spent,
        "engine": summary.engine,
    }


def episode_return(agent: "pt.Agent", name: str) -> float:
    return pt.evaluate(agent, episodes=EPISODES, greedy=True).episode_return


def success(agent: "pt.Agent", name: str) -> float:
    """MiniGrid pays only for success."""

    def make() -> Any:
        env = find_factory(name)()
        return gymnasium.wrappers.TransformReward(env, lambda reward: float(float(reward) > 0))

    return pt.evaluate(agent, make, episodes=EPISODES, greedy=True).episode_return


def cost_saved(agent: "pt.Agent", name: str) -> float:
    """As a share of what a random team loses."""
    env, total = find_factory(name)(), 0.0
    for number, player in enumerate(env.possible_agents):
        env.action_space(player).seed(number)
    for episode in range(EPISODES):
        env.reset(seed=episode)
        while env.agents:
            rewards = env.step({one: env.action_space(one).sample() for one in env.agents})[1]
            total += statistics.fmean(rewards.values())
    return 1 - episode_return(agent, name) / (total / EPISODES)


def wins(agent: "pt.Agent", name: str) -> float:
    env, won = find_factory(name)(), 0
    for game in range(GAMES):
        env.reset(seed=game)
        ours, theirs = env.possible_agents[:: 1 if game % 2 else -1]
        env.action_space(theirs).seed(game)
        state = None
        for player in env.agent_iter():
            observation, reward, terminated, truncated, _ = env.last()
            if terminated or truncated:
                won += player == ours and reward > 0
                action = None
            elif player == ours:
                action, state = agent.act(observation, state, greedy=True)
            else:
                action = env.action_space(theirs).sample(observation["action_mask"])
            env.step(action)
    return won / GAMES


# The environment, and its score.
TASKS = {
    "cartpole": ("gym:CartPole-v1", episode_return),
    "acrobot": ("gym:Acrobot-v1", episode_return),
    "pendulum": ("gym:Pendulum-v1", episode_return),
    "lunar_lander": ("gym:LunarLander-v3", episode_return),
    "taxi": ("gym:Taxi-v4", episode_return),
    "repeat_previous": ("gym:popgym:popgym-RepeatPreviousEasy-v0", episode_return),
    "half_cheetah": ("gym:HalfCheetah-v5", episode_return),
    "ant": ("gym:Ant-v5", episode_return),
    "hopper": ("gym:Hopper-v5", episode_return),
    "walker": ("gym:Walker2d-v5", episode_return),
    "humanoid": ("gym:Humanoid-v5", episode_return),
    "pusher": ("gym:Pusher-v5", episode_return),
    "minigrid_memory": ("gym:minigrid:MiniGrid-MemoryS7-v0", success),
    "simple_spread": ("mpe2.simple_spread_v4:parallel_env", cost_saved),
    "tictactoe": ("pettingzoo.classic.tictactoe_v3:env", wins),
}
