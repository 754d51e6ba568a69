"""How near self-play comes to the best play, as OpenSpiel judges it, and what a pool costs."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from puffer_train.agent import Agent
from puffer_train.bench import measuring
from puffer_train.cli import flags
from puffer_train.config import Config, load_config
from puffer_train.core.extras import require
from puffer_train.matches.match import RANDOM, match

POOL_SIZE, SIMULATIONS, GAMES_AGAINST_SEARCH = 16, 1000, 200
Figures = dict[str, Any]

show = measuring.show_over_seeds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"default: {', '.join(TASKS)}")
    measuring.add_seed_arguments(parser, 101)
    flags.accept_keys(parser)


def run(args: argparse.Namespace) -> dict[str, list[Any]]:
    for task in args.tasks:
        flags.check_name(task, TASKS, "task")
    _open_spiel()
    results: dict[str, list[Any]] = {}
    keys = flags.overrides_from(args)
    for task in args.tasks or TASKS:
        file, measure = TASKS[task]
        for seed in measuring.seeds_of(args):
            for name, value in measure(load_config(file, keys | {"base.seed": seed})).items():
                results.setdefault(f"{task}: {name}", []).append(value)
    return results


def exploitability(agent: Agent, name: str) -> float:
    """What a best reply wins from it in a hand, as the mean over both seats."""
    game = _open_spiel().load_game(name)
    from open_spiel.python import policy
    from open_spiel.python.algorithms import exploitability

    table = policy.TabularPolicy(game)
    for row, state in zip(table.action_probability_array, table.states, strict=True):
        seen = np.array(state.information_state_tensor(), np.float32)
        chances = agent.outputs(seen, mask=np.array(state.legal_actions_mask()))[0].probabilities
        assert chances is not None
        row[:] = chances / chances.sum(dtype=np.float64)
    return float(exploitability.exploitability(game, table))


def distance_from_thirds(agent: Agent) -> float:
    """The largest of any action's, after any last move of the opponent's and at the start."""
    chances = [agent.outputs(seen)[0].probabilities for seen in range(4)]
    return float(np.abs(np.array(chances) - 1 / 3).max())


def score_against_search(agent: Agent, games: int, seed: int) -> float:
    """Of its likeliest moves in Connect Four, from the empty board. A draw is a half."""
    spiel = _open_spiel()
    game, points = spiel.load_game("connect_four"), 0.0
    rollouts = spiel.RandomRolloutEvaluator(1, seed)
    search = spiel.MCTSBot(game, rollouts, 2.0, SIMULATIONS, 100, True, seed, False)
    for number in range(games):
        state, seat, memory = game.new_initial_state(), number % 2, None
        discs = np.zeros((2, 7, 6), np.float32)  # the agent's and the search's, by column
        while not state.is_terminal():
            if is_own := state.current_player() == seat:
                legal = np.array(state.legal_actions_mask())
                move, memory = agent.act(discs.ravel(), memory, greedy=True, mask=legal)
            else:
                move = search.step(state)
            discs[1 - is_own, move, int(discs[:, move].sum())] = 1
            state.apply_action(move)
        points += (state.returns()[seat] + 1) / 2
    return points / games


def _open_spiel() -> Any:
    return require("pyspiel", extra="benchmarks", purpose="This benchmark")


def _trained(judge: Callable[[Agent], Figures], config: Config) -> Figures:
    with measuring.bare_trainer(config) as trainer:
        summary, agent = trainer.run(), trainer.agent()
    return {"device": summary.device, "training, s": summary.seconds} | judge(agent)


def _poker(agent: Agent) -> Figures:
    return {"exploitability": exploitability(agent, str(agent.config.base.env_name))}


def _thirds(agent: Agent) -> Figures:
    return {"furthest from a third": distance_from_thirds(agent)}


def _connect_four(agent: Agent) -> Figures:
    seed = agent.config.base.seed
    result = match(agent, RANDOM, greedy=True, seed=seed, parameters={"opening_moves": 0})
    return {
        "won against random": result.wins / result.episodes,
        "score against the search": score_against_search(agent, GAMES_AGAINST_SEARCH, seed),
    }


def _pool_speed(config: Config) -> Figures:
    """The pool is full after a quarter of the run."""
    speeds = {
        size: measuring.steps_per_second(config.replace({"selfplay.pool_size": size}))
        for size in sorted((0, POOL_SIZE), reverse=config.base.seed % 2 == 1)
    }
    with_pool, without = speeds[POOL_SIZE], speeds[0]
    return {"steps/s without": without, "steps/s with": with_pool, "ratio": with_pool / without}


TASKS: dict[str, tuple[str, Callable[[Config], Figures]]] = {
    "kuhn": ("ocean/kuhn_poker.ini", functools.partial(_trained, _poker)),
    "leduc": ("ocean/leduc_poker.ini", functools.partial(_trained, _poker)),
    "rps": ("gym/rock_paper_scissors.ini", functools.partial(_trained, _thirds)),
    "connect4": ("ocean/connect4_selfplay.ini", functools.partial(_trained, _connect_four)),
    "pool": ("ocean/pong_selfplay.ini", _pool_speed),
}
