"""Every key: its type, its limits and its meaning. The default values are in default.ini."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from puffer_train.config import ini
from puffer_train.config.ini import Entry, shown
from puffer_train.config.kinds import (
    BadValueError,
    Choice,
    Device,
    Flag,
    Integer,
    Kind,
    OrNone,
    Real,
    Text,
)
from puffer_train.core import paths

# What `auto` is in [train], unless the environment calls for another value.
USUAL = {"gamma": 0.99, "ent_coef": 0.01}

# Keys that release 0.1.0 lacked, each with the default that its runs and sweeps are read with.
ADDED_KEYS = {"train.prio_beta_rise": "full", "train.center_rewards": None}

_DEFAULT = object()
_FRACTION = Real(0, 1)
_POSITIVE = Real(0, open_low=True)
_NOT_NEGATIVE = Real(0)
_CODE = OrNone(Text("package.module:name or path/to/file.py:name"))


@dataclass(frozen=True)
class Key:
    kind: Kind
    meaning: str


def key(kind: Kind, meaning: str) -> Any:
    return field(default=_DEFAULT, metadata={"key": Key(kind, meaning)})


def read_value(kind: Kind, entry: Entry) -> Any:
    try:
        return kind.read(entry.value)
    except BadValueError as advice:
        message = f"{entry.name} must be {kind.describe()}, not {shown(entry.value)}. {advice}"
        raise entry.error(message.rstrip()) from None


@functools.cache
def default_entries() -> tuple[Entry, ...]:
    return tuple(ini.read_file(paths.CONFIGS / "default.ini"))


@dataclass(frozen=True)
class Section:
    """Checks its values, and takes those that are not given from default.ini."""

    name: ClassVar[str]

    @classmethod
    def declared(cls) -> dict[str, Key]:
        return {f.name: f.metadata["key"] for f in dataclasses.fields(cls) if f.metadata}

    def __post_init__(self) -> None:
        defaults = {entry.key: entry for entry in default_entries() if entry.section == self.name}
        for name, declared in self.declared().items():
            value = getattr(self, name)
            entry = defaults[name] if value is _DEFAULT else Entry(self.name, name, value)
            object.__setattr__(self, name, read_value(declared.kind, entry))


@dataclass(frozen=True)
class BaseConfig(Section):
    name = "base"

    env_name: str | None = key(
        OrNone(Text("an environment's name")),
        "The environment: a bundled game, GAME.h, gym:ID, module:callable or FILE.py:callable.",
    )
    seed: int = key(Integer(0, 2**63 - 1), "Decides the weights, the actions and the episodes.")
    device: str = key(Device(), "Where to train; auto takes a GPU if there is one.")
    engine: str = key(
        Choice("auto", "fused", "ops", "reference"),
        "What does the arithmetic; auto takes the fastest that can run this policy.",
    )
    run_dir: str | None = key(
        OrNone(Text("a folder")), "The run's folder; none makes a new runs/ENV-DATE-TIME."
    )
    checkpoint_seconds: float | None = key(
        OrNone(_NOT_NEGATIVE), "Seconds between checkpoints; none saves only at the end."
    )
    keep_checkpoints: int | None = key(
        OrNone(Integer(1)), "How many of the newest checkpoints to keep; none keeps all."
    )


@dataclass(frozen=True)
class VecConfig(Section):
    name = "vec"

    total_agents: int = key(Integer(1), "Agents that play at once, over all environments.")
    num_threads: int | None = key(
        OrNone(Integer(1, 1024), "auto"), "CPU threads; auto takes the cores that are allowed."
    )
    num_workers: int | None = key(
        OrNone(Integer(0, 1024), "auto"),
        "Processes that step Python environments; 0 steps them in the trainer's own.",
    )
    max_episode_steps: int | None = key(
        OrNone(Integer(1)), "Truncates an episode after this many steps, as a time limit does."
    )
    on_fault: str = key(
        Choice("stop", "reset"),
        "What an exception or a non-finite number in a Python environment does: stop the run, "
        "or reset that environment and count the fault.",
    )


@dataclass(frozen=True)
class PolicyConfig(Section):
    name = "policy"

    hidden_size: int = key(Integer(1, 65_536), "The width of each layer.")
    num_layers: int = key(Integer(1, 256), "Layers between the encoder and the heads.")
    cell: str = key(
        Choice("mingru", "gated_delta", "mlp"),
        "A layer's hidden state: a vector (mingru), a matrix (gated_delta) or nothing (mlp).",
    )
    normalize_observations: str | None = key(
        OrNone(Choice("range", "standard")),
        "Scales each feature by its largest magnitude (range) or its mean and deviation.",
    )
    encoder: str | None = key(
        _CODE, "Your own encoder, called as (observation_space, hidden_size)."
    )
    factory: str | None = key(
        _CODE, "Your own whole policy, called as (observation_space, action_space)."
    )


@dataclass(frozen=True)
class TrainConfig(Section):
    name = "train"

    total_timesteps: int = key(
        Integer(1, 2**62 - 1), "Agent steps to train for, rounded up to whole iterations."
    )
    horizon: int = key(Integer(1), "Steps that each agent plays per iteration.")
    minibatch_size: int = key(
        Integer(1), "Steps per update, brought to the nearest number of whole sequences."
    )
    replay_ratio: float = key(
        Real(0, 1000, open_low=True), "How often a step is trained on, on average."
    )
    optimizer: str = key(Choice("muon", "adam"), "What updates the weight matrices.")
    learning_rate: float = key(_NOT_NEGATIVE, "The matrices' rate at the start.")
    vector_learning_rate: float = key(
        _NOT_NEGATIVE, "The rate of vectors such as log_std, which always take Adam."
    )
    anneal_lr: bool = key(Flag(), "Lowers both rates along a cosine over the run.")
    min_lr_ratio: float = key(_FRACTION, "The last rate as a share of the first.")
    momentum: float = key(Real(0, 1, open_high=True), "Muon's momentum, and Adam's beta1.")
    max_grad_norm: float | None = key(OrNone(_POSITIVE), "Limits the whole gradient's norm.")
    gamma: float | None = key(
        OrNone(_FRACTION, "auto"),
        f"The discount per step; auto is {USUAL['gamma']}.",
    )
    gae_lambda: float = key(_FRACTION, "Advantages look one step ahead at 0, all the way at 1.")
    clip_coef: float | None = key(
        OrNone(_POSITIVE), "PPO's limit on how far a probability ratio strays from 1."
    )
    vf_coef: float = key(_NOT_NEGATIVE, "The value loss's weight.")
    vf_clip_coef: float | None = key(
        OrNone(_POSITIVE), "PPO's limit on how far a value strays from the stored one."
    )
    ent_coef: float | None = key(
        OrNone(_NOT_NEGATIVE, "auto"),
        f"The entropy bonus's weight; auto is {USUAL['ent_coef']}, or more in a board game.",
    )
    normalize_advantages: bool = key(Flag(), "Gives advantages mean 0 and deviation 1.")
    normalize_rewards: bool = key(
        Flag(), "Divides rewards by the running deviation of discounted returns."
    )
    center_rewards: bool | None = key(
        OrNone(Flag(), "auto"),
        "Learns values relative to the typical reward; auto does so where gamma is auto and "
        "episodes do not terminate.",
    )
    reward_clip: float | None = key(
        OrNone(_POSITIVE), "Clamps the rewards that are learned from to this magnitude."
    )
    prio_alpha: float = key(
        _NOT_NEGATIVE, "Above 0, sequences with large advantages are trained on more often."
    )
    prio_beta0: float = key(_FRACTION, "The correction for priorities at the start.")
    prio_beta_rise: str = key(
        Choice("full", "alpha"),
        "How far that correction rises towards 1: all the way, or prio_alpha of the way.",
    )
    vtrace: bool = key(Flag(), "Recomputes advantages with V-trace before each update.")
    vtrace_rho_clip: float | None = key(OrNone(_POSITIVE), "Caps V-trace's weight on an error.")
    vtrace_c_clip: float | None = key(OrNone(_NOT_NEGATIVE), "Caps V-trace's weight on the trace.")
    precision: str = key(
        Choice("bfloat16", "float32"), "Of matrix products on a GPU; a CPU always uses float32."
    )


@dataclass(frozen=True)
class SweepRange:
    """A [sweep.SECTION.KEY] section."""

    distribution: str
    min: float
    max: float


RANGE_KEYS = {
    "distribution": Key(
        Choice(
            *("uniform", "int_uniform", "uniform_pow2", "log_normal", "logit_normal"),
            # PufferLib's "normal" ranges are spread evenly too, so these say the same.
            log_uniform="log_normal",
            log_uniform_values="log_normal",
            logit_uniform="logit_normal",
        ),
        "How trials spread over the range.",
    ),
    "min": Key(Real(), "The lowest value to try."),
    "max": Key(Real(), "The highest value to try."),
}


@dataclass(frozen=True)
class SweepConfig(Section):
    name = "sweep"

    metric: str = key(Text("a metric's name"), "What a sweep's trials are scored by.")
    goal: str = key(Choice("maximize", "minimize"), "Which way the metric is better.")
    target: float | None = key(
        OrNone(Real()), "With a target, a sweep seeks the least time to this score."
    )
    ranges: Mapping[str, SweepRange] = field(default_factory=dict)  # by "SECTION.KEY"


SECTIONS: dict[str, type[Section]] = {
    section.name: section
    for section in (BaseConfig, VecConfig, PolicyConfig, TrainConfig, SweepConfig)
}
KEYS = {
    f"{section.name}.{name}": declared
    for section in SECTIONS.values()
    for name, declared in section.declared().items()
}
