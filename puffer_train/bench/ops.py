"""Each fused operator's time, beside its reference, eager and compiled, and a plain copy."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from puffer_train import ops
from puffer_train.backend import cpu, graphs
from puffer_train.bench.operator_cases import CASES, Arguments, Case, Inputs, T
from puffer_train.core.errors import RunError, UsageError

PASSES = ("forward", "forward + backward")
_BEYOND_THE_CACHE = 256 * 2**20  # bytes

Work = Callable[[], Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], help="(default: bfloat16 on a GPU alone)"
    )
    parser.add_argument(
        "--baselines",
        nargs="*",
        default=["eager"],
        choices=["eager", "compiled"],
        help="forms of the reference; `compiled` takes minutes to build (default: eager)",
    )
    parser.add_argument("--repeats", type=int, default=7, help="timings of each (default: 7)")
    parser.add_argument(
        "--steps", type=int, default=T, help=f"of the scans; fewer compile sooner (default: {T})"
    )
    parser.add_argument(
        "--cold", action="store_true", help="go round many inputs, so that none stays in the cache"
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    if unknown := [name for name in args.cases if name not in CASES]:
        raise UsageError(f"unknown case {unknown[0]!r}. The cases are {', '.join(CASES)}.")
    if min(args.repeats, args.steps) < 1:
        raise UsageError("--repeats and --steps must each be 1 or more")
    on_gpu = args.device != "cpu" and torch.cuda.is_available()
    if args.device == "cuda" and not on_gpu:
        raise UsageError("torch sees no CUDA device. Use --device cpu.")
    device = torch.device("cuda" if on_gpu else "cpu")
    dtype = args.dtype or ("bfloat16" if on_gpu else "float32")
    threads = cpu.set_threads(None)
    bandwidth = _copy_bandwidth(device, args.repeats)
    inputs, rows = Inputs(device, getattr(torch, dtype), not on_gpu, args.steps), []
    for name in args.cases or CASES:
        print(f"timing {name}", file=sys.stderr)
        rows += [{"case": name, **row} for row in _measure(CASES[name], inputs, args, bandwidth)]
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
        spread = "({min:,.1f}-{max:,.1f})".format(**row["kernel"])
        share = f"{row['share_of_copy']:.0%}" if "share_of_copy" in row else ""
        target = row["target"] or ""
        print(line.format(row["case"], row["pass"], kernel, spread, target, eager, compiled, share))


def _measure(
    case: Case, inputs: Inputs, args: argparse.Namespace, bandwidth: float
) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    sets = [case.draw(inputs)]
    tensors = [x for x in sets[0].values() if isinstance(x, Tensor)]
    if args.cold:
        more = min(_BEYOND_THE_CACHE // sum(x.nbytes for x in tensors), 500)
        sets += [case.draw(inputs) for _ in range(more)]
    kernel, reference = getattr(ops, case.operator), getattr(ops.reference, case.operator)
    forms = {"kernel": kernel} | ({"eager": reference} if "eager" in args.baselines else {})
    if "compiled" in args.baselines:
        torch.compiler.reset()
        forms["compiled"] = torch.compile(reference, fullgraph=True, dynamic=False)
    results = _check(case.operator, kernel, reference, sets[0])

    rows = []
    has_targets = (
        inputs.device.type == "cuda" and inputs.dtype == torch.bfloat16 and inputs.steps == T
    )
    for backward in range(1 + any(x.requires_grad for x in tensors)):
        upstream = torch.randn_like(results) if backward else None
        row: dict[str, Any] = {"pass": PASSES[backward]}
        row["target"] = case.targets[backward] if has_targets else None
        for form, function in forms.items():
            work = [partial(_call, function, arguments, upstream) for arguments in sets]
            row[form] = _microseconds(work, inputs.device, args.repeats)
        if case.traffic:
            moved = sets[0][case.traffic[0]].nbytes * case.traffic[2 if backward else 1]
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


def _copy_bandwidth(device: torch.device, repeats: int) -> float:
    """Bytes read plus bytes written per second, by the faster of two ways to copy.

    In a CUDA graph `copy_` goes to the copy engine, which is slower than a kernel.
    """
    source = torch.randn(2**28 if device.type == "cuda" else 2**26, device=device)
    target = torch.empty_like(source)
    copies = (partial(target.copy_, source), partial(torch.neg, source, out=target))
    fastest = min(_microseconds([copy], device, repeats)["median"] for copy in copies)
    return 2 * source.nbytes / (fastest * 1e-6)


def _microseconds(work: Sequence[Work], device: torch.device, repeats: int) -> dict[str, float]:
    """Of one call. On a GPU many are captured in a graph, so that the host's time stays out."""

    def calls(count: int) -> None:
        for number in range(count):
            work[number % len(work)]()

    if device.type == "cuda":
        once = graphs.capture(work[0], preserved=())
        count = max(len(work), min(50, int(2e-3 / _gpu_seconds(once))))
        replay = graphs.capture(partial(calls, count))
        seconds = [_gpu_seconds(replay) for _ in range(repeats)]
    else:
        work[0]()
        count = max(len(work), int(0.02 / _cpu_seconds(work[0])))
        seconds = [_cpu_seconds(partial(calls, count)) for _ in range(repeats)]
    times = [1e6 * total / count for total in seconds]
    return {"median": statistics.median(times), "min": min(times), "max": max(times)}


def _gpu_seconds(replay: Work) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    replay()  # keeps the GPU busy while the host launches the one that is timed
    start.record()
    replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e-3


def _cpu_seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
