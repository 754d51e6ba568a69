"""Expressions, in Python's order and with its short circuits."""

import ast
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from puffer_train.games.language.arrays import ArrayOf
from puffer_train.games.language.fields import INT, LONG, array_of
from puffer_train.games.translator import prelude
from puffer_train.games.translator.calls import Calls, Closure, defaults_of
from puffer_train.games.translator.flow import MOST_NESTING, Edge, Scope, Variable
from puffer_train.games.translator.objects import class_of
from puffer_train.games.translator.operators import OPERATORS, constant_of, is_own, usable
from puffer_train.games.translator.sequences import FIXED_LENGTH, is_array
from puffer_train.games.translator.source import Comprehension, Definition, assigned_in
from puffer_train.games.translator.values import (
    LONGEST_TUPLE,
    Known,
    RefusalError,
    Value,
    bundle,
    described,
    scalar_kind,
    united,
)

Branches = tuple[list[Edge], list[Edge]]  # taken if true, and if false
_MOST_METRIC_TURNS = 32
_REFUSED: dict[type, str] = {
    ast.Yield: "`yield` is not compiled. Fill an array, or do the work inside the loop.",
    ast.YieldFrom: "`yield from` is not compiled. Do the work inside the loop.",
    ast.DictComp: "a dict cannot be made here. Define it at the top of the file, or use an array.",
    ast.SetComp: "a set cannot be made here. Use an array of bools, or the bits of an int.",
    ast.Starred: "`*` cannot stand here. Name each item.",
}


@dataclass(frozen=True, eq=False)
class Generator:
    node: Comprehension
    scope: Scope
    first: Value  # its outermost iterable, which Python works out at once
    once = True
    described_as = "generator"


class Expressions(Calls):
    unrolls = False  # whether short loops are written out, so that a metric's name is known in them

    def assign(self, target: ast.expr, value: Value) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def at(self, node: ast.AST) -> Iterator[None]:
        """An exception leaves `node` as it is, which is how a refusal finds its line."""
        outer, self.node, self.depth = self.node, node, self.depth + 1
        self.spend(0.125)  # even what is worked out now must not take for ever
        if self.depth > MOST_NESTING:
            raise RefusalError(
                f"statements, expressions and calls may nest {MOST_NESTING} deep in all. Keep "
                "parts of this in variables."
            )
        yield
        self.node, self.depth = outer, self.depth - 1

    def evaluate(self, node: ast.expr) -> Value:
        with self.at(node):
            return self._evaluate(node)

    def _evaluate(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant():
                return Known(node.value)
            case ast.Name():
                return self.named(node.id)
            case ast.Attribute():
                return self.attribute(self.evaluate(node.value), self.mangled(node.attr))
            case ast.Subscript():
                return self._subscript(node)
            case ast.Call():
                return self._call(node)
            case ast.BinOp():
                return self.operate(node.op, self.evaluate(node.left), self.evaluate(node.right))
            case ast.UnaryOp():
                operand = self.evaluate(node.operand)
                if isinstance(node.op, ast.USub) and is_own(class_of(operand), "__neg__"):
                    return self.call(class_of(operand).__neg__, [operand], {})
                return self.unary(node.op, operand)
            case ast.Compare():
                return self._comparisons(node)
            case ast.BoolOp():
                return self._first_deciding(node)
            case ast.IfExp():
                results = []
                for edges, side in zip(
                    self.branch(node.test), (node.body, node.orelse), strict=True
                ):
                    if self.arrive(edges):
                        results += self.leave_with(self.evaluate(side))
                return self.arrive_with(results)
            case ast.NamedExpr():
                if isinstance(self.scopes[-1].node, Comprehension):
                    raise RefusalError("`:=` cannot stand in a comprehension. Write a loop.")
                self.assign(node.target, self.evaluate(node.value))
                return self.named(node.target.id)
            case ast.Tuple():
                return bundle(self._items_of(node.elts))
            case ast.List():
                return self._new_list(self._items_of(node.elts))
            case ast.ListComp():
                return self._comprehension(node)
            case ast.GeneratorExp():
                return Known(self._generator(node))
            case ast.Lambda():
                return self.closure(node)
            case ast.Dict() | ast.Set() | ast.JoinedStr() | ast.FormattedValue() | ast.Slice():
                return Known(self._constant(node))
        raise RefusalError(
            _REFUSED.get(type(node), "this is not compiled. Use a plain expression.")
        )

    def mangled(self, name: str) -> str:
        """A private name as Python spells it inside a class."""
        *owners, _ = self.scopes[-1].function.__qualname__.split(".")
        private = name.startswith("__") and not name.endswith("__")
        return f"_{owners[-1].lstrip('_')}{name}" if private and owners else name

    def closure(self, node: Definition) -> Value:
        given = [self.kept(self.evaluate(default)) for default in node.args.defaults]
        defaults = defaults_of(node, given)
        for parameter, default in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True):
            if default:
                defaults[parameter.arg] = self.kept(self.evaluate(default))
        return Known(Closure(node, self.scopes[-1], defaults))

    def _constant(self, node: ast.expr) -> Any:
        """Something that a compiled game has only if all its parts are known."""

        def part(child: ast.expr | None, refusal: str) -> Any:
            value = self.evaluate(child) if child else Known(None)
            if not isinstance(value, Known):
                raise RefusalError(refusal)
            return value.value

        match node:
            case ast.Slice():
                refusal = "this slice needs constant bounds. Write a loop over a range."
                bounds = [part(child, refusal) for child in (node.lower, node.upper, node.step)]
                if bounds[2] == 0 or not all(isinstance(x, int | None) for x in bounds):
                    raise RefusalError("a slice takes whole numbers, and a step that is not 0.")
                return slice(*bounds)
            case ast.Set() if node.elts:
                return frozenset(part(child, _REFUSED[ast.SetComp]) for child in node.elts)
            case ast.Dict() if node.keys and all(node.keys):
                pairs, refusal = zip(node.keys, node.values, strict=True), _REFUSED[ast.DictComp]
                return {part(key, refusal): part(value, refusal) for key, value in pairs}
            case ast.JoinedStr():
                return "".join(part(child, "") for child in node.values)
            case ast.FormattedValue():
                refusal = "text cannot be put together in a compiled game. Do that in `draw`."
                shown = part(node.value, refusal)
                shown = {114: repr, 115: str, 97: ascii}.get(node.conversion, lambda x: x)(shown)
                return format(shown, part(node.format_spec, refusal) or "")
        raise RefusalError(_REFUSED[ast.DictComp])

    def _items_of(self, nodes: Sequence[ast.expr]) -> list[Value]:
        items = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += self.unpacked(self.read_once(node.value))
            else:
                items.append(self.evaluate(node))
        return items

    def read_once(self, node: ast.expr) -> Value:
        """For a place where nothing can change it, so that a list may as well be a tuple."""
        items = node.elts if isinstance(node, ast.List) else []
        if 0 < len(items) <= LONGEST_TUPLE and not any(isinstance(x, ast.Starred) for x in items):
            return bundle(self._items_of(items))
        return self.evaluate(node)

    def _new_list(self, items: list[Value]) -> Value:
        if not items:
            raise RefusalError(f"a list cannot start empty and grow. {FIXED_LENGTH}")
        kind: Any = self.stored_kind(items[0])
        for item in items[1:]:
            if not (kind := united(kind, self.stored_kind(item))):
                raise RefusalError("a list's items must be of one type. Use a tuple or a record.")
        made = self.allocate(array_of(kind, len(items)))
        for index, item in enumerate(items):
            self.store(self.element_slot(made, str(index)), item)
        return made

    def _subscript(self, node: ast.Subscript) -> Value:
        container = (
            self.read_once(node.value) if _is_index(node.slice) else self.evaluate(node.value)
        )
        if isinstance(node.slice, ast.Slice) and not node.slice.step:
            ends = node.slice.lower, node.slice.upper
            start, stop = (self.evaluate(end) if end else Known(None) for end in ends)
            return self.between(container, start, stop)
        index = self.evaluate(node.slice)
        if isinstance(container, Known) and container.value is ArrayOf:
            if not isinstance(index, Known):
                raise RefusalError(f"an array's length must be known. {FIXED_LENGTH}")
            return Known(ArrayOf.__class_getitem__(index.value))
        return self.item(container, index)

    def _call(self, node: ast.Call) -> Value:
        callee = usable(self.evaluate(node.func), "this function")
        if not isinstance(callee, Known):
            raise RefusalError(f"{described(callee)} cannot be called. Leave out the ().")
        function, only = callee.value, node.args[0] if len(node.args) == 1 else None
        if isinstance(only, ast.ListComp) and any(function is x for x in (sum, min, max, len)):
            with self.at(only):
                values: list[Value] = [Known(self._generator(only))]
            function = prelude.length if function is len else function
        elif isinstance(only, ast.GeneratorExp) and any(
            function is x for x in (list, tuple, sorted)
        ):
            with self.at(only):
                values = [self._comprehension(only)]
        elif function is print:  # before its f-string, which would be refused with less help
            values = []
        else:
            values = self._items_of(node.args)
        if not all(keyword.arg for keyword in node.keywords):
            raise RefusalError("`**` is not compiled in a call. Name each argument.")
        named = {str(keyword.arg): self.evaluate(keyword.value) for keyword in node.keywords}
        return self.call(function, values, named)

    def operate(self, operator: ast.operator, left: Value, right: Value) -> Value:
        sign, function = OPERATORS[type(operator)]
        name = function.__name__.rstrip("_")
        for method, first, second in ((f"__{name}__", left, right), (f"__r{name}__", right, left)):
            if is_own(class_of(first), method):
                return self.call(getattr(class_of(first), method), [first, second], {})
        lists = [is_array(x) or class_of(x) is list for x in (left, right)]
        if sign == "+" and all(lists):
            return self._new_list(self.unpacked(left) + self.unpacked(right))
        if sign == "*" and any(lists):
            return self.repeated(*((left, right) if lists[0] else (right, left)))
        return self.binary(sign, left, right)

    def _comparisons(self, node: ast.Compare) -> Value:
        left, results = self.evaluate(node.left), list[Edge]()
        for operator, other in zip(node.ops, node.comparators, strict=True):
            looks_in = isinstance(operator, ast.In | ast.NotIn)
            right = self.read_once(other) if looks_in else self.evaluate(other)
            holds = self._comparison(operator, left, right)
            if other is node.comparators[-1]:
                return self.arrive_with(results + self.leave_with(holds)) if results else holds
            yes, no = self.fork(holds)
            if self.arrive(no):
                results += self.leave_with(Known(False))
            if not self.arrive(yes):
                break
            left = right
        return self.arrive_with(results)

    def _comparison(self, operator: ast.cmpop, left: Value, right: Value) -> Value:
        if isinstance(operator, ast.Is | ast.IsNot):
            holds = self.identical(left, right)
        elif isinstance(operator, ast.In | ast.NotIn):
            bounds = getattr(right.value, "bounds", None) if isinstance(right, Known) else None
            if (
                isinstance(right, Known)
                and isinstance(right.value, range)
                and right.value.step == 1
            ):
                bounds = Known(right.value.start), Known(right.value.stop)
            if bounds and scalar_kind(left) in (INT, LONG):
                above, below = (
                    self.compare(">=", left, bounds[0]),
                    self.compare("<", left, bounds[1]),
                )
                holds = self.binary("&", above, below)
            else:
                holds = self.contains(right, left)
        else:
            return self.compare(OPERATORS[type(operator)][0], left, right)
        return self.negation(holds) if isinstance(operator, ast.IsNot | ast.NotIn) else holds

    def _first_deciding(self, node: ast.BoolOp) -> Value:
        """`and` and `or` give one of their operands."""
        results = []
        for operand in node.values[:-1]:
            value = self.evaluate(operand)
            yes, no = self.fork(self.truth(value))
            decided, undecided = (no, yes) if isinstance(node.op, ast.And) else (yes, no)
            if self.arrive(decided):
                results += self.leave_with(value)
            if not self.arrive(undecided):
                return self.arrive_with(results)
        last = self.evaluate(node.values[-1])
        return self.arrive_with(results + self.leave_with(last))

    def branch(self, node: ast.expr) -> Branches:
        """A condition, of which only the truth matters."""
        with self.at(node):
            if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
                return self.branch(node.operand)[::-1]
            if not isinstance(node, ast.BoolOp):
                return self.fork(self.truth(self._evaluate(node)))
            both, decided = isinstance(node.op, ast.And), list[Edge]()
            undecided = self.leave()
            for operand in node.values:
                if not self.arrive(undecided):
                    break
                yes, no = self.branch(operand)
                decided, undecided = (decided + no, yes) if both else (decided + yes, no)
            return (undecided, decided) if both else (decided, undecided)

    def each(self, items: Value, changing: list[Variable], body: Callable[[Value], None]) -> None:
        """Translate `body`, which may set the `changing` variables, for each of the items."""
        if isinstance(items, Known) and isinstance(items.value, Generator):
            return self._generate(items.value, 0, changing, body)
        walk = self.walk(items)
        count = constant_of(walk.length)
        most = LONGEST_TUPLE if walk.uneven else _MOST_METRIC_TURNS * self.unrolls
        if count is None or count > most:
            return self.loop(walk, changing, body)
        for turn in range(count):
            if self.reachable:
                self.turns.append(turn)
                body(walk.at(Known(turn)))
                self.turns.pop()
        return None

    def _generator(self, node: Comprehension) -> Generator:
        outer = self.scopes[-1]
        scope = Scope(outer.function, node, assigned_in(node), None, outer)
        return Generator(node, scope, self.read_once(node.generators[0].iter))

    @contextlib.contextmanager
    def _inside(self, generator: Generator) -> Iterator[None]:
        generator.scope.called_from, self.node = self.node, generator.node
        self.scopes.append(generator.scope)
        yield
        self.node = self.scopes.pop().called_from

    def _generate(
        self,
        generator: Generator,
        depth: int,
        changing: list[Variable],
        body: Callable[[Value], None],
    ) -> None:
        clauses, items = generator.node.generators, generator.first
        if depth:
            with self._inside(generator):
                last = depth == len(clauses)
                items = (
                    self.evaluate(generator.node.elt)
                    if last
                    else self.read_once(clauses[depth].iter)
                )
            if last:
                return body(items)

        def turn(item: Value) -> None:
            skipped = []
            with self._inside(generator):
                self.assign(clauses[depth].target, item)
                for condition in clauses[depth].ifs:
                    if self.reachable:
                        yes, no = self.branch(condition)
                        skipped += no
                        self.arrive(yes)
            if self.reachable:
                self._generate(generator, depth + 1, changing, body)
            self.arrive(skipped + self.leave())

        self.turns.append(clauses[depth])
        self.each(items, changing, turn)
        self.turns.pop()
        return None

    def _comprehension(self, node: Comprehension) -> Value:
        generator, clause = self._generator(node), node.generators[0]
        if len(node.generators) > 1 or clause.ifs:
            raise RefusalError(
                "a list may be made with one `for` and no `if`, so that its length is known. Give "
                "this straight to sum, min, max or len, or define it at the top of the file."
            )
        source = self.walk(generator.first)

        def at(turn: Value) -> Value:
            item = source.at(turn)
            with self._inside(generator):
                self.assign(clause.target, item)
                return self.evaluate(node.elt)

        return self.listed(replace(source, at=at))


def _is_index(node: ast.expr) -> bool:
    return not isinstance(node, ast.Slice | ast.Tuple)
