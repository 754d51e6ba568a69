"""Batched simulators that take and return torch tensors.

No step waits for the device: shapes and types are checked at once, and what the values show is
recorded as flags, which are read at the end of the rollout.
"""

from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from puffer_train.backend.arrays import Array, tensor
from puffer_train.backend.buffers import Observed
from puffer_train.core.environment import EnvOptions
from puffer_train.core.errors import RunError
from puffer_train.core.schema import TOTALS
from puffer_train.core.spaces import SpaceError
from puffer_train.core.spaces.description import assemble
from puffer_train.core.spaces.infos import is_listed
from puffer_train.core.spaces.tensors import Faults, TensorConverter
from puffer_train.environments import capture, simulator_kernel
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
from puffer_train.environments.shard import FAULT_ADVICE, FAULT_METRIC, RAISED, blame
from puffer_train.environments.simulator_kernel import BAD_REWARD, IN_FINAL_STEP, OutcomeKernel
from puffer_train.environments.wrappers import find_attribute

GRAPH_STEPS = (8, 64)  # at which the size of autograd's graph is compared
_UNCAPTURE = "Set vec.capture = false to step it without a graph."
Metrics = dict[str, tuple[Tensor, Any]]  # as `TensorConverter.metrics` gives them


class Simulator(PythonEnvironment):
    """It is stepped as a native game is, and shows what happened in the same attributes."""

    steps_by, truncates = "tensors", True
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
        self.tensors = TensorConverter(self.spaces, agents, torch.device(device))
        self.converter = self.tensors.converter
        adapter.review(self.spaces, self.converter)
        self._isolation = link.host.isolation
        self._first: Any = adapter.first
        self._never = torch.zeros(agents, dtype=torch.bool, device=device)
        self.terminated = self.truncated = self.unseen = self.valid = self._never
        self._finished = torch.zeros(agents, dtype=torch.int64, device=device)
        self._steps = self._first_step = self._graph_size = 0
        self._faults: list[tuple[int, str]] = []  # those looked for in this rollout, by step
        self._found: list[Tensor] = []  # joined, a row of flags for each of them
        # For each set of metrics that has come together: their columns, and which were not finite.
        self._metric_sets: dict[tuple[str, ...], tuple[Tensor, Tensor]] = {}
        self._kernel: OutcomeKernel | None = None
        self._by_kernel = False  # until a step comes that it does not suit
        self.asks_for_capture = find_attribute(adapter.env, "capturable") is True
        wanted = self.asks_for_capture if env_options.capture is None else env_options.capture
        self.captures = wanted and description.on_gpu and device.type == "cuda"
        self._replay: Callable[[], None] | None = None
        self._has_played_plainly = self._in_own_code = False

    def rewind(self) -> None:
        super().rewind()
        self._first = self.adapter.first
        self._finished.zero_()

    def begin_rollout(self) -> bool:
        restarted = self._collecting or self._first is not None
        if restarted:
            self._forget_graph()
        if not self._replay:  # which fills the same tensors again
            self._faults, self._found = [], []
            self.tensors.forget_doubts()
        self._first_step = self._steps
        self._begin_collecting()
        if restarted:
            faults = self._blamed(self._observe_first)
            self._resetting = self._never
            self.valid = ~self._screen(faults, ~self._never)
            self._returns = torch.zeros_like(self._never, dtype=torch.float64)
            self._lengths = torch.zeros_like(self._returns)
            self._sums: dict[str, Tensor] = {}
            self._by_kernel = not self.summed and simulator_kernel.suits(self.spaces, self.device)
            self._kernel = None
        return restarted

    def _observe_first(self) -> Faults:
        first, self._first = self._first, None
        first = first or self.adapter.read_reset(self._run(self.adapter.env.reset))
        self.observed, faults = self._observe(*first)
        self._own_device = getattr(self._first_part(first[0]), "device", self.device)
        return faults

    def play(self, steps: Callable[[], None], horizon: int) -> None:
        """Take a rollout's `steps`. After the first time they are all in its own settings, and as
        a graph if it `captures`."""
        if not self._has_played_plainly:
            watched = self.adapter.env if self.captures else None
            before = capture.numbers_on_host(watched)
            steps()
            after, self._has_played_plainly = capture.numbers_on_host(watched), True
            if frozen := [path for path, x in after.items() if before.get(path) != x]:
                self.converter.tell(
                    "capture",
                    f"its step changes {', '.join(frozen[:5])} on the host, where nothing changes "
                    "once the steps are captured.",
                    "If that matters, keep it in a tensor on the GPU, or set vec.capture = false.",
                )
            return
        self._run(self._play_in_own_settings, steps)
        self._steps = self._first_step + horizon

    @property
    def lasting_arrays(self) -> object:
        """Equal after two steps if both have shown what happened in the same arrays. Else None."""
        lasts = self._by_kernel and self._kernel is not None
        return (self._kernel, self.final_observed is None) if lasts else None

    def _play_in_own_settings(self, steps: Callable[[], None]) -> None:
        self._in_own_code = True  # swapping generators is slow, and cannot be done in a capture
        try:
            self._replay_all(steps) if self.captures else steps()
        finally:
            self._in_own_code = False

    def _replay_all(self, steps: Callable[[], None]) -> None:
        def holders() -> list[Any]:
            own = self.observed, self.valid, self._resetting, self._sums, self.adapter.streaks
            return [self.adapter.env, own, self.totals]

        if self._replay is None:
            try:
                self._replay = capture.captured(steps, holders)
            except (RuntimeError, RunError, SpaceError) as error:
                raise RunError(f"{self.name} cannot be captured: {error}\n{_UNCAPTURE}") from error
        self._replay()

    def _forget_graph(self) -> None:
        self._replay, self._has_played_plainly = None, False

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        self._replay = None  # it may change what the graph has taken as it stood
        return super().call(name, *args, **kwargs)

    def set_parameter(self, key: str, value: Any) -> None:
        self._forget_graph()
        super().set_parameter(key, value)

    def step(self, actions: Array, rewards: Array, observed: Observed | None) -> None:
        """Play (num_agents, action_size) rows, and write what they led to."""
        self._steps += 1
        self.converter.begin_step()
        # A simulator's first step may set things up. A later one shows if it can be captured.
        on_trial = self.captures and not self._has_played_plainly and self._steps > 1
        self._blamed(self._try_step if on_trial else self._take_step, actions, rewards, observed)

    def _try_step(self, actions: Array, rewards: Array, observed: Observed | None) -> None:
        with capture.never_waiting(_UNCAPTURE):
            self._take_step(actions, rewards, observed)

    def _take_step(self, actions: Array, rewards: Array, observed: Observed | None) -> None:
        outcome = self._step(tensor(actions))
        if not (self._by_kernel and self._take_by_kernel(outcome, rewards, observed)):
            self._by_kernel = False
            tensor(rewards).copy_(self._take_outcome(*outcome))
            if observed is not None:
                observed.copy_(self.observed)

    def end_rollout(self) -> None:
        super().end_rollout()
        self.tensors.settle()
        for names, (_, infinite) in self._metric_sets.items():
            for name in compress(names, infinite.tolist()):
                self.converter.tell_of_infinite_metric(name)
        if not self.captures:
            self._metric_sets.clear()
        first, missed_final = self._kernel.take_findings() if self._kernel else ([], False)
        if missed_final:
            tell_of_missing_final_observation(self.converter)
        if self.adapter.may_stay_done:
            self.adapter.streaks.tell(self.converter)
        self.pass_on(self.converter.take_notices())
        for index, agent in torch.cat(self._found).nonzero()[:1].tolist() if self._found else []:
            first.append((self._faults[index][0], agent, self._faults[index][1]))
        for step, agent, fault in sorted(first)[:1]:
            where = f"{self.name} (agent {agent}) at step {self._first_step + step}"
            message = blame(where, fault)
            if not self.survives_faults:
                raise RunError(f"{message} {FAULT_ADVICE}")
            self.note_fault(message)

    def _blamed(self, work: Callable[..., Any], *args: Any) -> Any:
        """The simulator is named if it is slow or raises."""
        self.pool.watchdog.begin(self._steps, self.whereabouts)
        try:
            return work(*args)
        except RAISED as error:
            raise RunError(blame(f"{self.name} at step {self._steps}", error)) from error
        finally:
            self.pool.watchdog.end()

    def _run(self, method: Callable[..., Any], *args: Any) -> Any:
        """The simulator's own code has its generators and its settings, and may use autograd."""
        if self._in_own_code:
            return method(*args)

        def run() -> Any:
            self._isolation.switch(0)
            return method(*args)

        with torch.enable_grad():
            return self._isolation.step(run)

    def _step(self, actions: Tensor) -> tuple[Any, ...]:
        adapter = self.adapter
        parts = self.tensors.codec.decode(actions)
        if self._own_device != actions.device:
            parts = [part.to(self._own_device) for part in parts]
        outcome = self._run(adapter.env.step, assemble(self.spaces.action, iter(parts)))
        outcome = adapter.read_step(outcome)
        if self._steps in GRAPH_STEPS:
            self._measure_graph(outcome[0])
        return tuple(outcome)

    def _take_by_kernel(
        self, outcome: tuple[Any, ...], rewards: Array, following: Observed | None
    ) -> bool:
        """As `_take_outcome`, if the step is of the usual form. Else it does nothing."""
        observation, reward, terminated, truncated, info = outcome
        adapter, tensors, final = self.adapter, self.tensors, final_observation(info)
        if (
            adapter.mode != SAME_STEP
            or is_listed(final)
            or getattr(terminated, "dtype", None) is not torch.bool
            or getattr(truncated, "dtype", None) is not torch.bool
            or self.converter.find_mask(observation, adapter.mask(info)) is not None
        ):
            return False
        if self._kernel is None:
            running = self._returns, self._lengths, self._finished
            shown = self.device, self.observed, self.valid, running, adapter.streaks
            self._kernel = OutcomeKernel(*shown, self.limit, self.episode_quota)
        kernel = self._kernel
        observations = tensors.numbers(observation), [] if final is None else tensors.numbers(final)
        columns = (
            tensors.typed_column(reward, "the reward", torch.float32),
            tensors.typed_column(terminated, "terminated", torch.bool),
            tensors.typed_column(truncated, "truncated", torch.bool),
        )
        written = following.features if following else None, rewards
        kernel.launch(observations, columns, written, self.totals, self._steps - self._first_step)
        self.terminated, self.truncated = kernel.terminated, kernel.truncated
        self.unseen = kernel.unseen
        self.final_observed = None if final is None and self.limit is None else kernel.final
        if self.survives_faults or len(info) > (final is not None):
            self._count_by_kernel(kernel, adapter.last_entries(self.converter, info))
        return True

    def _count_by_kernel(self, kernel: OutcomeKernel, entries: dict[str, tuple[Any, Any]]) -> None:
        metrics = self.tensors.metrics(entries, lent=len(entries) <= simulator_kernel.MOST_METRICS)
        metrics = self._with_faults(metrics, kernel.faulty)
        if lent := tuple(name for name, (x, _) in metrics.items() if x.dtype == torch.float32):
            infinite, columns = self._metric_set(lent)[1], [*map(self.column_of, lent)]
            kernel.count([metrics.pop(name)[0] for name in lent], columns, self.totals, infinite)
        if metrics:
            self._count_metrics(metrics, kernel.counted[:, None])

    def _take_outcome(
        self, observation: Any, rewards: Any, terminated: Any, truncated: Any, info: Any
    ) -> Tensor:
        """Show and count what has happened. Returns the rewards to learn from."""
        adapter, acted = self.adapter, self.valid
        self.observed, faults = self._observe(observation, info)
        rewards = self.tensors.column(rewards, "the reward").float()
        step_faults = {BAD_REWARD: ~rewards.isfinite()}
        terminated = self.tensors.flags(terminated, "terminated", step_faults)
        truncated = self.tensors.flags(truncated, "truncated", step_faults)
        if adapter.mode == NEXT_STEP:
            eventful = self._resetting & ((rewards != 0) | terminated | truncated)
            self.tensors.doubt(self._resetting, adapter.tell_of_reset_rows, self.converter, False)
            self.tensors.doubt(eventful, adapter.tell_of_reset_rows, self.converter, True)
        terminated, truncated = terminated & acted, truncated & acted & ~terminated
        done = terminated | truncated
        if adapter.may_stay_done:
            adapter.streaks.add(done, truncated)
        self._lengths += acted
        unfinished = self._never
        if self.limit is not None:
            unfinished = acted & ~done & (self._lengths >= self.limit)
        metrics = self.tensors.metrics(adapter.last_entries(self.converter, info))
        if self.summed:
            self._add_to_sums(info, acted, done)
            metrics = {name: entry for name, entry in metrics.items() if name not in self.summed}
            metrics |= {name: (sums, None) for name, sums in self._sums.items()}
        unseen, final_faults = self._find_final_observations(info, truncated, unfinished, faults)
        step_faults |= {IN_FINAL_STEP.format(fault): who for fault, who in final_faults.items()}
        if adapter.mode == DISABLED and done.any():  # the one mode in which the host must wait
            restarted = self._run(adapter.reset_members, done.to(self._own_device))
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
        metrics = self._with_faults(metrics, faulty)
        self._count_episodes(terminated | self.truncated, unfinished, metrics)
        return rewards

    def _with_faults(self, metrics: Metrics, faulty: Tensor) -> Metrics:
        if not self.survives_faults:
            return metrics
        if FAULT_METRIC in metrics:
            self.converter.tell_of_collision(FAULT_METRIC)
        return metrics | {FAULT_METRIC: (faulty.double(), None)}

    def _add_to_sums(self, info: Any, acted: Tensor, done: Tensor) -> None:
        for rows, entries in self.adapter.step_entries(self.converter, info, acted, done):
            for name, (values, who) in self.tensors.metrics(entries).items():
                if name in self.summed:
                    own = values.where(rows if who is None else rows & who, 0)
                    self._sums[name] = own + self._sums.get(name, 0)

    def _observe(self, observation: Any, info: Mapping[Any, Any]) -> tuple[Observed, Faults]:
        features, pixels, faults = self.tensors.encode(observation)
        mask = self.converter.find_mask(observation, self.adapter.mask(info))
        return Observed(features, pixels, self.tensors.masks(mask, info, faults)), faults

    def _record(self, faults: Faults, concerned: Tensor) -> Tensor:
        """Returns who among those concerned has any of the faults."""
        found = torch.stack(list(faults.values())) & concerned
        self._faults += [(self._steps - self._first_step, fault) for fault in faults]
        self._found.append(found)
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
            self.tensors.doubt(truncated, tell_of_missing_final_observation, self.converter)
            if self.limit is None:
                self.final_observed = None
                return truncated, {}
            observed, unseen = current, truncated
        else:
            encode = self.tensors.encode_each if is_listed(final) else self.tensors.encode
            features, pixels, final_faults = encode(final)
            observed = Observed(features, pixels, current.masks)
            if self.limit is not None:
                observed = _where(unfinished, current, observed)
            faults = _merged(unfinished, faults, final_faults)
        broken = torch.stack(list(faults.values())).any(0)
        features = observed.features.masked_fill(broken[:, None], 0)
        self.final_observed = Observed(features, observed.pixels, observed.masks)
        needed = (truncated | unfinished) & ~unseen
        return unseen, {fault: who & needed for fault, who in faults.items()}

    def _first_part(self, observation: Any) -> Any:
        return self.converter.pick(observation, self.spaces.observation_parts[0])

    def _measure_graph(self, observation: Any) -> None:
        nodes, waiting = set(), [getattr(self._first_part(observation), "grad_fn", None)]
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

    def _count_episodes(self, ended: Tensor, unfinished: Tensor, metrics: Metrics) -> None:
        returns = self._returns
        self._finished += ended
        counted = ended
        if self.episode_quota is not None:
            counted = ended & (self._finished <= self.episode_quota)
        sums = torch.stack([ended, returns, returns * returns, self._lengths, unfinished], 1)
        self.totals[:, : len(TOTALS)] += sums * counted[:, None]
        if metrics:
            self._count_metrics(metrics, counted[:, None])
        for running in (self._returns, self._lengths, *self._sums.values()):
            running.masked_fill_(ended, 0)

    def _metric_set(self, names: tuple[str, ...]) -> tuple[Tensor, Tensor]:
        if names not in self._metric_sets:
            columns = torch.tensor([self.column_of(name) for name in names], device="cpu")
            columns = torch.cat([columns, columns + 1]).to(self.device, non_blocking=True)
            self._metric_sets[names] = columns, self._never.new_zeros(len(names))
        return self._metric_sets[names]

    def _count_metrics(self, metrics: Metrics, given: Tensor) -> None:
        """All at once, as a simulator may log dozens at every step."""
        columns, infinite = self._metric_set(tuple(metrics))
        values = torch.stack([values for values, _ in metrics.values()], 1)
        if any(who is not None for _, who in metrics.values()):
            everyone = ~self._never
            givers = [everyone if who is None else who for _, who in metrics.values()]
            given = given & torch.stack(givers, 1)
        finite = given & values.isfinite()
        infinite |= (given != finite).any(0)
        self.totals.index_add_(1, columns, torch.cat([values.where(finite, 0), finite], 1))


def _where(chosen: Tensor, these: Observed, others: Observed) -> Observed:
    pairs = zip(these.arrays().values(), others.arrays().values(), strict=True)
    return Observed(*(torch.where(chosen[:, None], *pair) for pair in pairs))


def _merged(chosen: Tensor, these: Faults, others: Faults) -> Faults:
    return {
        fault: (chosen & these.get(fault, False)) | (~chosen & others.get(fault, False))
        for fault in others | these
    }
