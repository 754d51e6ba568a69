"""Finds the syntax tree of a running function."""

import ast
import functools
import inspect
import linecache
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

from puffer_train.games.translator.values import RefusalError

Definition = ast.FunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.GeneratorExp

# So that a file may be edited while a process that has translated it goes on. Code objects are
# equal across files, so each has an entry for every file.
_found: "weakref.WeakKeyDictionary[CodeType, dict[str, Definition]]" = weakref.WeakKeyDictionary()


def definition_of(code: CodeType) -> Definition:
    known = _found.setdefault(code, {})
    if code.co_filename not in known:
        known[code.co_filename] = _find(code)
    return known[code.co_filename]


def _find(code: CodeType) -> Definition:
    file = code.co_filename
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise RefusalError(f"`{code.co_name}` is async, which is not compiled. Use a plain `def`.")
    if Path(file).is_file():
        linecache.cache.pop(file, None)
    text = "".join(linecache.getlines(file))
    if not text:
        raise RefusalError(
            f"the source of `{code.co_name}` cannot be found, as it came from {file}. Define the "
            "game in a file or in a notebook's cell."
        )
    definitions, compiled = _parsed(text)
    key = code.co_name, code.co_firstlineno
    # pytest rewrites asserts, and a notebook compiles a cell in pieces.
    comparable = Path(file).is_file() and "@pytest_ar" not in code.co_names
    if key not in definitions or (comparable and _essence(code) not in compiled):
        raise RefusalError(
            f"{file} has changed since Python read `{code.co_name}` from it. Import it again, or "
            "start Python anew."
        )
    if len(definitions[key]) > 1:
        raise RefusalError(f"{file}:{key[1]} has several lambdas. Give each a line of its own.")
    return definitions[key][0]


@functools.lru_cache(maxsize=16)
def _parsed(text: str) -> tuple[dict[tuple[str, int], list[Definition]], set[object]]:
    definitions: dict[tuple[str, int], list[Definition]] = {}
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        with warnings.catch_warnings(action="ignore"):  # the import has given them
            tree = ast.parse(text)
            module = compile(text, "game", "exec", flags, dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}, set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(part.lineno for part in node.decorator_list)])
            definitions.setdefault((node.name, first), []).append(node)
        elif isinstance(node, ast.Lambda):
            definitions.setdefault(("<lambda>", node.lineno), []).append(node)
    return definitions, {_essence(code) for code in _nested(module)}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _essence(code: CodeType) -> object:
    constants = [x for x in code.co_consts if isinstance(x, int | float | tuple)]
    return code.co_firstlineno, code.co_code, code.co_names, tuple(constants)


@functools.lru_cache(maxsize=4096)
def assigned_in(node: ast.AST) -> frozenset[str]:
    """The names that its parts bind in its own scope."""
    names, waiting = set(), list(ast.iter_child_nodes(node))
    while waiting:
        part = waiting.pop()
        if isinstance(part, ast.Name) and not isinstance(part.ctx, ast.Load):
            names.add(part.id)
        elif isinstance(part, ast.FunctionDef | ast.MatchAs) and part.name:
            names.add(part.name)
        elif isinstance(part, ast.arg):
            names.add(part.arg)
        if not isinstance(part, Definition | Comprehension):
            waiting += ast.iter_child_nodes(part)
    return frozenset(names)
