"""Muon and Adam on one flat buffer of parameters: the definition that the fused engines follow."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from puffer_train.backend.arrays import tensor
from puffer_train.core.schema import SETTINGS
from puffer_train.engines.base import Optimizer

# csrc/optimizer.h has the same numbers.
NEWTON_SCHULZ = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
ADAM_BETA2, ADAM_EPS = 0.999, 1e-8
CLIP_EPS, MUON_EPS = 1e-6, 1e-12
# Up to this size a GPU spends its time on launches, so matrices are padded into one batch.
_SMALL_MATRIX = 256 * 768


@dataclass(frozen=True)
class Block:
    """A parameter's place in the flat buffer. One of more than two dimensions has long rows."""

    name: str
    offset: int
    rows: int
    columns: int
    is_matrix: bool

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.rows * self.columns)

    @property
    def gain(self) -> float:
        return math.sqrt(max(1.0, self.rows / self.columns))


class TorchOptimizer:
    def __init__(
        self, trained: Mapping[str, nn.Parameter], parameters: Tensor, optimizer: Optimizer
    ) -> None:
        """`trained` are views of the flat `parameters`."""
        self.kind, self.state = optimizer.kind, optimizer.state.tensors()
        self.settings = dict(zip(SETTINGS, tensor(optimizer.settings.data), strict=True))
        self.trained, self.parameters = list(trained.values()), parameters
        self.blocks: list[Block] = []
        offset = 0
        for name, weight in trained.items():
            is_matrix = weight.dim() > 1 and weight.numel() > 0
            rows = weight.shape[0] if is_matrix else 1
            self.blocks.append(Block(name, offset, rows, weight.numel() // rows, is_matrix))
            offset += weight.numel()

    def strays(self) -> list[tuple[Tensor, Tensor]]:
        """Each weight that its module has moved out of the buffer, with its place there.

        cuDNN's recurrent layers do so in `flatten_parameters`.
        """
        places = [self.parameters[block.span] for block in self.blocks]
        return [
            (weight.data, place.view(weight.shape))
            for weight, place in zip(self.trained, places, strict=True)
            if weight.data_ptr() != place.data_ptr()
        ]

    @torch.no_grad()
    def step(self, gradient: Tensor, dtype: torch.dtype | None = None) -> None:
        """`dtype` is that of Muon's matrix products."""
        self.state.updates.add_(1)
        norm = torch.linalg.vector_norm(gradient)
        gradient = gradient * (self.settings["max_grad_norm"] / (norm + CLIP_EPS)).clamp(max=1.0)
        for span, is_matrix in self._spans:
            if is_matrix and self.kind == "muon":
                moment = self.state.first_moment[span]
                torch.addcmul(gradient[span], moment, self.settings["momentum"], out=moment)
            else:
                rate = self.settings["learning_rate" if is_matrix else "vector_learning_rate"]
                self._adam(span, gradient[span], rate)
        if self.kind == "muon":
            ahead = torch.addcmul(gradient, self.state.first_moment, self.settings["momentum"])
            for batch in self._batches:
                batch.move(self.parameters, ahead, self.settings["learning_rate"], dtype)

    def _adam(self, span: slice, gradient: Tensor, rate: Tensor) -> None:
        beta1, count = self.settings["momentum"], self.state.updates.to(gradient.dtype)
        first = self.state.first_moment[span].lerp_(gradient, 1 - beta1)
        second = self.state.second_moment[span].lerp_(gradient.square(), 1 - ADAM_BETA2)
        spread = (second / -torch.expm1(count * math.log(ADAM_BETA2))).sqrt_().add_(ADAM_EPS)
        self.parameters[span].addcmul_(first / spread, rate / (1 - beta1**count), value=-1)

    @cached_property
    def _spans(self) -> list[tuple[slice, bool]]:
        """Neighbouring blocks of one kind, joined."""
        joined: list[tuple[slice, bool]] = []
        for block in self.blocks:
            same = joined and joined[-1][1] == block.is_matrix
            start = joined.pop()[0].start if same else block.offset
            joined.append((slice(start, block.span.stop), block.is_matrix))
        return joined

    @cached_property
    def _batches(self) -> list["_MuonBatch"]:
        alike: dict[object, list[Block]] = {}
        for block in self.blocks:
            if block.is_matrix:
                small = self.parameters.is_cuda and block.rows * block.columns <= _SMALL_MATRIX
                alike.setdefault(small or (block.rows, block.columns), []).append(block)
        return [_MuonBatch(blocks, self.parameters) for blocks in alike.values()]


class _MuonBatch:
    """Matrices side by side, the shorter side first. Padding with zeros changes no result."""

    def __init__(self, blocks: list[Block], parameters: Tensor) -> None:
        short = max(min(block.rows, block.columns) for block in blocks)
        long = max(max(block.rows, block.columns) for block in blocks)
        if parameters.is_cuda:
            short, long = (-(-side // 8) * 8 for side in (short, long))
        places = torch.zeros(len(blocks), short, long, dtype=torch.int64)
        present = torch.zeros(places.shape, dtype=parameters.dtype)
        for number, block in enumerate(blocks):
            own = torch.arange(block.span.start, block.span.stop).view(block.rows, block.columns)
            own = own.T if block.rows > block.columns else own
            places[number, : own.shape[0], : own.shape[1]] = own
            present[number, : own.shape[0], : own.shape[1]] = 1
        gains = present * torch.tensor([b.gain for b in blocks], dtype=present.dtype)[:, None, None]
        inside = present.flatten().nonzero()[:, 0]
        device = parameters.device
        self.places, self.present = places.to(device), present.to(device)
        self.inside, self.targets = inside.to(device), places.take(inside).to(device)
        self.gains = gains.take(inside).to(device)

    def move(
        self, parameters: Tensor, ahead: Tensor, rate: Tensor, dtype: torch.dtype | None
    ) -> None:
        x = ahead.index_select(0, self.places.flatten()).view_as(self.present) * self.present
        x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + MUON_EPS)
        direction = orthogonalized(x.to(dtype or x.dtype)).flatten().index_select(0, self.inside)
        parameters.index_add_(0, self.targets, direction * (self.gains * rate), alpha=-1)


def orthogonalized(x: Tensor) -> Tensor:
    """Brings the singular values of wide matrices of norm at most 1 close to 1."""
    for a, b, c in NEWTON_SCHULZ:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
