"""What the two devices' training benchmarks share: figures over seeds, and their display."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from puffer_train.config import Config
from puffer_train.core.notes import note
from puffer_train.report.text import rounded
from puffer_train.trainer import Trainer

Figures = dict[str, list[Any]]  # each with a value for each seed


def over_seeds(
    parts: Mapping[str, Callable[[Any], dict[str, Any]]], trials: Sequence[Any]
) -> Figures:
    """Run each part on each trial, which has a `seed`."""
    figures: Figures = {}
    for part, measure in parts.items():
        for trial in trials:
            found = measure(trial)
            listing = "; ".join(f"{name} {rounded(value)}" for name, value in found.items())
            note(f"{part}, seed {trial.seed}: {listing}")
            for name, value in found.items():
                figures.setdefault(f"{part}: {name}", []).append(value)
    return figures


def show(figures: Figures) -> None:
    for name, values in figures.items():
        if isinstance(values[0], bool):
            text = f"{sum(values)} of {len(values)}"
        elif isinstance(values[0], str):
            text = values[0]
        elif len(values) == 1:
            text = rounded(values[0])
        else:
            middle, low, high = (rounded(f(values)) for f in (statistics.median, min, max))
            text = f"{middle} ({low} to {high})"
        print(f"{name:{max(map(len, figures))}}  {text}")


def bare_trainer(config: Config) -> Trainer:
    return Trainer(config, reporters=[], run_folder=False)


def steps_per_second(config: Config) -> float:
    with bare_trainer(config) as trainer:
        return trainer.run().sps or 0.0
