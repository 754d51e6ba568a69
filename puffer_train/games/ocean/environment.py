"""The worlds of an Ocean game, as an environment. csrc/ocean/worlds.h steps them."""

import contextlib
import ctypes
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from puffer_train.backend import cpu
from puffer_train.backend.arguments import pack
from puffer_train.config.ocean import config_file, env_keys
from puffer_train.core import schema
from puffer_train.core.environment import EnvOptions
from puffer_train.core.errors import PufferError, RunError, UsageError, did_you_mean
from puffer_train.core.notes import note
from puffer_train.core.ocean import OceanFolder
from puffer_train.core.spaces import Layout, Spaces
from puffer_train.games.environment import HostGameEnvironment
from puffer_train.games.game import bad_number
from puffer_train.games.interface import NO_FAULT, read_fault
from puffer_train.games.ocean.library import OceanDict, OceanLibrary, numbers_in
from puffer_train.games.ocean.raylib import RaylibWindow
from puffer_train.games.watchdog import WATCHDOG

_MARGIN_BYTES = 1 << 16
_LARGEST_WORLD = 1 << 14  # in agents, that a game which makes all worlds itself is asked for


class OceanEnvironment(HostGameEnvironment):
    """A world with fewer agents than the largest has rows that are never valid."""

    board_game = False

    def __init__(self, name: str, env_options: EnvOptions) -> None:
        self.folder = folder = OceanFolder.at(name)
        self.name, self._options = folder.name, env_options
        self._shown_name = ctypes.create_string_buffer(bytes(folder.path))
        self._own_keys = env_keys(folder)
        self.keys = self._own_keys | dict(env_options.parameters)
        self._worlds = 0
        self._library: OceanLibrary | None = None
        WATCHDOG.watch(folder.path, cpu.kernel("ocean_stalled_polls"))
        try:
            self.rewind()
        except BaseException:
            self.close()
            raise

    def rewind(self, seed: int | None = None) -> None:
        self.close()
        if seed is not None:
            self._options = replace(self._options, seed=seed)
        self._library = library = OceanLibrary(self.folder)
        self._window, options = RaylibWindow(library.code, self.name), self._options
        layout = _layout(library, self.folder)
        bounds = (0, 255) if library.interface.sees_bytes else (-math.inf, math.inf)
        self.spaces = Spaces.from_layout(
            layout, observation_bounds=bounds, action_bounds=(-math.inf, math.inf)
        )
        worlds, rows = self._open_worlds(library, layout)
        self.truncates, self.all_rows_valid = bool(options.max_episode_steps), False
        self.sends_bytes = bool(library.interface.sees_bytes)
        totals = len(schema.TOTALS) + library.interface.log_numbers
        self._allocate(options, worlds, rows, world_bytes=0, totals=totals)
        self.batch.worlds, self.step_function = self._worlds, cpu.kernel("ocean_step_function")()
        self.metric_names = tuple(self._report([0.0] * library.interface.log_numbers))
        self.reset()
        self.all_rows_valid = bool(self.valid.all())
        if options.render:  # which tells of its frame rate, or that it cannot be shown
            self.frame()
        self.frames_per_second = float(self._window.frames_per_second)

    def reset(self) -> None:
        """Begin a new episode in every world."""
        with self._in_checkout():  # on one thread, as a game may set up what its worlds share
            self._call(cpu.kernel("ocean_start_function")(), self.batch, threads=False)
        self._raise_failure(UsageError, "as it was reset")
        self.raise_fault()

    def _open_worlds(self, library: OceanLibrary, layout: Layout) -> tuple[int, int]:
        options, sizes = self._options, np.zeros(2, np.int64)
        agents, self._keys = options.agents, library.dict_of(self._checked(self.keys))
        while True:
            self._vec = library.dict_of({"total_agents": agents, "num_buffers": 1})
            pointers = map(ctypes.addressof, (library.interface, self._shown_name, self._vec))
            limits = options.max_episode_steps, options.episode_quota(agents)
            arguments = pack(
                *(*pointers, ctypes.addressof(self._keys), options.seed, agents),
                *(options.first_agent, layout.logits, layout.masked, *limits, _MARGIN_BYTES),
            )
            with self._in_checkout():
                self._worlds = cpu.kernel("ocean_open")(arguments, sizes)
            self._raise_failure(UsageError, "as it was set up")
            if sizes.all():
                self._check_read()
                self.episode_quota = limits[1]
                return int(sizes[0]), int(sizes[1])
            cpu.kernel("ocean_close")(self._worlds)
            self._worlds, agents = 0, 2 * agents
            if agents > _LARGEST_WORLD or not library.interface.open_all or self._missing_file():
                advice = (
                    self._missing_file() or " Check its [env] keys, and that it sets num_agents."
                )
                raise UsageError(f"{self.name} made no world with an agent in it.{advice}")

    def _checked(self, keys: Mapping[str, Any]) -> Mapping[str, Any]:
        for key, value in keys.items():
            takes_text = self.folder.version != "4.0" and not numbers_in(self._own_keys.get(key))
            if not (numbers_in(value) or takes_text or value == self._own_keys.get(key, ...)):
                raise UsageError(f"env.{key} of {self.name} must be a number, not {value!r}.")
        return keys

    def _check_read(self) -> None:
        read = [key for key, item in self._keys.by_key().items() if item.was_read]
        for key in (key for key in self.keys if key not in read):
            if key not in self._own_keys:
                advice = did_you_mean(key, read) or f" It reads {', '.join(read) or 'none'}."
                raise UsageError(f"{self.name} reads no key env.{key}.{advice}")
            if self.keys[key] != self._own_keys[key]:
                note(f"env.{key} has no effect: {self.name} never reads it.")

    def metric_sums(self, totals: list[float]) -> dict[str, tuple[float, float]]:
        """What the game makes of its log's means."""
        assert self._library
        log = totals[len(schema.TOTALS) :]
        if not (count := log[self._library.interface.log_count]):
            return dict.fromkeys(self.metric_names, (0.0, 0.0))
        means = self._report([total / count for total in log])
        return {k: (x * count, count) if math.isfinite(x) else (0, 0) for k, x in means.items()}

    def _report(self, log: list[float]) -> dict[str, float]:
        assert self._library
        out = OceanDict()
        cpu.kernel("ocean_report")(self._worlds, np.array(log, np.float32), out)
        found = {key: item.value for key, item in out.by_key().items() if key != "n"}
        self._library.code.dict_clear(ctypes.byref(out))
        return found

    def raise_fault(self) -> None:
        self._raise_failure(RunError, "in a step")
        if (word := self.fault.item()) != NO_FAULT:
            step, kind, index = read_fault(word)
            raise RunError(f"{self.folder.path} gave {bad_number(kind, index)} at its step {step}.")

    def _raise_failure(self, error: type[PufferError], when: str) -> None:
        if reason := cpu.kernel("ocean_failure")(self._worlds):
            file = config_file(self.folder)
            config = (
                "" if file or "key" not in reason else f" {self.folder.root} has no config for it."
            )
            raise error(f"{self.folder.path}, {when}, {reason}.{config}{self._missing_file()}")

    def _missing_file(self) -> str:
        path = self._library and self._library.code.pt_ocean_missing_file()
        return f" It could not open {os.fsdecode(path)}." if path else ""

    def _in_checkout(self) -> contextlib.AbstractContextManager[None]:
        """For the ways to a file other than `fopen`."""
        return contextlib.chdir(self.folder.root)

    def set_parameter(self, key: str, value: Any) -> None:
        raise UsageError(
            f"{self.name} reads env.{key} only once, so it cannot change during a run."
        )

    def frame(self) -> np.ndarray:
        self._window.begin_frame()
        with self._in_checkout():
            cpu.kernel("ocean_render")(self._worlds, 0)
        shapes = self._window.end_frame()
        if reason := cpu.kernel("ocean_failure")(self._worlds):
            raise UsageError(
                f"{self.name} cannot be shown: it {reason}. Only raylib's 2-D drawing works here."
            )
        return self._window.paint(shapes)

    def close(self) -> None:
        worlds, library, self._worlds, self._library = self._worlds, self._library, 0, None
        if worlds:
            cpu.kernel("ocean_close")(worlds)
        if library:
            library.unload()


def _layout(library: OceanLibrary, folder: OceanFolder) -> Layout:
    game = library.interface
    sizes = tuple(game.sizes[: game.size_count])
    rules = {
        "OBS_SIZE must be 1 or more": game.features >= 1,
        f"ACT_SIZES has {len(sizes)} sizes, and NUM_ATNS is {game.action_size}": len(sizes)
        == game.action_size,
        "ACT_SIZES must be all 1, for continuous actions, or all above 1": {*sizes} == {1}
        or min(sizes, default=0) > 1,
    }
    for rule in (rule for rule, holds in rules.items() if not holds):
        raise UsageError(f"{folder.source}: {rule}.")
    if sizes[0] == 1:
        return Layout(game.features, continuous=len(sizes))
    return Layout(game.features, sizes, masked=library.uses_masks)
