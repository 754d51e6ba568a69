"""What an engine supplies: the heavy parts of acting and learning."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from puffer_train.backend.buffers import Decision, Observed, Rollout

if TYPE_CHECKING:
    from puffer_train.games.environment import NativeEnvironment

# The order of `Minibatch.statistics`: means over the valid rows.
STATISTICS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "replay_error")


@dataclass
class RngKey:
    """The key of sampled actions. Row i of a call is agent `first_agent` + i."""

    seed: int
    step: Tensor  # (1,) int64 on the device; each policy step advances it by one
    first_agent: int = 0
    greedy: bool = False


@dataclass
class HiddenState:
    """What agents carry from one step to the next."""

    state: Tensor  # (n, state_size) float32; a built-in policy's is its layers' end to end
    resets: Tensor  # (n,) bool: clear the state before the next step


@dataclass
class Minibatch:
    """The sequences of one update, with their targets, and where its by-products go."""

    rows: Tensor  # (B,) int64 agents, which may repeat
    weights: Tensor  # (B,) of each sequence's advantages
    advantages: Tensor  # (N, T)
    returns: Tensor  # (N, T)
    advantage_moments: Tensor  # (2,) mean and deviation; 0 and 1 without normalisation
    valid_count: Tensor  # (1,) float32, at least 1: what sums over rows are divided by
    ratios: Tensor | None  # (N, T): the chosen rows receive new / stored probability
    statistics: Tensor  # (len(STATISTICS),) overwritten


class Engine(Protocol):
    """On a GPU no method waits for the host, so each can be captured in a graph."""

    name: str
    capturable: bool  # on a GPU, whether a CUDA graph may stand in for its calls

    def refresh(self) -> None:
        """Take up parameters that something other than `step` has written."""

    def act(self, observed: Observed, hidden: HiddenState, rng: RngKey, out: Decision) -> None:
        """One policy step for n agents. Advances `hidden.state` and `rng.step` in place."""

    def value(self, observed: Observed, hidden: HiddenState, out: Tensor) -> None:
        """Write the (n,) values of the observations, leaving the memory as it is."""

    def collect(
        self, environment: "NativeEnvironment", hidden: HiddenState, rng: RngKey, rollout: Rollout
    ) -> None:
        """Play a native game for the rollout's horizon, and fill all of the rollout."""

    def gradient(self, rollout: Rollout, minibatch: Minibatch) -> Tensor:
        """The PPO loss's gradient, laid out as the flat parameters. The next call may reuse it."""

    def step(self, gradient: Tensor) -> None:
        """Clip the gradient and move the parameters and the optimiser's moments, in place."""
