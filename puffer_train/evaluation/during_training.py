"""The hook behind [eval]: scores the policy as it trains, keeps the best, and stops at a target."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from puffer_train.backend.clock import Clock
from puffer_train.config import Config
from puffer_train.core import lazy_torch, notes
from puffer_train.core.errors import UsageError
from puffer_train.core.hooks import Hook, Report, RunState
from puffer_train.core.results import Evaluation
from puffer_train.environments import is_native, is_ready
from puffer_train.evaluation.player import Player
from puffer_train.evaluation.scoring import MAX_STEPS, score, scoring_options
from puffer_train.evaluation.watching import watch
from puffer_train.learn.metrics import MetricsReader
from puffer_train.runs.assembly import Parts
from puffer_train.runs.ranks import Ranks
from puffer_train.runs.recorder import BEST_METRICS, Recorder
from puffer_train.runs.saved import TrainedPolicy
from puffer_train.runs.signals import Interruptions

VIDEO_STEPS = 1000
DEFAULT_EPISODES = {True: 1024, False: 32}  # by whether the environment is native
# Beyond the seeds of `puffer eval`, which can then score the best on episodes that did not pick it.
_SEED_SHIFT = 2**31


def check_settings(config: Config, source: Any, eval_env: Any, has_folder: bool) -> None:
    """Before anything is opened."""
    settings = config.eval
    if settings.every_steps is None:
        idle = {"eval.target": settings.target is not None, "eval_env": eval_env is not None}
        for name in (name for name, is_given in idle.items() if is_given):
            raise UsageError(f"{name} needs evaluations. Set eval.every_steps too.")
    elif is_ready(source) and eval_env in (None, source):
        raise UsageError(
            "Evaluation needs an environment of its own, and this one is made already. Pass a "
            "callable as env=, or a second environment as eval_env=."
        )
    elif settings.video and not has_folder:
        raise UsageError("eval.video needs a run folder to write to. Set it to false.")


class Evaluator(Hook):
    """Every evaluation plays the same episodes, so it depends on the weights alone.

    All that it remembers is in the run's latest metrics, which a checkpoint holds.
    """

    def __init__(
        self,
        parts: Parts,
        ranks: Ranks,
        clock: Clock,
        metrics: MetricsReader,
        recorder: Recorder,
        interruptions: Interruptions,
        on_video: Callable[[Path], None],
    ) -> None:
        self._parts, self._ranks, self._clock, self._metrics = parts, ranks, clock, metrics
        self._recorder, self._interruptions, self._on_video = recorder, interruptions, on_video
        self._settings = recorder.config.eval
        self._players: list[Player] = []  # the one that is scored, then any that is filmed
        self._due = self._is_best = False
        self._video: Path | None = None
        metrics.promise("eval_return")

    def open(self, config: Config, source: Any, eval_env: Any) -> None:
        """`config` is without what `Trainer.set` has changed, so that scores stay comparable."""
        self._ranks.by_first(lambda: self._open(config, source, eval_env))

    def _open(self, config: Config, source: Any, eval_env: Any) -> None:
        weights, settings = self._parts.weights, self._settings
        agent = TrainedPolicy(weights, weights.spaces, config)
        source, parameters = (source, config.env) if eval_env is None else (eval_env, {})
        episodes = settings.episodes or DEFAULT_EPISODES[is_native(source)]
        seed = config.base.seed + _SEED_SHIFT
        # Training has given the same notes of the same environment.
        with notes.only(lambda *_: eval_env is not None), self._apart():
            for count, filmed in [(episodes, False), (1, True)][: 1 + settings.video]:
                options = scoring_options(
                    config, source, parameters, count, MAX_STEPS, seed, weights.device, filmed
                )
                player = Player(agent, source, options, config.base.engine, settings.greedy)
                self._players.append(player)
                if player.environment.shares_a_copy_with(self._parts.environment):
                    raise UsageError(
                        f"{player.environment.name} gave the same object again, and evaluation "
                        "needs an environment of its own. Make a new one in each call."
                    )
                if filmed:
                    player.environment.frame()  # one that cannot render says so now

    def has_reached_target(self, run: RunState) -> bool:
        latest, target = run.latest, self._settings.target
        is_current = latest.get("eval_step") == run.step
        return target is not None and is_current and latest["eval_return"] >= target

    def after_update(self, run: RunState) -> None:
        every = self._settings.every_steps
        assert every is not None
        if run.step // every > (run.latest.get("eval_step") or 0) // every or run.finished:
            self._due = run.wants_report = run.wants_sync = True

    def before_reports(self, run: RunState) -> None:
        due, self._due = self._due, False
        if not due:
            return
        began = self._clock.paused_seconds
        with self._clock.paused(), self._interruptions.abandonable():
            found = self._ranks.by_first(lambda: self._evaluate(run.step))
        best = run.latest.get("best_eval_return")
        self._is_best = best is None or found["eval_return"] > best
        if self._is_best:
            found |= dict(zip(BEST_METRICS, (found["eval_return"], run.step), strict=True))
        self._metrics.amend(run, found, eval=self._clock.paused_seconds - began)
        run.reached_target = self.has_reached_target(run)

    def after_sync(self, run: RunState) -> None:
        if self._is_best:
            self._is_best = False
            self._recorder.save_best()
        if video := self._video:
            self._video = None
            self._on_video(video)

    def fail(self, run: RunState, error: BaseException) -> None:
        self._due = self._is_best = False

    def close(self) -> None:
        while self._players:
            self._players.pop().close()

    def _evaluate(self, step: int) -> Report:
        scored, *filmed = self._players
        with self._apart():
            scored.rewind(self._parts.weights)
            fields = score(scored, MAX_STEPS, self._recorder.config)
            for player in filmed:
                assert self._recorder.run_dir is not None
                path = self._recorder.run_dir / "videos" / f"step-{step}.mp4"
                player.rewind(self._parts.weights)
                watch(player.environment, player.collector, path, None, VIDEO_STEPS)
                self._video = path
        own = {f"eval_{k}": x for k, x in fields.items() if k not in Evaluation.__annotations__}
        ours = {"eval_return": fields["episode_return"], "eval_length": fields["episode_length"]}
        return ours | {k: x for k, x in own.items() if k not in ours} | {"eval_step": step}

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        """The user's own modules may draw from torch's generators, which training goes on with."""
        weights = self._parts.weights
        with contextlib.ExitStack() as stack:
            if weights.own_code:
                gpus = [weights.device.index] if weights.device.type == "cuda" else []
                stack.enter_context(lazy_torch.loaded().random.fork_rng(gpus))
            yield
