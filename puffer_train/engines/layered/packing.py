"""A policy's matrices in bfloat16 panels, and where each number of theirs lies in the flat ones."""

import math
from dataclasses import dataclass

import numpy as np

from puffer_train.backend import arrays
from puffer_train.backend.arrays import Array
from puffer_train.engines.fused_rollout import SIDE, tiles_for
from puffer_train.engines.layered.panels import PANEL, Panels, panels_for
from puffer_train.policy.initial import plain_shapes
from puffer_train.policy.weights import Weights


@dataclass(frozen=True)
class Matrix:
    offset: int  # in the flat parameters
    rows: int
    columns: int
    gates: int  # its rows are so many equal parts, each padded by itself
    first_panel: int
    first_tile: int  # among the tiles that a rollout in one kernel reads

    @property
    def panels(self) -> tuple[int, int]:
        return self.gates * panels_for(self.rows // self.gates), panels_for(self.columns)

    @property
    def count(self) -> int:
        return math.prod(self.panels)

    def within(self, whole: Panels) -> Panels:
        return whole.part(self.first_panel, *self.panels)

    def tall_within(self, whole: Panels) -> Panels:
        """Muon's copy."""
        return whole.part(self.first_panel, max(self.panels), min(self.panels))

    def patches(self) -> np.ndarray:
        """A `Patch` of csrc/cuda/layered_step.cu for each of its panels."""
        (rows, columns), part = self.panels, self.rows // self.gates
        column, row = np.divmod(np.arange(self.count), rows)
        gate, inner = np.divmod(row, rows // self.gates)
        top, turned = gate * part + inner * PANEL, rows < columns
        tiles = tiles_for(self.columns)
        members = [
            *(self.offset + top * self.columns + column * PANEL, self.columns),
            np.minimum(PANEL, part - inner * PANEL),
            np.minimum(PANEL, self.columns - column * PANEL),
            *(True, self.rows, self.columns),
            self.first_panel + (row * columns + column if turned else column * rows + row),
            turned,
            *(self.first_tile + (top * tiles + column * PANEL) // SIDE, tiles),
        ]
        return np.stack(np.broadcast_arrays(*members), axis=1).astype(np.int64)


class Packed:
    """Matrices and vectors go by their names in the policy's module."""

    def __init__(self, weights: Weights) -> None:
        self.weights, self.device = weights, weights.device
        self.matrices: dict[str, Matrix] = {}
        self.offsets: dict[str, int] = {}
        self._sizes: dict[str, int] = {}
        offset = panels = tiles = 0
        vectors = []
        for name, shape in plain_shapes(weights.layout, weights.config).items():
            self.offsets[name], self._sizes[name] = offset, math.prod(shape)
            if len(shape) == 2:
                gates = 3 if weights.config.cell == "mingru" and ".layers." in name else 1
                self.matrices[name] = Matrix(offset, *shape, gates, panels, tiles)
                panels += self.matrices[name].count
                tiles += math.prod(map(tiles_for, shape))
            else:
                starts = range(0, shape[0], PANEL)
                vectors += [(offset + i, 0, 1, min(PANEL, shape[0] - i), *[0] * 7) for i in starts]
            offset += math.prod(shape)
        self.tile_count = tiles
        self.whole = Panels.zeros(panels, 1, self.device)
        patches = [matrix.patches() for matrix in self.matrices.values()]
        patches.append(np.array(vectors, np.int64).reshape(-1, patches[0].shape[1]))
        self.patches = arrays.placed(np.concatenate(patches), self.device)

    def matrix(self, name: str) -> Panels:
        return self.matrices[name].within(self.whole)

    def vector(self, name: str) -> Array:
        first = self.offsets[name]
        return self.weights.parameters[first : first + self._sizes[name]]
