"""`Converter.write` and `Spaces.decode_batch` in torch: on any device, and traceable for export."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from puffer_train.core.spaces import Spaces
from puffer_train.core.spaces.description import ActionPart, ObservationPart, assemble, leaves
from puffer_train.core.spaces.values import is_whole_within


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, dtype)).dtype


class _Constants(nn.Module):
    """Arrays that follow the module to its device and stay out of its state_dict."""

    def _keep(self, **arrays: np.ndarray) -> None:
        for name, array in arrays.items():
            self.register_buffer(name, torch.from_numpy(array.copy()), persistent=False)


class _ObservationCodec(_Constants):
    low: Tensor
    high: Tensor
    element: Tensor  # for each one-hot column, the element it belongs to
    value: Tensor  # and the value it stands for

    def __init__(self, part: ObservationPart) -> None:
        super().__init__()
        self.use, self.shape, self.size = part.leaf.use, part.leaf.shape, part.leaf.size
        self.columns = part.columns
        if self.use in ("one_hot", "index"):
            low, high = part.limits
            self._keep(low=low, high=high)
        if self.use == "one_hot":
            element = np.repeat(np.arange(self.size), part.counts)
            self._keep(
                element=element, value=np.arange(len(element)) + (low - part.starts)[element]
            )

    def encode(self, raw: Tensor) -> Tensor:
        values = raw.reshape(-1, self.size)
        if self.use == "one_hot":
            return (values.long()[:, self.element] == self.value).float()
        if self.use == "index":
            return (values.long() - self.low).float()
        return values.to(torch.uint8) if self.use == "image" else values.float()

    def misfits(self, values: Tensor) -> Tensor | None:
        if self.use in ("one_hot", "index"):
            return ~is_whole_within(values.double(), self.low, self.high).all(1)
        if self.use == "image" and values.dtype != torch.uint8:
            return ~is_whole_within(values.float(), 0, 255).all(1)
        return None

    def restore(self, features: Tensor, pixels: Tensor) -> Tensor:
        values = (pixels if self.use == "image" else features)[..., self.columns]
        batch = values.shape[:-1]
        if self.use == "one_hot":
            chosen = values.long() * self.value
            values = chosen.new_zeros(*batch, self.size).index_add_(-1, self.element, chosen)
        elif self.use == "index":
            values = values.long() + self.low
        return values.reshape((*batch, *self.shape))


class _ActionCodec(_Constants):
    low: Tensor
    high: Tensor
    center: Tensor
    radius: Tensor

    def __init__(self, part: ActionPart) -> None:
        super().__init__()
        self.use, self.shape, self.columns = part.leaf.use, part.leaf.shape, part.columns
        self.dtype = torch_dtype(part.leaf.dtype)
        (low, high), (center, radius) = part.bounds, part.center_and_radius
        self._keep(low=low, high=high, center=center, radius=radius)

    def decode(self, actions: Tensor) -> Tensor:
        values = actions[:, self.columns].double()
        if self.use == "choice":
            values = values + self.low
        else:
            values = torch.minimum(
                torch.maximum(self.center + self.radius * values, self.low), self.high
            )
            if not self.dtype.is_floating_point:
                values = values.round()
        return values.to(self.dtype).reshape(-1, *self.shape)


class TensorCodec(nn.Module):
    """Nothing here makes the host wait for the device."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.spaces = spaces
        self._observations = [_ObservationCodec(part) for part in spaces.observation_parts]
        self._actions = [_ActionCodec(part) for part in spaces.action_parts]
        self.codecs = nn.ModuleList([*self._observations, *self._actions])

    def encode(self, parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """One (n, *shape) tensor for each of `spaces.observation_parts` to features and pixels."""
        encoded = [codec.encode(raw) for codec, raw in zip(self._observations, parts, strict=True)]

        def join(dtype: torch.dtype) -> Tensor:
            chosen = [row for row in encoded if row.dtype == dtype]
            return torch.cat(chosen, 1) if chosen else encoded[0][:, :0].to(dtype)

        return join(torch.float32), join(torch.uint8)

    def misfits(self, parts: Sequence[Tensor]) -> Iterator[tuple[ObservationPart, Tensor]]:
        """For (n, size) parts whose values `encode` might change, the rows in which it would."""
        all_parts = self.spaces.observation_parts
        for part, codec, values in zip(all_parts, self._observations, parts, strict=True):
            if (rows := codec.misfits(values)) is not None:
                yield part, rows

    def decode(self, actions: Tensor) -> list[Tensor]:
        """(n, action_size) rows to one (n, *shape) tensor for each of `spaces.action_parts`."""
        return [codec.decode(actions) for codec in self._actions]

    def restore(self, features: Tensor, pixels: Tensor, masks: Tensor) -> Any:
        """Rows nested as `spaces.observation_space` is, under their leading dimensions.

        A Box or MultiBinary is float32, an image uint8, a Discrete or MultiDiscrete int64, and a
        mask bool.
        """
        batch, codecs, values, logit = features.shape[:-1], iter(self._observations), [], 0
        for _, leaf in leaves(self.spaces.observation):
            if leaf.use == "mask":
                values.append(masks[..., logit : logit + leaf.size].reshape((*batch, *leaf.shape)))
                logit += leaf.size
            elif leaf.use != "unused":
                values.append(next(codecs).restore(features, pixels))
            elif leaf.known:
                values.append(features.new_zeros((*batch, *leaf.shape)))
        return assemble(self.spaces.observation, iter(values))
