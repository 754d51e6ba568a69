"""An agent as one ONNX file: from raw observation, state and mask to greedy action and state."""

import contextlib
import itertools
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from puffer_train.backend.buffers import Observed
from puffer_train.backend.devices import own_defaults
from puffer_train.core.spaces.description import dotted
from puffer_train.core.spaces.tensors import TensorCodec, torch_dtype
from puffer_train.runs.saved import TrainedPolicy

VERSION = 1  # of the inputs' and outputs' names and meanings
_OPSET = 18
_EXAMPLE_BATCH = 2  # torch would take a batch of 1 for a constant


class _GreedyStep(nn.Module):
    def __init__(self, agent: TrainedPolicy, with_outputs: bool) -> None:
        super().__init__()
        self.policy, self.codec = agent.policy, TensorCodec(agent.spaces)
        self.layout = layout = agent.spaces.layout
        self.center, self.radius = torch.tensor(agent.spaces.center_and_radius).float()
        present = {"logits": layout.heads, "mean": layout.continuous, "std": layout.continuous}
        present["value"] = agent.config.policy.critic != "separate"
        self.extras = [*filter(present.get, present)] if with_outputs else []

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        layout, parts = self.layout, list(inputs)
        mask = parts.pop() if layout.heads else None
        state = parts.pop()
        features, pixels = self.codec.encode(parts)
        seen_mask = mask if mask is not None and layout.masked else features[:, :0].bool()
        observed = Observed(features, pixels, seen_mask)[:, None]
        resets = torch.zeros(state.shape[0], 1, dtype=torch.bool)
        heads, values, next_state = self.policy(observed, state, resets)
        head = heads[:, 0]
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
        extras = {"logits": head[:, : layout.logits], "value": values[:, 0]}
        if self.policy.log_std is not None:
            columns.append(means := head[:, layout.logits :])
            extras["mean"] = self.center + self.radius * means
            extras["std"] = (self.radius * self.policy.log_std.exp()).expand_as(means)
        actions = self.codec.decode(torch.cat(columns, 1))
        return (*actions, next_state.clone(), *(extras[name].clone() for name in self.extras))


@own_defaults()
def model(agent: TrainedPolicy, with_outputs: bool) -> tuple[bytes, dict[str, Any]]:
    """The file's content, and the types and shapes of its `inputs` and `outputs`."""
    step, inputs = _GreedyStep(agent, with_outputs).eval(), _example_inputs(agent)
    actions = [dotted("action", part.path) for part in agent.spaces.action_parts]
    names = [*actions, "next_state", *step.extras]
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
    for inner in (value for node in program.model.graph for value in node.outputs):
        if inner.name in names and not inner.is_graph_output():  # such as a norm's `mean`
            inner.name = f"inner.{inner.name}"
    proto = program.model_proto
    for node in proto.graph.node:  # they hold stack traces, with this machine's paths
        del node.metadata_props[:]
    proto.metadata_props.add(key="puffer_train.version", value=str(VERSION))
    proto.metadata_props.add(key="puffer_train.spaces", value=agent.spaces.to_json())
    return proto.SerializeToString(), {"inputs": _forms(inputs), "outputs": _forms(outputs)}


def _example_inputs(agent: TrainedPolicy) -> dict[str, Tensor]:
    inputs = {}
    for part in agent.spaces.observation_parts:
        leaf = part.leaf
        example = torch.zeros(_EXAMPLE_BATCH, *leaf.shape, dtype=torch_dtype(leaf.dtype))
        if leaf.use == "index":
            example[:] = torch.from_numpy(leaf.low.copy())
        inputs[dotted("observation", part.path)] = example
    inputs["state"] = agent.policy.initial_state(_EXAMPLE_BATCH).clone()
    if agent.spaces.layout.heads:
        inputs["mask"] = torch.ones(_EXAMPLE_BATCH, agent.spaces.layout.logits, dtype=torch.bool)
    return inputs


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
