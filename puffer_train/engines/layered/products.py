"""Launches csrc/cuda/layered_product.cu."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from puffer_train.backend import arrays, cuda
from puffer_train.backend.arguments import pack
from puffer_train.backend.arrays import Array
from puffer_train.core.device import Device
from puffer_train.engines.layered import tiling
from puffer_train.engines.layered.panels import ColumnSums, Panels
from puffer_train.engines.layered.tiling import Size, Tiling


@dataclass(frozen=True)
class Factor:
    """A matrix as lines that a product sums along: its rows, or if `across` its columns."""

    matrix: Panels
    across: bool

    @property
    def lines(self) -> int:
        return self.matrix.columns if self.across else self.matrix.rows

    @property
    def depth(self) -> int:
        return self.matrix.rows if self.across else self.matrix.columns


def rows_of(matrix: Panels) -> Factor:
    return Factor(matrix, across=False)


def columns_of(matrix: Panels) -> Factor:
    return Factor(matrix, across=True)


@dataclass(frozen=True)
class Product:
    """Every line of `left` times every line of `right`. The kernel explains the other members."""

    left: Factor
    right: Factor
    out: Array
    ending: str = "kPlain"
    addends: tuple[Panels, ...] = ()
    given: ColumnSums | None = None
    sums: ColumnSums | None = None
    needed: Array | None = None
    width: int = 0
    outputs: int = 0
    step: int = 0

    @property
    def size(self) -> Size:
        assert self.left.depth == self.right.depth
        return Size(self.left.lines, self.right.lines, self.left.depth)

    def problem(self, splits: int = 1, backwards: bool = False) -> bytes:
        first, second, *_ = [*(addend.data for addend in self.addends), None, None]
        size = self.size
        return b"".join(
            [
                self.left.matrix.view + self.right.matrix.view + pack(self.out, first, second),
                pack(size.rows, size.columns, size.depth, splits, backwards),
                self.given.view if self.given else pack(None, 0),
                pack(self.sums and self.sums.data, self.needed),
                pack(self.width, self.outputs, self.step),
            ]
        )

    def launch(self, device: Device, backwards: bool, cut: Tiling | None = None) -> None:
        plain, fixed = self.ending == "kPlain", self.needed is None
        cut = cut or tiling.best_tiling(cuda.card(device), (self.size,), plain, False, fixed)
        _launch([self], cut, device, False, self.problem(cut.splits, backwards))


class ProductList:
    """Products of one kind in one launch."""

    def __init__(self, products: Sequence[Product], device: Device) -> None:
        self._products, self._device = products, device
        table = b"".join(product.problem() for product in products)
        self._table = arrays.placed(np.frombuffer(table, np.uint8), device)

    def launch(self) -> None:
        sizes = tuple(product.size for product in self._products)
        cut = tiling.best_tiling(cuda.card(self._device), sizes, False, False, True)
        _launch(self._products, cut, self._device, True, self._table, len(sizes))


def _launch(
    products: Sequence[Product], cut: Tiling, device: Device, listed: bool, *arguments: object
) -> None:
    card, first = cuda.card(device), products[0]
    module = cuda.module(
        "layered_product.cu",
        **cut.constants(card),
        PT_ENDING=first.ending,
        PT_LEFT_ACROSS=first.left.across,
        PT_RIGHT_ACROSS=first.right.across,
        PT_LISTED=listed,
        PT_PARTS=first.given.parts if first.given and not listed else 0,
    )
    items = sum(cut.items(x.size.rows, x.size.columns) for x in products)
    sizes = cut.blocks(items, card), tiling.THREADS
    module.launch(
        "layered_product", device, *sizes, *arguments, shared_bytes=cut.shared_bytes(card)
    )
