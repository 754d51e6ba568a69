"""Runs the shipped CUDA kernels on CPU arrays, so that they are tested without a GPU.

It shows that indices, barriers and arithmetic are right. Speed, inline PTX and races between
blocks are left to the tests marked `gpu`.
"""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from puffer_train.backend import cuda, nvrtc
from puffer_train.backend.cache import cached

HERE = Path(__file__).parent
# An H100 with few multiprocessors, so that small inputs take a block round its loop.
CARD = cuda.Card(architecture=90, multiprocessors=3, shared_bytes=227 * 1024)
FLAGS = ["-std=c++17", "-O1", "-fPIC", "-shared", "-w", "-fno-strict-aliasing", "-fno-gnu-unique"]
FLAGS += ["-ffp-contract=off", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
FLAGS += ["-Wl,-Bsymbolic"]  # or libc's `advance` would stand in for the kernel of that name
FAILURES = {
    1: "its threads wait for each other for ever",
    2: "it wrote past its shared memory",
    3: "it is launched early, and does not await the last kernel",
}


def compiler(*arguments, text):
    folders = [f"-I{folder}" for folder in (HERE, *nvrtc.include_folders())]
    command = [os.environ.get("CXX", "c++"), *FLAGS, *folders, *arguments, "-xc++", "-"]
    done = subprocess.run(command, input=text.encode(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[:6000]
    return done.stdout.decode()


def load(text, mode=ctypes.RTLD_LOCAL, edit=None):
    expanded = compiler("-E", "-P", text=text)
    if edit:
        assert edit[0] in expanded, f"the kernels no longer say {edit[0]!r}"
        expanded = expanded.replace(*edit)
    names = re.findall(r'extern "C" +void\s+(\w+)\s*\([^;{]*\{', expanded)
    for name in names:
        expanded += f'extern "C" void run_{name}(void** v) {{ emulator::call({name}, v); }}\n'
    key = hashlib.sha256(f"{FLAGS}{expanded}".encode()).hexdigest()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{key}.so")

        def build():
            compiler("-o", str(path), text=expanded)
            return path.read_bytes()

        path.write_bytes(cached(f"emulated-{key}", build))
        return ctypes.CDLL(str(path), mode)


@functools.cache
def runtime():
    return load('#include "runtime.cpp"\n', ctypes.RTLD_GLOBAL)


@functools.cache
def library(source, edit=None):
    runtime()
    return load(f'#include "runtime.h"\n{source.text}', edit=edit)


def launch(module, name, device, sizes, shared_bytes, arguments, early):
    assert device.type == "cpu"
    assert shared_bytes <= cuda.card(device).shared_bytes
    assert sizes[3] * sizes[4] * sizes[5] <= 1024 and max(sizes[1:3]) < 65536
    entry = getattr(library(module.source), f"run_{name}")
    sizes = (ctypes.c_uint * 6)(*sizes)
    status = runtime().emulate(entry, sizes, shared_bytes, ctypes.c_void_p(arguments), early)
    assert status == 0, f"{name}: {FAILURES[status]}"


def repeatable(module, name, device, sizes, arguments):
    return lambda: module._launch(name, device, sizes, 0, arguments, False)


def install(monkeypatch, card=CARD):
    monkeypatch.setattr(cuda.Module, "_launch", launch)
    monkeypatch.setattr(cuda.Module, "_repeatable", repeatable)
    monkeypatch.setattr(cuda.Module, "compile", lambda module, device, wait: None)
    monkeypatch.setattr(cuda, "card", lambda device: card)
    monkeypatch.setattr(cuda, "serves", lambda device: True)


def serving(emulated):
    """Within it, whether what is made on the CPU takes the CUDA kernels. A GPU is left as it is."""
    serves = cuda.serves
    return mock.patch.object(cuda, "serves", lambda on: emulated if on == "cpu" else serves(on))


def plant(monkeypatch, right, wrong):
    """Kernels launched from now on have the text `wrong` in place of `right`."""
    monkeypatch.setitem(globals(), "library", functools.partial(library, edit=(right, wrong)))
