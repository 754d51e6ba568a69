"""Finds a game's compiled code: in the extension if it is bundled, else by compiling its header."""

import ctypes
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from puffer_train.backend import cpu
from puffer_train.core import paths
from puffer_train.core.atomic import write_atomically
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note
from puffer_train.core.user_code import did_you_mean
from puffer_train.games.interface import GameInterface

# Without contraction, a game plays the same on every processor.
_LANGUAGE = ("-std=c++17", "-ffp-contract=off", "-fno-math-errno", "-Werror=return-type")
_LIBRARY = ("-O3", "-shared", "-fPIC", "-fvisibility=hidden")
_ERROR_LINES = 30

_loaded: dict[str, ctypes.CDLL] = {}


@dataclass(frozen=True)
class GameLibrary:
    name: str
    header: Path
    digest: str  # of the header and of the user's files that it includes
    interface: GameInterface


def load_library(name: str) -> GameLibrary:
    """`name` is a bundled game's, or the path of a header."""
    if name.endswith(".h"):
        header = Path(name).expanduser().resolve()
        if not header.is_file():
            hint = did_you_mean(header.name, (other.name for other in header.parent.glob("*.h")))
            raise UsageError(f"there is no file {name}.{hint or ' `puffer new NAME` writes one.'}")
        return _compiled(header)
    name = name.removeprefix("puffer_")
    games = {header.stem: header for header in paths.GAMES.glob("*.h")}
    if name not in games:
        raise UsageError(
            f"there is no native game '{name}'.{did_you_mean(name, games)} "
            "`puffer envs` lists the bundled ones, and your own is named by its path: GAME.h."
        )
    if cpu.unavailable():
        return _compiled(games[name])
    interface = GameInterface.from_address(cpu.kernel(f"game_{name}")())
    return GameLibrary(name, games[name], _digest([games[name]]), interface)


def run_compiler(header: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Run the C++ compiler with the header as PT_GAME_HEADER."""
    if '"' in str(header):
        raise UsageError(f"C++ cannot include a path with a double quote in it. Rename {header}.")
    command = [*_compiler(), *_LANGUAGE, f"-I{paths.SOURCES}", f'-DPT_GAME_HEADER="{header}"']
    return subprocess.run(
        [*command, *arguments], capture_output=True, text=True, errors="replace", check=False
    )


def _compiler() -> list[str]:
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


def compiler_output(header: Path, *arguments: str) -> str:
    """As `run_compiler`, but a failure is raised with the lines of the header at fault."""
    result = run_compiler(header, *arguments)
    if result.returncode:
        lines = [
            line
            for line in result.stderr.splitlines()
            if not re.match(r"In file included from|\s+from ", line)
        ]
        more = ["..."] if len(lines) > _ERROR_LINES else []
        raise UsageError(
            "\n".join([f"{header.name} does not compile:", *lines[:_ERROR_LINES], *more])
        )
    return result.stdout


def _digest(files: list[Path], *words: str) -> str:
    parts = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    return hashlib.sha256(repr([parts, words]).encode()).hexdigest()[:32]


def _compiled(header: Path) -> GameLibrary:
    source, entry_source = (paths.SOURCES / "game" / x for x in ("library.cpp", "crash_notice.cpp"))
    rule = compiler_output(header, "-MM", "-MT", "game", str(source)).replace("\\\n", " ")
    words = re.findall(r"(?:\\.|\S)+", rule)[1:]
    files = [Path(re.sub(r"\\([ #])", r"\1", word).replace("$$", "$")).resolve() for word in words]
    digest = _digest([file for file in files if not file.is_relative_to(paths.SOURCES)])
    key = _digest(
        [*files, entry_source],
        str(header),
        *_compiler(),
        *_LANGUAGE,
        *_LIBRARY,
        platform.platform(),
    )
    if key not in _loaded:
        cached = paths.cache_dir() / "games" / f"{header.stem}-{key}"
        with tempfile.TemporaryDirectory(prefix="puffer-game-") as folder:
            library = Path(folder, f"{key}.so")
            if code := _read_cached(cached):
                library.write_bytes(code)
            else:
                note(f"compiling {header.name}")
                compiler_output(
                    header, *_LIBRARY, str(source), str(entry_source), "-o", str(library)
                )
                _write_cached(cached, library.read_bytes())
            _loaded[key] = _load(library, header)
    entry = _loaded[key].pt_game
    entry.restype = ctypes.c_void_p
    return GameLibrary(header.stem, header, digest, GameInterface.from_address(entry()))


def _load(library: Path, header: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise UsageError(
            f"{header.name} compiles but cannot be loaded: {error}. Define every function that it "
            "declares, and let TMPDIR name a folder from which programs may run."
        ) from error


def _read_cached(path: Path) -> bytes | None:
    """A library that was cut short would crash its loader, so it is stored after its checksum."""
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    return None


def _write_cached(path: Path, code: bytes) -> None:
    with suppress(OSError):  # a cache that cannot be written costs only the next compilation
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(code).digest() + code)
