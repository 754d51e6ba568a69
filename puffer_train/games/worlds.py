"""Worlds of a game in NumPy arrays, stepped as Gymnasium steps them."""

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.games.game import Game
from puffer_train.games.interface import FIRST_METRIC, NO_FAULT, GameBatch, Rows

UNWRITTEN = 0x7FC5A5A5  # the bits of a NaN that no arithmetic on ordinary numbers makes
_ROWS = ("totals", "actions", "features", "masks", "rewards", "terminated", "truncated", "valid")


class Worlds:
    """A world that ends shows its last observation, and its next step is spent on a reset.

    Each array has a row for each agent, and is overwritten by every call.
    """

    def __init__(
        self, game: Game, count: int, max_episode_steps: int | None = None, spare: int = 0
    ) -> None:
        """`spare` columns follow the features and the masks, and no game should touch them."""
        game.set_limits(max_episode_steps, None)
        self.game, self.count = game, count
        agents, layout = count * game.agents, game.layout
        self.state = np.zeros((count, game.interface.world_bytes), np.uint8)
        self.fault = np.full(1, NO_FAULT, np.int64)
        self.totals = np.zeros((agents, FIRST_METRIC + len(game.metric_names)))
        self.actions = np.zeros((agents, layout.action_size), np.float32)  # the caller's to fill
        self.features = np.zeros((agents, layout.features + spare), np.float32)
        self.masks = np.ones((agents, layout.logits + spare), bool)
        self.rewards = np.zeros(agents, np.float32)
        self.terminated, self.truncated, self.valid = np.zeros((3, agents), bool)
        rows = {name: Rows.of(getattr(self, name)) for name in _ROWS}
        self._batch = GameBatch(
            self.state.ctypes.data, game.setup.ctypes.data, self.fault.ctypes.data, **rows
        )

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError(
            "a native game's worlds cannot be pickled or copied. Pass a function that makes the "
            "environment, such as functools.partial(pt.make, NAME)."
        )

    def start(self, seed: int) -> None:
        self.state[:], self.totals[:], self.fault[:] = 0, 0, NO_FAULT
        self._batch.seed = seed % 2**64
        self.game.run("start", self._batch, self.count)

    def restart(self) -> None:
        """New episodes, with the random numbers going on."""
        self.totals[:] = 0
        self.game.run("restart", self._batch, self.count)

    def step(self) -> None:
        self.game.run("step_then_wait", self._batch, self.count)

    def raise_fault(self) -> None:
        self.game.raise_fault(self.fault.item())

    def take_metrics(self, agents: int | np.ndarray) -> dict[str, np.ndarray]:
        """Of the episodes that have just ended, if those of all earlier ones were taken."""
        figures = self.totals[agents, FIRST_METRIC:].T.copy()
        self.totals[agents] = 0
        return dict(zip(self.game.metric_names, figures, strict=True))

    def choose_randomly(self, random: np.random.Generator) -> None:
        """Fill `actions` with legal ones."""
        layout, first = self.game.layout, 0
        draws = random.random((len(self.actions), layout.head_size))  # row by row
        self.actions[:, len(layout.heads) :] = 2 * draws[:, layout.logits :] - 1
        for head, choices in enumerate(layout.heads):
            columns = slice(first, first + choices)
            self.actions[:, head] = (self.masks[:, columns] + draws[:, columns]).argmax(1)
            first += choices


def check_first_observation(game: Game) -> None:
    """Refuse the commonest slip, which would train without a word: rows of the wrong width."""
    worlds, layout = Worlds(game, 1, spare=4096), game.layout
    worlds.features.view(np.uint32)[:] = UNWRITTEN
    worlds.start(0)
    written = worlds.features.view(np.uint32) != UNWRITTEN
    place = f"in {game.library.header}"
    if written[:, layout.features :].any():
        raise UsageError(
            f"`observe` {place} writes {np.argwhere(written)[:, 1].max() + 1} features, and "
            f"spec.features is {layout.features}. Make them agree."
        )
    if not written[:, : layout.features].all():
        raise UsageError(
            f"`observe` {place} leaves feature {np.argwhere(~written)[:, 1].min()} of "
            f"{layout.features} unwritten. Write every feature, zeros too, or lower spec.features."
        )
    if not worlds.masks[:, layout.logits :].all():
        raise UsageError(f"`mask` {place} writes past the {layout.logits} choices of its heads.")
