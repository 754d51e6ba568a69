"""Batched simulators that take and return torch tensors. No step waits for the device."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from puffer_train.backend.buffers import Observed
from puffer_train.core.environment import EnvOptions
from puffer_train.core.errors import RunError
from puffer_train.core.schema import TOTALS
from puffer_train.core.spaces import SpaceError
from puffer_train.core.spaces.description import assemble, pick, spell
from puffer_train.core.spaces.observations import MASK_KEY
from puffer_train.core.spaces.tensors import TensorCodec
from puffer_train.environments.adapters.base import MASK_METHOD, checked_step, mask_in, metrics_in
from puffer_train.environments.adapters.gym import (
    DISABLED,
    NEXT_STEP,
    SAME_STEP,
    autoreset_mode,
    final_observation,
)
from puffer_train.environments.host import EnvDescription
from puffer_train.environments.hosted import PythonEnvironment
from puffer_train.environments.pool import LocalLink, Pool
from puffer_train.environments.shard import (
    FAULT_ADVICE,
    FAULT_METRIC,
    RAISED,
    users_traceback,
)
from puffer_train.environments.wrappers import find_attribute

_FAULTS = ("the observation is not finite", "the reward is not finite", "the mask allows no action")


class Simulator(PythonEnvironment):
    """It is stepped as a native game is, and shows what happened in the same attributes."""

    truncates = True
    observed: Observed
    final_observed: Observed | None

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
        self._never = torch.zeros(agents, dtype=torch.bool, device=device)
        self.terminated = self.truncated = self.unseen = self.valid = self._never
        self._finished = torch.zeros(agents, dtype=torch.int64, device=device)
        self._lacked_final = self._never.clone()  # who has met a time limit with no observation
        self._faults: list[Tensor] = []  # (len(_FAULTS), agents) for each step of this rollout
        self._steps, self._under_way = 0, False

    def begin_rollout(self) -> bool:
        restarted, self._under_way, self._faults = not self._under_way, False, []
        if restarted:
            with self._blamed():
                first, self._first = self._first or self.env.reset(), None
                self.observed = self.observe(*first)
            self.valid = ~self._screen(~self._never)
            self._returns = torch.zeros_like(self._never, dtype=torch.float64)
            self._lengths = torch.zeros_like(self._returns)
        return restarted

    def step(self, actions: Tensor, rewards: Tensor, observed: Observed | None) -> None:
        """Play (num_agents, action_size) rows, and write what they led to."""
        self._steps += 1
        with self._blamed():
            rewards.copy_(self._step(actions))
        if observed is not None:
            observed.copy_(self.observed)

    def end_rollout(self) -> None:
        self._under_way = True
        first_step = self._steps + 1 - len(self._faults)
        for step, fault, agent in torch.stack(self._faults).nonzero()[:1].tolist():
            message = f"{self.name} (agent {agent}) at step {first_step + step}: {_FAULTS[fault]}."
            if not self.survives_faults:
                raise RunError(f"{message} {FAULT_ADVICE}")
            self.note_fault(message)
        if self._lacked_final.any():
            self.note_missing_final_observation()

    def column(self, values: Any, dtype: torch.dtype) -> Tensor:
        return torch.as_tensor(values).detach().to(self.device, dtype).reshape(self.num_agents)

    def observe(self, observation: Any, info: Any) -> Observed:
        layout, parts = self.spaces.layout, []
        for part in self.spaces.observation_parts:
            values = torch.as_tensor(pick(observation, part.path), device=self.device)
            if values.numel() != self.num_agents * part.leaf.size:
                raise SpaceError(
                    f"{spell('observation', part.path)} has shape {tuple(values.shape)}, but "
                    f"{self.num_agents} environments declare {part.leaf.shape} each"
                )
            parts.append(values.detach())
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

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        """The simulator is named if it is slow or raises."""
        self.pool.watchdog.begin(self._steps, self.whereabouts)
        try:
            yield
        except SpaceError as error:
            raise RunError(f"{self.name} at step {self._steps}: {error}.") from None
        except RAISED as error:
            place = f"{self.name} at step {self._steps}"
            raise RunError(f"{place} raised an exception:\n{users_traceback(error)}") from error
        finally:
            self.pool.watchdog.end()

    def _step(self, actions: Tensor) -> Tensor:
        acted = self.valid
        parts = (part.to(self._own_device) for part in self.codec.decode(actions))
        outcome = checked_step(self.env.step(assemble(self.spaces.action, parts)))
        observation, rewards, terminated, truncated, info = outcome
        self.observed = self.observe(observation, info)
        rewards = self.column(rewards, torch.float32).masked_fill(~acted, 0)
        terminated = self.column(terminated, torch.bool) & acted
        truncated = self.column(truncated, torch.bool) & acted & ~terminated
        done = terminated | truncated
        self._lengths += acted
        unfinished = self._never
        if self.limit is not None:
            unfinished = acted & ~done & (self._lengths >= self.limit)
        unseen = self._find_final_observations(info, truncated, unfinished)
        if self.mode == DISABLED:
            self._reset_some(done)
        present = ~done if self.mode == NEXT_STEP else ~self._never

        truncated = truncated | unfinished
        self.valid = present & ~self._screen(present)
        faults = self._faults[-1]
        faults[1] = ~rewards.isfinite()
        if self.final_observed is not None:
            faults[0] |= truncated & ~unseen & ~self.final_observed.features.isfinite().all(1)
        faulty = faults.any(0) & acted
        self.terminated, self.truncated = terminated & ~faulty, truncated | faulty
        self.unseen = unseen | faulty
        rewards = rewards.masked_fill(faulty, 0)
        self._returns += rewards
        self._count_episodes(terminated | self.truncated, unfinished, faulty, info)
        return rewards

    def _find_final_observations(self, info: Any, truncated: Tensor, unfinished: Tensor) -> Tensor:
        """Set `final_observed`, and return who was truncated without one."""
        current = Observed(**self.observed.tensors())
        if self.mode != SAME_STEP:
            self.final_observed = current
            return self._never
        if (final := final_observation(info)) is None:
            self.final_observed = None if self.limit is None else current
            self._lacked_final |= truncated
            return truncated
        self.final_observed = self._observe_final(final)
        if self.limit is not None:
            self.final_observed = _where(unfinished, current, self.final_observed)
        return self._never

    def _observe_final(self, final: Any) -> Observed:
        if isinstance(final, Tensor | Mapping | tuple):
            return self.observe(final, {MASK_KEY: self.observed.masks})
        observed = self.observed.map(torch.clone)
        for row, one in enumerate(final):  # Gymnasium's form: None where the episode goes on
            if one is not None:
                parts = [pick(one, part.path) for part in self.spaces.observation_parts]
                rows = self.codec.encode([torch.as_tensor(p).to(self.device) for p in parts])
                observed.features[row], observed.pixels[row] = rows[0][0], rows[1][0]
        return observed

    def _reset_some(self, done: Tensor) -> None:
        """The one mode in which the host must learn who is done."""
        if done.any():
            options = {"reset_mask": done.cpu().numpy()}
            fresh = self.observe(*self.env.reset(options=options))
            self.observed = _where(done, fresh, self.observed)

    def _screen(self, present: Tensor) -> Tensor:
        """Record and return who cannot act on `observed`, and make all rows harmless."""
        observed, faults = self.observed, self._never.repeat(len(_FAULTS), 1)
        self._faults.append(faults)
        faults[0] = present & ~observed.features.isfinite().all(1)
        if observed.masks.numel():
            for head in observed.masks.split(list(self.spaces.layout.heads), 1):
                faults[2] |= present & ~head.any(1)
        unsound = faults[0] | faults[2]
        idle = (unsound | ~present)[:, None]
        observed.features = observed.features.masked_fill(idle, 0)
        observed.masks = observed.masks | idle
        return unsound

    def _count_episodes(self, ended: Tensor, unfinished: Tensor, faulty: Tensor, info: Any) -> None:
        returns = self._returns
        self._finished += ended
        counted = ended
        if self.episode_quota is not None:
            counted = ended & (self._finished <= self.episode_quota)
        sums = torch.stack([ended, returns, returns * returns, self._lengths, unfinished], 1)
        self.totals[:, : len(TOTALS)] += sums * counted[:, None]
        figures = _figures(info.get("final_info", info), self.num_agents)
        if self.survives_faults:
            figures[FAULT_METRIC] = faulty
        for name, values in figures.items():
            column = self.column_of(name)
            given = counted
            if isinstance(values, Tensor):
                values = values.detach().to(self.device).double()
                given, values = counted & values.isfinite(), values.nan_to_num(0, 0, 0)
            self.totals[:, column] += given.double() * values
            self.totals[:, column + 1] += given
        self._returns.masked_fill_(ended, 0)
        self._lengths.masked_fill_(ended, 0)


def _where(chosen: Tensor, these: Observed, others: Observed) -> Observed:
    pairs = zip(these.tensors().values(), others.tensors().values(), strict=True)
    return Observed(*(torch.where(chosen[:, None], *pair) for pair in pairs))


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
