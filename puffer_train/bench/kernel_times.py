"""The time of each part of an iteration on a GPU, and the card's limits on it."""

from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

from puffer_train.backend.group import Group
from puffer_train.config import Config
from puffer_train.core.environment import EnvOptions
from puffer_train.games.environment import NativeEnvironment
from puffer_train.policy import build_policy
from puffer_train.runs.assembly import Parts

KERNELS = ("fused_collect", "fused_gradient", "sum_shares", "fused_step")
_ITERATIONS = 20


def kernel_times(config: Config, device: torch.device) -> dict[str, float]:
    """Microseconds, over the last iterations of a run, whose games are a good player's."""
    env_options = EnvOptions(config.vec.total_agents, config.base.seed, device, config.env)
    environment = NativeEnvironment(str(config.base.env_name), env_options)
    policy = build_policy(environment.spaces, config.policy, config.base.seed).to(device)
    with torch.cuda.device(device):
        parts = Parts(config, environment, policy, Group())
        parts.warm_up()

        def iterate() -> None:
            parts.learner.update(parts.collector.collect())

        for _ in range(parts.learner.total_iterations - 2 * _ITERATIONS):
            iterate()
        whole = _microseconds(iterate, _ITERATIONS)
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
            _microseconds(iterate, _ITERATIONS)
        events = {event.key: event for event in profiler.key_averages() if event.key in KERNELS}
        found = {f"{name}, µs a call": events[name].device_time for name in KERNELS}
        in_kernels = sum(event.device_time_total for event in events.values()) / _ITERATIONS
        found |= {"an iteration, µs": whole, "of that outside these, µs": whole - in_kernels}
        return found | _limits(device)


def _limits(device: torch.device) -> dict[str, float]:
    side = 8192
    a, b, out = torch.randn(3, side, side, device=device, dtype=torch.bfloat16)
    source, target = torch.rand(2, 2**28, device=device)
    rates = {}
    for name, work, amount in (
        ("torch.mm, TFLOP/s", lambda: torch.mm(a, b, out=out), 2 * side**3),
        ("a copy, TB/s", lambda: target.copy_(source), 2 * source.nbytes),
    ):
        work()
        rates[name] = amount / _microseconds(work, 10) / 1e6
    return rates


def _microseconds(work: Callable[[], object], repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / repeats
