"""The fused engine on a GPU: one kernel for a rollout, and three for an update."""

import struct
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from puffer_train.backend import cuda
from puffer_train.backend.buffers import Decision, Observed, Rollout
from puffer_train.core.notes import note
from puffer_train.engines.base import HiddenState, Minibatch, RngKey
from puffer_train.engines.fused_cuda_shape import (
    BUNDLE,
    CHUNK_STEPS,
    MOST_AGENTS,
    SIDE,
    TILE_BYTES,
    KernelShape,
    tiles_for,
)
from puffer_train.engines.optimizer import Optimizer
from puffer_train.engines.stepwise import collect_stepwise
from puffer_train.policy import Policy

if TYPE_CHECKING:
    from puffer_train.games.environment import NativeEnvironment

_STEP_THREADS = _SUM_THREADS = 512
_RESIDENT_THREADS = 256  # of a multiprocessor, at the gradient's 255 registers each


class FusedCudaEngine:
    name = "fused"
    capturable = True

    def __init__(self, policy: Policy, optimizer: Optimizer | None) -> None:
        self.policy, self.optimizer, self.shape = policy, optimizer, KernelShape.of(policy)
        self.device = policy.scaler.scale.device
        self._packed = self._bytes(2 * self.shape.weight_tiles * TILE_BYTES)
        self._finished = torch.zeros(1, dtype=torch.int32, device=self.device)
        self._gradient = torch.zeros_like(self._flat_parameters())
        self._scratch: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self._noted_stepwise = False
        self.refresh()

    def refresh(self) -> None:
        parameters = self._flat_parameters()
        self._launch_step("kPackOnly", _fields(parameters, self._packed, *[None] * 6))

    def act(self, observed: Observed, hidden: HiddenState, rng: RngKey, out: Decision) -> None:
        outputs = (*_rows(out.actions), *_rows(out.logprobs), *_rows(observed.masks))
        self._launch_act(observed, hidden, out.values, _fields(*outputs) + _key(rng))
        rng.step += 1

    def value(self, observed: Observed, hidden: HiddenState, out: Tensor) -> None:
        self._launch_act(observed, hidden, out, _fields(*[None] * 10))

    def collect(
        self, environment: "NativeEnvironment", hidden: HiddenState, rng: RngKey, rollout: Rollout
    ) -> None:
        shape, agents = self.shape, environment.agents_per_world
        card = cuda.card(self.device)
        plan = shape.collecting(environment.num_worlds, agents, card)
        shared = shape.collect_shared_bytes(plan.tiles, environment.has_time_limit)
        if agents > MOST_AGENTS or shared > card.shared_bytes:
            if not self._noted_stepwise:
                note(f"A world of {environment.name} is too large to fuse: it is stepped apart.")
            self._noted_stepwise = True
            collect_stepwise(self, environment, hidden, rng, rollout)
            return
        module = cuda.module(
            "fused_collect.cu",
            **shape.constants,
            **environment.kernel_constants,
            PT_AGENTS=agents,
            PT_TIME_LIMIT=environment.has_time_limit,
            PT_TILES=plan.tiles,
            PT_HELD=plan.held,
            PT_BLOCKS=plan.blocks,
            PT_SHARED_BYTES=shared,
        )
        if rollout.magnitudes is None:
            rollout.magnitudes = torch.zeros_like(self.policy.scaler.scale)
        sizes = (environment.num_worlds, rollout.horizon)
        own = _fields(*sizes, hidden.state, hidden.resets, rollout.magnitudes) + _key(rng)
        blocks = -(-environment.num_worlds // (plan.tiles * SIDE // agents))
        arguments = (self._policy_view(), environment.batch, _rollout_view(rollout), own)
        module.launch(
            "fused_collect", self.device, blocks, shape.team + 32, *arguments, shared_bytes=shared
        )
        rng.step += rollout.horizon

    def gradient(self, rollout: Rollout, minibatch: Minibatch) -> Tensor:
        shape, sequences = self.shape, len(minibatch.rows)
        module = cuda.module(
            "fused_gradient.cu",
            **shape.constants,
            PT_HORIZON=rollout.horizon,
            PT_STAGES=shape.stages,
            PT_CHUNK_BYTES=shape.chunk_bytes,
            PT_SHARE_BYTES=shape.share_bytes,
            PT_SHARED_BYTES=shape.gradient_shared_bytes,
        )
        chunks, shares = self._scratch_for(sequences, rollout.horizon)
        batch = _fields(
            sequences,
            minibatch.rows,
            minibatch.weights,
            minibatch.advantages,
            minibatch.returns,
            minibatch.advantage_moments,
            minibatch.valid_count,
            minibatch.ratios,
            self._optimizer.settings.data,
            chunks,
            shares,
        )
        arguments = (self._policy_view(), _rollout_view(rollout), batch)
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

    def step(self, gradient: Tensor) -> None:
        optimizer = self._optimizer
        moments = (optimizer.first_moment, optimizer.second_moment)
        counters = (optimizer.updates, self._finished)
        arguments = _fields(
            optimizer.parameters,
            self._packed,
            gradient,
            *moments,
            *counters,
            optimizer.settings.data,
        )
        self._launch_step("kMuon" if optimizer.kind == "muon" else "kAdam", arguments)

    @property
    def _optimizer(self) -> Optimizer:
        assert self.optimizer is not None, "this engine was made to act only"
        return self.optimizer

    def _flat_parameters(self) -> Tensor:
        if self.optimizer is not None:
            return self.optimizer.parameters
        return torch.cat([weight.detach().flatten() for weight in self.policy.network.parameters()])

    def _bytes(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.uint8, device=self.device)

    def _scratch_for(self, sequences: int, horizon: int) -> tuple[Tensor, Tensor]:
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

    def _policy_view(self) -> bytes:
        scaler = self.policy.scaler
        return _fields(self._packed, scaler.center, scaler.scale, scaler.limit, self.policy.log_std)

    def _launch_act(
        self, observed: Observed, hidden: HiddenState, values: Tensor, rest: bytes
    ) -> None:
        agents = len(values)
        rows = [
            x
            for part in (observed.features, hidden.state, hidden.resets, values)
            for x in _rows(part)
        ]
        arguments = (self._policy_view(), _fields(agents, *rows) + rest)
        module = cuda.module("fused_act.cu", **self.shape.constants)
        module.launch("fused_act", self.device, tiles_for(agents), self.shape.team, *arguments)

    def _launch_step(self, method: str, arguments: bytes) -> None:
        shape = self.shape
        shared = shape.step_shared_bytes
        module = cuda.module(
            "fused_step.cu", **shape.constants, PT_METHOD=method, PT_SHARED_BYTES=shared
        )
        blocks = shape.layers + 2 + (shape.layout.continuous > 0)
        module.launch(
            "fused_step", self.device, blocks, _STEP_THREADS, arguments, shared_bytes=shared
        )


def _fields(*values: Tensor | int | None) -> bytes:
    """A struct of eight-byte fields: numbers, and pointers to contiguous tensors."""
    assert all(x.is_contiguous() for x in values if isinstance(x, Tensor))
    words = [x.data_ptr() if isinstance(x, Tensor) else (x or 0) % 2**64 for x in values]
    return struct.pack(f"{len(words)}Q", *words)


def _rows(rows: Tensor) -> tuple[int, int]:
    assert rows.dim() == 1 or rows.shape[1] <= 1 or rows.stride(1) == 1
    return rows.data_ptr(), rows.stride(0)


def _key(rng: RngKey) -> bytes:
    return _fields(rng.step, rng.seed, rng.first_agent, rng.greedy)


def _rollout_view(rollout: Rollout) -> bytes:
    return _fields(
        rollout.initial_state,
        rollout.observed.features,
        rollout.observed.masks,
        rollout.resets,
        rollout.actions,
        rollout.logprobs,
        rollout.values,
        rollout.rewards,
        rollout.next_values,
        rollout.ended,
        rollout.valid,
    )
