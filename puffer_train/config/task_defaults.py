"""The defaults of each kind of environment, in configs/kinds/."""

import functools
from typing import Any

from puffer_train.config import ini
from puffer_train.config.config import Config
from puffer_train.core import paths

KINDS = ("continuous", "simulator", "robot", "atari")  # a later one wins
FEWEST_JOINTS = 4  # with fewer, less noise lets a robot settle for standing still
FEWEST_OF_A_SIMULATOR = 128  # agents


@functools.cache
def defaults_of(kind: str) -> dict[str, Any]:
    config = Config().layered(ini.read_file(paths.CONFIGS / "kinds" / f"{kind}.ini"))
    return {key: value for key, value in config.to_flat().items() if key in config.chosen}


def simulator_minibatch(agents: int) -> int:
    """In proportion to the agents, but doubled for fewer than usual, which spares updates."""
    usual = defaults_of("simulator")
    many = usual["vec.total_agents"]
    scaled: int = usual["train.minibatch_size"] * agents // many
    return scaled if agents >= many else 2 * scaled


def open_keys(config: Config) -> set[str]:
    """Those that a kind may set, as nobody has chosen their values."""
    ours, usual = config.to_flat(), Config().to_flat()
    known = {key for kind in KINDS for key in defaults_of(kind)}
    return {key for key in known - config.chosen if ours[key] == usual[key]}
