"""What an engine supplies: the heavy parts of acting and learning."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from puffer_train.backend import memory
from puffer_train.backend.arrays import Array, dtype_name
from puffer_train.backend.buffers import (
    Buffers,
    Decision,
    HiddenState,
    Minibatch,
    Observed,
    Rollout,
    Settings,
)
from puffer_train.backend.group import Group
from puffer_train.core import schema
from puffer_train.core.device import Device
from puffer_train.games.environment import GameEnvironment
from puffer_train.policy.weights import Weights


@dataclass
class RngKey:
    """The key of sampled actions. Row i of a call is agent `first_agent` + i."""

    seed: int
    step: Array  # (1,) int64 on the device; each policy step advances it by one
    first_agent: int = 0
    greedy: bool = False


class OptimizerState(Buffers, table=schema.OPTIMIZER_STATE):
    sized_by = memory.POLICY_KEYS


class Trainable(Protocol):
    device: Device

    @property
    def parameters(self) -> Array:
        """One flat buffer."""


class Optimizer:
    """What an engine's `step` goes by. engines/optimizer.py defines that step."""

    def __init__(self, kind: str, weights: Trainable) -> None:
        self.kind, self.settings = kind, Settings(weights.device)
        count = len(weights.parameters)
        self.state = OptimizerState.of_sizes({"parameters": count}, weights.device)
        if dtype_name(weights.parameters) != "float32":  # the user's module has chosen another
            for name in ("first_moment", "second_moment"):
                setattr(self.state, name, weights.parameters.new_zeros(count))


class ActingEngine(ABC):
    """What a collector needs. On a GPU no method makes the host wait."""

    name: str
    capturable = False  # on a GPU, whether a CUDA graph may stand in for its calls
    uses_torch = True

    @abstractmethod
    def act(self, observed: Observed, hidden: HiddenState, rng: RngKey, out: Decision) -> None:
        """One policy step for n agents. Advances `hidden.state` and `rng.step` in place."""

    @abstractmethod
    def value(self, observed: Observed, hidden: HiddenState, out: Array) -> None:
        """Write the (n,) values of the observations, leaving the hidden state as it is."""

    def final_value(
        self, observed: Observed, hidden: HiddenState, out: Array, truncated: Array
    ) -> None:
        """`value`, which is needed only for the agents that are `truncated`."""
        self.value(observed, hidden, out)

    def prepared_act(
        self, observed: Observed, hidden: HiddenState, rng: RngKey, out: Decision
    ) -> Callable[[], None]:
        """`act` on arrays that the caller keeps, so that they are checked only once."""
        return partial(self.act, observed, hidden, rng, out)

    def fixed_weights(self) -> AbstractContextManager[object]:
        """Within it no weight changes."""
        return nullcontext()

    def fuses(self, game: GameEnvironment, opponents: bool = False) -> bool:
        """Whether `collect` can play this game."""
        return False

    def collect(
        self,
        game: GameEnvironment,
        hidden: HiddenState,
        rng: RngKey,
        rollout: Rollout,
        opponents: bytes = b"",
    ) -> None:
        """Play the game for the rollout's horizon in one call, and fill all of the rollout.

        `opponents` is their struct, if there are any.
        """
        raise NotImplementedError


class Engine(ActingEngine):
    """What the learner needs too. Without an optimizer it only acts."""

    precision = "bfloat16"  # of its matrix products

    def __init__(self, weights: Weights, optimizer: Optimizer | None) -> None:
        self.weights, self._optimizer = weights, optimizer

    @property
    def optimizer(self) -> Optimizer:
        assert self._optimizer is not None, "this engine was made to act only"
        return self._optimizer

    def initial_state(self, agents: int) -> Array:
        return self.weights.initial_state(agents)

    def threads(self) -> AbstractContextManager[object]:
        """The threads that suit a part of an iteration in which this engine does most work."""
        return nullcontext()

    def saved(self) -> dict[str, Array]:
        """What a checkpoint holds of it, beside the weights."""
        return self.optimizer.state.saved()

    def agree(self, group: Group) -> None:
        """Take the first process's values for any state that the seed does not decide."""

    @abstractmethod
    def refresh(self) -> None:
        """Take up parameters that something other than `step` has written."""

    @abstractmethod
    def gradient(self, rollout: Rollout, minibatch: Minibatch) -> Array:
        """The PPO loss's gradient, laid out as the flat parameters. The next call may reuse it."""

    @abstractmethod
    def step(self, gradient: Array) -> None:
        """Clip the gradient and move the parameters and the optimiser's moments, in place."""
