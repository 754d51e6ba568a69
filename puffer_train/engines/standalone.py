"""A policy's step outside a run: on the CPU, by the fused engine wherever that can stand in."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from puffer_train.backend import arrays, cpu
from puffer_train.backend.buffers import Decision, HiddenState, Observed
from puffer_train.backend.devices import own_defaults
from puffer_train.core.device import CPU
from puffer_train.core.spaces import ObservedArrays
from puffer_train.engines import fused_cpu
from puffer_train.engines.base import Engine, RngKey
from puffer_train.policy.initial import Scaling, plain_shapes
from puffer_train.policy.snapshot import SCALING, Snapshot
from puffer_train.policy.weights import Weights


class Slots:
    """Where an engine finds and leaves the step of a number of agents."""

    @own_defaults()
    def __init__(self, owner: "Standalone", agents: int) -> None:
        self.agents, self._weights = agents, owner.weights
        self.observed = Observed.allocate(owner.layout, (agents,), CPU)
        self.hidden = HiddenState(self._weights.initial_state(agents), np.zeros(agents, bool))
        self.decision = Decision.of_sizes(owner.layout.sizes(), CPU, (agents,))
        self.every = ObservedArrays(*vars(self.observed).values())
        self.first = ObservedArrays(*(array[0] for array in self.every))
        engine = owner.engine
        self.act = engine.prepared_act(self.observed, self.hidden, owner.rng, self.decision)
        # Each agent's logits, means and value. It advances the hidden state, and draws nothing.
        self.outputs: Callable[[], np.ndarray]
        if isinstance(engine, fused_cpu.FusedCpuEngine):
            self.outputs = engine.prepared_outputs(self.observed, self.hidden)
        else:
            self.act = own_defaults()(self.act)
            self.outputs = partial(_module_outputs, owner.weights, self.observed, self.hidden)

    @property
    def initial(self) -> np.ndarray | float:
        """The state in which an episode begins. A policy of the user's may have learned it."""
        if not self._weights.own_code:
            return 0.0
        with own_defaults():
            state: np.ndarray = self._weights.initial_state(self.agents)
        return state


def _module_outputs(weights: Weights, observed: Observed, hidden: HiddenState) -> np.ndarray:
    import torch

    observed, hidden = observed.tensors()[:, None], hidden.tensors()
    with own_defaults(), torch.no_grad():
        head, value, state = weights.module(observed, hidden.state, hidden.resets[:, None])
        outputs = torch.cat([head[:, 0], value], 1).float().numpy()
        hidden.state.copy_(state)
    return outputs


class Standalone:
    """It serves for as long as its `snapshot` is current, and one call at a time."""

    def __init__(self, weights: Weights, rng: RngKey) -> None:
        self.weights, self.rng, self.snapshot = weights, rng, Snapshot(weights)
        # Any agent obeys a mask, even one that trained without.
        self.layout = replace(weights.layout, masked=bool(weights.layout.heads))
        self.engine = self._fused() or self._reference()
        self.one = self._batch = Slots(self, 1)

    def rows(self, agents: int) -> Slots:
        if self._batch.agents != agents:
            self._batch = Slots(self, agents)
        return self._batch

    @property
    def log_std(self) -> np.ndarray:
        if self.snapshot.obstacle:
            return arrays.on_host(self.weights.module.log_std)
        return self.snapshot.numbers["log_std"]

    def _fused(self) -> Engine | None:
        """On a copy of the numbers, as the engine lays each matrix out in its own way."""
        weights, numbers = self.weights, self.snapshot.numbers
        if self.snapshot.obstacle or not weights.is_plain or cpu.unavailable():
            return None
        scaling = Scaling(**dict.fromkeys(Scaling.table))
        for name in SCALING:
            setattr(scaling, name, numbers[f"scaler.{name}"])
        own = Weights(weights.spaces, weights.config, scaling, None)
        if fused_cpu.unsupported(own):
            return None
        names = plain_shapes(self.layout, weights.config)
        own.layout, own.parameters = (
            self.layout,
            np.concatenate([numbers[n].ravel() for n in names]),
        )
        return fused_cpu.FusedCpuEngine(own, None)

    def _reference(self) -> Engine:
        from puffer_train.engines.torch_engine import TorchEngine

        if not self.weights.has_module:
            self.weights.module.eval()
            self.snapshot = Snapshot(self.weights)
        return TorchEngine("reference", self.weights, None)
