"""The checkpoint file: safetensors, with a version and a checksum (docs/checkpoints.md)."""

import hashlib
import json
import math
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, BinaryIO, get_origin

import psutil
import safetensors
import safetensors.torch
from torch import Tensor

from puffer_train.core.atomic import write_atomically
from puffer_train.core.errors import RunError, UsageError

FORMAT = "puffer-train"
VERSION = 1

_MAX_HEADER_BYTES = 16 << 20
_BLANK_DIGEST = "0" * 64
# Inside a metadata value a quote is escaped, so only the key itself can match.
_CHECKSUM = re.compile(rb'[{,]"checksum":"sha256:([0-9a-f]{64})"')


class DamagedCheckpointError(UsageError):
    """The file is not as it was written."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path} is damaged, or is not a puffer-train checkpoint: {reason}.")


@dataclass
class Checkpoint:
    """Every field but `tensors` is one JSON value in the file's metadata."""

    tensors: dict[str, Tensor]
    step: int
    seconds: float  # of training, over all sittings
    config: dict[str, Any]  # the settings in force, by flat key
    spaces: dict[str, Any]
    environment: str  # its name, for messages alone
    state_layout: str = ""  # a hash of a native game's state; empty for a Python environment
    changes: dict[str, Any] = field(default_factory=dict)  # what `Trainer.set` changed
    own_code: list[str] = field(default_factory=list)  # "encoder", "factory": needed to rebuild
    metrics: dict[str, Any] = field(default_factory=dict)  # the latest value of each

    def section(self, name: str) -> dict[str, Tensor]:
        """The tensors called `name`.*, without that prefix."""
        prefix = f"{name}."
        return {k.removeprefix(prefix): v for k, v in self.tensors.items() if k.startswith(prefix)}


_METADATA = [entry for entry in fields(Checkpoint) if entry.name != "tensors"]


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    # Copies, as the weights are views of one buffer, which safetensors refuses.
    tensors = {
        name: tensor.detach().to("cpu", copy=True).contiguous()
        for name, tensor in checkpoint.tensors.items()
    }
    if name := _first_not_finite(tensors):
        raise RunError(
            f"No checkpoint was saved at step {checkpoint.step:,}: {name} is not finite."
        )
    metadata = {entry.name: json.dumps(getattr(checkpoint, entry.name)) for entry in _METADATA}
    metadata |= {"format": FORMAT, "version": str(VERSION), "checksum": f"sha256:{_BLANK_DIGEST}"}
    content = seal(safetensors.torch.save(tensors, metadata))
    try:
        write_atomically(path, content)
    except OSError as error:
        raise RunError(
            f"Cannot write the checkpoint {path}: {error.strerror}. Earlier checkpoints are whole. "
            "Make room or restore write access, then resume the run."
        ) from error


def seal(content: bytes) -> bytearray:
    """Set a file's checksum: the SHA-256 of all of it, with the checksum's own digits as zeros."""
    sealed = bytearray(content)
    found = _CHECKSUM.search(content)
    assert found is not None
    digits = slice(*found.span(1))
    sealed[digits] = _BLANK_DIGEST.encode()
    sealed[digits] = hashlib.sha256(sealed).hexdigest().encode()
    return sealed


def read_checkpoint(path: Path) -> Checkpoint:
    """Check and load a file onto the CPU. Nothing in it is run, imported or unpickled."""
    try:
        # One handle and one read, as a live run may prune or replace the file at any moment.
        with path.open("rb") as file:
            header, content = _read_verified(path, file)
    except OSError as error:
        raise UsageError(f"Cannot read the checkpoint {path}: {error.strerror}.") from error
    try:
        metadata = json.loads(header)["__metadata__"]
        if metadata["format"] != FORMAT or (version := int(metadata["version"])) < 1:
            raise ValueError("its format is unknown")
        if version <= VERSION:
            return _parse(metadata, safetensors.torch.load(content))
    except KeyError as error:
        raise DamagedCheckpointError(path, f"it lacks {error}") from error
    except (ValueError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        raise DamagedCheckpointError(path, str(error)) from error
    raise UsageError(
        f"{path} is a version {version} checkpoint, and this puffer-train reads up to version "
        f"{VERSION}. Upgrade puffer-train to use it."
    )


def _read_verified(path: Path, file: BinaryIO) -> tuple[bytes, bytes]:
    """The header and the whole file. Each size is checked before that much is read."""
    size = file.seek(0, 2)
    file.seek(0)
    length = file.read(8)
    header_size = int.from_bytes(length, "little")
    if header_size > min(size - 8, _MAX_HEADER_BYTES):
        raise DamagedCheckpointError(
            path, f"it has {size:,} bytes and claims a header of {header_size:,}"
        )
    header = file.read(header_size)
    found = _CHECKSUM.search(header)
    if found is None:
        raise DamagedCheckpointError(path, "it has no checksum")
    if 2 * size > psutil.virtual_memory().total:
        raise UsageError(f"{path} has {size:,} bytes: too many to load on this machine.")
    digest = hashlib.sha256(
        length + header[: found.start(1)] + _BLANK_DIGEST.encode() + header[found.end(1) :]
    )
    while block := file.read(1 << 20):
        digest.update(block)
    if digest.hexdigest().encode() != found.group(1):
        raise DamagedCheckpointError(path, "its checksum does not match")
    file.seek(0)
    return header, file.read()


def _parse(metadata: dict[str, str], tensors: dict[str, Tensor]) -> Checkpoint:
    values = {entry.name: json.loads(metadata[entry.name]) for entry in _METADATA}
    for entry in _METADATA:
        value = values[entry.name]
        if type(value) is not (get_origin(entry.type) or entry.type):
            raise ValueError(f"its '{entry.name}' has the wrong type")
        if isinstance(value, int | float) and not 0 <= value < 2**63:
            raise ValueError(f"its '{entry.name}' is out of range")
    if name := _first_not_finite(tensors):
        raise ValueError(f"its tensor {name!r} is not finite")
    return Checkpoint(tensors, **values)


def _first_not_finite(tensors: dict[str, Tensor]) -> str | None:
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.numel():
            largest = tensor.abs().max().item()
            if not math.isfinite(largest):
                return name
    return None
