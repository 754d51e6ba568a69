"""The native games alone: steps a second, the scores of scripts, and Breakout's calibration."""

import argparse
from typing import Any

import gymnasium
import torch

from puffer_train.backend import arrays, cpu, graphs
from puffer_train.backend.devices import choose_device
from puffer_train.bench import players
from puffer_train.bench.measuring import calls_a_second, spread, spread_text
from puffer_train.cli import flags
from puffer_train.core.device import CPU, Device
from puffer_train.core.environment import EnvOptions
from puffer_train.environments import bundled_names
from puffer_train.games.environment import NativeEnvironment
from puffer_train.games.naming import load_game
from puffer_train.report.text import count, rounded

# (player, frameskip, score, frames): the means of PufferLib 4.0's own Breakout.
CALIBRATION = (
    ("stay", 4, 0, 462),
    ("stay", 3, 0, 462),
    ("random", 4, 0.80, 557),
    ("random", 3, 0.59, 528),
    ("tracker 0.3", 4, 111, 3630),
    ("tracker 0.3", 3, 228, 5230),
    ("tracker 0.1", 4, 423, 8960),
    ("tracker 0.02", 4, 736, 15090),
)
_AGENTS = {"cpu": 4096, "cuda": 65_536}
_SEEDS, _STEPS = 5, 32
_TIMED_SECONDS = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("games", nargs="*", metavar="GAME", help="default: all bundled games")
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), help="default: one CPU core, and a GPU if there is one"
    )
    parser.add_argument(
        "--scores", action="store_true", help="instead of speeds, what scripted players score"
    )
    parser.add_argument(
        "--calibrate",
        type=flags.count,
        nargs="?",
        const=20_000,
        metavar="GAMES",
        help="instead of speeds, Breakout's means over so many games (20,000) beside PufferLib's",
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    devices = [choose_device(args.device or "auto")]
    if not args.device and devices[0].type == "cuda":
        devices.insert(0, CPU)
    games = args.games or [x for x in bundled_names() if not load_game(x, {}).interface.host_only]
    if args.calibrate:
        rows = [calibrate(row, args.calibrate, d) for d in devices for row in CALIBRATION]
        return {"calibration": rows}
    if args.scores:
        return {"scores": [row for game in games for row in _scores(game, devices[-1])]}
    threads = torch.get_num_threads()
    cpu.set_threads(1)
    try:
        speeds = {game: {d.type: _speed(game, d) for d in devices} for game in games}
        if "cartpole" in speeds and devices[0].type == "cpu":
            speeds["gym:CartPole-v1"] = {"cpu": _gymnasium_speed()}
    finally:
        cpu.set_threads(threads)
    return {"sps": speeds, "agents": {d.type: _AGENTS[d.type] for d in devices}}


def show(result: dict[str, Any]) -> None:
    for row in result.get("calibration", []):
        means = (
            f"{key} {rounded(row[key]):>6} (PufferLib {row['pufferlib'][key]:>5})"
            for key in ("score", "frames")
        )
        title = f"{row['device']:5}{row['player']:13}frameskip {row['frameskip']}"
        noise = row["score_standard_error"] / (row["score"] or 1)
        print(title, *means, f"off by {row['error']:.1%} (standard error {noise:.1%})", sep="  ")
    for row in result.get("scores", []):
        means = (f"{key} {rounded(value)}" for key, value in row["means"].items())
        print(f"{row['game']:24}{row['player']:19}", ", ".join(means))
    for game, speeds in result.get("sps", {}).items():
        cells = (f"{on} {spread_text([*s.values()], count)} steps/s" for on, s in speeds.items())
        print(f"{game:24}" + "".join(f"{cell:40}" for cell in cells).rstrip())
    if "gym:CartPole-v1" in (speeds := result.get("sps", {})):
        ours, theirs = (speeds[key]["cpu"]["median"] for key in ("cartpole", "gym:CartPole-v1"))
        print(f"On one core, cartpole is {ours / theirs:.0f} times as fast as Gymnasium's.")


def calibrate(row: tuple[str, int, float, float], games: int, device: Device) -> Any:
    """One row of CALIBRATION, played."""
    name, frameskip, score, frames = row
    simple = {"stay": players.idle_player, "random": players.random_player}.get(name)
    player = simple or players.breakout_tracker(float(name.split()[1]))
    means = players.first_episodes("breakout", player, games, device, {"frameskip": frameskip})
    expected = {"score": score, "frames": frames}
    errors = [abs(means[key] - value) / (value or 1) for key, value in expected.items()]
    played = {"device": device.type, "player": name, "frameskip": frameskip, "games": games}
    found = {key: means[key] for key in expected}
    variance = max(means["episode_return_squared"] - means["episode_return"] ** 2, 0)
    found["score_standard_error"] = (variance / games) ** 0.5
    return played | found | {"pufferlib": expected, "error": max(errors)}


def _scores(game: str, device: Device) -> list[dict[str, Any]]:
    scripts: dict[str, players.Player] = {"random": players.random_player}
    if game == "forage":
        for energy in (1, 0.75, 0.5, 0.25):
            name = "greedy, walking" if energy == 1 else f"greedy, run > {energy}"
            scripts[name] = players.greedy_forager(energy)
    rows = []
    for name, player in scripts.items():
        means = players.first_episodes(game, player, 4096, device, max_steps=20_000)
        hidden = ("episodes", "episode_return_squared", "unfinished")
        shown = {key: value for key, value in means.items() if key not in hidden}
        rows.append({"game": game, "player": name, "means": shown})
    return rows


def _speed(game: str, device: Device) -> dict[str, float]:
    """Agents' steps a second under random actions, with observations, masks and resets."""
    rates = []
    for seed in range(_SEEDS):
        environment = players.open_copyable(
            game, EnvOptions(_AGENTS[device.type], seed, device, {})
        )
        random = torch.Generator(device).manual_seed(seed)
        for _ in range(4 * _STEPS):  # into the thick of the episodes
            environment.step(players.random_player(environment, random))
        rates.append(_replay_rate(environment, random))
    return spread(rates)


def _replay_rate(environment: NativeEnvironment, random: torch.Generator) -> float:
    """The actions are recorded first, so that they are legal and choosing them is not timed."""
    start, actions = arrays.clone(environment.worlds), []
    for _ in range(_STEPS):
        actions.append(players.random_player(environment, random))
        environment.step(actions[-1])

    def replay() -> None:
        arrays.copy(environment.worlds, start)
        for rows in actions:
            environment.step(rows)

    play = graphs.capture(replay) if environment.device.type == "cuda" else replay

    def play_and_wait() -> None:
        play()
        environment.raise_fault()

    return _STEPS * environment.num_agents * calls_a_second(play_and_wait, _TIMED_SECONDS)


def _gymnasium_speed() -> dict[str, float]:
    environment, rates = gymnasium.make("CartPole-v1"), []
    environment.action_space.seed(0)
    actions = [int(environment.action_space.sample()) for _ in range(1000)]

    def play() -> None:
        for action in actions:
            if any(environment.step(action)[2:4]):
                environment.reset()

    for seed in range(_SEEDS):
        environment.reset(seed=seed)
        rates.append(len(actions) * calls_a_second(play, _TIMED_SECONDS))
    return spread(rates)
