"""Write a trained agent as one C header or ONNX file."""

import argparse
from typing import Any

from puffer_train.cli import flags
from puffer_train.cli.eval import add_run_arguments, policy_code_from
from puffer_train.report.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add("file", type=flags.absolute_path, metavar="FILE", help="what to write: NAME.h or NAME.onnx")
    add(
        "--outputs", action="store_true", help="ONNX also gives logits, means, deviations and value"
    )
    flags.accept_keys(parser, "policy")


def run(args: argparse.Namespace) -> dict[str, Any]:
    from puffer_train.agent import load_agent
    from puffer_train.evaluation.export import export

    encoder, factory = policy_code_from(args)
    agent = load_agent(args.run, encoder=encoder, policy=factory, best=args.best, team=args.team)
    return export(agent, args.file, outputs=args.outputs).to_dict()


def show(result: dict[str, Any]) -> None:
    print(printable(f"Wrote {result['path']}"))
    for side in ("inputs", "outputs"):
        for name, form in result[side].items():
            shape = ", ".join(map(str, form["shape"]))
            print(printable(f"  {side[:-1]:7}{name}: {form['dtype']} ({shape})"))
            for part, (first, end) in form.get("parts", {}).items():
                if part not in ("observation", "action"):
                    print(printable(f"{'':11}{first} to {end - 1}: {part}"))
