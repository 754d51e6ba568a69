"""Games in Python: their speed beside C++, the wait after an edit, and what MinAtar's score.

twins    cartpole and snake train on their configs, as headers and as benchmarks/twins/ has them
edit     a rule of Space Invaders is changed, and a new process trains it for one iteration
minatar  each game trains on its config, and plays fresh episodes with sampled actions
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from puffer_train.bench import games
from puffer_train.bench.measuring import in_pairs, show_over_seeds, steps_per_second
from puffer_train.bench.startup import PUFFER, time_python
from puffer_train.cli import flags
from puffer_train.config import load_config
from puffer_train.core import paths

TWINS = {
    game: f"{paths.BENCHMARKS}/twins/{game}.py:{name}"
    for game, name in (("cartpole", "CartPole"), ("snake", "Snake"))
}
MINATAR = ("minatar_asterix", "minatar_breakout", "minatar_space_invaders")

Results = dict[str, list[Any]]  # a value for each seed

show = show_over_seeds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS, help="default: all")
    games.add_scoring_arguments(parser)


def run(args: argparse.Namespace) -> Results:
    return {name: values for part in args.parts for name, values in _PARTS[part](args).items()}


def _twins(args: argparse.Namespace) -> Results:
    found: Results = {}
    for game in TWINS:
        found |= {f"{game}, {name}": values for name, values in _twin(game, args).items()}
    return found


def _twin(game: str, args: argparse.Namespace) -> Results:
    config = load_config(game, flags.flag_entries(args))
    names = {"C++": game, "Python": TWINS[game]}

    def speed(language: str, pair: int) -> float:
        keys = {"base.env_name": names[language], "base.seed": args.first_seed + pair}
        return steps_per_second(config.replace(keys))

    in_pairs(speed, "C++", "Python", pairs=1)  # a process's first runs are slower
    speeds, ratios = in_pairs(speed, "C++", "Python", pairs=args.seeds)
    return {f"{language}, steps/s": x for language, x in speeds.items()} | {"Python / C++": ratios}


def _edit(args: argparse.Namespace) -> Results:
    """The whole command, so the iteration, a checkpoint and the exit count too."""
    rules = (paths.GAMES / "minatar_space_invaders.py").read_text()
    keys = [f"--{entry.name}={entry.value}" for entry in flags.flag_entries(args)]
    train = (*PUFFER, "train", "--config=ocean/minatar_space_invaders.ini", *keys, "--json")
    with tempfile.TemporaryDirectory() as folder:
        file, runs = Path(folder, "invaders.py"), iter(range(1 + 2 * args.seeds))

        def seconds(prize: int) -> float:
            file.write_text(rules.replace("step.reward(1)", f"step.reward({prize})"))
            own = (f"--base.env_name={file}:SpaceInvaders", f"--run-dir={folder}/{next(runs)}")
            return time_python((*train, *own, "--train.total_timesteps=1"), Path(folder)).seconds

        first = seconds(1)
        pairs = [(seconds(prize), seconds(prize)) for prize in range(2, 2 + args.seeds)]
    return {
        "one iteration with an empty cache, s": [first],
        "one iteration after an edit, s": [edited for edited, _ in pairs],
        "one iteration with no edit, s": [unedited for _, unedited in pairs],
    }


def _minatar(args: argparse.Namespace) -> Results:
    found: Results = {}
    for game, entry in games.scores_of(MINATAR, args).items():
        runs, target = entry["runs"], entry["target"]
        for key in ("engine", "steps", "seconds", "score"):
            found[f"{game}, {key}"] = [run[key] for run in runs]
        found[f"{game}, reach {target:g}"] = [run["score"] >= target for run in runs]
    return found


_PARTS = {"twins": _twins, "edit": _edit, "minatar": _minatar}
