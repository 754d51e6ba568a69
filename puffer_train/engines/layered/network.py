"""The whole network's launches for a number of tokens: to act on them, or to learn from them."""

from dataclasses import replace

import numpy as np

from puffer_train.backend import arrays, cuda
from puffer_train.backend.arguments import pack, rows, view
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import HiddenState, Minibatch, Observed, Rollout
from puffer_train.core.schema import STATISTICS, Layout
from puffer_train.engines.layered import step
from puffer_train.engines.layered.cells import CELLS
from puffer_train.engines.layered.packing import Packed
from puffer_train.engines.layered.panels import BUNDLE, PANEL, PANEL_STEPS, Tokens
from puffer_train.engines.layered.products import Product, columns_of, rows_of
from puffer_train.engines.layered.workspace import Workspace

_ENCODER, _DECODER = "network.encoder.weight", "network.decoder.weight"
_INPUT_THREADS, _LISTING_THREADS = 256, 1024


def _loads_in_flight(layout: Layout) -> int:
    """For each thread of a warp that takes a token's heads, or 0 if one thread takes them."""
    largest = max(layout.heads, default=1)
    if layout.head_size <= (64 if largest > cuda.WARP else 256):
        return 0
    return min(1 << (-(-largest // cuda.WARP) - 1).bit_length(), 16)


class _Pass:
    def __init__(self, packed: Packed, sequences: int, horizon: int | None) -> None:
        self.packed, self.weights, self.device = packed, packed.weights, packed.device
        config, layout = self.weights.config, self.weights.layout
        cell = CELLS[config.cell]
        together = cell.panels_together(
            cuda.card(self.device), config.hidden_size, sequences, horizon
        )
        if horizon is None:
            self.tokens = Tokens(sequences)
            columns = -(-sequences // (together * PANEL)) * together
        else:
            panels = -(-horizon // (together * PANEL_STEPS)) * together
            self.tokens = Tokens(sequences, horizon, panels * PANEL_STEPS)
            columns = -(-sequences // BUNDLE) * panels
        self.space = Workspace(packed, self.tokens, columns)
        self.cell = cell(self.space)
        self._token_threads = cuda.WARP if _loads_in_flight(layout) else 1
        self._heads = cuda.module(
            "layered_heads.cu",
            PT_LAYOUT=",".join(map(str, (layout.continuous, *layout.heads))),
            PT_BATCH=_loads_in_flight(layout),
            PT_MASKED=layout.masked and layout.logits > 0,
        )

    def _own_state(self, state: Array, number: int) -> Array:
        size = self.weights.state_size // self.space.layers
        return state[:, number * size : (number + 1) * size]

    def _forward(self, tokens: Tokens, seen: bytes, state: Array, counter: Array | None) -> None:
        """Fill the workspace's `heads`. With a `counter` of steps, that and the state advance."""
        space, scaling = self.space, self.weights.scaling
        space.begin(tokens)
        inputs = tokens.view + seen + pack(scaling.center, scaling.scale, scaling.limit)
        inputs += (
            pack(self.weights.layout.features) + space.inputs.view + pack(space.resets, counter)
        )
        blocks = space.inputs.rows * space.inputs.columns
        module = cuda.module("layered_inputs.cu")
        module.launch("layered_inputs", self.device, blocks, _INPUT_THREADS, inputs, early=True)
        factors = rows_of(self.packed.matrix(_ENCODER)), rows_of(space.inputs)
        space.multiply(Product(*factors, space.x[0].data, "kMeasured", sums=space.squares[0]))
        for number in range(space.layers):
            self.cell.forward(number, self._own_state(state, number), counter is not None)
        factors = rows_of(self.packed.matrix(_DECODER)), columns_of(space.x[-1])
        space.multiply(Product(*factors, space.heads, "kHeads", outputs=space.outputs))


class Acting(_Pass):
    def __init__(self, packed: Packed, agents: int) -> None:
        super().__init__(packed, agents, None)
        listed, count = (arrays.full((size,), "int64", self.device) for size in (agents, 1))
        self._flagged = replace(self.tokens, agents=listed, needed=count)

    def decide(
        self, observed: Observed, hidden: HiddenState, values: Array, rest: bytes, counter: Array
    ) -> None:
        """`rest` is what follows the values in `Decisions`."""
        self._forward(self.tokens, rows(observed.features, hidden.resets), hidden.state, counter)
        self._sample(self.tokens, rows(values) + rest)

    def value(
        self, observed: Observed, hidden: HiddenState, out: Array, only: Array | None
    ) -> None:
        tokens = self.tokens if only is None else self._flagged
        if only is not None:
            listing = (rows(only), tokens.sequences, tokens.agents, tokens.needed)
            module = cuda.module("layered_inputs.cu")
            module.launch("list_flagged", self.device, 1, _LISTING_THREADS, *listing, early=True)
        self._forward(tokens, rows(observed.features, hidden.resets), hidden.state, None)
        self._sample(tokens, rows(out) + pack(*[None] * 10))

    def _sample(self, tokens: Tokens, rest: bytes) -> None:
        arguments = tokens.view + pack(self.space.heads, self.weights.log_std) + rest
        threads = tokens.sequences * self._token_threads
        self._heads.launch_over(threads, "layered_sample", self.device, arguments, early=True)


class Learning(_Pass):
    def __init__(self, packed: Packed, sequences: int, horizon: int) -> None:
        super().__init__(packed, sequences, horizon)
        space, layout = self.space, self.weights.layout
        self._head_gradient = space.by_token(space.outputs)
        self._threads = space.columns * PANEL * self._token_threads
        shape = (len(STATISTICS) + layout.continuous, self._threads // cuda.WARP)
        self._numbers = space.floats(shape[0] * shape[1]).reshape(shape)
        softmaxes = 4 * space.columns * PANEL * len(layout.heads)
        self._softmaxes = space.floats(softmaxes * (self._token_threads > 1))
        self._tables: tuple[Array, Array] | None = None

    def gradient(self, rollout: Rollout, minibatch: Minibatch, settings: Array, out: Array) -> None:
        space, state = self.space, rollout.initial_state
        tokens = replace(self.tokens, agents=minibatch.rows)
        seen = pack(rollout.observed.features, self.weights.layout.features, rollout.resets, 1)
        self._forward(tokens, seen, state, None)

        heads = self._head_gradient
        loss = tokens.view + view(rollout) + view(minibatch)
        loss += pack(settings, self.weights.log_std, space.heads) + heads.view
        loss += pack(self._numbers, self._softmaxes)
        blocks = self._threads // PANEL
        self._heads.launch("layered_loss", self.device, blocks, PANEL, loss, early=True)

        space.find_weight_gradient(_DECODER, columns_of(heads), rows_of(space.x[-1]))
        decoder = columns_of(self.packed.matrix(_DECODER))
        space.multiply(Product(decoder, rows_of(heads), space.gradient.data))
        for number in reversed(range(space.layers)):
            self.cell.backward(number, self._own_state(state, number))
        space.find_weight_gradient(_ENCODER, rows_of(space.gradient), columns_of(space.inputs))

        shares, numbers = self._tables = self._tables or self._list_sums()
        sums = (self.packed.patches, shares, numbers, len(numbers), out, minibatch.statistics)
        module = cuda.module("layered_step.cu")
        module.launch(
            "sum_gradient",
            self.device,
            len(numbers) + 8 * len(shares),
            step.THREADS,
            *sums,
            early=True,
        )

    def _list_sums(self) -> tuple[Array, Array]:
        """The `Shares` and the `Parts` of csrc/cuda/layered_step.cu."""
        statistics = len(STATISTICS)
        parts = [(self._numbers[i], ~i) for i in range(statistics)]
        vectors = self.cell.numbers()
        if self.weights.layout.continuous:
            vectors["log_std"] = self._numbers[statistics:]
        for name, each in vectors.items():
            parts += [(each[i], self.packed.offsets[name] + i) for i in range(len(each))]
        numbers = np.array(
            [(arrays.address(row), len(row), place) for row, place in parts], np.int64
        )
        shares = arrays.placed(self.space.share_table(), self.device)
        return shares, arrays.placed(numbers, self.device)
