"""Builds the CPU extension, and puts the BUNDLED folders into the wheel.

Sources are found by where they lie:

    csrc/cpu/kernels/**.cpp   compiled once per instruction set
    csrc/cpu/per_game/*.cpp   compiled once per header in envs/
    csrc/cpu/*.cpp            compiled once

CXX, CXXFLAGS and LDFLAGS are honoured. A failed build leaves a package without the extension,
unless PUFFER_WERROR=1, which makes warnings and failures fatal. PUFFER_BUILD_NATIVE=1 leaves out
the instruction sets that this machine would not use.
"""

import importlib.util
import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

STRICT = os.environ.get("PUFFER_WERROR") == "1"
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")  # free-threaded Python has none
SOURCES = Path("csrc/cpu")
BUNDLED = ("csrc", "envs", "configs", "benchmarks")
FAILURE_FILE = "_native_failure.txt"  # read by puffer_train/backend/cpu.py

FLAGS = ["-std=c++17", "-O3", "-fPIC", "-pthread", "-fvisibility=hidden", "-fno-math-errno"]
FLAGS += ["-Wall", "-Wextra", *(["-Werror"] if STRICT else []), "-Icsrc", "-Ienvs"]
# Games join conditions with `&` on purpose, as a GPU pays for each branch.
CLANG = ["-Wno-bitwise-instead-of-logical", "-Wno-bitwise-conditional-parentheses"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
INSTRUCTION_SETS = {"baseline": [], "avx2": AVX2, "avx512": AVX512}


class BuildError(Exception):
    pass


def words(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


def system_compiler() -> list[str]:
    return words("CXX") or [name for name in ("c++", "g++", "clang++") if shutil.which(name)][:1]


def compiler() -> list[str]:
    """As puffer_train/backend/cxx.py chooses, which cannot be imported before the install."""
    if found := system_compiler():
        return found
    if (wheel := importlib.util.find_spec("ziglang")) and wheel.origin:
        return [str(Path(wheel.origin).with_name("zig")), "c++", "-mcpu=baseline", "-g0"]
    raise BuildError("there is no C++ compiler")


def build_requirements() -> list[str]:
    """pip asks for these with `egg_info`, and installs them for the build alone."""
    needed = "egg_info" in sys.argv and platform.system() != "Windows" and not system_compiler()
    return ["ziglang>=0.17.1"] if needed else []


def run(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        raise BuildError(f"the C++ compiler '{command[0]}' cannot be run: {error}") from error
    if result.returncode:
        raise BuildError(f"{shlex.join(command)}\n{result.stderr}")
    sys.stderr.write(result.stderr)
    return result.stdout


@dataclass
class Step:
    """A command that is run again only when it or one of its inputs has changed."""

    output: Path
    arguments: list[str]

    def inputs(self) -> list[Path]:
        if self.output.suffix != ".o":
            return [Path(word) for word in self.arguments if word.endswith(".o")]
        rule = self.output.with_suffix(".d").read_text().replace("\\\n", " ")
        return [Path(word) for word in shlex.split(rule)[1:]]

    def command(self) -> list[str]:
        return [*compiler(), *self.arguments, "-o", str(self.output)]

    def is_current(self) -> bool:
        record = self.output.with_suffix(".command")
        try:
            began = record.stat().st_mtime_ns
            same = self.output.exists() and record.read_text() == shlex.join(self.command())
            return same and all(path.stat().st_mtime_ns <= began for path in self.inputs())
        except OSError:
            return False

    def make(self) -> None:
        command, record = self.command(), self.output.with_suffix(".command")
        self.output.parent.mkdir(parents=True, exist_ok=True)
        record.unlink(missing_ok=True)
        # Dated before the command runs, so that an edit made meanwhile is noticed next time.
        pending = record.with_suffix(".pending")
        pending.write_text(shlex.join(command))
        run(command)
        pending.replace(record)


def instruction_sets(folder: Path) -> list[str]:
    """Those to build, from the oldest to the newest."""
    if not re.match("x86_64|amd64", run([*compiler(), "-dumpmachine"])):
        return ["baseline"]
    if os.environ.get("PUFFER_BUILD_NATIVE") != "1":
        return list(INSTRUCTION_SETS)
    macros = run([*compiler(), "-march=native", "-dM", "-E", "-x", "c++", os.devnull]).split()
    usable = [
        name
        for name, flags in INSTRUCTION_SETS.items()
        if all(f"__{flag.removeprefix('-m').upper()}__" in macros for flag in flags)
    ]
    wanted = (usable[-1], os.environ.get("PUFFER_CPU_ISA"))
    # One that was built before stays: another machine may share this checkout.
    return [name for name in INSTRUCTION_SETS if name in wanted or (folder / name).exists()]


def compile_steps(folder: Path) -> list[Step]:
    """In link order. Of an inline function that several objects hold, the linker keeps the first
    copy, so the instruction sets go from the oldest to the newest."""
    steps, sets = [], instruction_sets(folder)
    common = FLAGS + (CLANG if "clang" in run([*compiler(), "--version"]) else [])

    def add(source: Path, variant: str, flags: list[str]) -> None:
        output = folder / variant / source.relative_to(SOURCES).with_suffix(".o")
        steps.append(Step(output, [*common, *flags, *words("CXXFLAGS"), "-MMD", "-c", str(source)]))

    python = ["-isystem", sysconfig.get_path("include")]
    python += ["-DPy_LIMITED_API=0x030b0000"] if STABLE_ABI else []
    python += ["-DPT_BUILT_ISAS=" + ",".join(f"Isa::{name}" for name in sets)]
    exact = ["-ffp-contract=off"]  # a game then plays the same on every processor
    for source in sorted(SOURCES.glob("*.cpp")):
        add(source, "once", python if source.name == "module.cpp" else exact)
    for source in sorted(SOURCES.glob("per_game/*.cpp")):
        for game in sorted(Path("envs").glob("*.h")):
            names = [f"-DPT_GAME_NAME={game.stem}", f'-DPT_GAME_HEADER="{game.name}"']
            add(source, f"game_{game.stem}", exact + names)
    for name in sets:
        for source in sorted(SOURCES.glob("kernels/**/*.cpp")):
            add(source, name, [f"-DPT_ISA={name}", "-ffp-contract=fast", *INSTRUCTION_SETS[name]])
    return steps


def show_progress(done: int, total: int) -> None:
    """On a terminal, one line that is rewritten; in a log, a line for each quarter."""
    line = f"Compiled {done} of {total} files."
    if sys.stderr.isatty():
        print(f"\r{line}", end="\n" if done == total else "", file=sys.stderr, flush=True)
    elif 4 * done // total > 4 * (done - 1) // total:
        print(line, file=sys.stderr, flush=True)


def make_all(steps: list[Step]) -> None:
    pool = ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or min(os.cpu_count() or 1, 16)))
    try:
        jobs = [pool.submit(step.make) for step in steps]
        for done, job in enumerate(as_completed(jobs), start=1):
            job.result()
            show_progress(done, len(jobs))
    finally:
        pool.shutdown(cancel_futures=True)


def write_schema_header() -> None:
    header, schema = Path("csrc/schema.h"), Path("puffer_train/core/schema.py")
    text = runpy.run_path(str(schema))["c_header"]()
    if not header.exists() or header.read_text() != text:
        header.write_text(text)


def build_library(folder: Path) -> Path:
    if platform.system() == "Windows":
        raise BuildError("it needs GCC or Clang on Linux or macOS; on Windows, use WSL")
    write_schema_header()
    steps = compile_steps(folder)
    # The kernels take longest, so they go first, and the cores finish together.
    make_all([step for step in reversed(steps) if not step.is_current()])
    mac = platform.system() == "Darwin"
    kind = ["-bundle", "-undefined", "dynamic_lookup"] if mac else ["-shared", "-ldl"]
    objects = [str(step.output) for step in steps]
    link = Step(folder / "native.so", [*objects, "-pthread", *kind, *words("LDFLAGS")])
    if not link.is_current():
        link.make()
    return link.output


class BuildExtension(build_ext):
    def run(self) -> None:
        target = Path(self.get_ext_fullpath(self.extensions[0].name))
        target.parent.mkdir(parents=True, exist_ok=True)
        failure = target.with_name(FAILURE_FILE)
        failure.unlink(missing_ok=True)
        for other in set(target.parent.glob("_native.*.so")) - {target}:
            other.unlink()  # one for a single version of Python would be imported first
        try:
            library = build_library(Path(self.build_temp))
        except BuildError as error:
            target.unlink(missing_ok=True)
            failure.write_text(str(error))
            if STRICT:
                sys.exit(f"error: {error}")
            print(f"warning: going on without the CPU extension: {error}", file=sys.stderr)
            return
        if not target.exists() or target.stat().st_mtime_ns != library.stat().st_mtime_ns:
            # Replaced, not overwritten: a running process may have the old file mapped.
            Path(shutil.copy2(library, target.with_suffix(".new.so"))).replace(target)


class BuildPackage(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        bundled = Path(self.build_lib, "puffer_train", "bundled")
        shutil.rmtree(bundled, ignore_errors=True)
        for folder in BUNDLED:
            shutil.copytree(folder, bundled / folder, ignore=shutil.ignore_patterns("__pycache__"))


setup(
    ext_modules=[
        Extension("puffer_train._native", sources=[], optional=True, py_limited_api=STABLE_ABI)
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
    setup_requires=build_requirements(),
    cmdclass={"build_ext": BuildExtension, "build_py": BuildPackage},
)
