"""Reads PufferLib's config files: tells their version, and puts them into our keys."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from puffer_train.config.ini import Entry, shown
from puffer_train.config.kinds import FLAG, LITERAL, BadValueError, integer, read_number
from puffer_train.config.sections import KEYS, read_value
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note


@dataclasses.dataclass(frozen=True)
class Version:
    shared: frozenset[str]  # keys that have our name and our meaning
    renamed: dict[str, str]  # its name to ours
    derived: frozenset[str]  # keys from which one of ours is worked out
    ignored: frozenset[str]  # keys that mean nothing here
    defaults: dict[str, Any]  # under our names

    @property
    def keys(self) -> frozenset[str]:
        return self.shared | self.derived | self.ignored | frozenset(self.renamed)


def _keys(**sections: str) -> frozenset[str]:
    return frozenset(f"{name}.{key}" for name, keys in sections.items() for key in keys.split())


_SHARED = _keys(
    base="env_name",
    policy="hidden_size",
    train="""total_timesteps learning_rate anneal_lr min_lr_ratio gamma gae_lambda clip_coef vf_coef
        vf_clip_coef max_grad_norm ent_coef minibatch_size vtrace_rho_clip vtrace_c_clip""",
    sweep="metric goal",
)
_SHARED_SINCE_4 = _SHARED | _keys(
    base="seed", vec="total_agents", policy="num_layers", train="horizon replay_ratio"
)
_PRIORITIES = _keys(train="prio_alpha prio_beta0")
_IGNORED = _keys(
    sweep="""method metric_distribution max_suggestion_cost downsample use_gpu prune_pareto
        early_stop_quantile sweep_only"""
)
# Its num_threads steps only the games, and is set for a workstation: ours would obey it everywhere.
_IGNORED_SINCE_4 = _IGNORED | _keys(
    base="profile checkpoint_dir log_dir checkpoint_interval eval_episodes cudagraphs",
    vec="num_buffers num_threads",
    train="gpus",
    sweep="max_runs gpus",
)

_DEFAULTS = {
    "policy.hidden_size": 128,
    "policy.cell": "mingru",
    "train.total_timesteps": 10_000_000,
    "train.horizon": 64,
    "train.minibatch_size": 8192,
    "train.replay_ratio": 1,
    "train.optimizer": "muon",
    "train.learning_rate": 0.015,
    "train.anneal_lr": True,
    "train.min_lr_ratio": 0,
    "train.momentum": 0.95,
    "train.max_grad_norm": 1.5,
    "train.gamma": 0.995,
    "train.gae_lambda": 0.9,
    "train.clip_coef": 0.2,
    "train.vf_coef": 2,
    "train.vf_clip_coef": 0.2,
    "train.ent_coef": 0.001,
    "train.prio_alpha": 0.8,
    "train.prio_beta0": 0.2,
    "train.vtrace_rho_clip": 1,
    "train.vtrace_c_clip": 1,
    # These are fixed in its code, not in its config.
    "train.prio_beta_rise": "alpha",
    "train.vtrace": True,
    "train.normalize_advantages": True,
    "train.normalize_rewards": False,
    "train.reward_clip": 1,
}
_DEFAULTS_SINCE_4 = _DEFAULTS | {"base.seed": 73, "vec.total_agents": 4096, "policy.num_layers": 4}

VERSIONS = {
    "pufferlib-3.0": Version(
        shared=_SHARED | _PRIORITIES | _keys(vec="num_workers", train="optimizer precision"),
        renamed={
            "train.bptt_horizon": "train.horizon",
            "train.update_epochs": "train.replay_ratio",
            "train.adam_beta1": "train.momentum",
            "train.seed": "base.seed",
            "train.device": "base.device",
        },
        derived=_keys(base="rnn_name", vec="num_envs", train="batch_size"),
        ignored=_IGNORED
        | _keys(
            base="package policy_name max_suggestion_cost",
            vec="backend batch_size zero_copy seed overwork",
            rnn="input_size hidden_size",
            train="""name project torch_deterministic cpu_offload adam_beta2 adam_eps data_dir
                checkpoint_interval max_minibatch_size compile compile_mode compile_fullgraph""",
        ),
        defaults=_DEFAULTS
        | {
            "base.seed": 42,
            "policy.cell": "mlp",
            "policy.num_layers": 1,
            "train.precision": "float32",
        },
    ),
    "pufferlib-4.0": Version(
        shared=_SHARED_SINCE_4 | _PRIORITIES,
        renamed={"train.beta1": "train.momentum"},
        derived=_keys(train="use_rnn"),
        ignored=_IGNORED_SINCE_4
        | _keys(
            base="rank world_size gpu_id nccl_id reset_state",
            policy="expansion_factor",
            torch="network encoder decoder",
            train="seed beta2 eps",
        ),
        defaults=_DEFAULTS_SINCE_4,
    ),
    "pufferlib-5.0": Version(
        shared=_SHARED_SINCE_4 | _keys(train="momentum vtrace"),
        renamed={},
        derived=_keys(train="use_rnn"),
        ignored=_IGNORED_SINCE_4
        | _PRIORITIES
        | _keys(
            base="""gpu_offset eval_agents load_model_path load_enemy_model_path run_id result_fd
                reset_every_horizon async""",
            vec="num_policies hist_policy_hidden_size hist_policy_num_layers hist_policy_percent",
            selfplay="enabled max_size seed opp_timeout_steps eval_pool_size eval_games",
            train="""anneal_ent_coef min_ent_coef_ratio verb_eps verb_eps_anneal_start
                verb_eps_anneal_end""",
        ),
        defaults=_DEFAULTS_SINCE_4
        | {"train.prio_alpha": 0, "train.vtrace": False, "train.normalize_advantages": False},
    ),
}

# Ignored only at these values. At any other, the run would not be the one that the file asks for.
HARMLESS_AT = {
    "selfplay.enabled": (0, "its self-play is not translated; ours is selfplay.pool_size"),
    "vec.num_policies": (1, "all agents share one policy here"),
    "base.load_enemy_model_path": (None, "all agents share one policy here"),
    "base.load_model_path": (None, "PufferLib's weights do not fit our policy; see --init"),
}
# Parameters of its games that ours lack. At any other value the game is asked, and refuses.
NEUTRAL_PARAMETERS = {"env.num_agents": 1, "env.continuous": 0, "env.dr": 0, "env.num_bots": 0}
RANGE_HINTS = ("mean", "scale")  # where its own sweeps start, and how far they stride
_ITS_KEYS = frozenset().union(*(version.keys for version in VERSIONS.values()))


def is_foreign(entry: Entry) -> bool:
    """Whether PufferLib has this key and we do not."""
    return entry.name in _ITS_KEYS and entry.name not in KEYS


def our_name_for(name: str) -> str:
    """For a key that PufferLib names otherwise, a sentence that starts with a space."""
    for version in VERSIONS.values():
        if name in version.renamed:
            return f" Our name for it is {version.renamed[name]}."
    return ""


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
        + f", or take the key out.{our_name_for(foreign.name)}"
    )


def translate(
    preset: str, entries: Sequence[Entry], is_bundled: bool, left_out: Sequence[str] = ()
) -> list[Entry]:
    """The entries under our names. `is_bundled`: the environment is one of our games.

    The note of keys with no effect names those `left_out` too.
    """
    version = VERSIONS[preset]
    left = {entry.name: entry for entry in entries}
    ours = _derive(version, left)
    ignored = list(left_out)
    for entry in left.values():
        is_range = entry.section.startswith("sweep.")
        name = entry.section.removeprefix("sweep.") if is_range else entry.name
        if is_range and entry.key in RANGE_HINTS:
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
        ours.append(_as(entry, "policy.cell", "mingru" if read_value(FLAG, entry) else "mlp"))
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
    return read_value(LITERAL, entry)


def _count(entry: Entry) -> int:
    return read_value(integer(1), _truncated(entry))


def _whole(entry: Entry) -> Entry:
    """Its sweeps leave counts such as 2.11327, of which it uses the whole part."""
    is_count = entry.name in KEYS and KEYS[entry.name].kind.holds is int
    return _truncated(entry) if is_count else entry


def _truncated(entry: Entry) -> Entry:
    try:
        return dataclasses.replace(entry, value=int(read_number(entry.value)))
    except BadValueError:
        return entry
