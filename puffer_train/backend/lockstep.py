"""Runs that share their launches on a GPU.

Each run records the launches of a phase once. When all have come to that phase, those whose
launches differ only in their arguments are launched as one: see csrc/cuda/kernel.h.
"""

import functools
from collections.abc import Callable, Sequence

from puffer_train.backend import cuda
from puffer_train.backend.clock import Event
from puffer_train.backend.cuda import Launch
from puffer_train.backend.graphs import Replayed
from puffer_train.core.device import Device

MOST_RUNS, _MOST_ARGUMENT_BYTES = 64, 32760  # of one launch
_KEPT_GRAPHS = 8


class Recording:
    """Calling it asks for its launches, which are made at the next `Lockstep.launch`."""

    def __init__(self, launches: list[Launch], waiting: "list[Recording]") -> None:
        self.launches, self._waiting = launches, waiting
        self.shape = repr([(id(x.module), x.name, x.sizes, x.shared_bytes) for x in launches])

    def __call__(self) -> None:
        self._waiting.append(self)


class Lockstep:
    def __init__(self) -> None:
        self._waiting: list[Recording] = []
        self._graphs: dict[tuple[Recording, ...], Replayed] = {}
        self._modules: set[cuda.Module] = set()
        self._device = Device("cpu")
        self._event: Event | None = None

    def record(self, function: Callable[[], object], device: Device) -> Recording:
        """Of a function that only launches kernels, copies and fills. Nothing is run."""
        self._device = device
        with cuda.recording() as launches:
            function()
        for module in {launch.module.in_lockstep for launch in launches} - self._modules:
            module.compile(device, wait=False)
            self._modules.add(module)
        return Recording(launches, self._waiting)

    def wait_for_kernels(self) -> None:
        for module in self._modules:
            module.compile(self._device, wait=True)

    def event(self, device: Device) -> Event:
        """One for all the runs, after the latest launches."""
        self._event = self._event or Event(device)
        return self._event

    def launch(self) -> None:
        """Queue all that the runs have asked for. None may have asked twice."""
        alike: dict[str, list[Recording]] = {}
        for recording in self._waiting:
            alike.setdefault(recording.shape, []).append(recording)
        self._waiting.clear()
        self._event = None
        for runs in map(tuple, alike.values()):
            graph = self._graphs.pop(runs, None) or Replayed(self._device, True, uses_torch=False)
            self._graphs[runs] = graph
            graph.run(functools.partial(_launch_together, runs, self._device))
        for runs in list(self._graphs)[: -_KEPT_GRAPHS * max(len(alike), 1)]:
            del self._graphs[runs]


def _launch_together(runs: Sequence[Recording], device: Device) -> None:
    for launches in zip(*(run.launches for run in runs), strict=True):
        module, name, (x, y, _, *block), shared, arguments = launches[0]
        rows = min(MOST_RUNS, _MOST_ARGUMENT_BYTES // len(arguments))
        for first in range(0, len(launches), rows):
            some = launches[first : first + rows]
            table = b"".join(launch.arguments for launch in some).ljust(rows * len(arguments))
            grid = x, y, len(some)
            module.in_lockstep.launch(name, device, grid, block, table, shared_bytes=shared)
