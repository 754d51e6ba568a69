"""The `fused` engine on the CPU: acting, collecting, the gradient and the step as native code."""

import ctypes
import operator
import struct
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from puffer_train.backend import arrays, cpu
from puffer_train.backend.arguments import check_on_cpu, pack, rows, view
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import (
    Buffers,
    Decision,
    HiddenState,
    Minibatch,
    Observed,
    Rollout,
)
from puffer_train.engines.base import Engine, Optimizer, RngKey
from puffer_train.games.environment import GameEnvironment
from puffer_train.policy.weights import Weights

WIDTH_UNIT = 16  # the floats in the widest vector
# Python's signal handlers run between native calls, so one call gets about this many
# multiply-adds a thread: a tenth of a second or two.
WORK_PER_CALL = 4e9
_ARITHMETICS = ("float32", "AVX-512 BF16", "AMX")
_KEY = struct.Struct("2Q2q")  # RngKey, which is packed at every step


def arithmetics() -> tuple[str, ...]:
    """The ways to multiply that the processor and `cpu.isa()` have, the fastest last."""
    return _ARITHMETICS[: cpu.kernel("fused_fastest_arithmetic")() + 1]


def has_bfloat16() -> bool:
    return len(arithmetics()) > 1


def unsupported(weights: Weights) -> str | None:
    """Why this engine cannot run the policy, if it cannot."""
    config = weights.config
    if not weights.is_plain:
        return "the fused engine runs only the built-in policy on flat observations"
    if config.cell not in ("mingru", "mlp"):
        return f"the fused engine has no {config.cell} cell"
    if config.hidden_size % WIDTH_UNIT:
        return f"policy.hidden_size {config.hidden_size} is not a multiple of {WIDTH_UNIT}"
    if weights.partly_frozen:
        return "some of the policy's weights are frozen"
    return None


class FusedCpuEngine(Engine):
    """Results have the same bits on any number of threads, but not on another instruction set.

    The structs that it packs are those of csrc/cpu/kernels/fused/.
    """

    name, uses_torch = "fused", False

    def __init__(
        self, weights: Weights, optimizer: Optimizer | None, precision: str = "float32"
    ) -> None:
        super().__init__(weights, optimizer)
        layout, config, scaling = weights.layout, weights.config, weights.scaling
        self.isa, self._sizes = cpu.isa(), layout.sizes(state=weights.state_size)
        self.arithmetic = arithmetics()[-1] if precision == "bfloat16" else "float32"
        self.precision = "float32" if self.arithmetic == "float32" else "bfloat16"
        self._size = len(weights.parameters)
        self._gradient = np.zeros(self._size, np.float32)
        self._ratios = np.zeros((0, 0), np.float32)
        self._checked = weakref.WeakKeyDictionary[Buffers, tuple[list[Array], object, bytes]]()
        self._numbers = (weights.parameters, scaling.center, scaling.scale, scaling.limit)
        if weights.device != "cpu" or {*map(arrays.dtype_name, self._numbers)} != {"float32"}:
            raise ValueError("the fused CPU engine needs a float32 policy on the CPU")
        self._head_sizes = np.array(layout.heads, np.int32)
        description = pack(
            *(layout.features, config.hidden_size, config.num_layers, config.cell == "mingru"),
            *(layout.masked, len(layout.heads), layout.continuous, self._head_sizes),
            *self._numbers,
            _ARITHMETICS.index(self.arithmetic),
        )
        self.handle = self.kernel("create")(description)
        weakref.finalize(self, self.kernel("destroy"), self.handle).atexit = False
        self.refresh()

    def threads(self) -> AbstractContextManager[object]:
        return cpu.apart_from_torch()

    def refresh(self) -> None:
        self.kernel("refresh")(self.handle)

    def act(self, observed: Observed, hidden: HiddenState, rng: RngKey, out: Decision) -> None:
        self.prepared_act(observed, hidden, rng, out)()

    def prepared_act(
        self, observed: Observed, hidden: HiddenState, rng: RngKey, out: Decision
    ) -> Callable[[], None]:
        agents, situation = len(hidden.resets), self._situation(observed, hidden)
        check_on_cpu(out, self._sizes, agents, strided=True)
        decision = rows(out.actions, out.logprobs, out.values)

        def act() -> None:
            self.kernel("act")(self.handle, agents, situation, _advance(rng, 1), decision)

        return act

    def value(self, observed: Observed, hidden: HiddenState, out: Array) -> None:
        agents, situation = len(hidden.resets), self._situation(observed, hidden)
        check_on_cpu(Decision(None, None, out), self._sizes, agents, strided=True)
        self.kernel("value")(self.handle, agents, situation, rows(out))

    def prepared_outputs(self, observed: Observed, hidden: HiddenState) -> Callable[[], np.ndarray]:
        """The call gives each agent's logits, means and value, and advances `hidden.state`."""
        agents, situation = len(hidden.resets), self._situation(observed, hidden)
        out = np.empty((agents, self.weights.layout.head_size + 1), np.float32)
        place = rows(out)

        def outputs() -> np.ndarray:
            self.kernel("outputs")(self.handle, agents, situation, place)
            return out.copy()

        return outputs

    def fuses(self, game: GameEnvironment, opponents: bool = False) -> bool:
        return True

    def collect(
        self,
        game: GameEnvironment,
        hidden: HiddenState,
        rng: RngKey,
        rollout: Rollout,
        opponents: bytes = b"",
    ) -> None:
        self._situation(game.observed, hidden)  # refuses a game of other sizes
        playing = pack(
            game.step_function, ctypes.addressof(game.batch), game.agents_per_world
        ) + view(hidden)
        playing += pack(np.frombuffer(opponents, np.uint8) if opponents else None)
        arguments = self._rollout(rollout, game.num_agents), _advance(rng, rollout.horizon)
        work = game.num_agents * rollout.horizon * self._size
        with self.threads():
            for first, last in _shares(game.num_worlds, work):
                self.kernel("collect")(self.handle, playing, *arguments, first, last)

    def gradient(self, rollout: Rollout, minibatch: Minibatch) -> Array:
        agents, horizon, sequences = rollout.agents, rollout.horizon, len(minibatch.rows)
        sizes = {"agents": agents, "horizon": horizon, "sequences": sequences}
        chosen = self._view(minibatch, sizes) + pack(sequences)
        if minibatch.ratios is not None:  # a row may be chosen twice, and threads would collide
            self._ratios = np.empty((sequences, horizon), np.float32)
            chosen = view(replace(minibatch, ratios=self._ratios)) + pack(sequences)
        arguments = self.handle, self._rollout(rollout, agents), chosen
        tiles = self.kernel("gradient_prepare")(*arguments)
        for first, last in _shares(tiles, 3 * sequences * horizon * self._size):
            self.kernel("gradient_tiles")(*arguments, self.optimizer.settings.data, first, last)
        self.kernel("gradient_sum")(self.handle, chosen, tiles, self._gradient)
        if minibatch.ratios is not None:
            arrays.on_host(minibatch.ratios)[arrays.on_host(minibatch.rows)] = self._ratios
        return self._gradient

    def step(self, gradient: Array) -> None:
        assert gradient.shape == self._gradient.shape and gradient.itemsize == 4
        optimizer, state = self.optimizer, self.optimizer.state
        moments = (state.first_moment, state.second_moment, state.updates)
        muon = optimizer.kind == "muon"
        self.kernel("step")(self.handle, gradient, *moments, optimizer.settings.data, muon)

    def kernel(self, name: str) -> cpu.Kernel:
        return cpu.kernel(f"fused_{name}", self.isa)

    def _situation(self, observed: Observed, hidden: HiddenState) -> bytes:
        agents = len(hidden.resets)
        check_on_cpu(observed, self._sizes, agents, strided=True)
        check_on_cpu(hidden, self._sizes | {"agents": agents}, strided=True)
        return rows(observed.features, observed.masks, hidden.state, hidden.resets)

    def _rollout(self, rollout: Rollout, agents: int) -> bytes:
        sizes = self._sizes | {"agents": agents, "horizon": rollout.horizon}
        return self._view(rollout, sizes) + pack(agents, rollout.horizon)

    def _view(self, buffers: Buffers, sizes: dict[str, int]) -> bytes:
        """Checked once: a small game's update takes little longer than the checks."""
        members = [*vars(buffers).values()]
        known, checked_sizes, packed = self._checked.get(buffers, (members, None, b""))
        if checked_sizes != sizes or not all(map(operator.is_, members, known)):
            check_on_cpu(buffers, sizes)
            self._checked[buffers] = members, sizes, (packed := view(buffers))
        return packed


def _advance(rng: RngKey, steps: int) -> bytes:
    """The key of the next draw. `rng` moves on past `steps` of them."""
    counter = rng.step if type(rng.step) is np.ndarray else arrays.on_host(rng.step)
    step = counter.item()
    counter[0] = step + steps
    return _KEY.pack(rng.seed % 2**64, step, rng.first_agent, rng.greedy)


def _shares(count: int, work: float) -> list[tuple[int, int]]:
    """Splits `count` items, worth `work` multiply-adds in all, over as few calls as will do."""
    if count and work <= WORK_PER_CALL:
        return [(0, count)]
    size = max(1, int(count * WORK_PER_CALL / max(work, 1))) * cpu.thread_count()
    return [(first, min(first + size, count)) for first in range(0, count, size)]
