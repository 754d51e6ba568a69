"""A group, from its config or its folder to each run's summary."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from puffer_train.backend.devices import seems_a_gpu
from puffer_train.config import Config, recorded
from puffer_train.config.config import entries_of, respelt
from puffer_train.core import extras, notes
from puffer_train.core.errors import RunError, UsageError
from puffer_train.core.results import Summary
from puffer_train.core.stopping import StopRequest, pass_on
from puffer_train.environments import is_native
from puffer_train.many.jobs import Jobs
from puffer_train.many.orders import Ended, Noted, Opened, Orders
from puffer_train.many.status import Display, GroupStatus, unseen
from puffer_train.report.text import short_name
from puffer_train.runs.group import GROUP_CONFIG, Manifest, Member, members_of

_MOST_FAILURE_NOTES = 5


def train_many(
    config: Config,
    seeds: Iterable[int],
    vary: Mapping[str, Iterable[Any]] | None = None,
    *,
    jobs: int | None = None,
    init: str | os.PathLike[str] | None = None,
    **code: Any,
) -> list[Summary]:
    """Train each seed under each combination of `vary`, such as {"train.gamma": [0.9, 0.99]}.

    A summary also has `seed`, `settings` and `failure`. `code` is Trainer's `env`, `encoder`,
    `policy` or `loss`. SIGINT or SIGTERM saves the runs, and then raises as in `Trainer.run`.
    """
    if not isinstance(config, Config):
        raise UsageError(f"train_many takes a config first, not a {type(config).__name__}.")
    return _summaries(GroupPlan.new(config, seeds, vary or {}, init).train(jobs, code))


def resume_many(
    group: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    jobs: int | None = None,
    **code: Any,
) -> list[Summary]:
    """Go on with a group's runs. One that failed goes on from its last checkpoint."""
    return _summaries(GroupPlan.resumed(Path(group), overrides).train(jobs, code))


def _summaries(result: Mapping[str, Any]) -> list[Summary]:
    if result["stopped_by"]:
        pass_on(signal.Signals[result["stopped_by"]])
    return [Summary(**run) for run in result["runs"]]


@dataclass
class GroupPlan:
    config: Config
    manifest: Manifest
    folder: Path | None = None  # of one that is resumed
    overrides: dict[str, Any] = field(default_factory=dict)  # that are new

    @classmethod
    def new(
        cls, config: Config, seeds: Iterable[int], vary: Mapping[str, Any], init: Any
    ) -> "GroupPlan":
        weights = init and str(Path(init).expanduser().absolute())
        return cls(config, Manifest(members_of(config, seeds, vary), weights))

    @classmethod
    def resumed(cls, folder: Path, overrides: Mapping[str, Any] | None) -> "GroupPlan":
        folder = folder.expanduser().absolute()
        manifest = Manifest.read(folder)
        config = recorded.read(folder / GROUP_CONFIG, None)[0].replace(manifest.overrides)
        entries = respelt(entries_of(overrides), config.base.env_name)
        config, fixed = config.layered(entries), ("base.seed", "base.run_dir")
        for entry in entries:
            if entry.name in fixed or any(entry.name in run.settings for run in manifest.runs):
                raise UsageError(f"Each run of {folder} keeps its own {entry.name}.")
        return cls(config, manifest, folder, {entry.name: config[entry.name] for entry in entries})

    def train(
        self,
        jobs: int | None,
        code: Mapping[str, Any],
        display: Display = unseen,
        tensorboard: bool = False,
        wandb: dict[str, Any] | None = None,
        may_fork: bool = False,
    ) -> dict[str, Any]:
        """The fields of `train --seeds --json`. A process that is ours alone `may_fork`."""
        began, config = time.perf_counter(), self.config
        _check_arguments(jobs, code, tensorboard, wandb)
        under_torchrun = {"LOCAL_RANK", "MASTER_ADDR"} <= os.environ.keys()
        local_rank = int(os.environ["LOCAL_RANK"]) if under_torchrun else None
        native = is_native(code.get("env") or config.base.env_name)
        share = -(
            -len(self.manifest.runs) // int(os.environ["WORLD_SIZE"] if under_torchrun else 1)
        )
        stop = StopRequest()
        with contextlib.ExitStack() as stack:
            pool = stack.enter_context(
                contextlib.closing(
                    Jobs(seems_a_gpu(config.base.device), share, jobs, native, may_fork)
                )
            )
            # These load NumPy, which the jobs must not wait for.
            from puffer_train.many import keeping
            from puffer_train.runs.ranks import Ranks

            ranks = Ranks.join()

            def begin() -> Path:
                folder = self.folder or keeping.new_group_folder(config)
                stack.enter_context(keeping.held(folder))
                if self.folder is None:
                    keeping.write_manifest(folder, self.manifest, config)
                return folder

            folder = ranks.by_first(begin)
            logging = tensorboard, wandb and wandb | {"group": wandb["group"] or folder.name}
            overrides = self.manifest.overrides | self.overrides
            init = self.manifest.init
            orders = Orders(folder, config, overrides, dict(code), init, *logging, local_rank)
            own = self.manifest.runs[ranks.rank :: ranks.size]
            status = GroupStatus(short_name(config.base.env_name or "the environment"), len(own))
            with stop.listening(), (display if ranks.rank == 0 else unseen)(status) as show:
                pool.train(orders, own, stop, self._listener(folder, status, pool, show))
            ended: dict[str, Ended] = {}
            with ranks.together():
                for part in ranks.from_all(status.ended):
                    ended |= part
                received = ranks.largest(stop.received or 0)
        stopped_by = signal.Signals(received).name if received else None
        runs = [_outcome(x, ended.get(x.name), folder, stopped_by) for x in self.manifest.runs]
        return _result(runs, folder, stopped_by) | {"seconds": time.perf_counter() - began}

    def _listener(
        self, folder: Path, status: GroupStatus, pool: Jobs, show: Callable[[], None]
    ) -> Callable[[object], None]:
        from puffer_train.many import keeping
        from puffer_train.runs.checkpoint import storable

        is_news, has_opened = notes.first_of_its_kind("lag", "done"), False

        def hear(message: object) -> None:
            nonlocal has_opened
            status.take(message, pool.count)
            if isinstance(message, Noted) and is_news(*message):
                of_one = "In at least one run: " * (message.topic == "postmortem")
                notes.note(of_one + message.message, message.topic)
            elif isinstance(message, Opened) and not has_opened:
                has_opened = True
                if self.overrides:  # for the runs that this command does not reach
                    overrides = self.manifest.overrides | storable(self.overrides)
                    keeping.write_manifest(folder, replace(self.manifest, overrides=overrides))
            elif isinstance(message, Ended):
                if message.failure and not has_opened and (self.overrides or not self.folder):
                    if not (self.folder or any(folder.glob("*/"))):
                        keeping.withdraw(folder)
                    raise (UsageError if message.is_mistake else RunError)(message.failure)
                keeping.mark(folder / message.name, message.failure)
                if message.failure and len(status.failures()) <= _MOST_FAILURE_NOTES:
                    notes.note(f"{message.name} failed: {message.failure.splitlines()[0]}")
            show()

        return hear


def _check_arguments(jobs: Any, code: Mapping[str, Any], tensorboard: bool, wandb: Any) -> None:
    if not (jobs is None or (isinstance(jobs, int) and jobs > 0)):
        raise UsageError(f"jobs must be a whole number above 0, not {jobs!r}.")
    for name in code.keys() - {"env", "encoder", "policy", "loss"}:
        raise UsageError(f"A group takes env, encoder, policy and loss, but no {name}.")
    if hasattr(code.get("env"), "step") and not isinstance(code["env"], type):
        raise UsageError("Each run needs its own environment: give a function that makes one.")
    if tensorboard:
        extras.require("tensorboard", extra="tensorboard", purpose="Logging to TensorBoard")
    if wandb:
        extras.require("wandb", extra="wandb", purpose="Logging to wandb")


def _outcome(
    run: Member, ended: Ended | None, group: Path, stopped_by: str | None
) -> dict[str, Any]:
    summary = ended and ended.summary
    if not summary:
        summary = dict.fromkeys(Summary.__annotations__) | {"steps": 0, "seconds": 0.0}
        summary |= {"run_dir": str(group / run.name), "stopped_by": None if ended else stopped_by}
    if summary["stopped_by"] and stopped_by:  # which its job was told of by SIGTERM
        summary |= {"stopped_by": stopped_by}
    own = {"seed": run.seed, "settings": run.settings, "failure": ended and ended.failure}
    return summary | {f"env_{name}": summary[name] for name in own.keys() & summary} | own


def _result(runs: list[dict[str, Any]], folder: Path, stopped_by: str | None) -> dict[str, Any]:
    from puffer_train.evaluation.intervals import mean_and_interval

    failed = [run for run in runs if run["failure"]]
    if len(failed) == len(runs):
        raise RunError(f"Every run in {folder} failed. The first: {failed[0]['failure']}")
    returns = [run["episode_return"] for run in runs if not run["failure"]]
    mean, interval = mean_and_interval([x for x in returns if x is not None])
    return {
        "runs": runs,
        "run_dir": str(folder),
        "failed": len(failed),
        "stopped_by": stopped_by,
        "episode_return": mean,
        "episode_return_ci95": interval,
    }
