"""Matrices and tokens as the layered kernels keep them: see csrc/cuda/layered/."""

from dataclasses import dataclass

from puffer_train.backend import arrays
from puffer_train.backend.arguments import pack
from puffer_train.backend.arrays import Array
from puffer_train.core.device import Device

PANEL, PANEL_BYTES = 64, 8192
BUNDLE = 4  # sequences that are interleaved
PANEL_STEPS = PANEL // BUNDLE


def panels_for(size: int) -> int:
    return -(-size // PANEL)


@dataclass(frozen=True)
class Panels:
    """A bfloat16 matrix. Its sizes count panels."""

    data: Array  # bytes
    rows: int
    columns: int

    @classmethod
    def zeros(cls, rows: int, columns: int, device: Device) -> "Panels":
        return cls(arrays.full((rows * columns * PANEL_BYTES,), "uint8", device), rows, columns)

    @property
    def view(self) -> bytes:
        return pack(self.data, self.rows)

    def part(self, first: int, rows: int, columns: int) -> "Panels":
        """Another matrix in the same memory, from panel number `first` on."""
        end = first + rows * columns
        return Panels(self.data[first * PANEL_BYTES : end * PANEL_BYTES], rows, columns)


NO_PANELS = pack(None, 0)


@dataclass(frozen=True)
class ColumnSums:
    """A number for each token, in parts that whoever reads it adds up."""

    data: Array
    parts: int

    @classmethod
    def zeros(cls, columns: int, parts: int, device: Device) -> "ColumnSums":
        return cls(arrays.full((columns * parts * PANEL,), "float32", device), parts)

    @property
    def view(self) -> bytes:
        return pack(self.data, self.parts)


@dataclass(frozen=True)
class Tokens:
    """The steps of some sequences, or one step of some agents."""

    sequences: int
    horizon: int = 1
    steps: int = 0  # the horizon with its padding; 0 in acting
    agents: Array | None = None  # of each sequence, unless they are in order
    needed: Array | None = None  # (1,) int64: how many of `agents` count

    @property
    def view(self) -> bytes:
        return pack(self.agents, self.sequences, self.needed, self.horizon, self.steps)
