"""Names and calls. A function of the user's is translated anew at each of its calls."""

import ast
import builtins
import enum
import functools
import inspect
import sys
import types
from dataclasses import dataclass
from typing import Any

from puffer_train.core.errors import did_you_mean
from puffer_train.games.language.arrays import ArrayOf
from puffer_train.games.language.classes import Game
from puffer_train.games.language.fields import is_record
from puffer_train.games.translator import prelude
from puffer_train.games.translator.contract import Contract
from puffer_train.games.translator.flow import Scope
from puffer_train.games.translator.functions import NONE, folded
from puffer_train.games.translator.objects import Bound, Intrinsic, Super, bound_arguments
from puffer_train.games.translator.operators import usable
from puffer_train.games.translator.sequences import FIXED_LENGTH
from puffer_train.games.translator.source import Definition, assigned_in, definition_of
from puffer_train.games.translator.values import (
    Known,
    RefusalError,
    Value,
    bundle,
    described,
    known,
)

MOST_CALL_DEPTH = 32
_LIBRARIES = sys.stdlib_module_names | {"numpy", "torch", "jax", "scipy", "gymnasium"}
_DEBUGGING = "Put it under `if games.interpreted():`, and run the game with interpret=True."
_OWN_RANDOM = "Draw from the world's own numbers: step.random.below(n), .uniform() or .chance(p)."
_INSTEAD = {
    "print": _DEBUGGING,
    "breakpoint": _DEBUGGING,
    "pdb": _DEBUGGING,
    "random": _OWN_RANDOM,
    "numpy": "Use a games.Array, loops and `math`.",
    "time": "Count steps in a field.",
    "dict": "Use a games.Record, or an array that a number indexes.",
    "set": "Use an array of bools, or the bits of an int.",
    "map": "Write a generator, as in sum(f(x) for x in items).",
    "filter": "Write a generator, as in sum(x for x in items if x > 0).",
    "isinstance": "Keep the kind of thing in a field, as an enum.",
    "getattr": "Write the name out, or keep the values in an array.",
    "open": "Declare the file as a games.Table.",
    "collections": FIXED_LENGTH,
    "itertools": "Write the loops out.",
}
_ANY_OTHER = (
    "Work it out once at the top of the file, or write it with loops, arithmetic and `math`."
)


@dataclass(frozen=True, eq=False)
class Closure:
    """A function or a lambda that a compiled function defines."""

    node: Definition
    scope: Scope
    defaults: dict[str, Value]
    described_as = "function"


class Calls(Contract):
    def run_body(self, node: Definition) -> Value:
        """Translate it in the current scope, and give the value that its end returns."""
        raise NotImplementedError

    def named(self, name: str) -> Value:
        scope: Scope | None = self.scopes[-1]
        function = self.scopes[-1].function
        while scope:
            if name in scope.names:
                if (scope, name) not in self.path.values:
                    raise RefusalError(
                        f"`{name}` may have no value here. Give it one before the `if` or the "
                        "loop that sets it."
                    )
                return usable(self.path.values[scope, name], f"`{name}`")
            scope = scope.enclosing
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        outside = function.__globals__ if name in function.__globals__ else vars(builtins)
        try:
            return known(cells[name].cell_contents if name in cells else outside[name])
        except (KeyError, ValueError):
            pass
        hint = did_you_mean(name, [*self.scopes[-1].names, *function.__globals__])
        if name in self.keys or name in getattr(self.state.kind, "names", ()):
            hint = f" Write self.{name}."
        raise RefusalError(f"`{name}` is not defined.{hint}")

    def call(self, function: Any, values: list[Value], named: dict[str, Value]) -> Value:
        if isinstance(function, Bound):
            return self.call(function.function, [function.receiver, *values], named)
        if isinstance(function, Closure):
            scope = function.scope
            return self._inline(
                function.node, scope.function, scope, function.defaults, values, named
            )
        if result := folded(function, values, named):
            return result
        if isinstance(function, ArrayOf):
            function = Intrinsic("games.Array", functools.partial(self.new_array, function))
        elif function is super and not values:
            return self._super()
        elif getattr(type(function), "__hash__", None) and function in self.intrinsics:
            function = Intrinsic(function.__name__, self.intrinsics[function])
        elif isinstance(function, types.BuiltinFunctionType):
            function = prelude.FUNCTIONS.get(function, function)
        if isinstance(function, Intrinsic):
            bound_arguments(function.name, inspect.signature(function.run), values, named)
            return function.run(*values, **named) or NONE
        if isinstance(function, enum.EnumType) or (
            is_record(function) and not issubclass(function, Game)
        ):
            return self.new_object(function, values, named)
        if isinstance(function, types.MethodType) and not _is_foreign(function):
            return self.call(function.__func__, [Known(function.__self__), *values], named)
        if not isinstance(function, types.FunctionType) or _is_foreign(function):
            raise _not_compiled(function)
        node = definition_of(function.__code__)
        given: list[Value] = [known(x) for x in function.__defaults__ or ()]
        keywords = {name: known(x) for name, x in (function.__kwdefaults__ or {}).items()}
        return self._inline(
            node, function, None, defaults_of(node, given) | keywords, values, named
        )

    def _super(self) -> Value:
        scope = self.scopes[-1]
        code = scope.function.__code__
        if "__class__" not in code.co_freevars or not code.co_argcount:
            raise RefusalError("super() belongs in a method.")
        after = self.named("__class__")
        assert isinstance(after, Known)
        return Known(Super(self.named(code.co_varnames[0]), after.value))

    def _inline(
        self,
        node: Definition,
        function: types.FunctionType,
        enclosing: Scope | None,
        defaults: dict[str, Value],
        values: list[Value],
        named: dict[str, Value],
    ) -> Value:
        built_in = function.__module__ == prelude.__name__
        name = prelude.NAMES.get(function) or getattr(node, "name", "lambda")
        if not built_in and any(scope.node is node for scope in self.scopes):
            raise RefusalError(
                f"`{name}` calls itself, and a compiled game has no recursion. Use a loop, with "
                "an array as the stack of what is still to do."
            )
        if len(self.scopes) > MOST_CALL_DEPTH:
            raise RefusalError(f"calls may nest {MOST_CALL_DEPTH} deep. Merge some functions.")
        arguments = defaults | bound_arguments(
            name, _signature(node, tuple(defaults)), values, named
        )
        if rest := node.args.vararg:
            arguments[rest.arg] = bundle(arguments.get(rest.arg, ()))  # type: ignore[arg-type]
        scope = Scope(function, node, assigned_in(node), self.node, enclosing)
        outside = {*self.path.values, (None, "result")}
        for key, value in arguments.items():
            self.path.values[scope, key] = value if built_in else self.kept(value)
        self.scopes.append(scope)
        self.node = node
        if node.args.kwarg:
            raise RefusalError(f"**{node.args.kwarg.arg} is not compiled. Name each parameter.")
        result = self.run_body(node)
        edges = scope.returns + self.leave_with(result)
        self.node = self.scopes.pop().called_from
        for edge in edges:
            edge.state.values = {key: x for key, x in edge.state.values.items() if key in outside}
        return self.arrive_with(edges)


def defaults_of(node: Definition, given: list[Value]) -> dict[str, Value]:
    """`given` are those of its last positional parameters."""
    names = [parameter.arg for parameter in (*node.args.posonlyargs, *node.args.args)]
    return dict(zip(reversed(names), reversed(given), strict=False))


@functools.lru_cache(maxsize=1024)
def _signature(node: Definition, optional: tuple[str, ...]) -> inspect.Signature:
    kinds, args = inspect.Parameter, node.args
    groups: list[tuple[Any, list[ast.arg]]] = [
        (kinds.POSITIONAL_ONLY, args.posonlyargs),
        (kinds.POSITIONAL_OR_KEYWORD, args.args),
        (kinds.VAR_POSITIONAL, [args.vararg] if args.vararg else []),
        (kinds.KEYWORD_ONLY, args.kwonlyargs),
    ]
    return inspect.Signature(
        [
            kinds(each.arg, kind, default=... if each.arg in optional else kinds.empty)
            for kind, group in groups
            for each in group
        ]
    )


def _module_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    made_by = type(function if owner is None else owner).__module__
    return str(getattr(function, "__module__", None) or made_by)


def _is_foreign(function: Any) -> bool:
    """A user's own file may be called `queue.py`, so its place decides too."""
    file = function.__code__.co_filename
    installed = file.startswith(("<frozen", sys.base_prefix, sys.prefix))
    return installed and _module_of(function).partition(".")[0] in _LIBRARIES


def _not_compiled(function: Any) -> RefusalError:
    if not callable(function):
        return RefusalError(f"{described(Known(function))} cannot be called. Leave out the ().")
    module, name = _module_of(function), getattr(function, "__name__", type(function).__name__)
    library = "random" if "random" in module else module.partition(".")[0].lstrip("_")
    fix = _INSTEAD.get(name if library == "builtins" else library, _ANY_OTHER)
    if isinstance(function, type) and library not in (*_LIBRARIES, "puffer_train"):
        fix = "Derive it from games.Record, and declare its fields with their types."
    elif hasattr(function, "__wrapped__") and library not in _LIBRARIES:
        fix = "Leave out its decorator."
    return RefusalError(f"`{name}` cannot be called in a compiled game. {fix}")
