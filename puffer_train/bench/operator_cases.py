"""What `puffer bench ops` times: each operator's shapes, inputs and targets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

B, T, H = 512, 64, 128  # the training shape
AGENTS = 4096  # the rollout shape is (AGENTS, H)

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Inputs:
    """Draws inputs. `small` cuts the batches of the two largest cases to suit a CPU."""

    device: torch.device
    dtype: torch.dtype
    small: bool
    steps: int = T  # of the scans, whose batches grow as it shrinks

    @property
    def sequences(self) -> tuple[int, int]:
        return max(1, B * T // self.steps), self.steps

    def stream(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def learned(self, *shape: int) -> Tensor:
        return self.stream(*shape).requires_grad_()

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device)

    def resets(self, *shape: int) -> Tensor:
        return torch.rand(shape, device=self.device) < 0.02

    def indices(self, count: int, *shape: int) -> Tensor:
        return torch.randint(count, shape, device=self.device)

    def sampling(self, count: int) -> Arguments:
        return {
            "logits": self.stream(AGENTS, count),
            "value": self.stream(AGENTS),
            "actions": self.indices(count, AGENTS),
            "logprobs": self.floats(AGENTS),
            "value_out": self.floats(AGENTS),
            "seed": 1,
            "offset": self.indices(1, 1),
        }

    def loss(self, batch: int, count: int) -> Arguments:
        logits, actions = self.learned(batch, T, count), self.indices(count, batch, T)
        logprobs = logits.detach().float().log_softmax(-1).gather(-1, actions[..., None])[..., 0]
        return {
            "logits": logits,
            "newvalue": self.learned(batch, T),
            "actions": actions,
            "old_logprobs": logprobs + 0.1 * self.floats(batch, T),
            **{name: self.floats(batch, T) for name in ("advantages", "values", "returns")},
            "prio": self.floats(batch).abs(),
            "adv_mean": self.floats(),
            "adv_std": self.floats().exp(),
            "clip_coef": 0.2,
            "vf_clip_coef": 0.2,
            "vf_coef": 0.5,
            "ent_coef": 0.01,
        }

    def logp(self, vocabulary: int) -> Arguments:
        rows = 256 if self.small else 4096
        targets = self.indices(vocabulary, rows)
        return {"logits": self.learned(rows, vocabulary), "target_ids": targets, "validate": False}

    def delta(self, batch: int, steps: int, heads: int, value_heads: int, size: int) -> Arguments:
        return {
            "A_log": self.floats(value_heads) - 2,
            "dt_bias": self.floats(value_heads),
            **{name: self.stream(batch, steps, heads, size) for name in "qk"},
            "v": self.stream(batch, steps, value_heads, size),
            **{name: self.stream(batch, steps, value_heads) for name in "ab"},
            "state": self.floats(batch, value_heads, size, size),
        }

    def decoding(self) -> Arguments:
        batch = 32 if self.small else 128
        indices = torch.randperm(batch, device=self.device)
        return self.delta(batch, 1, 16, 32, 128) | {"indices": indices}

    def delta_training(self) -> Arguments:
        rows = (self.sequences[0], max(1, self.steps // 4))
        inputs = {name: x.requires_grad_() for name, x in self.delta(*rows, 2, 2, 32).items()}
        return inputs | {"reset": self.resets(*rows)}


@dataclass(frozen=True)
class Case:
    operator: str
    draw: Callable[[Inputs], Arguments]
    # Microseconds on an H100 in bfloat16: forward, then forward and backward.
    targets: tuple[float | None, float | None] = (None, None)
    # For the cases that memory bounds: which argument is moved, and how often in each pass.
    traffic: tuple[str, int, int] | None = None


CASES = {
    "mingru_scan": Case(
        "mingru_scan",
        lambda x: {
            "combined": x.learned(*x.sequences, 3 * H),
            "state": x.floats(x.sequences[0], H),
            "reset": x.resets(*x.sequences),
        },
        (19, 19 + 32),
    ),
    "rmsnorm": Case(
        "rmsnorm",
        lambda x: {"x": x.learned(B, T, H), "weight": x.learned(H), "eps": 1e-5},
        (10, 10 + 18),
    ),
    "mingru_gate": Case(
        "mingru_gate",
        lambda x: {
            "state": x.floats(AGENTS, H),
            "combined": x.stream(AGENTS, 3 * H),
            "reset": x.resets(AGENTS),
        },
        (4.0, None),
    ),
    "sample_logits": Case("sample_logits", lambda x: x.sampling(4), (2.7, None)),
    "sample_logits_4096": Case("sample_logits", lambda x: x.sampling(4096)),
    "fused_ppo_loss": Case("fused_ppo_loss", lambda x: x.loss(B, 4), (None, 7)),
    "fused_ppo_loss_4096": Case("fused_ppo_loss", lambda x: x.loss(64, 4096)),
    "advantages": Case(
        "advantages",
        lambda x: {
            **{name: x.floats(AGENTS, T) for name in ("rewards", "values", "next_values")},
            "ended": x.resets(AGENTS, T),
            "gamma": 0.99,
            "gae_lambda": 0.95,
        },
    ),
    "log_coeffs_and_values": Case(
        "log_coeffs_and_values",
        lambda x: {"gate": x.learned(B, T, H), "hidden": x.learned(B, T, H)},
    ),
    "fused_scan": Case(
        "fused_scan",
        lambda x: {
            "log_coeffs": x.stream(*x.sequences, H).abs().neg().requires_grad_(),
            "log_values": x.learned(*x.sequences, H),
            "state": x.floats(x.sequences[0], 1, H).abs(),
        },
    ),
    "logcumsumexp": Case("logcumsumexp", lambda x: {"x": x.learned(*x.sequences, H)}),
    "batch_invariant_logp": Case(
        "batch_invariant_logp", lambda x: x.logp(128_256), traffic=("logits", 1, 3)
    ),
    "batch_invariant_logp_50257": Case(
        "batch_invariant_logp", lambda x: x.logp(50_257), traffic=("logits", 1, 3)
    ),
    "gated_delta_update": Case("gated_delta_update", Inputs.decoding, traffic=("state", 2, 0)),
    "gated_delta_scan": Case("gated_delta_scan", Inputs.delta_training),
}
