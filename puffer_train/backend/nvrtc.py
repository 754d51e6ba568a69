"""Compiles the files of csrc/cuda with NVRTC, which needs no GPU and no toolkit."""

import functools
import hashlib
import importlib.util
import json
import re
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from puffer_train.backend.cache import cached
from puffer_train.core import lazy_torch, paths
from puffer_train.core.errors import RunError, UsageError

# Games are plain C++, so a function with no annotation is a device function.
_OPTIONS = ("--std=c++17", "-default-device")
_INCLUDE = re.compile(r'^\s*#\s*include\s+(?:"([^"]+)"|(\w+))', re.MULTILINE)
_LOADING = threading.Lock()


@dataclass(frozen=True)
class Source:
    """A file of csrc/cuda and the macros that specialise it."""

    file: str
    constants: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, file: str, constants: dict[str, object]) -> "Source":
        values = {key: int(x) if isinstance(x, bool) else x for key, x in constants.items()}
        return cls(file, tuple(sorted((key, str(value)) for key, value in values.items())))

    @property
    def text(self) -> str:
        lines = [f"#define {key} {value}" for key, value in self.constants]
        return "\n".join([*lines, f'#include "cuda/{self.file}"', ""])

    def digest(self, *context: object) -> str:
        """A hash of `context`, the macros and every file that the source may include."""
        total = hashlib.sha256(repr((context, self.text)).encode())
        macros, tried, seen = dict(self.constants), set[Path](), set[Path]()
        waiting = [paths.SOURCES / "cuda" / self.file]
        while waiting:
            if (place := waiting.pop()) in tried:
                continue
            tried.add(place)
            if not place.is_file() or (path := place.resolve()) in seen:
                continue
            seen.add(path)
            content = path.read_bytes()
            total.update(content)
            for quoted, macro in _INCLUDE.findall(content.decode(errors="replace")):
                name = quoted or macros.get(macro, "").strip('"')
                waiting += [folder / name for folder in (path.parent, *include_folders())]
        return total.hexdigest()


def include_folders() -> tuple[Path, ...]:
    return paths.SOURCES, paths.GAMES


def compiled(source: Source, architecture: int) -> bytes:
    """What a GPU of an architecture such as 90 can load, from the cache if it is there."""
    key = source.digest(_target(architecture), _OPTIONS, _facts()["version"])
    return cached(f"{source.file}-{key}", lambda: compile_source(source, architecture)[0])


def known_architectures() -> list[int]:
    return _facts()["architectures"]


@functools.cache
def _facts() -> dict[str, list[int]]:
    """Kept for each installation: loading NVRTC takes longer than a short run whose kernels are
    all in the cache."""

    def ask() -> bytes:
        library = _library()
        version, known = library.nvrtcVersion(), library.nvrtcGetSupportedArchs()
        facts = {"version": _checked(version), "architectures": list(*_checked(known))}
        return json.dumps(facts).encode()

    spec = importlib.util.find_spec("cuda.bindings")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'cuda.bindings'")
    installation = spec.origin, Path(spec.origin).stat().st_mtime_ns, lazy_torch.build()
    key = hashlib.sha256(repr(installation).encode()).hexdigest()
    facts: dict[str, list[int]] = json.loads(cached(f"nvrtc-{key}", ask))
    return facts


def _target(architecture: int) -> str:
    """Machine code where NVRTC knows the GPU, else PTX, which the driver compiles for any later."""
    known = known_architectures()
    # CUDA 13 renumbered 101 as 110, so it comes after the 103 that it seems to precede.
    earlier = [number for number in known if number < architecture and number != 101]
    if earlier and architecture not in known:
        return f"compute_{max(earlier)}"
    return "sm_90a" if architecture == 90 else f"sm_{architecture}"  # with Hopper's own `wgmma`


def compile_source(source: Source, architecture: int, *options: str) -> tuple[bytes, str]:
    """The machine code or PTX, and the compiler's messages."""
    nvrtc, target = _library(), _target(architecture)
    flags = [f"--gpu-architecture={target}", *_OPTIONS, *options]
    flags += [f"-I{folder}" for folder in include_folders()]
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.text.encode(), b"module.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
        log = bytearray(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        messages = log.rstrip(b"\0").decode(errors="replace").strip()
        if int(status):
            raise UsageError(f"{source.file} does not compile for {target}:\n{messages}")
        if target.startswith("sm_"):
            size, read = nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN
        else:
            size, read = nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX
        code = bytearray(*_checked(size(program)))
        _checked(read(program, code))
        return bytes(code), messages
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def unavailable() -> str | None:
    """Why NVRTC cannot be used, if it cannot."""
    try:
        _facts()
    except (ImportError, UsageError) as error:
        return _did_not_load(error.__cause__ or error)
    return None


def _did_not_load(error: BaseException) -> str:
    cause = str(error).strip().partition("\n")[0]
    return f"NVRTC, which compiles the GPU kernels, did not load ({cause})"


def _library() -> Any:
    try:
        with _LOADING:
            from cuda.bindings import nvrtc

            nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        advice = "Run: pip install 'cuda-bindings[all]'"
        raise UsageError(f"{_did_not_load(error)}. {advice}") from error
    return nvrtc


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if int(result[0]):
        raise RunError(f"NVRTC failed with {result[0]!r}.")
    return result[1:]
