"""Refusing a run that cannot fit in memory, before it allocates."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from puffer_train.config import Config
from puffer_train.core.errors import PufferError, UsageError
from puffer_train.core.schema import Layout

_FLOAT = 4
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_AGENTS = "vec.total_agents or train.horizon"
_WEIGHTS = "policy.hidden_size or policy.num_layers"
_MINIBATCH = "train.minibatch_size"


class Budget:
    """The memory that a run can get, as it stands before the run has taken any."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config, self.device = config, device
        self.bytes = _capacity(device)

    def check(self, layout: Layout, agents: int, engine: str | None = None) -> None:
        needs = self.least_needs(layout, agents, engine)
        if sum(needs.values()) > self.bytes:
            raise UsageError(
                f"This run needs at least {_size(sum(needs.values()))} of memory, and "
                f"{self.device} can give {_size(self.bytes)}. "
                f"Lower {max(needs, key=needs.__getitem__)}."
            )

    def least_needs(self, layout: Layout, agents: int, engine: str | None) -> dict[str, int]:
        """Bytes, by the keys that decide them: lower bounds, so no run that fits is refused."""
        policy, train = self.config.policy, self.config.train
        hidden, layers = (0, 0) if policy.factory else (policy.hidden_size, policy.num_layers)
        gates = 1 if policy.cell == "mlp" else 3
        observation = _FLOAT * layout.features + layout.pixels + layout.logits * layout.masked
        # Beside the action: log-probability, reward, two values, advantage, return, three flags.
        row = observation + _FLOAT * (layout.action_size + 6) + 3
        state = _FLOAT * hidden * layers * (gates > 1)
        weights = hidden * (gates * hidden * layers + layout.head_size)
        needs = {
            _AGENTS: agents * (train.horizon * row + 2 * (observation + state)),
            _WEIGHTS: 4 * _FLOAT * weights,  # with their gradient and two moments
        }
        if engine in ("ops", "reference"):  # a fused engine keeps only a tile's activations
            own_steps = train.minibatch_size * agents // max(self.config.vec.total_agents, agents)
            steps = min(max(own_steps, train.horizon), agents * train.horizon)
            element = _FLOAT if self.device.type == "cpu" else 2
            needs[_MINIBATCH] = steps * (row + element * hidden * (1 + layers * (gates + 2)))
        return needs


def _capacity(device: torch.device) -> int:
    """A GPU refuses what is too much, but a host kills the process: there, count what is free."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    limits = [psutil.virtual_memory().available]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    with warnings.catch_warnings(action="ignore"):  # of figures that some systems lack
        return int(min(limits) + psutil.swap_memory().free)


@contextlib.contextmanager
def explained(device: torch.device, failure: type[PufferError]) -> Iterator[None]:
    """Turn an allocation that fails all the same into advice."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        failed = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if isinstance(error, PufferError) or not (failed or "can't allocate memory" in str(error)):
            raise
        detail = ". ".join(str(error).split(". ")[:2]).rstrip(".") or "an allocation failed"
        raise failure(
            f"The run needs more memory than {device} has free "
            f"({detail}). Lower {_MINIBATCH}, {_AGENTS}."
        ) from error


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB"
