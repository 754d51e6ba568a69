"""Scoring an agent on a number of episodes that is fixed in advance for each environment."""

import math
import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from puffer_train.backend import memory
from puffer_train.backend.devices import choose_device, selected
from puffer_train.backend.lockstep import Lockstep
from puffer_train.config import Config
from puffer_train.config.config import anchored
from puffer_train.core.device import Device
from puffer_train.core.environment import Environment, EnvOptions
from puffer_train.core.errors import RunError, UsageError
from puffer_train.core.notes import note
from puffer_train.core.results import Evaluation
from puffer_train.core.schema import TOTALS
from puffer_train.core.teams import find_team
from puffer_train.environments import is_native
from puffer_train.evaluation.intervals import mean_interval
from puffer_train.evaluation.player import Player
from puffer_train.evaluation.watching import check_outputs, watch
from puffer_train.learn.metrics import metric_key
from puffer_train.policy.teams import device_for_teams
from puffer_train.runs.saved import RunPath, TrainedPolicy, announce, open_run

if TYPE_CHECKING:
    import torch

MAX_STEPS = 20_000
_DEFAULT_EPISODES = {"native": 1024, "python": 100}
_MOST_AGENTS = {"native": 16_384, "python": 32, "simulator": 1024}
_SEED_SHIFT = 0x5EED << 32  # so that no usual training seed has played these episodes


def evaluate(
    agent: TrainedPolicy | RunPath,
    env: Any = None,
    *,
    episodes: int | None = None,
    max_steps: int = MAX_STEPS,
    greedy: bool = False,
    seed: int = 0,
    device: "str | torch.device" = "auto",
    engine: str = "auto",
    parameters: Mapping[str, Any] | None = None,
    video: str | os.PathLike[str] | None = None,
    render: str | None = None,
    team: str | int | None = None,
) -> Evaluation:
    """Play `agent` in `env`: a name, a callable or a ready environment; by default its own.

    `parameters` are [env] keys. `video` (.mp4 or .gif) and `render` ("terminal" or "window") show
    the first episode. With a `team`, only its agents' episodes are scored.
    """
    agent = agent if isinstance(agent, TrainedPolicy) else open_run(agent).load_policy()
    config = agent.config
    source = config.base.env_name if env is None else env
    if source is None:
        raise UsageError("The agent names no environment. Give one with env=.")
    if env is None:
        announce(source, agent.config_file)
    kind = "native" if is_native(source) else "python"
    if episodes is None:
        episodes = 1 if render else _DEFAULT_EPISODES[kind]
    check_numbers(episodes=(episodes, 1), max_steps=(max_steps, 1), seed=(seed, 0))
    check_outputs(video, render)
    video = video and Path(video).expanduser().absolute()  # an environment may change the folder
    on, keys = choose_device(device, native_game=kind == "native"), inherited_keys(agent, source)
    on = device_for_teams(bool(agent.weights.teams), device, on)
    keys |= parameters or {}
    watched, steps = bool(video or render), _room_for(max_steps)
    options = scoring_options(config, source, keys, episodes, max_steps, seed, on, watched)
    with selected(on), memory.explained(on, UsageError):
        if watched and kind == "native":  # the first world plays the same game alone, and sooner
            with closing(Player(agent, source, replace(options, agents=1), engine, greedy)) as one:
                watch(one.environment, one.collector, video, render, steps)
            options = replace(options, render=False)
        with closing(Player(agent, source, options, engine, greedy)) as player:
            if team is not None:
                teams = player.environment.teams
                player.seats = teams[find_team(teams, team)].seats
            if options.render:
                watch(player.environment, player.collector, video, render, steps)
            fields = score(player, max_steps, config)
    return Evaluation(**fields, engine=player.engine.name, device=str(on))


def scoring_options(
    config: Config,
    source: Any,
    parameters: Mapping[str, Any],
    episodes: int,
    max_steps: int,
    seed: int,
    device: Device,
    watched: bool,
) -> EnvOptions:
    """`config` is that of the agent's training."""
    kind = "native" if is_native(source) else "python"
    may_be_simulator = kind == "python" and device.type == "cuda"
    return EnvOptions(
        agents=_agents_for(episodes, kind),
        simulator_agents=_agents_for(episodes, "simulator") if may_be_simulator else None,
        seed=(seed + _SEED_SHIFT) % 2**63,
        device=device,
        parameters=parameters,
        max_episode_steps=min(max_steps, config.vec.max_episode_steps or max_steps),
        episodes=episodes,
        num_workers=0 if watched else config.vec.num_workers,
        render=watched,
        on_fault=config.vec.on_fault,
        summed_metrics=config.vec.summed_metrics,
    )


def score(player: Player, max_steps: int, config: Config) -> dict[str, Any]:
    """Play all of its episodes, and give the fields of an `Evaluation` that they decide."""
    scoring = _scoring(player, max_steps, config)
    while True:
        try:
            next(scoring)
        except StopIteration as end:
            return dict(end.value)


def score_together(
    agents: Sequence[tuple[TrainedPolicy, int]], episodes: int | None, greedy: bool, device: Device
) -> list[dict[str, Any] | Exception]:
    """As `evaluate` scores each agent from its seed. They are of runs that can share launches."""
    lockstep, outcomes = Lockstep(), dict[int, Any]()
    episodes = episodes or _DEFAULT_EPISODES["native"]

    def scoring(agent: TrainedPolicy, seed: int) -> Generator[None, None, dict[str, Any]]:
        config, source = agent.config, agent.config.base.env_name
        keys = inherited_keys(agent, source)
        options = scoring_options(config, source, keys, episodes, MAX_STEPS, seed, device, False)
        with closing(Player(agent, source, options, "fused", greedy, lockstep)) as player:
            return (yield from _scoring(player, MAX_STEPS, config))

    playing = {number: scoring(*given) for number, given in enumerate(agents)}
    with selected(device):
        while playing:
            for number in list(playing):
                try:
                    next(playing[number])
                except Exception as end:
                    outcomes[number] = end.value if isinstance(end, StopIteration) else end
                    del playing[number]
            lockstep.launch()
    return [outcomes[number] for number in range(len(agents))]


def _scoring(
    player: Player, max_steps: int, config: Config
) -> Generator[None, None, dict[str, Any]]:
    environment, time_limit = player.environment, config.vec.max_episode_steps or math.inf
    wanted = (environment.episode_quota or 1) * environment.num_agents
    if player.seats is not None:
        wanted = wanted // environment.agents_per_world * len(player.seats)
    totals = (yield from player.play(_room_for(max_steps))).tolist()
    fields = _results(environment, totals, count_unfinished=max_steps < time_limit)
    if missing := wanted - fields["episodes"]:
        note(f"{missing} episodes were not played, as some agents seldom or never take part.")
    return fields


def _room_for(max_steps: int) -> int:
    """The steps to allow an episode, with the rows that resets and waiting take."""
    return 2 * (max_steps + 1)


def check_numbers(**numbers: tuple[Any, int]) -> None:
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


def inherited_keys(agent: TrainedPolicy, source: Any) -> dict[str, Any]:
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


def _results(
    environment: Environment, totals: list[float], *, count_unfinished: bool
) -> dict[str, Any]:
    sums = dict(zip(TOTALS, totals, strict=False))
    count = round(sums["episodes"])
    if not count:
        raise RunError(f"No episode of {environment.name} came to an end.")
    mean = sums["episode_return"] / count
    deviation = math.sqrt(max(sums["episode_return_squared"] / count - mean * mean, 0.0))
    fields = {
        "episodes": count,
        "unfinished": round(sums["unfinished"]) if count_unfinished else 0,
        "episode_return": mean,
        "episode_return_std": deviation,
        "episode_return_ci95": mean_interval(mean, deviation, count),
        "episode_length": sums["episode_length"] / count,
    }
    own = environment.metric_sums(totals)
    return fields | {metric_key(name, own): total / n for name, (total, n) in own.items() if n}
