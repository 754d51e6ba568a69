"""Plays a game in Python compiled and uncompiled, side by side, and finds where the two part."""

import contextlib
import linecache
import math
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from puffer_train.check import CheckReport
from puffer_train.core.errors import PufferError
from puffer_train.games import interface as c
from puffer_train.games.interpreter import InterpretedGame, InterpretedWorlds, World
from puffer_train.games.language.contract import Random
from puffer_train.games.language.fields import (
    FLOAT,
    ArrayKind,
    Kind,
    RecordKind,
    TupleKind,
    items_of,
)
from puffer_train.games.translated import TranslatedGame
from puffer_train.games.worlds import Worlds

_WORLDS, _MOST_BYTES = 16, 2**20
_TOLERANCE = 1e-3  # of a float within one step, as a share of 1 plus its size
_DRIFT = 2e-6  # likewise: beyond it, Python goes on from the compiled world's floats
_NUDGES = (1, 1 + 2**-22, 1 - 2**-22, 1 + 2**-18, 1 - 2**-18)  # what 32 bits may lose in a step
PATIENCE_SECONDS = 10.0  # for one step of all worlds


class Difference(NamedTuple):
    what: str
    python: Any
    compiled: Any
    is_drift: bool = False  # of a float, and within the tolerance

    def __str__(self) -> str:
        return f"{self.what} is {self.python!r:.80} in Python and {self.compiled!r:.80} compiled"


class _Impatience(BaseException):
    """No `except Exception` of the game's catches it."""


class BothWays:
    def __init__(self, game: TranslatedGame, report: CheckReport, seed: int) -> None:
        self.game, self.report, self.seed = game, report, seed
        count = game.worlds_within(_MOST_BYTES, _WORLDS)
        self.compiled = Worlds(game, count)
        self.python = InterpretedWorlds(InterpretedGame(game.definition), count)
        self.step, self._before = 0, self.compiled.state.copy()
        self._head = np.dtype(c.world_head(game.agents))
        self._has_floats = _holds_floats(game.definition.state)

    def play(self, steps: int, seconds: float) -> bool:
        """Whether they agree, in random play until the steps or the seconds are spent."""
        deadline = time.monotonic() + seconds
        try:
            for self.step in range(steps + 1):
                self._take_step()
                if not self._agree():
                    return False
                self.report.facts["steps_played_both_ways"] = self.step
                if time.monotonic() > deadline:
                    break
            if self.game.drawn:
                with contextlib.suppress(PufferError):  # a picture is checked with the rest
                    self.game.frame(self.compiled.state[0])
        except (Exception, _Impatience) as error:
            if not (place := _place(error)):
                raise
            if isinstance(error, _Impatience):
                problem = f"step {self.step} took more than {PATIENCE_SECONDS:g} s, at {place}"
                self.report.error("loops", problem, "Let every loop end.")
            else:
                problem = f"{type(error).__name__}: {error}, at step {self.step}, at {place}"
                fix = "Keep every index within its array." * isinstance(error, IndexError)
                self.report.error(
                    "exceptions", problem, fix or "Mend that line, or what leads there."
                )
            return False
        return True

    def _take_step(self) -> None:
        """Python goes first, as it can tell where a loop never ends."""
        python, compiled = self.python, self.compiled
        self._before = compiled.state.copy()
        if self.step:
            compiled.choose_randomly(np.random.default_rng(self.step))
            python.actions[:] = compiled.actions
        with _patience():
            python.step() if self.step else python.start(self.seed)
        compiled.fault[:] = c.NO_FAULT
        compiled.step() if self.step else compiled.start(self.seed)

    def _agree(self) -> bool:
        for index in range(self.compiled.count):
            found = self._difference(index)
            if found and not (self._has_floats and self.step and self._is_rounding(index)):
                self._tell(f"at step {self.step}, {found}")
                return False
            if found and not self.report.findings:
                self.report.warning(
                    "rounding",
                    f"at step {self.step}, {found}, as a float of 32 bits is rounded otherwise",
                    "At a boundary that is harmless. If the step matters, count in an int.",
                )
        if problem := self._raised(self.compiled):
            self._tell(f"at step {self.step}, only the compiled game fails: {problem}")
            return False
        self.compiled.totals[:] = 0
        self.python.metrics.clear()
        return True

    def _difference(self, index: int) -> Difference | None:
        """The first, if there is any."""
        python, compiled, rows = self.python, self.compiled, self.python.rows_of(index)
        own, other = python.state[index], self._in_python(compiled.state[index])
        drifts = list(_differences("self", self.game.definition.state, own.game, other.game))
        found = next((each for each in drifts if not each.is_drift), None)
        if own.random.state != other.random.state and not found:
            found = Difference("the state of `random`", own.random.state, other.random.state)
        if drifts:
            python.state[index] = other
        found = found or self._in_rows(rows, "rewards", "terminated", "truncated")
        if not found and self._in_rows(rows, "features", "pixels", "masks"):
            python.state[index] = other  # a float that was rounded otherwise may be the cause
            python.show(index, (python.terminated[rows] | python.truncated[rows]).tolist())
            found = self._in_rows(rows, "features", "pixels", "masks")
        for row in range(rows.start, rows.stop):
            metrics = python.metrics.get(row, {})
            if tuple(metrics) == self.game.metric_names:
                totals = compiled.totals[row, c.FIRST_METRIC :].tolist()
                for name, total in zip(metrics, totals, strict=False):
                    if not (found or _close(metrics[name], total)):
                        found = Difference(f"the metric {name}", metrics[name], total)
        return found

    def _in_rows(self, rows: slice, *names: str) -> Difference | None:
        for name in names:
            ours, theirs = getattr(self.python, name)[rows], getattr(self.compiled, name)[rows]
            if ours.tobytes() == theirs.tobytes():
                continue
            close = np.isclose(ours, theirs, _TOLERANCE, _TOLERANCE, equal_nan=True)
            for place in np.argwhere(~close).tolist():
                agent, *column = place
                shown = {"rewards": "the reward", "masks": "legal"}.get(name, name)
                what = f"{shown}{column or ''}" + f" of agent {agent}" * (self.game.agents > 1)
                return Difference(what, ours[*place].item(), theirs[*place].item())
        return None

    def _in_python(self, world: np.ndarray) -> World:
        state, age, alive, steps, *_ = world[: self._head.itemsize].view(self._head)[0].item()
        living = [
            bool(int(alive[agent // 64]) >> agent % 64 & 1) for agent in range(self.game.agents)
        ]
        random = object.__new__(Random)
        random.state = state
        return World(self.game.in_python(world), random, living, age, steps)

    def _is_rounding(self, index: int) -> bool:
        """Whether Python agrees from the compiled floats before the step, or a hair beside."""
        for nudge in _NUDGES:
            world = self._before[index].copy()
            state = self.game.definition.state.dtype
            _scale_floats(world[self._head.itemsize :][: state.itemsize].view(state), nudge)
            self.python.state[index] = self._in_python(world)
            self.python.step_world(index)
            if not self._difference(index):
                return True
        return False

    @staticmethod
    def _raised(worlds: Worlds) -> str:
        _, kind, index = c.read_fault(worlds.fault.item())
        return worlds.game.raised_at(index) if kind == "raised" else ""

    def _tell(self, problem: str) -> None:
        """The step is played again by a build that notices an overflow, the likeliest cause."""
        strict = Worlds(TranslatedGame(self.game.definition, strict=True), self.compiled.count)
        strict.state[:], strict.actions[:] = self._before, self.compiled.actions
        strict.step() if self.step else strict.start(self.seed)
        if (cause := self._raised(strict)) and cause not in problem:
            problem += f". The cause may be {cause}"
        self.report.error(
            "meaning",
            problem,
            "Compiled, an int and a float have 32 bits. Keep whole numbers within ±2,147,483,647 "
            "or use games.i64, do not test floats for equality, and change no field under "
            "`if games.interpreted():`.",
        )


def _close(a: float, b: float, tolerance: float = _TOLERANCE) -> bool:
    both_nan = math.isnan(a) and math.isnan(b)
    return both_nan or math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance)


def _differences(path: str, kind: Kind, python: Any, compiled: Any) -> Iterator[Difference]:
    if isinstance(kind, RecordKind):
        for name, item in zip(kind.names, kind.items, strict=True):
            ours, theirs = getattr(python, name), getattr(compiled, name)
            if isinstance(item, RecordKind) or ours != theirs:
                yield from _differences(f"{path}.{name}", item, ours, theirs)
    elif isinstance(kind, ArrayKind | TupleKind):
        kinds = [kind.element] * kind.length if isinstance(kind, ArrayKind) else kind.items
        ours, theirs = (x if isinstance(x, list) else items_of(x) for x in (python, compiled))
        for index, parts in enumerate(zip(kinds, ours, theirs, strict=True)):
            yield from _differences(f"{path}[{index}]", *parts)
    elif not (_close(python, compiled, _DRIFT) if kind == FLOAT else python == compiled):
        yield Difference(path, python, compiled, kind == FLOAT and _close(python, compiled))


def _holds_floats(kind: Kind) -> bool:
    parts = [kind.element] if isinstance(kind, ArrayKind) else getattr(kind, "items", ())
    return kind == FLOAT or any(map(_holds_floats, parts))


def _scale_floats(fields: np.ndarray, factor: float) -> None:
    for name in fields.dtype.names or ():
        _scale_floats(fields[name], factor)
    if fields.dtype.kind == "f":
        fields *= factor


def _place(error: BaseException) -> str:
    """The game's innermost line in a traceback, and the numbers that the line names."""
    frames = [
        (frame, number)
        for frame, number in traceback.walk_tb(error.__traceback__)
        if not str(frame.f_globals.get("__name__")).startswith(("puffer_train.", "numpy", "enum"))
    ]
    if not frames:
        return ""
    frame, number = frames[-1]
    line = linecache.getline(frame.f_code.co_filename, number).strip()
    fields = getattr(frame.f_locals.get("self"), "__dict__", {})
    known = dict(frame.f_locals) | {f"self.{name}": value for name, value in fields.items()}
    words = "".join(x if x.isalnum() or x in "._" else " " for x in line).split()
    named = [x for x in dict.fromkeys(words) if isinstance(known.get(x), int | float)]
    values = ", ".join(f"{name} = {known[name]}" for name in named)
    return f"{frame.f_code.co_filename}:{number}: `{line}`" + f", where {values}" * bool(values)


@contextlib.contextmanager
def _patience() -> Iterator[None]:
    """Counts processor time, which leaves the alarm signal to the caller."""

    def interrupt(*_: object) -> None:
        raise _Impatience

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)
