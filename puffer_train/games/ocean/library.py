"""Compiles an Ocean game, and loads copies of it that share no variable."""

import _ctypes
import contextlib
import ctypes
import platform
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, Structure, c_char_p, c_double, c_int, c_void_p
from pathlib import Path
from typing import Any

from puffer_train.backend.cache import cached
from puffer_train.backend.cxx import cxx_command, expected_wait
from puffer_train.core import paths
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note
from puffer_train.core.ocean import OceanFolder
from puffer_train.games.library import CompilerError, digest_of, files_in_rule, load_code
from puffer_train.games.ocean.raylib import names_header

OURS = paths.SOURCES / "ocean"
_CODE = ("-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno", "-pthread")
_FAST = ("-O3", "-DNDEBUG")  # PufferLib leaves out the assertions too
_LANGUAGES = {
    "4.0": ("-xc", "-std=gnu17", "-Werror=implicit-function-declaration"),
    # These games are written for C too, which lets a number narrow.
    "5.0": ("-xc++", "-std=gnu++17", "-fpermissive", "-Wno-narrowing"),
}
# What games differ in, and a header cannot ask. Each is tried once its error has been seen.
_ALLOWANCES = {
    "-DPT_NO_RNG": r"adapter\.h.*no member named .rng",
    "-DPT_LATE_OBS_T": r"pufferenv\.h.*obs_t",
}
_ERRORS_SHOWN = 5
_USES_MASKS = re.compile(rb"\baction_mask\b(?!\s*=\s*(?:NULL|nullptr|0)\s*;)")


class DictItem(Structure):
    _fields_ = (
        ("key", c_char_p),
        ("value", c_double),
        ("ptr", c_void_p),
        ("str", c_char_p),
        ("values", POINTER(c_double)),
        ("len", c_int),
        ("was_read", c_int),
    )


class OceanDict(Structure):
    _fields_ = (("items", POINTER(DictItem)), ("size", c_int), ("capacity", c_int))

    def by_key(self) -> dict[str, DictItem]:
        return {x.key.decode(errors="replace"): x for x in self.items[: self.size]}


class OceanInterface(Structure):
    """The head of PtOceanGame in csrc/ocean/library.h."""

    _fields_ = (
        *((name, c_int) for name in ("features", "element_bytes", "sees_bytes")),
        *((name, c_int) for name in ("action_size", "size_count")),
        ("sizes", POINTER(c_int)),
        *((name, c_int) for name in ("env_bytes", "log_numbers", "log_count")),
        ("open_all", c_void_p),
    )


class OceanBuild:
    """The compiler, set up for one game. Use it through `building`."""

    def __init__(self, folder: OceanFolder, scratch: Path) -> None:
        if '"' in str(folder.source):
            raise UsageError(f"C cannot include a path with a double quote. Rename {folder.path}.")
        self.folder, self.scratch, self._names = folder, scratch, names_header()
        (scratch / "pt_raylib_names.h").write_text(self._names)
        theirs = (folder.root, folder.root / "src", folder.path, folder.root / "vendor")
        self._own_headers = (f"-I{OURS / 'include'}", f"-I{scratch}")
        self._game = (
            *(*_LANGUAGES[folder.version], *self._own_headers, *(f"-I{x}" for x in theirs)),
            *("-DPLATFORM_DESKTOP", f'-DPT_GAME_HEADER="{folder.source}"', str(OURS / "adapter.h")),
        )

    def included(self) -> list[Path]:
        """The game's own files."""
        files = files_in_rule(self._run(*self._game, "-MM", "-MT", "game"))
        return [x for x in files if not x.is_relative_to(OURS) and x.parent != self.scratch]

    def key(self, files: Sequence[Path], *flags: str) -> str:
        ours = [*sorted(OURS.rglob("*.[hc]*")), *sorted(paths.SOURCES.glob("game/*.h"))]
        build = (*cxx_command(), *_CODE, *flags, platform.platform(), self._names)
        return digest_of([*files, *ours], *map(str, files), *build)

    def link(self, flags: Sequence[str], own: Sequence[str], *linking: str) -> Path:
        """The game under `flags`, with these `own` sources of csrc/ocean."""

        def compile_own(name: str) -> str:
            def build() -> bytes:
                source = (str(OURS / name), "-std=c++17", f"-I{paths.SOURCES}", *self._own_headers)
                self._run(*_CODE, *flags, *source, "-c", "-o", built)
                return Path(built).read_bytes()

            built = str(self.scratch / f"{name}.o")
            Path(built).write_bytes(cached(f"ocean-{name}-{self.key([], *flags)}", build, "games"))
            return built

        with ThreadPoolExecutor(1) as beside:
            game = beside.submit(self._compile_game, flags)
            parts = [*map(compile_own, own), game.result()]
        self._run(*_CODE, *flags, *linking, *parts, "-o", str(linked := self.scratch / "linked"))
        return linked

    def _compile_game(self, flags: Sequence[str]) -> str:
        built = str(self.scratch / "game.o")
        command = (*_CODE, *flags, *self._game, "-c", "-o", built)
        allowances: set[str] = set()
        while True:
            try:
                self._run(*command, *allowances)
                return built
            except CompilerError as error:
                fitting = {
                    flag for flag, sign in _ALLOWANCES.items() if re.search(sign, str(error))
                }
                if fitting <= allowances:
                    raise
                allowances |= fitting

    def _run(self, *arguments: str) -> str:
        command = [*cxx_command(), *arguments]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise CompilerError(_explained(self.folder.name, result.stderr))
        return result.stdout


@contextlib.contextmanager
def building(folder: OceanFolder) -> Iterator[OceanBuild]:
    with tempfile.TemporaryDirectory(prefix="puffer-ocean-") as scratch:
        yield OceanBuild(folder, Path(scratch).resolve())


def _explained(name: str, output: str) -> str:
    """The errors with their lines, and none of the warnings."""
    errors = re.findall(r"(?m)^.*(?:error:|undefined reference).*(?:\n .*){0,2}", output)
    lines = [f"{name} does not compile:", *errors[:_ERRORS_SHOWN]] if errors else [output]
    if re.search(
        r"(?:implicit declaration|undeclared|not declared|unknown type)", lines[-1] + output
    ):
        lines.append("If that name is raylib's, our stand-in for it lacks it: see docs/ocean.md.")
    return "\n".join(lines)


class OceanLibrary:
    """A copy of the compiled game, with static variables of its own."""

    def __init__(self, folder: OceanFolder) -> None:
        with building(folder) as build:
            files = build.included()

            def compile_game() -> bytes:
                note(f"compiling {folder.name}{expected_wait()}")
                return build.link(_FAST, ("runtime.cpp", "drawing.cpp"), "-shared").read_bytes()

            key = f"{folder.name}-{build.key(files, *_FAST)}"
            (copy := build.scratch / f"{key}.so").write_bytes(cached(key, compile_game, "games"))
            self.code = code = load_code(copy, folder.source)
        self.uses_masks = folder.version != "4.0" and any(
            _USES_MASKS.search(file.read_bytes()) for file in files
        )
        code.pt_ocean_game.restype = POINTER(OceanInterface)
        code.dict_set.restype = code.dict_set_str.restype = POINTER(DictItem)
        code.pt_ocean_missing_file.restype = c_char_p
        code.pt_ocean_set_root(bytes(folder.root))
        self.interface: OceanInterface = code.pt_ocean_game().contents
        self._lists: list[Any] = []  # which the game may keep pointers to

    def dict_of(self, values: Mapping[str, Any]) -> OceanDict:
        made = OceanDict()
        for key, value in values.items():
            numbers = numbers_in(value)
            self.code.dict_set(ctypes.byref(made), key.encode(), c_double([*numbers, 0][0]))
            text = text_of(value).encode()
            item = self.code.dict_set_str(ctypes.byref(made), key.encode(), text).contents
            if len(numbers) > 1:
                self._lists.append((c_double * len(numbers))(*numbers))
                item.values, item.len = self._lists[-1], len(numbers)
        return made

    def unload(self) -> None:
        _ctypes.dlclose(self.code._handle)


def numbers_in(value: Any) -> list[float]:
    """Of an [env] value: one, those of a list, or none."""
    parts = value.split(",") if isinstance(value, str) else value
    try:
        return [float(x) for x in (parts if isinstance(parts, list | tuple) else [parts])]
    except (TypeError, ValueError):
        return []


def text_of(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
