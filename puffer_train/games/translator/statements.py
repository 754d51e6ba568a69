"""Statements."""

import ast
import sys

from puffer_train.games.language import maths
from puffer_train.games.language.fields import INT
from puffer_train.games.translator.expressions import Branches, Expressions
from puffer_train.games.translator.flow import Edge, Jumps, Variable
from puffer_train.games.translator.functions import NONE
from puffer_train.games.translator.objects import class_of
from puffer_train.games.translator.operators import OPERATORS, is_own
from puffer_train.games.translator.sequences import FIXED_LENGTH, is_array
from puffer_train.games.translator.source import Definition, assigned_in
from puffer_train.games.translator.values import (
    Known,
    Reference,
    RefusalError,
    Value,
    as_bundle,
    same,
    scalar_kind,
)

_SHARED = "Keep what changes in a field of the game, or return it."
_TEST_FIRST = "`try` is not compiled. Test with `if` before the line that might fail."
_AT_THE_TOP = "Move it to the top of the file."
_REFUSED: dict[type, str] = {
    ast.Try: _TEST_FIRST,
    ast.TryStar: _TEST_FIRST,
    ast.With: "`with` is not compiled. Read a file as a games.Table.",
    ast.Global: f"`global` is not compiled, as all worlds would share the variable. {_SHARED}",
    ast.Nonlocal: f"`nonlocal` is not compiled. {_SHARED}",
    ast.Delete: f"`del` is not compiled. {FIXED_LENGTH}",
    ast.Import: f"`import` cannot stand in a compiled function. {_AT_THE_TOP}",
    ast.ImportFrom: f"`import` cannot stand in a compiled function. {_AT_THE_TOP}",
    ast.ClassDef: f"a class cannot be defined in a compiled function. {_AT_THE_TOP}",
}
_INSTEAD_OF_RETURN = {
    "reset": "Set the fields, and leave the observation to `observe`.",
    "step": "Call step.reward(amount) and step.end().",
    "observe": "Write into its last argument: features[0] = ...",
    "mask": "Write into its last argument: legal[0] = ...",
    "report": 'Call report.add("name", value).',
}


class Statements(Expressions):
    method = ""  # of the game, that is under way

    def run_body(self, node: Definition) -> Value:
        if isinstance(node, ast.Lambda):
            return self.evaluate(node.body)
        self.block(node.body)
        return NONE

    def block(self, nodes: list[ast.stmt]) -> None:
        for node in nodes:
            if self.reachable:
                with self.at(node):
                    self._execute(node)

    def _execute(self, node: ast.stmt) -> None:
        scope = self.scopes[-1]
        match node:
            case ast.Expr():
                self.evaluate(node.value)
            case ast.Assign():
                self._assignment(node)
            case ast.AnnAssign(value=ast.expr() as given):
                value = self.evaluate(given)
                widens = _is_i64(node.annotation) and scalar_kind(value) == INT
                self.assign(node.target, self.widened(value) if widens else value)
            case ast.AugAssign():
                self._update(node)
            case ast.If():
                self._if(node)
            case ast.Match():
                self._match(node)
            case ast.For():
                self._for(node)
            case ast.While():
                self._while(node)
            case ast.Break():
                scope.loops[-1].breaks += self.leave()
            case ast.Continue():
                scope.loops[-1].continues += self.leave()
            case ast.Return():
                value = self.evaluate(node.value) if node.value else NONE
                if len(self.scopes) == 1 and not same(value, NONE):
                    instead = _INSTEAD_OF_RETURN[self.method]
                    raise RefusalError(f"what `{self.method}` returns would be lost. {instead}")
                scope.returns += self.leave_with(value)
            case ast.Assert() if not sys.flags.optimize:
                yes, no = self.branch(node.test)
                if self.arrive(no):
                    self._raise(f"AssertionError: {ast.unparse(node.msg or node.test)}", not yes)
                self.arrive(yes + self.leave())
            case ast.Raise():
                self._raise(ast.unparse(node.exc) if node.exc else "raise", leaves=True)
            case ast.FunctionDef(decorator_list=[]):
                self.bind((scope, node.name), self.closure(node))
            case ast.Pass() | ast.AnnAssign() | ast.Assert():
                pass
            case _:
                raise RefusalError(_REFUSED.get(type(node), f"this is not compiled. {_AT_THE_TOP}"))

    def _raise(self, problem: str, leaves: bool) -> None:
        self.raise_if("true", problem)
        if leaves:
            self.emit("return {raised};")
            self.reachable = False

    def _assignment(self, node: ast.Assign) -> None:
        def takes_items(target: ast.expr) -> bool:
            return isinstance(target, ast.Tuple | ast.List) or isinstance(
                getattr(target, "slice", None), ast.Slice
            )

        whole = not all(map(takes_items, node.targets))
        value = self.evaluate(node.value) if whole else self.read_once(node.value)
        for target in node.targets:
            self.assign(target, value)

    def assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name():
                self.bind((self.scopes[-1], target.id), value)
            case ast.Attribute():
                self.set_attribute(self.evaluate(target.value), self.mangled(target.attr), value)
            case ast.Subscript():
                container, index = self.evaluate(target.value), self.evaluate(target.slice)
                if isinstance(index, Known) and isinstance(index.value, slice):
                    self.set_slice(container, index.value, value)
                else:
                    self.store(self.item_slot(container, index), value)
            case ast.Tuple() | ast.List() if not any(
                isinstance(x, ast.Starred) for x in target.elts
            ):
                for part, item in zip(
                    target.elts, self.unpacked(value, len(target.elts)), strict=True
                ):
                    self.assign(part, item)
            case _:
                raise RefusalError("`*` cannot stand in an assignment. Name each item.")

    def _update(self, node: ast.AugAssign) -> None:
        """The target's owner and index are worked out once, and before the right side."""
        target = node.target

        def updated(old: Value) -> Value:
            sign, function = OPERATORS[type(node.op)]
            in_place = is_own(class_of(old), f"__i{function.__name__.rstrip('_')}__")
            if in_place or is_array(old) or class_of(old) is list:
                raise RefusalError(f"`{sign}=` takes a number here. Change each element by itself.")
            return self.operate(node.op, old, self.evaluate(node.value))

        if isinstance(target, ast.Name):
            return self.assign(target, updated(self.named(target.id)))
        owner = self.evaluate(target.value)
        if isinstance(target, ast.Attribute):
            name = self.mangled(target.attr)
            return self.set_attribute(owner, name, updated(self.attribute(owner, name)))
        slot = self.item_slot(owner, self.evaluate(target.slice))
        value = updated(self.load(slot))
        assert isinstance(owner, Reference)
        self.live(owner)
        return self.store(slot, value)

    def _if(self, node: ast.If) -> None:
        ends: list[Edge] = []
        while True:  # an `elif` nests no deeper
            yes, no = self.branch(node.test)
            if self.arrive(yes):
                self.block(node.body)
                ends += self.leave()
            self.arrive(no)
            if not (
                self.reachable and len(node.orelse) == 1 and isinstance(node.orelse[0], ast.If)
            ):
                break
            node = node.orelse[0]
        self.block(node.orelse)
        self.arrive(ends + self.leave())

    def _match(self, node: ast.Match) -> None:
        subject, ends = self.evaluate(node.subject), list[Edge]()
        for case in node.cases:
            if not self.reachable:
                break
            yes, no = self._matches(case.pattern, subject)
            if case.guard and self.arrive(yes):
                yes, unguarded = self.branch(case.guard)
                no += unguarded
            if self.arrive(yes):
                self.block(case.body)
                ends += self.leave()
            self.arrive(no)
        self.arrive(ends + self.leave())

    def _matches(self, pattern: ast.pattern, subject: Value) -> Branches:
        yes: list[Edge] = []
        no: list[Edge] = []
        with self.at(pattern):
            match pattern:
                case ast.MatchValue():
                    return self.fork(self.compare("==", subject, self.evaluate(pattern.value)))
                case ast.MatchSingleton():
                    return self.fork(self.identical(subject, Known(pattern.value)))
                case ast.MatchAs(pattern=None):
                    if pattern.name:
                        self.bind((self.scopes[-1], pattern.name), subject)
                    return self.leave(), []
                case ast.MatchOr():
                    no = self.leave()
                    for option in pattern.patterns:
                        if self.arrive(no):
                            matched, no = self._matches(option, subject)
                            yes += matched
                    return yes, no
                case ast.MatchSequence() if as_bundle(subject) and not any(
                    map(_captures, pattern.patterns)
                ):
                    items, yes = self.unpacked(subject, len(pattern.patterns)), self.leave()
                    for part, item in zip(pattern.patterns, items, strict=True):
                        if self.arrive(yes):
                            yes, failed = self._matches(part, item)
                            no += failed
                    return yes, no
            raise RefusalError(
                "a `case` may have constants, `_`, `|` and tuples of those. Use `if`."
            )

    def _changing(self, node: ast.stmt) -> list[Variable]:
        return [(self.scopes[-1], name) for name in assigned_in(node)]

    def _turn(self, body: list[ast.stmt], jumps: Jumps) -> None:
        self.scopes[-1].loops.append(jumps)
        self.block(body)
        self.scopes[-1].loops.pop()
        continues, jumps.continues = jumps.continues, []
        self.arrive(continues + self.leave())

    def _for(self, node: ast.For) -> None:
        jumps = Jumps()

        def turn(item: Value) -> None:
            self.assign(node.target, item)
            self._turn(node.body, jumps)

        self.each(self.read_once(node.iter), self._changing(node), turn)
        self.block(node.orelse)
        self.arrive(jumps.breaks + self.leave())

    def _while(self, node: ast.While) -> None:
        jumps, exits, returns = Jumps(), list[Edge](), len(self.scopes[-1].returns)

        def turn(_: Value) -> None:
            # What would have raised may have been the loop's only way out.
            self.emit("if (PT_RARELY(raised)) return {raised};")
            yes, no = self.branch(node.test)
            exits.extend(no)
            if self.arrive(yes):
                self._turn(node.body, jumps)

        self.loop(None, self._changing(node), turn)
        if not (exits or jumps.breaks or len(self.scopes[-1].returns) > returns):
            raise RefusalError("this loop never ends. Give it a `break` or a `return`.")
        if self.arrive(exits):
            self.block(node.orelse)
        self.arrive(jumps.breaks + self.leave())


def _captures(pattern: ast.pattern) -> bool:
    return any(getattr(x, "name", None) or isinstance(x, ast.MatchStar) for x in ast.walk(pattern))


def _is_i64(annotation: ast.expr) -> bool:
    """By its spelling: Python never works out the annotation of a local."""
    return ast.unparse(annotation).rpartition(".")[2] == maths.i64.__name__
