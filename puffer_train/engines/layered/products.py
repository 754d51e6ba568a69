"""Launches csrc/cuda/layered_product.cu."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from puffer_train.backend import arrays, cuda
from puffer_train.backend.arguments import pack
from puffer_train.backend.arrays import Array
from puffer_train.backend.cuda import Card
from puffer_train.core.device import Device
from puffer_train.engines.layered import tiling
from puffer_train.engines.layered.panels import ColumnSums, Panels
from puffer_train.engines.layered.tiling import ProductSize, Tiling


@dataclass(frozen=True)
class Factor:
    """A matrix as lines that a product sums along: its rows, or if `across` its columns."""

    matrix: Panels
    across: bool

    @property
    def transposed(self) -> "Factor":
        return Factor(self.matrix, not self.across)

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
    beside_last: bool = False

    @property
    def size(self) -> ProductSize:
        assert self.left.depth == self.right.depth
        return ProductSize(self.left.lines, self.right.lines, self.left.depth)

    def problem(self, splits: int = 1, backwards: bool = False) -> bytes:
        first, second, *_ = [*(addend.data for addend in self.addends), None, None]
        size = self.size
        return b"".join(
            [
                self.left.matrix.view + self.right.matrix.view + pack(self.out, first, second),
                pack(size.rows, size.columns, size.depth, splits, backwards),
                self.given.view if self.given else pack(None, 0),
                pack(self.sums and self.sums.data, self.needed),
                pack(self.width, self.outputs, self.step, self.beside_last),
            ]
        )

    def launch(self, device: Device, card: Card, cut: Tiling, backwards: bool) -> None:
        """On at most so many multiprocessors as `card` has."""
        items = cut.items(self.size.rows, self.size.columns)
        _launch(self, device, card, cut, items, False, self.problem(cut.splits, backwards))


class ProductList:
    """Products of one kind in one launch."""

    def __init__(self, products: Sequence[Product], device: Device) -> None:
        self._first, self._device, self._card = products[0], device, cuda.card(device)
        self._cut = tiling.best_tiling(self._card, tuple(product.size for product in products))
        items = []
        for product in sorted(products, key=lambda product: -product.size.depth):
            problem, count = (
                product.problem(),
                self._cut.items(product.size.rows, product.size.columns),
            )
            items += [problem + pack(number) for number in range(count)]
        table = np.frombuffer(b"".join(items), np.uint8).reshape(len(items), -1)
        self._items = arrays.placed(table, device)

    def launch(self) -> None:
        count = len(self._items)
        _launch(self._first, self._device, self._card, self._cut, count, True, self._items, count)


def _launch(
    first: Product,
    device: Device,
    card: Card,
    cut: Tiling,
    items: int,
    listed: bool,
    *arguments: object,
) -> None:
    module = cuda.module(
        "layered_product.cu",
        **cut.constants(card),
        PT_ENDING=first.ending,
        PT_LEFT_ACROSS=first.left.across,
        PT_RIGHT_ACROSS=first.right.across,
        PT_LISTED=listed,
        PT_PARTS=first.given.parts if first.given and not listed else 0,
    )
    sizes = cut.blocks(items, card), tiling.THREADS
    module.launch(
        "layered_product",
        device,
        *sizes,
        *arguments,
        shared_bytes=cut.shared_bytes(card),
        early=True,
    )
