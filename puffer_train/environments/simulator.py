"""Batched simulators that take and return torch tensors.

No step waits for the device: shapes and types are checked at once, and what the values show is
recorded as flags, which are read at the end of the rollout.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from puffer_train.backend.buffers import Observed
from puffer_train.core.environment import EnvOptions
from puffer_train.core.errors import RunError
from puffer_train.core.schema import TOTALS
from puffer_train.core.spaces import ObservedArrays, SpaceError
from puffer_train.core.spaces.description import MASK_KEY, ObservationPart, assemble
from puffer_train.core.spaces.tensors import TensorCodec
from puffer_train.core.spaces.values import (
    FLAG_RULE,
    MASK,
    as_numbers,
    check_mask_shapes,
    is_listed,
    is_no_flag,
    is_one_each,
)
from puffer_train.environments.adapters.base import tell_of_missing_final_observation
from puffer_train.environments.adapters.gym import (
    DISABLED,
    NEXT_STEP,
    SAME_STEP,
    VectorAdapter,
    final_observation,
)
from puffer_train.environments.host import EnvDescription
from puffer_train.environments.hosted import PythonEnvironment
from puffer_train.environments.pool import LocalLink, Pool
from puffer_train.environments.shard import FAULT_ADVICE, FAULT_METRIC, RAISED, users_traceback

Faults = dict[str, Tensor]  # by what is wrong, a flag for each agent
SAMPLED_AGENTS = 16
GRAPH_STEPS = (8, 64)  # at which the size of autograd's graph is compared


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
        assert isinstance(adapter, VectorAdapter)
        self.adapter, self.device, self.limit = adapter, device, env_options.max_episode_steps
        self.codec, self.converter = TensorCodec(self.spaces).to(device), self.spaces.converter()
        adapter.review(self.spaces, self.converter)
        self.env = adapter.env
        self._first: Any = adapter.first
        self._own_device = device
        self._never = torch.zeros(agents, dtype=torch.bool, device=device)
        self.terminated = self.truncated = self.unseen = self.valid = self._never
        self._finished = torch.zeros(agents, dtype=torch.int64, device=device)
        self._steps, self._under_way, self._graph_size = 0, False, 0
        # What waits for the end of the rollout.
        self._faults: list[tuple[int, str, Tensor]] = []
        self._doubts: dict[tuple[Any, ...], Tensor] = {}  # see `_doubt`
        self._samples: list[tuple[ObservationPart, Tensor]] = []

    def begin_rollout(self) -> bool:
        restarted, self._under_way, self._faults = not self._under_way, False, []
        if restarted:
            with self._blamed():
                first, self._first = self._first, None
                with torch.enable_grad():
                    first = first or self.adapter.read_reset(self.env.reset())
                self.observed, faults = self._observe(*first)
            self._resetting = self._never
            self.valid = ~self._screen(faults, ~self._never)
            self._returns = torch.zeros_like(self._never, dtype=torch.float64)
            self._lengths = torch.zeros_like(self._returns)
        return restarted

    def step(self, actions: Tensor, rewards: Tensor, observed: Observed | None) -> None:
        """Play (num_agents, action_size) rows, and write what they led to."""
        self._steps += 1
        self.converter.begin_step()
        with self._blamed():
            rewards.copy_(self._step(actions))
        if observed is not None:
            observed.copy_(self.observed)

    def end_rollout(self) -> None:
        self._under_way = True
        doubts, self._doubts = self._doubts, {}
        for (tell, *arguments), founded in doubts.items():
            if founded:
                tell(*arguments)
        samples, self._samples = self._samples, []
        for part, values in samples:
            self.converter.sample(part, values.cpu().numpy())
        if self.adapter.may_stay_done:
            self.adapter.streaks.tell(self.converter)
        self.pass_on(self.converter.take_notices())
        found = torch.stack([flags for *_, flags in self._faults]).nonzero()
        for index, agent in found[:1].tolist():
            step, fault, _ = self._faults[index]
            message = f"{self.name} (agent {agent}) at step {step}: {fault}."
            if not self.survives_faults:
                raise RunError(f"{message} {FAULT_ADVICE}")
            self.note_fault(message)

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
        adapter, acted = self.adapter, self.valid
        parts = [part.to(self._own_device) for part in self.codec.decode(actions)]
        with torch.enable_grad():
            outcome = adapter.read_step(self.env.step(assemble(self.spaces.action, iter(parts))))
        observation, rewards, terminated, truncated, info = outcome
        if self._steps in GRAPH_STEPS:
            self._measure_graph(observation)
        self.observed, faults = self._observe(observation, info)
        rewards = self._column(rewards, "the reward").float()
        step_faults = {"the reward is not finite": ~rewards.isfinite()}
        terminated = self._flags(terminated, "terminated", step_faults)
        truncated = self._flags(truncated, "truncated", step_faults)
        if adapter.mode == NEXT_STEP:
            eventful = self._resetting & ((rewards != 0) | terminated | truncated)
            self._doubt(self._resetting, adapter.tell_of_reset_rows, self.converter, False)
            self._doubt(eventful, adapter.tell_of_reset_rows, self.converter, True)
        terminated, truncated = terminated & acted, truncated & acted & ~terminated
        done = terminated | truncated
        if adapter.may_stay_done:
            adapter.streaks.add(done, truncated)
        self._lengths += acted
        unfinished = self._never
        if self.limit is not None:
            unfinished = acted & ~done & (self._lengths >= self.limit)
        metrics = self._metrics(info)
        unseen, final_faults = self._find_final_observations(info, truncated, unfinished, faults)
        step_faults |= {f"in the final step, {fault}": who for fault, who in final_faults.items()}
        if adapter.mode == DISABLED and done.any():  # the one mode in which the host must wait
            with torch.enable_grad():
                restarted = adapter.reset_members(self.env, done.to(self._own_device))
            fresh, fresh_faults = self._observe(*restarted)
            self.observed = _where(done, fresh, self.observed)
            faults = _merged(done, fresh_faults, faults)
        self._resetting = done if adapter.mode == NEXT_STEP else self._never

        unsound = self._screen(faults, ~self._resetting)
        self.valid = ~(self._resetting | unsound)
        faulty = (unsound & acted) | self._record(step_faults, acted)
        self.terminated, self.truncated = terminated & ~faulty, truncated | unfinished | faulty
        self.unseen = unseen | faulty
        rewards = rewards.masked_fill(faulty | ~acted, 0)
        self._returns += rewards
        if self.survives_faults:
            if FAULT_METRIC in metrics:
                self.converter.tell_of_collision(FAULT_METRIC)
            metrics[FAULT_METRIC] = faulty.double(), None
        self._count_episodes(terminated | self.truncated, unfinished, metrics)
        return rewards

    # The conversion: `Converter`'s rules, with a flag wherever that would look at a value.

    def _tensor(self, value: Any, name: str) -> Tensor:
        if isinstance(value, bool | float):  # copying one to the device would wait for it
            kind = torch.bool if isinstance(value, bool) else torch.float64
            return torch.full((), value, dtype=kind, device=self.device)
        if not isinstance(value, Tensor) and not hasattr(value, "__cuda_array_interface__"):
            own_copy = torch.from_numpy(as_numbers(value, name).copy())
            return own_copy.to(self.device, non_blocking=True)
        value = torch.as_tensor(value)
        if value.is_complex():
            raise SpaceError(f"{name} is {value.dtype}, but must be real numbers")
        return value.detach().to(self.device)

    def _column(self, value: Any, name: str) -> Tensor:
        values = self._tensor(value, name)
        self.converter.check_column(tuple(values.shape), name, self.num_agents)
        return values.reshape(-1).expand(self.num_agents)

    def _flags(self, value: Any, name: str, faults: Faults) -> Tensor:
        values = self._column(self.converter.false_if_empty(value, name), name)
        if values.dtype == torch.bool:
            return values
        faults[f"{name} is nan, but must be true or false"] = values.isnan()
        self._doubt((values != 0) & (values != 1), self.converter.tell_of_numbers_as_flags, name)
        return values != 0

    def _observe(self, observation: Any, info: Mapping[Any, Any]) -> tuple[Observed, Faults]:
        features, pixels, faults = self._encode(observation)
        mask = self.converter.find_mask(observation, self.adapter.mask(info))
        return Observed(features, pixels, self._masks(mask, info, faults)), faults

    def _encode(self, observation: Any) -> tuple[Tensor, Tensor, Faults]:
        converter, parts = self.converter, []
        for part in self.spaces.observation_parts:
            given = converter.pick(observation, part)
            if isinstance(given, Tensor) and self._steps == 0:
                self._own_device = given.device
            values = self._tensor(given, part.name)
            converter.check_shape(part, tuple(values.shape), (self.num_agents,))
            parts.append(values.reshape(self.num_agents, -1))
            wide = values.itemsize >= 4 and values.dtype != torch.float32
            if converter.sampling and wide and part.leaf.use == "numbers":
                self._samples.append((part, parts[-1][:SAMPLED_AGENTS].clone()))
        converter.check_keys(observation)
        features, pixels = self.codec.encode(parts)
        faults = {"the observation is not finite": ~features.isfinite().all(1)}
        for part, misfits in self.codec.misfits(parts):
            faults[f"{part.name} has another value, but {part.rule}"] = misfits
        return features, pixels, faults

    def _masks(self, mask: Any, info: Mapping[Any, Any], faults: Faults) -> Tensor:
        layout = self.spaces.layout
        shape = (self.num_agents, layout.logits if layout.masked else 0)
        if mask is not None and not layout.masked:
            self.converter.reject_mask()
        if mask is None or not layout.masked:
            return torch.ones(shape, dtype=torch.bool, device=self.device)
        if isinstance(mask, Tensor) and not self.converter.fixes_bits(mask.numel(), shape):
            check_mask_shapes([tuple(mask.shape)], shape[:1], list(layout.heads))
            values = self._tensor(mask, MASK).reshape(shape)
        else:
            self.converter.write_mask(mask, flags := np.empty(shape, bool))
            values = torch.from_numpy(flags).to(self.device)
        masks = values != 0
        if values.dtype != torch.bool:
            wrong = is_no_flag(values.float())
            problem = f"{MASK} holds a negative or infinite number, but must have {FLAG_RULE}"
            faults[problem] = wrong.any(1)
            odd = masks & (values != 1) & ~wrong
            self._doubt(odd, self.converter.tell_of_numbers_as_flags, MASK)
        if f"_{MASK_KEY}" in info:
            masks |= ~self._tensor(info[f"_{MASK_KEY}"], MASK).bool()[:, None]
        legal = torch.stack([head.any(1) for head in masks.split(list(layout.heads), 1)])
        faults["the mask allows no action"] = ~legal.all(0)
        return masks

    def _doubt(self, flags: Tensor, tell: Callable[..., None], *arguments: Any) -> None:
        """At the end of the rollout, call `tell` if any flag was set."""
        call = (tell, *arguments)
        self._doubts[call] = flags.any() | self._doubts.get(call, False)

    def _record(self, faults: Faults, concerned: Tensor) -> Tensor:
        """Returns who among those concerned has any of the faults."""
        found = torch.stack(list(faults.values())) & concerned
        self._faults += [(self._steps, *pair) for pair in zip(faults, found, strict=True)]
        return found.any(0)

    def _screen(self, faults: Faults, present: Tensor) -> Tensor:
        """Record and return who cannot act on `observed`, and make all rows harmless."""
        unsound = self._record(faults, present)
        observed, idle = self.observed, (unsound | ~present)[:, None]
        self.observed = Observed(
            observed.features.masked_fill(idle, 0), observed.pixels, observed.masks | idle
        )
        return unsound

    def _find_final_observations(
        self, info: Any, truncated: Tensor, unfinished: Tensor, faults: Faults
    ) -> tuple[Tensor, Faults]:
        """Set `final_observed`. Returns who was truncated without one, and the faults in it."""
        current, final = self.observed, final_observation(info)
        faults = {fault: who for fault, who in faults.items() if "observation" in fault}
        unseen = self._never
        if self.adapter.mode != SAME_STEP:
            observed = current
        elif final is None:
            self._doubt(truncated, tell_of_missing_final_observation, self.converter)
            if self.limit is None:
                self.final_observed = None
                return truncated, {}
            observed, unseen = current, truncated
        else:
            observed, final_faults = self._observe_final(final)
            if self.limit is not None:
                observed = _where(unfinished, current, observed)
            faults = _merged(unfinished, faults, final_faults)
        broken = torch.stack(list(faults.values())).any(0)
        features = observed.features.masked_fill(broken[:, None], 0)
        self.final_observed = Observed(features, observed.pixels, observed.masks)
        needed = (truncated | unfinished) & ~unseen
        return unseen, {fault: who & needed for fault, who in faults.items()}

    def _observe_final(self, final: Any) -> tuple[Observed, Faults]:
        if not is_listed(final):
            features, pixels, faults = self._encode(final)
            return Observed(features, pixels, self.observed.masks), faults
        layout = self.spaces.layout
        rows = ObservedArrays(
            np.zeros((self.num_agents, layout.features), np.float32),
            np.zeros((self.num_agents, layout.pixels), np.uint8),
            np.zeros((self.num_agents, 0), bool),
        )
        for row, one in enumerate(final):
            if one is not None:
                self.converter.write(one, None, ObservedArrays(*(array[row] for array in rows)))
        features, pixels = (torch.from_numpy(array).to(self.device) for array in rows[:2])
        faults = {"the observation is not finite": ~features.isfinite().all(1)}
        return Observed(features, pixels, self.observed.masks), faults

    def _measure_graph(self, observation: Any) -> None:
        first = self.converter.pick(observation, self.spaces.observation_parts[0])
        nodes, waiting = set(), [getattr(first, "grad_fn", None)]
        while waiting:
            if (node := waiting.pop()) is not None and node not in nodes:
                nodes.add(node)
                waiting += [following for following, _ in node.next_functions]
        if len(nodes) > 4 * self._graph_size > 0:
            self.converter.tell(
                "speed",
                "its state keeps autograd's record of every step, which takes ever more memory.",
                "Detach the state in step(), or decorate step() with @torch.no_grad().",
            )
        self._graph_size = len(nodes)

    # Episodes

    def _metrics(self, info: Mapping[Any, Any]) -> dict[str, tuple[Tensor, Any]]:
        """By name: a float64 for each agent or one for all, and who gave it."""
        converter, agents = self.converter, self.num_agents
        entries, arrays = self.adapter.last_entries(converter, info), []
        found: dict[str, tuple[Tensor, Any]] = {}
        for name, (value, given) in entries.items():
            short = name.removeprefix("log/")  # as Isaac Lab's and mjlab's trainers show them
            name = name if short in entries else short
            if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                value = self._tensor(value, name)
            if not isinstance(value, Tensor):
                own = value if is_one_each(value, agents) else [value]
                numbers = [converter.numbers({name: one}).get(name, np.nan) for one in own]
                if not np.isnan(numbers).all():
                    values = self._tensor(numbers if numbers[1:] else numbers[0], name)
                    known = values.isfinite()
                    found[name] = values, known & (given is None or self._tensor(given, name))
            elif value.numel() == 1 or (value.numel() == agents and len(value) == agents):
                if not value.is_complex():
                    values = self._tensor(value, name).reshape(-1).to(torch.float64, copy=True)
                    found[name] = values, None if given is None else self._tensor(given, name)
            elif value.numel():
                arrays.append(name)
        converter.tell_of_arrays(arrays)
        return found

    def _count_episodes(
        self, ended: Tensor, unfinished: Tensor, metrics: dict[str, tuple[Tensor, Any]]
    ) -> None:
        returns = self._returns
        self._finished += ended
        counted = ended
        if self.episode_quota is not None:
            counted = ended & (self._finished <= self.episode_quota)
        sums = torch.stack([ended, returns, returns * returns, self._lengths, unfinished], 1)
        self.totals[:, : len(TOTALS)] += sums * counted[:, None]
        for name, (values, who) in metrics.items():
            column = self.column_of(name)
            given = counted if who is None else counted & who.bool()
            finite = given & values.isfinite()
            self._doubt(given != finite, self.converter.tell_of_infinite_metric, name)
            self.totals[:, column] += torch.where(finite, values, 0)
            self.totals[:, column + 1] += finite
        self._returns.masked_fill_(ended, 0)
        self._lengths.masked_fill_(ended, 0)


def _where(chosen: Tensor, these: Observed, others: Observed) -> Observed:
    pairs = zip(these.tensors().values(), others.tensors().values(), strict=True)
    return Observed(*(torch.where(chosen[:, None], *pair) for pair in pairs))


def _merged(chosen: Tensor, these: Faults, others: Faults) -> Faults:
    return {
        fault: (chosen & these.get(fault, False)) | (~chosen & others.get(fault, False))
        for fault in others | these
    }
