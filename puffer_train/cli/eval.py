"""Score a trained agent, and watch or record it.

Of a group, each run is scored, and the interval is over the runs.
"""

import argparse
import statistics
from typing import Any

from puffer_train.backend import devices
from puffer_train.cli import flags
from puffer_train.config import Config
from puffer_train.core.errors import UsageError
from puffer_train.report.text import listing, rounded
from puffer_train.runs.group import is_group, recorded_environment, runs_in

_HOW = ("best", "episodes", "max_steps", "greedy", "seed", "device", "engine")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add("--env", metavar="ENV", help="play in this environment, which must have the same spaces")
    add("--episodes", type=int, metavar="N", help="default: 1,024 of a native game, else 100")
    add("--max-steps", type=int, default=20_000, metavar="N", help="truncate episodes (20,000)")
    add("--greedy", action="store_true", help="take the likeliest action instead of sampling")
    add("--render", choices=("window", "terminal"), help="watch the first episode")
    add("--video", type=flags.absolute_path, metavar="FILE", help="record it, as .mp4 or .gif")
    add("--seed", type=int, default=0, metavar="N", help="decides the episodes and the actions")
    add("--device", default="auto", metavar="auto|cpu|cuda[:N]")
    add("--engine", default="auto", choices=("auto", "fused", "ops", "reference"))
    flags.accept_keys(parser, "env", "policy")
    parser.epilog = "--env.KEY VALUE changes one of the environment's parameters."


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run",
        metavar="RUN",
        help="a run folder, or a checkpoint file (with --policy.encoder or --policy.factory if it "
        "was trained with your own)",
    )
    parser.add_argument(
        "--best", action="store_true", help="the checkpoint with the highest eval_return"
    )
    parser.add_argument("--team", metavar="NAME", help="that team alone, in a game of several")


def policy_code_from(args: argparse.Namespace) -> tuple[str | None, str | None]:
    """--policy.encoder and --policy.factory. The checkpoint decides the other [policy] keys."""
    given = {}
    for entry in args.keys:
        name = entry.name.lower()
        if name in ("policy.encoder", "policy.factory"):
            given[name] = Config().layered([entry])[name]
        elif name.startswith("policy."):
            raise entry.error("of [policy], only encoder and factory can be given here.")
    return given.get("policy.encoder"), given.get("policy.factory")


def run(args: argparse.Namespace) -> dict[str, Any]:
    devices.open_meanwhile(args.device)
    from puffer_train.backend import cpu
    from puffer_train.evaluation.scoring import evaluate
    from puffer_train.runs.saved import open_run

    if is_group(args.run):
        return _of_group(args)
    saved = open_run(args.run, best=args.best)
    checkpoint = saved.path.absolute()
    cpu.set_threads(None)
    # The environment's name decides how its keys are spelt.
    config = Config().replace(
        {"base.env_name": saved.environment(args.env)} | flags.overrides_from(args)
    )
    result = evaluate(
        saved.load_policy(*policy_code_from(args)),
        config.base.env_name,
        episodes=args.episodes,
        max_steps=args.max_steps,
        greedy=args.greedy,
        seed=args.seed,
        device=args.device,
        engine=args.engine,
        parameters=config.env,
        video=args.video,
        render=args.render,
        team=args.team,
    )
    return result.to_dict() | {"checkpoint": str(checkpoint)}


def _of_group(args: argparse.Namespace) -> dict[str, Any]:
    from puffer_train.backend import cpu
    from puffer_train.evaluation.group import evaluate_group

    if args.render or args.video:
        raise UsageError(f"Only one run can be watched. Name it: {next(iter(runs_in(args.run)))}")
    if args.team:
        raise UsageError(f"--team takes one run. Name it: {next(iter(runs_in(args.run)))}")
    cpu.set_threads(None)
    named = args.env or recorded_environment(args.run)
    config = Config().replace({"base.env_name": named} | flags.overrides_from(args))
    how = {key: getattr(args, key) for key in _HOW}
    env = config.base.env_name if args.env else None
    return evaluate_group(
        args.run, env=env, parameters=config.env, code=policy_code_from(args), **how
    )


def show(result: dict[str, Any]) -> None:
    rest = dict(result)
    if isinstance(runs := rest.get("runs"), list):
        returns = sorted(run["episode_return"] for run in runs)
        rest |= {"runs": len(runs), "episodes a run": runs[0]["episodes"]}
        rest |= {"lowest": returns[0], "median": statistics.median(returns), "highest": returns[-1]}
        rest |= {key: runs[0][key] for key in ("engine", "device")}
    if interval := rest.pop("episode_return_ci95"):
        mean, low, high = map(rounded, (rest["episode_return"], *interval))
        rest["episode_return"] = f"{mean}  (95% interval {low} to {high})"
    print(listing(rest))
