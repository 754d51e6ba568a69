"""What training and evaluation return: the fields of `--json`, as attributes."""

from types import SimpleNamespace
from typing import Any


class Result(SimpleNamespace):
    def __getitem__(self, name: str) -> Any:
        """For a metric whose name is no identifier."""
        return vars(self)[name]

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))


class Summary(Result):
    """Also holds the latest value of every metric, the environment's own among them."""

    steps: int
    seconds: float
    startup_seconds: float | None
    sps: float | None
    episode_return: float | None
    engine: str
    precision: str  # that the engine's matrix products really have
    device: str
    run_dir: str | None
    checkpoint: str | None
    stopped_by: str | None  # "SIGINT", "SIGTERM" or "SIGHUP"
    reached_target: bool | None  # None without eval.target


class Evaluation(Result):
    """Also holds the mean of each of the environment's own metrics."""

    episodes: int
    unfinished: int
    episode_return: float
    episode_return_std: float
    episode_return_ci95: list[float] | None  # of the mean; None for one episode
    episode_length: float
    engine: str
    device: str
