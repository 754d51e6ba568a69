"""Many worlds of a native game, stepped by threads on the CPU or by a kernel on a GPU."""

import ctypes
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from puffer_train.backend import arrays, cpu, cuda
from puffer_train.backend.arrays import Array, address
from puffer_train.backend.buffers import Buffers, Observed
from puffer_train.core import schema
from puffer_train.core.device import CPU, Device
from puffer_train.core.environment import Environment, EnvOptions
from puffer_train.core.errors import UsageError
from puffer_train.core.teams import Team
from puffer_train.games.game import GRAIN_AGENTS, CompiledGame, point_array
from puffer_train.games.interface import NO_FAULT, GameBatch, Rows
from puffer_train.games.naming import load_game
from puffer_train.games.spec import team_seats
from puffer_train.games.worlds import check_rows, start_worlds, takes_turns

_BLOCK_WORLDS, _MAX_THREADS = 32, 256  # as in csrc/cuda/game.cu
_LARGEST_SHOWN_AT_ONCE = 64  # max_agents, as there
_STAGED_FLOATS = 12_000  # what a block's 48 KB of static shared memory can hold


class GameState(Buffers, table=schema.GAME_STATE):
    pass


class GameEnvironment(Environment):
    """World w has agents w * agents_per_world onward. Every array keeps its address for good."""

    steps_by: Literal["tensors", "threads", "moves"] = "tensors"
    unseen = None  # a truncated episode always shows its final observation
    truncates: bool
    device: Device  # of its arrays
    step_function: int  # the address of the host's `GameRange`

    def _take_up(self, state: GameState, fault: Array, worlds: int, per_world: int) -> None:
        self.num_worlds, self.agents_per_world = worlds, per_world
        self._state, self.fault, self.num_agents = state, fault, worlds * per_world
        self.worlds, self.totals, self.valid = state.worlds, state.totals, state.valid
        self.rewards = state.rewards
        self.terminated, self.truncated = state.terminated, state.truncated
        self.observed = Observed(state.features, state.pixels, state.masks)
        self.final_observed = Observed(state.final_features, state.final_pixels, state.masks)
        rows = {
            name: x for name, x in state.arrays().items() if name != "worlds" and arrays.size(x)
        }
        self.batch = GameBatch(
            address(state.worlds), None, address(fault), **{k: Rows.of(x) for k, x in rows.items()}
        )

    def step(
        self, actions: Array, rewards: Array | None = None, observed: Observed | None = None
    ) -> None:
        """Play (num_agents, action_size) float32 rows, without waiting. Rows may be strided.

        Given `rewards` or `observed`, it writes those and leaves its own as they were.
        """
        batch = self.batch_acting_from(actions)
        if rewards is not None:
            batch.rewards = self._rows("rewards", rewards, (self.num_agents,), "float32")
        for name, own in self.observed.arrays().items() if observed is not None else ():
            if arrays.size(own):
                rows = self._rows(name, getattr(observed, name), own.shape, arrays.dtype_name(own))
                setattr(batch, name, rows)
        self._step(batch)

    def batch_acting_from(self, actions: Array) -> GameBatch:
        batch = GameBatch.from_buffer_copy(self.batch)
        shape = self.num_agents, self.spaces.layout.action_size
        batch.actions = self._rows("actions", actions, shape, "float32")
        return batch

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        raise UsageError(
            f"{self.name} is a native game, which has no methods to call. "
            'Change its parameters with trainer.set("env.KEY", value).'
        )

    @abstractmethod
    def _allocate(self, options: EnvOptions, worlds: int, per_world: int, **sizes: int) -> None:
        """`sizes` are `world_bytes` and `totals`."""

    @abstractmethod
    def _step(self, batch: GameBatch) -> None: ...

    def _rows(self, name: str, rows: Array, shape: tuple[int, ...], dtype: str) -> Rows:
        found = arrays.dtype_name(rows), tuple(rows.shape), arrays.device_of(rows)
        if found != (wanted := (dtype, tuple(shape), self.device)):
            form = "{} of shape {} on {}".format
            raise ValueError(f"{name} must be {form(*wanted)}, not {form(*found)}")
        if not arrays.has_dense_rows(rows):
            raise ValueError(f"each row of {name} must be contiguous")
        return Rows.of(rows)


class HostGameEnvironment(GameEnvironment):
    """Its worlds hold pointers, so they stay on the host, and no checkpoint has them."""

    native, device = False, CPU
    sends_bytes = False  # for a GPU, its features are bytes in the rows for pixels

    def _allocate(self, options: EnvOptions, worlds: int, per_world: int, **sizes: int) -> None:
        layout, exchanges = self.spaces.layout, cuda.serves(options.device)
        self.sends_bytes &= exchanges
        if self.sends_bytes:
            layout = replace(layout, features=0, pixels=layout.features)
        sizes = layout.sizes(agents=worlds * per_world, worlds=worlds, **sizes)
        state = GameState.of_sizes(sizes, options.device).map(arrays.staging_for)
        self.steps_by = "threads" if exchanges else "tensors"
        self._take_up(state, np.full(1, NO_FAULT, np.int64), worlds, per_world)

    def end_rollout(self) -> None:
        self.raise_fault()

    def _step(self, batch: GameBatch) -> None:
        self._call(self.step_function, batch)

    def _call(self, function: int, batch: GameBatch, *, threads: bool = True) -> None:
        worlds = self.num_worlds
        grain = max(1, GRAIN_AGENTS // self.agents_per_world) if threads else worlds
        cpu.kernel("run_worlds")(function, batch, worlds, grain)


class ContractEnvironment(GameEnvironment):
    """A game of our own contract."""

    def __init__(self, game: CompiledGame, env_options: EnvOptions) -> None:
        check_rows(game)
        self.game, self.name, self.spaces = game, game.name, game.spaces
        teams = (f"team_{team}_return" for team in range(game.spec.team_count))
        self.metric_names, self.renders = (*game.metric_names, *teams), env_options.render
        self.truncates = bool(game.spec.time_limit or env_options.max_episode_steps)
        self.frames_per_second = float(game.spec.steps_per_second)
        self.all_rows_valid, worlds = game.agents == 1, -(-env_options.agents // game.agents)
        self.episode_quota = env_options.episode_quota(worlds * game.agents)
        self._limits = env_options.max_episode_steps, self.episode_quota
        self.step_function = ctypes.cast(game.interface.step, ctypes.c_void_p).value or 0
        if env_options.render and not game.interface.drawn:
            raise UsageError(f"{game.name} cannot be shown: it has no `draw`.")

        sizes = {"world_bytes": game.interface.world_bytes, "totals": game.total_columns}
        self._allocate(env_options, worlds, game.agents, **sizes)
        if game.takes_turns:
            self.steps_by = "moves"
        self._arrays = {key: arrays.placed(x, self.device) for key, x in game.arrays.items()}
        self.setup = arrays.full((len(game.setup),), "uint8", self.device)
        self._upload_setup()
        self.batch.setup, self.batch.seed = address(self.setup), env_options.seed % 2**64
        self.batch.first_world = -(-env_options.first_agent // game.agents)

    @cached_property
    def board_game(self) -> bool:
        layout = self.game.layout
        chooses_moves = layout.masked and not layout.continuous
        return chooses_moves and self.agents_per_world > 1 and takes_turns(self.game)

    @property
    def teams(self) -> tuple[Team, ...]:
        return tuple(Team(*own, self.spaces) for own in team_seats(self.game.spec).items())

    def metric_sums(self, totals: list[float]) -> dict[str, tuple[float, float]]:
        """A game gives every metric in every episode."""
        sums, count = totals[len(schema.TOTALS) :], len(self.game.metric_names)
        pairs = [(x, totals[0]) for x in sums[:count]]
        pairs += zip(sums[count::2], sums[count + 1 :: 2], strict=True)
        return dict(zip(self.metric_names, pairs, strict=True))

    def raise_fault(self) -> None:
        """Wait for the device, and report the first bad number, mask or row."""
        self.game.raise_fault(arrays.on_host(self.fault).item())

    def set_parameter(self, key: str, value: Any) -> None:
        self.game.set(key, value)
        self._upload_setup()

    def frame(self) -> np.ndarray:
        return self.game.frame(arrays.on_host(self.worlds[0]))

    def _upload_setup(self) -> None:
        setup = self.game.limited_setup(*self._limits)
        for key, table in self._arrays.items():
            point_array(setup, self.game.parameters[key], address(table))
        arrays.copy(self.setup, setup)


class HostOnlyEnvironment(ContractEnvironment, HostGameEnvironment):
    def __init__(self, game: CompiledGame, env_options: EnvOptions) -> None:
        super().__init__(game, env_options)
        self._close: Callable[[], object] = lambda: None
        self.rewind()

    def rewind(self) -> None:
        self._close()
        self.worlds[:], self.totals[:] = 0, 0
        memory = self.worlds, self.setup, *self._arrays.values()
        self._close = start_worlds(self, self.game, self.batch, self.num_worlds, *memory)

    def close(self) -> None:
        self._close()


def open_game(source: Any, env_options: EnvOptions) -> ContractEnvironment:
    game = load_game(source, env_options.parameters)
    kind = HostOnlyEnvironment if game.interface.host_only else NativeEnvironment
    return kind(game, env_options)


class NativeEnvironment(ContractEnvironment):
    """Its worlds are plain data on the run's device."""

    native = True

    def __init__(self, game: CompiledGame, env_options: EnvOptions) -> None:
        self.device = device = env_options.device
        super().__init__(game, env_options)
        self.state_layout, self.kernel_constants = game.layout_hash, game.kernel_constants
        self._next_checked = 0  # of the worlds on a GPU
        self._use_cuda = device.type == "cuda" or cuda.serves(device)
        self.is_crowd = game.interface.max_agents > _LARGEST_SHOWN_AT_ONCE
        if self._use_cuda:
            staged = _BLOCK_WORLDS * game.agents * (game.layout.features | 1)
            self._module = cuda.module(
                "game.cu",
                PT_STAGED=staged if staged <= _STAGED_FLOATS and not self.is_crowd else 0,
                **self.kernel_constants,
            )
        self.start()

    def start(self) -> None:
        self._run("start", self.batch)

    def _allocate(self, options: EnvOptions, worlds: int, per_world: int, **sizes: int) -> None:
        sizes = self.spaces.layout.sizes(agents=worlds * per_world, worlds=worlds, **sizes)
        fault = arrays.full((1,), "int64", self.device, NO_FAULT)
        self._take_up(GameState.of_sizes(sizes, self.device), fault, worlds, per_world)

    def _step(self, batch: GameBatch) -> None:
        self._run("step", batch)

    def observe(self) -> None:
        """Bring `observed` and `valid` up to date with `worlds`, after others have stepped them."""
        self._run("observe", self.batch)

    def raise_fault(self) -> None:
        super().raise_fault()
        # A GPU has no room to fence a row, so some worlds are observed again on the host.
        if self._use_cuda and not (self.game.library.bundled or self.game.library.pointer):
            first, count = self._next_checked, self.game.worlds_within(2**20, _BLOCK_WORLDS)
            self._next_checked = first + count if first + count < self.num_worlds else 0
            check_rows(self.game, arrays.on_host(self.worlds[first : first + count]))

    def saved(self) -> dict[str, Array]:
        saved = self._state.saved().items()  # format 1 has no pixels for a game without any
        return {k: x for k, x in saved if x is not self._state.pixels or arrays.size(x)}

    def unsaved(self) -> list[Array]:
        return [self.totals, self.fault]

    def _run(self, function: str, batch: GameBatch) -> None:
        if self._use_cuda:
            blocks = -(-self.num_worlds // _BLOCK_WORLDS)
            # More threads copy a block's features sooner, but leave room for fewer blocks.
            threads = (
                _BLOCK_WORLDS if blocks > cuda.card(self.device).multiprocessors else _MAX_THREADS
            )
            arguments = batch, self.num_worlds
            self._module.launch(
                f"game_{function}", self.device, blocks, threads, *arguments, early=True
            )
            if self.is_crowd:
                self._module.launch_over(self.num_agents, "game_show", self.device, *arguments)
        else:
            self.game.run(function, batch, self.num_worlds)
