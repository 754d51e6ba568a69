"""ALE's vector as two, so that its threads step one half while a GPU acts for the other."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from puffer_train.core.environment import EnvOptions
from puffer_train.core.registries import is_ale

FEWEST_AGENTS = 16


def goes_in_halves(source: Any, env_options: EnvOptions) -> bool:
    """Not for a policy on the CPU, which needs the same cores, nor for an evaluation."""
    trains_on_gpu = env_options.device.type == "cuda" and env_options.episodes is None
    divides = env_options.agents >= FEWEST_AGENTS and env_options.agents % 2 == 0
    return trains_on_gpu and divides and is_ale(source) and "num_envs" not in env_options.parameters


@contextmanager
def batch_scheduling() -> Iterator[None]:
    """Threads that are started meanwhile wait for a core when they wake, and preempt no other.

    Each half has a thread for every core. They would otherwise interrupt the other half's games,
    and the thread that is waking them.
    """
    with ExitStack() as restoring:
        with suppress(AttributeError, OSError):  # only Linux has it, and a sandbox may refuse
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restoring.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
