"""Every key: its type, its limits and its meaning. The default values are in default.ini."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from puffer_train.config import ini, kinds
from puffer_train.config.ini import Entry, shown
from puffer_train.config.kinds import BadValueError, Kind, choice, integer, or_none, real, text
from puffer_train.core import paths

# What `auto` is in [train], unless the environment calls for another value.
USUAL = {"gamma": 0.99, "ent_coef": 0.01}

# Keys that release 0.1.0 lacked, each with the value that does what it did.
ADDED_KEYS = {
    "train.prio_beta_rise": "full",
    "train.center_rewards": False,
    "vec.summed_metrics": None,
    **dict.fromkeys(("eval.every_steps", "eval.episodes", "eval.target")),
    **dict.fromkeys(("eval.greedy", "eval.video"), False),
    "train.min_ent_ratio": 1.0,
    "selfplay.pool_size": 0,
    "selfplay.every_steps": None,
    "selfplay.latest_share": 0.5,
    "selfplay.teams": "shared",
    "play.keys": None,
    "train.target_kl": None,
    "train.terminal_on_life_loss": False,
    "vec.capture": False,
    "policy.initial_log_std": 0.0,
    "policy.initial_action_gain": 1.0,
    "policy.critic": "shared",
    **dict.fromkeys(("policy.actor_observations", "policy.critic_observations")),
}

_DEFAULT = object()
_FRACTION = real("a number from 0 to 1", lambda x: 0 <= x <= 1)
_POSITIVE = real("a number above 0", lambda x: x > 0)
_NOT_NEGATIVE = real("a number of at least 0", lambda x: x >= 0)
_BELOW_ONE = real("a number from 0 to below 1", lambda x: 0 <= x < 1)
_REPLAYS = real("a number above 0, up to 1000", lambda x: 0 < x <= 1000)
_KEYS = or_none(text("keys, parted by commas"), "auto")
_CODE = or_none(text("package.module:name or path/to/file.py:name"))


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
        message = f"{entry.name} must be {kind.allowed}, not {shown(entry.value)}. {advice}"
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
        or_none(text("an environment's name")),
        "The environment: a bundled game, GAME.h, FILE.py:Class, gym:ID, brax:, gymnax:, envpool: "
        "or atari:NAME, module:callable or FILE.py:callable.",
    )
    seed: int = key(integer(0, 2**63 - 1), "Decides the weights, the actions and the episodes.")
    device: str = key(kinds.DEVICE, "Where to train; auto takes a GPU if there is one.")
    engine: str = key(
        choice("auto", "fused", "ops", "reference"),
        "What does the arithmetic; auto takes the fastest that can run this policy.",
    )
    run_dir: str | None = key(
        or_none(text("a folder")), "The run's folder; none makes a new runs/ENV-DATE-TIME."
    )
    checkpoint_seconds: float | None = key(
        or_none(_NOT_NEGATIVE), "Seconds between checkpoints; none saves only at the end."
    )
    keep_checkpoints: int | None = key(
        or_none(integer(1)), "How many of the newest checkpoints to keep; none keeps all."
    )


@dataclass(frozen=True)
class VecConfig(Section):
    name = "vec"

    total_agents: int = key(integer(1), "Agents that play at once, over all environments.")
    num_threads: int | None = key(
        or_none(integer(1, 1024), "auto"), "CPU threads; auto takes the cores that are allowed."
    )
    num_workers: int | None = key(
        or_none(integer(0, 1024), "auto"),
        "Processes that step Python environments; 0 steps them in the trainer's own.",
    )
    max_episode_steps: int | None = key(
        or_none(integer(1)), "Truncates an episode after this many steps, as a time limit does."
    )
    on_fault: str = key(
        choice("stop", "reset"),
        "What an exception or a non-finite number in a Python environment does: stop the run, "
        "or reset that environment and count the fault.",
    )
    summed_metrics: str | None = key(
        or_none(text("keys of an info, parted by commas, in which * stands for any text")),
        "A Python environment's per-step numbers to report as sums over the episode.",
    )
    capture: bool | None = key(
        or_none(kinds.FLAG, "auto"),
        "Puts a GPU simulator's steps in a CUDA graph; auto does if it has `capturable = True`.",
    )


@dataclass(frozen=True)
class PolicyConfig(Section):
    name = "policy"

    hidden_size: int = key(integer(1, 65_536), "The width of each layer.")
    num_layers: int = key(integer(1, 256), "Layers between the encoder and the heads.")
    cell: str = key(
        choice("mingru", "gated_delta", "mlp"),
        "A layer's hidden state: a vector (mingru), a matrix (gated_delta) or nothing (mlp).",
    )
    normalize_observations: str | None = key(
        or_none(choice("range", "standard")),
        "Scales each feature by its largest magnitude (range) or its mean and deviation.",
    )
    encoder: str | None = key(
        _CODE, "Your own encoder, called as (observation_space, hidden_size)."
    )
    factory: str | None = key(
        _CODE, "Your own whole policy, called as (observation_space, action_space)."
    )
    initial_log_std: float = key(
        real("a number from -20 to 20", lambda x: abs(x) <= 20),
        "Where the logarithm of a continuous action's deviation starts; its bounds are ±1.",
    )
    initial_action_gain: float = key(
        _NOT_NEGATIVE, "Multiplies the first weights of the built-in network's logits and means."
    )
    critic: str = key(
        choice("auto", "shared", "separate"),
        "Whether values have a network of their own; auto gives one where it has more to see.",
    )
    actor_observations: str | None = key(
        _KEYS, "The keys of a Dict observation that the actor sees; auto is all but the privileged."
    )
    critic_observations: str | None = key(_KEYS, "Those that a separate critic sees; auto is all.")


@dataclass(frozen=True)
class TrainConfig(Section):
    name = "train"

    total_timesteps: int = key(
        integer(1, 2**62 - 1), "Agent steps to train for, rounded up to whole iterations."
    )
    horizon: int = key(integer(1), "Steps that each agent plays per iteration.")
    minibatch_size: int = key(
        integer(1), "Steps per update, brought to the nearest number of whole sequences."
    )
    replay_ratio: float = key(_REPLAYS, "How often a step is trained on, on average.")
    optimizer: str = key(choice("muon", "adam"), "What updates the weight matrices.")
    learning_rate: float = key(_NOT_NEGATIVE, "The matrices' rate at the start.")
    vector_learning_rate: float = key(
        _NOT_NEGATIVE, "The rate of vectors such as log_std, which always take Adam."
    )
    anneal_lr: bool = key(kinds.FLAG, "Lowers both rates along a cosine over the run.")
    min_lr_ratio: float = key(_FRACTION, "The last rate as a share of the first.")
    momentum: float = key(_BELOW_ONE, "Muon's momentum, and Adam's beta1.")
    max_grad_norm: float | None = key(or_none(_POSITIVE), "Limits the whole gradient's norm.")
    gamma: float | None = key(
        or_none(_FRACTION, "auto"), f"The discount per step; auto is {USUAL['gamma']}."
    )
    gae_lambda: float = key(_FRACTION, "Advantages look one step ahead at 0, all the way at 1.")
    clip_coef: float | None = key(
        or_none(_POSITIVE), "PPO's limit on how far a probability ratio strays from 1."
    )
    vf_coef: float = key(_NOT_NEGATIVE, "The value loss's weight.")
    vf_clip_coef: float | None = key(
        or_none(_POSITIVE), "PPO's limit on how far a value strays from the stored one."
    )
    ent_coef: float | None = key(
        or_none(_NOT_NEGATIVE, "auto"),
        f"The entropy bonus's weight; auto is {USUAL['ent_coef']}, or more in a board game.",
    )
    min_ent_ratio: float = key(
        _FRACTION, "The last ent_coef as a share of the first; it falls along a cosine."
    )
    normalize_advantages: bool = key(kinds.FLAG, "Gives advantages mean 0 and deviation 1.")
    normalize_rewards: bool = key(
        kinds.FLAG, "Divides rewards by the running deviation of discounted returns."
    )
    center_rewards: bool | None = key(
        or_none(kinds.FLAG, "auto"),
        "Learns values relative to the typical reward; auto does so where gamma is auto and "
        "short episodes are only truncated.",
    )
    reward_clip: float | None = key(
        or_none(_POSITIVE), "Clamps the rewards that are learned from to this magnitude."
    )
    terminal_on_life_loss: bool = key(
        kinds.FLAG, "In an Atari game, learns as if a lost life ended the episode. Play goes on."
    )
    prio_alpha: float = key(
        _NOT_NEGATIVE, "Above 0, sequences with large advantages are trained on more often."
    )
    prio_beta0: float = key(_FRACTION, "The correction for priorities at the start.")
    prio_beta_rise: str = key(
        choice("full", "alpha"),
        "How far that correction rises towards 1: all the way, or prio_alpha of the way.",
    )
    vtrace: bool = key(kinds.FLAG, "Recomputes advantages with V-trace before each update.")
    vtrace_rho_clip: float | None = key(or_none(_POSITIVE), "Caps V-trace's weight on an error.")
    vtrace_c_clip: float | None = key(or_none(_NOT_NEGATIVE), "Caps V-trace's weight on the trace.")
    precision: str = key(
        choice("bfloat16", "float32"),
        "Of matrix products. On a CPU with AMX or AVX-512 BF16: under `fused`, and for images.",
    )
    target_kl: float | None = key(
        or_none(_POSITIVE),
        "Scales both rates so that approx_kl stays near this; annealing lowers it with them.",
    )


@dataclass(frozen=True)
class EvalConfig(Section):
    name = "eval"

    every_steps: int | None = key(
        or_none(integer(1, 2**62 - 1)),
        "Scores the policy in separate environments this often, and at the end; none never does.",
    )
    episodes: int | None = key(
        or_none(integer(1), "auto"), "Of each evaluation; auto is 1,024 of a native game, else 32."
    )
    greedy: bool = key(kinds.FLAG, "Evaluates the likeliest actions, not sampled ones.")
    video: bool = key(kinds.FLAG, "Records an episode of each evaluation in the run's videos/.")
    target: float | None = key(or_none(kinds.NUMBER), "Ends the run once eval_return reaches it.")


@dataclass(frozen=True)
class SelfplayConfig(Section):
    name = "selfplay"

    pool_size: int = key(integer(0, 256), "Past policies that are kept as opponents; 0 is off.")
    every_steps: int | None = key(
        or_none(integer(1, 2**62 - 1), "auto"),
        "Steps from one's joining to the next's; auto is a 64th of the run.",
    )
    latest_share: float = key(
        _FRACTION, "The share of worlds in which the latest policy plays itself."
    )
    teams: str = key(
        choice("shared", "separate"),
        "One policy for all agents, or one for each team, whose spaces may then differ.",
    )


@dataclass(frozen=True)
class PlayConfig(Section):
    name = "play"

    keys: str | None = key(
        or_none(text("keys, parted by commas"), "auto"),
        "The key of each action in puffer play, as in none, up, down; auto numbers them.",
    )


@dataclass(frozen=True)
class SweepRange:
    """A [sweep.SECTION.KEY] section."""

    distribution: str
    min: float
    max: float


RANGE_KEYS = {
    "distribution": Key(
        choice(
            *("uniform", "int_uniform", "uniform_pow2", "log_normal", "logit_normal"),
            # PufferLib's "normal" ranges are spread evenly too, so these say the same.
            log_uniform="log_normal",
            log_uniform_values="log_normal",
            logit_uniform="logit_normal",
        ),
        "How trials spread over the range.",
    ),
    "min": Key(kinds.NUMBER, "The lowest value to try."),
    "max": Key(kinds.NUMBER, "The highest value to try."),
}


@dataclass(frozen=True)
class SweepConfig(Section):
    name = "sweep"

    metric: str = key(text("a metric's name"), "What a sweep's trials are scored by.")
    goal: str = key(choice("maximize", "minimize"), "Which way the metric is better.")
    target: float | None = key(
        or_none(kinds.NUMBER), "With a target, a sweep seeks the least time to this score."
    )
    ranges: Mapping[str, SweepRange] = field(default_factory=dict)  # by "SECTION.KEY"


SECTIONS: dict[str, type[Section]] = {
    section.name: section
    for section in (
        *(BaseConfig, VecConfig, PolicyConfig, TrainConfig, EvalConfig),
        *(SelfplayConfig, PlayConfig, SweepConfig),
    )
}
KEYS = {
    f"{section.name}.{name}": declared
    for section in SECTIONS.values()
    for name, declared in section.declared().items()
}
