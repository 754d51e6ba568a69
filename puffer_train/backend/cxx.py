"""Which C++ compiler builds a game for the CPU."""

import os
import shlex
import shutil

from puffer_train.core.errors import UsageError


def cxx_command() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX names '{chosen[0]}', which is not there" if chosen else "none was found"
    raise UsageError(
        f"compiling a game's header needs a C++ compiler, and {missing}. Install one: "
        "`sudo apt install g++` (Debian, Ubuntu, WSL), `sudo dnf install gcc-c++` (Fedora) or "
        "`xcode-select --install` (macOS); or name yours in the variable CXX."
    )
