"""Writes what the compatibility tests compare with. It refuses to write over a recording.

Run it in tests/, with the release itself on PYTHONPATH: `python -m compatibility.record`.
"""

import argparse
import contextlib
import dataclasses
import inspect
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

from compatibility import program
from compatibility.program import RELEASE, SMALL

import puffer_train as pt

COMMANDS = "train eval plot export sweep envs new check bench"
BENCHMARKS = "dashboard envs games group gym ops sb3 train workers"


def signatures():
    """Of each public name, and of each member of a public class. None where it is no function."""
    found = {}
    for prefix, module in (("", pt), ("ops.", pt.ops), ("ops.reference.", pt.ops.reference)):
        found |= {prefix + name: getattr(module, name) for name in module.__all__}
    found["nn.MinGRU"] = pt.nn.MinGRU
    for name, kind in list(found.items()):
        if inspect.isclass(kind):
            own = [base for base in kind.__mro__ if base.__module__.startswith("puffer_train")]
            members = [key for base in own for key in vars(base) if not key.startswith("_")]
            found |= {f"{name}.{key}": getattr(kind, key) for key in members}
    del found["Config.layered"]  # its argument is of an internal type
    listing = dict.fromkeys(found)
    for name, value in found.items():
        with contextlib.suppress(TypeError, ValueError):
            listing[name] = program.parameters(value)
    return listing


def usage(command):
    """A valid use of each flag and of each of its choices, and the names that positionals take."""
    original = argparse.ArgumentParser.parse_known_args
    with mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=original
    ) as parse:
        program.printed(*command.split(), "--help")
    uses, names = [], []
    for action in parse.call_args.args[0]._actions:
        if not action.option_strings:
            names += (
                (action.help or "").split(" ")[1:] if action.metavar in ("TASK", "CASE") else []
            )
        elif action.dest != "help":
            flag = action.option_strings[0]
            listed = re.findall(r"[a-z]+", action.metavar) if "|" in str(action.metavar) else None
            examples = {"N": "1", "NAME": "pufferlib-4.0" if flag == "--preset" else "name"}
            example = {float: "1.5", int: "1"}.get(action.type) or examples.get(action.metavar, "a")
            uses += [flag] if action.nargs in (0, "?", "*") else []
            values = [] if action.nargs == 0 else action.choices or listed or [example]
            uses += [f"{flag} {value}" for value in values]
    return {"flags": uses, "names": [name.rstrip(",") for name in names]}


def stopped_run(folder, overrides, changes, env_name=None):
    """Stops after two iterations, and gives the reports of the release's own way to the end."""
    config = pt.load_config(None, SMALL | overrides | {"base.run_dir": "run"})
    if env_name:  # which stays relative, so that no file holds a path of the machine
        config = dataclasses.replace(
            config, base=dataclasses.replace(config.base, env_name=env_name)
        )
    with pt.Trainer(config) as trainer:
        for metrics in trainer:
            if metrics["step"] == 32:
                break
        for key, value in changes.items():
            trainer.set(key, value)
    if env_name:
        settings = Path("run/config.ini")
        settings.write_text(settings.read_text().replace(f"= {env_name}", f"= ../{env_name}"))
    shutil.copytree("run", RELEASE / folder, ignore=shutil.ignore_patterns(".*"))
    with pt.Trainer.resume("run") as trainer:
        reports = list(trainer)
    shutil.rmtree("run")
    return reports


def record():
    games = {entry["name"]: entry for entry in program.puffer("envs")}
    native = {name: game for name, game in games.items() if game["native"]}
    (RELEASE / "games").mkdir()
    for name, game in native.items():
        sizes = {"vec.total_agents": game["agents"], "policy.hidden_size": 2}
        config = pt.Config().replace(SMALL | sizes | {"base.env_name": name})
        with pt.Trainer(config) as trainer:
            next(iter(trainer))
            shutil.copy(trainer.save(), RELEASE / f"games/{name}.safetensors")

    pendulum = {"base.env_name": "gym:Pendulum-v1", "vec.max_episode_steps": 6}
    pendulum |= {"train.gamma": "auto", "train.optimizer": "adam"}
    stopped_run("gymnasium-run", pendulum, {"env.g": 4.0, "train.learning_rate": 0.002})

    shutil.copytree(RELEASE / "tour", Path.cwd(), dirs_exist_ok=True)
    tour = {"env.lifetime": 10, "policy.hidden_size": 32}
    tour_reports = stopped_run("tour/run", tour, {"env.pay": 1.5}, env_name="tour.h")

    sweep = ["--config", RELEASE.parent / "sweep-v1", "--episodes=8", "--trials=1", "--seeds=1"]
    commands = [*COMMANDS.split(), *(f"bench {name}" for name in BENCHMARKS.split())]
    return {
        "signatures": signatures(),
        "usage": {command: usage(command) for command in commands},
        "keys": list(pt.Config().to_flat()),
        "configs": [game["config"] for game in games.values()],
        "games": {
            name: {key: game[key] for key in ("features", "heads", "continuous", "figures")}
            | {"parameters": {key: p["default"] for key, p in game["parameters"].items()}}
            for name, game in native.items()
        },
        "fields": program.command_fields(),
        "operators": program.operator_results(pt.ops),
        "tour_steps": program.tour_steps(),
        "tour_reports": tour_reports,
        "sweep_folder": Path(program.puffer("sweep", *sweep)["run_dir"]).name,
    }


if __name__ == "__main__":
    if (RELEASE / "recorded.json").exists():
        sys.exit(f"{RELEASE} is recorded already. A new release takes a folder of its own.")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        recorded = record()
    for part, value in recorded.items():  # a line for each entry
        if isinstance(value, dict):
            lines = [f"{json.dumps(key)}: {json.dumps(x)}" for key, x in value.items()]
            recorded[part] = "{\n  " + ",\n  ".join(lines) + "\n }"
        else:
            recorded[part] = json.dumps(value)
    body = ",\n".join(f' "{part}": {text}' for part, text in recorded.items())
    (RELEASE / "recorded.json").write_text("{\n" + body + "\n}\n")
