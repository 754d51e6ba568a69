"""Greedy scores on Python environments, with the defaults and with the bundled configs."""

import argparse
import statistics
from typing import TYPE_CHECKING, Any

from puffer_train.bench.gym_tasks import (
    TASKS,
    Task,
    add_task_arguments,
    chosen_tasks,
    cpu_seconds,
    seeds_of,
    spread,
)
from puffer_train.cli import flags
from puffer_train.config import Config, load_config
from puffer_train.core import paths
from puffer_train.core.notes import note
from puffer_train.environments.recipe import find_factory
from puffer_train.report.text import count

if TYPE_CHECKING:
    from puffer_train.agent import Agent

EPISODES = 100
GAMES = 400  # against a random player, half of them moving first


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_task_arguments(parser, list(TASKS))
    parser.add_argument("--only", choices=("defaults", "bundled"), help="run one of the two")
    flags.accept_keys(parser)


def run(args: argparse.Namespace) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for name in chosen_tasks(args, list(TASKS)):
        task, file = TASKS[name], paths.CONFIGS / "gym" / f"{name}.ini"
        configs = {"defaults": Config().replace({"base.env_name": task.env})}
        if file.is_file():
            configs["bundled"] = load_config(file)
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
            task = TASKS[name]
            target = task.with_defaults if kind == "defaults" else task.with_bundled
            seconds = statistics.median(run["cpu_seconds"] for run in runs)
            print(
                f"{name:16}{kind:9}{task.score} {spread([run['score'] for run in runs])}, target "
                f"{target}; {count(runs[0]['steps'])} steps, {seconds:.0f} CPU s"
            )


def train_and_score(task: Task, config: Config) -> dict[str, Any]:
    import puffer_train as pt

    with pt.Trainer(config, reporters=[], run_folder=False) as trainer:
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


def _mean_return(agent: "Agent", task: Task) -> float:
    import puffer_train as pt

    return pt.evaluate(agent, episodes=EPISODES, greedy=True).episode_return


def _success(agent: "Agent", task: Task) -> float:
    """MiniGrid pays only for success."""
    import gymnasium

    import puffer_train as pt

    def make() -> Any:
        env = find_factory(task.env)()
        return gymnasium.wrappers.TransformReward(env, lambda reward: float(float(reward) > 0))

    return pt.evaluate(agent, make, episodes=EPISODES, greedy=True).episode_return


def _cost_saved(agent: "Agent", task: Task) -> float:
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


def _wins(agent: "Agent", task: Task) -> float:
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
