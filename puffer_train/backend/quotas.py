"""What the control groups above this process grant, as a container or SLURM sets them."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def default_threads() -> int:
    """`OMP_NUM_THREADS`, else as many as this process's affinity and its container allow."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    return max(1, usable_cores())


def usable_cores() -> int:
    """Whole cores, by this process's affinity and its quota. It may be 0."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(min(cores or 1, cpu_quota()))


def cpu_quota(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> float:
    """The cores' worth of time that the tightest control group above this process grants."""
    limits = _limits("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), root, membership)
    return min((time / period for time, period in limits if time > 0), default=math.inf)


def memory_quota(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> float:
    """The bytes that the tightest control group above this process grants."""
    limits = _limits("memory", ("memory.limit_in_bytes",), root, membership)
    return min((size for (size,) in limits), default=math.inf)


def _limits(
    controller: str, version_1_files: tuple[str, ...], root: Path, membership: Path
) -> Iterator[list[int]]:
    """The numbers of each limit that is set, from this process's own group up to the root."""
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)  # only version 1 names its controllers
            if controllers and controller not in controllers.split(","):
                continue
            files = version_1_files if controllers else (f"{controller}.max",)
            inner = Path(group.lstrip("/"))
            for level in (inner, *inner.parents):
                with suppress(OSError, ValueError):  # no such level here, or a limit of "max"
                    text = " ".join((root / controllers / level / f).read_text() for f in files)
                    yield [int(number) for number in text.split()]
