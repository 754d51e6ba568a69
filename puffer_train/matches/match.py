"""Which of two players is stronger."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

from puffer_train.agent import Agent
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note
from puffer_train.core.results import Result
from puffer_train.evaluation.scoring import check_numbers, inherited_keys
from puffer_train.games.naming import FORMS
from puffer_train.matches.arena import Arena, Contestant
from puffer_train.policy.teams import team_seed
from puffer_train.runs.saved import TrainedPolicy, announce, open_run

RANDOM = "random"
Z_95 = 1.959964
Given = TrainedPolicy | str | os.PathLike[str]


class MatchResult(Result):
    """From the first player's side."""

    episodes: int
    wins: int
    draws: int
    losses: int
    score: float  # a draw counts a half
    score_ci95: list[float]
    score_by_seat: list[float | None]  # on the first side, and on the second


def match(
    first: Given,
    second: Given,
    env: Any = None,
    *,
    episodes: int = 1000,
    greedy: bool = False,
    seed: int = 0,
    parameters: Mapping[str, Any] | None = None,
) -> MatchResult:
    """Each player is an agent, a run, a checkpoint or "random". They change sides after each game.

    The side with the higher return wins. `env` is by default the first trained player's.
    """
    with arena_for([first, second], env, parameters, episodes, seed) as (arena, players):
        return play_match(arena, players[0], players[1], episodes, greedy)


@contextmanager
def arena_for(
    given: Sequence[Given], env: Any, parameters: Mapping[str, Any] | None, episodes: int, seed: int
) -> Iterator[tuple[Arena, list[Contestant]]]:
    check_numbers(episodes=(episodes, 1), seed=(seed, 0))
    # Each has its own draws, or a policy would mirror its own moves.
    players = [contestant(x, n, (seed << 16) + n) for n, x in enumerate(given)]
    host = next((player.agents[0] for player in players if player.agents), None)
    source = env if env is not None else host and host.config.base.env_name
    if source is None:
        raise UsageError("No player names its game. Give it with --env, or in Python with env=.")
    keys, limit = {}, None
    if host:
        announce(host.config.base.env_name if env is None else None, host.config_file)
        keys, limit = inherited_keys(host, source), host.config.vec.max_episode_steps
    if forms := FORMS.get(str(source).removeprefix("puffer_")):  # which differ in their players
        keys[forms.key.name] = 2
    with closing(Arena(source, keys | dict(parameters or {}), limit, seed)) as arena:
        arena.require_two_sides()
        for player in players:
            arena.check(player)
        yield arena, players


def contestant(given: Given, number: int, seed: int) -> Contestant:
    if isinstance(given, str) and given == RANDOM:
        return Contestant(RANDOM)
    if isinstance(given, TrainedPolicy):
        name, trained = f"Player {number + 1}", given
    elif isinstance(given, str | os.PathLike):
        name, trained = os.fspath(given), open_run(given).load_policy()
    else:
        raise UsageError(f'A player is an agent, a run or "random", not {given!r:.60}.')
    agents = []
    for side, weights in enumerate(trained.weights.each):
        agents.append(Agent(weights, weights.spaces, trained.config, team_seed(seed, side)))
        agents[-1].config_file = trained.config_file
    return Contestant(name, tuple(agents))


def play_match(
    arena: Arena, first: Contestant, second: Contestant, episodes: int, greedy: bool
) -> MatchResult:
    points, games = [], set()
    for episode in range(episodes):
        is_first = episode % 2 == 0
        players = (first, second) if is_first else (second, first)
        returns, moves = arena.episode(arena.seats(players, greedy))
        lead = arena.lead(returns)
        points.append(0.5 if lead == 0 else float((lead > 0) == is_first))
        games.add((is_first, lead, moves))
    if len(games) <= 2 < episodes:
        note(
            f"{first.name} and {second.name} played the same games again and again, so their "
            f"result rests on {len(games)}, whatever its interval says."
        )
    score, seats = sum(points) / episodes, (points[::2], points[1::2])
    return MatchResult(
        episodes=episodes,
        wins=points.count(1),
        draws=points.count(0.5),
        losses=points.count(0),
        score=score,
        score_ci95=score_interval(score, episodes),
        score_by_seat=[sum(own) / len(own) if own else None for own in seats],
    )


def score_interval(score: float, games: int) -> list[float]:
    """Wilson's. Draws vary less than wins and losses do, so with many it is on the wide side."""
    pull = Z_95**2 / games
    half = math.sqrt(pull * score * (1 - score) + pull**2 / 4)
    return [min(max((score + pull / 2 + end) / (1 + pull), 0.0), 1.0) for end in (-half, half)]
