"""Test an environment against the contract."""

import argparse
import dataclasses
from collections.abc import Mapping
from typing import Any

from puffer_train.cli import flags
from puffer_train.config import load_config
from puffer_train.core.ocean import names_a_folder
from puffer_train.report.text import listing, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", nargs="?", metavar="ENV", help=flags.ENV_HELP)
    parser.add_argument("--config", metavar="FILE", help="take the environment and [env] from it")
    parser.add_argument("--seed", metavar="N", help="decides the episodes and the random actions")
    parser.add_argument(
        "--steps", type=flags.count, default=2000, metavar="N", help="steps of each agent (2000)"
    )
    flags.accept_keys(parser, "env")


def run(args: argparse.Namespace) -> dict[str, Any]:
    from puffer_train.environments import is_native

    config = load_config(args.config, flags.flag_entries(args)).for_device("cpu")
    name = flags.require_environment(config, "check")
    if names_a_folder(name):
        from puffer_train.check.ocean import check_ocean

        report = check_ocean(name, config.env, args.steps, config.base.seed)
    elif is_native(name):
        from puffer_train.check.game import check_native

        report = check_native(name, config.env, args.steps, config.base.seed)
    else:
        from puffer_train.check.python import check_python

        report = check_python(name, config.env, args.steps, config.base.seed, config.vec.capture)
    ok = not any(finding.level == "error" for finding in report.findings)
    args.exit_status = 0 if ok else 1
    return dataclasses.asdict(report) | {"ok": ok}


def show(result: Mapping[str, Any]) -> None:
    lines = [result["environment"], *listing(result["facts"], "  ").splitlines()]
    for finding in result["findings"]:
        lines += ["", f"{finding['level']} ({finding['topic']}): {finding['problem']}"]
        lines.append(f"  fix: {finding['fix']}")
    levels = [finding["level"] for finding in result["findings"]]
    counts = f"Errors: {levels.count('error')}. Warnings: {levels.count('warning')}."
    lines += ["", counts if levels else "No faults found."]
    print("\n".join(printable(line) for line in "\n".join(lines).split("\n")))
