"""Compiles the files of csrc/cuda with NVRTC, which needs no GPU and no toolkit."""

import functools
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from puffer_train.backend.cache import cached
from puffer_train.core import paths
from puffer_train.core.errors import RunError, UsageError

# Games are plain C++, so a function with no annotation is a device function.
_OPTIONS = ("--std=c++17", "-default-device")
_INCLUDE = re.compile(r'^\s*#\s*include\s+(?:"([^"]+)"|(\w+))', re.MULTILINE)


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
        macros, seen = dict(self.constants), set()
        waiting = [paths.SOURCES / "cuda" / self.file]
        while waiting:
            path = waiting.pop().resolve()
            if path in seen or not path.is_file():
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


def cubin(source: Source, architecture: int) -> bytes:
    """Machine code for an architecture such as 90, from the cache if it is there."""
    key = source.digest(architecture, _OPTIONS, _version())
    return cached(f"{source.file}-{key}", lambda: compile_source(source, architecture)[0])


def compile_source(source: Source, architecture: int, *options: str) -> tuple[bytes, str]:
    """The machine code and the compiler's messages."""
    nvrtc = _library()
    flags = [f"--gpu-architecture=sm_{architecture}", *_OPTIONS, *options]
    flags += [f"-I{folder}" for folder in include_folders()]
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.text.encode(), b"module.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
        log = bytearray(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        messages = log.rstrip(b"\0").decode(errors="replace").strip()
        if int(status):
            raise UsageError(f"{source.file} does not compile for sm_{architecture}:\n{messages}")
        code = bytearray(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code), messages
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _version() -> tuple[int, ...]:
    return tuple(_checked(_library().nvrtcVersion()))


@functools.cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise UsageError(
            f"GPU kernels are compiled with NVRTC, which did not load ({error}). torch's CUDA "
            "builds bring it; otherwise run: pip install cuda-bindings nvidia-cuda-nvrtc"
        ) from error
    return nvrtc


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if int(result[0]):
        raise RunError(f"NVRTC failed with {result[0]!r}.")
    return result[1:]
