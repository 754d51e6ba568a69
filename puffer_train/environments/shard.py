"""Steps a run of copies together, checks what they wrote, and counts their episodes."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from puffer_train.core.errors import RunError
from puffer_train.core.spaces import SpaceError, Spaces
from puffer_train.core.spaces.values import Notice
from puffer_train.environments.adapters import Adapter
from puffer_train.environments.buffers import TRUNCATED, TRUNCATED_UNSEEN, StepArrays
from puffer_train.environments.episode_sums import EpisodeSums, SummedNames
from puffer_train.environments.isolation import Isolation

FAULT_METRIC = "env_faults"  # the share of episodes that a fault ended
LARGEST_REWARD = float(np.finfo(np.float32).max)
RAISED = (Exception, SystemExit)  # sys.exit() in an environment must not pass for a finished run
FAULT_ADVICE = "To end just that episode and go on, set vec.on_fault = reset."


@dataclass(frozen=True)
class Rules:
    name: str
    spaces: Spaces
    max_episode_steps: int | None
    survive_faults: bool
    episode_quota: int | None
    summed_metrics: str | None


class Outcome(NamedTuple):
    """What a step has to tell beyond its arrays."""

    metrics: list[tuple[int, dict[str, float]]]  # by agent: of its episode, or a PufferEnv's log
    fault: str | None  # the first that was survived
    notices: list[Notice]


Problems = dict[int, str | BaseException]  # by row


def users_traceback(error: BaseException) -> str:
    """Without the frames of this package that lead to the user's code."""
    frames, ours = error.__traceback__, str(Path(__file__).parent)
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def blame(place: str, fault: str | BaseException) -> str:
    if isinstance(fault, str | SpaceError):
        return f"{place}: {fault}."
    return f"{place} raised an exception:\n{users_traceback(fault)}"


class Shard:
    """`out` holds the adapters' rows end to end; `first` is the number of the first copy."""

    def __init__(
        self,
        adapters: list[Adapter],
        first: int,
        out: StepArrays,
        rules: Rules,
        isolation: Isolation,
    ) -> None:
        self.adapters, self.first, self.out, self.rules = adapters, first, out, rules
        self.isolation, self.width = isolation, adapters[0].agents
        self.spans = [slice(i * self.width, (i + 1) * self.width) for i in range(len(adapters))]
        self.converter = rules.spaces.converter()
        self.logs: list[dict[str, float]] = []
        summed = SummedNames(rules.summed_metrics)
        for adapter, span in zip(adapters, self.spans, strict=True):
            adapter.attach(rules.spaces, out[span], self.converter, self.logs)
            adapter.sums = EpisodeSums(summed, self.width, self.converter) if summed else None
        if first == 0:
            adapters[0].review(rules.spaces, self.converter)
        self.steps = 0
        self.returns = np.zeros(len(out.rewards))
        self.lengths = np.zeros(len(out.rewards), np.int64)
        self.finished = [0] * len(out.rewards)  # each agent's episodes
        heads = np.array(rules.spaces.layout.heads, np.int64)
        self._head_starts = np.cumsum(heads) - heads

    def begin(self, reset: bool) -> None:
        """Write the first observations: of the resets already made, or of new ones."""
        out = self.out
        self.returns[:] = self.lengths[:] = out.endings[:] = out.rewards[:] = out.totals[:] = 0
        for index in range(len(self.adapters)):
            with self._copy(index) as adapter:
                adapter.metrics.clear()
                if adapter.sums:
                    adapter.sums.clear()
                if reset:
                    adapter.reset(None)
                adapter.publish()
        for row, problem in self._problems().items():
            raise RunError(self._describe(row, problem))

    def begin_step(self) -> None:
        """For half of ALE's vector. `step` then waits for the outcome."""
        self.adapters[0].env.begin_step(self.rules.spaces.decode_batch(self.out.actions))

    def step(self) -> Outcome | None:
        """None where there is nothing to tell."""
        out, rules, converter = self.out, self.rules, self.converter
        self.steps += 1
        converter.begin_step()
        self.lengths += out.acting
        out.rewards.fill(0)
        out.endings.fill(0)
        batched, switches = self.adapters[0].batched, self.isolation.swapped
        actions = out.actions if batched else rules.spaces.decode_each(out.actions)
        faults: Problems = {}
        for adapter, span in zip(self.adapters, self.spans, strict=True):
            if switches:
                self.isolation.switch(self.first + span.start // self.width)
            try:
                adapter.step(actions[span])
            except RAISED as error:
                if not rules.survive_faults:
                    raise RunError(self._describe(span.start, error)) from error
                faults.update(dict.fromkeys(range(span.start, span.stop), error))

        limit = rules.max_episode_steps
        unfinished = self._enforce_limit(limit, faults) if limit else []
        faults = self._problems() | faults
        fault = self._survive(faults) if faults else None
        self.returns += out.rewards
        metrics = self._finish_episodes(unfinished, faults)
        if not (metrics or fault or self.logs or converter.notices):
            return None
        metrics += [(0, log) for log in self.logs]
        self.logs.clear()
        return Outcome(metrics, fault, converter.take_notices())

    @contextmanager
    def _copy(self, index: int) -> Iterator[Adapter]:
        """It has its own generators, and is named if it raises."""
        self.isolation.switch(self.first + index)
        try:
            yield self.adapters[index]
        except RAISED as error:
            raise RunError(self._describe(index * self.width, error)) from error

    def _enforce_limit(self, limit: int, faults: Problems) -> list[int]:
        """Returns the rows that it has truncated."""
        going = self.out.endings == 0
        over = going & (self.lengths >= limit)
        over[list(faults)] = False
        if not over.any():
            return []
        if self.adapters[0].turn_based:
            over &= self.out.acting  # so that the others get as many moves, and answer the last
        for index in np.unique(np.flatnonzero(over) // self.width):
            with self._copy(index) as adapter:
                adapter.truncate(over[self.spans[index]])
        return np.flatnonzero(going & (self.out.endings != 0)).tolist()

    def _problems(self) -> Problems:
        """What is wrong, by row. The rows of those who are not acting are first made harmless."""
        out = self.out
        if False in out.acting.tobytes():  # a tenth of the time that `all` takes on so few
            idle = ~out.acting
            out.features[idle], out.pixels[idle], out.masks[idle] = 0, 0, True
        problems: Problems = {}
        if out.masks.size:
            legal = np.logical_or.reduceat(out.masks, self._head_starts, axis=1)
            for row, head in np.argwhere(~legal).tolist() if False in legal.tobytes() else ():
                where = f" for discrete action {head}" if legal.shape[1] > 1 else ""
                problems[row] = f"the action mask allows no action{where}"
        if False in (finite := np.abs(out.rewards) <= LARGEST_REWARD).tobytes():
            for row in np.flatnonzero(~finite).tolist():
                problems[row] = f"the reward is {out.rewards[row]}"
        self._check_finite(out.features, "", problems)
        if TRUNCATED in out.endings.tobytes():
            out.final_features[out.endings != TRUNCATED] = 0
            self._check_finite(out.final_features, "the final ", problems)
        return problems

    def _check_finite(self, features: np.ndarray, which: str, problems: Problems) -> None:
        finite = np.isfinite(features)
        if False in finite.tobytes():
            for row in np.flatnonzero(~finite.all(axis=1)).tolist():
                column = int(finite[row].argmin())
                name = self.rules.spaces.name_of_feature(column)
                value = features[row, column]
                overflow = ", or too large for float32" if np.isinf(value) else ""
                problems[row] = f"{which}{name} is {value}{overflow}"

    def _survive(self, faults: Problems) -> str:
        """End the faulty episodes without a reward, as if truncated, and start new ones."""
        message = self._describe(min(faults), faults[min(faults)])
        if not self.rules.survive_faults:
            raise RunError(f"{message} {FAULT_ADVICE}")
        out = self.out
        rows = np.zeros(len(out.rewards), bool)
        rows[list(faults)] = True
        for index in np.unique(np.flatnonzero(rows) // self.width):
            with self._copy(index) as adapter:
                if not adapter.batched:
                    rows[self.spans[index]] = True  # its agents share a world
                adapter.restart(rows[self.spans[index]])
        out.rewards[rows] = 0
        out.endings[rows] = TRUNCATED_UNSEEN
        faults.update(dict.fromkeys(np.flatnonzero(rows).tolist(), ""))
        # Those that could not be reset alone sit out until their observations are sound again.
        out.acting[list(self._problems())] = False
        self._problems()
        if not out.acting.any():
            raise RunError(f"{message} A reset did not cure it.")
        return message

    def _finish_episodes(
        self, unfinished: list[int], faults: Problems
    ) -> list[tuple[int, dict[str, float]]]:
        """Add those that have ended to the totals, and give their metrics."""
        found, quota = [], self.rules.episode_quota
        for row in self.out.endings.nonzero()[0].tolist():
            adapter, agent = self.adapters[row // self.width], row % self.width
            metrics = adapter.metrics.pop(agent, {})
            if adapter.sums:
                metrics = adapter.sums.finish(agent, metrics)
            if self.rules.survive_faults:
                if FAULT_METRIC in metrics:
                    self.converter.tell_of_collision(FAULT_METRIC)
                metrics[FAULT_METRIC] = float(row in faults)
            total, length = self.returns.item(row), self.lengths.item(row)
            self.returns[row] = self.lengths[row] = 0
            self.finished[row] += bool(length or total)
            if (length or total) and (quota is None or self.finished[row] <= quota):
                self.out.totals[row] += 1.0, total, total * total, length, row in unfinished
                if metrics:
                    found.append((self.first * self.width + row, metrics))
        return found

    def _describe(self, row: int, fault: str | BaseException) -> str:
        index, agent = divmod(row, self.width)
        who = f"copy {self.first + index}"
        if self.width > 1 and isinstance(fault, str):
            who += f", agent {agent}"
        when = f"step {self.steps}" if self.steps else "its first reset"
        return blame(f"{self.rules.name} ({who}) at {when}", fault)
