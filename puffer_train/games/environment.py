"""Many worlds of a native game, stepped by threads on the CPU or by a kernel on a GPU."""

from functools import cached_property
from typing import Any

import numpy as np

from puffer_train.backend import arrays, cuda
from puffer_train.backend.arrays import Array, address
from puffer_train.backend.buffers import Buffers, Observed
from puffer_train.core import schema
from puffer_train.core.environment import Environment, EnvOptions
from puffer_train.core.errors import UsageError
from puffer_train.games.game import point_array
from puffer_train.games.interface import NO_FAULT, GameBatch, Rows
from puffer_train.games.naming import load_game
from puffer_train.games.worlds import check_rows, takes_turns

_BLOCK_WORLDS, _MAX_THREADS = 32, 256  # as in csrc/cuda/game.cu
_STAGED_FLOATS = 12_000  # what a block's 48 KB of static shared memory can hold


class GameState(Buffers, table=schema.GAME_STATE):
    pass


class NativeEnvironment(Environment):
    """World w has agents w * agents_per_world onward. Every array keeps its address for good."""

    steps_by, native = "tensors", True
    unseen = None  # a truncated episode always shows its final observation

    def __init__(self, name: Any, env_options: EnvOptions) -> None:
        self.game = game = load_game(name, env_options.parameters)
        check_rows(game)
        self.name, self.spaces, self.metric_names = game.name, game.spaces, game.metric_names
        self.truncates = bool(game.spec.time_limit or env_options.max_episode_steps)
        self.state_layout, self.kernel_constants = game.layout_hash, game.kernel_constants
        self.frames_per_second = float(game.spec.steps_per_second)
        self.agents_per_world, self.all_rows_valid = game.agents, game.agents == 1
        self.num_worlds = -(-env_options.agents // game.agents)
        self.num_agents = agents = self.num_worlds * game.agents
        self.episode_quota = env_options.episode_quota(agents)
        self._limits = env_options.max_episode_steps, self.episode_quota
        self._next_checked = 0  # of the worlds on a GPU
        self.device = device = env_options.device
        self._use_cuda = device.type == "cuda" or cuda.serves(device)
        if env_options.render and not game.interface.drawn:
            raise UsageError(f"{game.name} cannot be shown: it has no `draw`.")

        sizes = game.layout.sizes(
            agents=agents,
            worlds=self.num_worlds,
            world_bytes=game.interface.world_bytes,
            totals=len(schema.TOTALS) + len(game.metric_names),
        )
        self._state = state = GameState.of_sizes(sizes, device)
        self.worlds, self.totals, self.valid = state.worlds, state.totals, state.valid
        self.rewards = state.rewards
        self.terminated, self.truncated = state.terminated, state.truncated
        no_pixels = arrays.full((agents, 0), "uint8", device)
        self.observed = Observed(state.features, no_pixels, state.masks)
        self.final_observed = Observed(state.final_features, no_pixels, state.masks)
        self.fault = arrays.full((1,), "int64", device, NO_FAULT)
        self._arrays = {key: arrays.placed(x, device) for key, x in game.arrays.items()}
        self.setup = arrays.full((len(game.setup),), "uint8", device)
        self._upload_setup()

        self.batch = GameBatch(
            worlds=address(self.worlds),
            setup=address(self.setup),
            fault=address(self.fault),
            totals=Rows.of(self.totals),
            rewards=Rows.of(self.rewards),
            terminated=Rows.of(self.terminated),
            truncated=Rows.of(self.truncated),
            final_features=Rows.of(self.final_observed.features),
            features=Rows.of(self.observed.features),
            masks=Rows.of(self.observed.masks),
            valid=Rows.of(self.valid),
            seed=env_options.seed % 2**64,
            first_world=-(-env_options.first_agent // game.agents),
        )
        if self._use_cuda:
            staged = _BLOCK_WORLDS * game.agents * (game.layout.features | 1)
            self._module = cuda.module(
                "game.cu",
                PT_STAGED=staged if staged <= _STAGED_FLOATS else 0,
                **self.kernel_constants,
            )
        self.start()

    def start(self) -> None:
        self._run("start", self.batch)

    @cached_property
    def board_game(self) -> bool:
        layout = self.game.layout
        chooses_moves = layout.masked and not layout.continuous
        return chooses_moves and self.agents_per_world > 1 and takes_turns(self.game)

    def metric_sums(self, totals: list[float]) -> dict[str, tuple[float, float]]:
        """A game gives every metric in every episode."""
        sums = totals[len(schema.TOTALS) :]
        return {name: (x, totals[0]) for name, x in zip(self.metric_names, sums, strict=True)}

    def step(
        self, actions: Array, rewards: Array | None = None, observed: Observed | None = None
    ) -> None:
        """Play (num_agents, action_size) float32 rows, without waiting. Rows may be strided.

        Given `rewards` or `observed`, it writes those and leaves its own as they were.
        """
        batch = GameBatch.from_buffer_copy(self.batch)
        shape = self.num_agents, self.game.layout.action_size
        batch.actions = self._rows("actions", actions, shape, "float32")
        if rewards is not None:
            batch.rewards = self._rows("rewards", rewards, shape[:1], "float32")
        if observed is not None:
            own = self.observed
            batch.features = self._rows(
                "features", observed.features, own.features.shape, "float32"
            )
            batch.masks = self._rows("masks", observed.masks, own.masks.shape, "bool")
        self._run("step", batch)

    def observe(self) -> None:
        """Bring `observed` and `valid` up to date with `worlds`, after others have stepped them."""
        self._run("observe", self.batch)

    def raise_fault(self) -> None:
        """Wait for the device, and report the first bad number, mask or row."""
        self.game.raise_fault(arrays.on_host(self.fault).item())
        # A GPU has no room to fence a row, so some worlds are observed again on the host.
        if self._use_cuda and not (self.game.library.bundled or self.game.library.pointer):
            first, count = self._next_checked, self.game.worlds_within(2**20, _BLOCK_WORLDS)
            self._next_checked = first + count if first + count < self.num_worlds else 0
            check_rows(self.game, arrays.on_host(self.worlds[first : first + count]))

    def saved(self) -> dict[str, Array]:
        return self._state.saved()

    def unsaved(self) -> list[Array]:
        return [self.totals, self.fault]

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        raise UsageError(
            f"{self.name} is a native game, which has no methods to call. "
            'Change its parameters with trainer.set("env.KEY", value).'
        )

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

    def _rows(self, name: str, rows: Array, shape: tuple[int, ...], dtype: str) -> Rows:
        found = arrays.dtype_name(rows), tuple(rows.shape), arrays.device_of(rows)
        if found != (wanted := (dtype, tuple(shape), self.device)):
            form = "{} of shape {} on {}".format
            raise ValueError(f"{name} must be {form(*wanted)}, not {form(*found)}")
        if not arrays.has_dense_rows(rows):
            raise ValueError(f"each row of {name} must be contiguous")
        return Rows.of(rows)

    def _run(self, function: str, batch: GameBatch) -> None:
        if self._use_cuda:
            blocks = -(-self.num_worlds // _BLOCK_WORLDS)
            # More threads copy a block's features sooner, but leave room for fewer blocks.
            threads = (
                _BLOCK_WORLDS if blocks > cuda.card(self.device).multiprocessors else _MAX_THREADS
            )
            arguments = batch, self.num_worlds
            self._module.launch(f"game_{function}", self.device, blocks, threads, *arguments)
        else:
            self.game.run(function, batch, self.num_worlds)
