"""Which policies the resident GPU kernels cover, and the sizes that they are compiled with.

The byte counts mirror structs of csrc/cuda/fused, which assert them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import gt

from puffer_train.backend.cuda import Card
from puffer_train.core.schema import Layout
from puffer_train.engines.fused_rollout import (
    SIDE,
    ActorPlan,
    RolloutPlan,
    board_bytes,
    possible_trials,
    tiles_for,
)
from puffer_train.games.environment import NativeEnvironment
from puffer_train.policy.weights import Weights

WIDTHS = (32, 64, 128)
MOST_LAYERS, MOST_FEATURES, MOST_OUTPUTS = 4, 639, 63
TILE_BYTES = 512
BUNDLE, CHUNK_STEPS = 4, 8  # sequences and steps
_OPPONENTS_REGISTERS = 48  # for their state, their scaling and the weights on their way


def is_best_resident(weights: Weights, card: Card) -> bool:
    """With Hopper's products the layered engine is the faster from a width of 128 on."""
    is_narrow = weights.config.hidden_size < 128 or card.architecture != 90
    return is_narrow and is_resident(weights, card)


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

    def actor_plan(self, agents: int, constants: Mapping[str, object]) -> ActorPlan:
        size = tiles_for(agents) * (self.input_tiles + 2 * self.warps) * TILE_BYTES
        return ActorPlan(agents, self.team, size, constants)

    def rollout_plan(self, game: NativeEnvironment, card: Card, opponents: bool) -> RolloutPlan:
        tiles = tiles_for(game.agents_per_world)
        worlds = max(tiles * SIDE // game.agents_per_world, 1)
        # At width 32 the network's step is too short to hide the game's.
        trials = possible_trials(game, self.layout) * (self.hidden > 32)
        crowded = -(-game.num_worlds // worlds) > card.multiprocessors
        registers = 4 * self._strip_tiles + 6 * -(-self.input_tiles // self.warps)
        registers += 8 * self.layers * tiles + _OPPONENTS_REGISTERS * opponents
        blocks = 2 if crowded and self.hidden == 64 else 1
        room = 170 if blocks == 1 and self.hidden < 128 else 100
        constants = {"PT_HELD": registers <= room, "PT_BLOCKS": blocks}
        actor = self.actor_plan(worlds * game.agents_per_world, constants)
        return RolloutPlan(worlds, actor, trials, opponents)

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
        loss = x + 2 * self.head_tiles * TILE_BYTES + board_bytes(self.layout) + 4 * self._numbers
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

    @property
    def _has_weight_pass(self) -> bool:
        return self.gates * self.hidden > 192

    @property
    def _strip_tiles(self) -> int:
        return self.input_tiles + self.layers * self.gates * self.warps

    @property
    def _numbers(self) -> int:
        return 6 + self.layout.continuous
