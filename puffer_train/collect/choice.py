"""Chooses the engine and the collector by fixed rules, and says why when not the fastest."""

from puffer_train.backend import arrays, cpu, cuda
from puffer_train.backend.arrays import Array
from puffer_train.collect.base import Collector
from puffer_train.collect.device import DeviceCollector, FusedCollector, SimulatorCollector
from puffer_train.collect.exchange import ExchangeCollector
from puffer_train.collect.gpu_opponents import GpuOpponents
from puffer_train.collect.host import LockstepCollector, TurnCollector
from puffer_train.collect.opponents import HostOpponents, Opponents
from puffer_train.collect.turns import MoveCollector
from puffer_train.config import Config
from puffer_train.core import notes
from puffer_train.core.device import CPU
from puffer_train.core.environment import Environment
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note
from puffer_train.engines import fused_cpu, fused_cuda_shape
from puffer_train.engines.base import ActingEngine, Engine, Optimizer, RngKey
from puffer_train.engines.fused_cuda import FusedCudaEngine
from puffer_train.engines.fused_rollout import FusedGpuEngine
from puffer_train.engines.layered import engine as layered
from puffer_train.engines.teams import teams_engine
from puffer_train.games.environment import GameEnvironment
from puffer_train.policy import Loss
from puffer_train.policy.teams import TeamWeights
from puffer_train.policy.weights import Weights

FASTEST_FIRST = ("fused", "ops", "reference")
_COLLECTORS: dict[str, type[Collector]] = {
    "tensors": DeviceCollector,
    "threads": ExchangeCollector,
    "moves": MoveCollector,
    "arrays": LockstepCollector,
    "turns": TurnCollector,
}


def make_engine(
    choice: str,
    weights: Weights,
    *,
    precision: str | None = None,
    optimizer: Optimizer | None = None,
    loss: Loss | None = None,
) -> Engine:
    """An engine on the policy's device. Without an optimizer it only acts.

    Without a `precision` it has bfloat16 on a GPU, and float32 on the CPU.
    """
    precision = precision or ("float32" if weights.device.type == "cpu" else "bfloat16")
    if isinstance(weights, TeamWeights):
        return teams_engine(
            weights, [make_engine(choice, own, precision=precision) for own in weights.each]
        )
    if choice == "auto":
        choice = _fastest(weights, precision, loss)
    elif reason := _obstacle(choice, weights, precision, loss):
        raise UsageError(f"the {choice} engine cannot run this: {reason}. Use --engine auto.")
    if choice == "fused" and weights.device.type == "cuda":
        return fused_gpu_engine(weights, optimizer)
    if choice == "fused":
        return fused_cpu.FusedCpuEngine(weights, optimizer, precision)
    if loss is not None and optimizer:
        from puffer_train.engines.own_loss import OwnLossEngine

        return OwnLossEngine(choice, weights, optimizer, precision, loss)
    from puffer_train.engines.torch_engine import TorchEngine

    return TorchEngine(choice, weights, optimizer, precision)


def fused_gpu_engine(weights: Weights, optimizer: Optimizer | None) -> Engine:
    if fused_cuda_shape.is_best_resident(weights, cuda.card(weights.device)):
        return FusedCudaEngine(weights, optimizer)
    return layered.LayeredEngine(weights, optimizer)


def make_opponents(
    config: Config, environment: Environment, learner: Engine, rng: RngKey
) -> Opponents:
    """Beside a native game on the GPU if they can be. Other observations are the host's anyway."""
    weights, share = learner.weights, config.selfplay.latest_share
    slots = range(config.selfplay.pool_size + 1)
    if environment.native and isinstance(learner, FusedGpuEngine) and learner.actor_plan():
        alike = [type(learner)(weights.copy_to(weights.device), None) for _ in slots]
        return GpuOpponents(environment, alike, share, rng)
    choice = config.base.engine if weights.device == CPU else "auto"
    with notes.silenced():  # the learner's engine has said why it is slow
        precision = config.train.precision
        engines = [make_engine(choice, weights.copy_to(CPU), precision=precision) for _ in slots]
    return HostOpponents(environment, engines, share, rng)


def make_collector(
    environment: Environment,
    engine: ActingEngine,
    rng: RngKey,
    state: Array,
    horizon: int,
    opponents: Opponents | None = None,
) -> Collector:
    kind, on_gpu = _COLLECTORS[environment.steps_by], arrays.device_of(state).type == "cuda"
    if isinstance(opponents, HostOpponents) and on_gpu and isinstance(environment, GameEnvironment):
        if not environment.native:
            raise UsageError(
                f"{environment.name} steps on the host, where it can have a pool of opponents "
                "only with --device cpu."
            )
        note(
            "The pool's opponents act on the CPU, which is slower: the GPU waits at every step. "
            "To act there, they need the fused engine, one policy for all, and at most about "
            "600,000 weights."
        )
    elif kind is DeviceCollector and isinstance(environment, GameEnvironment):
        if (not opponents or opponents.packed) and engine.fuses(environment, bool(opponents)):
            kind = FusedCollector
    elif kind is DeviceCollector and on_gpu and engine.capturable and not opponents:
        kind = SimulatorCollector if environment.captures or not engine.uses_torch else kind
    elif environment.captures:
        note(f"{environment.name} is not captured, as this policy's own steps cannot be.")
        environment.captures = False
    return kind(environment, engine, rng, state, horizon, opponents)


def _fastest(weights: Weights, precision: str, loss: Loss | None) -> str:
    last_reason = None
    for name in FASTEST_FIRST:
        reason = _obstacle(name, weights, precision, loss)
        if reason is None:
            break
        last_reason = reason
    if last_reason:
        note(f"Using the {name} engine, which is slower, as {last_reason}.")
    return name


def _obstacle(name: str, weights: Weights, precision: str, loss: Loss | None) -> str | None:
    device = weights.device
    if name == "reference":
        return None
    if device.type == "cpu":
        if reason := cpu.unavailable():
            return reason.rstrip(".")
    elif reason := cuda.unavailable(device):
        return reason
    if name == "fused":
        if loss is not None:
            return "the fused engine has only PPO's own loss"
        if device.type == "cuda":
            return layered.unsupported(weights, precision)
        return fused_cpu.unsupported(weights)
    return None
