"""Config keys as flags, for the commands that take them."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from puffer_train.config import Config, load_config, names, reference
from puffer_train.config.ini import Entry, Written
from puffer_train.config.pufferlib_versions import VERSIONS
from puffer_train.core.errors import UsageError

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


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """ENV, --config and every key. `config_from` reads them."""
    parser.add_argument(
        "env", nargs="?", metavar="ENV", help="a bundled game, GAME.h, gym:ID or FILE.py:callable"
    )
    parser.add_argument("--config", metavar="FILE", help="an INI file, or a bundled config's name")
    parser.add_argument(
        "--preset", metavar="NAME", help=f"read the file as one of {', '.join(VERSIONS)}"
    )
    for key, metavar in _SHORT_FLAGS.items():
        flag = key.replace("_", "-")
        parser.add_argument(f"--{flag}", metavar=metavar, help=f"short for --base.{key}")
    accept_keys(parser)
    parser.epilog = reference.help_text()


def accept_keys(parser: argparse.ArgumentParser, *sections: str) -> None:
    """Let the command take `--SECTION.KEY VALUE` for these sections, or for all."""
    parser.set_defaults(key_sections=sections)


def config_from(args: argparse.Namespace) -> Config:
    if args.env and args.env.lower().endswith(".ini"):
        raise UsageError(f"ENV names an environment. For a config, write: --config {args.env}")
    return load_config(args.config, flag_entries(args), preset=args.preset)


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
