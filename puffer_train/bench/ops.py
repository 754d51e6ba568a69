"""Each fused operator's time, beside its reference, eager and compiled, and a plain copy."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from puffer_train import ops
from puffer_train.backend import cpu, graphs
from puffer_train.backend.devices import choose_device
from puffer_train.bench.measuring import Work, calls_that_fill, seconds_a_call, spread
from puffer_train.cli import flags
from puffer_train.core.device import Device
from puffer_train.core.errors import RunError

PASSES = ("forward", "forward + backward")
_BEYOND_THE_CACHE = 256 * 2**20  # bytes
B, T, H = 512, 64, 128  # the training shape
AGENTS = 4096  # the rollout shape is (AGENTS, H)

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Inputs:
    """Draws inputs. `small` cuts the batches of the two largest cases to suit a CPU."""

    device: Device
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

    def mingru(self, draw: Callable[..., Tensor], *rows: int) -> Arguments:
        combined, state = draw(*rows, 3 * H), self.floats(rows[0], H)
        return {"combined": combined, "state": state, "reset": self.resets(*rows)}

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


# A case is named for its operator, and for a size where there are several.
CASES: dict[str, Callable[[Inputs], Arguments]] = {
    "mingru_scan": lambda x: x.mingru(x.learned, *x.sequences),
    "rmsnorm": lambda x: {"x": x.learned(B, T, H), "weight": x.learned(H), "eps": 1e-5},
    "mingru_gate": lambda x: x.mingru(x.stream, AGENTS),
    "sample_logits": lambda x: x.sampling(4),
    "sample_logits_4096": lambda x: x.sampling(4096),
    "fused_ppo_loss": lambda x: x.loss(B, 4),
    "fused_ppo_loss_4096": lambda x: x.loss(64, 4096),
    "advantages": lambda x: {
        **{name: x.floats(AGENTS, T) for name in ("rewards", "values", "next_values")},
        "ended": x.resets(AGENTS, T),
        "gamma": 0.99,
        "gae_lambda": 0.95,
    },
    "log_coeffs_and_values": lambda x: {"gate": x.learned(B, T, H), "hidden": x.learned(B, T, H)},
    "fused_scan": lambda x: {
        "log_coeffs": x.stream(*x.sequences, H).abs().neg().requires_grad_(),
        "log_values": x.learned(*x.sequences, H),
        "state": x.floats(x.sequences[0], 1, H).abs(),
    },
    "logcumsumexp": lambda x: {"x": x.learned(*x.sequences, H)},
    "batch_invariant_logp": lambda x: x.logp(128_256),
    "batch_invariant_logp_50257": lambda x: x.logp(50_257),
    "gated_delta_update": Inputs.decoding,
    "gated_delta_scan": Inputs.delta_training,
}
# Microseconds on an H100 in bfloat16, for each of PASSES.
_TARGETS: dict[str, tuple[float | None, ...]] = {
    "mingru_scan": (19, 19 + 32),
    "rmsnorm": (10, 10 + 18),
    "mingru_gate": (4.0,),
    "sample_logits": (2.7,),
    "fused_ppo_loss": (None, 7),
}
# For the operators that memory bounds: which argument is moved, and how often in each of PASSES.
_TRAFFIC = {"batch_invariant_logp": ("logits", (1, 3)), "gated_delta_update": ("state", (2,))}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    add("--device", default="auto", choices=["auto", "cpu", "cuda"])
    add("--dtype", choices=["float32", "bfloat16"], help="(default: bfloat16 on a GPU alone)")
    add(
        "--baselines",
        nargs="*",
        default=["eager"],
        choices=["eager", "compiled"],
        help="forms of the reference; `compiled` takes minutes to build (default: eager)",
    )
    add("--repeats", type=flags.count, default=7, help="timings of each (default: 7)")
    add("--steps", type=flags.count, default=T, help=f"of the scans; fewer compile sooner ({T})")
    add("--cold", action="store_true", help="go round many inputs, so that none stays in the cache")


def run(args: argparse.Namespace) -> dict[str, Any]:
    names = flags.chosen(args.cases, CASES, "case")
    device = choose_device(args.device)
    on_gpu = device.type == "cuda"
    dtype = args.dtype or ("bfloat16" if on_gpu else "float32")
    threads = cpu.set_threads(None)
    bandwidth = _copy_bandwidth(device, args.repeats)
    inputs, rows = Inputs(device, getattr(torch, dtype), not on_gpu, args.steps), []
    for name in names:
        print(f"timing {name}", file=sys.stderr)
        rows += _measure(name, inputs, args, bandwidth)
    return {
        "hardware": torch.cuda.get_device_name() if on_gpu else f"{cpu.isa()} x {threads}",
        "dtype": dtype,
        "copy_bytes_per_second": bandwidth,
        "rows": rows,
    }


def show(result: dict[str, Any]) -> None:
    speed = result["copy_bytes_per_second"] / 1e9
    print(f"{result['hardware']}, {result['dtype']}; a copy moves {speed:,.0f} GB/s. Times in µs.")
    line = "{:27}{:19}{:>9} {:19}{:>7}{:>11}{:>11}{:>8}"
    print(line.format("", "", "kernel", "(range)", "target", "eager", "compiled", "of copy"))
    for row in result["rows"]:
        kernel, eager, compiled = (
            f"{row[form]['median']:,.1f}" if form in row else ""
            for form in ("kernel", "eager", "compiled")
        )
        limits = "({min:,.1f}-{max:,.1f})".format(**row["kernel"])
        share = f"{row['share_of_copy']:.0%}" if "share_of_copy" in row else ""
        target = row["target"] or ""
        print(line.format(row["case"], row["pass"], kernel, limits, target, eager, compiled, share))


def _measure(case: str, inputs: Inputs, args: argparse.Namespace, bandwidth: float) -> list[Any]:
    operator = case.rstrip("_0123456789")
    torch.manual_seed(0)
    sets = [CASES[case](inputs)]
    tensors = [x for x in sets[0].values() if isinstance(x, Tensor)]
    if args.cold:
        more = min(_BEYOND_THE_CACHE // sum(x.nbytes for x in tensors), 500)
        sets += [CASES[case](inputs) for _ in range(more)]
    kernel, reference = getattr(ops, operator), getattr(ops.reference, operator)
    forms = {"kernel": kernel} | ({"eager": reference} if "eager" in args.baselines else {})
    if "compiled" in args.baselines:
        torch.compiler.reset()
        forms["compiled"] = torch.compile(reference, fullgraph=True, dynamic=False)
    results = _check(operator, kernel, reference, sets[0])

    rows = []
    as_on_h100 = (inputs.device.type, inputs.dtype, inputs.steps) == ("cuda", torch.bfloat16, T)
    for backward in range(1 + any(x.requires_grad for x in tensors)):
        upstream = torch.randn_like(results) if backward else None
        target = _TARGETS[case][backward] if as_on_h100 and case in _TARGETS else None
        row: dict[str, Any] = {"case": case, "pass": PASSES[backward], "target": target}
        for form, function in forms.items():
            work = [partial(_call, function, arguments, upstream) for arguments in sets]
            row[form] = _microseconds(work, inputs.device, args.repeats)
        if operator in _TRAFFIC:
            argument, times = _TRAFFIC[operator]
            moved = sets[0][argument].nbytes * times[backward]
            row["share_of_copy"] = moved / (row["kernel"]["median"] * 1e-6) / bandwidth
        rows.append(row)
    return rows


def _call(function: Callable[..., Any], arguments: Arguments, upstream: Tensor | None) -> Any:
    """The first result, or with `upstream` the first gradient."""
    with torch.set_grad_enabled(upstream is not None):
        result = function(**arguments)
    results = result if isinstance(result, tuple) else (result,)
    if upstream is None:
        return arguments["logprobs"] if result is None else results[0]
    learned = [x for x in arguments.values() if isinstance(x, Tensor) and x.requires_grad]
    # A final state is left unused, as in training.
    used = [x for x in results if x.shape == upstream.shape]
    return torch.autograd.grad(used, learned, [upstream] * len(used))[0]


def _check(
    name: str, kernel: Callable[..., Any], reference: Callable[..., Any], arguments: Arguments
) -> Tensor:
    """Nothing is timed before it has been seen to be right. Gives the first result."""

    def on_a_copy(function: Callable[..., Any]) -> Tensor:
        copied = {key: x.clone() if isinstance(x, Tensor) else x for key, x in arguments.items()}
        result: Tensor = _call(function, copied, None)
        return result

    found, expected = on_a_copy(kernel), on_a_copy(reference).float()
    error = float((found - expected).norm() / expected.norm())
    if not error < 1e-2:
        raise RunError(f"{name} differs from its reference by {error:.1e}, so it was not timed")
    return found


def _copy_bandwidth(device: Device, repeats: int) -> float:
    """Bytes read plus bytes written per second, by the faster of two ways to copy.

    In a CUDA graph `copy_` goes to the copy engine, which is slower than a kernel.
    """
    source = torch.randn(2**28 if device.type == "cuda" else 2**26, device=device)
    target = torch.empty_like(source)
    copies = (partial(target.copy_, source), partial(torch.neg, source, out=target))
    fastest = min(_microseconds([copy], device, repeats)["median"] for copy in copies)
    return 2 * source.nbytes / (fastest * 1e-6)


def _microseconds(work: Sequence[Work], device: Device, repeats: int) -> dict[str, float]:
    """Of one call. On a GPU many are captured in a graph, so that the host's time stays out."""

    def calls(count: int) -> None:
        for number in range(count):
            work[number % len(work)]()

    if device.type == "cuda":
        once = graphs.capture(work[0], preserved=())
        count = max(len(work), min(50, int(2e-3 / _replay_seconds(once))))
        replay = graphs.capture(partial(calls, count))
        seconds = [_replay_seconds(replay) for _ in range(repeats)]
    else:
        count = max(len(work), calls_that_fill(0.02, work[0]))
        seconds = [seconds_a_call(partial(calls, count)) for _ in range(repeats)]
    return spread([1e6 * total / count for total in seconds])


def _replay_seconds(replay: Work) -> float:
    replay()  # keeps the GPU busy while the host launches the one that is timed
    return seconds_a_call(replay, on_gpu=True)
