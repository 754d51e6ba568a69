"""Greedy scores on Python environments, with the defaults and with the bundled configs."""

import argparse
import statistics
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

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


@dataclass(frozen=True)
class Task:
    env: str
    score: str = "episode_return"


TASKS = {
    "cartpole": Task("gym:CartPole-v1"),
    "acrobot": Task("gym:Acrobot-v1"),
    "pendulum": Task("gym:Pendulum-v1"),
    "lunar_lander": Task("gym:LunarLander-v3"),
    "taxi": Task("gym:Taxi-v4"),
    "repeat_previous": Task("gym:popgym:popgym-RepeatPreviousEasy-v0"),
    "half_cheetah": Task("gym:HalfCheetah-v5"),
    "minigrid_memory": Task("gym:minigrid:MiniGrid-MemoryS7-v0", "success"),
    "simple_spread": Task("mpe2.simple_spread_v4:parallel_env", "cost_saved"),
    "tictactoe": Task("pettingzoo.classic.tictactoe_v3:env", "wins"),
}


def add_task_arguments(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of {', '.join(names)}")
    add_seed_arguments(parser, first=1)
    flags.accept_keys(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_task_arguments(parser, TASKS)
    parser.add_argument("--only", choices=("defaults", "bundled"), help="run one of the two")


def run(args: argparse.Namespace) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for name in flags.chosen(args.tasks, TASKS, "task"):
        task = TASKS[name]
        configs = {
            "defaults": Config().replace({"base.env_name": task.env}),
            "bundled": load_config(task.env),
        }
        for kind, config in configs.items():
            if args.only in (None, kind):
                runs = results.setdefault(name, {})[kind] = []
                for seed in seeds_of(args):
                    keys = {"base.seed": seed} | flags.overrides_from(args)
                    runs.append(train_and_score(task, config.replace(keys)))
                    note(f"{name}, {kind}, seed {seed}: {runs[-1]}")
    return results


def show(result: dict[str, Any]) -> None:
    for name, kinds in result.items():
        for kind, runs in kinds.items():
            seconds = statistics.median(run["cpu_seconds"] for run in runs)
            print(
                f"{name:16}{kind:9}{TASKS[name].score} {spread_text([r['score'] for r in runs])}; "
                f"{count(runs[0]['steps'])} steps, {seconds:.0f} CPU s"
            )


def train_and_score(task: Task, config: Config) -> dict[str, Any]:
    with bare_trainer(config) as trainer:
        before = cpu_seconds()
        summary = trainer.run()
        spent, agent = cpu_seconds() - before, trainer.agent()
    return {
        "score": _SCORES[task.score](agent, task),
        "training_return": summary.episode_return,
        "steps": summary.steps,
        "seconds": summary.seconds,
        "cpu_seconds": spent,
        "engine": summary.engine,
    }


def _mean_return(agent: "pt.Agent", task: Task) -> float:
    return pt.evaluate(agent, episodes=EPISODES, greedy=True).episode_return


def _success(agent: "pt.Agent", task: Task) -> float:
    """MiniGrid pays only for success."""
    import gymnasium

    def make() -> Any:
        env = find_factory(task.env)()
        return gymnasium.wrappers.TransformReward(env, lambda reward: float(float(reward) > 0))

    return pt.evaluate(agent, make, episodes=EPISODES, greedy=True).episode_return


def _cost_saved(agent: "pt.Agent", task: Task) -> float:
    """As a share of what a random team loses."""
    env, total = find_factory(task.env)(), 0.0
    for number, player in enumerate(env.possible_agents):
        env.action_space(player).seed(number)
    for episode in range(EPISODES):
        env.reset(seed=episode)
        while env.agents:
            rewards = env.step({name: env.action_space(name).sample() for name in env.agents})[1]
            total += statistics.fmean(rewards.values())
    return 1 - _mean_return(agent, task) / (total / EPISODES)


def _wins(agent: "pt.Agent", task: Task) -> float:
    env, wins = find_factory(task.env)(), 0
    for game in range(GAMES):
        env.reset(seed=game)
        ours, theirs = env.possible_agents[:: 1 if game % 2 else -1]
        env.action_space(theirs).seed(game)
        state = None
        for player in env.agent_iter():
            observation, reward, terminated, truncated, _ = env.last()
            if terminated or truncated:
                wins += player == ours and reward > 0
                action = None
            elif player == ours:
                action, state = agent.act(observation, state, greedy=True)
            else:
                action = env.action_space(theirs).sample(observation["action_mask"])
            env.step(action)
    return wins / GAMES


_SCORES = {
    "episode_return": _mean_return,
    "success": _success,
    "cost_saved": _cost_saved,
    "wins": _wins,
}
