"""The memory that a number of tokens pass through, and the products that all cells share."""

from dataclasses import replace

import numpy as np

from puffer_train.backend import arrays, cuda
from puffer_train.backend.arrays import Array
from puffer_train.backend.cuda import Card
from puffer_train.engines.layered import tiling
from puffer_train.engines.layered.packing import Packed
from puffer_train.engines.layered.panels import (
    PANEL,
    PANEL_BYTES,
    ColumnSums,
    Panels,
    Tokens,
    panels_for,
)
from puffer_train.engines.layered.products import Factor, Product, columns_of, rows_of
from puffer_train.engines.layered.tiling import ProductSize

# Up to this width a product is short enough that its start and end leave the GPU idle. So the
# weights' gradient runs beside the inputs', on this share of the multiprocessors.
BESIDE_UP_TO = 256
WEIGHTS_PART = 0.4


class Workspace:
    """Activations have a row for each channel and a column for each token.

    In training each layer's input is kept. In acting two matrices take turns.
    """

    def __init__(self, packed: Packed, tokens: Tokens, columns: int) -> None:
        """`columns` are the panels that the tokens fill, with their padding."""
        self.packed, self.tokens, self.columns = packed, tokens, columns
        self.device, self.card = packed.device, cuda.card(packed.device)
        config, layout = packed.weights.config, packed.weights.layout
        self.width, self.layers, self.trains = (
            config.hidden_size,
            config.num_layers,
            tokens.steps > 0,
        )
        self.rows, self.outputs = panels_for(self.width), layout.head_size + 1
        self.inputs = self.by_token(layout.features + 1)
        self.resets = arrays.full((columns * PANEL,), "bool", self.device)
        kept = self.layers + 1 if self.trains else 2
        x = [self.by_channel(self.rows) for _ in range(kept)]
        squares = [self.sums(self.rows) for _ in range(kept)]
        self.x = [x[number % kept] for number in range(self.layers + 1)]
        self.squares = [squares[number % kept] for number in range(self.layers + 1)]
        self.heads = self.floats(columns * PANEL * self.outputs)
        self._backwards = False
        self._shares: dict[str, Panels] = {}

    @property
    def gradient(self) -> Panels:
        """Of the layer's output that the backward pass has come to. It replaces the last one."""
        return self.x[-1]

    def by_channel(self, rows: int) -> Panels:
        return Panels.zeros(rows, self.columns, self.device)

    def by_token(self, width: int) -> Panels:
        return Panels.zeros(self.columns, panels_for(width), self.device)

    def sums(self, parts: int) -> ColumnSums:
        return ColumnSums.zeros(self.columns, parts, self.device)

    def floats(self, count: int) -> Array:
        return arrays.full((count,), "float32", self.device)

    def begin(self, tokens: Tokens) -> None:
        self.tokens, self._backwards = tokens, False

    def turn(self) -> bool:
        """Whether the next kernel goes backwards, as each begins where the last one ended."""
        self._backwards = not self._backwards
        return self._backwards

    def multiply(self, product: Product) -> None:
        cut = tiling.best_tiling(self.card, (product.size,))
        replace(product, needed=self.tokens.needed).launch(self.device, self.card, cut, self.turn())

    def find_weight_gradient(self, name: str, left: Factor, right: Factor) -> None:
        self._leave_shares(name, left, right, self.card, self.turn())

    def pass_back(self, number: int, name: str, gradient: Factor, pulls: ColumnSums) -> None:
        """From the gradient of a layer's product, whose lines are its outputs, to those of its
        weights and its input.

        Where memory is the limit the two run side by side, so that one reads it from the cache.
        """
        addends = (self.gradient, self.x[number])
        factors = columns_of(self.packed.matrix(name)), gradient.transposed
        product = Product(*factors, self.gradient.data, "kPulled", addends, pulls)
        if not cuda.starts_early(self.card) or self.width > BESIDE_UP_TO:
            self.find_weight_gradient(name, gradient, rows_of(self.x[number]))
            self.multiply(product)
            return
        whole, backwards = self.card.multiprocessors, self.turn()
        part = self.card._replace(multiprocessors=max(round(whole * WEIGHTS_PART), 1))
        used = self._leave_shares(name, gradient, rows_of(self.x[number]), part, backwards)
        rest = self.card._replace(multiprocessors=max(whole - used, 1))
        cut = tiling.best_tiling(rest, (product.size,))
        replace(product, beside_last=True).launch(self.device, rest, cut, backwards)

    def _leave_shares(
        self, name: str, left: Factor, right: Factor, card: Card, backwards: bool
    ) -> int:
        """Of a matrix's gradient, each from some of the tokens. Gives the blocks that it takes."""
        size = ProductSize(left.lines, right.lines, left.depth)
        cut = tiling.best_tiling(card, (size,), split=True)
        if name not in self._shares:
            self._shares[name] = Panels.zeros(size.rows * size.columns, cut.splits, self.device)
        Product(left, right, self._shares[name].data).launch(self.device, card, cut, backwards)
        return cut.blocks(cut.items(size.rows, size.columns), card)

    def share_table(self) -> np.ndarray:
        """A `Shares` of csrc/cuda/layered_step.cu for each panel of the weights."""
        tables = []
        for name in self.packed.matrices:
            shares = self._shares[name]
            firsts = arrays.address(shares.data) + PANEL_BYTES * np.arange(shares.rows)
            members = np.broadcast_arrays(firsts, shares.columns, shares.rows * PANEL_BYTES)
            tables.append(np.stack(members, axis=1))
        return np.concatenate(tables).astype(np.int64)
