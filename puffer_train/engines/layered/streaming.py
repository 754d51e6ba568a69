"""Whether a rollout is one kernel that streams the weights: csrc/cuda/fused/streaming_actor.h."""

from dataclasses import replace

from puffer_train.backend import cuda
from puffer_train.engines.fused_cuda_shape import MOST_FEATURES, MOST_OUTPUTS, TILE_BYTES
from puffer_train.engines.fused_rollout import (
    SIDE,
    ActorPlan,
    RolloutPlan,
    board_bytes,
    possible_trials,
    tiles_for,
)
from puffer_train.games.environment import NativeEnvironment
from puffer_train.policy.initial import HEAD_SIZE, delta_heads
from puffer_train.policy.weights import Weights

_WARPS, _MOST_THREADS = 8, 384  # more would leave the team too few registers
# A step's microseconds, as an H100 takes them. A block of the one kernel waits for its barriers and
# its game, and reads all the weights. Otherwise each layer is launched, and moves its state.
_BLOCK_STEP, _BLOCK_BYTES_PER_MICROSECOND = 4.0, 50e3
_STEP, _LAYER_STEP, _OPERATIONS_PER_MICROSECOND, _BYTES_PER_MICROSECOND = 18.0, 5.0, 5e8, 3e6


def may_stream(weights: Weights) -> bool:
    """Whether any game could be played so."""
    layout = weights.layout
    small = layout.features <= MOST_FEATURES and layout.head_size <= MOST_OUTPUTS
    return small and _streamed(weights, 1) < _launched(weights, 1)


def largest_actor(weights: Weights) -> ActorPlan | None:
    """Of one tile, in a block that does nothing else."""
    room = cuda.card(weights.device).shared_bytes - board_bytes(weights.layout)
    plans = (_actor(weights, agents) for agents in range(SIDE, 0, -1))
    return next((plan for plan in plans if plan.shared_bytes <= room), None)


def streaming_plan(
    game: NativeEnvironment, weights: Weights, opponents: bool
) -> RolloutPlan | None:
    """With as many worlds to a block as fit, if that is quicker than a launch for each layer."""
    card, agents = cuda.card(weights.device), game.agents_per_world
    one_wave = -(-game.num_worlds // card.multiprocessors)
    most = min(max(SIDE // agents, one_wave), 2 * SIDE // agents)
    for worlds in range(most, 0, -1):
        if (plan := _plan(game, weights, worlds, opponents)).fits(game, weights):
            waves = -(-one_wave // worlds)
            even = _plan(game, weights, -(-one_wave // waves), opponents) if waves > 1 else plan
            return even if _streamed(weights, waves) < _launched(weights, game.num_agents) else None
    return None


def _streamed(weights: Weights, waves: int) -> float:
    return waves * (_BLOCK_STEP + 2 * len(weights.parameters) / _BLOCK_BYTES_PER_MICROSECOND)


def _launched(weights: Weights, agents: int) -> float:
    launches = weights.config.num_layers * (3 if weights.config.cell == "gated_delta" else 1)
    each = 2 * len(weights.parameters) / _OPERATIONS_PER_MICROSECOND
    each += 8 * weights.state_size / _BYTES_PER_MICROSECOND
    return _STEP + launches * _LAYER_STEP + agents * each


def _plan(game: NativeEnvironment, weights: Weights, worlds: int, opponents: bool) -> RolloutPlan:
    actor = _actor(weights, worlds * game.agents_per_world)
    plan = RolloutPlan(worlds, actor, possible_trials(game, weights.layout), opponents)
    return plan if plan.threads <= _MOST_THREADS else replace(plan, trials=0)


def _actor(weights: Weights, agents: int) -> ActorPlan:
    config = weights.config
    tiles, rows, delta = tiles_for(agents), config.hidden_size // SIDE, config.cell == "gated_delta"
    size = tiles * (tiles_for(weights.layout.features + 1) + 2 * rows) * TILE_BYTES + 256 * rows
    size += 4 * weights.state_size * (agents if delta else tiles * SIDE) + 16
    if delta:
        heads = delta_heads(config.hidden_size)
        size += tiles * (tiles_for(heads * (4 * HEAD_SIZE + 2)) + 1) * TILE_BYTES
    constants = {"PT_STREAMED": _WARPS, "PT_DELTA": delta, "PT_BLOCKS": 1}
    return ActorPlan(agents, _WARPS * cuda.WARP, size, constants)
