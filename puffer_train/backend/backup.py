"""A copy of some arrays that is brought up to date again and again."""

from collections.abc import Mapping

from puffer_train.backend import arrays
from puffer_train.backend.arrays import Array
from puffer_train.backend.gpu_array import GpuArray
from puffer_train.backend.graphs import Replayed
from puffer_train.core.device import Device


class Backup:
    """While the same arrays are given, a GPU copies them all in one graph."""

    def __init__(self, device: Device) -> None:
        self.arrays: dict[str, Array] = {}
        self._device = device
        self._places: dict[str, int] | None = None

    def renew(self, live: Mapping[str, Array]) -> None:
        places = {name: arrays.address(array) for name, array in live.items()}
        if places != self._places:
            self.arrays = {name: arrays.clone(array) for name, array in live.items()}
            capturable = all(isinstance(array, GpuArray) for array in live.values())
            self._graph = Replayed(self._device, capturable, uses_torch=False)
            self._live, self._places = live, places  # held, so no other array takes an address
        self._graph.run(self._copy)

    def _copy(self) -> None:
        for name, array in self._live.items():
            arrays.copy(self.arrays[name], array)
