"""A whole config, and how a layer of entries is laid over it."""

import dataclasses
import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from puffer_train.config import ini, names, sections
from puffer_train.config.ini import Entry, shown
from puffer_train.config.kinds import LITERAL, BadValueError, Kind
from puffer_train.config.sections import KEYS, RANGE_KEYS, SECTIONS, SweepRange, read_value
from puffer_train.core.errors import UsageError, did_you_mean
from puffer_train.core.ocean import OceanFolder, names_a_folder
from puffer_train.core.paths import bundled_games

_CODE_KEYS = ("base.env_name", "policy.encoder", "policy.factory")
_values_of_keys = operator.attrgetter(*KEYS)


@dataclass(frozen=True)
class Config:
    """Checked settings. An option that is off is None."""

    base: sections.BaseConfig = field(default_factory=sections.BaseConfig)
    vec: sections.VecConfig = field(default_factory=sections.VecConfig)
    policy: sections.PolicyConfig = field(default_factory=sections.PolicyConfig)
    train: sections.TrainConfig = field(default_factory=sections.TrainConfig)
    sweep: sections.SweepConfig = field(default_factory=sections.SweepConfig)
    env: dict[str, Any] = field(default_factory=dict)
    # What [train.cuda] and the like hold, by (device, "SECTION.KEY"), until `for_device`.
    device_values: dict[tuple[str, str], Any] = field(default_factory=dict)
    eval: sections.EvalConfig = field(default_factory=sections.EvalConfig)
    selfplay: sections.SelfplayConfig = field(default_factory=sections.SelfplayConfig)
    play: sections.PlayConfig = field(default_factory=sections.PlayConfig)
    # The keys that a layer has set. The others may follow the kind of environment.
    chosen: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    def __getitem__(self, name: str) -> Any:
        """The value of "SECTION.KEY"."""
        return self.to_flat()[name]

    def to_flat(self) -> dict[str, Any]:
        """Every plain key, as "SECTION.KEY"."""
        values = dict(zip(KEYS, _values_of_keys(self), strict=True))
        return values | {f"env.{key}": value for key, value in self.env.items()}

    def differs_from(self, other: "Config") -> list[str]:
        """In which keys, those of [env] apart."""
        ours, theirs = self.to_flat(), other.to_flat()
        return [name for name in KEYS if ours[name] != theirs[name]]

    @classmethod
    def from_flat(cls, values: Mapping[str, Any]) -> "Config":
        """The inverse of `to_flat`. No bundled config is laid under it."""
        return cls().replace(values)

    def replace(self, changes: Mapping[str, Any]) -> "Config":
        """A copy with {"SECTION.KEY": value} changed, on every device."""
        return self.layered(entries_of(changes))

    def for_device(self, device: object) -> "Config":
        """Fold in the sections of "cpu" or "cuda" (or a torch.device), and drop the other's."""
        kind = str(device).partition(":")[0]
        own = {name: value for (on, name), value in self.device_values.items() if on == kind}
        return _build(self, self.to_flat() | own, self.sweep.ranges, {}, self.chosen | own.keys())

    def taken_whole(self) -> "Config":
        """With every key as it stands, whatever the environment."""
        return dataclasses.replace(self, chosen=frozenset(KEYS))

    def layered(self, entries: Iterable[Entry]) -> "Config":
        """Lay one file, or the flags, over this config."""
        values, device_values = self.to_flat(), dict(self.device_values)
        own_device_values, chosen = {}, set(self.chosen)
        ranges: dict[str, dict[str, Entry]] = {}
        for entry in respelt(entries, self.base.env_name):
            names.check_known(entry)
            section, _, rest = entry.section.partition(".")
            if section == "sweep" and rest:
                ranges.setdefault(rest, {})[entry.key] = entry
                continue
            name = f"{section}.{entry.key}"
            value = anchored(name, read_value(kind_of(name), entry), entry.folder)
            if rest:
                own_device_values[rest, name] = value
                continue
            values[name] = value
            chosen.add(name)
            for device in names.DEVICES:  # a later layer wins over an earlier one's device section
                device_values.pop((device, name), None)
        all_ranges = dict(self.sweep.ranges)
        for name, parts in ranges.items():
            all_ranges[name] = _read_range(name, parts, all_ranges.get(name))
        return _build(self, values, all_ranges, device_values | own_device_values, chosen)

    def to_ini(self, *, without: Iterable[str] = ()) -> str:
        """Text that loads as this config, but for the keys named in `without`."""
        written: dict[str, list[str]] = {}
        left_out = set(without)
        everything = {("", name): value for name, value in self.to_flat().items()}
        for (device, name), value in (everything | self.device_values).items():
            section, key = name.split(".")
            if name not in left_out:
                lines = written.setdefault(f"{section}.{device}".rstrip("."), [])
                lines.append(_line(key, kind_of(name), value))
        for name, bounds in self.sweep.ranges.items():
            written[f"sweep.{name}"] = [
                _line(key, declared.kind, getattr(bounds, key))
                for key, declared in RANGE_KEYS.items()
            ]
        return "\n".join(f"[{name}]\n" + "".join(lines) for name, lines in written.items())


def kind_of(name: str) -> Kind:
    return LITERAL if name.startswith("env.") else KEYS[name].kind


def entries_of(changes: Mapping[str, Any] | Iterable[Entry] | None) -> list[Entry]:
    """{"SECTION.KEY": value} as entries."""
    if not isinstance(changes, Mapping):
        entries = list(changes or ())
        if not all(isinstance(entry, Entry) for entry in entries):
            raise UsageError("give the settings as a dictionary, such as {'train.gamma': 0.9}.")
        return entries
    entries = []
    for name, value in changes.items():
        section, _, key = str(name).rpartition(".")
        if not section and isinstance(value, Mapping):  # {"train": {"gamma": 0.9}}
            entries += entries_of({f"{name}.{inner}": item for inner, item in value.items()})
            continue
        if not section:
            whole = [known for known in KEYS if known.endswith(f".{names.plain(key)}")]
            advice = f" Did you mean {whole[0]!r}?" if whole else did_you_mean(key, KEYS)
            raise UsageError(f"{shown(name)} is not a key: keys look like 'train.gamma'.{advice}")
        entries.append(Entry(section, key, value))
    return entries


def named_environment(entries: Iterable[Entry]) -> str | None:
    """The `env_name` among the entries, as the config will hold it."""
    for entry in entries:
        if names.respell(entry, env_keeps_case=False).name == "base.env_name":
            name = read_value(kind_of("base.env_name"), entry)
            return anchored("base.env_name", name, entry.folder)
    return None


def is_bundled(env_name: str | None) -> bool:
    """By its form: every other kind of name has a dot or a colon."""
    return env_name is not None and env_name.isidentifier()


def respelt(entries: Iterable[Entry], env_name: str | None) -> list[Entry]:
    """One layer in our spelling, in which two spellings of one key are a repetition."""
    entries = list(entries)
    env_name = named_environment(entries) or env_name
    seen: dict[str, Entry] = {}
    for written in entries:
        entry = names.respell(written, env_keeps_case=not is_bundled(env_name))
        if entry.name in seen and entry.where:
            raise entry.error(
                f"{shown(entry.key)} in [{entry.section}] was already set at "
                f"{seen[entry.name].where}. Keep one of the two."
            )
        seen[entry.name] = entry
    return list(seen.values())


def _build(
    earlier: Config,
    values: Mapping[str, Any],
    ranges: Mapping[str, SweepRange],
    device_values: dict[tuple[str, str], Any],
    chosen: Iterable[str],
) -> Config:
    grouped: dict[str, dict[str, Any]] = {"env": {}, "sweep": {"ranges": ranges}}
    for name, value in values.items():
        section, key = name.split(".")
        grouped.setdefault(section, {})[key] = value
    checked: dict[str, Any] = {}
    for name, kind in SECTIONS.items():
        old, given = getattr(earlier, name), grouped[name]
        is_same = all(value is getattr(old, key) for key, value in given.items())
        checked[name] = old if is_same else kind(**given)  # checking is much of a short run's cost
    return Config(
        **checked, env=grouped["env"], device_values=device_values, chosen=frozenset(chosen)
    )


def _read_range(name: str, parts: dict[str, Entry], earlier: SweepRange | None) -> SweepRange:
    values = dataclasses.asdict(earlier) if earlier else {"distribution": "uniform"}
    values |= {key: read_value(RANGE_KEYS[key].kind, entry) for key, entry in parts.items()}
    entry = next(iter(parts.values()))
    if len(values) < len(RANGE_KEYS):
        raise entry.error(f"[sweep.{name}] needs both min and max.")
    bounds = SweepRange(**values)
    if bounds.min > bounds.max:
        raise entry.error(f"[sweep.{name}] has min {bounds.min:g} above max {bounds.max:g}.")
    return bounds


def _line(key: str, kind: Kind, value: Any) -> str:
    try:
        return f"{key} = {ini.write_value(kind.write(value))}\n"
    except BadValueError:
        return f"# {key} was a Python {type(value).__name__}, which text cannot hold\n"


def anchored(name: str, value: Any, folder: Path | None) -> Any:
    """`value` of the key `name`, with any path in it taken from `folder`."""
    if not isinstance(value, str):
        return value
    if name == "base.run_dir":
        return _absolute(value, folder) if folder or value[0] == "~" else value
    if name == "base.env_name" and value.isidentifier():
        is_own = value.lower() not in bundled_games() and OceanFolder.find(_absolute(value, folder))
        return _absolute(value, folder) if is_own else value.lower()
    if name == "base.env_name" and ":" not in value:
        path = _absolute(value, folder)
        if names_a_folder(value) or os.path.isdir(path):  # noqa: PTH112 (never raises)
            return path
    if name in _CODE_KEYS:
        file, colon, attribute = value.rpartition(":")
        if value.endswith(".h"):
            return _absolute(value, folder)
        if file.endswith(".py"):
            return _absolute(file, folder) + colon + attribute
    # An [env] value has no declared type: it is a path if it looks like one and is there.
    if name.startswith("env.") and any(mark in value for mark in "./\\") and value.strip("./\\"):
        path = _absolute(value, folder)
        return path if os.path.exists(path) else value  # noqa: PTH110 (never raises)
    return value


def _absolute(text: str, folder: Path | None) -> str:
    path = (folder or Path.cwd()) / os.path.expanduser(text)  # noqa: PTH111 (never raises)
    if "\\" in text and not os.path.exists(path):  # noqa: PTH110
        return _absolute(text.replace("\\", "/"), folder) if os.sep == "/" else str(path)
    return os.path.normpath(path)
