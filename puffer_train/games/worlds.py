"""Worlds of a game in NumPy arrays, stepped as Gymnasium and PettingZoo step them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.games.game import CompiledGame, PlayableGame
from puffer_train.games.interface import (
    FIRST_METRIC,
    NO_FAULT,
    GameBatch,
    Limits,
    Rows,
    metric_signature,
    read_fault,
)

if TYPE_CHECKING:
    from puffer_train.render.window import Window

_MARGIN = 4096  # kFence in csrc/game/guard.cpp
_TRIAL_WORLDS, _TRIAL_BYTES, _TRIAL_STEPS = 16, 2**22, 32
_ROWS = ("totals", "actions", "features", "masks", "rewards", "terminated", "truncated", "valid")


class WorldRows:
    """A world that ends shows its last observation, and its next step is spent on a reset.

    Each array has a row for each agent, and is overwritten by every call.
    """

    state: Any  # an item for each world

    def __init__(self, game: PlayableGame, count: int) -> None:
        self.game, self.count = game, count
        agents, layout = count * game.agents, game.layout
        self.fault = np.full(1, NO_FAULT, np.int64)
        self.actions = np.zeros((agents, layout.action_size), np.float32)  # the caller's to fill
        self.features = _with_margins(np.zeros((agents, layout.features), np.float32))
        self.masks = _with_margins(np.ones((agents, layout.logits), bool))
        self.rewards = np.zeros(agents, np.float32)
        self.terminated, self.truncated, self.valid = np.zeros((3, agents), bool)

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
        """Fill `actions` with legal ones."""
        layout, first = self.game.layout, 0
        draws = random.random((len(self.actions), layout.head_size))  # row by row
        self.actions[:, len(layout.heads) :] = 2 * draws[:, layout.logits :] - 1
        for head, choices in enumerate(layout.heads):
            columns = slice(first, first + choices)
            self.actions[:, head] = (self.masks[:, columns] + draws[:, columns]).argmax(1)
            first += choices


class Worlds(WorldRows):
    game: CompiledGame

    def __init__(
        self, game: CompiledGame, count: int, max_episode_steps: int | None = None
    ) -> None:
        super().__init__(game, count)
        self._setup = game.limited_setup(max_episode_steps, None)
        self.state = np.zeros((count, game.interface.world_bytes), np.uint8)
        self.totals = np.zeros((len(self.valid), FIRST_METRIC + len(game.metric_names)))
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
        self.state[:], self.totals[:], self.fault[:] = 0, 0, NO_FAULT
        self._batch.seed = seed % 2**64
        self.game.run("start", self._batch, self.count)

    def restart(self) -> None:
        self.totals[:] = 0
        self.game.run("restart", self._batch, self.count)

    def step(self) -> None:
        self.game.run("step_then_wait", self._batch, self.count)

    def observe(self) -> None:
        self.game.run("observe", self._batch, self.count)

    def has_metrics(self, agent: int) -> bool:
        return bool(self.totals[agent, 0])

    def take_metrics(self, agents: int | np.ndarray) -> dict[str, np.ndarray]:
        metrics = self.totals[agents, FIRST_METRIC:].T.copy()
        self.totals[agents] = 0
        return dict(zip(self.game.metric_names, metrics, strict=True))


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
    if game.row_mistake(*read_fault(worlds.fault.item())[1:]):
        worlds.raise_fault()


def takes_turns(game: CompiledGame) -> bool:
    """Whether, in random play, several agents' choices matter, but never two in the same step.

    A game cannot declare it, so each step is played again with one agent's choice changed.
    """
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


class Session:
    """`Worlds` for `pt.make`: checks what the caller gives, seeds them and shows the first."""

    def __init__(
        self,
        game: PlayableGame,
        count: int,
        render_mode: str | None,
        max_episode_steps: int | None,
        make_worlds: Callable[..., WorldRows] = Worlds,
    ) -> None:
        modes = ["rgb_array", "human"] if game.drawn else []
        if render_mode is not None and render_mode not in modes:
            allowed = " or ".join(map(repr, [*modes, None]))
            raise UsageError(f"render_mode of {game.name} must be {allowed}, not {render_mode!r}.")
        for name, number in {"num_envs": count, "max_episode_steps": max_episode_steps}.items():
            if number is not None and (not isinstance(number, int | np.integer) or number < 1):
                raise UsageError(f"{name} must be a whole number of 1 or more, not {number!r}.")
        self.game, self.render_mode = game, render_mode
        self.metadata: dict[str, Any] = {
            "name": game.name,
            "render_modes": modes,
            "render_fps": game.spec.steps_per_second,
        }
        if isinstance(game, CompiledGame):
            check_rows(game)
        self.worlds = make_worlds(game, int(count), max_episode_steps)
        self._heads = np.array(game.layout.heads)
        self._started = False
        self._window: Window | None = None

    def reset(self, seed: int | None) -> None:
        if seed is None and self._started:
            self.worlds.restart()
        else:
            self.worlds.start(
                int(np.random.default_rng().integers(2**63) if seed is None else seed)
            )
        self._started = True
        self._after_change()

    def choose(self, action: Any, agents: slice = slice(None)) -> None:
        """Take one action of the game's own space, or a batch of them."""
        rows, heads, spec = self.worlds.actions[agents], self._heads, self.game.spec
        count = len(heads)
        try:
            choices, values = action if count and spec.continuous else (action, action)
            if count:
                choices = np.asarray(choices).reshape(len(rows), count)
                if not ((choices >= 0) & (choices < heads) & (choices % 1 == 0)).all():
                    raise ValueError("a choice is out of range")
                rows[:, :count] = choices
            if spec.continuous:
                values = np.asarray(values, np.float64).reshape(len(rows), spec.continuous)
                if np.isnan(values).any():
                    raise ValueError("a value is NaN")
                unit = 2 * (values - spec.action_low) / (spec.action_high - spec.action_low) - 1
                rows[:, count:] = unit.clip(-1, 1)
        except (TypeError, ValueError) as error:
            wanted = "an action" if len(rows) == 1 else f"a batch of {len(rows)} actions"
            raise UsageError(
                f"{self.game.name} takes {wanted} of {self.game.spaces.action_space}: {error}."
            ) from error

    def step(self) -> None:
        self._require_start()
        self.worlds.step()
        self._after_change()

    def info(self, agent: int) -> dict[str, Any]:
        """The agent's mask, and the metrics of an episode that has just ended."""
        worlds, info = self.worlds, {}
        if worlds.has_metrics(agent):
            info = {key: value.item() for key, value in worlds.take_metrics(agent).items()}
        if self.game.layout.masked:
            info["action_mask"] = self.as_mask(worlds.masks[agent])
        return info

    def as_mask(self, rows: np.ndarray) -> Any:
        """As `space.sample` takes one: int8, and for several heads a tuple."""
        masks = np.split(rows.astype(np.int8), self._heads.cumsum()[:-1], axis=-1)
        return masks[0] if len(masks) == 1 else tuple(masks)

    def render(self) -> np.ndarray | None:
        return self.frame(0) if self.render_mode == "rgb_array" else None

    def frame(self, world: int) -> np.ndarray:
        self._require_start()
        return np.asarray(self.game.frame(self.worlds.state[world]))

    def close(self) -> None:
        if self._window:
            self._window.close()

    def _require_start(self) -> None:
        if not self._started:
            raise UsageError(f"call reset() on {self.game.name} before step() or render().")

    def _after_change(self) -> None:
        self.worlds.raise_fault()
        if self.render_mode == "human":
            from puffer_train.render.window import Window

            self._window = self._window or Window(self.metadata["render_fps"], self.game.name)
            self._window.add(self.frame(0))
