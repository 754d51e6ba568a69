"""Write NAME.h and NAME.ini: a small game that already trains."""

import argparse
import re
import shlex
from pathlib import Path

from puffer_train.core.errors import UsageError

_TEMPLATES = Path(__file__).with_name("templates")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the game's name, which may follow a folder")


def run(args: argparse.Namespace) -> dict[str, str]:
    folder, _, name = args.name.removesuffix(".h").rpartition("/")
    if not re.fullmatch(r"\w[\w-]*", name):
        raise UsageError(
            f"a game's name is made of letters, digits, _ and -, unlike {name!r}. "
            "Try: puffer new my_game"
        )
    header = Path(f"{folder}/{name}.h" if "/" in args.name else f"{name}.h").expanduser()
    files = {"header": header, "config": header.with_suffix(".ini")}
    try:
        for path in files.values():
            if path.exists() or path.is_symlink():
                raise UsageError(f"{path} is there already. Choose another name, or move it away.")
        header.parent.mkdir(parents=True, exist_ok=True)
        for path in files.values():
            template = (_TEMPLATES / "game").with_suffix(path.suffix).read_text()
            path.write_text(template.replace("NAME", name), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{header} cannot be written: {error.strerror}.") from error
    return {role: str(path) for role, path in files.items()}


def show(result: dict[str, str]) -> None:
    header = shlex.quote(result["header"])
    print(f"Wrote {result['header']} and {result['config']}. Next:")
    print(f"  puffer train {header}")
    print(f"  puffer check {header}    (after you change its rules)")
