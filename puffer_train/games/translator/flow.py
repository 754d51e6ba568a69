"""The C++ that is being written, and the variables' values along each path through it.

Every C++ variable is declared at the top of its function and has one meaning. Control flow is
`goto`. Where paths meet, each gives its value of a Python variable to a new one of the widest type.
"""

import ast
import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

from puffer_train.games.language.fields import BOOL, INT, EnumKind, NumberKind, TupleKind
from puffer_train.games.translator.values import (
    NOTHING_YET,
    Bundle,
    Form,
    Held,
    Known,
    Place,
    PointerForm,
    Reference,
    RefusalError,
    Unusable,
    Value,
    Walk,
    as_bundle,
    described,
    form_of,
    same,
    united,
)

MOST_OPERATIONS, MOST_NESTING = 20_000, 200
_MOST_UNROLLED, _MOST_UNROLLED_OPERATIONS = 16, 1024

Variable = tuple[object, str]  # its scope and its name


@dataclass(eq=False)
class Scope:
    """One inlined call, or one comprehension."""

    function: FunctionType  # whose globals and file it has
    node: ast.AST
    names: frozenset[str]
    called_from: ast.AST | None
    enclosing: "Scope | None" = None
    returns: list["Edge"] = field(default_factory=list)
    loops: list["Jumps"] = field(default_factory=list)


@dataclass
class PathState:
    values: dict[Variable, Value] = field(default_factory=dict)
    # When and where an array or record was last replaced as a whole.
    replaced: dict[Place, tuple[int, str]] = field(default_factory=dict)
    remembered: dict[tuple[str, str], Value] = field(default_factory=dict)  # worth using twice

    def copy(self) -> "PathState":
        return PathState(dict(self.values), dict(self.replaced), dict(self.remembered))


@dataclass
class Edge:
    """A jump whose code is filled in once its destination is known."""

    state: PathState
    code: list[str]


@dataclass
class Jumps:
    breaks: list[Edge] = field(default_factory=list)
    continues: list[Edge] = field(default_factory=list)


@dataclass(frozen=True)
class RaisingSite:
    """Where compiled code may do what raises an exception in Python."""

    place: str  # FILE:LINE
    problem: str


class Flow:
    """One pass over a game.

    A loop's first lines depend on its last, and a list's type on what is later put in it. Such
    facts are kept in `lessons`, and a pass that has learned one is thrown away and made again.
    """

    def __init__(self, lessons: dict[Hashable, Any]) -> None:
        self.lessons, self.learned = lessons, False
        self.sites: list[RaisingSite] = []
        self.scopes: list[Scope] = []
        self.node: Any = None
        self.turns: list[Hashable] = []  # of the loops that are being written out
        self.clock = self.depth = self.loops_opened = 0
        self.operations = 0.0
        self.begin_function()

    def begin_function(self) -> None:
        self.code: list[str | list[str]] = []
        self.declarations: list[str] = []
        self.path = PathState()
        self.reachable = True

    def c_type(self, kind: Any) -> str:
        raise NotImplementedError

    def converted(self, value: Value, form: Any) -> str:
        """C++ for a value as a scalar or pointer of a form that holds it."""
        raise NotImplementedError

    def places(self) -> list[str]:
        """FILE:LINE of the user's current line, then of each call that led there."""
        nodes: list[Any] = [*(scope.called_from for scope in self.scopes[1:]), self.node]
        found = [
            f"{scope.function.__code__.co_filename}:{node.lineno}"
            for scope, node in zip(self.scopes, nodes, strict=False)
            if node and not str(scope.function.__module__).startswith("puffer_train.games.")
        ]
        return list(dict.fromkeys(reversed(found)))

    def position(self) -> Hashable:
        """The same in every pass, and another for each inlined copy of a line."""
        calls = ((scope.called_from, scope.node) for scope in self.scopes)
        return (*calls, *self.turns, self.node)

    def learn(self, key: Hashable, fact: Any) -> None:
        if key not in self.lessons or self.lessons[key] != fact:
            self.lessons[key], self.learned = fact, True

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    def spend(self, operations: float = 1) -> None:
        self.operations += operations
        if self.operations > MOST_OPERATIONS:
            self.learned = False  # another pass would be no shorter
            raise RefusalError(
                f"the game is too large: it may have {MOST_OPERATIONS:,} operations, with a "
                "function counted at each of its calls. Turn repeated lines or calls into a loop."
            )

    def emit(self, line: str) -> None:
        self.code.append(line)

    def declare(self, c_type: str) -> str:
        name = f"v{len(self.declarations)}"
        self.declarations.append(f"{c_type} {name};")
        return name

    def compute(self, kind: NumberKind | EnumKind, code: str) -> Held:
        self.spend()
        name = self.declare(self.c_type(kind))
        self.emit(f"{name} = {code};")
        return Held(kind, name)

    def forget_loads(self) -> None:
        """What memory holds may have changed."""
        remembered = self.path.remembered
        self.path.remembered = {key: x for key, x in remembered.items() if key[0] != "load"}

    def site(self, problem: str) -> int:
        self.sites.append(RaisingSite(next(iter(self.places()), "the game"), problem))
        return len(self.sites)

    def raise_if(self, condition: str, problem: str) -> None:
        """The code goes on, harmlessly, to its method's end: lanes of a GPU then stay together."""
        self.emit(f"py::raise_if({condition}, raised, {self.site(problem)});")

    def variable(self, form: Form) -> Value:
        if isinstance(form, TupleKind):
            return Bundle(tuple(map(self.variable, form.items)), form.cls)
        name = self.declare(self.c_type(form))
        if isinstance(form, PointerForm):
            return Reference(form.kind, name, form.places, self.tick(), form.stale)
        return Held(form, name)

    def assignments(self, target: Value, value: Value) -> list[str]:
        """`target` is a `variable` whose form holds the value."""
        empty = isinstance(value, Known) and value.value is NOTHING_YET
        if isinstance(target, Bundle):
            parts = as_bundle(value)
            items = parts.items if parts else [value] * len(target.items)
            return [x for lines in map(self.assignments, target.items, items) for x in lines]
        assert isinstance(target, Held | Reference)
        if value is target:
            return []
        return [f"{target.code} = {'{}' if empty else self.converted(value, form_of(target))};"]

    def bind(self, variable: Variable, value: Value) -> None:
        """In C++ variables of its own, so that assignments at a loop's end cannot cross."""
        self.path.values[variable] = self.kept(value)

    def kept(self, value: Value) -> Value:
        if isinstance(value, Bundle):
            return Bundle(tuple(map(self.kept, value.items)), value.cls)
        if isinstance(value, Known):
            parts = value.value if type(value.value) is tuple else [value.value]
            if any(getattr(part, "once", None) is True for part in parts[:8]):
                raise RefusalError(
                    "an iterator, or a range or slice whose length varies, cannot be kept. Write "
                    "it where it is used: in a `for`, or in sum, min, max, any or all."
                )
        if not isinstance(value, Held | Reference):
            return value
        self.spend()
        name = self.declare(self.c_type(form_of(value)))
        self.emit(f"{name} = {value.code};")
        return replace(value, code=name)

    def replaced_at(self, reference: Reference, state: PathState) -> str:
        """Where the object that Python would still hold was overwritten, if it may have been."""
        for place in reference.places:
            for length in range(1, len(place) + 1):
                when, where = state.replaced.get(place[:length], (0, ""))
                if when > reference.born:
                    return where
        return reference.stale

    def _form_on(self, value: Value, state: PathState) -> Any:
        if isinstance(value, Reference):
            return PointerForm(value.kind, value.places, self.replaced_at(value, state))
        if isinstance(value, Bundle):
            items = tuple(self._form_on(item, state) for item in value.items)
            return TupleKind(items, value.cls) if all(items) else None
        return form_of(value)

    def leave(self) -> list[Edge]:
        if not self.reachable:
            return []
        self.reachable = False
        jump: list[str] = []
        self.code.append(jump)
        return [Edge(self.path.copy(), jump)]

    def fork(self, condition: Value) -> tuple[list[Edge], list[Edge]]:
        """The jumps taken if a bool is true, and if it is false."""
        if isinstance(condition, Known):
            return (self.leave(), []) if condition.value else ([], self.leave())
        jump: list[str] = []
        self.code += [f"if ({self.converted(condition, BOOL)}) {{", jump, "}"]
        return [Edge(self.path.copy(), jump)], self.leave()

    def arrive(self, edges: list[Edge]) -> bool:
        """Go on where these jumps lead, if there are any."""
        assert not self.reachable
        if not edges:
            return False
        self.spend(len(edges) - 1)
        self.path = edges[0].state if len(edges) == 1 else self._merged(edges)
        label = f"l{self.tick()}"
        if jumping := [edge for edge in edges if edge.code is not self.code[-1]]:
            for edge in jumping:
                edge.code.append(f"goto {label};")
            self.emit(f"{label}:;")
        self.reachable = True
        return True

    def _merged(self, edges: list[Edge]) -> PathState:
        states, merged = [edge.state for edge in edges], PathState()
        for state in states:
            for place, event in state.replaced.items():
                merged.replaced[place] = max(event, merged.replaced.get(place, event))
        for key, value in states[0].remembered.items():
            if all(state.remembered.get(key) is value for state in states):
                merged.remembered[key] = value
        for variable, first in states[0].values.items():
            values: list[Any] = [state.values.get(variable) for state in states]
            if all(value is first for value in values):
                merged.values[variable] = first
            elif all(values):
                merged.values[variable] = self._merged_value(values, edges)
        return merged

    def _merged_value(self, values: list[Value], edges: list[Edge]) -> Value:
        if all(same(value, values[0]) for value in values):
            return values[0]
        forms = (self._form_on(x, edge.state) for x, edge in zip(values, edges, strict=True))
        if not (form := functools.reduce(united, forms)):
            return _disagreement(values)
        self.spend()
        target = self.variable(form)
        for value, edge in zip(values, edges, strict=True):
            edge.code += self.assignments(target, value)
        return target

    def leave_with(self, value: Value) -> list[Edge]:
        edges = self.leave()
        for edge in edges:
            edge.state.values[None, "result"] = value
        return edges

    def arrive_with(self, edges: list[Edge]) -> Value:
        """The value that each jump left with."""
        if not self.arrive(edges):  # as after a function that always raises
            self.reachable = True
            return Known(None)
        return self.path.values.pop((None, "result"))

    def either(self, condition: Value, first: Value, second: Value) -> Value:
        yes, no = self.fork(condition)
        for edges, value in ((yes, first), (no, second)):
            for edge in edges:
                edge.state.values[None, "result"] = value
        return self.arrive_with(yes + no)

    def loop(
        self, walk: Walk | None, changing: Iterable[Variable], body: Callable[[Value], None]
    ) -> None:
        """Repeat `body`, which may set the `changing` variables, for each item or for ever."""
        count = walk.length.value if walk and isinstance(walk.length, Known) else None
        if count == 0:
            return
        position, began, opened = self.position(), self.tick(), self.loops_opened
        changing = sorted(changing, key=lambda variable: variable[1])
        carried = self._enter_loop(position, changing)
        self.forget_loads()
        head, spent = self.path.copy(), self.operations
        self.code.append(pragma := [])
        if walk:
            turn = Held(INT, self.declare("int"))
            i, length = turn.code, self.converted(walk.length, INT)
            self.emit(f"for ({i} = 0; {i} < {length}; ++{i}) {{")
            body(walk.at(turn))
        else:
            self.emit("for (;;) {")
            body(Known(None))
        comes_round = self.reachable
        if comes_round:
            self._come_round(position, began, carried)
        self.emit("}")
        size = (count or 0) * (self.operations - spent)
        if count and count <= _MOST_UNROLLED and size <= _MOST_UNROLLED_OPERATIONS:
            pragma += ["PUFFER_UNROLL"] * (opened == self.loops_opened)
        self.loops_opened += 1
        for variable, (form, _) in carried.items():
            if form is NOTHING_YET:  # so that this pass may go on to learn more
                head.values[variable] = self.path.values[variable]
        if count and comes_round:  # it ran, so what its last turn bound is bound
            for variable in changing:
                if variable in self.path.values:
                    head.values[variable] = self.path.values[variable]
            head.replaced = self.path.replaced
        self.path, self.reachable = head, bool(walk) and (comes_round or not count)

    def _enter_loop(self, position: Hashable, changing: list[Variable]) -> dict[Variable, Any]:
        forms, values = {}, self.path.values
        for variable in (variable for variable in changing if variable in values):
            value = values[variable]
            taught = self.lessons.get((position, variable[1]), NOTHING_YET)
            if isinstance(taught, Unusable):
                values[variable] = taught
            elif form := united(self._form_on(value, self.path), taught):
                forms[variable] = form
            else:
                values[variable] = _disagreement([value])
        for place, where in self.lessons.get(position, {}).items():
            self.path.replaced[place] = self.tick(), where
        carried = {}
        for variable, form in forms.items():
            if form is not NOTHING_YET:
                target = self.variable(form)
                self.code += self.assignments(target, values[variable])
                values[variable] = target
            carried[variable] = form, values[variable]
        return carried

    def _come_round(self, position: Hashable, began: int, carried: dict[Variable, Any]) -> None:
        for variable, (form, target) in carried.items():
            value = self.path.values[variable]
            needed = united(form, self._form_on(value, self.path))
            if needed != form:
                self.learn((position, variable[1]), needed or _disagreement([target, value]))
            elif form is not NOTHING_YET:
                self.code += self.assignments(target, value)
        events = self.path.replaced.items()
        if replaced := {place: where for place, (when, where) in events if when > began}:
            self.learn(position, replaced | self.lessons.get(position, {}))


def _disagreement(values: list[Value]) -> Unusable:
    for value in values:
        if isinstance(value, Unusable):
            return value
    kinds = list(dict.fromkeys(map(described, values)))
    if "None" in kinds:
        return Unusable(
            "may be None, which a compiled game cannot hold. Use -1 or a second, bool value, and "
            "let every path through a function end in `return`"
        )
    if len(kinds) == 1:
        return Unusable(
            f"is {kinds[0]} that differs from path to path in more than its numbers. Give it one "
            "shape, or use it inside each branch"
        )
    return Unusable(
        f"is {kinds[0]} on one path and {kinds[1]} on another. Give it one type, or use two names"
    )
