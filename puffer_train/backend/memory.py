"""Running out of memory: noticing it, and saying what to lower."""

import contextlib
import warnings
from collections.abc import Iterator

from puffer_train.backend import devices, driver, quotas
from puffer_train.core import lazy_torch
from puffer_train.core.device import Device
from puffer_train.core.errors import PufferError

ROLLOUT_KEYS = "vec.total_agents or train.horizon"
POLICY_KEYS = "policy.hidden_size or policy.num_layers"
_WORTH_ASKING = 1 << 24  # bytes: the answer takes longer than a small allocation does


class WontFitError(MemoryError):
    def __init__(self, needed: int, free: float, keys: str) -> None:
        super().__init__(
            f"This run needs at least {needed / 1e9:,.1f} GB more memory, and the device can give "
            f"{free / 1e9:,.1f} GB. Lower {keys}."
        )


def require(size: int, device: Device, keys: str = ROLLOUT_KEYS) -> None:
    """Call it before a large allocation: a host grants too much, and later kills the process."""
    if size < _WORTH_ASKING:
        return
    free: float = size
    if devices.by_driver(device):  # a GPU itself refuses what is not free
        free = driver.free_and_total_bytes(device.index)[1]
    elif device.type == "cpu":
        import psutil

        with warnings.catch_warnings(action="ignore"):  # of numbers that some systems lack
            room = quotas.memory_quota() - psutil.Process().memory_info().rss
            free = min(psutil.virtual_memory().available + psutil.swap_memory().free, room)
    if size > free:
        raise WontFitError(size, max(free, 0), keys)


def could_hold(size: int) -> bool:
    """Whether the host has so much memory at all."""
    if size < _WORTH_ASKING:
        return True
    import psutil

    return bool(size <= psutil.virtual_memory().total)


@contextlib.contextmanager
def explained(device: Device, failure: type[PufferError]) -> Iterator[None]:
    """Turn an allocation that fails into advice."""
    try:
        yield
    except WontFitError as error:
        raise failure(str(error)) from None
    except (MemoryError, RuntimeError) as error:
        torch = lazy_torch.loaded()
        failed = isinstance(error, (MemoryError, torch.OutOfMemoryError) if torch else MemoryError)
        if isinstance(error, PufferError) or not (failed or "can't allocate memory" in str(error)):
            raise
        detail = ". ".join(str(error).split(". ")[:2]).rstrip(".") or "an allocation failed"
        others = ", or see in nvidia-smi what else holds it" if device.type == "cuda" else ""
        raise failure(
            f"The run needs more memory than {device} has free ({detail}). "
            f"Lower train.minibatch_size, policy.hidden_size, {ROLLOUT_KEYS}{others}."
        ) from error
