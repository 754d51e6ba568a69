"""Tests a native game against its contract: the native half of `puffer check`."""

import hashlib
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from puffer_train.backend import nvrtc
from puffer_train.check import CheckReport, sanitizers
from puffer_train.core import paths
from puffer_train.core.errors import UsageError
from puffer_train.games.game import CompiledGame, bad_number
from puffer_train.games.interface import FIRST_METRIC, NO_FAULT, read_fault
from puffer_train.games.library import compiler_output, link_flags, run_compiler
from puffer_train.games.naming import is_python_game, load_game
from puffer_train.games.worlds import Worlds

_WORLDS, _MOST_BYTES = 16, 2**28
_UNWRITTEN = 0x7FC5A5A5  # kUnwritten in csrc/game/guard.cpp
_SANITIZERS = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
# Plain `bounds` lets an array at the end of a struct run over. Only GCC has the strict kind.
_ATTEMPTS = ((*_SANITIZERS, "-fsanitize=bounds-strict"), _SANITIZERS)


class GameCheck:
    """Keeps the first finding of each kind."""

    def __init__(self, game: CompiledGame) -> None:
        self.game, self.report = game, CheckReport(game.name)
        self.report.facts |= {
            "kind": "native",
            "observations": str(game.spaces.observation_space),
            "actions": str(game.spaces.action_space),
            "masks": game.layout.masked,
            "agents": game.agents,
            "world_bytes": game.interface.world_bytes,
        }

    def error(self, topic: str, problem: str, fix: str) -> None:
        if all(fix != known.fix for known in self.report.findings):
            self.report.error(topic, problem, fix)


def check_native(name: Any, parameters: Mapping[str, Any], steps: int, seed: int) -> CheckReport:
    """Plays `steps` steps in each of 16 worlds, or fewer if they are very large."""
    check = GameCheck(load_game(name, parameters))
    if pointer := check.game.library.pointer:
        check.error(
            "memory",
            f"the state holds a pointer, `{pointer}`, which goes stale when a world is copied, as "
            "in a resume or on a GPU",
            "Keep an index in its place, and read tables through `Parameters`.",
        )
        return check.report
    seconds = sanitizers.seconds_for(steps)
    if is_python_game(name):
        from puffer_train.check.both_ways import BothWays

        survives = BothWays(check.game, check.report, seed).play(steps, seconds)  # type: ignore[arg-type]
    else:
        survives = _check_memory(check, seed, steps, seconds)
    if survives:
        check_play(check, seed, steps)
        if not check.game.interface.host_only:
            _check_gpu_build(check)
    return check.report


def _check_memory(check: GameCheck, seed: int, steps: int, seconds: int) -> bool:
    """In a process of its own: a game that corrupts memory must not run in this one."""
    verdict = play_sanitized(check.game, seed, steps * _WORLDS, seconds)
    if not verdict.sanitized:
        sanitizers.warn_of_none(check.report)
    if verdict.failure:
        check.error(
            "memory",
            f"random play failed: {verdict.failure}",
            "Keep every index within its array and no address in the state, write no more than "
            "spec.features numbers in `observe` and one flag a choice in `mask`, and let every "
            "loop end.",
        )
    return not verdict.failure


def check_play(check: GameCheck, seed: int, steps: int) -> None:
    """The part that plays in this process."""
    worlds = Worlds(check.game, check.game.worlds_within(_MOST_BYTES, _WORLDS))
    worlds.check_metric_names()
    for step in _play(worlds, seed, steps):
        _check_observations(check, worlds, step)
        _check_fault(check, worlds)
    _check_totals(check, worlds, steps)
    _check_seeding(check, seed, min(steps, 200))
    if check.game.interface.drawn:
        try:
            check.game.frame(worlds.state[0])
        except UsageError as error:
            check.error("drawing", "`draw` gives no picture", str(error))
    check.report.facts["steps_per_second"] = _speed(check.game, seed)


def _play(worlds: Worlds, seed: int, steps: int) -> Iterator[int]:
    """Stops at every observation. World 0 acts the same however many worlds there are."""
    for step in range(steps + 1):
        worlds.features.view(np.uint32)[:] = _UNWRITTEN
        if step:
            worlds.choose_randomly(np.random.default_rng(step))
            worlds.step()
        else:
            worlds.start(seed)
        yield step


def _check_observations(check: GameCheck, worlds: Worlds, step: int) -> None:
    features, spec = worlds.features, check.game.spec
    unwritten, finite = features.view(np.uint32) == _UNWRITTEN, np.isfinite(features)
    seeing = (worlds.valid | worlds.terminated | worlds.truncated)[:, None]
    outside = seeing & finite & ((features < spec.low) | (features > spec.high))
    outside[:, spec.features :] = False
    largest = max(x.max(initial=0) for x in (features[:, spec.features :], worlds.pixels))
    if largest > spec.byte_high:
        problem = f"a byte is {largest:g}, above {spec.byte_high}, at step {step}"
        check.error("values", problem, "Clamp it, or raise spec.byte_high.")
    kinds = (
        (unwritten, "is left unwritten", "Have `observe` write every feature, zeros too."),
        (~finite & ~unwritten, "is {}", "Look for a division by 0, or a state that diverges."),
        (
            outside,
            f"is {{:g}}, outside {spec.low:g} to {spec.high:g},",
            "Clamp it, or widen spec.low and spec.high.",
        ),
    )
    for wrong, problem, fix in kinds:
        if wrong.any():
            agent, index = np.argwhere(wrong)[0]
            value = features[agent, index].item()
            check.error("values", f"feature {index} {problem.format(value)} at step {step}", fix)


def _check_fault(check: GameCheck, worlds: Worlds) -> None:
    step, kind, index = read_fault(worlds.fault.item())
    worlds.fault[:] = NO_FAULT
    if kind != "unwritten" and (mistake := check.game.row_mistake(kind, index)):
        check.error("memory", f"{mistake[0]}, at step {step}", mistake[1])
    elif kind == "raised":
        problem = f"{check.game.raised_at(index)}, at step {step}"
        check.error("exceptions", problem, "Mend that line, or what leads there.")
    elif kind == "reward":
        check.error(
            "rewards", f"a reward is not finite at step {step}", "Mend what `step.reward` is given."
        )
    elif kind == "report":
        check.error(
            "metrics",
            f"`report` adds other names at step {step} than it did at first, so they are mixed up",
            'Add every name on every call, in one order: report.add("won", won), with no `if`.',
        )
    elif kind in ("mover", "respawn"):
        problem = f"it gives {bad_number(kind, index)} at step {step}"
        fixes = {"mover": "Set `mover` to an agent that is alive.", "respawn": "Raise `version`."}
        check.error("agents", problem, fixes[kind])
    elif kind == "mask":
        check.error(
            "masks",
            f"the mask of head {index} has no legal action at step {step}",
            "End the episode when no move is left, or add a pass that is always legal.",
        )


def _check_totals(check: GameCheck, worlds: Worlds, steps: int) -> None:
    totals = worlds.totals.sum(0).tolist()
    episodes, returns, squares, lengths = totals[:4]
    check.report.facts["episodes"] = int(episodes)
    if not episodes:
        check.report.warning(
            "episodes",
            f"no episode ended in {steps} steps of random play",
            "Call step.end() or set spec.time_limit, or no returns will be reported.",
        )
        return
    check.report.facts |= {
        "episode_return": returns / episodes,
        "episode_length": lengths / episodes,
    }
    if not squares:
        check.report.warning(
            "rewards",
            "every episode of random play had a return of 0",
            "Pay for progress, or start some episodes near the goal, so that learning can begin.",
        )
    for name, total in zip(check.game.metric_names, totals[FIRST_METRIC:], strict=False):
        if not np.isfinite(total):
            check.error(
                "values",
                f"the metric {name} is not finite",
                "Look for a division by 0 in `report`.",
            )


def _history(game: CompiledGame, count: int, seed: int, steps: int) -> bytes:
    """A digest of all that world 0 shows and pays."""
    worlds, digest = Worlds(game, count), hashlib.sha256()
    for _ in _play(worlds, seed, steps):
        for array in (worlds.features, worlds.pixels, worlds.masks, worlds.rewards, worlds.valid):
            digest.update(array[: game.agents].tobytes())
    return digest.digest()


def _check_seeding(check: GameCheck, seed: int, steps: int) -> None:
    first = _history(check.game, 1, seed, steps)
    if any(_history(check.game, count, seed, steps) != first for count in (1, 3)):
        check.error(
            "seeding",
            "the same seed and actions do not give the same game",
            "Draw only from the puffer::Random that you are given, keep all state in struct Game "
            "(no static or global variables), and initialise local variables.",
        )
    elif all(_history(check.game, 1, seed + more, steps) == first for more in range(1, 9)):
        check.report.warning(
            "seeding",
            "every seed gives the same game",
            "If that is not meant, draw the start from `random` in `reset`.",
        )


def _check_gpu_build(check: GameCheck) -> None:
    source = nvrtc.Source.of("game.cu", check.game.kernel_constants | {"PT_STAGED": 0})
    try:
        nvrtc.compiled(source, 80)
    except UsageError as error:
        if lines := [line for line in str(error).splitlines() if re.search(r"\): .*error", line)]:
            check.report.warning(
                "gpu",
                f"it does not compile for a GPU: {lines[0]}",
                "Use no system headers: puffer:: has the maths. It still trains with --device cpu.",
            )
        else:
            check.report.facts["gpu_build"] = "not tried, as NVRTC is not installed"
    else:
        check.report.facts["gpu_build"] = "compiles"


def _speed(game: CompiledGame, seed: int) -> float:
    """Agents' steps a second, on one thread."""
    worlds = Worlds(game, game.worlds_within(_MOST_BYTES, 256))
    random, seconds, steps = np.random.default_rng(0), 0.0, 0
    worlds.start(seed)
    while steps < 50 and seconds < 1:
        worlds.choose_randomly(random)
        began = time.perf_counter()
        worlds.step()
        seconds, steps = seconds + time.perf_counter() - began, steps + 1
    return steps * len(worlds.rewards) / seconds


@dataclass(frozen=True)
class Verdict:
    sanitized: bool  # false where the compiler has no sanitisers: then only a crash is seen
    failure: str | None


def play_sanitized(game: CompiledGame, seed: int, steps: int, seconds: int) -> Verdict:
    """Plays in a process of its own, under the sanitisers, until the steps or seconds are spent."""
    numbers = (seed % 2**64, steps, seconds)
    blocks = [game.setup.tobytes(), *(np.uint64(number).tobytes() for number in numbers)]
    for key, table in game.arrays.items():
        blocks += [np.int64(game.parameters[key].offset).tobytes(), table.tobytes()]
    header = game.library.header
    with tempfile.TemporaryDirectory(prefix="puffer-check-") as folder:
        program = str(Path(folder, "play"))
        build = (
            "-O0",
            "-g1",
            str(paths.SOURCES / "game" / "sanitized_play.cpp"),
            "-o",
            program,
            *link_flags(header),
        )
        sanitized = any(run_compiler(header, *build, *x).returncode == 0 for x in _ATTEMPTS)
        if not sanitized:
            compiler_output(header, *build)
        given = b"".join(np.int64(len(block)).tobytes() + block for block in blocks)
        return Verdict(sanitized, sanitizers.failure_of([program], seconds, given))
