"""How every benchmark trains, times, repeats over seeds and sums up."""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import psutil

from puffer_train.cli import flags
from puffer_train.config import Config
from puffer_train.core import notes
from puffer_train.report.text import listing, rounded

if TYPE_CHECKING:
    from puffer_train.trainer import Trainer

Work = Callable[[], Any]


@contextlib.contextmanager
def bare_trainer(config: Config) -> Iterator["Trainer"]:
    """A benchmark scores the last policy itself, so it does not care that episode_return lags."""
    from puffer_train.trainer import Trainer

    with (
        notes.only(lambda _, topic: topic != "lag"),
        Trainer(config, reporters=[], run_folder=False) as trainer,
    ):
        yield trainer


def steps_per_second(config: Config) -> float:
    with bare_trainer(config) as trainer:
        return trainer.run().sps or 0.0


def seconds_a_call(work: Work, calls: int = 1, *, on_gpu: bool = False) -> float:
    """By the host's clock, or by the current GPU's."""
    if not on_gpu:
        began = time.perf_counter()
        for _ in range(calls):
            work()
        return (time.perf_counter() - began) / calls
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / calls


def calls_that_fill(seconds: float, work: Work) -> int:
    """About how many calls take so long, once `work` is warm."""
    work()
    return max(1, int(seconds / seconds_a_call(work)))


def calls_a_second(work: Work, seconds: float, *, on_gpu: bool = False) -> float:
    """Timed for about so long."""
    return 1 / seconds_a_call(work, calls_that_fill(seconds, work), on_gpu=on_gpu)


def cpu_seconds() -> float:
    """Of this process and its live workers. Other programs on the machine hardly change it."""
    workers = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)


def add_seed_arguments(parser: argparse.ArgumentParser, first: int) -> None:
    parser.add_argument("--seeds", type=flags.count, default=3, help="runs of each (default: 3)")
    parser.add_argument(
        "--first-seed", type=int, default=first, metavar="N", help=f"default: {first}"
    )


def seeds_of(args: argparse.Namespace) -> range:
    return range(args.first_seed, args.first_seed + args.seeds)


def add_pair_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", nargs="?", default="breakout", metavar="ENV")
    parser.add_argument("--pairs", type=int, default=5, help="runs of each kind (default: 5)")
    flags.accept_keys(parser)


def in_pairs(
    speed: Callable[[str, int], float], baseline: str, other: str, pairs: int
) -> tuple[dict[str, list[float]], list[float]]:
    """`speed(kind, seed)` of both kinds on each seed, and the other's ratios to the baseline."""
    speeds: dict[str, list[float]] = {baseline: [], other: []}
    for seed in range(max(1, pairs)):
        for kind in sorted(speeds, reverse=seed % 2 == 1):  # neither always goes first
            speeds[kind].append(speed(kind, seed))
    return speeds, [b / a for a, b in zip(speeds[baseline], speeds[other], strict=True)]


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def spread_text(values: Sequence[float], form: Callable[[float], str] = rounded) -> str:
    """The median, and the range if there are several."""
    middle, low, high = map(form, spread(values).values())
    return f"{middle} ({low} to {high})" if len(values) > 1 else middle


def show_over_seeds(results: Mapping[str, Sequence[Any]]) -> None:
    """A line for each name, which has a value for each seed."""

    def text(values: Sequence[Any]) -> str:
        if isinstance(values[0], bool):
            return f"{sum(values)} of {len(values)}"
        return values[0] if isinstance(values[0], str) else spread_text(values)

    print(listing({name: text(values) for name, values in results.items()}))
