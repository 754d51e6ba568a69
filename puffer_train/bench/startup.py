"""Times the whole of `puffer train --config ocean/breakout.ini`, from Enter to its exit.

Each figure is of a new process, beside a baseline that is timed just before it.
"""

import argparse
import contextlib
import json
import os
import pty
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

from puffer_train.bench.measuring import add_seed_arguments, seeds_of, show_over_seeds
from puffer_train.core.errors import RunError

PUFFER = ("-m", "puffer_train")
# The least that any Python program pays to use a GPU. It opens the GPU that its argument names.
_CONTEXT = """
import ctypes, sys, numpy
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
sys.exit(cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), int(sys.argv[1])))
"""
_IMPORT_TORCH = """
import time
began = time.perf_counter()
import torch
print(time.perf_counter() - began)
"""

show = show_over_seeds


class Timed(NamedTuple):
    seconds: float
    peak_megabytes: float
    result: Any  # what it printed, as JSON


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", metavar="auto|cpu|cuda[:N]")
    add_seed_arguments(parser, first=1)


def run(args: argparse.Namespace) -> dict[str, list[Any]]:
    results: dict[str, list[Any]] = {}
    for seed in seeds_of(args):
        for name, value in measure(args.device, seed).items():
            results.setdefault(name, []).append(value)
    return results


def measure(device: str, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        return _measure(device, seed, Path(folder))


def _measure(device: str, seed: int, folder: Path) -> dict[str, Any]:
    def train(name: str, *, terminal: bool = False) -> Timed:
        flags = (f"--device={device}", f"--seed={seed}", f"--run-dir={folder / name}", "--json")
        command = (*PUFFER, "train", "--config=ocean/breakout.ini", *flags)
        return time_python(command, folder, terminal=terminal)

    first = train("first")
    device = first.result["device"]
    found: dict[str, Any] = {"device": device, "Python keeps bytecode": not sys.dont_write_bytecode}
    if device == "cpu":  # whose kernels are in the extension, so the first run is as any other
        whole, baseline = first, time_python(("-c", _IMPORT_TORCH), folder).result
        found["`import torch` alone, s"] = baseline
        found["startup_seconds over that"] = whole.result["startup_seconds"] / baseline
    else:
        baseline = time_python(("-c", _CONTEXT, device.removeprefix("cuda:")), folder).seconds
        whole = train("warm")
        found |= {
            "Python with NumPy and a CUDA context, s": baseline,
            "the whole command over that": whole.seconds / baseline,
            "the whole command with an empty cache, s": first.seconds,
            "the whole command with the dashboard, s": train("shown", terminal=True).seconds,
        }
    scoring = (*PUFFER, "eval", str(folder / "first"), "--episodes=4096", f"--device={device}")
    return found | {
        "the whole command, s": whole.seconds,
        "startup_seconds": whole.result["startup_seconds"],
        "training, s": whole.result["seconds"],
        "peak host memory, MB": whole.peak_megabytes,
        "score": time_python((*scoring, "--json"), folder).result["score"],
    }


def time_python(arguments: tuple[str, ...], folder: Path, *, terminal: bool = False) -> Timed:
    # The driver keeps NVRTC's results too, which would make a cold start look warm.
    caches = {"PUFFER_CACHE": str(folder / "ours"), "CUDA_CACHE_PATH": str(folder / "driver")}
    ours, theirs = pty.openpty() if terminal else os.pipe()
    said = bytearray()
    reader = threading.Thread(target=_drain, args=(ours, said))
    reader.start()
    began = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments],
        stdout=subprocess.PIPE,
        stderr=theirs,
        env=os.environ | caches | {"TERM": "xterm-256color"},
    ) as process:
        os.close(theirs)
        assert process.stdout is not None
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
    reader.join()
    if status:
        raise RunError(f"`python {' '.join(arguments)}` failed:\n{said.decode(errors='replace')}")
    unit = 1 if sys.platform == "darwin" else 1024
    return Timed(seconds, usage.ru_maxrss * unit / 1e6, json.loads(printed or "null"))


def _drain(descriptor: int, said: bytearray) -> None:
    with contextlib.suppress(OSError):  # as a terminal says that its other end has closed
        while block := os.read(descriptor, 1 << 16):
            said += block
    os.close(descriptor)
