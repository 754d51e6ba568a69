"""Write a trained agent as one ONNX file."""

import argparse
from typing import Any

from puffer_train.cli import flags
from puffer_train.cli.eval import add_run_arguments, policy_code_from
from puffer_train.report.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument(
        "file", type=flags.absolute_path, metavar="FILE.onnx", help="where to write the model"
    )
    flags.accept_keys(parser, "policy")


def run(args: argparse.Namespace) -> dict[str, Any]:
    from puffer_train.agent import load_agent
    from puffer_train.evaluation.onnx import export

    encoder, factory = policy_code_from(args)
    return export(
        load_agent(args.run, encoder=encoder, policy=factory, best=args.best), args.file
    ).to_dict()


def show(result: dict[str, Any]) -> None:
    print(printable(f"Wrote {result['path']}"))
    for side in ("inputs", "outputs"):
        for name, form in result[side].items():
            shape = ", ".join(map(str, form["shape"]))
            print(printable(f"  {side[:-1]:7}{name}: {form['dtype']} ({shape})"))
