import numpy as np
import pytest
import torch

from puffer_train import Trainer
from puffer_train.backend.buffers import Settings
from puffer_train.config import SweepRange, load_config
from puffer_train.core.device import CPU
from puffer_train.core.errors import UsageError
from puffer_train.learn.schedule import Schedule

VERSION_3 = """[base]
package = ocean
env_name = puffer_breakout
rnn_name = Recurrent
[vec]
num_envs = 3
num_workers = auto
[env]
num_envs = 16
continuous = 0
[rnn]
hidden_size = 128
[train]
total_timesteps = 2_000  # a short run
adam_beta1 = 0.75
adam_eps = 1e-9
batch_size = auto
bptt_horizon = 8
update_epochs = 2
[sweep.train.bptt_horizon]
distribution = uniform_pow2
min = 4
max = 3e1
scale = auto
[sweep.train.adam_eps]
min = 0
"""
VERSION_4 = """[base]
env_name = breakout
[vec]
total_agents = 32
num_buffers = 2.5
[policy]
num_layers = 2.9
[train]
total_timesteps = 2e3
beta1 = 0.625
"""
VERSION_5 = VERSION_4.replace("beta1", "momentum")
AMBIGUOUS = VERSION_4.replace("beta1", "gamma")


@pytest.fixture
def load(tmp_path):
    def load(text, overrides=None, preset=None):
        (tmp_path / "theirs.ini").write_text(text)
        return load_config(tmp_path / "theirs.ini", overrides, preset=preset).for_device("cpu")

    return load


def test_a_version_3_file_is_put_into_our_keys(load):
    config = load(VERSION_3)
    assert (config.vec.total_agents, config.train.horizon, config.train.replay_ratio) == (48, 8, 2)
    assert (config.train.momentum, config.policy.cell) == (0.75, "mingru")
    assert not {"num_envs", "continuous"} & config.env.keys()
    assert config.sweep.ranges["train.horizon"] == SweepRange("uniform_pow2", 4, 30)


def test_version_3_has_no_memory_unless_it_names_an_rnn(load):
    assert load(VERSION_3.replace("Recurrent", "None")).policy.cell == "mlp"


def test_version_3_works_out_an_automatic_horizon_from_the_batch(load):
    text = VERSION_3.replace("size = auto", "size = 480").replace("horizon = 8", "horizon = auto")
    assert load(text).train.horizon == 10


def test_flags_may_use_its_names_or_ours(load):
    config = load(VERSION_3, {"vec.num_envs": 1, "train.adam_beta1": 0.5, "train.horizon": 4})
    assert (config.vec.total_agents, config.train.momentum, config.train.horizon) == (16, 0.5, 4)


def test_keys_that_mean_nothing_are_listed_in_one_note(load, caplog):
    load(VERSION_3, preset="pufferlib-3.0")
    (message,) = caplog.messages
    for key in ("base.package", "rnn.hidden_size", "train.adam_eps", "env.continuous"):
        assert key in message
    assert "adam_beta1" not in message


@pytest.mark.parametrize(
    ("text", "version", "vtrace", "prio_alpha"),
    [(VERSION_3, "3.0", True, 0.8), (VERSION_4, "4.0", True, 0.8), (VERSION_5, "5.0", False, 0)],
)
def test_a_file_that_fits_one_version_gets_its_defaults(
    load, caplog, text, version, vtrace, prio_alpha
):
    train = load(text).train
    assert f"--preset pufferlib-{version}" in caplog.messages[0]
    assert (train.reward_clip, train.gamma, train.minibatch_size) == (1, 0.995, 8192)
    assert (train.vtrace, train.prio_alpha) == (vtrace, prio_alpha)


def test_a_fractional_count_loses_its_fraction(load):
    assert load(VERSION_4).policy.num_layers == 2


def test_an_ambiguous_file_asks_for_the_flag(load):
    with pytest.raises(UsageError, match="--preset pufferlib-4.0 or --preset pufferlib-5.0"):
        load(AMBIGUOUS)
    assert load(AMBIGUOUS, preset="pufferlib-4.0").train.vtrace


def test_one_of_its_keys_among_ours_is_answered_with_our_name(load):
    with pytest.raises(UsageError, match=r":4: .*Our name for it is train.horizon"):
        load("[policy]\ncell = mlp\n[train]\nbptt_horizon = 8")


@pytest.mark.parametrize(
    ("text", "preset", "message"),
    [
        (VERSION_5 + "[selfplay]\nenabled = 1", None, "selfplay.pool_size"),
        (VERSION_5 + "[base]\nload_model_path = old.bin", None, "--init"),
        (VERSION_4 + "gama = 1", None, r"Did you mean 'gamma'\?"),
        (VERSION_4, "pufferlib-5.0", "'beta1' is a key of pufferlib-4.0"),
        (VERSION_4, "pufferlib-2.0", "The presets are pufferlib-3.0"),
    ],
)
def test_what_cannot_be_honoured_is_refused(load, text, preset, message):
    with pytest.raises(UsageError, match=message):
        load(text, preset=preset)


@pytest.mark.parametrize(("text", "normalized"), [(VERSION_3, 1), (VERSION_4, 1), (VERSION_5, 0)])
def test_advantages_are_normalized_before_version_5(load, text, normalized):
    assert load(text).train.normalize_advantages == normalized


@pytest.mark.parametrize(
    ("text", "halfway"), [(VERSION_3, 0.4), (VERSION_4, 0.4), (VERSION_5, 0.4), ("", 0.6)]
)
def test_under_a_preset_beta_rises_by_alpha_of_the_way_to_1(load, text, halfway):
    settings = Settings(CPU)
    schedule = Schedule(settings)
    schedule.configure(load(text, {"train.prio_alpha": 0.5, "train.prio_beta0": 0.2}).train, 10)
    schedule.apply(np.array([5]))
    assert settings["prio_beta"].item() == pytest.approx(halfway)


@pytest.mark.parametrize("engine", ["fused", "reference"])
def test_a_trace_clipped_to_0_learns_as_one_step_advantages_do(load, engine):
    def weights(line):
        config = load(VERSION_4 + line, {"base.engine": engine, "train.horizon": 8})
        with Trainer(config, run_folder=False) as trainer:
            next(iter(trainer))
            return torch.cat([weight.flatten() for weight in trainer.policy.parameters()])

    clipped = weights("vtrace_c_clip = 0")
    assert torch.equal(clipped, weights("gae_lambda = 0"))
    assert not torch.equal(clipped, weights(""))


@pytest.mark.parametrize("name", ["log_uniform", "Log-Uniform", "log_uniform_values"])
def test_a_range_may_be_called_log_uniform(load, name):
    config = load(f"[sweep.train.learning_rate]\ndistribution = {name}\nmin = 1e-3\nmax = 1")
    assert config.sweep.ranges == {"train.learning_rate": SweepRange("log_normal", 1e-3, 1)}
