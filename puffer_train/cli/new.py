"""Write NAME.h or NAME.py, and NAME.ini: a small game that already trains."""

import argparse
import keyword
import re
import shlex
from pathlib import Path

from puffer_train.core.errors import UsageError

_TEMPLATES = Path(__file__).with_name("templates")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the game's name, which may follow a folder")
    parser.add_argument("--python", action="store_true", help="write it in Python, not in C++")


def run(args: argparse.Namespace) -> dict[str, str]:
    role, suffix = ("game", ".py") if args.python or args.name.endswith(".py") else ("header", ".h")
    folder, _, name = args.name.removesuffix(suffix).rpartition("/")
    if not re.fullmatch(r"\w[\w-]*", name):
        raise UsageError(
            f"a game's name is made of letters, digits, _ and -, unlike {name!r}. "
            "Try: puffer new my_game"
        )
    game = Path(f"{folder}/{name}{suffix}" if "/" in args.name else name + suffix).expanduser()
    files = {role: game, "config": game.with_suffix(".ini")}
    cls = _class_name(name)
    ending = f".py:{cls}" if suffix == ".py" else suffix
    words = {"NAME.h": name + ending, "NAME.py:Catch": name + ending, "Catch(": f"{cls}("}
    try:
        for path in files.values():
            if path.exists() or path.is_symlink():
                raise UsageError(f"{path} is there already. Choose another name, or move it away.")
        game.parent.mkdir(parents=True, exist_ok=True)
        for path in files.values():
            template = (_TEMPLATES / "game").with_suffix(path.suffix).read_text()
            text = re.sub("|".join(map(re.escape, words)), lambda x: words[x[0]], template)
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{game} cannot be written: {error.strerror}.") from error
    return {role: str(path) for role, path in files.items()} | {
        "env": f"{game.with_suffix('')}{ending}"
    }


def _class_name(name: str) -> str:
    """my_game becomes MyGame."""
    joined = "".join(word[:1].upper() + word[1:] for word in re.split(r"[-_]", name))
    taken = keyword.iskeyword(joined) or joined == "CELL"
    return joined if joined.isidentifier() and not taken else f"Game{joined}"


def show(result: dict[str, str]) -> None:
    env = shlex.quote(result["env"])
    print(f"Wrote {result.get('game') or result['header']} and {result['config']}. Next:")
    print(f"  puffer train {env}")
    print(f"  puffer check {env}    (after you change its rules)")
