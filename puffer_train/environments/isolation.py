"""Keeps apart what Python has only once in a process.

Each copy of an environment has the global random generators to itself, so a run is the same however
its copies are spread over processes. In the trainer's process, the environment's working directory
and process-wide settings also hold only while its own code runs.
"""

import linecache
import logging
import os
import pickle
import random
import re
import signal
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from puffer_train.core import lazy_torch, notes
from puffer_train.core.user_code import GENERATORS_LOCK

# So many of a process's first steps swap every generator. Then only those that are used are.
PROBED_STEPS = 16
LOOK_EVERY = 128  # steps of a worker, which does not know where rollouts end
# Environments in two threads may be waiting for each other, so neither waits longer for the lock.
_LOCK_SECONDS = 2.0


class _Generator(NamedTuple):
    spelling: str  # of a draw from it, in source code
    seed: Callable[[int], Any]
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    as_bytes: Callable[[Any], bytes]  # of what `get` gave, to compare


_closing = threading.local()


def _torch_generators() -> tuple[Any, ...]:
    """Those of the CPU and of the current GPU, as far as they exist yet."""
    if (torch := lazy_torch.loaded()) is None or getattr(_closing, "now", False):
        return ()
    if gpus := torch.cuda.default_generators:
        return torch.default_generator, gpus[torch.cuda.current_device()]
    return (torch.default_generator,)


_GENERATORS = {
    "random": _Generator(
        r"(?<![\w.])random\.(?!seed)[a-z]+\(|from random import",
        random.seed,
        random.getstate,
        random.setstate,
        pickle.dumps,
    ),
    # Swapping the bit generator takes a hundredth of the time that copying its state does.
    "np.random": _Generator(
        r"\b(np|numpy)\.random\.(?!seed|default_rng)[a-z_]+\(",
        lambda seed: set_bit_generator(np.random.MT19937(seed)),
        get_bit_generator,
        set_bit_generator,
        lambda bits: pickle.dumps(bits.state),
    ),
    "torch": _Generator(
        r"\btorch\.(rand|normal|multinomial|bernoulli|poisson|distributions)|\bnn\.[A-Z]",
        lambda seed: [one.manual_seed(seed) for one in _torch_generators()],
        lambda: [one.get_state() for one in _torch_generators()],
        lambda states: [g.set_state(s) for g, s in zip(_torch_generators(), states, strict=False)],
        lambda states: b"".join(state.numpy().tobytes() for state in states),
    ),
}


def _fingerprints(states: dict[str, Any]) -> dict[str, bytes]:
    return {name: _GENERATORS[name].as_bytes(state) for name, state in states.items()}


def _moved(before: dict[str, bytes], states: dict[str, Any]) -> set[str]:
    """By the beginning alone, as torch's generators may have come into being meanwhile."""
    return {name for name, now in _fingerprints(states).items() if not now.startswith(before[name])}


def _states(names: Iterable[str]) -> dict[str, Any]:
    return {name: _GENERATORS[name].get() for name in names}


def current_folder() -> str:
    try:
        return os.getcwd()  # noqa: PTH109 (a Path takes ten times as long, at every step)
    except FileNotFoundError:
        return ""


def _go_to(folder: str) -> None:
    with suppress(OSError):  # it was a temporary one
        os.chdir(folder)


def _filters_that_raise() -> list[Any] | None:
    """Other filters are left alone: most imports add some, and they harm nobody."""
    return list(warnings.filters) if any(one[0] == "error" for one in warnings.filters) else None


def _set_filters(filters: list[Any] | None) -> None:
    current: Any = warnings.filters
    current[:] = filters or [one for one in current if one[0] != "error"]


_Setting = tuple[Callable[[], Any], Callable[[Any], Any]]

# How to get and set each process-wide setting that would change or break training.
_SETTINGS: list[_Setting] = [
    (current_folder, _go_to),
    (np.geterr, lambda errors: np.seterr(**errors)),
    (_filters_that_raise, _set_filters),
    (lambda: logging.root.manager.disable, logging.disable),
]


def _torch_settings() -> list[_Setting]:
    torch = lazy_torch.loaded()

    def default_device() -> Any:
        """None for no function mode, which is quicker than a default device of "cpu"."""
        has_mode = torch.overrides.has_torch_function_unary(None)
        return torch.get_default_device() if has_mode else None

    return [
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.get_default_dtype, torch.set_default_dtype),
        (default_device, torch.set_default_device),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    ]


class Isolation:
    """An environment's code runs in `with isolation` or `step`, after `switch` to a copy.

    `shared` says that the process is also the trainer's. `deliver` takes notes.
    """

    def __init__(self, name: str, shared: bool, deliver: Callable[[str], None]) -> None:
        self.name, self._shared, self._deliver = name, shared, deliver
        self.used: set[str] = set()  # the generators that its steps may draw from
        self.swapped: Iterable[str] = ()  # those that `switch` changes in this call
        self.changes: dict[int, Any] = {}  # to the settings, by their place in `_settings`
        self._settings = [*_SETTINGS] if shared else []
        self._outer_settings: list[Any] = []
        self._seeds: dict[int, int] = {}
        self._copies: dict[int, dict[str, Any]] = {}  # each one's states, by generator
        self._seeded: dict[int, dict[str, bytes]] = {}
        self._current: int | None = None
        self._suspects: set[str] = set()  # drawn from while unswapped, perhaps by another thread
        self._untold: list[str] = []
        self._steps = 0
        self.watch()
        own = weakref.WeakMethod(self._take_in_torch)
        lazy_torch.when_imported(lambda: (method := own()) and method())

    def _take_in_torch(self) -> None:
        """As if it had been there all along. The environment's own code may be importing it."""
        if self._shared:
            settings = _torch_settings()
            self._settings += settings
            for known in (self._watched_settings, self._outer_settings):
                known += [get() for get, _ in settings]
        generator = _GENERATORS["torch"]
        in_force = generator.get()
        self._watched["torch"] = generator.as_bytes(in_force)
        for number, seed in self._seeds.items():
            generator.seed(seed)
            self._copies[number]["torch"] = states = generator.get()
            self._seeded[number]["torch"] = generator.as_bytes(states)
        if "torch" in self.swapped:
            self._outer_states["torch"] = in_force
            in_force = in_force if self._current is None else self._copies[self._current]["torch"]
        generator.set(in_force)

    def tell(self, message: str) -> None:
        """A note, which waits until the environment's logging is out of the way."""
        self._untold.append(message)

    def expect(self, definitions: Iterable[Any]) -> None:
        """Swap what the files of these classes and functions draw from, as a draw may come late."""
        members = list(definitions)
        bases = {base for one in members if isinstance(one, type) for base in one.__mro__}
        members += [member for base in bases for member in vars(base).values()]
        files = {one.__code__.co_filename for one in members if isinstance(one, FunctionType)}
        source = "".join(line for file in files for line in linecache.getlines(file))
        self.used |= {name for name, one in _GENERATORS.items() if re.search(one.spelling, source)}

    def seed(self, number: int, seed: int) -> None:
        """Give this copy new generators, and switch to it."""
        self._leave_copy()
        # Apart, as all three are one algorithm.
        seeds = {name: seed + (offset << 30) for offset, name in enumerate(_GENERATORS)}
        for name, generator in _GENERATORS.items():
            generator.seed(seeds[name])
        self._seeds[number] = seeds["torch"]
        self._current, self._copies[number] = number, _states(_GENERATORS)
        self._seeded[number] = _fingerprints(self._copies[number])

    def switch(self, number: int) -> None:
        self._leave_copy()
        self._current, states = number, self._copies[number]
        for name in self.swapped:
            _GENERATORS[name].set(states[name])

    def _leave_copy(self) -> None:
        if self._current is not None:
            states, self._current = self._copies[self._current], None
            for name in self.swapped:
                states[name] = _GENERATORS[name].get()

    def drawn_from(self, names: Iterable[str] = _GENERATORS) -> set[str]:
        """Those of these generators that any copy has drawn from since it was seeded."""
        drawn: set[str] = set()
        for number, states in self._copies.items():
            drawn |= _moved(self._seeded[number], {n: states[n] for n in names if n not in drawn})
        return drawn

    def step(self, function: Callable[..., Any], *args: Any) -> Any:
        """Most environments change nothing, and some are very quick: those are simply called."""
        self._steps += 1
        if self._steps == PROBED_STEPS + 1:
            self.used |= self.drawn_from()
        if not (self._shared or self._steps % LOOK_EVERY):
            self.look()
        swapped = _GENERATORS if self._steps <= PROBED_STEPS else self.used
        if not (swapped or self.changes):
            return function(*args)
        self._lend(swapped)
        try:
            return function(*args)
        finally:
            self._take_back()

    def __enter__(self) -> None:
        if self._shared:
            self.watch(swaps_all=True)
        self._lend(_GENERATORS)

    def __exit__(self, *exception: object) -> None:
        self._take_back()
        self.look()

    @contextmanager
    def closing(self) -> Iterator[None]:
        """As `with isolation`, but torch's generators are left alone: a garbage collection closes
        a dropped trainer, and may have begun while torch holds a generator's lock."""
        before, _closing.now = getattr(_closing, "now", False), self._shared
        self._suspects.discard("torch")
        try:
            with self:
                yield
        finally:
            _closing.now = before

    def _lend(self, swapped: Iterable[str]) -> None:
        self._locked = bool(swapped) and GENERATORS_LOCK.acquire(timeout=_LOCK_SECONDS)
        self.swapped, self._outer_states, self._current = swapped, _states(swapped), None
        self._outer_settings = [get() for get, _ in self._settings]
        for index, value in self.changes.items():
            self._settings[index][1](value)

    def _take_back(self) -> None:
        self._leave_copy()
        self.swapped = ()
        for name, state in self._outer_states.items():
            _GENERATORS[name].set(state)
        if self._locked:
            GENERATORS_LOCK.release()
        self._restore(self._outer_settings, lent=self.changes)

    def _restore(self, settings: list[Any], lent: Iterable[int] = ()) -> None:
        """Where the process differs from these, that becomes the environment's own."""
        for index, (get, put) in enumerate(self._settings):
            if (value := get()) != settings[index] or index in lent:
                self.changes[index] = value
                put(settings[index])

    def watch(self, swaps_all: bool = False) -> None:
        """Remember the process as it is, for `look`. Too slow for a step, but not for a rollout."""
        self._watched = _fingerprints(_states(_GENERATORS))
        self._watched_settings = [get() for get, _ in self._settings]
        self._logging = logging.root.level, bool(logging.root.handlers), notes.logger.disabled
        # Swapping NumPy's bit generator drops the spare normal deviate that the program may have.
        swaps_numpy = swaps_all or "np.random" in self.used or self._steps < PROBED_STEPS
        self._numpy_state: Any = np.random.get_state(legacy=False) if swaps_numpy else None

    def look(self) -> None:
        """Find what the environment has done to the process since `watch`, and tell of it."""
        self._restore(self._watched_settings)
        _keep_notes_audible(*self._logging)
        moved = _moved(self._watched, _states(_GENERATORS))
        if self._numpy_state and self._numpy_state["has_gauss"] and "np.random" not in moved:
            np.random.set_state(self._numpy_state)
        self._suspects |= moved - self.used
        self.used |= moved
        # In a worker there is nobody else to suspect.
        for name in self.drawn_from(self._suspects) if self._shared else set(self._suspects):
            self._suspects.remove(name)
            self.tell(
                f"{self.name} drew from the global generator of `{name}` before it was known to "
                "need one for each copy, so this run may not repeat. Draw from self.np_random, or "
                "draw from that generator once in reset()."
            )
        while self._untold:
            self._deliver(self._untold.pop(0))
        if not self._shared:
            self.watch()


def _keep_notes_audible(root_level: int, had_handlers: bool, disabled: bool) -> None:
    """The environment may have configured logging. That stands, but for our own logger."""
    notes.logger.disabled = disabled
    if logging.root.level != root_level and not notes.logger.level:
        notes.logger.setLevel(root_level)
    if logging.root.handlers and not had_handlers:
        notes.logger.propagate = False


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
