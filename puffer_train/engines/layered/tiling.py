"""How a product is cut up for a card: see csrc/cuda/layered/pipeline.h."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from puffer_train.backend.cuda import Card
from puffer_train.engines.layered.panels import PANEL_BYTES

THREADS = 384
_OTHER_SHARED_BYTES, _MOST_STAGES = 35 * 1024, 8
# What the choice goes by, in cycles of one multiprocessor.
_PANEL_PRODUCT, _PANEL_FROM_CACHE, _PANEL_FROM_MEMORY = 128, 170, 630
_FINISHING, _FINISHING_A_PANEL = 800, 500


def is_hopper(card: Card) -> bool:
    return card.architecture == 90


@dataclass(frozen=True)
class Tiling:
    rows: int  # of a team's panels
    columns: int
    turns: bool
    paired: bool = False
    splits: int = 1

    @property
    def block_rows(self) -> int:
        return self.rows if self.turns else 2 * self.rows

    @property
    def stage_bytes(self) -> int:
        return (self.block_rows + self.columns) * PANEL_BYTES

    def stages(self, card: Card) -> int:
        return min(_MOST_STAGES, (card.shared_bytes - _OTHER_SHARED_BYTES) // self.stage_bytes)

    def shared_bytes(self, card: Card) -> int:
        return self.stages(card) * self.stage_bytes + _OTHER_SHARED_BYTES

    def constants(self, card: Card) -> dict[str, object]:
        return {
            "PT_HOPPER": is_hopper(card),
            "PT_ROWS": self.rows,
            "PT_COLUMNS": self.columns,
            "PT_TURNS": self.turns,
            "PT_PAIRED": self.paired,
            "PT_STAGES": self.stages(card),
            "PT_SHARED_BYTES": self.shared_bytes(card),
        }

    def items(self, rows: int, columns: int) -> int:
        return -(-rows // self.block_rows) * -(-columns // self.columns) * self.splits

    def blocks(self, items: int, card: Card) -> int:
        return min(items, card.multiprocessors)

    def cycles(self, sizes: "tuple[ProductSize, ...]", card: Card) -> float:
        items = sum(self.items(size.rows, size.columns) for size in sizes)
        rounds = -(-items // self.blocks(items, card))
        depth = -(-max(size.depth for size in sizes) // self.splits)
        multiplying = depth * max(
            self.block_rows * self.columns * _PANEL_PRODUCT,
            (self.block_rows + self.columns) * _PANEL_FROM_CACHE,
        )
        finishing = _FINISHING + self.rows * self.columns * _FINISHING_A_PANEL
        busy = rounds * (multiplying + finishing)
        if self.turns:
            alone = -(-rounds // 2) * (multiplying + finishing)
            busy = max(rounds * multiplying + finishing, alone)
        read = sum((size.rows + size.columns) * size.depth for size in sizes)
        written = self.splits * sum(size.rows * size.columns for size in sizes)
        each = _PANEL_FROM_MEMORY / card.multiprocessors
        # Where memory is the limit, the least busy still wins a tie.
        return max(busy, read * each) + busy / 16 + 2 * written * each


@dataclass(frozen=True)
class ProductSize:
    """Of a product, in panels."""

    rows: int
    columns: int
    depth: int


def _candidates(card: Card, split: bool) -> Iterator[Tiling]:
    """A team has registers for six panels of sums on Hopper, and for three elsewhere."""
    yield from (Tiling(1, 1, True), Tiling(1, 2, True), Tiling(1, 1, False), Tiling(1, 2, False))
    if is_hopper(card):
        yield from (Tiling(2, 2, True), Tiling(1, 4, True), Tiling(1, 4, False))
    if split:
        yield Tiling(3, 2, False) if is_hopper(card) else Tiling(3, 1, False)


def tilings(card: Card, sizes: tuple[ProductSize, ...], split: bool) -> Iterator[Tiling]:
    """A `split` product has no ending, and may be left in shares."""
    for whole in _candidates(card, split):
        if whole.stages(card) < 2:
            continue
        items, depth = whole.items(sizes[0].rows, sizes[0].columns), sizes[0].depth
        counts = {min(max(n * card.multiprocessors // items, 1), depth) for n in (1, 2, 3)}
        yield from (replace(whole, splits=splits) for splits in (sorted(counts) if split else [1]))


@functools.cache
def best_tiling(card: Card, sizes: tuple[ProductSize, ...], split: bool = False) -> Tiling:
    """By a fixed rule and never by timing, as the shares decide the bits of a sum."""
    return min(tilings(card, sizes, split), key=lambda x: x.cycles(sizes, card))
