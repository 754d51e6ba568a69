"""Which policies the resident GPU kernels cover, and the sizes that they are compiled with.

The byte counts mirror structs of csrc/cuda/fused, which assert them.
"""

from dataclasses import dataclass
from operator import gt

from puffer_train.backend.cuda import Card
from puffer_train.core.schema import Layout
from puffer_train.policy.weights import Weights

WIDTHS = (32, 64, 128)
MOST_LAYERS, MOST_FEATURES, MOST_OUTPUTS = 4, 639, 63
MOST_AGENTS = 32  # of a world, for `collect`
MOST_TRIALS, MOST_TRIAL_BYTES = 6, 256  # of actions that scouts try, and of their world
SIDE, TILE_BYTES = 16, 512
BUNDLE, CHUNK_STEPS = 4, 8  # sequences and steps


def tiles_for(size: int) -> int:
    return -(-size // SIDE)


def is_resident(weights: Weights, card: Card) -> bool:
    """Whether a block can hold any one of the policy's matrices, and train it there."""
    config, layout = weights.config, weights.layout
    if config.cell not in ("mingru", "mlp") or config.hidden_size not in WIDTHS:
        return False
    sizes = (config.num_layers, layout.features, layout.head_size)
    if any(map(gt, sizes, (MOST_LAYERS, MOST_FEATURES, MOST_OUTPUTS))):
        return False
    shape = KernelShape.of(weights)
    return max(shape.step_shared_bytes + 1024, shape.gradient_shared_bytes) <= card.shared_bytes


@dataclass(frozen=True)
class Collecting:
    """How fused_collect.cu is laid over a card."""

    tiles: int  # of agents in a block
    trials: int  # the actions that scouts try in each world, or 0
    threads: int
    held: bool  # a warp keeps its tiles of the weights in registers
    blocks: int  # that a multiprocessor should have room for


@dataclass(frozen=True)
class KernelShape:
    layout: Layout
    hidden: int
    layers: int
    gates: int

    @classmethod
    def of(cls, weights: Weights) -> "KernelShape":
        config = weights.config
        gates = 3 if config.cell == "mingru" else 1
        return cls(weights.layout, config.hidden_size, config.num_layers, gates)

    @property
    def constants(self) -> dict[str, object]:
        return {
            "PT_HIDDEN": self.hidden,
            "PT_LAYERS": self.layers,
            "PT_FEATURES": self.layout.features,
            "PT_MINGRU": self.gates == 3,
            "PT_ACTIONS": ",".join(map(str, (self.layout.continuous, *self.layout.heads))),
            "PT_MASKED": self.layout.masked and self.layout.logits > 0,
        }

    @property
    def warps(self) -> int:
        return self.hidden // SIDE

    @property
    def team(self) -> int:
        return 32 * self.warps

    @property
    def input_tiles(self) -> int:
        return tiles_for(self.layout.features + 1)

    @property
    def head_tiles(self) -> int:
        return tiles_for(self.layout.head_size + 1)

    @property
    def weight_tiles(self) -> int:
        return self.warps * (self._strip_tiles + self.head_tiles)

    def collecting(self, worlds: int, agents: int, world_bytes: int, card: Card) -> "Collecting":
        """For so many worlds of so many agents each."""
        tiles, layout = tiles_for(agents), self.layout
        one_choice = agents == layout.action_size == len(layout.heads) == 1
        scouted = one_choice and layout.logits <= MOST_TRIALS and world_bytes <= MOST_TRIAL_BYTES
        trials = layout.logits * (
            scouted and self.hidden > 32
        )  # whose step is too short to hide one
        threads = self.team + 32 + 32 * -(-tiles * SIDE * trials // 32)
        crowded = -(-worlds // (tiles * SIDE // agents)) > card.multiprocessors
        registers = 4 * self._strip_tiles + 6 * -(-self.input_tiles // self.warps)
        registers += 8 * self.layers * tiles
        blocks = 2 if crowded and self.hidden == 64 else 1
        room = 170 if blocks == 1 and self.hidden < 128 else 100
        return Collecting(tiles, trials, threads, registers <= room, blocks)

    @property
    def chunk_bytes(self) -> int:
        tiles = 2 * (self.input_tiles + (self.layers + 1) * self.warps)
        tiles += 2 * self.gates * self.warps if self._has_weight_pass else 1
        return tiles * TILE_BYTES + (16 * self.team + 128) * self.layers + 128

    @property
    def share_bytes(self) -> int:
        return self.weight_tiles * TILE_BYTES + -(-self._numbers // 32) * 128

    @property
    def stages(self) -> int:
        """Of the gradient's pipelines."""
        return 3 if self.layout.features < 2 * self.hidden else 2

    @property
    def gradient_shared_bytes(self) -> int:
        """A little more than the largest of its passes needs."""
        inputs, x = (2 * tiles * TILE_BYTES for tiles in (self.input_tiles, self.warps))
        encoder = self.stages * 4 * BUNDLE * (CHUNK_STEPS * self.layout.features + 32) + inputs
        loss = x + 2 * self.head_tiles * TILE_BYTES + self._board_bytes + 4 * self._numbers
        layer = self.gates * self.warps**2 * TILE_BYTES
        forward = layer + 3 * (x + 4 * BUNDLE * self.hidden + 128)
        backward = layer + 2 * (2 * x + 16 * self.team + 256) + (self.gates + 1) * x + 128
        weights = self.stages * max(x + inputs, (self.gates + 1) * x * self._has_weight_pass)
        return max(encoder, forward, self.warps * loss + 16, backward, weights)

    @property
    def step_shared_bytes(self) -> int:
        def padded(rows: int, columns: int) -> int:
            return columns * (rows * TILE_BYTES + 32)

        warps = self.warps
        matrices = (
            (warps, self.input_tiles),
            (self.gates * warps, warps),
            (self.head_tiles, warps),
        )
        return max(padded(*tiles) + 2 * min(tiles) ** 2 * TILE_BYTES for tiles in matrices)

    def collect_shared_bytes(self, plan: Collecting, world_bytes: int, time_limit: bool) -> int:
        """A little more than is needed."""
        layout, tiles = self.layout, plan.tiles
        row = 4 * (layout.features + 8)
        slot = row * (2 + time_limit) + 4 * layout.action_size + layout.logits + 32
        slot += (plan.trials + 1) * world_bytes if plan.trials else 0
        actor = tiles * (self.input_tiles + 2 * self.warps) * TILE_BYTES
        return tiles * SIDE * slot + row + actor + 2 * self._board_bytes + 128

    @property
    def _has_weight_pass(self) -> bool:
        return self.gates * self.hidden > 192

    @property
    def _strip_tiles(self) -> int:
        return self.input_tiles + self.layers * self.gates * self.warps

    @property
    def _board_bytes(self) -> int:
        return self.head_tiles * SIDE * 40 * 4

    @property
    def _numbers(self) -> int:
        return 6 + self.layout.continuous
