"""Draw runs' curves, in the terminal or to a file.

Runs that differ only in their seed become one median, in the band of its 95% interval.
Up to 8 runs, that is from the lowest to the highest.
"""

import argparse
from pathlib import Path
from typing import Any

from rich.console import Console

from puffer_train.core.errors import UsageError
from puffer_train.report import plot
from puffer_train.report.curves import read_curves
from puffer_train.report.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="folders of runs or of groups")
    parser.add_argument(
        "--metric", metavar="KEY", default="episode_return", help="default: episode_return"
    )
    parser.add_argument("--x", choices=("steps", "seconds"), default="steps", help="default: steps")
    parser.add_argument("--out", metavar="FILE", type=Path, help="a .png or .svg file to write")


def run(args: argparse.Namespace) -> dict[str, Any]:
    if args.out and args.out.suffix.lower() not in (".png", ".svg"):
        raise UsageError(f"--out must end in .png or .svg, not {args.out.name!r}.")
    curves = read_curves(args.runs, args.metric, "step" if args.x == "steps" else "seconds")
    if args.out:
        plot.save_chart(curves, args.metric, args.x, args.out)
        print(f"Wrote {printable(str(args.out))}")
    elif not args.json:
        plot.print_chart(curves, args.metric, args.x, Console(highlight=False))
    return {"metric": args.metric, "x": args.x, "out": args.out, "curves": list(map(vars, curves))}
