"""Worlds of a game in NumPy arrays, stepped as Gymnasium and PettingZoo step them."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from puffer_train.core.schema import Layout
from puffer_train.games.game import CompiledGame, PlayableGame
from puffer_train.games.interface import (
    FIRST_METRIC,
    NO_FAULT,
    GameBatch,
    Limits,
    Rows,
    metric_signature,
    read_fault,
    world_head,
)

_MARGIN = 4096  # kFence in csrc/game/guard.cpp
_TRIAL_WORLDS, _TRIAL_BYTES, _TRIAL_STEPS = 16, 2**22, 32
_MOST_TRIED_AGENTS = 64
_ROWS = (
    "totals",
    "actions",
    "features",
    "pixels",
    "masks",
    "rewards",
    "terminated",
    "truncated",
    "valid",
)


class WorldRows:
    """A world that ends shows its last observation, and its next step is spent on a reset.

    Each array has a row for each agent, and is overwritten by every call.
    """

    state: Any  # an item for each world

    def __init__(self, game: PlayableGame, count: int) -> None:
        self.game, self.count = game, count
        self.close: Callable[[], object] = lambda: None
        agents, layout = count * game.agents, game.layout
        self.fault = np.full(1, NO_FAULT, np.int64)
        self.actions = np.zeros((agents, layout.action_size), np.float32)  # the caller's to fill
        self.features = _with_margins(np.zeros((agents, layout.features), np.float32))
        self.pixels = _with_margins(np.zeros((agents, layout.pixels), np.uint8))
        self.masks = _with_margins(np.ones((agents, layout.logits), bool))
        self.rewards = np.zeros(agents, np.float32)
        self.terminated, self.truncated, self.valid = np.zeros((3, agents), bool)

    def observation(self, rows: int | slice) -> Any:
        """A copy, in the game's observation space."""
        features, game = self.features[rows].copy(), self.game
        if not game.layout.pixels:
            return features
        grid = self.pixels[rows].reshape(*features.shape[:-1], *game.spec.grid_sides).copy()
        return {"features": features, "grid": grid} if game.layout.features else grid

    def is_playing(self, agent: int) -> bool:
        """Of an agent of the first world, whether or not it is its turn."""
        raise NotImplementedError

    def start(self, seed: int) -> None:
        raise NotImplementedError

    def restart(self) -> None:
        """New episodes, with the random numbers going on."""
        raise NotImplementedError

    def step(self) -> None:
        raise NotImplementedError

    def has_metrics(self, agent: int) -> bool:
        raise NotImplementedError

    def take_metrics(self, agents: int | np.ndarray) -> dict[str, np.ndarray]:
        """Of the episodes that have just ended, if those of all earlier ones were taken."""
        raise NotImplementedError

    def raise_fault(self) -> None:
        self.game.raise_fault(self.fault.item())

    def choose_randomly(self, random: np.random.Generator) -> None:
        choose_randomly(self.actions, self.masks, self.game.layout, random)


def choose_randomly(
    actions: np.ndarray, masks: np.ndarray, layout: Layout, random: np.random.Generator
) -> None:
    """Fill `actions` with legal ones."""
    draws, first = random.random((len(actions), layout.head_size)), 0  # row by row
    actions[:, len(layout.heads) :] = 2 * draws[:, layout.logits :] - 1
    draws[:, : masks.shape[1]] += masks
    for head, choices in enumerate(layout.heads):
        actions[:, head] = draws[:, first : first + choices].argmax(1)
        first += choices


class Worlds(WorldRows):
    game: CompiledGame

    def __init__(
        self, game: CompiledGame, count: int, max_episode_steps: int | None = None
    ) -> None:
        super().__init__(game, count)
        self._setup = game.limited_setup(max_episode_steps, None)
        self.state = np.zeros((count, game.interface.world_bytes), np.uint8)
        self.totals = np.zeros((len(self.valid), game.total_columns))
        rows = {name: Rows.of(getattr(self, name)) for name in _ROWS}
        self._batch = GameBatch(
            self.state.ctypes.data, self._setup.ctypes.data, self.fault.ctypes.data, **rows
        )

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError(
            "a native game's worlds cannot be pickled or copied. Pass a function that makes the "
            "environment, such as functools.partial(pt.make, NAME)."
        )

    def check_metric_names(self) -> None:
        """From now on, it is a fault if `report` gives other names than it did at first."""
        Limits.from_buffer(self._setup.data).metric_signature = metric_signature(
            self.game.metric_names
        )

    def start(self, seed: int) -> None:
        self.close()
        self.state[:], self.totals[:], self.fault[:] = 0, 0, NO_FAULT
        self._batch.seed = seed % 2**64
        self.close = start_worlds(self, self.game, self._batch, self.count, self.state, self._setup)

    def restart(self) -> None:
        self.totals[:] = 0
        self.game.run("restart", self._batch, self.count)

    def step(self) -> None:
        self.game.run("step_then_wait", self._batch, self.count)

    def observe(self) -> None:
        self.game.run("observe", self._batch, self.count)

    def is_playing(self, agent: int) -> bool:
        head = np.dtype(world_head(self.game.interface.max_agents))
        alive = self.state[0, : head.itemsize].view(head)["alive"][0]
        return bool(int(alive[agent // 64]) >> agent % 64 & 1)

    def has_metrics(self, agent: int) -> bool:
        return bool(self.totals[agent, 0])

    def take_metrics(self, agents: int | np.ndarray) -> dict[str, np.ndarray]:
        metrics = self.totals[agents, FIRST_METRIC:].T[: len(self.game.metric_names)].copy()
        self.totals[agents] = 0
        return dict(zip(self.game.metric_names, metrics, strict=True))


def start_worlds(
    owner: object, game: CompiledGame, batch: GameBatch, count: int, *memory: np.ndarray
) -> Callable[[], object]:
    """Gives the call that closes them, which is also made once `owner` has gone."""
    # A library that a game for the host sets up in `init` may not be safe to set up on threads.
    game.run("start", batch, count, threads=not game.interface.host_only)
    if not game.interface.host_only:
        return lambda: None
    return weakref.finalize(owner, lambda _: game.run("close", batch, count, threads=False), memory)


def _with_margins(rows: np.ndarray) -> np.ndarray:
    """So that a game which overruns its rows spoils nothing else before it is caught."""
    return np.pad(rows.ravel(), _MARGIN)[_MARGIN:-_MARGIN].reshape(rows.shape)


def check_rows(game: CompiledGame, states: np.ndarray | None = None) -> None:
    """Raise if a row is overrun or left unwritten in these worlds, or by default in a new one."""
    worlds = Worlds(game, 1 if states is None else len(states))
    if states is None:
        worlds.start(0)
    else:
        worlds.state[:] = states
        worlds.observe()
    worlds.close()
    if game.row_mistake(*read_fault(worlds.fault.item())[1:]):
        worlds.raise_fault()


def takes_turns(game: CompiledGame) -> bool:
    """Whether, in random play, several agents' choices matter, but never two in the same step.

    Unless the game declares it, each step is played again with one agent's choice changed.
    """
    if game.takes_turns or game.interface.host_only or game.agents > _MOST_TRIED_AGENTS:
        return game.takes_turns
    worlds = Worlds(game, game.worlds_within(_TRIAL_BYTES, _TRIAL_WORLDS))
    random, shape = np.random.default_rng(0), (worlds.count, game.agents)
    has_moved = np.zeros(game.agents, bool)
    worlds.start(0)
    for _ in range(_TRIAL_STEPS):
        before = worlds.state.copy()
        worlds.choose_randomly(random)
        others = worlds.actions.copy()
        worlds.choose_randomly(random)
        chosen = worlds.actions.copy()
        worlds.step()
        after, matters = worlds.state.copy(), np.zeros(shape, bool)
        for agent in range(game.agents):
            worlds.state[:], worlds.actions[:] = before, chosen
            worlds.actions[agent :: game.agents] = others[agent :: game.agents]
            worlds.step()
            matters[:, agent] = (worlds.state != after).any(1)
        if (matters.sum(1) > 1).any():
            return False
        has_moved |= matters.any(0)
        worlds.state[:] = after
        worlds.observe()
    return bool(has_moved.sum() > 1)
