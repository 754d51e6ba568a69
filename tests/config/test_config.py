import pickle
import re
import runpy
from pathlib import Path

import pytest

from puffer_train.config import Config, PolicyConfig, SweepRange, load_config, parse_config
from puffer_train.config.loading import defaults
from puffer_train.core import paths
from puffer_train.core.errors import UsageError


def write(folder, text, name="run.ini"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


def test_later_layers_win(tmp_path):
    write(tmp_path, "[train]\ngamma = 0.5\nhorizon = 5\nent_coef = 0.5\n", "game.ini")
    file = write(tmp_path, "[base]\nenv_name = game.h\n[train]\nhorizon = 6\nent_coef = 0.6\n")
    train = load_config(file, {"train.ent_coef": 0.7}).train
    assert (train.gamma, train.horizon, train.ent_coef) == (0.5, 6, 0.7)
    assert train.vf_coef == defaults().train.vf_coef


@pytest.mark.parametrize("name", ["breakout", "puffer_breakout"])
def test_an_environment_brings_its_bundled_config(name):
    bundled = load_config(paths.CONFIGS / "ocean" / "breakout.ini")
    assert bundled.train != defaults().train
    assert load_config(name).train == load_config("ocean/breakout.ini").train == bundled.train


def test_a_file_is_preferred_to_the_bundled_config_of_its_name(tmp_path, monkeypatch):
    write(tmp_path / "ocean", "[train]\nhorizon = 7\n", "breakout.ini")
    monkeypatch.chdir(tmp_path)
    assert load_config("ocean/breakout.ini").train.horizon == 7


@pytest.mark.parametrize("file", sorted(paths.CONFIGS.rglob("*.ini")), ids=lambda file: file.stem)
def test_a_bundled_config_loads_without_a_note_and_survives_being_written(file, caplog):
    config = load_config(file)
    assert parse_config(config.to_ini()) == config == pickle.loads(pickle.dumps(config))
    assert not caplog.records


def test_a_device_section_wins_within_its_file_but_not_over_a_later_layer(tmp_path):
    file = write(tmp_path, "[train.cuda]\nhorizon = 8\ngamma = 0.8\n[train]\nhorizon = 4\n")
    config = load_config(file, {"train.gamma": 0.1})
    cpu, cuda = config.for_device("cpu").train, config.for_device("cuda:1").train
    assert (cpu.horizon, cuda.horizon, cpu.gamma, cuda.gamma) == (4, 8, 0.1, 0.1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[train]\nlearning_rte = 1", r":2: unknown key 'learning_rte' .* mean 'learning_rate'\?"),
        ("[train]\nhidden_size = 1", r":2: .*belongs in \[policy\]"),
        ("[trian]\ngamma = 1", r":2: unknown section 'trian'. Did you mean 'train'\?"),
        ("[train]\n\ngamma = 9", ":3: train.gamma must be a number from 0 to 1, or auto, not '9'"),
        ("[train]\nhorizon = 0", ":2: train.horizon must be a whole number from 1"),
        ("[train]\nhorizon = 2.5", ":2: train.horizon must be a whole number"),
        ("[train]\nhorizon = none", ":2: train.horizon must be"),
        ("[train]\ngamma = nan", ":2: train.gamma must be"),
        ("[train]\nlearning_rate = 1e999", ":2: train.learning_rate must be"),
        ("[train]\ngamma =", ":2: train.gamma must be"),
        ("[train]\ngamma = 0,99", ":2: .*with a point"),
        ("[env]\ngravity = 9,8", ":2: .*with a point"),
        ("[train]\ngamma = 1\ngamma = 1", r":3: 'gamma' .* already set at .*run.ini:2"),
        ("[train]\ngamma = 1\n[TRAIN]\nGamma = 0", r":4: .* already set at .*run.ini:2"),
        ("[policy]\ncell = lstm", "must be mingru, gated_delta or mlp"),
        ("[base]\ndevice = gpu", "must be auto, cpu, cuda or cuda:N"),
        ("gamma = 1", ":1: .*outside any section"),
        ("[train]\ngamma 1", ":2: expected 'key = value'"),
        ("[sweep.train.gama]\nmin = 0", r":2: .*mean 'gamma'\?"),
        ("[sweep.train.gamma]\nmin = 0", "needs both min and max"),
        ("[sweep.train.gamma]\nmin = 1\nmax = 0", "min 1 above max 0"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_its_fix(tmp_path, text, message):
    with pytest.raises(UsageError, match=message) as error:
        load_config(write(tmp_path, text))
    assert str(error.value).startswith(f"{tmp_path / 'run.ini'}:")


def test_python_values_are_checked_too():
    for changes in ({"train.horizon": True}, {"train.gamma": float("nan")}, {"gamma": 0.5}):
        with pytest.raises(UsageError, match=r"train\.(horizon|gamma)"):
            Config().replace(changes)
    with pytest.raises(UsageError, match="hidden_size"):
        PolicyConfig(hidden_size=0)


def test_settings_from_python_may_be_nested_and_come_second():
    assert load_config(None, {"train": {"gamma": 0.5}}).train.gamma == 0.5
    with pytest.raises(UsageError, match=r"load_config\(None, "):
        load_config({"train.gamma": 0.5})
    with pytest.raises(UsageError, match="as a dictionary"):
        load_config(None, ["train.gamma=0.5"])


def test_numbers_are_read_exactly():
    config = parse_config("[base]\nseed = 9007199254740993\n[train]\ntotal_timesteps = 1.1e7")
    assert (config.base.seed, config.train.total_timesteps) == (2**53 + 1, 11_000_000)


def test_none_turns_an_option_off():
    config = load_config(None, {"train.max_grad_norm": "None", "vec.num_threads": "auto"})
    assert config.train.max_grad_norm is config.vec.num_threads is None


def test_env_values_are_read_as_literals():
    text = "N = 3\ng = 10.0\nwind = Yes\nmap = 4x4\nid = \"'7'\"\nsizes = [1, 2]\nlimit = None"
    env = parse_config(f"[base]\nenv_name = gym:Lake-v1\n[env]\n{text}").env
    expected = {"N": 3, "g": 10.0, "wind": True, "map": "4x4", "id": "7", "sizes": [1, 2]}
    assert repr(env) == repr(expected | {"limit": None})


def test_paths_are_relative_to_the_file_that_names_them(tmp_path):
    folder = tmp_path / "my été"
    write(folder, "", "track.npy")
    text = "[base]\nenv_name = sim/env.py:make\nrun_dir = ../out\n[env]\nmap = track.npy\nv = a.b\n"
    config = load_config(write(folder, text + "[policy]\nencoder = package.nets:make"))
    assert config.base.env_name == f"{folder}/sim/env.py:make"
    assert config.base.run_dir == f"{tmp_path}/out"
    assert config.env == {"map": f"{folder}/track.npy", "v": "a.b"}
    assert config.policy.encoder == "package.nets:make"


def test_sweep_ranges_are_read():
    text = "[sweep.train.gamma]\ndistribution = logit_normal\nmin = 0.9\nmax = 0.999"
    assert parse_config(text).sweep.ranges["train.gamma"] == SweepRange("logit_normal", 0.9, 0.999)


def test_a_missing_config_suggests_a_bundled_one():
    with pytest.raises(UsageError, match=r"Did you mean 'ocean/breakout.ini'\?"):
        load_config("ocean/brekout.ini")


def test_the_config_page_lists_every_key_as_it_is():
    root = Path(__file__).parents[2]
    markdown = runpy.run_path(str(root / "scripts" / "config-page"))["markdown"]
    page = (root / "docs" / "config.md").read_text(encoding="utf-8")
    listed = re.search(r"<!-- keys -->\n(.*)<!-- /keys -->", page, re.DOTALL)[1]
    assert listed == markdown(), "Run: python scripts/config-page"
