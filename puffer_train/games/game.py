"""A game's parameters, and the compiled game under chosen values of them."""

import ctypes
import hashlib
import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from puffer_train.backend import cpu
from puffer_train.core import paths
from puffer_train.core.errors import RunError, UsageError
from puffer_train.games import interface as c
from puffer_train.games.keys import GameKey, checked_values, find_key
from puffer_train.games.library import GameLibrary, load_library
from puffer_train.games.spec import check_spec, spaces_of, structure_of

_WORLD_VERSION = 1  # of pt::World in csrc/game/runner.h, whose bytes checkpoints hold
_LARGEST_LIMIT = 2**31 - 1
GRAIN_AGENTS = 256  # enough steps of the cheapest game to be worth a thread's waking


def declared_parameters(library: GameLibrary) -> tuple[dict[str, GameKey], np.ndarray]:
    """The parameters by name, and the bytes of a setup that holds their defaults."""
    interface = library.interface
    setup = np.zeros(interface.setup_bytes, np.uint8)
    found = (c.Declaration * interface.declare(setup.ctypes.data, None, 0))()
    interface.declare(setup.ctypes.data, found, len(found))
    parameters = {}
    for each in found:
        name, dtype = each.name.decode(), np.dtype(each.type.decode())
        offset = interface.parameters_offset + each.offset
        default: Any
        if each.kind == c.ARRAY:
            default = str(library.header.parent / os.fsdecode(each.file)) if each.file else None
        else:
            stored = setup[offset : offset + dtype.itemsize].view(dtype)[0]
            default = float(str(stored)) if dtype.kind == "f" else stored.item()
        parameters[name] = GameKey(
            name, each.kind, dtype, offset, default, each.low, each.high, each.help.decode()
        )
    return parameters, setup


def bad_number(kind: str, index: int) -> str:
    """What a fault of this kind was."""
    return {
        "reward": "a reward that is not finite",
        "mask": f"an action mask with no legal action (head {index})",
        "observation": f"an observation that is not finite (feature {index})",
        "mover": "the turn to an agent that is not playing",
        "respawn": "a respawn, which needs `version = 2`,",
    }[kind]


class PlayableGame:
    """A game under chosen values of its parameters, compiled or not."""

    name: str
    file: Path  # that its author wrote

    def _describe(self, spec: c.GameSpec, masked: bool, drawn: bool) -> None:
        self.spec, self.drawn = spec, drawn
        self.spaces, self.agents = spaces_of(spec, masked), int(spec.agents)
        self.layout = self.spaces.layout
        self.takes_turns = bool(spec.turns) and self.agents > 1

    def frame(self, world: Any) -> np.ndarray:
        raise NotImplementedError

    def raised_at(self, site: int) -> str:
        """The line and the exception, of a game that was translated from Python."""
        raise NotImplementedError

    def raise_fault(self, word: int) -> None:
        if word == c.NO_FAULT:
            return
        step, kind, index = c.read_fault(word)
        if kind == "raised":
            raise RunError(
                f"{self.raised_at(index)}, at step {step} of {self.name}. `puffer check` shows the "
                "values, and pt.make(..., interpret=True) lets a debugger in."
            )
        if mistake := self.row_mistake(kind, index):
            error = RunError if step else UsageError  # at step 0, nothing has run yet
            problem, fix = mistake
            raise error(f"{problem}, at step {step} of {self.file}. {fix}")
        raise RunError(
            f"environment {self.name} gave {bad_number(kind, index)} at its step {step}. "
            f"Mend {self.file}; `puffer check` on it looks for the like."
        )

    def row_mistake(self, kind: str, index: int) -> tuple[str, str] | None:
        """The problem and the fix, if the fault is one of writing a row."""
        features, logits = self.spec.features, self.layout.logits
        if kind == "unwritten":
            fix = "Write every feature on every call, zeros too, or lower spec.features."
            return f"`observe` leaves feature {index} of {features} unwritten", fix
        if kind == "long observation":
            written = f"{features + index} features" if index else "before its first feature"
            problem = f"`observe` writes {written}, and spec.features is {features}"
            return problem, "Keep each index from 0 to spec.features - 1."
        if kind == "long bytes":
            side = "past" if index else "before"
            problem = f"`observe_bytes` writes {side} its {self.spec.bytes} bytes"
            return problem, "Keep each index from 0 to spec.bytes - 1."
        if kind == "long mask":
            side = "past" if index else "before"
            problem = f"`mask` writes {side} the {logits} choices of its heads"
            return problem, "Write one flag for each choice, head after head."
        return None


class CompiledGame(PlayableGame):
    """Holds no worlds, and needs no torch. Making one runs only the header's `spec`."""

    def __init__(self, name: str, values: Mapping[str, Any]) -> None:
        library = load_library(name)
        parameters, setup = declared_parameters(library)
        self._set_up(library, parameters, setup, checked_values(parameters, values, library.name))

    def _set_up(
        self,
        library: GameLibrary,
        parameters: dict[str, GameKey],
        setup: np.ndarray,
        values: dict[str, Any],
    ) -> None:
        self.library, self.interface = library, library.interface
        self.name, self.file = library.name, library.file
        # `setup` is the bytes of pt::Setup, with the addresses that the arrays have on the host.
        self.parameters, self.setup, self.values = parameters, setup, values
        for key, value in values.items():
            write_parameter(setup, parameters[key], value)
        masked, drawn = bool(self.interface.masked), bool(self.interface.drawn)
        self._describe(self._specify(setup, values), masked, drawn)

    def limited_setup(self, max_episode_steps: int | None, episode_quota: int | None) -> np.ndarray:
        """A copy of `setup` that worlds can be played under."""
        setup = self.setup.copy()
        limits = c.Limits.from_buffer(setup.data)
        limits.max_episode_steps = min(max_episode_steps or 0, _LARGEST_LIMIT)
        limits.episode_quota = min(episode_quota or 0, _LARGEST_LIMIT)
        limits.metrics = len(self.metric_names)
        return setup

    @property
    def total_columns(self) -> int:
        """The runner's own, the metrics' sums, and each team's sum of returns and count."""
        return int(c.FIRST_METRIC + len(self.metric_names) + 2 * self.spec.team_count)

    def worlds_within(self, budget: int, most: int) -> int:
        """As many as fit in so many bytes, from 1 to `most`."""
        return max(1, min(most, budget // int(self.interface.world_bytes)))

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {key: self.values[key] for key, p in self.parameters.items() if p.kind == c.ARRAY}

    @property
    def kernel_constants(self) -> dict[str, Any]:
        """What a CUDA module that includes game/device_game.h is compiled with."""
        header = self.library.header
        return {
            "PT_GAME_HEADER": f'"{header.name if header.parent == paths.GAMES else header}"',
            "PT_GAME_SIZES": self.fixed_sizes,
            "PT_GAME_BYTES": self.interface.world_bytes,
            "PT_GAME_HASH": self.library.digest,  # unused, but an edit then misses the cache
        }

    @property
    def fixed_sizes(self) -> str:
        """PT_GAME_SIZES of csrc/game/device_game.h."""
        sizes = {key: self.values[key] for key, p in self.parameters.items() if p.kind == c.SIZE}
        for key, table in self.arrays.items():
            sizes[f"{key}.rows"], sizes[f"{key}.columns"] = table.shape
        return "".join(f"p.{key}={value};" for key, value in sizes.items())

    @property
    def layout_hash(self) -> str:
        """Equal for two games only if one can go on from the other's worlds: not with pointers."""
        size = self.interface.world_bytes
        digest = hashlib.sha256(
            f"{_WORLD_VERSION} {self.library.digest} {size} {self.fixed_sizes}".encode()
        )
        for table in self.arrays.values():
            digest.update(table.tobytes())
        if self.library.pointer:
            digest.update(os.urandom(16))
        return digest.hexdigest()[:16]

    def set(self, key: str, value: Any) -> None:
        """Change a parameter under running worlds. A refused value changes nothing."""
        parameter = find_key(self.parameters, key, self.name)
        value = parameter.checked(value, self.name)
        if np.array_equal(value, self.values[key]):
            return
        fixed = f"env.{key} of {self.name} cannot change during a run"
        if parameter.fixed:
            raise UsageError(f"{fixed}: it sets a size. Start a new run with it.")
        changed = self.setup.copy()
        write_parameter(changed, parameter, value)
        spec = self._specify(changed, self.values | {key: value})
        if structure_of(spec) != structure_of(self.spec):
            raise UsageError(
                f"{fixed}: {value} would change the spaces, or whether there is a time limit."
            )
        self.setup[:], self.spec, self.values[key] = changed, spec, value

    def run(self, function: str, batch: c.GameBatch, worlds: int, *, threads: bool = True) -> None:
        """Call one of the interface's ranges on all worlds, with threads where there are many."""
        call = getattr(self.interface, function)
        grain = max(1, GRAIN_AGENTS // self.agents)
        if worlds <= grain or not threads or cpu.unavailable():
            call(batch, 0, worlds)
        else:
            cpu.kernel("run_worlds")(ctypes.cast(call, ctypes.c_void_p).value, batch, worlds, grain)

    def frame(self, world: np.ndarray) -> np.ndarray:
        """A (height, width, 3) uint8 picture of one world, given as its bytes."""
        from puffer_train.games.drawing import paint

        if not self.interface.drawn:
            raise UsageError(f"{self.name} cannot be shown: its struct Game has no `draw`.")
        addresses = self.setup.ctypes.data, world.ctypes.data
        shapes = (c.Shape * self.interface.draw(*addresses, None, 0))()
        self.interface.draw(*addresses, shapes, len(shapes))
        return paint(list(shapes), self.name, self.file.parent)

    def _specify(self, setup: np.ndarray, values: Mapping[str, Any]) -> c.GameSpec:
        """`setup` holds the `values`."""
        spec = c.GameSpec()
        self.interface.specify(setup.ctypes.data, spec)
        check_spec(spec, self.name, self.file, self.interface)
        return spec

    @cached_property
    def metric_names(self) -> tuple[str, ...]:
        found = (ctypes.c_char_p * c.MAX_METRICS)()
        count = self.interface.name_metrics(self.setup.ctypes.data, found, len(found))
        names = tuple((name or b"").decode(errors="replace") for name in found[:count])
        if len(set(names)) < count or not all(re.fullmatch(r"\w+", name) for name in names):
            raise UsageError(
                f"`report` in {self.file} may add up to {c.MAX_METRICS} metrics, each "
                f"with a name of its own of letters, digits and _. It adds: {', '.join(names)}."
            )
        return names


def point_array(setup: np.ndarray, parameter: GameKey, address: int) -> None:
    c.TableView.from_buffer(setup.data, parameter.offset).data = address


def write_parameter(setup: np.ndarray, parameter: GameKey, value: Any) -> None:
    if parameter.kind == c.ARRAY:
        raw = bytes(c.TableView(value.ctypes.data, *value.shape))
    else:
        raw = parameter.dtype.type(value).tobytes()
    setup[parameter.offset : parameter.offset + len(raw)] = np.frombuffer(raw, np.uint8)
