"""Finds the command, runs it, and turns its outcome into output and an exit status."""

import argparse
import contextlib
import ctypes
import gc
import importlib
import json
import logging
import math
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NoReturn

import puffer_train
from puffer_train.cli import flags
from puffer_train.config import names
from puffer_train.config.ini import Entry
from puffer_train.config.sections import KEYS
from puffer_train.core import notes
from puffer_train.core.errors import PufferError, UsageError, did_you_mean
from puffer_train.core.paths import returning_here
from puffer_train.core.streams import protect_standard_streams
from puffer_train.report.loggers import any_is_stalled
from puffer_train.report.text import printable

COMMANDS = {
    "train": "Train a policy on an environment, or go on with a run.",
    "eval": "Score a trained agent, and watch or record it.",
    "bench": "Measure the figures in the docs on this machine.",
    "check": "Test an environment against the contract.",
    "compare": "Say whether one group of runs scores higher than another.",
    "envs": "List the bundled environments, or the parameters of one.",
    "export": "Write a trained agent as one C header or ONNX file.",
    "match": "Play two players against each other, and say which is stronger.",
    "new": "Write NAME.h and NAME.ini: a small game that already trains.",
    "play": "Take a seat by keyboard, against an agent or alone.",
    "plot": "Draw runs' curves, in the terminal or to a file.",
    "rate": "Rate players on the Elo scale, from a match between every two.",
    "sweep": "Search for better settings, and write the best as a config.",
}


class NoteHandler(logging.Handler):
    """Prints notes on whatever standard error is by then."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            sys.stderr.write(f"note: {printable(record.getMessage(), keep_lines=True)}\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    wants_json = "--json" in words and not {"-h", "--help"} & set(words)
    with _stdout_to_stderr() if wants_json else contextlib.nullcontext():
        status, result = _outcome([word for word in words if word != "--json"], wants_json)
    if wants_json and os.environ.get("RANK", "0") == "0":  # under torchrun, one process speaks
        print(json.dumps(_plain(result), allow_nan=False, default=str), flush=True)
    return status


def entry_point() -> NoReturn:
    protect_standard_streams()
    status = main()
    # From here on, what a library prints as it shuts down must not follow the result.
    sys.stdout.flush()
    os.dup2(2, 1)
    if any_is_stalled():
        os._exit(status)  # wandb's exit hook would wait for ever, and the run is already saved
    gc.freeze()  # or Python would look for cycles through all that was imported
    sys.exit(status)


def _outcome(words: list[str], wants_json: bool) -> tuple[int, Any]:
    handler = NoteHandler()
    notes.logger.addHandler(handler)
    try:
        return _run(words, wants_json)
    except PufferError as error:
        print(f"error: {printable(str(error), keep_lines=True)}", file=sys.stderr)
        return error.exit_status, {"error": str(error)}
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130, {"error": "interrupted"}
    except Exception as error:
        traceback.print_exc()
        return 1, {"error": f"{type(error).__name__}: {error}"}
    finally:
        notes.logger.removeHandler(handler)


def _run(words: list[str], wants_json: bool) -> tuple[int, Any]:
    if not words or words[0] in ("-h", "--help", "help"):
        print(_overview())
        return (0 if words else 2), None
    name = words[0]
    if name == "--version":
        print(f"puffer-train {puffer_train.__version__}")
        return 0, {"version": puffer_train.__version__}
    flags.check_name(name, COMMANDS, "command")
    command = importlib.import_module(f"puffer_train.cli.{name}")
    rest, keys = flags.split_key_flags(words[1:])
    return run_command(command, f"puffer {name}", rest, keys, wants_json)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = re.sub(r"^argument (\S+): (?=must )", r"\1 ", message)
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
            advice = f" Did you mean {whole[0]!r}?" if whole else did_you_mean(word, known)
            self.error(f"unknown argument {word!r}.{advice}")
        return args


def run_command(
    command: ModuleType, title: str, words: Sequence[str], keys: list[Entry], wants_json: bool
) -> tuple[int, Any]:
    """The exit status and the result. `keys` are the `--SECTION.KEY` flags."""
    # An abbreviation that works today would break when a flag is added.
    parser = Parser(title, description=command.__doc__, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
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


def _overview() -> str:
    listing = "\n".join(f"  {name:9}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: puffer COMMAND [--json] ...     (`puffer COMMAND --help` describes one)\n\n"
        f"commands:\n{listing}\n\n{flags.keys_help()}\n\n"
        "To begin:  puffer train breakout"
    )


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Divert the descriptor too, as C libraries and child processes write to that."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)  # what printf has buffered
        os.dup2(saved, 1)
        os.close(saved)
