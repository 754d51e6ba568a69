"""Runs a program that plays a game under the sanitisers, and says where it went wrong."""

import os
import re
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from puffer_train.check import CheckReport
from puffer_train.core import paths

_PLAY_SECONDS = 5
_PATIENCE_SECONDS = 10  # for the step that is under way when time is up


def seconds_for(steps: int) -> int:
    return _PLAY_SECONDS + steps // 100


def warn_of_none(report: CheckReport) -> None:
    report.warning(
        "memory",
        "memory accesses were not checked, as the compiler has no sanitisers",
        "Install its libasan and libubsan, or name another compiler in CXX.",
    )


def failure_of(
    command: Sequence[str], seconds: int, given: bytes = b"", folder: Path | None = None
) -> str | None:
    """The program stops by itself after `seconds`."""
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        cwd=folder,
        env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0:handle_abort=1"},
    ) as player:
        try:
            report = player.communicate(given, seconds + _PATIENCE_SECONDS)[1]
        except subprocess.TimeoutExpired:
            player.send_signal(signal.SIGABRT)  # the sanitiser then prints where it was
            place = _place(player.communicate()[1].decode(errors="replace"))
            return f"one call took more than {_PATIENCE_SECONDS} s, so a loop may never end{place}"
        finally:
            player.kill()
    status = player.returncode
    return _summary(report.decode(errors="replace"), status) if status else None


def _summary(report: str, status: int) -> str:
    """What went wrong, and where."""
    if undefined := re.search(r"^(.+?:\d+):\d+: runtime error: (.*)", report, re.MULTILINE):
        return f"{undefined[2]}, at {undefined[1]}"
    if panic := re.search(r"panic: (.*)[\s\S]*?^(.+?(?<!\.zig):\d+):\d+: 0x", report, re.MULTILINE):
        return f"{panic[1]}, at {panic[2]}"  # Zig's form of the same
    if kind := re.search(r"AddressSanitizer: ([\w-]+)", report):
        return kind[1] + _place(report)
    ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"{ending} {report.strip()[-300:]}".strip()


def _place(report: str) -> str:
    """The innermost line of the user's own code in a sanitiser's trace."""
    frames = re.findall(r"^\s+#\d+ 0x\w+ in .*? (/.*?:\d+)", report, re.MULTILINE)
    ours = [frame for frame in frames if not frame.startswith((str(paths.SOURCES), "/usr/"))]
    return f", at {ours[0]}" if ours else ""
