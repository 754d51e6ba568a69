"""Steps a run of instances together, checks what they wrote, and counts their episodes."""

import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from puffer_train.core.errors import RunError
from puffer_train.core.spaces import SpaceError, Spaces
from puffer_train.core.spaces.values import Notice
from puffer_train.environments.adapters import Adapter
from puffer_train.environments.buffers import (
    TRUNCATED,
    TRUNCATED_UNSEEN,
    StepArrays,
)

FAULT_METRIC = "env_faults"  # the share of episodes that a fault ended
LARGEST_REWARD = float(np.finfo(np.float32).max)
RAISED = (Exception, SystemExit)  # sys.exit() in an environment must not pass for a finished run
FAULT_ADVICE = "To end just that episode and go on, set vec.on_fault = reset."


@dataclass(frozen=True)
class Rules:
    name: str
    spaces: Spaces
    max_episode_steps: int | None = None
    survive_faults: bool = False


class Episode(NamedTuple):
    row: int
    total_reward: float
    length: int
    unfinished: bool  # truncated by `max_episode_steps`
    metrics: dict[str, float]


@dataclass
class Outcome:
    episodes: list[Episode] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # those that were survived
    logs: list[dict[str, float]] = field(default_factory=list)  # metrics of no one episode
    notices: list[Notice] = field(default_factory=list)


def users_traceback(error: BaseException) -> str:
    """Without the frames of this package that lead to the user's code."""
    frames, ours = error.__traceback__, str(Path(__file__).parent)
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


class Shard:
    """`out` holds the adapters' rows end to end; `first` is the number of the first instance."""

    def __init__(self, adapters: list[Adapter], first: int, out: StepArrays, rules: Rules) -> None:
        self.adapters, self.first, self.out, self.rules = adapters, first, out, rules
        self.width = adapters[0].agents
        self.spans = [slice(i * self.width, (i + 1) * self.width) for i in range(len(adapters))]
        self.converter = rules.spaces.converter()
        self.logs: list[dict[str, float]] = []
        for adapter, span in zip(adapters, self.spans, strict=True):
            adapter.attach(rules.spaces, out[span], self.converter, self.logs)
        if first == 0:
            adapters[0].review(rules.spaces, self.converter)
        self.steps = 0
        self.returns = np.zeros(len(out.rewards))
        self.lengths = np.zeros(len(out.rewards), np.int64)
        heads = np.array(rules.spaces.layout.heads, np.int64)
        self._head_starts = np.cumsum(heads) - heads

    def begin(self, reset: bool) -> None:
        """Write the first observations: of the resets already made, or of new ones."""
        self.returns[:] = self.lengths[:] = self.out.endings[:] = self.out.rewards[:] = 0
        for index, adapter in enumerate(self.adapters):
            adapter.metrics.clear()
            try:
                if reset:
                    adapter.reset(None)
                adapter.publish()
            except RAISED as error:
                raise RunError(self._describe(index * self.width, error)) from error
        for row, problem in self._problems().items():
            raise RunError(self._describe(row, problem))

    def step(self) -> Outcome | None:
        """None where there is nothing to tell."""
        out, rules = self.out, self.rules
        self.steps += 1
        self.converter.begin_step()
        self.lengths += out.acting
        out.rewards.fill(0)
        out.endings.fill(0)
        batched = self.adapters[0].batched
        actions = out.actions if batched else rules.spaces.decode_each(out.actions)
        faults: dict[int, str | BaseException] = {}
        for adapter, span in zip(self.adapters, self.spans, strict=True):
            try:
                adapter.step(actions[span])
            except RAISED as error:
                if not rules.survive_faults:
                    raise RunError(self._describe(span.start, error)) from error
                faults.update(dict.fromkeys(range(span.start, span.stop), error))

        limit = rules.max_episode_steps
        unfinished = self._enforce_limit(limit, faults) if limit else set()
        faults = self._problems() | faults
        messages = self._survive(faults) if faults else []
        self.returns += out.rewards
        if not (messages or self.logs or self.converter.notices or out.endings.any()):
            return None
        episodes, logs = self._finish_episodes(unfinished, faults), self.logs.copy()
        self.logs.clear()
        return Outcome(episodes, messages[:1], logs, self.converter.take_notices())

    def _enforce_limit(self, limit: int, faults: dict[int, str | BaseException]) -> set[int]:
        going = self.out.endings == 0
        over = going & (self.lengths >= limit)
        over[list(faults)] = False
        if not over.any():
            return set()
        if self.adapters[0].turn_based:
            over &= self.out.acting  # so that the others get as many moves, and answer the last
        for index in np.unique(np.flatnonzero(over) // self.width):
            try:
                self.adapters[index].truncate(over[self.spans[index]])
            except RAISED as error:
                raise RunError(self._describe(index * self.width, error)) from error
        return set(np.flatnonzero(going & (self.out.endings != 0)).tolist())

    def _problems(self) -> dict[int, str | BaseException]:
        """What is wrong, by row. The rows of those who are not acting are first made harmless."""
        out = self.out
        if False in out.acting.tobytes():  # a tenth of the time that `all` takes on so few
            idle = ~out.acting
            out.features[idle], out.pixels[idle], out.masks[idle] = 0, 0, True
        problems: dict[int, str | BaseException] = {}
        if out.masks.size:
            legal = np.logical_or.reduceat(out.masks, self._head_starts, axis=1)
            for row, head in () if legal.all() else np.argwhere(~legal).tolist():
                where = f" for discrete action {head}" if legal.shape[1] > 1 else ""
                problems[row] = f"the action mask allows no action{where}"
        if not np.abs(out.rewards).max() <= LARGEST_REWARD:
            for row in np.flatnonzero(~(np.abs(out.rewards) <= LARGEST_REWARD)).tolist():
                problems[row] = f"the reward is {out.rewards[row]}"
        self._check_finite(out.features, "", problems)
        if TRUNCATED in out.endings.tobytes():
            out.final_features[out.endings != TRUNCATED] = 0
            self._check_finite(out.final_features, "the final ", problems)
        return problems

    def _check_finite(
        self, features: np.ndarray, which: str, problems: dict[int, str | BaseException]
    ) -> None:
        finite = np.isfinite(features)
        if not finite.all():
            for row in np.flatnonzero(~finite.all(axis=1)).tolist():
                column = int(finite[row].argmin())
                name = self.rules.spaces.name_of_feature(column)
                value = features[row, column]
                overflow = ", or too large for float32" if np.isinf(value) else ""
                problems[row] = f"{which}{name} is {value}{overflow}"

    def _survive(self, faults: dict[int, str | BaseException]) -> list[str]:
        """End the faulty episodes without a reward, as if truncated, and start new ones."""
        messages = [self._describe(row, fault) for row, fault in sorted(faults.items())[:1]]
        if not self.rules.survive_faults:
            raise RunError(f"{messages[0]} {FAULT_ADVICE}")
        out = self.out
        rows = np.zeros(len(out.rewards), bool)
        rows[list(faults)] = True
        for index in np.unique(np.flatnonzero(rows) // self.width):
            adapter, span = self.adapters[index], self.spans[index]
            if not adapter.batched:
                rows[span] = True  # its agents share a world
            try:
                adapter.restart(rows[span])
            except RAISED as error:
                raise RunError(self._describe(span.start, error)) from error
        out.rewards[rows] = 0
        out.endings[rows] = TRUNCATED_UNSEEN
        faults.update(dict.fromkeys(np.flatnonzero(rows).tolist(), ""))
        # Those that could not be reset alone sit out until their observations are sound again.
        out.acting[list(self._problems())] = False
        self._problems()
        if not out.acting.any():
            raise RunError(f"{messages[0]} A reset did not cure it.")
        return messages

    def _finish_episodes(
        self, unfinished: set[int], faults: dict[int, str | BaseException]
    ) -> list[Episode]:
        episodes = []
        for row in np.flatnonzero(self.out.endings).tolist():
            index, own_row = divmod(row, self.width)
            metrics = self.adapters[index].metrics.pop(own_row, {})
            if self.rules.survive_faults:
                if FAULT_METRIC in metrics:
                    self.converter.tell_of_collision(FAULT_METRIC)
                metrics[FAULT_METRIC] = float(row in faults)
            total, length = self.returns[row].item(), self.lengths[row].item()
            self.returns[row] = self.lengths[row] = 0
            if length or total:
                agent = self.first * self.width + row
                episodes.append(Episode(agent, total, length, row in unfinished, metrics))
        return episodes

    def _describe(self, row: int, fault: str | BaseException) -> str:
        index, agent = divmod(row, self.width)
        who = f"copy {self.first + index}"
        if self.width > 1 and isinstance(fault, str):
            who += f", agent {agent}"
        when = f"step {self.steps}" if self.steps else "its first reset"
        place = f"{self.rules.name} ({who}) at {when}"
        if isinstance(fault, str | SpaceError):
            return f"{place}: {fault}."
        return f"{place} raised an exception:\n{users_traceback(fault)}"
