"""The list of keys that `--help` and docs/config.md show."""

import re
import sys
import textwrap
from pathlib import Path

from puffer_train.config.loading import defaults
from puffer_train.config.sections import KEYS, SECTIONS


def default_texts() -> dict[str, str]:
    """Each key's default as it is typed, with any that differ by device."""
    config = defaults()
    texts = {name: key.kind.write(config[name]) for name, key in KEYS.items()}
    for (device, name), value in config.device_values.items():
        texts[name] += f" ({device}: {KEYS[name].kind.write(value)})"
    return texts


def help_text(width: int = 80) -> str:
    lines = ["config keys, each a flag, shown with its default:"]
    for name, default in default_texts().items():
        allowed = KEYS[name].kind.describe()
        lines.append(f"  --{name} {default}")
        lines += textwrap.wrap(
            f"{KEYS[name].meaning} ({allowed})",
            width,
            initial_indent=" " * 8,
            subsequent_indent=" " * 8,
        )
    lines += ["  --env.KEY VALUE", "        A parameter or keyword argument of the environment."]
    return "\n".join(lines)


def markdown() -> str:
    """Without the defaults, which are retuned: default.ini and `--help` have those."""
    lines = []
    for name, section in SECTIONS.items():
        lines += [f"### `[{name}]`", "", "| key | meaning | values |", "| --- | --- | --- |"]
        for key, declared in section.declared().items():
            lines.append(f"| `{key}` | {declared.meaning} | {declared.kind.describe()} |")
        lines.append("")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    page = Path(sys.argv[1])
    tables = re.compile(r"(?<=<!-- keys -->\n).*(?=<!-- /keys -->)", re.DOTALL)
    page.write_text(tables.sub(lambda _: markdown(), page.read_text("utf-8")), "utf-8")
