"""Which C++ compiler builds a game for the CPU: the machine's, else the extra `compiler`'s."""

import importlib.util
import os
import shlex
import shutil
from pathlib import Path

from puffer_train.core.errors import UsageError

# Left to itself, Zig compiles for this processor alone, with checks and debugging information.
_ZIG = ("c++", "-mcpu=baseline", "-fno-sanitize=undefined", "-g0")


def cxx_command() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    if chosen:
        raise UsageError(
            f"compiling a game needs a C++ compiler, and CXX names '{chosen[0]}', which is not "
            "there. Correct the variable, or unset it."
        )
    if (wheel := importlib.util.find_spec("ziglang")) and wheel.origin:
        return [str(Path(wheel.origin).with_name("zig")), *_ZIG]
    raise UsageError(
        "compiling a game needs a C++ compiler, and none was found. The extra `compiler` brings "
        'one (ziglang): in a clone of puffer-train, run pip install ".[compiler]". Or install your '
        "system's: `sudo apt install g++` (Debian, Ubuntu, WSL), `sudo dnf install gcc-c++` "
        "(Fedora) or `xcode-select --install` (macOS); or name yours in the variable CXX."
    )


def expected_wait() -> str:
    """What to add to the note that a compile has begun."""
    by_zig = tuple(cxx_command()[1:]) == _ZIG
    return " with Zig, whose first use on a machine takes a minute or two" if by_zig else ""
