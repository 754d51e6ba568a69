"""Tensors as the fused CPU kernels take them: the structures of csrc/cpu/kernels/fused/."""

from ctypes import Structure, c_int64, c_uint64, c_void_p
from typing import Any

import torch
from torch import Tensor

from puffer_train.games.interface import Rows


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Description(Structure):
    _fields_ = (
        *_fields(c_int64, "features hidden layers recurrent masked heads continuous"),
        *_fields(c_void_p, "head_sizes parameters center scale limit"),
    )


class Situation(Structure):
    _fields_ = _fields(Rows, "features masks state resets")


class Decision(Structure):
    _fields_ = _fields(Rows, "actions logprobs values")


class RngKey(Structure):
    _fields_ = (*_fields(c_uint64, "seed step"), *_fields(c_int64, "first_agent greedy"))


class Rollout(Structure):
    _fields_ = (
        *_fields(c_int64, "agents horizon"),
        *_fields(c_void_p, "initial_state features masks resets actions logprobs values"),
        *_fields(c_void_p, "rewards next_values ended valid"),
    )


class Minibatch(Structure):
    _fields_ = (
        ("sequences", c_int64),
        *_fields(c_void_p, "rows weights advantages returns advantage_moments valid_count"),
        *_fields(c_void_p, "ratios statistics"),
    )


class Playing(Structure):
    _fields_ = (
        *_fields(c_void_p, "step batch"),
        ("agents_per_world", c_int64),
        *_fields(c_void_p, "state resets"),
    )


def address(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    """Of a contiguous tensor. The kernels trust what they are given, so it is checked here."""
    _check(tensor, shape, dtype, tensor.is_contiguous())
    return tensor.data_ptr()


def rows(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Rows:
    """Of a tensor whose rows lie at any distance, each in one piece."""
    _check(tensor, shape, dtype, len(shape) == 1 or shape[1] <= 1 or tensor.stride(-1) == 1)
    return Rows.of(tensor)


def _check(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, dense: bool) -> None:
    if not (dense and tensor.shape == shape and tensor.dtype == dtype and tensor.is_cpu):
        raise ValueError(
            f"the fused CPU engine needs a dense {dtype} tensor of shape {shape} on the CPU, not "
            f"{tensor.dtype} {tuple(tensor.shape)} (strides {tensor.stride()}) on {tensor.device}"
        )
