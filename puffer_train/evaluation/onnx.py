"""An agent as one ONNX file: from raw observation, state and mask to greedy action and state."""

import contextlib
import itertools
import logging
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from puffer_train.backend.buffers import Observed
from puffer_train.backend.devices import own_defaults
from puffer_train.core.atomic import write_atomically
from puffer_train.core.errors import UsageError
from puffer_train.core.extras import require
from puffer_train.core.results import Result
from puffer_train.core.spaces.tensors import TensorCodec, torch_dtype
from puffer_train.runs.saved import RunPath, TrainedPolicy, open_run

VERSION = 1  # of the inputs' and outputs' names and meanings
_OPSET = 18
_EXAMPLE_BATCH = 2  # torch would take a batch of 1 for a constant


class _GreedyStep(nn.Module):
    def __init__(self, agent: TrainedPolicy) -> None:
        super().__init__()
        self.policy, self.codec = agent.policy, TensorCodec(agent.spaces)
        self.layout = agent.spaces.layout

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        layout, parts = self.layout, list(inputs)
        mask = parts.pop() if layout.heads else None
        state = parts.pop()
        features, pixels = self.codec.encode(parts)
        seen_mask = mask if mask is not None and layout.masked else features[:, :0].bool()
        head, next_state = self.policy.step(Observed(features, pixels, seen_mask), state)
        columns = []
        if mask is not None:
            logits = torch.where(mask, head[:, : layout.logits], -torch.inf)
            # Neighbouring heads of one size share an ArgMax, so that many heads stay a small graph.
            start = 0
            for size, alike in itertools.groupby(layout.heads):
                count = len(list(alike))
                group = logits[:, start : start + count * size].reshape(-1, count, size)
                columns.append(group.argmax(-1).float())
                start += count * size
        if layout.continuous:
            columns.append(head[:, layout.logits :])
        return (*self.codec.decode(torch.cat(columns, 1)), next_state.clone())


@own_defaults()
def export(agent: TrainedPolicy | RunPath, path: str | os.PathLike[str]) -> Result:
    """Write the model, and return its `path` and the types and shapes of `inputs` and `outputs`."""
    file = Path(path).expanduser()
    if file.suffix.lower() != ".onnx":
        raise UsageError(f"The model's file must end in .onnx, and {file} does not.")
    if not file.parent.is_dir():
        raise UsageError(f"Cannot write {file}: there is no folder {file.parent}.")
    require("onnxscript", extra="onnx", purpose="Exporting to ONNX")
    agent = agent if isinstance(agent, TrainedPolicy) else open_run(agent).load_policy()
    step, inputs = _GreedyStep(agent).eval(), _example_inputs(agent)
    names = [*(_name("action", part.path) for part in agent.spaces.action_parts), "next_state"]
    outputs = dict(zip(names, step(list(inputs.values())), strict=True))
    batch = torch.export.Dim("batch", max=2**31 - 1)  # torch 2.7 refuses one with no bound
    with _without_chatter():
        program = torch.onnx.export(
            step,
            (list(inputs.values()),),
            input_names=list(inputs),
            output_names=names,
            dynamic_shapes=([{0: batch} for _ in inputs],),
            opset_version=_OPSET,
            dynamo=True,
            external_data=False,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:  # they hold stack traces, with this machine's paths
        del node.metadata_props[:]
    model.metadata_props.add(key="puffer_train.version", value=str(VERSION))
    model.metadata_props.add(key="puffer_train.spaces", value=agent.spaces.to_json())
    try:
        write_atomically(file, model.SerializeToString())
    except OSError as error:
        raise UsageError(f"Cannot write {file}: {error.strerror}.") from error
    return Result(path=str(file.absolute()), inputs=_forms(inputs), outputs=_forms(outputs))


def _example_inputs(agent: TrainedPolicy) -> dict[str, Tensor]:
    inputs = {}
    for part in agent.spaces.observation_parts:
        leaf = part.leaf
        example = torch.zeros(_EXAMPLE_BATCH, *leaf.shape, dtype=torch_dtype(leaf.dtype))
        if leaf.use == "index":
            example[:] = torch.from_numpy(leaf.low.copy())
        inputs[_name("observation", part.path)] = example
    inputs["state"] = agent.policy.initial_state(_EXAMPLE_BATCH).clone()
    if agent.spaces.layout.heads:
        inputs["mask"] = torch.ones(_EXAMPLE_BATCH, agent.spaces.layout.logits, dtype=torch.bool)
    return inputs


def _name(root: str, path: tuple[str | int, ...]) -> str:
    return ".".join([root, *map(str, path)])


def _forms(tensors: dict[str, Tensor]) -> dict[str, dict[str, Any]]:
    return {
        name: {"dtype": str(t.dtype).removeprefix("torch."), "shape": ["batch", *t.shape[1:]]}
        for name, t in tensors.items()
    }


@contextlib.contextmanager
def _without_chatter() -> Iterator[None]:
    """The exporter warns of its own internals, and of libraries that it could also have served."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
