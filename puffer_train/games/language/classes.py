"""The base classes of a game in Python and of its records."""

import copy
import inspect
from typing import TYPE_CHECKING, Any, ClassVar, Self

from puffer_train.games import interface as c
from puffer_train.games.keys import GameKey, checked_values
from puffer_train.games.language.arrays import Features, as_cells
from puffer_train.games.language.contract import Random, Spec, Step
from puffer_train.games.language.fields import RecordBase, RecordKind, record_kind, zero_of
from puffer_train.games.language.parameters import Declared, LoadedTable


class Fielded(RecordBase):
    """Its annotated names are its fields."""

    if not TYPE_CHECKING:  # with it, a checker would let any name be set

        def __setattr__(self, name: str, value: Any) -> None:
            object.__setattr__(self, name, as_cells(value))

    def _clear(self, kind: RecordKind) -> None:
        for name, item, default in zip(kind.names, kind.items, kind.defaults, strict=True):
            setattr(self, name, zero_of(item, default))

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({', '.join(shown)})"


class Record(Fielded):
    """A few fields that belong together. Those that are not given start at their default, or 0."""

    _kind: ClassVar[RecordKind]

    def __init__(self, *values: Any, **named: Any) -> None:
        cls = type(self)
        if "_kind" not in vars(cls):
            cls._kind = record_kind(cls, {})
        self._clear(cls._kind)
        for name, value in signature_of(cls._kind).bind(*values, **named).arguments.items():
            setattr(self, name, value)

    def copy(self) -> Self:
        """One that shares nothing with this one."""
        return copy.deepcopy(self)


def signature_of(kind: RecordKind) -> inspect.Signature:
    either = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(x, either, default=...) for x in kind.names])


class Game(Fielded):
    """One world. Define `spec`, `reset`, `step` and `observe`, and as you like:

        def mask(self, agent: int, legal: games.Mask) -> None
        def report(self, agent: int, report: games.Report) -> None
        def draw(self, canvas: games.Canvas) -> None
        def observe_bytes(self, agent: int, cells: games.Bytes) -> None
        def init(self, random: games.Random) -> None
        def on_respawn(self, agent: int, random: games.Random) -> None

    `Catch(width=5)` is a world before its `reset`, for a test to play by hand.
    """

    _parameters: dict[str, Any] = {}  # noqa: RUF012 (each instance has its own: those given)

    def __init__(self, **parameters: Any) -> None:
        cls = type(self)
        values = checked_values(keys_of(cls), parameters, cls.__name__)
        self._parameters = parameters
        vars(self).update(held_values(cls, values))
        self._clear(record_kind(cls, values))

    def spec(self) -> Spec:
        """The spaces and limits, from the parameters. It is not compiled: any Python will do."""
        raise NotImplementedError

    def reset(self, random: Random) -> None:
        """Start an episode. Every field but `kept` is at its default, or 0."""

    def step(self, step: Step) -> None:
        """Play the agents' actions, pay them, and perhaps end the episode."""
        raise NotImplementedError

    def observe(self, agent: int, features: Features) -> None:
        """Write every feature, and change nothing else."""
        raise NotImplementedError


def keys_of(cls: type[Game]) -> dict[str, GameKey]:
    members = {name: x for base in reversed(cls.__mro__) for name, x in vars(base).items()}
    return {name: x.key(name) for name, x in members.items() if isinstance(x, Declared)}


def held_values(cls: type[Game], values: dict[str, Any]) -> dict[str, Any]:
    """The checked values of its keys, as a game's methods see them."""
    tables = {name for name, key in keys_of(cls).items() if key.kind == c.ARRAY}
    return {name: LoadedTable(x) if name in tables else x for name, x in values.items()}
