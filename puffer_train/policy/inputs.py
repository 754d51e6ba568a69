"""The network's input rows in one pass over the features."""

import torch
from torch import Tensor

from puffer_train.backend import cuda
from puffer_train.policy.scaling import ObservationScaler

_THREADS = 256


def padded_inputs(
    scaler: ObservationScaler, features: Tensor, width: int, dtype: torch.dtype
) -> Tensor:
    """(..., width): the scaled features, a 1, and zeros."""
    count = features.shape[-1]
    inputs = features.new_empty(*features.shape[:-1], width, dtype=dtype)
    if features.is_cuda:
        launch_inputs(scaler, features, inputs)
    else:
        inputs[..., count] = 1.0
        inputs[..., count + 1 :] = 0.0
        scaled = torch.sub(features, scaler.center, out=inputs[..., :count])
        scaled.mul_(scaler.scale).clamp_(-scaler.limit, scaler.limit)
    return inputs


def launch_inputs(scaler: ObservationScaler, features: Tensor, inputs: Tensor) -> None:
    count, width = features.shape[-1], inputs.shape[-1]
    rows = features.reshape(inputs.numel() // width, count)
    rows = rows if count <= 1 or rows.stride(1) == 1 else rows.contiguous()
    element = "float" if inputs.dtype == torch.float32 else "bf16"
    module = cuda.module("inputs.cu", PT_FLOAT=element, PT_FEATURES=count, PT_WIDTH=width)
    blocks = min(-(-inputs.numel() // _THREADS), 8 * cuda.card(inputs.device).multiprocessors)
    scaling = (scaler.center, scaler.scale, scaler.limit)
    arguments = (rows, rows.stride(0), len(rows), *scaling, inputs)
    module.launch("padded_inputs", inputs.device, blocks, _THREADS, *arguments)
