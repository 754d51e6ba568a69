"""Works out which key an entry means, and says what was probably meant when it means none."""

import dataclasses

from puffer_train.config.ini import Entry, shown
from puffer_train.config.pufferlib import our_name_for
from puffer_train.config.sections import KEYS, RANGE_KEYS, SECTIONS
from puffer_train.core.errors import did_you_mean

DEVICES = ("cpu", "cuda")
SWEPT_SECTIONS = ("vec", "policy", "train", "env")
DEVICE_SECTIONS = (*SWEPT_SECTIONS, "eval", "selfplay")
_ALL_SECTIONS = (
    *SECTIONS,
    "env",
    *(f"{section}.{device}" for section in DEVICE_SECTIONS for device in DEVICES),
)


def plain(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def respell(entry: Entry, *, env_keeps_case: bool) -> Entry:
    """The entry in our spelling. A Python environment's keyword arguments keep their case."""
    parts = [part.strip().replace("-", "_") for part in entry.name.split(".")]
    lower = [part.lower() for part in parts]
    if env_keeps_case and lower[0] == "env":
        lower[-1] = parts[-1]
    if env_keeps_case and lower[:2] == ["sweep", "env"] and len(parts) == 4:
        lower[2] = parts[2]
    return dataclasses.replace(entry, section=".".join(lower[:-1]), key=lower[-1])


def check_known(entry: Entry) -> None:
    """Raise unless the respelt entry names a key."""
    section, _, rest = entry.section.partition(".")
    if section == "sweep" and rest:
        swept_section, _, swept_key = rest.rpartition(".")
        if swept_section not in SWEPT_SECTIONS:
            raise entry.error(
                f"cannot sweep {shown(rest)}. Name a key of vec, policy, train or env, "
                "as in [sweep.train.learning_rate]."
            )
        check_known(dataclasses.replace(entry, section=swept_section, key=swept_key))
        if entry.key not in RANGE_KEYS:
            raise entry.error(
                f"unknown key {shown(entry.key)} in [{entry.section}]. "
                f"The keys are {', '.join(RANGE_KEYS)}."
            )
    elif entry.section not in _ALL_SECTIONS:
        advice = did_you_mean(entry.section, _ALL_SECTIONS)
        advice = advice or f" The sections are {', '.join([*SECTIONS, 'env'])}."
        raise entry.error(f"unknown section {shown(entry.section)}.{advice}")
    elif section == "env":
        if not entry.key.isidentifier():
            raise entry.error(f"{shown(entry.key)} in [env] is not a parameter's name.")
    elif f"{section}.{entry.key}" not in KEYS:
        raise entry.error(
            f"unknown key {shown(entry.key)} in [{entry.section}].{_advice(section, entry.key)}"
        )


def _advice(section: str, key: str) -> str:
    for other in SECTIONS:
        if f"{other}.{key}" in KEYS:
            return f" It belongs in [{other}]."
    advice = our_name_for(f"{section}.{key}") or did_you_mean(key, SECTIONS[section].declared())
    return advice or " `puffer train --help` lists the keys."
