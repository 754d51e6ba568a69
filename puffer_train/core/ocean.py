"""Where the parts of a game of PufferLib's Ocean lie, given its folder."""

import os
from dataclasses import dataclass
from pathlib import Path

from puffer_train.core.errors import UsageError, did_you_mean


def names_a_folder(name: object) -> bool:
    """Whether an environment's name is meant as a folder's. Any other has a colon or an ending."""
    if not isinstance(name, str) or name.endswith((".h", ".py", ".ini")):
        return False
    if os.path.isdir(os.path.expanduser(name)):  # noqa: PTH111, PTH112 (never raises)
        return not name.isidentifier()
    return ":" not in name and (name.startswith(("/", "./", "../", "~")) or "ocean/" in name)


@dataclass(frozen=True)
class OceanFolder:
    path: Path
    source: Path  # the file that is compiled
    version: str  # of PufferLib

    @classmethod
    def find(cls, name: str) -> "OceanFolder | None":
        path = Path(os.path.abspath(os.path.expanduser(name)))  # noqa: PTH100, PTH111
        header, binding = path / f"{path.name}.h", path / "binding.c"
        if "vecenv.h" in _text(binding):
            return cls(path, binding, "4.0")
        if header.is_file() and any("pufferenv.h" in _text(file) for file in path.glob("*.h")):
            return cls(path, header, "5.0")
        return None

    @classmethod
    def at(cls, name: str) -> "OceanFolder":
        if found := cls.find(name):
            return found
        path = Path(os.path.expanduser(name))  # noqa: PTH111
        if not path.is_dir():
            hint = did_you_mean(path.name, (other.name for other in path.parent.glob("*/")))
            raise UsageError(f"there is no folder {name}.{hint}")
        if "env_binding.h" in _text(path / "binding.c"):
            raise UsageError(
                f"{name} is in the form of PufferLib 3.0, whose binding.c is a Python extension. "
                "Port it to 4.0 or 5.0, or build it with PufferLib 3.0 and name its PufferEnv."
            )
        raise UsageError(
            f"{name} holds no Ocean game: neither a binding.c that includes vecenv.h (4.0), nor a "
            f"{path.name}.h that includes pufferenv.h (5.0)."
        )

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def root(self) -> Path:
        """The checkout, which has config/ and resources/. A lone folder is its own."""
        parents = self.path.parents
        in_checkout = len(parents) > 1 and (
            parents[0].name == "ocean" or (parents[1] / "config" / "default.ini").is_file()
        )
        return parents[1] if in_checkout else self.path


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except (OSError, ValueError):
        return ""
