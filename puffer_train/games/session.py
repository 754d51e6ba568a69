"""What a native game's Gymnasium and PettingZoo faces share."""

from typing import TYPE_CHECKING, Any

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.games.game import Game
from puffer_train.games.worlds import Worlds, check_first_observation

if TYPE_CHECKING:
    from puffer_train.render.window import Window


class Session:
    """Checks what the caller gives, seeds the worlds and shows the first."""

    def __init__(
        self, game: Game, count: int, render_mode: str | None, max_episode_steps: int | None
    ) -> None:
        modes = ["rgb_array", "human"] if game.interface.drawn else []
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
        check_first_observation(game)
        self.worlds = Worlds(game, int(count), max_episode_steps)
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
        if worlds.totals[agent, 0]:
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
        return self.game.frame(self.worlds.state[world])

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
