"""The built-in encoder for observations that one matrix does not suit: images and large choices."""

import math
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from puffer_train.backend.buffers import Observed
from puffer_train.core.spaces import Spaces
from puffer_train.core.spaces.description import ObservationPart, image_shape

LARGEST_MAP_SIDE = 8  # convolutions halve a picture until it is no larger
MOST_CHANNELS = 64


def _weight(*shape: int, fan_in: int) -> nn.Parameter:
    bound = math.sqrt(2 / fan_in)
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


def space_to_depth(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The input and weight of a 2 x 2 convolution that equals one of `ImageEncoder`'s strided ones.

    Each stride's block of pixels becomes channels, as cuDNN is slow with a picture's few.
    """
    stride = weight.shape[-1] // 2
    before = stride // 2
    below, right = (stride - before - side % stride for side in x.shape[2:])

    def folded(maps: Tensor) -> Tensor:
        blocks = maps.unflatten(3, (-1, stride)).unflatten(2, (-1, stride))
        return blocks.permute(0, 2, 4, 1, 3, 5).flatten(3).permute(0, 3, 1, 2)  # channels last

    return folded(functional.pad(x, (before, right, before, below))), folded(weight)


class ImageEncoder(nn.Module):
    """(n, pixels) bytes to (n, hidden_size)."""

    def __init__(self, part: ObservationPart, hidden_size: int) -> None:
        super().__init__()
        shape = image_shape(part.leaf)
        assert shape is not None
        self.shape, self.columns = shape, part.columns
        self.brightest = max(float(part.leaf.high.max()), 1.0)
        planes, height, width, colours = shape
        channels, wanted = planes * colours, 16
        self.convolutions = nn.ModuleList()
        while max(height, width) > LARGEST_MAP_SIDE and min(height, width) > 1:
            stride = 4 if not self.convolutions and min(height, width) >= 64 else 2
            convolution = nn.Conv2d(channels, wanted, 2 * stride, stride, padding=stride // 2)
            nn.init.kaiming_uniform_(convolution.weight, nonlinearity="relu")
            assert convolution.bias is not None
            nn.init.zeros_(convolution.bias)
            self.convolutions.append(convolution)
            height, width = height // stride, width // stride
            channels, wanted = wanted, min(2 * wanted, MOST_CHANNELS)
        if not self.convolutions:  # a game's small grid
            self.convolutions.append(nn.Conv2d(channels, wanted, 3, padding=1))
            channels = wanted
        size = channels * height * width
        self.weight = _weight(hidden_size, size, fan_in=size)

    def forward(self, pixels: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """`dtype` is that of the products; None keeps the weights' own."""
        planes, height, width, colours = self.shape
        pictures = pixels[:, self.columns].reshape(-1, planes, height, width, colours)
        x = pictures.permute(0, 1, 4, 2, 3).flatten(1, 2)
        first = self.convolutions[0]
        assert isinstance(first, nn.Conv2d)
        if dtype is None:
            return self._code(first(x.float() / self.brightest))
        with torch.autocast(x.device.type, dtype, cache_enabled=False):  # a graph allows no cache
            if x.is_cuda and first.stride != (1, 1):
                x, weight = space_to_depth(x, first.weight)
                x = functional.conv2d(x.to(dtype) / self.brightest, weight, first.bias)
            else:
                if x.is_cpu:  # which reorders slowly while it converts
                    x = x.contiguous(memory_format=torch.channels_last)
                x = first(x.to(dtype, memory_format=torch.channels_last) / self.brightest)
            return self._code(x).float()

    def _code(self, x: Tensor) -> Tensor:
        """From the first convolution's output."""
        x = functional.relu(x)
        for convolution in islice(self.convolutions, 1, None):
            x = functional.relu(convolution(x))
        # A dim or nearly empty picture gives as strong a signal as a busy one.
        x = x.flatten(1)
        return functional.linear(functional.layer_norm(x, x.shape[1:]), self.weight)


class BuiltinEncoder(nn.Module):
    """The sum of a matrix on the features, the embeddings of the indices, and each image's code."""

    plain_columns: Tensor
    index_columns: Tensor
    index_starts: Tensor  # where each index's values begin in `embeddings`

    def __init__(self, spaces: Spaces, hidden_size: int) -> None:
        super().__init__()
        parts = spaces.observation_parts
        indexed = [part for part in parts if part.leaf.use == "index"]
        is_index = np.zeros(spaces.layout.features, bool)
        for part in indexed:
            is_index[part.columns] = True
        counts = np.concatenate([np.zeros(0, np.int64), *(part.counts for part in indexed)])
        constants = {
            "plain_columns": np.flatnonzero(~is_index),
            "index_columns": np.flatnonzero(is_index),
            "index_starts": np.cumsum(counts) - counts,
        }
        for name, array in constants.items():
            self.register_buffer(name, torch.as_tensor(array), persistent=False)

        inputs = len(self.plain_columns) + 1  # the bias is the last column
        self.weight = _weight(hidden_size, inputs, fan_in=inputs + len(counts))
        # A column for each value: the matrix that one-hot features would have had.
        self.embeddings = None
        if indexed:
            self.embeddings = _weight(hidden_size, int(counts.sum()), fan_in=inputs + len(counts))
        self.images = nn.ModuleList(
            ImageEncoder(part, hidden_size) for part in parts if part.leaf.use == "image"
        )

    def forward(
        self, scaled: Tensor, observed: Observed, dtype: torch.dtype | None = None
    ) -> Tensor:
        plain = scaled if self.embeddings is None else scaled.index_select(-1, self.plain_columns)
        x = functional.linear(functional.pad(plain, (0, 1), value=1.0), self.weight).float()
        if self.embeddings is not None:
            indices = observed.features.index_select(-1, self.index_columns).long()
            x = x + functional.embedding(indices + self.index_starts, self.embeddings.T).sum(-2)
        for image in self.images:
            x = x + image(observed.pixels.flatten(0, -2), dtype).reshape(x.shape)
        return x
