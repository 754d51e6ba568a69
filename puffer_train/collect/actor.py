"""The policy as the host sees it: NumPy in and NumPy out, whichever device it is on."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from puffer_train.backend.buffers import Decision, HiddenState, Observed
from puffer_train.backend.graphs import capture
from puffer_train.engines.base import ActingEngine, RngKey
from puffer_train.environments.buffers import StepArrays

# An array, its pinned copy as an array and as a tensor, and its copy on the device.
_Input = tuple[np.ndarray, np.ndarray, Tensor, Tensor]


class Actor:
    """Acts for one group: `buffers` and `state` are its rows.

    With `take_turns`, only those who are acting advance their hidden state.
    """

    def __init__(
        self,
        engine: ActingEngine,
        buffers: StepArrays,
        state: Tensor,
        rng: RngKey,
        first_row: int,
        take_turns: bool,
    ) -> None:
        self.engine, self.buffers, self.take_turns = engine, buffers, take_turns
        self.device, self._staged = state.device, state.device.type != "cpu"
        # A counter of its own, so that an agent's draws do not depend on the number of groups.
        first_agent = rng.first_agent + first_row
        self.rng = replace(rng, step=rng.step.clone(), first_agent=first_agent)
        agents, action_size = buffers.actions.shape
        self.resets = np.ones(agents, bool)

        self._inputs: list[_Input] = []
        self._observed = Observed(*map(self._input, buffers.observed()))
        self._hidden = HiddenState(state, self._input(self.resets))
        self._acting = self._input(buffers.acting) if take_turns else None
        self._step_inputs = len(self._inputs)
        final = self._input(buffers.final_features), self._input(buffers.final_pixels)
        self._final = Observed(*final, torch.ones_like(self._observed.masks))
        self._final_hidden = HiddenState(state, torch.zeros_like(self._hidden.resets))

        # One block, so that it comes back in one transfer.
        self._results = state.new_zeros(agents, action_size + 2)
        self._decision = Decision(self._results[:, :-2], self._results[:, -2], self._results[:, -1])
        self._host_results = self._on_host(self._results)
        results = self._host_results.numpy()
        self.actions, self.logprobs, self.values = results[:, :-2], results[:, -2], results[:, -1]
        self._values = state.new_zeros(agents)
        self._host_values = self._on_host(self._values)
        self._act = engine.prepared_act(self._observed, self._hidden, self.rng, self._decision)
        self._run_step: Callable[[], None] = self._step
        if self.device.type == "cuda" and engine.capturable:
            self._run_step = capture(self._step, [state, self.rng.step])

    def act(self) -> None:
        """Fill `actions`, `logprobs` and `values`, and hand the actions to the environments."""
        if self._staged:
            _stage(self._inputs[: self._step_inputs])
            self._run_step()
            self._wait()
        else:
            self._step()
        self.buffers.actions[:] = self.actions

    def current_values(self) -> np.ndarray:
        """Of the observations that `act` would answer. Good until the next call."""
        return self._value(self._inputs[: self._step_inputs], self._observed, self._hidden)

    def final_values(self) -> np.ndarray:
        """Of the final observations, seen with the hidden state of the episodes that they end."""
        return self._value(self._inputs[self._step_inputs :], self._final, self._final_hidden)

    def _step(self) -> None:
        _upload(self._inputs[: self._step_inputs])
        state = self._hidden.state
        before = state.clone() if self.take_turns else state
        self._act()
        if self._acting is not None:
            state.copy_(torch.where(self._acting[:, None], state, before))
        if self._staged:
            self._host_results.copy_(self._results, non_blocking=True)

    def _value(self, inputs: list[_Input], observed: Observed, hidden: HiddenState) -> np.ndarray:
        _stage(inputs)
        _upload(inputs)
        self.engine.value(observed, hidden, self._values)
        if self._staged:
            self._host_values.copy_(self._values)
        return self._host_values.numpy()

    def _input(self, array: np.ndarray) -> Tensor:
        """The tensor in which the engine finds this array: itself, on the CPU."""
        tensor = torch.from_numpy(array)
        if not self._staged:
            return tensor
        on_device = tensor.to(self.device)
        if array.size:
            pinned = self._on_host(on_device)
            self._inputs.append((array, pinned.numpy(), pinned, on_device))
        return on_device

    def _on_host(self, tensor: Tensor) -> Tensor:
        host = tensor.cpu()
        return host.pin_memory() if tensor.is_cuda else host

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


def _stage(inputs: list[_Input]) -> None:
    for array, pinned, _, _ in inputs:
        pinned[...] = array


def _upload(inputs: list[_Input]) -> None:
    for _, _, pinned, on_device in inputs:
        on_device.copy_(pinned, non_blocking=True)
