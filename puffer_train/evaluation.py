"""Scoring an agent on a number of episodes that is fixed in advance for each environment."""

import math
import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from puffer_train.agent import Agent, load_agent
from puffer_train.confidence import mean_interval
from puffer_train.config.locations import anchored
from puffer_train.devices import choose_device, selected
from puffer_train.environments.base import TOTALS, Environment, Opening, figure_sums
from puffer_train.errors import RunError, UsageError
from puffer_train.learning.metrics import figure_key
from puffer_train.notes import note
from puffer_train.playing import Player
from puffer_train.results import Evaluation
from puffer_train.run import memory
from puffer_train.run.assembly import is_native
from puffer_train.run.saved_run import RunPath
from puffer_train.watching import check_outputs, watch

MAX_STEPS = 20_000
_DEFAULT_EPISODES = {"native": 1024, "python": 100}
_MOST_AGENTS = {"native": 16_384, "python": 32}
_SEED_SHIFT = 0x5EED << 32  # so that no usual training seed has played these episodes


def evaluate(
    agent: Agent | RunPath,
    env: Any = None,
    *,
    episodes: int | None = None,
    max_steps: int = MAX_STEPS,
    greedy: bool = False,
    seed: int = 0,
    device: str | torch.device = "auto",
    engine: str = "auto",
    parameters: Mapping[str, Any] | None = None,
    video: str | os.PathLike[str] | None = None,
    render: str | None = None,
) -> Evaluation:
    """Play `agent` in `env`: a name, a callable or a ready environment; by default its own.

    `parameters` are [env] keys. `video` (.mp4 or .gif) and `render` ("terminal" or "window") show
    the first episode.
    """
    agent = agent if isinstance(agent, Agent) else load_agent(agent)
    config = agent.config
    source = config.base.env_name if env is None else env
    if source is None:
        raise UsageError("The agent names no environment. Give one with env=.")
    kind = "native" if is_native(source) else "python"
    if episodes is None:
        episodes = 1 if render else _DEFAULT_EPISODES[kind]
    _check_numbers(episodes=(episodes, 1), max_steps=(max_steps, 1), seed=(seed, 0))
    check_outputs(video, render)
    watched = bool(video or render)
    time_limit = config.vec.max_episode_steps or math.inf
    agents = _agents_for(episodes, kind)
    opening = Opening(
        agents=agents,
        seed=(seed + _SEED_SHIFT) % 2**63,
        device=choose_device(device),
        parameters=_inherited(agent, source) | dict(parameters or {}),
        max_episode_steps=int(min(max_steps, time_limit)),
        episode_quota=-(-episodes // agents),
        num_threads=config.vec.num_threads,
        num_workers=0 if watched else config.vec.num_workers,
        render=watched and kind == "python",
        on_fault=config.vec.on_fault,
    )
    steps = 2 * (max_steps + 1)  # for an episode, with room for rows that resets and waiting take
    with selected(opening.device), memory.explained(opening.device, UsageError):
        if watched and kind == "native":  # the first world plays the same game alone, and sooner
            first_world = replace(opening, agents=1, render=True)
            with closing(Player(agent, source, first_world, engine, greedy)) as player:
                watch(player.environment, player.collector, video, render, steps)
        with closing(Player(agent, source, opening, engine, greedy)) as player:
            environment = player.environment
            quota = -(-episodes // environment.num_agents)
            if kind == "python":  # a ready environment has its own number of agents
                environment.episode_quota = quota  # type: ignore[attr-defined]
            if opening.render:
                watch(environment, player.collector, video, render, steps)
            totals = player.play(quota, quota * steps)
            fields = _figures(environment, totals.tolist(), count_cut_off=max_steps < time_limit)
    if missing := quota * environment.num_agents - fields["episodes"]:
        note(f"{missing} episodes were not played, as some agents seldom or never take part.")
    return Evaluation(**fields, engine=player.engine.name, device=str(opening.device))


def _check_numbers(**numbers: tuple[Any, int]) -> None:
    for name, (value, least) in numbers.items():
        if not (hasattr(value, "__index__") and least <= value < 2**31):
            raise UsageError(f"{name} must be a whole number from {least} to 2^31, not {value!r}.")


def _agents_for(episodes: int, kind: str) -> int:
    """Every agent plays equally many episodes, so take a divisor unless that is far slower."""
    most = _MOST_AGENTS[kind]
    divisor = next(count for count in range(min(episodes, most), 0, -1) if episodes % count == 0)
    if episodes // divisor <= 256 and (kind == "python" or divisor >= min(episodes, 256)):
        return divisor
    return -(-episodes // -(-episodes // most))


def _inherited(agent: Agent, source: Any) -> dict[str, Any]:
    """The [env] keys of training, unless they belong to another environment."""
    own = agent.config.base.env_name
    if own is None or (isinstance(source, str) and _same(own, source)):
        return dict(agent.config.env)
    if agent.config.env:
        note(f"The [env] keys of {own} are not passed to another environment.")
    return {}


def _same(own: str, name: str) -> bool:
    return own.removeprefix("puffer_") == anchored("base.env_name", name, None).removeprefix(
        "puffer_"
    )


def _figures(
    environment: Environment, totals: list[float], *, count_cut_off: bool
) -> dict[str, Any]:
    sums = dict(zip(TOTALS, totals, strict=False))
    count = round(sums["episodes"])
    if not count:
        raise RunError(f"No episode of {environment.name} came to an end.")
    mean = sums["episode_return"] / count
    deviation = math.sqrt(max(sums["episode_return_squared"] / count - mean * mean, 0.0))
    fields = {
        "episodes": count,
        "unfinished": round(sums["cut_off"]) if count_cut_off else 0,
        "episode_return": mean,
        "episode_return_std": deviation,
        "episode_return_ci95": mean_interval(mean, deviation, count),
        "episode_length": sums["episode_length"] / count,
    }
    own = figure_sums(environment, totals)
    return fields | {figure_key(name): total / n for name, (total, n) in own.items() if n}
