"""The fused engine on a GPU, for a policy that does not fit a block."""

from puffer_train.backend import arrays
from puffer_train.backend.arguments import rows
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Decision, HiddenState, Minibatch, Observed, Rollout
from puffer_train.engines.base import Optimizer, RngKey
from puffer_train.engines.fused_cuda_shape import TILE_BYTES
from puffer_train.engines.fused_rollout import ActorPlan, FusedGpuEngine, RolloutPlan, key_view
from puffer_train.engines.layered.network import Acting, Learning
from puffer_train.engines.layered.packing import Packed
from puffer_train.engines.layered.step import Stepper
from puffer_train.engines.layered.streaming import largest_actor, may_stream, streaming_plan
from puffer_train.games.environment import NativeEnvironment
from puffer_train.policy.weights import Weights

WIDTH_UNIT = 16


def unsupported(weights: Weights, precision: str) -> str | None:
    """Why no fused engine on a GPU can run the policy, if none can."""
    if not weights.is_plain:
        return "the fused engine takes only the built-in policy on flat features"
    if weights.partly_frozen:
        return "some of the policy's weights are frozen"
    if precision != "bfloat16":
        return "on a GPU the fused engine needs train.precision = bfloat16"
    if (width := weights.config.hidden_size) % WIDTH_UNIT:
        return f"policy.hidden_size {width} is not a multiple of {WIDTH_UNIT}"
    return None


class LayeredEngine(FusedGpuEngine):
    def __init__(self, weights: Weights, optimizer: Optimizer | None) -> None:
        super().__init__(weights, optimizer)
        self._packed = Packed(weights)
        size = self._packed.tile_count * TILE_BYTES
        self.tiles = arrays.full((size,), "uint8", weights.device) if may_stream(weights) else None
        self._stepper = Stepper(self._packed, optimizer, self.tiles)
        count = len(weights.parameters) if optimizer else 0
        self._gradient = arrays.full((count,), "float32", weights.device)
        self._acting: dict[int, Acting] = {}
        self._learning: dict[tuple[int, int], Learning] = {}
        self.refresh()

    def refresh(self) -> None:
        self._stepper.refresh()

    def act(self, observed: Observed, hidden: HiddenState, rng: RngKey, out: Decision) -> None:
        rest = rows(out.actions, out.logprobs, observed.masks) + key_view(rng)
        self._acting_for(len(out.values)).decide(observed, hidden, out.values, rest, rng.step)

    def value(self, observed: Observed, hidden: HiddenState, out: Array) -> None:
        self._acting_for(len(out)).value(observed, hidden, out, None)

    def final_value(
        self, observed: Observed, hidden: HiddenState, out: Array, truncated: Array
    ) -> None:
        self._acting_for(len(out)).value(observed, hidden, out, truncated)

    def actor_plan(self) -> ActorPlan | None:
        return None if self.tiles is None else largest_actor(self.weights)

    def rollout_plan(self, game: NativeEnvironment, opponents: bool = False) -> RolloutPlan | None:
        return None if self.tiles is None else streaming_plan(game, self.weights, opponents)

    def gradient(self, rollout: Rollout, minibatch: Minibatch) -> Array:
        shape = len(minibatch.rows), rollout.horizon
        if shape not in self._learning:
            self._learning[shape] = Learning(self._packed, *shape)
        settings = self.optimizer.settings.data
        self._learning[shape].gradient(rollout, minibatch, settings, self._gradient)
        return self._gradient

    def step(self, gradient: Array) -> None:
        self._stepper.step(gradient)

    def _acting_for(self, agents: int) -> Acting:
        if agents not in self._acting:
            self._acting[agents] = Acting(self._packed, agents)
        return self._acting[agents]
