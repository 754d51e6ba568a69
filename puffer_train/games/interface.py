"""The structs of csrc/game/, as ctypes sees them."""

import functools
from collections.abc import Iterable
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int64,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

from puffer_train.backend import arrays

MAX_HEADS, MAX_METRICS, MAX_FEATURES = 16, 32, 2**20
MAX_AGENTS, MAX_TEAMS = 4096, 8
FIRST_METRIC = 5  # the column of the totals after the runner's own
NO_FAULT = 2**63 - 1
TUNABLE, SIZE, ARRAY = range(3)
_FAULTS = (
    "raised",
    "long observation",
    "long mask",
    "unwritten",
    "reward",
    "mask",
    "observation",
    "report",
    "long bytes",
    "mover",
    "respawn",
)


def read_fault(word: int) -> tuple[int, str, int]:
    """The step, the kind and the index that `record_fault` in csrc/game/runner.h packed."""
    if word == NO_FAULT:
        return 0, "none", 0
    return word >> 24, _FAULTS[word >> 20 & 15], word & 0xFFFFF


def fault_word(step: int, kind: str, index: int) -> int:
    return step << 24 | _FAULTS.index(kind) << 20 | index


def world_head(agents: int) -> list[tuple[Any, ...]]:
    """The members of pt::World before its game, as the fields of a NumPy dtype."""
    words = [("random", "u8"), ("age", "u8"), ("alive", "u8", (-(-agents // 64),))]
    return [*words, ("steps", "u4"), ("episodes", "u4"), ("returns", "f8", (agents,))]


def metric_signature(names: Iterable[str]) -> int:
    """As `check_names` in csrc/game/runner.h makes it. It is never 0."""
    text = "".join(f"{name}\0" for name in names).encode()
    return (functools.reduce(lambda total, byte: total * 31 + byte, text, 0) << 1 | 1) % 2**32


class Rows(Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64))

    @classmethod
    def of(cls, array: Any) -> "Rows":
        """Its first dimension counts agents."""
        return cls(arrays.address(array), arrays.stride(array))


class GameBatch(Structure):
    _fields_ = (
        ("worlds", c_void_p),
        ("setup", c_void_p),
        ("fault", c_void_p),
        ("totals", Rows),
        ("actions", Rows),
        ("rewards", Rows),
        ("terminated", Rows),
        ("truncated", Rows),
        ("final_features", Rows),
        ("final_pixels", Rows),
        ("features", Rows),
        ("pixels", Rows),
        ("masks", Rows),
        ("valid", Rows),
        ("seed", c_uint64),
        ("first_world", c_int64),
    )


class Limits(Structure):
    _fields_ = (
        ("max_episode_steps", c_int),
        ("episode_quota", c_int),
        ("metrics", c_int),
        ("metric_signature", c_uint32),
    )


class TableView(Structure):
    _fields_ = (("data", c_void_p), ("rows", c_int), ("columns", c_int))


class Declaration(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_char_p),
        ("help", c_char_p),
        ("file", c_char_p),
        ("low", c_double),
        ("high", c_double),
        ("kind", c_int),
        ("offset", c_int),
    )


class GameSpec(Structure):
    _fields_ = (
        ("features", c_int),
        ("low", c_float),
        ("high", c_float),
        ("continuous", c_int),
        ("action_low", c_float),
        ("action_high", c_float),
        ("agents", c_int),
        ("time_limit", c_int),
        ("steps_per_second", c_float),
        ("head_count", c_int),
        ("heads", c_int * MAX_HEADS),
        ("error", c_char_p),
        ("bytes", c_int),
        ("byte_high", c_int),
        ("grid_sides", c_int * 3),
        ("turns", c_int),
        ("team_count", c_int),
        ("team_ends", c_int * MAX_TEAMS),
    )


class Shape(Structure):
    BACKGROUND, RECTANGLE, CIRCLE, LINE, TEXT, CENTERED_TEXT = range(6)  # its kinds
    QUAD, IMAGE, CLIP, END_OF_CLIP = range(6, 10)

    _fields_ = (
        ("kind", c_int),
        ("color", c_uint32),
        ("x", c_float),
        ("y", c_float),
        ("x2", c_float),
        ("y2", c_float),
        ("size", c_float),
        ("text", c_char * 68),
        ("transparency", c_float),
        ("corners", c_float * 8),
        ("columns", c_int),
        ("rows", c_int),
        ("pixels", c_void_p),
    )


RANGE = CFUNCTYPE(None, POINTER(GameBatch), c_int64, c_int64)


class GameInterface(Structure):
    _fields_ = (
        ("step", RANGE),
        ("observe", RANGE),
        ("start", RANGE),
        ("restart", RANGE),
        ("step_then_wait", RANGE),
        ("close", RANGE),
        ("declare", CFUNCTYPE(c_int, c_void_p, POINTER(Declaration), c_int)),
        ("name_metrics", CFUNCTYPE(c_int, c_void_p, POINTER(c_char_p), c_int)),
        ("draw", CFUNCTYPE(c_int, c_void_p, c_void_p, POINTER(Shape), c_int)),
        ("specify", CFUNCTYPE(None, c_void_p, POINTER(GameSpec))),
        ("world_bytes", c_int),
        ("setup_bytes", c_int),
        ("parameters_offset", c_int),
        ("max_agents", c_int),
        ("masked", c_int),
        ("drawn", c_int),
        ("version", c_int),
        ("host_only", c_int),
        ("has_observe", c_int),
        ("has_bytes", c_int),
        ("has_mover", c_int),
    )
