"""The keys and default values of three versions of PufferLib."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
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
    "selfplay.enabled": (0, "there is no self-play here"),
    "vec.num_policies": (1, "all agents share one policy here"),
    "base.load_enemy_model_path": (None, "all agents share one policy here"),
    "base.load_model_path": (None, "PufferLib's weights do not fit our policy; see --init"),
}
# Parameters of its games that ours lack. At any other value the game is asked, and refuses.
NEUTRAL_PARAMETERS = {"env.num_agents": 1, "env.continuous": 0, "env.dr": 0, "env.num_bots": 0}
