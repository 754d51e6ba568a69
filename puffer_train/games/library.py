"""Finds a game's compiled code: in the extension if it is bundled, else by compiling its header."""

import contextlib
import ctypes
import hashlib
import platform
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from puffer_train.backend import cpu
from puffer_train.backend.cache import cached
from puffer_train.backend.cxx import cxx_command, expected_wait
from puffer_train.core import paths
from puffer_train.core.errors import RunError, UsageError, did_you_mean
from puffer_train.core.notes import note
from puffer_train.games.interface import GameInterface
from puffer_train.games.watchdog import WATCHDOG

# Without contraction, a game plays the same on every processor.
_LANGUAGE = ("-std=c++17", "-ffp-contract=off", "-fno-math-errno", "-Werror=return-type")
_CODE = ("-O3", "-fPIC", "-fvisibility=hidden", "-pthread")
_ERROR_LINES = 30
_LIBRARY_SOURCE, _GUARD_SOURCE = (paths.SOURCES / "game" / x for x in ("library.cpp", "guard.cpp"))

_loaded: dict[str, GameInterface] = {}
_pointers: dict[str, str] = {}


class CompilerError(UsageError):
    pass


@dataclass(frozen=True)
class GameLibrary:
    name: str
    header: Path
    file: Path  # that its author wrote: the header, or what it was translated from
    digest: str  # of the header and of the user's files that it includes
    interface: GameInterface
    pointer: str = ""  # a member of its state that is one

    @property
    def bundled(self) -> bool:
        return self.file.parent == paths.GAMES


def load_library(name: str) -> GameLibrary:
    """`name` is a bundled game's, or the path of a header."""
    if name.endswith(".h"):
        header = Path(name).expanduser().resolve()
        if not header.is_file():
            hint = did_you_mean(header.name, (other.name for other in header.parent.glob("*.h")))
            raise UsageError(f"there is no file {name}.{hint or ' `puffer new NAME` writes one.'}")
        return _compiled(header)
    name = name.removeprefix("puffer_")
    games = paths.bundled_games()
    if name not in games:
        raise UsageError(
            f"there is no native game '{name}'.{did_you_mean(name, games)} "
            "`puffer envs` lists the bundled ones, and your own is GAME.h or FILE.py:Class."
        )
    if cpu.unavailable():
        return _compiled(games[name])
    interface = GameInterface.from_address(cpu.kernel(f"game_{name}")())
    return GameLibrary(name, games[name], games[name], digest_of([games[name]]), interface)


def run_compiler(header: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Run the C++ compiler with the header as PT_GAME_HEADER."""
    if '"' in str(header):
        raise UsageError(f"C++ cannot include a path with a double quote in it. Rename {header}.")
    command = [*cxx_command(), *_LANGUAGE, f"-I{paths.SOURCES}", f'-DPT_GAME_HEADER="{header}"']
    return subprocess.run(
        [*command, *arguments], capture_output=True, text=True, errors="replace", check=False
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
        raise CompilerError(
            "\n".join([f"{header.name} does not compile:", *lines[:_ERROR_LINES], *more])
        )
    return result.stdout


def digest_of(files: list[Path], *words: str) -> str:
    parts = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    return hashlib.sha256(repr([parts, words]).encode()).hexdigest()[:32]


def translated_library(header: Path, name: str, file: Path) -> GameLibrary:
    """Of a header that was translated from `file`: it holds no pointer and includes no other."""
    try:
        interface = _built(header, file, _runner_sources(), "-DPT_TRANSLATED", "-w")
    except CompilerError as error:
        log = header.with_suffix(".log")
        with contextlib.suppress(OSError):
            log.write_text(str(error))
        raise RunError(
            f"{name} is within the language, but {cxx_command()[0]} could not build it. Name "
            f"another C++17 compiler in CXX, or report it as a fault of puffer-train with {log}."
        ) from None
    return GameLibrary(name, header, file, digest_of([header]), interface)


def files_in_rule(rule: str) -> list[Path]:
    """Those that the compiler's -MM lists."""
    words = re.findall(r"(?:\\.|\S)+", rule.replace("\\\n", " "))[1:]
    return [Path(re.sub(r"\\([ #])", r"\1", word).replace("$$", "$")).resolve() for word in words]


def _compiled(header: Path) -> GameLibrary:
    files = files_in_rule(compiler_output(header, "-MM", "-MT", "game", str(_LIBRARY_SOURCE)))
    digest = digest_of([file for file in files if not file.is_relative_to(paths.SOURCES)])
    interface = _built(header, header, files)
    if interface.host_only:
        return GameLibrary(header.stem, header, header, digest, interface)
    key = f"{header.stem}-{digest_of(files, str(header), *cxx_command())}-pointer"
    if key not in _pointers:
        _pointers[key] = cached(key, lambda: _first_pointer(header), "games").decode()
        if _pointers[key]:
            note(
                f"The state in {header} holds a pointer, `{_pointers[key]}`, which goes stale "
                "when a world is copied: a resumed run starts new episodes, and a GPU may play "
                "wrongly. Keep an index in its place."
            )
    return GameLibrary(header.stem, header, header, digest, interface, _pointers[key])


def _built(header: Path, file: Path, included: list[Path], *flags: str) -> GameInterface:
    """Compiled unless it is in the cache, loaded and watched. `file` is what messages name."""
    build = (*cxx_command(), *_LANGUAGE, *_CODE, platform.platform())
    linked = link_flags(header)
    inputs = [header, *included, *_runner_sources(), *filter(Path.is_file, map(Path, linked))]
    key = f"{header.stem}-{digest_of(inputs, str(header), *build)}"
    if key not in _loaded:
        with tempfile.TemporaryDirectory(prefix="puffer-game-") as folder:
            library, game, guard = (Path(folder, x) for x in (f"{key}.so", "game.o", "guard.o"))

            def compile_part(source: Path, built: Path) -> bytes:
                compiler_output(header, *_CODE, *flags, "-c", str(source), "-o", str(built))
                return built.read_bytes()

            def compile_game() -> bytes:
                from concurrent.futures import ThreadPoolExecutor

                note(f"compiling {file.name}{expected_wait()}")
                shared = f"guard-{digest_of(_runner_sources(), *build)}"
                with ThreadPoolExecutor(1) as beside:
                    compiling = beside.submit(compile_part, _LIBRARY_SOURCE, game)
                    guard.write_bytes(
                        cached(shared, lambda: compile_part(_GUARD_SOURCE, guard), "games")
                    )
                    compiling.result()
                parts = (str(game), str(guard), *linked)
                compiler_output(header, *_CODE, "-shared", *parts, "-o", str(library))
                return library.read_bytes()

            library.write_bytes(cached(key, compile_game, "games"))
            code = load_code(library, file)
        WATCHDOG.watch(file, code.pt_stalled_polls)
        code.pt_game.restype = ctypes.c_void_p
        _loaded[key] = GameInterface.from_address(code.pt_game())
    WATCHDOG.listen()
    return _loaded[key]


def link_flags(header: Path) -> list[str]:
    """Those of its PUFFER_LINK lines. Libraries are looked for beside it too."""
    lines = re.findall(r'(?m)^\s*PUFFER_LINK\("(.*)"\)', header.read_text(errors="replace"))
    words, folder = " ".join(lines).split(), header.parent
    own = [word if word.startswith("-") else str(folder / word) for word in words]
    return [f"-L{folder}", "-Xlinker", "-rpath", "-Xlinker", str(folder), *own] if own else []


def _runner_sources() -> list[Path]:
    return sorted([*paths.SOURCES.glob("*.h"), *paths.SOURCES.glob("game/*.[hc]*")])


def load_code(library: Path, header: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise UsageError(
            f"{header.name} compiles but cannot be loaded: {error}. Define every function that it "
            "declares, and let TMPDIR name a folder from which programs may run."
        ) from error


def _first_pointer(header: Path) -> bytes:
    """The name of a pointer in struct Game, whose members only debugging information lists."""
    with tempfile.TemporaryDirectory(prefix="puffer-game-") as folder:
        source, built = Path(folder, "state.cpp"), str(Path(folder, "state.o"))
        source.write_text("#include PT_GAME_HEADER\nstruct pt_state { Game game; } *pt_described;")
        run_compiler(header, "-g", "-c", str(source), "-o", built)
        try:
            command = ["readelf", "--debug-dump=info", built]
            dump = subprocess.run(command, capture_output=True).stdout
        except OSError:  # as on macOS; `puffer check` then finds only pointers that are followed
            return b""

    entries: dict[int, dict[str, Any]] = {}  # by offset: attributes, a tag and children
    parents: list[dict[str, Any]] = []
    for line in dump.decode(errors="replace").splitlines():
        if found := re.match(r" <(\d+)><(\w+)>:.*\(DW_TAG_(\w+)\)", line):
            entry: dict[str, Any] = {"tag": found[3], "children": []}
            entries[int(found[2], 16)] = entry
            parents[int(found[1]) :] = [entry]
            if len(parents) > 1:
                parents[-2]["children"].append(entry)
        elif found := re.match(r"\s+<\w+>\s+DW_AT_(\w+)\s*:.*?(\S+)\s*$", line):
            parents[-1][found[1]] = found[2]

    def pointers(entry: dict[str, Any], path: str) -> Iterator[str]:
        if entry["tag"].endswith(("pointer_type", "reference_type")):
            yield path
        elif "type" in entry:  # a member, base class, array, qualifier or alias
            yield from pointers(entries[int(entry["type"].strip("<>"), 16)], path)
        for child in entry["children"]:
            if child["tag"] in ("member", "inheritance") and "declaration" not in child:
                yield from pointers(child, f"{path}.{child['name']}" if "name" in child else path)

    states = (entry for entry in entries.values() if entry.get("name") == "pt_state")
    members = (path for state in states for path in pointers(state, ""))
    return next(members, "").removeprefix(".game.").encode()
