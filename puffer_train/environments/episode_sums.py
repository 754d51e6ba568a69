"""The numbers of an info that `vec.summed_metrics` names, added up over each episode."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from puffer_train.core.spaces.infos import is_one_each
from puffer_train.core.spaces.values import Converter

Entries = Mapping[str, tuple[Any, Any]]  # as `Converter.entries` gives them


class SummedNames:
    """`name in` it, if one of the key's patterns fits."""

    def __init__(self, key: str | None) -> None:
        words = filter(None, map(str.strip, (key or "").split(",")))
        self._patterns = {word: re.escape(word).replace(r"\*", ".*") for word in words}
        self._fits = functools.lru_cache(1024)(
            re.compile("|".join(self._patterns.values())).fullmatch
        )

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def __contains__(self, name: str) -> bool:
        return bool(self._patterns and self._fits(name))

    def unused(self, names: Iterable[str]) -> list[str]:
        """The patterns that fit none of these."""
        patterns = self._patterns.items()
        return [word for word, one in patterns if not any(re.fullmatch(one, x) for x in names)]


class EpisodeSums:
    """Those of one copy's agents, on the host."""

    def __init__(self, names: SummedNames, agents: int, converter: Converter) -> None:
        self._names, self._agents, self._converter = names, agents, converter
        self._sums: dict[str, np.ndarray] = {}

    def add(self, row: int, info: Any) -> None:
        """One agent's info of one step."""
        entries = self._converter.entries(info) if isinstance(info, Mapping) else {}
        self._add_to(row, {name: x for name, (x, _) in entries.items() if name in self._names})

    def add_batch(self, rows: np.ndarray, entries: Entries) -> None:
        """A batch's, for the flagged agents."""
        for name, (value, given) in entries.items():
            if name not in self._names:
                continue
            chosen = rows if given is None else rows & given
            is_plain = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
            if is_plain and value.shape == rows.shape and np.isfinite(value[chosen]).all():
                self._of(name)[chosen] += value[chosen]
                continue
            for row in np.flatnonzero(chosen).tolist():
                self._add_to(row, {name: value[row] if is_one_each(value, len(rows)) else value})

    def finish(self, row: int, metrics: dict[str, float]) -> dict[str, float]:
        """The metrics of an episode's last step, with the sums in their places."""
        own = {name: sums.item(row) for name, sums in self._sums.items()}
        for sums in self._sums.values():
            sums[row] = 0
        return {name: x for name, x in metrics.items() if name not in self._names} | own

    def clear(self) -> None:
        self._sums.clear()

    def _add_to(self, row: int, values: dict[str, Any]) -> None:
        for name, number in self._converter.numbers(values).items():
            self._of(name)[row] += number

    def _of(self, name: str) -> np.ndarray:
        if name not in self._sums:
            self._sums[name] = np.zeros(self._agents)
        return self._sums[name]
