"""What all collectors share, and the one rule for the end of an episode."""

from abc import ABC, abstractmethod

from puffer_train.backend import arrays
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import HiddenState, Rollout
from puffer_train.collect.opponents import Opponents
from puffer_train.core.environment import Environment
from puffer_train.engines.base import ActingEngine, RngKey


class Collector(ABC):
    """Plays an environment with a policy, and carries the hidden state between rollouts."""

    terminal_on_life_loss = False  # as in [train]

    def __init__(
        self,
        environment: Environment,
        engine: ActingEngine,
        rng: RngKey,
        state: Array,
        horizon: int,
        opponents: Opponents | None = None,
    ) -> None:
        """`state` is the (num_agents, state_size) hidden state to start from."""
        self.environment, self.engine, self.rng = environment, engine, rng
        self.opponents = opponents
        (agents, state_size), device = state.shape, arrays.device_of(state)
        self.hidden = HiddenState(state, arrays.full((agents,), "bool", device, True))
        self.device = device
        layout = environment.spaces.layout
        self.rollout = Rollout.allocate(layout, agents, horizon, state_size, device)

    def collect(self) -> Rollout:
        """Play `horizon` steps of every agent into the collector's one rollout."""
        restarted = self.environment.begin_rollout()
        if self.opponents:
            self.opponents.begin(restarted)
        self._play(restarted)
        self.environment.end_rollout()
        if self.opponents:
            self.opponents.strike(self.rollout, self.environment.totals)
        return self.rollout

    def warm_up(self) -> None:  # noqa: B027 (most have nothing to prepare)
        """Compile and capture what can be, at the price of playing a native game on."""

    def rehearse(self) -> None:  # noqa: B027
        """Make each launch that a rollout does, but step no Python environment."""

    def saved(self) -> dict[str, Array]:
        """The hidden state is of no use without the episodes that it belongs to."""
        if not self.environment.native:
            return {}
        seats = self.opponents.seats.saved() if self.opponents else {}
        return self.hidden.saved() | self.environment.saved() | seats

    @abstractmethod
    def _play(self, restarted: bool) -> None:
        """Fill the rollout. If `restarted`, every agent is at the start of an episode."""


def bootstrap(
    rollout: Rollout, following: Array, truncated: Array, unseen: Array | None = None
) -> None:
    """Complete a rollout from what happened. csrc/advantages.h has the same `bootstrap`.

    It comes with `ended` set where an episode terminated or was truncated, and with `next_values`
    holding the final observation's value where `truncated`. Where that observation is `unseen`, the
    step's own value stands in. `following` is the value of what the agent saw next. All are (N, T).
    """
    xp, final, invalid = arrays.namespace(following), rollout.next_values, ~rollout.valid
    if unseen is not None:
        final = xp.where(unseen, rollout.values, final)
    rollout.ended |= invalid
    rollout.next_values[...] = xp.where(truncated, final, xp.where(rollout.ended, 0, following))
    for numbers in (rollout.rewards, rollout.values, rollout.next_values):
        numbers[...] = xp.where(invalid, 0, numbers)
