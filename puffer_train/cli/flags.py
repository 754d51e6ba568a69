"""The flags that several commands share, the config keys among them."""

import argparse
import os
import re
import shlex
import sys
import textwrap
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from puffer_train.config import Config, load_config, names
from puffer_train.config.ini import Entry, Written
from puffer_train.config.loading import defaults
from puffer_train.config.pufferlib import VERSIONS
from puffer_train.config.sections import KEYS
from puffer_train.core.errors import UsageError, did_you_mean

ENV_HELP = (
    "a bundled game, GAME.h, FILE.py:Class, an Ocean game's folder, gym:ID, brax:NAME, "
    "gymnax:NAME, envpool:NAME, atari:NAME or FILE.py:callable"
)
_KEY_FLAG = re.compile(r"--([\w-]+(?:\.[\w-]+)*)\.([\w-]+)(?:=(.*))?", re.DOTALL)
_SHORT_FLAGS = {
    "seed": "N",
    "device": "auto|cpu|cuda[:N]",
    "engine": "auto|fused|ops|reference",
    "run_dir": "DIR",
}


def absolute_path(text: str) -> Path:
    """The type of a path that is used after the user's code has run, which may call os.chdir."""
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (never raises)


def check_name(name: str, known: Collection[str], kind: str) -> None:
    if name not in known:
        advice = did_you_mean(name, known) or f" The {kind}s are {', '.join(known)}."
        raise UsageError(f"unknown {kind} {name!r}.{advice}")


def chosen(given: Sequence[str], known: Collection[str], kind: str) -> list[str]:
    """The names that were given, or else all."""
    for name in given:
        check_name(name, known, kind)
    return list(given or known)


def count(text: str) -> int:
    """The type of a flag that says how many."""
    number = int(text)
    if not 1 <= number < 2**31:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to 2^31, not {number}")
    return number


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """ENV, --config and every key. `config_from` reads them."""
    parser.add_argument("env", nargs="?", metavar="ENV", help=ENV_HELP)
    parser.add_argument("--config", metavar="FILE", help="an INI file, or a bundled config's name")
    parser.add_argument(
        "--preset", metavar="NAME", help=f"read the file as one of {', '.join(VERSIONS)}"
    )
    for key, metavar in _SHORT_FLAGS.items():
        flag = key.replace("_", "-")
        parser.add_argument(f"--{flag}", metavar=metavar, help=f"short for --base.{key}")
    accept_keys(parser)
    parser.epilog = keys_help()


def keys_help() -> str:
    config = defaults()
    usual = {name: key.kind.write(config[name]) for name, key in KEYS.items()}
    for (device, name), value in config.device_values.items():
        usual[name] += f" ({device}: {KEYS[name].kind.write(value)})"
    lines = ["config keys, each a flag, shown with its default:"]
    for name, key in KEYS.items():
        meaning = textwrap.fill(f"{key.meaning} ({key.kind.allowed})", 72)
        lines += [f"  --{name} {usual[name]}", textwrap.indent(meaning, " " * 8)]
    lines += ["  --env.KEY VALUE", "        A parameter or keyword argument of the environment."]
    return "\n".join(lines)


def accept_keys(parser: argparse.ArgumentParser, *sections: str) -> None:
    """Let the command take `--SECTION.KEY VALUE` for these sections, or for all."""
    parser.set_defaults(key_sections=sections)


def config_from(args: argparse.Namespace) -> Config:
    if args.env and args.env.lower().endswith(".ini"):
        raise UsageError(f"ENV names an environment. For a config, write: --config {args.env}")
    return load_config(args.config, flag_entries(args), preset=args.preset)


def require_environment(config: Config, command: str) -> str:
    if config.base.env_name is None:
        raise UsageError(
            f"which environment? Name one, as in `puffer {command} breakout` or `puffer {command} "
            "gym:CartPole-v1`, or set env_name in a config's [base]. `puffer envs` lists the games."
        )
    return config.base.env_name


def flag_entries(args: argparse.Namespace) -> list[Entry]:
    """The keys given as flags, of which the last wins, with ENV and the short flags."""
    entries = list(args.keys)
    for key in _SHORT_FLAGS:
        if (value := getattr(args, key, None)) is not None:
            entries.append(Entry("base", key, value, "--" + key.replace("_", "-")))
    if getattr(args, "env", None):
        entries.append(Entry("base", "env_name", args.env))
    return list({names.respell(e, env_keeps_case=True).name: e for e in entries}.values())


def overrides_from(args: argparse.Namespace) -> dict[str, object]:
    """The `--SECTION.KEY` flags alone, for `Config.replace` or `load_config`."""
    return {entry.name: entry.value for entry in args.keys}


def split_key_flags(arguments: Sequence[str]) -> tuple[list[str], list[Entry]]:
    """Take out the `--SECTION.KEY` flags: argparse cannot know an environment's keys."""
    rest, entries = [], []
    words = iter(arguments)
    for word in words:
        if not (flag := _KEY_FLAG.fullmatch(word)):
            rest.append(word)
            continue
        section, key, value = flag.groups()
        if value is None:
            value = next(words, "--")
            if value.startswith("--"):
                raise UsageError(f"{word} needs a value after it.")
        entries.append(Entry(section, key, Written(value), f"--{section}.{key}"))
    return rest, entries


def add_wandb_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--wandb", action="store_true", help="log to Weights & Biases")
    parser.add_argument("--wandb-project", metavar="NAME", help="puffer-train unless given")
    parser.add_argument("--wandb-group", metavar="NAME", help="a group to put the run in")
    parser.add_argument("--wandb-tags", metavar="A,B", default="", help="tags for the run")


def wandb_options_from(args: argparse.Namespace) -> dict[str, Any] | None:
    """WandbLogger's arguments, or None without any of the wandb flags."""
    tags = [tag.strip() for tag in args.wandb_tags.split(",") if tag.strip()]
    options = {"project": args.wandb_project, "group": args.wandb_group, "tags": tags}
    return options if args.wandb or any(options.values()) else None


def program() -> str:
    """The command as the user started it."""
    if script := os.environ.get("PUFFER_COMMAND"):
        return shlex.quote(script)
    name = Path(sys.argv[0]).name
    return "python -m puffer_train" if name == "__main__.py" else name
