"""The fused engine on a GPU, for a policy that fits a block: an update is three kernels."""

from puffer_train.backend import arrays, cuda
from puffer_train.backend.arguments import pack, rows, view
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Decision, HiddenState, Minibatch, Observed, Rollout
from puffer_train.core.notes import note
from puffer_train.engines.base import Optimizer, RngKey
from puffer_train.engines.fused_cuda_shape import BUNDLE, CHUNK_STEPS, TILE_BYTES, KernelShape
from puffer_train.engines.fused_rollout import (
    SIDE,
    ActorPlan,
    FusedGpuEngine,
    RolloutPlan,
    key_view,
    policy_constants,
    policy_view,
    tiles_for,
)
from puffer_train.games.environment import NativeEnvironment
from puffer_train.policy.weights import Weights

_STEP_THREADS = _SUM_THREADS = 512
_RESIDENT_THREADS = 256  # of a multiprocessor, at the gradient's 255 registers each


class FusedCudaEngine(FusedGpuEngine):
    def __init__(self, weights: Weights, optimizer: Optimizer | None) -> None:
        super().__init__(weights, optimizer)
        self.shape, self.device = KernelShape.of(weights), weights.device
        self._constants = policy_constants(weights)
        self.tiles = self._bytes(self.shape.weight_tiles * TILE_BYTES)
        self._finished = arrays.full((1,), "int32", self.device)
        self._gradient = arrays.full((len(weights.parameters),), "float32", self.device)
        self._scratch: dict[tuple[int, int], tuple[Array, Array]] = {}
        self.refresh()

    def refresh(self) -> None:
        parameters = self.weights.parameters
        self._launch_step("kPackOnly", pack(parameters, self.tiles, *[None] * 6))

    def act(self, observed: Observed, hidden: HiddenState, rng: RngKey, out: Decision) -> None:
        self._launch_act(
            observed,
            hidden,
            out.values,
            rows(out.actions, out.logprobs, observed.masks) + key_view(rng),
        )
        arrays.advance(rng.step, 1)

    def value(self, observed: Observed, hidden: HiddenState, out: Array) -> None:
        self._launch_act(observed, hidden, out, pack(*[None] * 10))

    def actor_plan(self) -> ActorPlan:
        return self.shape.actor_plan(SIDE, {})

    def rollout_plan(self, game: NativeEnvironment, opponents: bool = False) -> RolloutPlan | None:
        plan = self.shape.rollout_plan(game, cuda.card(self.device), opponents)
        if plan.fits(game, self.weights):
            return plan
        note(f"A world of {game.name} is too large to fuse: it is stepped apart.")
        return None

    def gradient(self, rollout: Rollout, minibatch: Minibatch) -> Array:
        shape, sequences = self.shape, len(minibatch.rows)
        module = cuda.module(
            "fused_gradient.cu",
            **self._constants,
            PT_HORIZON=rollout.horizon,
            PT_STAGES=shape.stages,
            PT_CHUNK_BYTES=shape.chunk_bytes,
            PT_SHARE_BYTES=shape.share_bytes,
            PT_SHARED_BYTES=shape.gradient_shared_bytes,
        )
        chunks, shares = self._scratch_for(sequences, rollout.horizon)
        batch = view(minibatch) + pack(sequences, self.optimizer.settings.data, chunks, shares)
        arguments = (policy_view(self.weights, self.tiles), view(rollout), batch)
        module.launch(
            "fused_gradient",
            self.device,
            len(shares),
            shape.team,
            *arguments,
            shared_bytes=shape.gradient_shared_bytes,
        )
        sums = (shares, len(shares), self._gradient, minibatch.statistics)
        module.launch("sum_shares", self.device, shape.weight_tiles + 1, _SUM_THREADS, *sums)
        return self._gradient

    def step(self, gradient: Array) -> None:
        optimizer, state = self.optimizer, self.optimizer.state
        moments = (state.first_moment, state.second_moment)
        counters = (state.updates, self._finished)
        arguments = pack(
            self.weights.parameters,
            self.tiles,
            gradient,
            *moments,
            *counters,
            optimizer.settings.data,
        )
        self._launch_step("kMuon" if optimizer.kind == "muon" else "kAdam", arguments)

    def _bytes(self, *shape: int) -> Array:
        return arrays.full(shape, "uint8", self.device)

    def _scratch_for(self, sequences: int, horizon: int) -> tuple[Array, Array]:
        """A row for each chunk, and one for each block's share of the gradient."""
        if (sequences, horizon) not in self._scratch:
            bundles = -(-sequences // BUNDLE)
            room = cuda.card(self.device).multiprocessors * _RESIDENT_THREADS // self.shape.team
            # The fewest blocks that finish as soon, since each one more is a share to sum.
            blocks = -(-bundles // -(-bundles // room))
            self._scratch[sequences, horizon] = (
                self._bytes(bundles * -(-horizon // CHUNK_STEPS), self.shape.chunk_bytes),
                self._bytes(blocks, self.shape.share_bytes),
            )
        return self._scratch[sequences, horizon]

    def _launch_act(
        self, observed: Observed, hidden: HiddenState, values: Array, rest: bytes
    ) -> None:
        agents = len(values)
        own = pack(agents) + rows(observed.features, hidden.state, hidden.resets, values) + rest
        arguments = (policy_view(self.weights, self.tiles), own)
        module = cuda.module("fused_act.cu", **self._constants)
        module.launch("fused_act", self.device, tiles_for(agents), self.shape.team, *arguments)

    def _launch_step(self, method: str, arguments: bytes) -> None:
        shape = self.shape
        shared = shape.step_shared_bytes
        module = cuda.module(
            "fused_step.cu", **self._constants, PT_METHOD=method, PT_SHARED_BYTES=shared
        )
        blocks = shape.layers + 2 + (shape.layout.continuous > 0)
        module.launch(
            "fused_step", self.device, blocks, _STEP_THREADS, arguments, shared_bytes=shared
        )
