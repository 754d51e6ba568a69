"""The checkpoint file: safetensors, with a version and a checksum (docs/checkpoints.md)."""

import contextlib
import hashlib
import json
import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, BinaryIO, get_origin

import numpy as np
import safetensors
import safetensors.numpy

from puffer_train.backend import arrays, memory
from puffer_train.backend.arrays import Array
from puffer_train.core.atomic import replacing
from puffer_train.core.errors import RunError, UsageError

FORMAT = "puffer-train"
VERSION = 1

_MAX_HEADER_BYTES = 16 << 20
_NUMPY_TYPES = {  # by their names in a file
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    "uint8": "U8",
    "bool": "BOOL",
}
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

    tensors: dict[str, Array]
    step: int
    seconds: float  # of training, before any resume too
    config: dict[str, Any]  # the settings in force, by flat key
    spaces: dict[str, Any]
    environment: str  # its name, for messages alone
    state_layout: str = ""  # a hash of a native game's state; empty for a Python environment
    changes: dict[str, Any] = field(default_factory=dict)  # what `Trainer.set` changed
    own_code: list[str] = field(default_factory=list)  # "encoder", "factory": needed to rebuild
    metrics: dict[str, Any] = field(default_factory=dict)  # the latest value of each
    # A file may lack these, and a reader may ignore them.
    typed: dict[str, Any] = field(default_factory=dict)  # see `typed_values`
    remarks: list[str] = field(default_factory=list)  # why its config alone does not repeat the run
    kept: bool = False  # the user asked for it, so it is never pruned
    teams: list[Any] = field(default_factory=list)  # where each has a policy: name, seats, spaces

    def copy(self) -> "Checkpoint":
        """On the host, and sharing nothing with a run that goes on."""
        return deepcopy(replace(self, tensors={k: _on_cpu(x) for k, x in self.tensors.items()}))

    def section(self, name: str) -> dict[str, Array]:
        """The tensors called `name`.*, without that prefix."""
        prefix = f"{name}."
        return {k.removeprefix(prefix): v for k, v in self.tensors.items() if k.startswith(prefix)}


_METADATA = [entry for entry in fields(Checkpoint) if entry.name != "tensors"]
_OPTIONAL = {"typed": "{}", "remarks": "[]", "kept": "false", "teams": "[]"}


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    tensors = {name: _on_cpu(array) for name, array in checkpoint.tensors.items()}
    if spoilt := _first_not_finite(tensors):
        raise RunError(
            f"No checkpoint was saved at step {checkpoint.step:,}: {spoilt} is not finite."
        )
    metadata = {entry.name: json.dumps(getattr(checkpoint, entry.name)) for entry in _METADATA}
    metadata |= {"format": FORMAT, "version": str(VERSION), "checksum": f"sha256:{_BLANK_DIGEST}"}
    try:
        with replacing(path) as partial:
            _save_file(tensors, partial, metadata)
            seal(partial)
    except (OSError, safetensors.SafetensorError) as error:
        cause = str(getattr(error, "strerror", error))
        raise RunError(
            f"Cannot write the checkpoint {path}: {cause}. Earlier checkpoints are whole. "
            "Make room or restore write access, then resume the run."
        ) from error


def _on_cpu(array: Array) -> Array:
    """Contiguous, and not copied if it need not be, as it may be huge."""
    if arrays.dtype_name(array) not in _NUMPY_TYPES:
        return array.detach().cpu().contiguous()
    return np.asarray(arrays.on_host(array), order="C")


def _save_file(tensors: dict[str, Array], path: Path, metadata: dict[str, str]) -> None:
    if not any(map(arrays.is_tensor, tensors.values())):
        return safetensors.numpy.save_file(tensors, path, metadata)
    from safetensors.torch import save_file

    # It refuses tensors that share memory.
    return save_file({k: arrays.tensor(x).clone() for k, x in tensors.items()}, path, metadata)


def _load(header: dict[str, Any], content: bytes) -> dict[str, Array]:
    """NumPy arrays, but for the types that only torch has, which the user's modules may hold."""
    kinds = {entry["dtype"] for name, entry in header.items() if name != "__metadata__"}
    if kinds <= {*_NUMPY_TYPES.values()}:
        return safetensors.numpy.load(content)
    from safetensors.torch import load

    return {name: _on_cpu(tensor) for name, tensor in load(content).items()}


def seal(path: Path) -> None:
    """Set a file's checksum: the SHA-256 of all of it, with the checksum's own digits as zeros."""
    with path.open("r+b") as file:
        found = _CHECKSUM.search(file.read(_MAX_HEADER_BYTES))
        assert found is not None
        file.seek(found.start(1))
        file.write(_BLANK_DIGEST.encode())
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        file.seek(found.start(1))
        file.write(digest.encode())


def is_kept(path: Path) -> bool:
    with (
        contextlib.suppress(OSError, safetensors.SafetensorError),
        safetensors.safe_open(path, "numpy") as file,
    ):
        return (file.metadata() or {}).get("kept") == "true"
    return False


def read_checkpoint(path: Path) -> Checkpoint:
    """Check and load a file onto the CPU. Nothing in it is run, imported or unpickled."""
    try:
        # One handle and one read, as a live run may prune or replace the file at any moment.
        with path.open("rb") as file:
            header, content = _read_verified(path, file)
    except OSError as error:
        raise UsageError(f"Cannot read the checkpoint {path}: {error.strerror}.") from error
    try:
        entries = json.loads(header)
        metadata = entries["__metadata__"]
        if metadata["format"] != FORMAT or (version := int(metadata["version"])) < 1:
            raise ValueError("its format is unknown")
        if version <= VERSION:
            return _parse(_OPTIONAL | metadata, _load(entries, content))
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
    if not memory.could_hold(2 * size):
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


def _parse(metadata: dict[str, str], tensors: dict[str, Array]) -> Checkpoint:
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


def _first_not_finite(tensors: dict[str, Array]) -> str | None:
    for name, tensor in tensors.items():
        if not arrays.namespace(tensor).isfinite(tensor).all():
            return name
    return None


def storable(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values as JSON can hold them, without the [env] values that are other Python objects."""
    stored = {}
    for key, value in values.items():
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            stored[key] = json.loads(json.dumps(value, default=_as_list))
    return stored


def typed_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """The containers among `storable` values again, with the types that JSON would lose."""
    containers = (
        key for key, stored in storable(values).items() if isinstance(stored, list | dict)
    )
    return {key: _tagged(values[key]) for key in containers}


def untagged(data: Any) -> Any:
    """One of `typed_values` as it was."""
    if not isinstance(data, list):
        return data
    kind, content = data
    if kind in ("list", "tuple", "dict"):
        return {"list": list, "tuple": tuple, "dict": dict}[kind](map(untagged, content))
    if np.dtype(kind).kind not in "biuf":
        raise ValueError(f"{kind} is no type of number")
    return np.array(content, kind)


def _tagged(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biuf":
        return [value.dtype.name, value.tolist()]
    if isinstance(value, np.ndarray | np.generic):
        return _tagged(value.tolist())
    if isinstance(value, dict):
        return ["dict", [_tagged(item) for item in value.items()]]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", [_tagged(item) for item in value]]
    return value


def _as_list(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"JSON cannot hold a {type(value).__name__}")
    return value.tolist()
