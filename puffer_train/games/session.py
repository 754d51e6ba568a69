"""What stands between the caller of `pt.make` and a game's worlds."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.core.spaces import Layout, Spaces
from puffer_train.games.game import CompiledGame, PlayableGame
from puffer_train.games.worlds import WorldRows, Worlds, check_rows

if TYPE_CHECKING:
    from puffer_train.render.window import Window


def check_counts(**counts: int | None) -> None:
    for name, number in counts.items():
        if number is not None and (not isinstance(number, int | np.integer) or number < 1):
            raise UsageError(f"{name} must be a whole number of 1 or more, not {number!r}.")


def write_actions(rows: np.ndarray, action: Any, spaces: Spaces, game: str) -> None:
    """Take one action of the game's own space, or a batch of them."""
    heads, continuous = spaces.layout.heads, spaces.layout.continuous
    count = len(heads)
    try:
        choices, values = action if count and continuous else (action, action)
        if count:
            choices = np.asarray(choices).reshape(len(rows), count)
            if not ((choices >= 0) & (choices < heads) & (choices % 1 == 0)).all():
                raise ValueError("a choice is out of range")
            rows[:, :count] = choices
        if continuous:
            values = np.asarray(values, np.float64).reshape(len(rows), continuous)
            if np.isnan(values).any():
                raise ValueError("a value is NaN")
            center, radius = spaces.center_and_radius
            rows[:, count:] = (values.clip(*spaces.action_parts[-1].bounds) - center) / radius
    except (TypeError, ValueError) as error:
        wanted = "an action" if len(rows) == 1 else f"a batch of {len(rows)} actions"
        raise UsageError(f"{game} takes {wanted} of {spaces.action_space}: {error}.") from error


def as_mask(rows: np.ndarray, layout: Layout) -> Any:
    """As `space.sample` takes one: int8, and for several heads a tuple."""
    masks = np.split(rows.astype(np.int8), np.cumsum(layout.heads)[:-1], axis=-1)
    return masks[0] if len(masks) == 1 else tuple(masks)


class Viewer:
    """Gymnasium's `render_mode`."""

    def __init__(self, game: str, mode: str | None, drawn: bool, rate: float) -> None:
        modes = ["rgb_array", "human"] if drawn else []
        if mode is not None and mode not in modes:
            allowed = " or ".join(map(repr, [*modes, None]))
            raise UsageError(f"render_mode of {game} must be {allowed}, not {mode!r}.")
        self.metadata: dict[str, Any] = {"name": game, "render_modes": modes, "render_fps": rate}
        self._mode = mode
        self._window: Window | None = None

    def show(self, frame: Callable[[], np.ndarray]) -> None:
        if self._mode == "human":
            from puffer_train.render.window import Window

            rate, name = self.metadata["render_fps"], self.metadata["name"]
            self._window = self._window or Window(rate, name)
            self._window.add(np.asarray(frame()))

    def close(self) -> None:
        if self._window:
            self._window.close()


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
        self._viewer = Viewer(game.name, render_mode, game.drawn, game.spec.steps_per_second)
        check_counts(num_envs=count, max_episode_steps=max_episode_steps)
        self.game, self.render_mode, self.metadata = game, render_mode, self._viewer.metadata
        if isinstance(game, CompiledGame):
            check_rows(game)
        self.worlds = make_worlds(game, int(count), max_episode_steps)
        self._started = False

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
        write_actions(self.worlds.actions[agents], action, self.game.spaces, self.game.name)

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
            info["action_mask"] = as_mask(worlds.masks[agent], self.game.layout)
        return info

    def render(self) -> np.ndarray | None:
        return self.frame(0) if self.render_mode == "rgb_array" else None

    def frame(self, world: int) -> np.ndarray:
        return np.asarray(self.labelled_frame(world))

    def labelled_frame(self, world: int = 0) -> np.ndarray:
        self._require_start()
        return self.game.frame(self.worlds.state[world])

    def close(self) -> None:
        if isinstance(self.game, CompiledGame) and self.game.interface.host_only:
            self._started = False
        self.worlds.close()
        self._viewer.close()

    def _require_start(self) -> None:
        if not self._started:
            raise UsageError(f"call reset() on {self.game.name} before step() or render().")

    def _after_change(self) -> None:
        self.worlds.raise_fault()
        self._viewer.show(lambda: self.frame(0))
