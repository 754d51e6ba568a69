"""Reads PufferLib's config files: tells their version, and puts them into our keys."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from puffer_train.config import names
from puffer_train.config.ini import Entry, shown
from puffer_train.config.kinds import BadValueError, EnvValue, Flag, Integer, read_number
from puffer_train.config.pufferlib_versions import (
    HARMLESS_AT,
    NEUTRAL_PARAMETERS,
    VERSIONS,
    Version,
)
from puffer_train.config.sections import KEYS, read_value
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note

_RANGE_HINTS = ("mean", "scale")  # where its own sweeps start, and how far they stride
_ITS_KEYS = frozenset().union(*(version.keys for version in VERSIONS.values()))
_COUNT = Integer(1)


def is_foreign(entry: Entry) -> bool:
    """Whether PufferLib has this key and we do not."""
    return entry.name in _ITS_KEYS and entry.name not in KEYS


def choose_preset(chosen: str | None, entries: Sequence[Entry]) -> str | None:
    """The preset that was asked for, else the one that the file's keys fit, else None."""
    if chosen is not None:
        for name in VERSIONS:
            if chosen.lower() in (name, name.removeprefix("pufferlib-")):
                return name
        raise UsageError(f"unknown preset {shown(chosen)}. The presets are {', '.join(VERSIONS)}.")
    foreign = next(filter(is_foreign, entries), None)
    if foreign is None:
        return None
    keys = {entry.name for entry in entries} & (_ITS_KEYS | KEYS.keys())
    fitting = [name for name, version in VERSIONS.items() if keys <= version.keys]
    if len(fitting) == 1:
        file = foreign.where.rpartition(":")[0]
        note(f"{file} is a PufferLib config, so it is read with --preset {fitting[0]}.")
        return fitting[0]
    candidates = fitting or [name for name, v in VERSIONS.items() if foreign.name in v.keys]
    raise foreign.error(
        f"{shown(foreign.key)} is a key of PufferLib's, but the file fits "
        f"{'several of its versions' if fitting else 'none of its versions as a whole'}. Add "
        + " or ".join(f"--preset {name}" for name in candidates)
        + f", or take the key out.{names.our_name_for(foreign.name)}"
    )


def translate(preset: str, entries: Sequence[Entry], is_bundled: bool) -> list[Entry]:
    """The entries under our names. `is_bundled`: the environment is one of our games."""
    version = VERSIONS[preset]
    left = {entry.name: entry for entry in entries}
    ours = _derive(version, left)
    ignored = []
    for entry in left.values():
        is_range = entry.section.startswith("sweep.")
        name = entry.section.removeprefix("sweep.") if is_range else entry.name
        if is_range and entry.key in _RANGE_HINTS:
            ignored.append(f"each sweep range's {entry.key}")
        elif is_range and name in version.ignored | version.derived:
            ignored.append(f"[{entry.section}]")
        elif is_range:
            ours.append(
                dataclasses.replace(entry, section=f"sweep.{version.renamed.get(name, name)}")
            )
        elif name in version.renamed:
            ours.append(_whole(_as(entry, version.renamed[name], entry.value)))
        elif name in version.ignored or is_foreign(entry):
            _check_ignorable(entry, preset)
            ignored.append(name)
        elif (
            is_bundled and name in NEUTRAL_PARAMETERS and _value(entry) == NEUTRAL_PARAMETERS[name]
        ):
            ignored.append(name)
        else:
            ours.append(_whole(entry))
    if ignored:
        note(f"These PufferLib keys have no effect here: {', '.join(dict.fromkeys(ignored))}.")
    return ours


def _derive(version: Version, left: dict[str, Entry]) -> list[Entry]:
    """Take from `left` the keys that ours are worked out from."""
    taken = {name: left.pop(name) for name in version.derived if name in left}
    ours = []
    if entry := taken.get("train.use_rnn"):
        ours.append(_as(entry, "policy.cell", "mingru" if read_value(Flag(), entry) else "mlp"))
    if entry := taken.get("base.rnn_name"):
        ours.append(_as(entry, "policy.cell", "mingru" if _value(entry) else "mlp"))
    if "vec.num_envs" not in version.derived:
        return ours
    # 3.0 runs vec.num_envs copies of an environment, each of which holds env.num_envs games.
    copies, games = taken.get("vec.num_envs"), left.pop("env.num_envs", None)
    agents = (_count(copies) if copies else 2) * (_count(games) if games else 1)
    if (source := games or copies) and "vec.total_agents" not in left:
        ours.append(_as(source, "vec.total_agents", agents))
    horizon, batch = left.get("train.bptt_horizon"), taken.get("train.batch_size")
    if horizon and str(horizon.value).lower() == "auto":
        if not batch or str(batch.value).lower() == "auto":
            raise horizon.error("bptt_horizon and batch_size cannot both be auto. Give one a size.")
        left[horizon.name] = _as(horizon, horizon.name, max(1, _count(batch) // agents))
    elif batch:
        size = agents * (_count(horizon) if horizon else version.defaults["train.horizon"])
        if str(batch.value).lower() != "auto" and _count(batch) != size:
            note(f"{batch.where}: a batch here is always agents × horizon, which is {size}.")
    return ours


def _check_ignorable(entry: Entry, preset: str) -> None:
    if entry.name not in VERSIONS[preset].ignored:
        others = " or ".join(name for name, v in VERSIONS.items() if entry.name in v.keys)
        raise entry.error(f"{shown(entry.key)} is a key of {others}, but --preset is {preset}.")
    if entry.name in HARMLESS_AT:
        harmless, reason = HARMLESS_AT[entry.name]
        if _value(entry) != harmless:
            raise entry.error(f"{entry.name} must be {harmless}, as {reason}.")


def _as(entry: Entry, name: str, value: Any) -> Entry:
    section, key = name.split(".")
    return dataclasses.replace(entry, section=section, key=key, value=value)


def _value(entry: Entry) -> Any:
    return read_value(EnvValue(), entry)


def _count(entry: Entry) -> int:
    return read_value(_COUNT, _truncated(entry))


def _whole(entry: Entry) -> Entry:
    """Its sweeps leave counts such as 2.11327, of which it uses the whole part."""
    is_count = entry.name in KEYS and isinstance(KEYS[entry.name].kind, Integer)
    return _truncated(entry) if is_count else entry


def _truncated(entry: Entry) -> Entry:
    try:
        return dataclasses.replace(entry, value=int(read_number(entry.value)))
    except BadValueError:
        return entry
