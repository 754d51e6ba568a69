"""Translates each of a game's methods, and puts the header together."""

import contextlib
import functools
import itertools
import linecache
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.games import interface as c
from puffer_train.games.keys import GameKey
from puffer_train.games.language.definition import GameDefinition
from puffer_train.games.language.fields import (
    BOOL,
    FLOAT,
    INT,
    TEXT,
    ArrayKind,
    BadTypeError,
    NumberKind,
    place_of,
)
from puffer_train.games.translator.flow import MOST_NESTING, RaisingSite
from puffer_train.games.translator.sequences import TableKey
from puffer_train.games.translator.statements import Statements
from puffer_train.games.translator.values import (
    ROW,
    STATE,
    Held,
    Known,
    Reference,
    RefusalError,
    Value,
)

_BYTE = NumberKind("games.u8", np.dtype("uint8"))
_MOST_PASSES = 24
_MOST_INLINED_OPERATIONS = 200  # of a method, on a CPU: a larger one takes too long to compile
_FRAMES_A_LEVEL = 16  # of Python's stack, for a level of the user's nesting
_UNFORESEEN = "this cannot be compiled. Write it more plainly, or try it with interpret=True."
_SIGNATURES = {
    "reset": "(const Parameters& p, puffer::Random& random)",
    "step": "(const Parameters& p, puffer::Step& step)",
    "observe": "(const Parameters& p, int agent, float* __restrict__ row) const",
    "mask": "(const Parameters& p, int agent, bool* __restrict__ row) const",
    "report": "(const Parameters& p, int agent, puffer::Report& report) const",
    "observe_bytes": "(const Parameters& p, int agent, puffer::u8* __restrict__ row) const",
    "init": "(const Parameters& p, puffer::Random& random)",
    "on_respawn": "(const Parameters& p, int agent, puffer::Random& random)",
}


@dataclass(frozen=True)
class Translation:
    """The text holds no name, line or tunable value, so changing those compiles nothing.

    Its parameters are the game's keys in order, and then the time limit.
    """

    text: str
    sites: list[RaisingSite]  # a method returns a site's place here, plus 1


def translate(game: GameDefinition, strict: bool = False) -> Translation:
    """With `strict`, a whole number that overflows raises."""
    lessons: dict[Hashable, Any] = {}
    with _deeper_stack():
        for _ in range(_MOST_PASSES):
            translator = Translator(game, lessons, strict)
            try:
                text = translator.header()
            except Exception as refusal:  # a constant of the user's may raise anything
                if not translator.learned:
                    foreseen = isinstance(refusal, RefusalError | BadTypeError)
                    why = str(refusal) if foreseen else f"{_UNFORESEEN} ({refusal!r:.200})"
                    raise UsageError(translator.explained(why)) from None if foreseen else refusal
            if not translator.learned:
                return Translation(text, translator.sites)
    raise UsageError(
        f"{place_of(game.cls)}: the types of the variables do not settle. Start each that is to "
        "hold a float as one, such as 0.0."
    )


@contextlib.contextmanager
def _deeper_stack() -> Iterator[None]:
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(usual + _FRAMES_A_LEVEL * MOST_NESTING)
    try:
        yield
    finally:
        sys.setrecursionlimit(usual)


class Translator(Statements):
    def __init__(self, game: GameDefinition, lessons: dict[Hashable, Any], strict: bool) -> None:
        super().__init__(lessons, strict)
        self.game, self.spec = game, game.spec
        self.state = Reference(game.state, "self", frozenset({(STATE,)}), 0)
        self.keys = {
            key.name: self._reader(key, f"k{index}") for index, key in enumerate(game.keys.values())
        }

    def _reader(self, key: GameKey, member: str) -> Callable[[], Value]:
        value, kind = self.game.values[key.name], _kind_of(key)
        if key.kind == c.TUNABLE:
            return functools.partial(self.compute, kind, f"p.{member}")
        return lambda: Known(TableKey(member, kind, *value.shape) if key.kind == c.ARRAY else value)

    def explained(self, refusal: str) -> str:
        place, *callers = self.places() or [place_of(self.game.cls, self.method)]
        file, _, number = place.rpartition(":")
        line = linecache.getline(file, int(number)).strip() if number.isdigit() else ""
        shown = [f"    {line[:200]}"] if line else []
        return "\n".join([f"{place}: {refusal}", *shown, *(f"  called from {x}" for x in callers)])

    def header(self) -> str:
        state = self.c_type(self.game.state)
        fields = {name: f"state.m{place}" for place, name in enumerate(self.game.state.names)}
        wanted = {name: hasattr(self.game.cls, name) for name in _SIGNATURES}
        wanted |= {"observe": self.game.has_observe, "init": wanted["init"] or "kept" in fields}
        methods = [self._method(name) for name in _SIGNATURES if wanted[name]]
        if "kept" in fields:
            methods += [f"PT_INLINE auto& kept() {{ return {fields['kept']}; }}"]
        if self.spec.turns:
            methods += [f"PT_INLINE int mover() const {{ return {fields['mover']}; }}"]
        if self.game.drawn:
            methods += [
                "void draw(const Parameters&, puffer::Canvas&) const {}  // Python draws it"
            ]
        lines = [
            "// Translated from a game in Python.",
            '#include "game/python.h"',
            "namespace pt::translated {",
            *self.definitions,
            *self._letters(),
            "struct Game {",
            f"static constexpr int version = 2, max_agents = {self.spec.agents};",
            "static constexpr bool pt_raises = true;",
            *self._parameters(),
            f"{state} state;",
            *self._spec(),
            *methods,
            "};",
            "}",
            "using Game = pt::translated::Game;",
        ]
        return "\n".join(lines) + "\n"

    def _parameters(self) -> Iterator[str]:
        yield "struct Parameters {"
        for index, key in enumerate(self.game.keys.values()):
            member = f"{self.c_type(_kind_of(key))}, k{index}"
            array = key.kind == c.ARRAY
            yield (
                f'PUFFER_ARRAY({member}, "", "");'
                if array
                else f'PUFFER_PARAMETER({member}, 0, 0, 0, "");'
            )
        yield 'PUFFER_PARAMETER(int, time_limit, 0, 0, 0, "");'
        yield "};"

    def _spec(self) -> Iterator[str]:
        """Only what a runner reads. The rest of it is asked of Python."""
        spec = self.spec
        yield "PT_INLINE static puffer::Spec spec(const Parameters& p) {"
        yield "puffer::Spec spec;"
        for name in ("features", "continuous", "bytes", "turns"):
            yield f"spec.{name} = {getattr(spec, name)};"
        yield f"spec.grid_sides[0] = {spec.grid_sides[0]};"
        for first, end in itertools.pairwise([0, *spec.team_ends[: spec.team_count]]):
            yield f"spec.add_team({end - first});"
        yield f"spec.agents = {spec.agents};"
        for name in ("action_low", "action_high"):
            yield f"spec.{name} = {self.literal(getattr(spec, name), FLOAT)};"
        yield from (f"spec.add_head({choices});" for choices in spec.heads[: spec.head_count])
        yield f"spec.time_limit = {'p.time_limit' if spec.time_limit else 0};"
        yield "return spec;"
        yield "}"

    def _letters(self) -> Iterator[str]:
        """Each string's letters, which are strings too."""
        if self.reads_letters:
            for letter in "".join(self.texts):
                self.literal(letter, TEXT)
            letters = [self.texts[letter] for text in self.texts for letter in text]
            starts = [0, *itertools.accumulate(map(len, self.texts))]
            for name, numbers in (("letters", [*letters, 0]), ("text_starts", starts)):
                yield f"const int {name}[] = {{{', '.join(map(str, numbers))}}};"

    def _method(self, name: str) -> str:
        self.begin_function()
        self.method, self.unrolls, before = name, name == "report", self.operations
        self.read_only = "" if name in ("reset", "step", "init", "on_respawn") else name
        fields = self.game.state
        for field, default in zip(fields.names, fields.defaults, strict=True):
            if name == ("init" if field == "kept" else "reset"):
                self.initialise(self.member(self.state, field), default, zeroed=True)
        if hasattr(self.game.cls, name):
            method = self.attribute(self.state, name)
            assert isinstance(method, Known)
            self.call(method.value, self._arguments(name), {})
        large = self.operations - before > _MOST_INLINED_OPERATIONS
        state = self.c_type(self.game.state)
        lines = [
            f"{'PT_LARGE_METHOD' if large else 'PT_INLINE'} Raised {name}{_SIGNATURES[name]} {{",
            f"{state}* const self = const_cast<{state}*>(&state);",
            *(["puffer::Random& random = step.random;"] if name == "step" else []),
            "int raised = 0;",
            *self.declarations,
            *(line for part in self.code for line in ([part] if isinstance(part, str) else part)),
            "return {raised};",
            "}",
        ]
        return "\n".join(lines)

    def _arguments(self, name: str) -> list[Value]:
        if name in ("reset", "init", "step"):
            return [Known(self.step_object() if name == "step" else self.random_object())]
        agent = Known(0) if self.spec.agents == 1 else Held(INT, "agent")
        if name in ("report", "on_respawn"):
            return [
                agent,
                Known(self.report_object() if name == "report" else self.random_object()),
            ]
        if name == "observe_bytes":
            first, *inner = self.spec.grid_sides if self.spec.grid_sides[0] else [self.spec.bytes]
            element: Any = _BYTE
            for length in reversed(inner):
                element = ArrayKind(element, length)
            code = f"reinterpret_cast<{self.c_type(element)}*>(row)"
            return [agent, Reference(ArrayKind(element, first), code, frozenset({(ROW,)}), 0)]
        features = ArrayKind(FLOAT, self.spec.features)
        kind = features if name == "observe" else ArrayKind(BOOL, sum(self.spec.heads))
        return [agent, Reference(kind, "row", frozenset({(ROW,)}), 0)]


def _kind_of(key: GameKey) -> NumberKind:
    kinds = (kind for kind in (BOOL, INT, FLOAT) if kind.dtype == key.dtype)
    return next(kinds, _BYTE)
