"""Lists a package's commands without importing them, as most of them import torch."""

import ast
from pathlib import Path
from types import ModuleType


def commands_in(package: ModuleType) -> dict[str, str]:
    """{name: the first line of its docstring} of the modules that define `run`."""
    found = {}
    for file in sorted(Path(package.__path__[0]).glob("*.py")):
        source = file.read_text(encoding="utf-8")
        if "\ndef add_arguments(" in source and "\ndef run(" in source:
            summary = (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
            found[file.stem] = summary.rpartition("`: ")[2]
    return found
