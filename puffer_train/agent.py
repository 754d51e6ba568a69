"""A trained policy on its own: raw observations in, the environment's own actions out."""

import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from puffer_train.backend import arrays
from puffer_train.config import Config
from puffer_train.core import lazy_torch
from puffer_train.core.errors import UsageError
from puffer_train.core.spaces import ObservedArrays, SpaceError, Spaces
from puffer_train.core.spaces.values import as_numbers
from puffer_train.engines.base import RngKey
from puffer_train.engines.standalone import Slots, Standalone
from puffer_train.policy import Code
from puffer_train.policy.teams import weights_of_team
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


@dataclass(frozen=True, eq=False)
class Outputs:
    """What the policy makes of one observation. A part that the actions lack is None."""

    logits: np.ndarray | None  # every discrete action's, end to end, whatever the mask says
    probabilities: np.ndarray | None  # laid out alike, and 0 where illegal
    mean: np.ndarray | None  # of each continuous action, in its own units, before it is bounded
    std: np.ndarray | None
    # On the scale of the rewards as the learner saw them. None after a separate critic.
    value: float | None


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
        self._standalone: Standalone | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_standalone": None}

    @property
    def engine(self) -> str:
        """`fused`, or `reference` if that cannot run the policy as it now is."""
        with _ACTING:
            return self._current().engine.name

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
        with _ACTING:
            rows, self._rng.greedy = self._current().one, bool(greedy)
            self._observe(observation, mask, rows.first)
            _set_state(rows, state)
            rows.act()
            return self.spaces.decode(rows.decision.actions[0]), _next_state(rows)

    def act_batch(
        self,
        observations: Any,
        states: Any = None,
        *,
        reset: Any = None,
        greedy: bool = False,
        mask: Any = None,
    ) -> tuple[Any, Any]:
        """`act` under a leading axis. `reset` is true for each agent whose episode begins now."""
        with _ACTING:
            try:
                agents = self.spaces.count_agents(observations)
                begins = None if reset is None else _reset_flags(reset, agents)
            except SpaceError as error:
                raise UsageError(f"The agent cannot act: {error}") from error
            rows, self._rng.greedy = self._current().rows(agents), bool(greedy)
            self._observe(observations, mask, rows.every)
            _set_state(rows, states)
            if begins is not None:
                np.copyto(rows.hidden.state, rows.initial, where=begins[:, None])
            rows.act()
            return self.spaces.decode_batch(rows.decision.actions), _next_state(rows)

    def outputs(
        self, observation: Any, state: Any = None, *, mask: Any = None
    ) -> tuple[Outputs, Any]:
        """What `act` would draw from, and the next state. It uses up no draw."""
        with _ACTING:
            standalone = self._current()
            rows = standalone.one
            self._observe(observation, mask, rows.first)
            _set_state(rows, state)
            row, legal, state = rows.outputs()[0], rows.first.masks.copy(), _next_state(rows)
        layout = self.spaces.layout
        logits = probabilities = mean = std = None
        if layout.heads:
            logits = row[: layout.logits]
            probabilities = _softmaxes(logits, legal, self.spaces)
        if layout.continuous:
            center, radius = self.spaces.center_and_radius
            mean = (center + radius * row[layout.logits : -1]).astype(np.float32)
            std = (radius * np.exp(standalone.log_std)).astype(np.float32)
        value = None if self.config.policy.critic == "separate" else float(row[-1])
        return Outputs(logits, probabilities, mean, std, value), state

    def _current(self) -> Standalone:
        standalone = self._standalone
        if standalone is None or not standalone.snapshot.is_current(self.weights):
            standalone = self._standalone = Standalone(self.weights, self._rng)
        return standalone

    def _observe(self, observation: Any, mask: Any, rows: ObservedArrays) -> None:
        try:
            self.spaces.encode_into(observation, mask, rows)
        except SpaceError as error:
            raise UsageError(f"The agent cannot act: {error}") from error
        # Searching the bytes is several times quicker than `all` on so few.
        if False in (finite := np.isfinite(rows.features)).tobytes():
            raise UsageError(
                f"The agent cannot act: the observation{_whose(finite)} is not finite."
            )
        if False in rows.masks.tobytes():
            has_choice = np.logical_or.reduceat(rows.masks, self.spaces.head_starts, axis=-1)
            if False in has_choice.tobytes():
                raise UsageError(
                    f"The agent cannot act: the mask{_whose(has_choice)} leaves no legal action."
                )


def _whose(sound: np.ndarray) -> str:
    return f" in row {sound.all(1).argmin()}" if sound.ndim > 1 else ""


def _set_state(rows: Slots, state: Any) -> None:
    own = rows.hidden.state
    if state is None:
        own[...] = rows.initial
        return
    advice = "Pass the second value that `act` returned, or None when an episode begins."
    try:
        if not isinstance(state, np.ndarray):
            torch = lazy_torch.loaded()
            if torch and isinstance(state, torch.Tensor):
                state = (state if state.dtype is torch.float32 else state.float()).numpy(force=True)
            else:
                state = np.asarray(state)
        given = state if state.dtype is own.dtype else state.astype(own.dtype, casting="same_kind")
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"The state is no array of numbers. {advice}") from None
    if given.shape != own.shape:
        if len(own) > 1 and (given.size != own.size or len(given) != len(own)):
            raise UsageError(
                f"The states have shape {given.shape}, not {own.shape}. Pass the second value that "
                "`act_batch` returned, with a row for each observation, or None at the start."
            )
        if given.size != own.size:
            raise UsageError(f"The state has {given.size} numbers, not {own.size}. {advice}")
        given = given.reshape(own.shape)
    own[...] = given


def _next_state(rows: Slots) -> Any:
    state, torch = rows.hidden.state.copy(), lazy_torch.loaded()
    return torch.from_numpy(state) if torch else state.view(StateArray)


def _reset_flags(reset: Any, agents: int) -> np.ndarray:
    values = as_numbers(reset, "reset")
    flags = values.astype(bool, copy=False)
    if values.shape not in ((), (agents,), (agents, 1)):
        raise SpaceError(f"reset has shape {values.shape}, but must be ({agents},): a flag a row")
    if flags is not values and (wrong := flags != values).any():
        raise SpaceError(f"reset holds {values[wrong][0]}, but must be true or false for each row")
    return flags.reshape(-1)


def _softmaxes(logits: np.ndarray, legal: np.ndarray, spaces: Spaces) -> np.ndarray:
    starts, sizes = spaces.head_starts, spaces.layout.heads
    logits = np.where(legal, logits, -np.inf)
    weights = np.exp(logits - np.maximum.reduceat(logits, starts).repeat(sizes))
    return weights / np.add.reduceat(weights, starts).repeat(sizes)


def load_agent(
    run: RunPath,
    *,
    encoder: Code = None,
    policy: Code = None,
    seed: int = 0,
    best: bool = False,
    team: str | int | None = None,
) -> Agent:
    """From a run folder or a checkpoint file. It needs no environment, compiler or GPU."""
    trained = open_run(run, best=best).load_policy(encoder, policy)
    weights = weights_of_team(trained.weights, team)
    agent = Agent(weights, weights.spaces, trained.config, seed)
    agent.config_file = trained.config_file
    return agent
