"""The launches of each cell's layers, forward and backward."""

from abc import ABC, abstractmethod

from puffer_train.backend import cuda
from puffer_train.backend.arguments import pack, rows
from puffer_train.backend.arrays import Array
from puffer_train.backend.cuda import Card
from puffer_train.engines.layered import tiling
from puffer_train.engines.layered.panels import (
    BUNDLE,
    NO_PANELS,
    PANEL,
    PANEL_STEPS,
    ColumnSums,
    Panels,
)
from puffer_train.engines.layered.products import Product, columns_of, rows_of
from puffer_train.engines.layered.tiling import Tiling
from puffer_train.engines.layered.workspace import Workspace
from puffer_train.policy.initial import HEAD_SIZE, delta_heads

# From this width on, reading a MinGRU's gates back costs less than multiplying again.
KEEPS_GATES_FROM = 512
PAIRS_FROM = 768  # and from this one, sharing the loads of weights gains more than it costs
_TEAM_THREADS, _DELTA_WARPS = 128, 4


class Cell(ABC):
    def __init__(self, space: Workspace) -> None:
        self.space = space

    @staticmethod
    def panels_together(card: Card, width: int, sequences: int, horizon: int | None) -> int:
        """Tokens are padded to so many panels: a sequence's, or in acting all of them."""
        return 1

    @abstractmethod
    def forward(self, number: int, state: Array, advances: bool) -> None:
        """From `x[number]` to the next, with its squares. `state` is the layer's own columns."""

    @abstractmethod
    def backward(self, number: int, state: Array) -> None:
        """Find the layer's gradients, and take the workspace's `gradient` back to its input."""

    def numbers(self) -> dict[str, Array]:
        """For each of its vectors, a row of parts for each number of the gradient."""
        return {}

    def _name(self, number: int, weight: str = "weight") -> str:
        return f"network.layers.{number}.{weight}"

    def _weights(self, number: int, weight: str = "weight") -> Panels:
        return self.space.packed.matrix(self._name(number, weight))


class OneMatrix(Cell):
    """A layer whose product has a row for each of `gates` times the channels."""

    gates: int

    def __init__(self, space: Workspace) -> None:
        super().__init__(space)
        if space.trains:
            self._gradient = space.by_channel(self.gates * space.rows)
            self._pulls = space.sums(space.rows)

    def _through_weights(self, number: int) -> None:
        space, gradient = self.space, self._gradient
        space.pass_back(number, self._name(number), rows_of(gradient), self._pulls)


class Mlp(OneMatrix):
    gates = 1

    def forward(self, number: int, state: Array, advances: bool) -> None:
        x, squares = self.space.x, self.space.squares
        self._multiply(number, "kRelu", x[number], x[number + 1], squares[number + 1])

    def backward(self, number: int, state: Array) -> None:
        self._multiply(number, "kReluBack", self.space.gradient, self._gradient, self._pulls)
        self._through_weights(number)

    def _multiply(
        self, number: int, ending: str, addend: Panels, out: Panels, sums: ColumnSums
    ) -> None:
        space = self.space
        factors = rows_of(self._weights(number)), columns_of(space.x[number])
        given = space.squares[number]
        space.multiply(
            Product(*factors, out.data, ending, (addend,), given, sums, width=space.width)
        )


class MinGru(OneMatrix):
    gates = 3

    def __init__(self, space: Workspace) -> None:
        super().__init__(space)
        tokens, layers = space.tokens, range(space.layers * space.trains)
        horizon = tokens.horizon if space.trains else None
        self._together = self.panels_together(space.card, space.width, tokens.sequences, horizon)
        self._keeps = space.trains and space.width >= KEEPS_GATES_FROM
        self._states = [space.floats(space.rows * space.columns * PANEL * 8) for _ in layers]
        self._kept = [space.by_channel(3 * space.rows).data for _ in layers if self._keeps]

    @staticmethod
    def panels_together(card: Card, width: int, sequences: int, horizon: int | None) -> int:
        """Two halve the loads of weights, where they pad no more and leave no block idle."""
        if not tiling.is_hopper(card):
            return 1
        if horizon is None:
            return 1 + (sequences * width > card.multiprocessors * 2 * PANEL**2)
        return 1 + (-(-horizon // PANEL_STEPS) % 2 == 0)

    def forward(self, number: int, state: Array, advances: bool) -> None:
        space = self.space
        arguments = self._view(
            number, space.x[number + 1], space.squares[number + 1], state, advances
        )
        self._launch("kForward" if space.trains else "kAct", arguments)

    def backward(self, number: int, state: Array) -> None:
        space = self.space
        arguments = self._view(number, self._gradient, self._pulls, state, False)
        if self._keeps:
            module = cuda.module(
                "layered_mingru_kept.cu",
                PT_HOPPER=tiling.is_hopper(space.card),
                PT_WIDTH=space.width,
            )
            blocks = space.rows * -(-space.tokens.sequences // BUNDLE)
            module.launch(
                "layered_mingru_kept", space.device, blocks, _TEAM_THREADS, arguments, early=True
            )
        else:
            self._launch("kBackward", arguments)
        self._through_weights(number)

    def _view(
        self, number: int, out: Panels, sums: ColumnSums, state: Array, advances: bool
    ) -> bytes:
        space = self.space
        matrices = (self._weights(number), space.x[number], out, space.gradient)
        return b"".join(
            [
                *(matrix.view for matrix in matrices),
                pack(space.squares[number].data, sums.data, space.resets) + rows(state),
                pack(self._states[number] if space.trains else None),
                pack(self._kept[number] if self._keeps else None) + space.tokens.view,
                pack(space.columns, advances, space.turn()),
            ]
        )

    def _launch(self, which: str, arguments: bytes) -> None:
        space, card, tokens = self.space, self.space.card, self.space.tokens
        across = space.columns // (tokens.steps // PANEL_STEPS or self._together)
        even = tokens.needed is None and across % 2 == card.multiprocessors % 2 == 0
        paired = even and tiling.is_hopper(card) and space.width >= PAIRS_FROM
        cut = Tiling(3, self._together, turns=True, paired=paired)
        module = cuda.module(
            "layered_mingru.cu",
            **cut.constants(card),
            PT_PASS=which,
            PT_KEEPS=self._keeps,
            PT_WIDTH=space.width,
        )
        launch = ("layered_mingru", space.device, cut.blocks(across * space.rows, card))
        module.launch(
            *launch, tiling.THREADS, arguments, shared_bytes=cut.shared_bytes(card), early=True
        )


class GatedDelta(Cell):
    def __init__(self, space: Workspace) -> None:
        super().__init__(space)
        self._heads = heads = delta_heads(space.width)
        inner, kept = heads * HEAD_SIZE, range(space.layers if space.trains else 1)
        self._projected = [space.by_token(3 * inner + 2 * heads) for _ in kept]
        self._outs = [space.by_token(inner) for _ in kept]
        self._sequences = -(-space.tokens.sequences // BUNDLE) * BUNDLE
        if space.trains:
            self._gradient, self._pulls = space.by_token(3 * inner + 2 * heads), space.sums(heads)
            *self._errors, self._v_gradients, self._k_gradients = (
                space.floats(space.columns * PANEL * inner) for _ in range(space.layers + 2)
            )
            shape = (2 * heads, self._sequences)
            self._numbers = [space.floats(shape[0] * shape[1]).reshape(shape) for _ in kept]

    def forward(self, number: int, state: Array, advances: bool) -> None:
        space, own = self.space, number % len(self._outs)
        x, weights = space.x[number], rows_of(self._weights(number))
        space.multiply(Product(columns_of(x), weights, self._projected[own].data))
        self._launch("delta_forward" if space.trains else "delta_act", number, state, advances)
        factors = rows_of(self._weights(number, "out_weight")), rows_of(self._outs[own])
        out, squares = space.x[number + 1], space.squares[number + 1]
        space.multiply(Product(*factors, out.data, "kResidual", (x,), sums=squares))

    def backward(self, number: int, state: Array) -> None:
        space, out = self.space, self._outs[number]
        name = self._name(number, "out_weight")
        space.find_weight_gradient(name, rows_of(space.gradient), columns_of(out))
        weights = columns_of(space.packed.matrix(name))
        space.multiply(Product(columns_of(space.gradient), weights, out.data))
        self._launch("delta_backward", number, state, False)
        space.pass_back(number, self._name(number), columns_of(self._gradient), self._pulls)

    def numbers(self) -> dict[str, Array]:
        return {
            self._name(number, vector): both[first : first + self._heads]
            for number, both in enumerate(self._numbers)
            for vector, first in (("A_log", 0), ("dt_bias", self._heads))
        }

    def _launch(self, kernel: str, number: int, state: Array, advances: bool) -> None:
        space, own = self.space, number % len(self._outs)
        arguments = self._projected[own].view + self._outs[own].view
        arguments += self._gradient.view if space.trains else NO_PANELS
        arguments += pack(space.squares[number].data, self._pulls.data if space.trains else None)
        arguments += pack(space.resets) + rows(state)
        arguments += pack(
            *(space.packed.vector(self._name(number, x)) for x in ("A_log", "dt_bias"))
        )
        if space.trains:
            arguments += pack(self._errors[own], self._v_gradients, self._k_gradients)
        else:
            arguments += pack(None, None, None)
        arguments += pack(self._numbers[own] if space.trains else None) + space.tokens.view
        arguments += pack(advances)
        blocks = self._sequences * self._heads // _DELTA_WARPS
        module = cuda.module("layered_delta.cu", PT_WIDTH=space.width)
        module.launch(kernel, space.device, blocks, _DELTA_WARPS * cuda.WARP, arguments, early=True)


CELLS: dict[str, type[Cell]] = {"mingru": MinGru, "mlp": Mlp, "gated_delta": GatedDelta}
