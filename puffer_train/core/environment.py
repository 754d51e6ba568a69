"""What training and evaluation need of any environment, native or Python."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from puffer_train.backend.buffers import Rollout

if TYPE_CHECKING:
    from puffer_train.core.spaces import Spaces
    from puffer_train.engines.base import Engine, RngKey

# The first columns of `Environment.totals`: sums over an agent's finished episodes. `cut_off`
# counts those that `max_episode_steps` ended. The sums of the environment's own figures follow.
TOTALS = ("episodes", "episode_return", "episode_return_squared", "episode_length", "cut_off")


@dataclass(frozen=True)
class EnvOptions:
    """How to open an environment."""

    agents: int  # rounded up to whole worlds
    seed: int
    device: torch.device
    parameters: Mapping[str, Any]  # the [env] keys
    first_agent: int = 0  # the global index of this process's first agent
    max_episode_steps: int | None = None
    episode_quota: int | None = None  # `totals` takes only each agent's first so many episodes
    num_threads: int | None = None
    num_workers: int | None = None  # None: chosen for the user
    render: bool = False  # `frame` will be called
    on_fault: str = "stop"  # or "reset": a Python environment's fault ends only its episode


class Traits(NamedTuple):
    """What the `auto` keys of [train] depend on."""

    time_limit: int | None = None  # the steps after which episodes are cut off
    board_game: bool = False  # several players take turns, and choose among legal moves


class Collector(Protocol):
    """Plays an environment with a policy, and carries the agents' memory between rollouts."""

    rollout: Rollout

    def collect(self) -> Rollout:
        """Play `horizon` steps into the collector's one rollout."""

    def state_tensors(self) -> dict[str, Tensor]:
        """The live tensors that decide what comes next: copying into them restores a run."""


class Environment(Protocol):
    name: str
    spaces: "Spaces"
    num_agents: int
    on_device: bool  # collecting never involves the host, so a GPU can capture it in a graph
    all_rows_valid: bool
    metric_names: tuple[str, ...]  # a Python environment's may grow as it runs
    # (num_agents or 1, columns) float64: TOTALS, then see `metric_sums`. Its reader may zero it.
    totals: Tensor

    @property
    def traits(self) -> Traits:
        """As far as they are known by now."""

    def collector(self, engine: "Engine", rng: "RngKey", state: Tensor, horizon: int) -> Collector:
        """`state` is the (num_agents, state_size) memory to start from."""

    def raise_fault(self) -> None:
        """Report a fault that was recorded on the device, if there is one."""

    def set_parameter(self, key: str, value: Any) -> None:
        """Change an [env] key mid-run."""

    def frame(self) -> np.ndarray:
        """A (height, width, 3) uint8 picture of the first world."""

    def close(self) -> None: ...


def metric_sums(environment: Environment, totals: list[float]) -> dict[str, tuple[float, float]]:
    """Each figure's sum, and how many episodes gave it, from a sum of the rows of `totals`.

    A game gives every figure in every episode. A Python environment need not, so each of its sums
    is followed by a count.
    """
    own = totals[len(TOTALS) :]
    if getattr(environment, "counts_metrics", False):
        pairs = list(zip(own[::2], own[1::2], strict=True))
    else:
        pairs = [(total, totals[0]) for total in own]
    return dict(zip(environment.metric_names, pairs, strict=False))  # names may have come since
