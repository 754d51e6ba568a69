"""A native game's whole rollout as one kernel on a GPU: csrc/cuda/fused_collect.cu."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from puffer_train.backend import arrays, cuda
from puffer_train.backend.arguments import pack, view
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import HiddenState, Rollout
from puffer_train.core.schema import Layout
from puffer_train.engines.base import Engine, RngKey
from puffer_train.games.environment import GameEnvironment, NativeEnvironment
from puffer_train.policy.weights import Weights

SIDE = 16  # of a tile
_MOST_AGENTS = 32  # of a world
_MOST_TRIALS, _MOST_TRIAL_BYTES = 6, 256  # of actions that scouts try, and of their world


def tiles_for(size: int) -> int:
    return -(-size // SIDE)


def board_bytes(layout: Layout) -> int:
    return tiles_for(layout.head_size + 1) * SIDE * 40 * 4


def policy_constants(weights: Weights) -> dict[str, object]:
    """Those of csrc/cuda/fused/shape.h."""
    config, layout = weights.config, weights.layout
    return {
        "PT_HIDDEN": config.hidden_size,
        "PT_LAYERS": config.num_layers,
        "PT_FEATURES": layout.features,
        "PT_MINGRU": config.cell == "mingru",
        "PT_ACTIONS": ",".join(map(str, (layout.continuous, *layout.heads))),
        "PT_MASKED": layout.masked and layout.logits > 0,
    }


def policy_view(weights: Weights, tiles: Array) -> bytes:
    scaling = weights.scaling
    numbers = (scaling.center, scaling.scale, scaling.limit, weights.log_std, weights.parameters)
    return pack(tiles, *numbers)


def key_view(rng: RngKey) -> bytes:
    return pack(rng.step, rng.seed, rng.first_agent, rng.greedy)


def possible_trials(game: NativeEnvironment, layout: Layout) -> int:
    """How many actions scouts would try in each world, or 0 if they cannot."""
    one_choice = game.agents_per_world == layout.action_size == len(layout.heads) == 1
    small = layout.logits <= _MOST_TRIALS and game.worlds.shape[1] <= _MOST_TRIAL_BYTES
    return layout.logits * (one_choice and small)


@dataclass(frozen=True)
class ActorPlan:
    """How a block takes its agents through the network."""

    agents: int
    team: int  # the threads that do it
    shared_bytes: int
    constants: Mapping[str, object]


@dataclass(frozen=True)
class RolloutPlan:
    """How the kernel is laid over a card."""

    worlds: int  # in a block
    actor: ActorPlan
    trials: int
    opponents: bool

    @property
    def threads(self) -> int:
        return self.actor.team + cuda.WARP * (1 + -(-self.worlds * self.trials // cuda.WARP))

    def tiles(self, game: NativeEnvironment) -> int:
        return tiles_for(self.worlds * game.agents_per_world)

    def shared_bytes(self, game: NativeEnvironment, layout: Layout) -> int:
        """A little more than is needed."""
        row = 4 * (layout.features + 8)
        slot = row * (2 + game.truncates) + 4 * layout.action_size + layout.logits + 32
        slot += (self.trials + 1) * game.worlds.shape[1] if self.trials else 0
        actors = self.actor.shared_bytes * (1 + self.opponents)
        return self.tiles(game) * SIDE * slot + row + actors + 2 * board_bytes(layout) + 128

    def fits(self, game: NativeEnvironment, weights: Weights) -> bool:
        if game.agents_per_world > _MOST_AGENTS or game.is_crowd:
            return False
        return self.shared_bytes(game, weights.layout) <= cuda.card(weights.device).shared_bytes


class FusedGpuEngine(Engine):
    """What the resident and the layered engine share."""

    name = "fused"
    capturable, uses_torch = True, False
    tiles: Array  # the weights as a block's actor reads them, if one can

    @abstractmethod
    def actor_plan(self) -> ActorPlan | None:
        """For one tile of agents at most. None if the policy is too large for a block."""

    @abstractmethod
    def rollout_plan(self, game: NativeEnvironment, opponents: bool = False) -> RolloutPlan | None:
        """None if the game is better stepped apart, or has to be."""

    def fuses(self, game: GameEnvironment, opponents: bool = False) -> bool:
        assert isinstance(game, NativeEnvironment)
        return self.rollout_plan(game, opponents) is not None

    def collect(
        self,
        game: GameEnvironment,
        hidden: HiddenState,
        rng: RngKey,
        rollout: Rollout,
        opponents: bytes = b"",
    ) -> None:
        assert isinstance(game, NativeEnvironment)
        weights, plan = self.weights, self.rollout_plan(game, bool(opponents))
        assert plan
        device, shared = weights.device, plan.shared_bytes(game, weights.layout)
        module = cuda.module(
            "fused_collect.cu",
            **policy_constants(weights),
            **game.kernel_constants,
            **plan.actor.constants,
            PT_AGENTS=game.agents_per_world,
            PT_TIME_LIMIT=game.truncates,
            PT_SCOUTS=plan.trials > 0,
            PT_OPPONENTS=plan.opponents,
            PT_TILES=plan.tiles(game),
            PT_WORLDS=plan.worlds,
            PT_SHARED_BYTES=shared,
        )
        if rollout.magnitudes is None:
            rollout.magnitudes = arrays.full((weights.layout.features,), "float32", device)
        own = pack(game.num_worlds, rollout.horizon) + view(hidden) + key_view(rng)
        own += pack(game.episode_quota) + opponents
        sizes = -(-game.num_worlds // plan.worlds), plan.threads
        arguments = (policy_view(weights, self.tiles), game.batch, view(rollout), own)
        module.launch("fused_collect", device, *sizes, *arguments, shared_bytes=shared)
        arrays.advance(rng.step, rollout.horizon)
