import errno
import hashlib
import json
import os
import random
import re
import tempfile
import tracemalloc
from pathlib import Path

import pytest
import safetensors.torch
import torch
from small_runs import differing, train

import puffer_train as pt
from puffer_train.runs.checkpoint import (
    Checkpoint,
    DamagedCheckpointError,
    read_checkpoint,
    seal,
    write_checkpoint,
)


def example(rng):
    tensors = {}
    for index in range(rng.randrange(5)):
        shape = [rng.randrange(4) for _ in range(rng.randrange(4))]
        dtype = rng.choice([torch.float32, torch.float64, torch.int64, torch.uint8, torch.bool])
        numbers = [rng.random() * 99 for _ in range(torch.Size(shape).numel())]
        tensors[f"policy.{index}"] = torch.tensor(numbers).reshape(shape).to(dtype)
    text = rng.choice(["é\x1b[1m", '{"checksum":"sha256:' + "0" * 64 + '"}', "\\", ""])
    return Checkpoint(tensors, rng.getrandbits(62), rng.random(), {"env.x": text}, {}, text)


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "step-1.safetensors"
    write_checkpoint(path, Checkpoint({"policy.w": torch.arange(4.0)}, 1, 0.5, {}, {}, "game"))
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    summary = train(tmp_path_factory.mktemp("run"), 1)
    with open(summary.checkpoint, "rb") as file:  # noqa: PTH123
        return file.read()


def rewritten(content, change):
    """The file with its header changed, under a checksum that matches."""
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    change(header)
    text = json.dumps(header, separators=(",", ":")).encode()
    with tempfile.NamedTemporaryFile() as file:
        path = Path(file.name)
        path.write_bytes(len(text).to_bytes(8, "little") + text + content[end:])
        seal(path)
        return path.read_bytes()


@pytest.mark.parametrize("seed", range(20))
def test_what_is_written_is_read_back(tmp_path, seed):
    written = example(random.Random(seed))
    write_checkpoint(tmp_path / "file", written)
    read = read_checkpoint(tmp_path / "file")
    assert not differing(read.tensors, written.tensors)
    assert vars(read) | {"tensors": None} == vars(written) | {"tensors": None}


def test_the_file_is_plain_safetensors_with_the_documented_checksum(file):
    assert safetensors.torch.load_file(file)["policy.w"].tolist() == [0, 1, 2, 3]
    with safetensors.safe_open(file, "pt") as opened:
        digits = opened.metadata()["checksum"].removeprefix("sha256:")
    blanked = file.read_bytes().replace(digits.encode(), b"0" * 64)
    assert hashlib.sha256(blanked).hexdigest() == digits


def test_any_flipped_bit_is_named_as_damage(file):
    content = file.read_bytes()
    with file.open("r+b", buffering=0) as handle:
        for bit in range(8 * len(content)):
            flipped = bytearray(content)
            flipped[bit // 8] ^= 1 << bit % 8
            handle.seek(0)
            handle.write(flipped)
            with pytest.raises(DamagedCheckpointError):
                read_checkpoint(file)


def test_a_file_cut_short_anywhere_is_named_as_damaged(file):
    for size in reversed(range(file.stat().st_size)):
        os.truncate(file, size)
        with pytest.raises(DamagedCheckpointError, match=r"step-1\.safetensors is damaged"):
            read_checkpoint(file)


def test_a_newer_version_is_refused_with_both_versions(file):
    file.write_bytes(rewritten(file.read_bytes(), lambda h: h["__metadata__"].update(version="7")))
    with pytest.raises(pt.UsageError, match=r"version 7 .* version 1") as caught:
        read_checkpoint(file)
    assert not isinstance(caught.value, DamagedCheckpointError)


def edit_json(key, **changes):
    def change(header):
        metadata = header["__metadata__"]
        metadata[key] = json.dumps(json.loads(metadata[key]) | changes)

    return change


def huge_spaces(header):
    metadata = header["__metadata__"]
    metadata["spaces"] = re.sub(r'"shape": \[\d+\]', '"shape": [100000000]', metadata["spaces"])


@pytest.mark.parametrize(
    "change",
    [
        lambda h: h["policy.network.encoder.weight"].update(shape=[2**40, 2**20]),
        lambda h: h["policy.network.encoder.weight"].update(data_offsets=[0, 2**60]),
        edit_json("config", **{"policy.hidden_size": 65_536, "policy.num_layers": 256}),
        huge_spaces,
        lambda h: h["__metadata__"].update(config="[" * 100_000),
        None,
    ],
)
def test_absurd_sizes_are_refused_in_little_memory(tmp_path, trained, change):
    path = tmp_path / "absurd.safetensors"
    absurd_length = (2**62).to_bytes(8, "little") + trained[8:]
    path.write_bytes(rewritten(trained, change) if change else absurd_length)
    load_agent = pt.load_agent
    tracemalloc.start()
    try:
        with pytest.raises(DamagedCheckpointError):
            load_agent(path)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def mutate(value, rng):
    """Replace or drop one entry, at any depth of a JSON value."""
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.15:
            del value[key]
        else:
            value[key] = mutate(value[key], rng)
        return value
    return rng.choice([None, True, -1, 0, 7, 2**70, 0.5, float("nan"), "", "x.y", [], [3], {}])


def test_a_sealed_file_of_nonsense_loads_or_is_refused_with_a_message(tmp_path, trained):
    rng, path, refused = random.Random(0), tmp_path / "odd.safetensors", 0

    def change(header):
        metadata = header["__metadata__"]
        key = rng.choice(
            ["config", "spaces", "spaces", *sorted(set(metadata) - {"checksum", "format"})]
        )
        if rng.random() < 0.15:
            name = rng.choice(sorted(set(header) - {"__metadata__"}))
            header[name] = mutate(header[name], rng)
        else:
            metadata[key] = json.dumps(mutate(json.loads(metadata[key]), rng))

    for _ in range(int(os.environ.get("PUFFER_TEST_ROUNDS", 200))):
        path.write_bytes(rewritten(trained, change))
        try:
            pt.load_agent(path)
        except pt.UsageError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("number", [float("nan"), float("inf")])
def test_weights_that_are_not_finite_are_never_saved(tmp_path, number):
    diverged = Checkpoint({"policy.w": torch.tensor([1.0, number])}, 1, 0.5, {}, {}, "game")
    with pytest.raises(pt.RunError, match=r"policy\.w is not finite"):
        write_checkpoint(tmp_path / "file", diverged)
    assert not list(tmp_path.iterdir())


def test_a_failed_write_leaves_the_old_file_and_nothing_else(file, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(pt.RunError, match="No space left"):
        write_checkpoint(file, example(random.Random(0)))
    assert read_checkpoint(file).step == 1
    assert list(file.parent.iterdir()) == [file]
