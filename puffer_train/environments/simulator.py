"""Batched simulators that take and return torch tensors. No step waits for the device."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from puffer_train.backend.buffers import Observed, Rollout
from puffer_train.core.environment import TOTALS, Collector, EnvOptions, Traits
from puffer_train.core.errors import RunError
from puffer_train.core.spaces import SpaceError
from puffer_train.core.spaces.description import assemble, pick, spell
from puffer_train.core.spaces.observations import MASK_KEY
from puffer_train.core.spaces.tensors import TensorCodec
from puffer_train.engines.base import Engine, HiddenState, RngKey
from puffer_train.environments.adapters.base import MASK_METHOD, checked_step, mask_in, metrics_in
from puffer_train.environments.adapters.gym import (
    DISABLED,
    NEXT_STEP,
    SAME_STEP,
    autoreset_mode,
    final_observation,
)
from puffer_train.environments.host import EnvDescription
from puffer_train.environments.hosted import HostedEnvironment
from puffer_train.environments.pool import LocalLink, Pool
from puffer_train.environments.shard import (
    FAULT_ADVICE,
    FAULT_METRIC,
    RAISED,
    users_traceback,
)
from puffer_train.environments.wrappers import find_attribute

_FAULTS = ("the observation is not finite", "the reward is not finite", "the mask allows no action")


class Simulator(HostedEnvironment):
    def __init__(self, pool: Pool, description: EnvDescription, env_options: EnvOptions) -> None:
        agents, device = description.agents, env_options.device
        super().__init__(pool, description, agents, env_options, device)
        link = pool.links[0]
        assert isinstance(link, LocalLink)
        self.whereabouts, adapter = link.whereabouts, link.host.adapters[0]
        self.env, self.device, self.limit = adapter.env, device, env_options.max_episode_steps
        self.mode = autoreset_mode(self.env)
        self.codec = TensorCodec(self.spaces).to(device)
        self._mask_method = find_attribute(self.env, MASK_METHOD)
        self._first: Any = adapter.first  # type: ignore[attr-defined]
        self._own_device = pick(self._first[0], self.spaces.observation_parts[0].path).device

    @property
    def traits(self) -> Traits:
        """Its own time limit is not looked for, as its episodes' lengths stay on the device."""
        return Traits(time_limit=self.limit)

    def collector(self, engine: Engine, rng: RngKey, state: Tensor, horizon: int) -> Collector:
        return SimulatorCollector(self, engine, rng, state, horizon)

    def reset(self) -> Observed:
        first, self._first = self._first or self.env.reset(), None
        return self.observe(*first)

    def step(self, actions: Tensor) -> Any:
        parts = (part.to(self._own_device) for part in self.codec.decode(actions))
        return checked_step(self.env.step(assemble(self.spaces.action, parts)))

    def column(self, values: Any, dtype: torch.dtype) -> Tensor:
        return torch.as_tensor(values).to(self.device, dtype).reshape(self.num_agents)

    def observe(self, observation: Any, info: Any) -> Observed:
        layout, parts = self.spaces.layout, []
        for part in self.spaces.observation_parts:
            values = torch.as_tensor(pick(observation, part.path), device=self.device)
            if values.numel() != self.num_agents * part.leaf.size:
                raise SpaceError(
                    f"{spell('observation', part.path)} has shape {tuple(values.shape)}, but "
                    f"{self.num_agents} environments declare {part.leaf.shape} each"
                )
            parts.append(values)
        mask = mask_in(info)
        if mask is None and self.spaces.mask_in_observation:
            mask = observation[MASK_KEY]
        elif mask is None and self._mask_method is not None:
            mask = self._mask_method()
        shape = (self.num_agents, layout.logits if layout.masked else 0)
        if mask is None or not layout.heads:
            mask = torch.ones(shape, dtype=torch.bool, device=self.device)
        mask = torch.as_tensor(mask, device=self.device)
        if mask.numel() != shape[0] * shape[1]:
            raise SpaceError(
                f"the action mask has shape {tuple(mask.shape)} in place of {shape}: one flag for "
                "each choice of each discrete action, from reset() as from step()"
            )
        return Observed(*self.codec.encode(parts), mask.reshape(shape) != 0)


class SimulatorCollector:
    def __init__(
        self, simulator: Simulator, engine: Engine, rng: RngKey, state: Tensor, horizon: int
    ) -> None:
        self.simulator, self.engine, self.rng = simulator, engine, rng
        agents, device = simulator.num_agents, simulator.device
        self.rollout = Rollout.allocate(
            simulator.spaces.layout, agents, horizon, state.shape[1], device
        )
        self._never = torch.zeros(agents, dtype=torch.bool, device=device)
        self.hidden = HiddenState(state, ~self._never)
        self._values = torch.zeros(agents, device=device)
        self._finished = torch.zeros(agents, device=device)
        self._faults = torch.zeros(
            horizon + 1, len(_FAULTS), agents, dtype=torch.bool, device=device
        )
        self._unseen = self._never.clone()  # who has met a time limit with no final observation
        self._steps, self._under_way = 0, False

    def state_tensors(self) -> dict[str, Tensor]:
        return {"step": self.rng.step}

    def collect(self) -> Rollout:
        simulator, rollout = self.simulator, self.rollout
        self._faults.zero_()
        first_step = self._steps
        try:
            with torch.no_grad():
                self._play()
        except SpaceError as error:
            raise RunError(f"{simulator.name} at step {self._steps}: {error}.") from None
        except RAISED as error:
            place = f"{simulator.name} at step {self._steps}"
            raise RunError(f"{place} raised an exception:\n{users_traceback(error)}") from error
        finally:
            simulator.pool.watchdog.end()
        for step, fault, agent in self._faults.nonzero()[:1].tolist():
            message = (
                f"{simulator.name} (agent {agent}) at step {first_step + step}: {_FAULTS[fault]}."
            )
            if not simulator.survives_faults:
                raise RunError(f"{message} {FAULT_ADVICE}")
            simulator.note_fault(message)
        if self._unseen.any():
            simulator.note_missing_final_observation()
        return rollout

    def _play(self) -> None:
        rollout = self.rollout
        if not self._under_way:
            self.observed = self.simulator.reset()
            self.acting = ~self._screen(self.observed, 0, ~self._never)
            self.hidden.resets.fill_(True)
            self._returns = torch.zeros_like(self._values, dtype=torch.float64)
            self._lengths = torch.zeros_like(self._returns)
        self._under_way = False
        rollout.initial_state.copy_(self.hidden.state)
        for step in range(rollout.horizon):
            self._steps += 1
            self.simulator.pool.watchdog.begin(self._steps, self.simulator.whereabouts)
            self._step(step)
        self.engine.value(self.observed, self.hidden, self._values)
        following = torch.cat([rollout.values[:, 1:], self._values[:, None]], 1)
        rollout.next_values.copy_(torch.where(rollout.ended, rollout.next_values, following))
        for numbers in (rollout.values, rollout.next_values):
            numbers.masked_fill_(~rollout.valid, 0)
        self._under_way = True

    def _step(self, step: int) -> None:
        simulator, rollout, acted = self.simulator, self.rollout, self.acting
        rollout.observed[:, step].copy_(self.observed)
        rollout.resets[:, step], rollout.valid[:, step] = self.hidden.resets, acted
        decision = rollout.decision(step)
        self.engine.act(self.observed, self.hidden, self.rng, decision)

        observation, rewards, terminated, truncated, info = simulator.step(decision.actions)
        self.observed = simulator.observe(observation, info)
        rewards = simulator.column(rewards, torch.float32).masked_fill(~acted, 0)
        terminated = simulator.column(terminated, torch.bool) & acted
        truncated = simulator.column(truncated, torch.bool) & acted & ~terminated
        done = terminated | truncated
        self._lengths += acted
        cut_off = self._never
        if simulator.limit is not None:
            cut_off = acted & ~done & (self._lengths >= simulator.limit)
        final_values = self._final_values(info, truncated, cut_off, decision.values)
        if simulator.mode == DISABLED:
            self._reset_some(done)
        present = ~done if simulator.mode == NEXT_STEP else ~self._never

        self._faults[step + 1, 1] = ~rewards.isfinite()
        unsound = self._screen(self.observed, step + 1, present)
        self._faults[step + 1, 0] |= (truncated | cut_off) & ~final_values.isfinite()
        faulty = self._faults[step + 1].any(0) & acted
        ended = done | cut_off | faulty
        rewards = rewards.masked_fill(faulty, 0)
        final_values = torch.where(faulty, decision.values, final_values.masked_fill(terminated, 0))
        rollout.rewards[:, step], rollout.next_values[:, step] = rewards, final_values
        rollout.ended[:, step] = ended | ~acted
        self.hidden.resets.copy_(rollout.ended[:, step])
        self.acting = present & ~unsound
        self._returns += rewards
        self._count_episodes(ended, cut_off, faulty, info)

    def _final_values(self, info: Any, truncated: Tensor, cut_off: Tensor, last: Tensor) -> Tensor:
        """Good where an episode has met a time limit."""
        simulator, values = self.simulator, last
        resets_itself = simulator.mode == SAME_STEP
        if not resets_itself or simulator.limit is not None:
            seen = cut_off if resets_itself else cut_off | truncated
            values = torch.where(seen, self._value(self.observed), last)
        if not resets_itself:
            return values
        final = final_observation(info)
        if final is None:
            self._unseen |= truncated
            return values
        return torch.where(truncated, self._value(self._observe_final(final)), values)

    def _observe_final(self, final: Any) -> Observed:
        simulator = self.simulator
        if isinstance(final, Tensor | Mapping | tuple):
            return simulator.observe(final, {MASK_KEY: self.observed.masks})
        observed = replace(
            self.observed,
            features=self.observed.features.clone(),
            pixels=self.observed.pixels.clone(),
        )
        for row, one in enumerate(final):  # Gymnasium's form: None where the episode goes on
            if one is not None:
                parts = [pick(one, part.path) for part in simulator.spaces.observation_parts]
                rows = simulator.codec.encode(
                    [torch.as_tensor(p).to(simulator.device) for p in parts]
                )
                observed.features[row], observed.pixels[row] = rows[0][0], rows[1][0]
        return observed

    def _value(self, observed: Observed) -> Tensor:
        self.engine.value(observed, HiddenState(self.hidden.state, self._never), self._values)
        return self._values

    def _reset_some(self, done: Tensor) -> None:
        """The one mode in which the host must learn who is done."""
        if done.any():
            options = {"reset_mask": done.cpu().numpy()}
            fresh = self.simulator.observe(*self.simulator.env.reset(options=options))
            for name in ("features", "pixels", "masks"):
                getattr(self.observed, name)[done] = getattr(fresh, name)[done]

    def _screen(self, observed: Observed, place: int, present: Tensor) -> Tensor:
        """Record and return who cannot act on this observation, and make all rows harmless."""
        faults = self._faults[place]
        faults[0] = present & ~observed.features.isfinite().all(1)
        if observed.masks.numel():
            for head in observed.masks.split(list(self.simulator.spaces.layout.heads), 1):
                faults[2] |= present & ~head.any(1)
        unsound = faults[0] | faults[2]
        idle = (unsound | ~present)[:, None]
        observed.features = observed.features.masked_fill(idle, 0)
        observed.masks = observed.masks | idle
        return unsound

    def _count_episodes(self, ended: Tensor, cut_off: Tensor, faulty: Tensor, info: Any) -> None:
        simulator, returns = self.simulator, self._returns
        self._finished += ended
        counted = ended
        if simulator.episode_quota is not None:
            counted = ended & (self._finished <= simulator.episode_quota)
        sums = torch.stack([ended, returns, returns * returns, self._lengths, cut_off], 1)
        simulator.totals[:, : len(TOTALS)] += sums * counted[:, None]
        figures = _figures(info.get("final_info", info), simulator.num_agents)
        if simulator.survives_faults:
            figures[FAULT_METRIC] = faulty
        for name, values in figures.items():
            column = simulator.column_of(name)
            given = counted
            if isinstance(values, Tensor):
                values = values.to(simulator.device).double()
                given, values = counted & values.isfinite(), values.nan_to_num(0, 0, 0)
            simulator.totals[:, column] += given.double() * values
            simulator.totals[:, column + 1] += given
        self._returns.masked_fill_(ended, 0)
        self._lengths.masked_fill_(ended, 0)


def _figures(info: Any, agents: int) -> dict[str, Any]:
    """A number for each agent, or one for all, as under Isaac Lab's `log`."""
    if not isinstance(info, Mapping):
        return {}
    log = info.get("log")
    found = {**info, **(log if isinstance(log, Mapping) else {})}
    return metrics_in(found) | {
        str(key): value
        for key, value in found.items()
        if isinstance(value, Tensor) and value.shape in ((), (agents,))
        if not str(key).startswith("_")
    }
