"""Plays a game in a process of its own, under the address and undefined-behaviour sanitisers."""

import os
import re
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from puffer_train.core import paths
from puffer_train.games.game import Game
from puffer_train.games.library import compiler_output, run_compiler

_SANITIZERS = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
# Plain `bounds` lets an array at the end of a struct run over. Only GCC has the strict kind.
_ATTEMPTS = ((*_SANITIZERS, "-fsanitize=bounds-strict"), _SANITIZERS)
_PATIENCE_SECONDS = 10  # for the step that is under way when time is up


@dataclass(frozen=True)
class Verdict:
    sanitized: bool  # false where the compiler has no sanitisers: then only a crash is seen
    failure: str | None


def play_sanitized(game: Game, seed: int, steps: int, seconds: int) -> Verdict:
    """Plays until the steps or the seconds are spent."""
    numbers = (seed % 2**64, steps, seconds)
    blocks = [game.setup.tobytes(), *(np.uint64(number).tobytes() for number in numbers)]
    for key, table in game.arrays.items():
        blocks += [np.int64(game.parameters[key].offset).tobytes(), table.tobytes()]
    header = game.library.header
    with tempfile.TemporaryDirectory(prefix="puffer-check-") as folder:
        program = str(Path(folder, "play"))
        build = ("-O0", "-g1", str(paths.SOURCES / "game" / "sanitized_play.cpp"), "-o", program)
        sanitized = any(run_compiler(header, *build, *x).returncode == 0 for x in _ATTEMPTS)
        if not sanitized:
            compiler_output(header, *build)
        with subprocess.Popen(
            [program],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0:handle_abort=1"},
        ) as player:
            given = b"".join(np.int64(len(block)).tobytes() + block for block in blocks)
            try:
                report = player.communicate(given, seconds + _PATIENCE_SECONDS)[1]
            except subprocess.TimeoutExpired:
                player.send_signal(signal.SIGABRT)  # the sanitiser then prints where it was
                place = _place(player.communicate()[1].decode(errors="replace"))
                failure = f"one call took more than {_PATIENCE_SECONDS} s, so a loop may never end"
                return Verdict(sanitized, failure + place)
            finally:
                player.kill()
    if player.returncode == 0:
        return Verdict(sanitized, None)
    return Verdict(sanitized, _summary(report.decode(errors="replace"), player.returncode))


def _summary(report: str, status: int) -> str:
    """What went wrong, and where."""
    if undefined := re.search(r"^(.+?:\d+):\d+: runtime error: (.*)", report, re.MULTILINE):
        return f"{undefined[2]}, at {undefined[1]}"
    if kind := re.search(r"AddressSanitizer: ([\w-]+)", report):
        return kind[1] + _place(report)
    ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"{ending} {report.strip()[-300:]}".strip()


def _place(report: str) -> str:
    """The innermost line of the user's own code in a sanitiser's trace."""
    frames = re.findall(r"^\s+#\d+ 0x\w+ in .*? (/.*?:\d+)", report, re.MULTILINE)
    ours = [frame for frame in frames if not frame.startswith((str(paths.SOURCES), "/usr/"))]
    return f", at {ours[0]}" if ours else ""
