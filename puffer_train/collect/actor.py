"""The policy as the host sees it: NumPy in and NumPy out, whichever device it is on."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from puffer_train.backend import arrays, cuda, devices
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Decision, HiddenState, Observed
from puffer_train.backend.graphs import Replayed, preserving
from puffer_train.engines.base import ActingEngine, RngKey
from puffer_train.environments.buffers import StepArrays

# An array, its copy in pinned memory, and its copy on the device.
_Input = tuple[np.ndarray, np.ndarray, Array]


class Actor:
    """Acts for one group: `buffers` and `state` are its rows.

    With `take_turns`, only those who are acting advance their hidden state.
    """

    def __init__(
        self,
        engine: ActingEngine,
        buffers: StepArrays,
        state: Array,
        rng: RngKey,
        first_row: int,
        take_turns: bool,
    ) -> None:
        self.engine, self.buffers, self.take_turns = engine, buffers, take_turns
        self.device = device = arrays.device_of(state)
        self._staged = device.type != "cpu"
        # A counter of its own, so that an agent's draws do not depend on the number of groups.
        first_agent = rng.first_agent + first_row
        self.rng = replace(rng, step=arrays.clone(rng.step), first_agent=first_agent)
        agents, action_size = buffers.actions.shape
        self.resets = np.ones(agents, bool)

        self._inputs: list[_Input] = []
        self._observed = Observed(*map(self._input, buffers.observed()))
        self._hidden = HiddenState(state, self._input(self.resets))
        self._acting = self._input(buffers.acting if take_turns else buffers.acting[:0])
        self._before = arrays.clone(state) if take_turns else None
        self._step_inputs = len(self._inputs)
        final = self._input(buffers.final_features), self._input(buffers.final_pixels)
        self._final = Observed(*final, arrays.full(buffers.masks.shape, "bool", device, True))
        self._final_hidden = HiddenState(state, arrays.full((agents,), "bool", device))

        # One block, so that it comes back in one transfer.
        self._results = arrays.full((agents, action_size + 2), "float32", device)
        self._decision = Decision(self._results[:, :-2], self._results[:, -2], self._results[:, -1])
        self._host_results = results = arrays.staging_for(self._results)
        self.actions, self.logprobs, self.values = results[:, :-2], results[:, -2], results[:, -1]
        self._values = arrays.full((agents,), "float32", device)
        self._host_values = arrays.staging_for(self._values)
        self._act = engine.prepared_act(self._observed, self._hidden, self.rng, self._decision)
        self.graph, self._current_graph, self._final_graph = (
            Replayed(device, engine.capturable, uses_torch=engine.uses_torch) for _ in range(3)
        )

    def warm_up(self) -> None:
        if self.graph.enabled:
            with preserving([self._hidden.state, self.rng.step]):
                self.graph.capture(self.step)

    def act(self, meanwhile: Callable[[], None] | None = None) -> None:
        """Fill `actions`, `logprobs` and `values`, and hand the actions to the environments.

        `meanwhile` is called before the host waits for a GPU.
        """
        if self._staged:
            _stage(self._inputs[: self._step_inputs])
            self.graph.run(self.step)
        else:
            self.step()
        if meanwhile:
            meanwhile()
        if self._staged:
            devices.synchronize(self.device, stream_only=True)
        self.buffers.actions[:] = self.actions

    def current_values(self) -> np.ndarray:
        """Of the observations that `act` would answer. Good until the next call."""
        inputs = self._inputs[: self._step_inputs]
        return self._value(self._current_graph, inputs, self._observed, self._hidden)

    def final_values(self) -> np.ndarray:
        """Of the final observations, seen with the hidden state of the episodes that they end."""
        inputs = self._inputs[self._step_inputs :]
        return self._value(self._final_graph, inputs, self._final, self._final_hidden)

    def step(self) -> None:
        """The device's part of `act`."""
        _upload(self._inputs[: self._step_inputs])
        state = self._hidden.state
        if self.take_turns:
            arrays.copy(self._before, state)
        self._act()
        if self.take_turns and cuda.serves(self.device):
            arrays.copy_rows(self._before, state, self.device, only=self._acting)
            arrays.copy(state, self._before)
        elif self.take_turns:
            state[...] = arrays.namespace(state).where(self._acting[:, None], state, self._before)
        if self._staged:
            arrays.copy(self._host_results, self._results, wait=False)

    def _value(
        self, graph: Replayed, inputs: list[_Input], observed: Observed, hidden: HiddenState
    ) -> np.ndarray:
        def work() -> None:
            _upload(inputs)
            self.engine.value(observed, hidden, self._values)
            if self._staged:
                arrays.copy(self._host_values, self._values, wait=False)

        _stage(inputs)
        graph.run(work)
        devices.synchronize(self.device, stream_only=True)
        return self._host_values

    def _input(self, array: np.ndarray) -> Array:
        """Where the engine finds this array: in itself, on the CPU."""
        if not self._staged:
            return array
        on_device = arrays.placed(array, self.device)
        if array.size:
            self._inputs.append((array, arrays.staging_for(on_device), on_device))
        return on_device


def _stage(inputs: list[_Input]) -> None:
    for array, pinned, _ in inputs:
        pinned[...] = array


def _upload(inputs: list[_Input]) -> None:
    for _, pinned, on_device in inputs:
        arrays.copy(on_device, pinned, wait=False)
