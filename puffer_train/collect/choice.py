"""Chooses the engine and the collector by fixed rules, and says why when not the fastest."""

import torch
from torch import Tensor

from puffer_train import ops
from puffer_train.backend import cpu, cuda
from puffer_train.collect.base import Collector
from puffer_train.collect.device import DeviceCollector, FusedCollector
from puffer_train.collect.host import LockstepCollector, TurnCollector
from puffer_train.core.environment import Environment
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note
from puffer_train.engines import fused_cpu, fused_cuda_shape
from puffer_train.engines.base import ActingEngine, Engine, RngKey
from puffer_train.engines.fused_cuda import FusedCudaEngine
from puffer_train.engines.optimizer import Optimizer
from puffer_train.engines.torch_engine import TorchEngine
from puffer_train.games.environment import NativeEnvironment
from puffer_train.ops import reference
from puffer_train.policy import Policy

FASTEST_FIRST = ("fused", "ops", "reference")
_COLLECTORS: dict[str, type[Collector]] = {
    "tensors": DeviceCollector,
    "arrays": LockstepCollector,
    "turns": TurnCollector,
}


def make_engine(
    choice: str,
    policy: Policy,
    *,
    precision: str = "bfloat16",
    optimizer: Optimizer | None = None,
) -> Engine:
    """An engine on the policy's device. Without an optimizer it only acts."""
    device = policy.scaler.scale.device
    if choice == "auto":
        choice = _fastest(policy, precision, device)
    elif reason := _obstacle(choice, policy, precision, device):
        raise UsageError(f"the {choice} engine cannot run this: {reason}. Use --engine auto.")
    if choice == "fused" and device.type == "cuda":
        return FusedCudaEngine(policy, optimizer)
    if choice == "fused":
        return fused_cpu.FusedCpuEngine(policy, optimizer)
    dtype = torch.bfloat16 if device.type == "cuda" and precision == "bfloat16" else None
    if dtype and not torch.cuda.is_bf16_supported(including_emulation=False):
        dtype = None
        note("Computing in float32, as this GPU has no bfloat16 arithmetic.")
    return TorchEngine(choice, ops if choice == "ops" else reference, policy, optimizer, dtype)


def make_collector(
    environment: Environment, engine: ActingEngine, rng: RngKey, state: Tensor, horizon: int
) -> Collector:
    kind = _COLLECTORS[environment.steps_by]
    if isinstance(environment, NativeEnvironment) and engine.fuses(environment):
        kind = FusedCollector
    return kind(environment, engine, rng, state, horizon)


def _fastest(policy: Policy, precision: str, device: torch.device) -> str:
    last_reason = None
    for name in FASTEST_FIRST:
        reason = _obstacle(name, policy, precision, device)
        if reason is None:
            break
        last_reason = reason
    if last_reason:
        note(f"Using the {name} engine, which is slower, as {last_reason}.")
    return name


def _obstacle(name: str, policy: Policy, precision: str, device: torch.device) -> str | None:
    if name == "reference":
        return None
    if device.type == "cpu":
        if reason := cpu.unavailable():
            return reason.rstrip(".")
    elif reason := cuda.unavailable(device):
        return reason
    if name == "fused":
        if device.type == "cuda":
            return fused_cuda_shape.unsupported(policy, precision, cuda.card(device))
        return fused_cpu.unsupported(policy)
    return None
