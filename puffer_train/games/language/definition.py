"""A game's class under chosen values of its keys: what compiling and interpreting start from."""

import inspect
import itertools
import math
import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.games import interface as c
from puffer_train.games.keys import checked_values
from puffer_train.games.language.classes import Game, held_values, keys_of
from puffer_train.games.language.contract import Canvas, Spec
from puffer_train.games.language.fields import (
    INT,
    ArrayKind,
    EnumKind,
    Kind,
    NumberKind,
    TupleKind,
    place_of,
    record_kind,
)
from puffer_train.games.spec import check_spec

_METHODS = {
    "spec": (),
    "reset": ("random",),
    "step": ("step",),
    "observe": ("agent", "features"),
    "mask": ("agent", "legal"),
    "report": ("agent", "report"),
    "draw": ("canvas",),
    "observe_bytes": ("agent", "cells"),
    "init": ("random",),
    "on_respawn": ("agent", "random"),
}
_WHOLE = ("features", "continuous", "agents", "time_limit", "bytes", "byte_high")
_REAL = ("low", "high", "action_low", "action_high", "steps_per_second")


class GameDefinition:
    version, max_agents = 2, c.MAX_AGENTS

    def __init__(self, cls: type[Game], name: str, given: Mapping[str, Any]) -> None:
        _check_methods(cls)
        self.cls, self.name, self.keys = cls, name, keys_of(cls)
        self.file = Path(place_of(cls).rpartition(":")[0])
        self.masked, self.drawn = hasattr(cls, "mask"), hasattr(cls, "draw")
        self.values = checked_values(self.keys, given, name)
        held = held_values(cls, self.values)
        self._tables = {name: held[name] for name, key in self.keys.items() if key.kind == c.ARRAY}
        self.state = record_kind(cls, self.values)
        self.has_observe, self.has_bytes = (
            cls.observe is not Game.observe,
            hasattr(cls, "observe_bytes"),
        )
        self.has_mover = ("mover", INT) in zip(self.state.names, self.state.items, strict=True)
        self.spec = self.specify(self.values)

    def new_world(self, values: Mapping[str, Any] | None = None) -> Game:
        """Before its `reset`."""
        world = object.__new__(self.cls)
        vars(world).update({**(values or self.values), **self._tables})
        world._clear(self.state)
        return world

    def world_from(self, state: np.ndarray) -> Game:
        """`state` are bytes that begin with the fields of a compiled world."""
        world, fields = self.new_world(), state[: self.state.dtype.itemsize].view(self.state.dtype)
        for name, kind, raw in zip(
            self.state.names, self.state.items, fields[0].item(), strict=False
        ):
            setattr(world, name, _decoded(kind, raw))
        return world

    def specify(self, values: Mapping[str, Any]) -> c.GameSpec:
        given, place = self.new_world(values).spec(), place_of(self.cls, "spec")
        if not isinstance(given, Spec):
            raise UsageError(
                f"{place}: `spec` must return a games.Spec, such as games.Spec(features=3, "
                f"heads=[2]), not {given!r:.40}."
            )
        heads, teams, grid = (
            list(x) if isinstance(x, list | tuple | np.ndarray) else [None]
            for x in (given.heads, given.teams, given.grid)
        )
        rules = {
            f"heads must be a list of up to {c.MAX_HEADS} whole numbers, such as [3]": (
                len(heads) <= c.MAX_HEADS and all(map(_is_int, heads))
            ),
            **{
                f"{x} must be a whole number of 32 bits": _is_int(getattr(given, x)) for x in _WHOLE
            },
            **{f"{x} must be a number": isinstance(getattr(given, x), numbers.Real) for x in _REAL},
            f"agents must be 1 to {c.MAX_AGENTS}": given.agents in range(1, c.MAX_AGENTS + 1),
            f"teams must be a list of up to {c.MAX_TEAMS} sizes, such as [2, 2]": (
                len(teams) <= c.MAX_TEAMS and all(x in range(1, c.MAX_AGENTS) for x in teams)
            ),
            "grid must be (rows, columns, channels)": len(grid) in (0, 3)
            and all(x in range(1, 1024) for x in grid),
            "it needs an action, such as heads=[3] or continuous=1": heads or given.continuous,
        }
        for rule, holds in rules.items():
            if not holds and not given.error:
                raise UsageError(f"the spec in {place} is wrong: {rule}.")
        spec = c.GameSpec(error=str(given.error).encode() if given.error else None)
        if not given.error:
            for name in (*_WHOLE, *_REAL):
                setattr(spec, name, getattr(given, name))
            spec.head_count, spec.heads[: len(heads)] = len(heads), heads
            spec.team_count, spec.turns = len(teams), bool(given.turns)
            spec.team_ends[: len(teams)] = list(itertools.accumulate(teams))
            spec.grid_sides[: len(grid)] = grid
            spec.agents = sum(teams) if teams and given.agents == 1 else given.agents
            spec.bytes = given.bytes or math.prod(spec.grid_sides)
        check_spec(spec, self.name, place, self)
        return spec

    def picture(self, world: Any) -> np.ndarray:
        from puffer_train.games.drawing import paint

        if not self.drawn:
            raise UsageError(f"{self.name} cannot be shown: it has no `draw`.")
        world.draw(canvas := Canvas())
        return paint(canvas.shapes, self.name, self.file.parent)


def _is_int(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and abs(int(value)) < 2**31


def _check_methods(cls: type[Game]) -> None:
    fields = {name for base in cls.__mro__ for name in inspect.get_annotations(base)}
    for name, parameters in _METHODS.items():
        method, wanted = getattr(cls, name, None), f"def {name}({', '.join(['self', *parameters])})"
        place = place_of(cls, name)
        if name in fields or name in keys_of(cls):
            raise UsageError(f"{place}: `{name}` is the name of a game's method. Choose another.")
        if method is getattr(Game, name, None):
            sees_bytes = name == "observe" and hasattr(cls, "observe_bytes")
            if method and name != "reset" and not sees_bytes:
                raise UsageError(f"{place_of(cls)}: {cls.__name__} needs a method `{wanted}`.")
            continue
        try:
            inspect.signature(method).bind(cls, *parameters)  # type: ignore[arg-type]
        except TypeError:
            raise UsageError(f"{place}: a game's `{name}` is written `{wanted}`.") from None
    for name in ("__init__", "__post_init__", "__new__", "__setattr__", "__getattribute__"):
        if getattr(cls, name, None) is not getattr(Game, name, None):
            raise UsageError(
                f"{place_of(cls, name)}: a game has no `{name}` of its own. Declare each field in "
                "the class, as `score: int = 0`, and set it in `reset`. An option is a "
                "games.Parameter."
            )


def _decoded(kind: Kind, raw: Any) -> Any:
    """`raw` is what NumPy makes of a value's bytes."""
    if isinstance(kind, NumberKind):
        return raw
    if isinstance(kind, EnumKind):
        return next(member for member, code in kind.codes.items() if code == raw)
    if isinstance(kind, ArrayKind):
        items = raw.tolist() if isinstance(raw, np.ndarray) else raw
        plain = isinstance(kind.element, NumberKind)
        return items if plain else [_decoded(kind.element, item) for item in items]
    parts = list(map(_decoded, kind.items, raw))
    if isinstance(kind, TupleKind):
        return kind.cls(*parts) if kind.cls else tuple(parts)
    record: Any = object.__new__(kind.cls)
    for name, part in zip(kind.names, parts, strict=True):
        setattr(record, name, part)
    return record
