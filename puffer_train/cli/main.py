"""Finds the command, runs it, and turns its outcome into output and an exit status."""

import contextlib
import importlib
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

import puffer_train
from puffer_train import cli
from puffer_train.cli import flags, output
from puffer_train.cli.discovery import commands_in
from puffer_train.cli.parser import run_command
from puffer_train.config import names, reference
from puffer_train.core import notes
from puffer_train.core.errors import PufferError, UsageError
from puffer_train.core.streams import protect_standard_streams
from puffer_train.report.background import any_is_stalled
from puffer_train.report.text import printable


class NoteHandler(logging.Handler):
    """Prints notes on whatever standard error is by then."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            sys.stderr.write(f"note: {printable(record.getMessage(), keep_lines=True)}\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    wants_json = "--json" in words and not {"-h", "--help"} & set(words)
    with output.stdout_to_stderr() if wants_json else contextlib.nullcontext():
        status, result = _outcome([word for word in words if word != "--json"], wants_json)
    if wants_json and os.environ.get("RANK", "0") == "0":  # under torchrun, one process speaks
        print(output.to_json(result), flush=True)
    return status


def entry_point() -> NoReturn:
    protect_standard_streams()
    status = main()
    # From here on, what a library prints as it shuts down must not follow the result.
    sys.stdout.flush()
    os.dup2(2, 1)
    if any_is_stalled():
        os._exit(status)  # wandb's exit hook would wait for ever, and the run is already saved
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
    commands = commands_in(cli)
    if not words or words[0] in ("-h", "--help", "help"):
        print(_overview(commands))
        return (0 if words else 2), None
    name = words[0]
    if name == "--version":
        print(f"puffer-train {puffer_train.__version__}")
        return 0, {"version": puffer_train.__version__}
    if name not in commands:
        advice = names.suggestion(name, commands) or f" The commands are {', '.join(commands)}."
        raise UsageError(f"unknown command {name!r}.{advice}")
    command = importlib.import_module(f"{cli.__name__}.{name}")
    rest, keys = flags.split_key_flags(words[1:])
    return run_command(command, f"puffer {name}", rest, keys, wants_json)


def _overview(commands: dict[str, str]) -> str:
    order = sorted(commands, key=lambda name: (name != "train", name != "eval", name))
    listing = "\n".join(f"  {name:8}{commands[name]}" for name in order)
    return (
        "usage: puffer COMMAND [--json] ...     (`puffer COMMAND --help` describes one)\n\n"
        f"commands:\n{listing}\n\n{reference.help_text()}\n\n"
        "To begin:  puffer train breakout"
    )
