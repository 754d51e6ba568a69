"""The optimiser's step, with each of Muon's products taken for all matrices at once."""

from puffer_train.backend import arrays, cuda
from puffer_train.backend.arguments import pack
from puffer_train.backend.arrays import Array
from puffer_train.engines.base import Optimizer
from puffer_train.engines.layered.packing import Packed
from puffer_train.engines.layered.panels import ColumnSums, Panels
from puffer_train.engines.layered.products import Product, ProductList, columns_of, rows_of

THREADS = 256
_METHODS = ("muon", "adam", "pack only")
_NEWTON_SCHULZ_STEPS = 5
_MOST_PARTS, _PART = 1024, 16 * THREADS  # of the gradient's norm


class Stepper:
    def __init__(self, packed: Packed, optimizer: Optimizer | None, tiles: Array | None) -> None:
        """`tiles` is a second packed copy to keep, for a rollout in one kernel."""
        self._packed, self._optimizer, self._tiles = packed, optimizer, tiles
        self._device, self._module = packed.device, cuda.module("layered_step.cu")
        parts = min(_MOST_PARTS, -(-len(packed.weights.parameters) // _PART))
        self._squares = arrays.full((parts,), "float32", self._device)
        self._muon = _Muon(packed) if optimizer and optimizer.kind == "muon" else None

    def refresh(self) -> None:
        self._launch("move_weights", len(self._packed.patches), "pack only")

    def step(self, gradient: Array) -> None:
        assert self._optimizer
        packed, kind, muon = self._packed, self._optimizer.kind, self._muon
        self._launch("measure_gradient", len(self._squares), kind, gradient)
        if muon:
            self._launch("look_ahead", packed.whole.rows, kind, gradient, muon.copies[0])
            for products in muon.products:
                products.launch()
        result = muon.copies[_NEWTON_SCHULZ_STEPS % 2] if muon else None
        self._launch("move_weights", len(packed.patches), kind, gradient, result)

    def _launch(
        self,
        kernel: str,
        blocks: int,
        method: str,
        gradient: Array | None = None,
        tall: Panels | None = None,
    ) -> None:
        packed, optimizer, parameters = (
            self._packed,
            self._optimizer,
            self._packed.weights.parameters,
        )
        arguments = pack(packed.patches, _METHODS.index(method), parameters, packed.whole.data)
        arguments += pack(self._tiles, gradient)
        if optimizer:
            state = optimizer.state
            arguments += pack(state.first_moment, state.second_moment, state.updates)
        else:
            arguments += pack(None, None, None)
        arguments += pack(optimizer and optimizer.settings.data, len(parameters))
        arguments += pack(self._squares, len(self._squares))
        arguments += pack(tall and tall.data, self._muon and self._muon.squares)
        self._module.launch(kernel, self._device, blocks, THREADS, arguments, early=True)


class _Muon:
    """A step is Y = a·Y + Y·(b·G + c·G²), with G = Yᵀ·Y, from one of the `copies` to the other."""

    def __init__(self, packed: Packed) -> None:
        device, panels = packed.device, packed.whole.rows
        self.copies = [Panels.zeros(panels, 1, device) for _ in range(2)]
        self.squares = arrays.full((panels,), "float32", device)
        matrices = list(packed.matrices.values())
        sides = [min(matrix.panels) for matrix in matrices]
        small = Panels.zeros(2 * sum(side**2 for side in sides), 1, device)
        self.products: list[ProductList] = []
        for step in range(_NEWTON_SCHULZ_STEPS):
            each, used = [], 0
            for matrix, side in zip(matrices, sides, strict=True):
                y, new = (matrix.tall_within(self.copies[(step + i) % 2]) for i in range(2))
                gram, both = (small.part(used + i * side**2, side, side) for i in range(2))
                used += 2 * side**2
                own = self.squares[matrix.first_panel : matrix.first_panel + matrix.count]
                given = ColumnSums(own, matrix.count)
                stages = [
                    (columns_of(y), columns_of(y), gram.data, "kGram", ()),
                    (rows_of(gram), rows_of(gram), both.data, "kPolynomial", (gram,)),
                    (rows_of(y), rows_of(both), new.data, "kOrthogonal", (y,)),
                ]
                each.append([Product(*stage, given=given, step=step) for stage in stages])
            self.products += [ProductList(alike, device) for alike in zip(*each, strict=True)]
