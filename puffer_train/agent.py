"""A trained policy on its own: raw observations in, the environment's own actions out."""

import copy
import threading
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from puffer_train.backend import arrays, cpu
from puffer_train.backend.buffers import Decision, HiddenState, Observed
from puffer_train.backend.devices import own_defaults
from puffer_train.config import Config
from puffer_train.core import lazy_torch
from puffer_train.core.device import CPU
from puffer_train.core.errors import UsageError
from puffer_train.core.spaces import ObservedArrays, SpaceError, Spaces
from puffer_train.engines import fused_cpu
from puffer_train.engines.base import Engine, RngKey
from puffer_train.policy import Code
from puffer_train.policy.weights import Weights
from puffer_train.runs.saved import RunPath, TrainedPolicy, open_run

if TYPE_CHECKING:
    from puffer_train.policy.module import Policy


class StateArray(np.ndarray):
    """A hidden state in a program without torch. Asked for a tensor's method, it imports torch."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(arrays.tensor(np.asarray(self)), name)


class _OneAgent:
    """An engine, with the rows in which it finds and leaves one agent's step."""

    def __init__(self, weights: Weights, rng: RngKey, masked: bool) -> None:
        self.weights, self.by_module = weights, weights.has_module
        layout = replace(weights.layout, masked=masked)
        engine: Engine
        if self.by_module or cpu.unavailable() or fused_cpu.unsupported(weights):
            from puffer_train.engines.torch_engine import TorchEngine

            engine, self.by_module = TorchEngine("reference", weights, None), True
            weights.module.eval()
        else:
            same_numbers = copy.copy(weights)
            same_numbers.layout = layout
            engine = fused_cpu.FusedCpuEngine(same_numbers, None)
        self.engine, self.initial = engine.name, weights.initial_state(1)
        self.observed = Observed.allocate(layout, (1,), CPU)
        self.hidden = HiddenState(self.initial.copy(), np.zeros(1, bool))
        self.decision = Decision.of_sizes(layout.sizes(), CPU, (1,))
        self.act = engine.prepared_act(self.observed, self.hidden, rng, self.decision)


_ACTING = threading.RLock()  # an agent's rows serve one call at a time


class Agent(TrainedPolicy):
    """Acts on the CPU. `seed` keys its sampled actions."""

    def __init__(
        self, policy: "Policy | Weights", spaces: Spaces, config: Config, seed: int = 0
    ) -> None:
        weights = policy if isinstance(policy, Weights) else Weights.of(policy, spaces)
        super().__init__(weights, spaces, config)
        if weights.has_module:
            weights.module.eval()
        self._rng = RngKey(seed, np.zeros(1, np.int64))
        self._prepared: dict[bool, _OneAgent] = {}  # by whether it takes a mask

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prepared": {}}

    @property
    def engine(self) -> str:
        """`fused`, or `reference` if that cannot run the policy, or once `policy` has been used."""
        return self._one(self.weights.layout.masked).engine

    @property
    def observation_space(self) -> Any:
        return self.spaces.observation_space

    @property
    def action_space(self) -> Any:
        return self.spaces.action_space

    def act(
        self, observation: Any, state: Any = None, *, greedy: bool = False, mask: Any = None
    ) -> tuple[Any, Any]:
        """One agent's action and its next state. `state` is None when an episode begins."""
        rows = self._encode(observation, mask)
        with _ACTING, own_defaults():
            one, self._rng.greedy = self._one(rows.masks.size > 0), bool(greedy)
            one.observed.features[0], one.observed.pixels[0], one.observed.masks[0] = rows
            one.hidden.state[:] = one.initial if state is None else _checked(state, one.initial)
            one.act()
            action, state = one.decision.actions[0].copy(), one.hidden.state.copy()
        state = arrays.tensor(state) if lazy_torch.loaded() else state.view(StateArray)
        return self.spaces.decode(action), state

    def _one(self, masked: bool) -> _OneAgent:
        one, weights = self._prepared.get(masked), self.weights
        if one is None or one.weights is not weights or one.by_module != weights.has_module:
            one = self._prepared[masked] = _OneAgent(weights, self._rng, masked)
        return one

    def _encode(self, observation: Any, mask: Any) -> ObservedArrays:
        try:
            rows = self.spaces.encode(observation, mask)
        except SpaceError as error:
            raise UsageError(f"The agent cannot act: {error}") from error
        if not np.isfinite(rows.features).all():
            raise UsageError("The agent cannot act: the observation is not finite.")
        ends = np.cumsum(self.spaces.layout.heads)[:-1]
        if rows.masks.size and not all(part.any() for part in np.split(rows.masks, ends)):
            raise UsageError("The agent cannot act: the mask leaves no legal action.")
        return rows


def _checked(state: Any, initial: np.ndarray) -> np.ndarray:
    advice = "Pass the second value that `act` returned, or None when an episode begins."
    torch = lazy_torch.loaded()
    try:
        given = arrays.on_host(state.float()) if torch and torch.is_tensor(state) else state
        given = np.asarray(given).astype(initial.dtype, casting="same_kind", copy=False)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"The state is no array of numbers. {advice}") from None
    if given.size != initial.size:
        raise UsageError(f"The state has {given.size} numbers, not {initial.size}. {advice}")
    return given.reshape(initial.shape)


def load_agent(
    run: RunPath, *, encoder: Code = None, policy: Code = None, seed: int = 0, best: bool = False
) -> Agent:
    """From a run folder or a checkpoint file. It needs no environment, compiler or GPU."""
    trained = open_run(run, best=best).load_policy(encoder, policy)
    agent = Agent(trained.weights, trained.spaces, trained.config, seed)
    agent.config_file = trained.config_file
    return agent
