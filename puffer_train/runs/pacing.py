"""When the host waits for the device: seldom in a fast run, and promptly in a slow one."""

import math

from puffer_train.backend.clock import Clock
from puffer_train.core.hooks import Hook, RunState
from puffer_train.learn import ring
from puffer_train.runs.ranks import Ranks

SYNC_SECONDS = 0.25  # of work between two syncs
_IN_LOCKSTEP = 4  # times as long, as every run's sync keeps all of them waiting


class Pacer(Hook):
    """A GPU's work is only queued, so it goes by a count of iterations that fit in the time."""

    def __init__(
        self, clock: Clock, ranks: Ranks, at_most_seconds: float, in_lockstep: bool
    ) -> None:
        self._clock, self._ranks = clock, ranks
        self._period = SYNC_SECONDS * (_IN_LOCKSTEP if in_lockstep else 1)
        self._seconds = min(at_most_seconds, self._period)
        self._planned, self._played, self._began = 1, 0, 0.0

    def start(self, run: RunState) -> None:
        self._played = 0

    def before_rollout(self, run: RunState) -> None:
        if not self._played:
            self._began = self._clock.now()

    def after_update(self, run: RunState) -> None:
        self._played += 1
        alone = self._ranks.size == 1  # several processes must all play what they agreed on
        if alone and run.iteration_seconds == math.inf:
            self._clock.wait()  # the very first iteration shows how many more will fit
            self._planned = self._fitting(run)
        overdue = alone and self._clock.now() - self._began > self._period
        run.wants_sync |= self._played >= self._planned or overdue

    def after_sync(self, run: RunState) -> None:
        if self._played:
            self._planned = -self._ranks.largest(-self._fitting(run))
        self._played = 0

    def _fitting(self, run: RunState) -> int:
        run.iteration_seconds = (self._clock.now() - self._began) / self._played
        return max(1, min(int(self._seconds / run.iteration_seconds), ring.RING_SIZE))
