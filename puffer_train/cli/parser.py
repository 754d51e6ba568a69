"""Parses one command's arguments and runs it.

A command is a module with `add_arguments(parser)` and `run(args)`, which returns what `--json`
prints. It may define `show(result)`, which prints for a person instead, and may set
`args.exit_status`.
"""

import argparse
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NoReturn

from puffer_train.config import names
from puffer_train.config.ini import Entry
from puffer_train.config.sections import KEYS
from puffer_train.core.errors import UsageError
from puffer_train.core.paths import returning_here


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        options.setdefault("formatter_class", argparse.RawDescriptionHelpFormatter)
        options["allow_abbrev"] = False  # one that works today would break when a flag is added
        super().__init__(**options)

    def error(self, message: str) -> NoReturn:
        sentence = message if message.endswith((".", "?")) else message + "."
        raise UsageError(f"{sentence} See `{self.prog} --help`.")

    def parse_all(self, words: Sequence[str]) -> argparse.Namespace:
        args, unknown = self.parse_known_args(words)
        if unknown:
            word = unknown[0].partition("=")[0]
            known = list(self._option_string_actions)
            if hasattr(args, "key_sections"):
                known += [f"--{name}" for name in KEYS]
            whole = [flag for flag in known if flag.endswith("." + names.plain(word.lstrip("-")))]
            advice = f" Did you mean {whole[0]!r}?" if whole else names.suggestion(word, known)
            self.error(f"unknown argument {word!r}.{advice}")
        return args


def run_command(
    command: ModuleType, title: str, words: Sequence[str], keys: list[Entry], wants_json: bool
) -> tuple[int, Any]:
    """The exit status and the result. `keys` are the `--SECTION.KEY` flags."""
    parser = Parser(prog=title, description=command.__doc__)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON value")
    command.add_arguments(parser)
    try:
        args = parser.parse_all(words)
    except SystemExit:  # --help
        return 0, None
    args.json, args.keys, args.exit_status = wants_json, keys, 0
    _check_keys(keys, getattr(args, "key_sections", None), title)
    with returning_here():
        result = command.run(args)
    if not wants_json and hasattr(command, "show"):
        command.show(result)
    return args.exit_status, result


def _check_keys(keys: list[Entry], sections: Sequence[str] | None, title: str) -> None:
    for entry in keys:
        if sections is None:
            raise entry.error(f"`{title}` takes no config keys.")
        if sections and names.plain(entry.section) not in sections:
            taken = " and ".join(f"--{section}.KEY" for section in sections)
            raise entry.error(f"`{title}` takes only {taken}.")
