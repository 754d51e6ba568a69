"""What the CPU benchmark counts and shows."""

import pytest
import torch
from torch.profiler import profile

from puffer_train.backend import cpu
from puffer_train.backend.buffers import Observed
from puffer_train.bench import train
from puffer_train.cli.main import main
from puffer_train.config import PolicyConfig
from puffer_train.core.device import CPU
from puffer_train.core.schema import Layout
from puffer_train.core.spaces import Spaces
from puffer_train.policy.module import build_policy


def test_the_arithmetic_of_a_step_is_what_torch_counts():
    layout = Layout(118, heads=(3,))
    policy = build_policy(Spaces.from_layout(layout), PolicyConfig(64, 2), seed=0)
    observed = Observed.allocate(layout, (3, 5), CPU).tensors()
    inputs = observed, policy.initial_state(3), torch.zeros(3, 5, dtype=torch.bool)
    with profile(activities=[torch.profiler.ProfilerActivity.CPU], with_flops=True) as record:
        policy(*inputs)
        for _ in range(2):
            head, value, _ = policy(*inputs)
            (head.sum() + value.sum()).backward()
    counted = sum(event.flops for event in record.events() if event.name.endswith("mm"))
    encoder, *others = (weight.numel() for weight in policy.trained().values())
    expected = 15 * train.operations_per_step(encoder, sum(others), replays=2)
    assert counted == pytest.approx(expected, rel=0.01)  # a bias may be added, not multiplied


def test_each_result_is_shown_as_a_median_and_a_range_over_seeds(monkeypatch, capsys):
    def part(setup):
        return {"square": setup.seed**2, "odd": setup.seed % 2 == 1}

    monkeypatch.setitem(train.CPU_PARTS, "made up", part)
    flags = ["--device=cpu", "--first-seed=1", f"--threads={torch.get_num_threads()}"]
    assert main(["bench", "train", *flags, "--cpu-parts", "made up"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[1] == f"instruction set {cpu.isa()}"
    assert lines[3:] == ["made up: square 4 (1 to 9)", "made up: odd 2 of 3"]
