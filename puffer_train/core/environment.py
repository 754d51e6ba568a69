"""What training and evaluation need of any environment, native or Python.

An environment only says what happened. What that means for values is `collect.base.bootstrap`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from puffer_train.core.device import Device
from puffer_train.core.spaces import Spaces
from puffer_train.core.spaces.groups import ObservationKeys
from puffer_train.core.teams import Team


@dataclass(frozen=True)
class EnvOptions:
    """How to open an environment."""

    agents: int  # rounded up to whole worlds
    seed: int
    device: Device
    parameters: Mapping[str, Any]  # the [env] keys
    first_agent: int = 0  # the global index of this process's first agent
    max_episode_steps: int | None = None
    episodes: int | None = None  # `totals` takes only so many: the first few of each agent
    first_step: int = 0  # of a resumed run
    num_workers: int | None = None  # None: chosen for the user
    render: bool = False  # `frame` will be called
    on_fault: str = "stop"  # or "reset": a Python environment's fault ends only its episode
    summed_metrics: str | None = None  # as in [vec]
    trained_for: Spaces | None = None  # a stored policy's, which decide how observations are read
    by_team: bool = False  # each team has its own policy, so their spaces may differ
    observations: ObservationKeys = ObservationKeys()  # noqa: RUF009 (it is frozen)
    simulator_agents: int | None = None  # in place of `agents`, for a simulator on the GPU
    capture: bool | None = False  # as in [vec]

    def episode_quota(self, agents: int) -> int | None:
        """Each agent's share of `episodes`, once it is known how many there are."""
        return self.episodes and -(-self.episodes // agents)


class Environment(ABC):
    # Which collector steps it. "tensors": in this process, with `step` and the attributes that it
    # sets. "arrays" and "turns": in the groups and shared arrays of a pool, all at once or in turn.
    # "threads": a compiled game on the host's threads, while a GPU acts. "moves": a compiled
    # game of turns.
    steps_by: Literal["tensors", "threads", "moves", "arrays", "turns"]
    name: str
    spaces: Spaces
    num_agents: int
    agents_per_world: int
    frames_per_second: float
    # It is stepped on the run's device and never waits for the host, so that a GPU can capture it
    # in a graph, and all of its state is in `saved`.
    native: bool
    state_layout: str = ""  # equal for two environments if one can go on from the other's `saved`
    kinds: tuple[str, ...] = ()  # of configs/kinds/, whose defaults suit it
    captures = False  # a simulator whose steps are to be put in a graph
    has_lives = False  # it is an Atari game, on frames or on its RAM
    all_rows_valid: bool
    metric_names: tuple[str, ...]  # its own; a Python environment's may grow as it runs
    # (num_agents, columns) float64: schema.TOTALS, then see `metric_sums`. Its reader may zero it.
    totals: Any
    episode_quota: int | None

    @property
    @abstractmethod
    def board_game(self) -> bool:
        """Whether several players take turns, and choose among legal moves."""

    @property
    def actor_spaces(self) -> Spaces:
        """Without what only a separate critic sees of `spaces`."""
        return self.spaces

    @property
    def teams(self) -> tuple[Team, ...]:
        """Unless it knows better, two agents are two sides."""
        sides = range(2 if self.agents_per_world == 2 else 0)
        return tuple(Team(str(seat), (seat,), self.spaces) for seat in sides)

    @abstractmethod
    def metric_sums(self, totals: list[float]) -> dict[str, tuple[float, float]]:
        """Each of its own metrics' sum and count, from a sum of the rows of `totals`."""

    def start(self) -> None:  # noqa: B027
        """Begin the first episodes again, if that takes a kernel, which a rehearsal left out."""

    def rewind(self) -> None:
        """Go back to the first episodes, with their seeds. A native game is simply opened again."""
        raise NotImplementedError

    def shares_a_copy_with(self, other: "Environment") -> bool:
        return False

    def begin_rollout(self) -> bool:
        """Whether all episodes have had to start anew, as the last rollout was broken off."""
        return False

    def end_rollout(self) -> None:  # noqa: B027
        """Bring `totals` up to date, and raise a fault that has been waiting."""

    def raise_fault(self) -> None:  # noqa: B027
        """Wait for the device, and raise a fault that `end_rollout` could not wait for."""

    def saved(self) -> dict[str, Any]:
        """Its live arrays that a checkpoint holds: copying into them restores it."""
        return {}

    def unsaved(self) -> list[Any]:
        """The others that stepping changes."""
        return [self.totals]

    @abstractmethod
    def set_parameter(self, key: str, value: Any) -> None:
        """Change an [env] key mid-run."""

    @abstractmethod
    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """A method's result, or an attribute's value, from each instance in order."""

    @abstractmethod
    def frame(self) -> np.ndarray:
        """A (height, width, 3) uint8 picture of the first world."""

    def close(self) -> None:  # noqa: B027
        """Release what is not an array."""
