"""`puffer check` for an Ocean game."""

import hashlib
import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np

from puffer_train.check import CheckReport, sanitizers
from puffer_train.config.ocean import env_keys
from puffer_train.core.device import CPU
from puffer_train.core.environment import EnvOptions
from puffer_train.core.errors import RunError, UsageError
from puffer_train.core.ocean import OceanFolder
from puffer_train.games.library import CompilerError
from puffer_train.games.ocean.environment import OceanEnvironment
from puffer_train.games.ocean.library import building, numbers_in, text_of
from puffer_train.games.worlds import choose_randomly

_AGENTS, _REPEATED_STEPS = 16, 200


def check_ocean(name: str, parameters: Mapping[str, Any], steps: int, seed: int) -> CheckReport:
    folder = OceanFolder.at(name)
    report = CheckReport(folder.name, {"kind": f"Ocean {folder.version}"})
    # In a process of its own: a game that corrupts memory must not run in this one.
    if _check_memory(report, folder, env_keys(folder) | dict(parameters), steps, seed):
        try:
            _check_play(report, name, parameters, steps, seed)
        except RunError as error:
            report.error("values", str(error), "Give only finite numbers, and never call exit.")
    return report


def _check_memory(
    report: CheckReport, folder: OceanFolder, keys: Mapping[str, Any], steps: int, seed: int
) -> bool:
    own, seconds = (
        ("runtime.cpp", "drawing.cpp", "sanitized_play.cpp"),
        sanitizers.seconds_for(steps),
    )
    words = [folder.root, seed % 2**64, steps, seconds, _AGENTS]
    for key, value in keys.items():
        words += [key, text_of(value), " ".join(map(repr, numbers_in(value)))]
    with building(folder) as build:
        try:
            program = build.link(("-O0", "-g1", "-fsanitize=address"), own)
        except CompilerError:
            program = build.link(("-O0", "-g1"), own)
            sanitizers.warn_of_none(report)
        failure = sanitizers.failure_of([*map(str, [program, *words])], seconds, folder=folder.root)
    if failure:
        fix = (
            "Keep every index within its array, and a world's rows within OBS_SIZE and num_agents."
        )
        report.error("memory", f"random play failed: {failure}", fix)
    return not failure


def _check_play(
    report: CheckReport, name: str, parameters: Mapping[str, Any], steps: int, seed: int
) -> None:
    def opened(seed: int) -> "closing[OceanEnvironment]":
        return closing(OceanEnvironment(name, EnvOptions(_AGENTS, seed, CPU, parameters)))

    def digest(seed: int) -> bytes:
        with opened(seed) as other:
            return _play(other, min(steps, _REPEATED_STEPS))[0]

    with opened(seed) as game:
        _, paid, seconds = _play(game, steps)
        totals = game.totals.sum(0).tolist()
        report.facts |= {
            "observations": str(game.spaces.observation_space),
            "actions": str(game.spaces.action_space),
            "masks": game.spaces.layout.masked,
            "agents": game.agents_per_world,
            "episodes": round(totals[0]),
            **{key: total / n for key, (total, n) in game.metric_sums(totals).items() if n},
            "steps_per_second": steps * game.num_agents / seconds,
        }
        try:
            game.frame()
        except UsageError as error:
            report.warning("drawing", str(error), "It trains all the same.")
    if not totals[0]:
        fix = "Set terminals, or vec.max_episode_steps. Else go by its own log's metrics."
        report.warning("episodes", f"no episode ended in {steps} steps of random play", fix)
    if not paid:
        fix = "Reward progress too, or begin easier."
        report.warning("rewards", f"nothing was paid in {steps} steps of random play", fix)
    if (first := digest(seed)) != digest(seed):
        fix = "For runs that repeat, draw only from `rng` or `rand`, and never seed with the time."
        report.warning("seeding", "the same seed gave another game", fix)
    elif first == digest(seed + 1):
        report.warning("seeding", "every seed gives the same game", "Draw from `rng` with rand_r.")


def _play(game: OceanEnvironment, steps: int) -> tuple[bytes, bool, float]:
    """A digest of all that was seen, whether anything was paid, and the steps' seconds."""
    layout, random, seen = game.spaces.layout, np.random.default_rng(0), hashlib.sha256()
    actions, paid, seconds = np.zeros((game.num_agents, layout.action_size), np.float32), False, 0.0
    for _ in range(steps):
        choose_randomly(actions, game.observed.masks, layout, random)
        began = time.perf_counter()
        game.step(actions)
        seconds += time.perf_counter() - began
        game.raise_fault()
        seen.update(game.observed.features)
        paid |= bool(game.rewards.any())
    return seen.digest(), paid, seconds
