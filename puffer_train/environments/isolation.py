"""Keeps apart what Python has only once in a process.

Each instance of an environment has the global random generators and the working directory to
itself, so a run is the same however its instances are spread over processes. In the trainer's
process, the environment's process-wide settings also hold only while its own code runs.
"""

import ctypes
import dis
import logging
import os
import pickle
import random
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from operator import itemgetter
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from puffer_train.core import notes
from puffer_train.core.user_code import GENERATORS_LOCK

# So many of a host's first steps swap every generator, to see which are drawn from.
PROBED_STEPS = 16
# Later, while nothing has been found, a step takes a full look only once in so many.
LOOK_EVERY = 128
# Environments in two threads may be waiting for each other, so neither waits longer for the lock.
_LOCK_SECONDS = 2.0
_TORCH_DRAWS = ("rand", "normal", "multinomial", "bernoulli", "poisson", "distributions")


def _bytes_at(address: int, size: int, owner: object) -> memoryview:
    array: Any = (ctypes.c_ubyte * size).from_address(address)
    array.owner = owner  # which so lives as long as any view of it
    return memoryview(array).cast("B")


class _PythonGenerator:
    """Its state is copied as bytes: `getstate` takes longer than a step of CartPole."""

    name = "random"
    instance: Any = random.seed.__self__  # type: ignore[attr-defined]
    _state = _bytes_at(
        id(instance) + object.__basicsize__,
        random.Random.__bases__[0].__basicsize__ - object.__basicsize__,
        instance,
    )
    position = _state[:4].cast("i")  # in its 624 words, which any draw moves

    def read(self) -> Any:
        return self._state.tobytes(), self.instance.gauss_next

    def write(self, state: Any) -> None:
        self._state[:], self.instance.gauss_next = state

    def seed(self, seed: int) -> None:
        random.seed(seed)

    save, restore = read, write


class _NumpyGenerator:
    """As above. `write` drops the spare normal deviate that NumPy keeps; `restore` does not."""

    name = "np.random"
    instance: Any = np.random.rand.__self__  # type: ignore[attr-defined]

    @staticmethod
    @lru_cache(maxsize=1)
    def _state_of(bits: Any) -> memoryview | None:
        is_twister = type(bits) is np.random.MT19937  # 624 words and a position
        return _bytes_at(bits.ctypes.state_address, 625 * 4, bits) if is_twister else None

    def position(self) -> memoryview:
        state = self._state_of(np.random.mtrand.get_bit_generator())
        return memoryview(bytes(4) if state is None else state[-4:]).cast("i")

    def read(self) -> Any:
        bits = np.random.mtrand.get_bit_generator()
        state = self._state_of(bits)
        return bits, pickle.dumps(bits.state) if state is None else state.tobytes()

    def write(self, state: Any) -> None:
        bits, content = state
        np.random.mtrand.set_bit_generator(bits)
        if (view := self._state_of(bits)) is None:
            bits.state = pickle.loads(content)
        else:
            view[:] = content

    def seed(self, seed: int) -> None:
        np.random.seed(seed)

    def save(self) -> Any:
        return self.read(), np.random.get_state(legacy=False)

    def restore(self, saved: Any) -> None:
        self.write(saved[0])
        if saved[1]["has_gauss"]:
            np.random.set_state(saved[1])


class _TorchGenerator:
    """Those of the CPU and of the current GPU, as far as they exist yet."""

    name = "torch"

    def _parts(self) -> tuple[Any, ...]:
        if (torch := sys.modules.get("torch")) is None:
            return ()
        if gpus := torch.cuda.default_generators:
            return torch.default_generator, gpus[torch.cuda.current_device()]
        return (torch.default_generator,)

    def read(self) -> Any:
        return [part.get_state().numpy().tobytes() for part in self._parts()]

    def write(self, state: Any) -> None:
        for part, content in zip(self._parts(), state, strict=False):
            torch = sys.modules["torch"]
            part.set_state(torch.frombuffer(bytearray(content), dtype=torch.uint8))

    def seed(self, seed: int) -> None:
        for part in self._parts():
            part.manual_seed(seed)

    save, restore = read, write


_Generator = _PythonGenerator | _NumpyGenerator | _TorchGenerator
_PYTHON, _NUMPY, _TORCH = _PythonGenerator(), _NumpyGenerator(), _TorchGenerator()
_GENERATORS: tuple[_Generator, ...] = _PYTHON, _NUMPY, _TORCH


def globals_used_by(roots: Iterable[Any]) -> set[str]:
    """The generators, and "chdir", that these classes and functions name, or the user's code that
    they name in turn.
    """
    found, seen, unread = set(), set(), list(roots)
    while unread:
        if id(thing := unread.pop()) in seen:
            continue
        seen.add(id(thing))
        if isinstance(thing, type):
            members = (member for base in thing.__mro__ for member in vars(base).values())
            unread += (m.__func__ if isinstance(m, staticmethod) else m for m in members)
        elif isinstance(thing, FunctionType):
            for module, name, value in _globals_named(thing.__code__, thing.__globals__):
                owner = getattr(value, "__self__", None) if callable(value) else None
                if owner is _PYTHON.instance:
                    found.add(_PYTHON.name)
                elif owner is _NUMPY.instance:
                    found.add(_NUMPY.name)
                elif name == "chdir":
                    found.add(name)
                elif module == "torch" and (not name or name.startswith(_TORCH_DRAWS)):
                    found.add(_TORCH.name)
                elif isinstance(value, type | FunctionType) and not _is_installed(value):
                    unread.append(value)
    return found


def _globals_named(code: CodeType, scope: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """(module, name, value) for each link of a chain like `np.random.rand`, and for each import."""
    value = None
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation == "LOAD_GLOBAL":
            yield "", name, (value := scope.get(name))
        elif operation in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(value, ModuleType):
            yield value.__name__, name, (value := vars(value).get(name))
        else:
            value = None
            if operation == "IMPORT_NAME":
                yield name.partition(".")[0], "", None
            elif isinstance(name, CodeType):
                yield from _globals_named(name, scope)


def _is_installed(thing: Any) -> bool:
    module = str(thing.__module__)
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] in sys.stdlib_module_names or "site-packages" in file


def _filters_that_raise() -> list[Any] | None:
    """Other filters are left alone: most imports add some, and they harm nobody."""
    return list(warnings.filters) if "error" in map(itemgetter(0), warnings.filters) else None


def _set_filters(filters: list[Any] | None) -> None:
    current: Any = warnings.filters
    current[:] = filters or [one for one in current if one[0] != "error"]


def _settings() -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """How to get and set each process-wide setting that would change or break training."""
    import torch

    def default_device() -> Any:
        """None for no function mode, which is quicker than a default device of "cpu"."""
        has_mode = torch.overrides.has_torch_function_unary(None)
        return torch.get_default_device() if has_mode else None

    return [
        (torch.is_grad_enabled, torch.set_grad_enabled),  # first, for `Isolation.step`
        (np.geterr, lambda errors: np.seterr(**errors)),
        (_filters_that_raise, _set_filters),
        (lambda: logging.root.manager.disable, logging.disable),
        (torch.get_default_dtype, torch.set_default_dtype),
        (default_device, torch.set_default_device),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    ]


def _logging_state() -> tuple[int, bool, bool]:
    return logging.root.level, bool(logging.root.handlers), notes.logger.disabled


def _keep_notes_audible(root_level: int, had_handlers: bool, disabled: bool) -> None:
    """The environment has configured logging. That stands, but for our own logger."""
    notes.logger.disabled = disabled
    if logging.root.level != root_level and not notes.logger.level:
        notes.logger.setLevel(root_level)
    if logging.root.handlers and not had_handlers:
        notes.logger.propagate = False


def _folder() -> str | None:
    try:
        return os.getcwd()  # noqa: PTH109 (a Path takes ten times as long, at every step)
    except FileNotFoundError:
        return None


def _go_to(folder: str | None) -> None:
    if folder is not None:
        with suppress(OSError):  # it was a temporary one
            os.chdir(folder)


@dataclass
class _Changes:
    """What an environment's code has done to its process."""

    settings: dict[int, Any] = field(default_factory=dict)  # by their place in `_settings()`
    used: set[str] = field(default_factory=set)  # as `globals_used_by` names them
    home: str | None = None  # where its import moved to
    folder: str | None = None  # where it moved to last


# A module runs once, so later runs in this process must be given what it did then.
_earlier: dict[str, _Changes] = {}


class Isolation:
    """An environment's code runs inside `with isolation`, after `switch` to one of its instances.

    `shared` says that the process is also the trainer's. `deliver` takes notes.
    """

    def __init__(self, name: str, shared: bool, deliver: Callable[[str], None]) -> None:
        self.name, self._shared, self._deliver = name, shared, deliver
        self.changes = _Changes()
        self._steps, self._probing = 0, True
        self._settings = _settings() if shared else []
        self._grad_mode = self._settings[0][0] if shared else bool
        self._start, self._numpy_position = _folder(), _NUMPY.position()
        self._states: dict[int, dict[str, Any]] = {}  # by instance, then by generator
        self._folders: dict[int, str | None] = {}
        self._current: int | None = None
        self._swapped: list[_Generator] = []
        self._drawn_unseeded: set[str] = set()
        self._untold: list[str] = []

    @property
    def switches(self) -> bool:
        """Whether `switch` does anything in this call."""
        return bool(self._swapped or self.changes.folder)

    def tell(self, message: str) -> None:
        """A note, which waits until the environment's logging is out of the way."""
        self._untold.append(message)

    def step(self, function: Callable[..., Any], *args: Any) -> Any:
        """As inside `with`, for less: most environments change nothing, and some are very quick."""
        self._steps += 1
        changes = self.changes
        found = changes.used or changes.settings or changes.folder
        if found or self._steps <= PROBED_STEPS or not self._steps % LOOK_EVERY:
            self._probing = self._steps <= PROBED_STEPS
            with self:
                return function(*args)
        python, numpy, grad = _PYTHON.position, self._numpy_position, self._grad_mode
        before = python[0], numpy[0], grad()
        try:
            return function(*args)
        finally:
            if python[0] != before[0]:
                self._drew_unseeded(_PYTHON)
            if numpy[0] != before[1]:
                self._drew_unseeded(_NUMPY)
            if grad() != before[2]:
                changes.settings[0] = grad()
                self._settings[0][1](before[2])

    def __enter__(self) -> None:
        used = self.changes.used
        self._swapped = [one for one in _GENERATORS if self._probing or one.name in used]
        self._watched = [(one, one.read()) for one in _GENERATORS if one not in self._swapped]
        self._outer_folder, self._outer_logging = _folder(), _logging_state()
        self._outer_settings = [get() for get, _ in self._settings]
        self._locked = bool(self._swapped) and GENERATORS_LOCK.acquire(timeout=_LOCK_SECONDS)
        self._outer_states = [(one, one.save()) for one in self._swapped if self._shared]
        for index, value in self.changes.settings.items():
            self._settings[index][1](value)

    def __exit__(self, *exception: object) -> None:
        self._leave_instance()
        self._swapped, self._probing = [], True
        for generator, state in self._outer_states:
            generator.restore(state)
        if self._locked:
            GENERATORS_LOCK.release()
        for generator, state in self._watched:
            if state and generator.read() != state:
                self._drew_unseeded(generator)
        self._numpy_position = _NUMPY.position()
        if (folder := _folder()) != self._outer_folder:
            self.changes.folder = self.changes.folder or folder
            if self._shared:
                _go_to(self._outer_folder)
        self._restore_settings()
        if _logging_state() != self._outer_logging:
            _keep_notes_audible(*self._outer_logging)
        while self._untold:
            self._deliver(self._untold.pop(0))

    def _drew_unseeded(self, generator: _Generator) -> None:
        self.changes.used.add(generator.name)
        self._drawn_unseeded.add(generator.name)

    def _restore_settings(self) -> None:
        now, changed = [get() for get, _ in self._settings], self.changes.settings
        if changed or now != self._outer_settings:
            for index, (value, outer) in enumerate(zip(now, self._outer_settings, strict=True)):
                if value != outer or index in changed:
                    changed[index] = value
                    self._settings[index][1](outer)

    def switch(self, number: int) -> None:
        if not self.switches:
            return
        self._leave_instance()
        self._current, states = number, self._states[number]
        for generator in self._swapped:
            generator.write(states[generator.name])
        if self.changes.folder:
            _go_to(self._folders.get(number, self.changes.folder))

    def _leave_instance(self) -> None:
        number, self._current = self._current, None
        if number is None:
            return
        states = self._states[number]
        for generator in self._swapped:
            name = generator.name
            before, states[name] = states[name], generator.read()
            if before and before != states[name]:
                self.changes.used.add(name)
                if name in self._drawn_unseeded:  # only now is it sure not to be another thread
                    self._drawn_unseeded.remove(name)
                    self.tell(
                        f"{self.name} drew from the global generator of `{name}` before it was "
                        "known to need one for each copy, so this run may not repeat. Draw from "
                        "self.np_random, or draw from that generator once in reset()."
                    )
        if self.changes.folder:
            self._folders[number] = _folder()

    def seed(self, number: int, seed: int) -> None:
        """Give this instance new generators, and switch to it."""
        self._leave_instance()
        for offset, generator in enumerate(_GENERATORS):  # NumPy's and torch's are one algorithm
            generator.seed(seed + (offset << 30))
        self._states[number] = {one.name: one.read() for one in _GENERATORS}
        self.switch(number)

    def make(self, number: int, seed: int, make: Callable[[], Any]) -> Any:
        """Each instance begins in the folder that the first began in, as it may move from there.

        One that fails there, or stays, is taken to count on the move that the first made for all.
        """
        home, moved_to = self.changes.home or self._start, self.changes.folder
        if moved_to:
            self._folders[number] = home
        self.seed(number, seed)
        before = _folder()
        try:
            made = make()
        except Exception:
            if moved_to in (None, home):
                raise
            _go_to(moved_to)
            made = make()
        if _folder() == before:
            _go_to(moved_to)
        else:
            self.changes.folder = _folder()
        return made

    def renumber(self, old: int, new: int) -> None:
        self._leave_instance()
        if old in self._folders:
            self._folders[new] = self._folders.pop(old)

    @contextmanager
    def importing(self, module: str | None) -> Iterator[None]:
        """What a module draws as it is imported is the same in every process and every run."""
        earlier = _earlier.setdefault(module, _Changes()) if module else _Changes()
        self.changes = _Changes(dict(earlier.settings), set(earlier.used))
        with self:
            self.seed(-1, 0)
            yield
        earlier.settings, earlier.used = dict(self.changes.settings), set(self.changes.used)
        earlier.home = self.changes.folder or earlier.home
        self.changes.home = self.changes.folder = earlier.home

    def continue_from(self, key: str) -> None:
        """Go on from the last run of this key, as its constructor too may have run code once."""
        self.changes = _earlier.setdefault(key, self.changes)


class _Forks(threading.local):
    """A child that an environment forks starts without our signal handlers, or `terminate` would
    not end it. The signals are held back over the fork, as one that came at once would be lost.
    """

    def before(self) -> None:
        self.ours = [
            number
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
            if str(getattr(signal.getsignal(number), "__module__", "")).startswith("puffer_train.")
        ]
        self.mask = signal.pthread_sigmask(signal.SIG_BLOCK, self.ours)

    def in_parent(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self.mask)

    def in_child(self) -> None:
        for number in self.ours:
            is_interrupt = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if is_interrupt else signal.SIG_DFL)
        self.in_parent()


_forks = _Forks()
os.register_at_fork(
    before=_forks.before, after_in_parent=_forks.in_parent, after_in_child=_forks.in_child
)
