"""Each column's count, sum and sum of squares, in float64 and in a fixed order."""

from ctypes import c_double
from typing import Any

from puffer_train.backend import arrays, cuda
from puffer_train.backend.arrays import Array
from puffer_train.backend.group import Group
from puffer_train.core.device import Device

THREADS = 256  # kThreads of csrc/cuda/statistics.cu
_MOST_BLOCKS = 528  # fixed, and so is the order of a sum


def moments_of(values: Array, valid: Array, group: Group) -> Array:
    """(3,), of the valid ones among (N, T) values: the definition."""
    xp = arrays.namespace(values)
    wide = xp.asarray(values, dtype=xp.float64) * valid
    return group.sum_(xp.stack([valid.sum(dtype=xp.float64), wide.sum(), (wide * wide).sum()]))


def mean_and_square(moments: Array) -> tuple[Array, Array]:
    count = moments[0:1].clip(min=1)
    return moments[1:2] / count, moments[2:3] / count


def launch(kernel: str, threads: int, device: Device, *arguments: Any) -> None:
    cuda.module("statistics.cu").launch_over(threads, kernel, device, *arguments)


def column_grid(rows: int, columns: int) -> tuple[tuple[int, int], int]:
    """The blocks that take a (rows, columns) array, and how many columns each takes."""
    lanes = min(1 << max(columns - 1, 0).bit_length(), cuda.WARP)
    tiles = -(-columns // lanes)
    return (tiles, max(1, min(_MOST_BLOCKS // tiles, -(-rows * lanes // (8 * THREADS))))), lanes


class CudaMoments:
    """For one size of array. `sums` is (3, columns), or by zone (9, columns)."""

    def __init__(self, rows: int, columns: int, device: Device, *, zoned: bool = False) -> None:
        self._rows, self._columns, self._device = rows, columns, device
        self._grid, self._lanes = column_grid(rows, columns)
        self._sums = arrays.full((9 if zoned else 3, columns), "float64", device)
        self._partials = arrays.full((self._grid[1], *self._sums.shape), "float64", device)

    def __call__(
        self,
        x: Array,
        valid: Array | None,
        group: Group,
        zones: tuple[Array, Array, float] = (None, None, 0.0),
    ) -> Array:
        """`zones` are the running moments, these rows' own, and where values become wild."""
        sizes, count = (self._rows, self._columns, self._lanes), arrays.size(self._sums)
        arguments = (x, valid, *sizes, *zones[:2], c_double(zones[2]), self._partials)
        module = cuda.module("statistics.cu")
        module.launch("partial_moments", self._device, self._grid, THREADS, *arguments)
        sums = (self._partials, len(self._partials), count, self._sums)
        launch("add_partials", count * cuda.WARP, self._device, *sums)
        return group.sum_(self._sums)
