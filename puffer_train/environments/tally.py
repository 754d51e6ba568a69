"""The sums over finished episodes, with two columns for each figure that has turned up."""

import torch

from puffer_train.core.environment import TOTALS


class Tally:
    counts_metrics = True

    def __init__(self, agents: int, device: torch.device, episode_quota: int | None) -> None:
        self.episode_quota = episode_quota
        self.metric_names: tuple[str, ...] = ()
        self.totals = torch.zeros(agents, len(TOTALS), dtype=torch.float64, device=device)
        self._columns: dict[str, int] = {}

    def column_of(self, figure: str) -> int:
        """That of its sum; the next counts its episodes. A new figure makes `totals` anew."""
        if figure not in self._columns:
            self._columns[figure] = self.totals.shape[1]
            self.metric_names += (figure,)
            self.totals = torch.nn.functional.pad(self.totals, (0, 2))
        return self._columns[figure]
