import json
from functools import partial
from xml.etree import ElementTree

import gymnasium
import pytest
from PIL import Image

from puffer_train import Trainer
from puffer_train.cli.main import main
from puffer_train.config import load_config


@pytest.fixture
def make_run(tmp_path):
    def make_run(name, returns, metric="episode_return", **overrides):
        folder = tmp_path / name
        folder.mkdir()
        config = load_config("gym:Made-v0", {k.replace("__", "."): v for k, v in overrides.items()})
        (folder / "config.ini").write_text(config.to_ini())
        rows = [{"step": 10 * i, "seconds": i / 2, metric: y} for i, y in enumerate(returns, 1)]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(folder)

    return make_run


def curves(capfd, *arguments):
    assert main(["plot", *arguments, "--json"]) == 0
    return json.loads(capfd.readouterr().out)["curves"]


def test_runs_that_differ_only_in_seed_become_a_median_with_a_band(make_run, capfd):
    returns = [[0, 10, 20], [1, None, 101], [5, 12]]
    runs = [make_run(f"s{seed}", y, base__seed=seed) for seed, y in enumerate(returns)]
    joined, other = curves(capfd, *runs, make_run("other", [3], train__gamma=0.5))
    assert (joined["x"], joined["median"]) == ([10, 20, 30], [1, 12, 60.5])
    assert (joined["low"], joined["high"]) == ([0, 10, 20], [5, 51, 101])
    assert joined["label"].endswith("(median of 3)")
    assert other["label"] == "gym:Made-v0 gamma=0.5"


def test_a_live_run_is_drawn_against_seconds(make_run, capfd):
    run = make_run("live", [1, 2])
    with open(f"{run}/metrics.jsonl", "a") as file:  # noqa: PTH123
        file.write('{"step": 30, "sec')
    assert curves(capfd, run, "--x", "seconds")[0]["x"] == [0.5, 1]


def test_a_pipe_gets_a_rising_line_with_no_escape_codes(make_run, capfd):
    key = "[bold]\x1b[2J"
    assert main(["plot", make_run("a", [0, 50, 100], key), "--metric", key]) == 0
    text = capfd.readouterr().out
    assert text.startswith("[bold]\\x1b[2J\n")
    assert "\x1b" not in text
    rows = text.splitlines()[1:-3]
    columns = [row.index("*") for row in rows]
    assert columns == sorted(set(columns), reverse=True)
    assert (rows[0].split()[0], rows[-1].split()[0]) == ("100", "0")


def test_files_are_real_pictures(make_run, tmp_path):
    runs = [make_run(f"s{seed}", [seed, 9], "$a^$", base__seed=seed) for seed in (0, 1)]
    for name in ("a.png", "a.svg"):
        assert main(["plot", *runs, "--metric", "$a^$", "--out", str(tmp_path / name)]) == 0
    with Image.open(tmp_path / "a.png") as picture:
        colours = {colour for _, colour in picture.convert("RGB").getcolors(10**6)}
    assert (0x00, 0xAF, 0xD7) in colours
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")


def test_mistakes_exit_2_with_the_fix(make_run, tmp_path, capfd):
    run = make_run("a", [1])
    for arguments, message in [
        ([run, "--metric", "episode_retrun"], "Did you mean 'episode_return'?"),
        ([run, "--out", "a.txt"], ".png or .svg"),
        ([str(tmp_path)], f"write {tmp_path}/*"),
    ]:
        assert main(["plot", *arguments]) == 2
        assert message in capfd.readouterr().err


def cart_pole():
    return gymnasium.make("CartPole-v1")


def mountain_car():
    return gymnasium.make("MountainCar-v0")


@pytest.fixture
def train(tmp_path):
    def train(seed, env, change=None, **options):
        folder = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        keys = {"vec.total_agents": 2, "vec.num_workers": 0, "train.horizon": 4}
        keys |= {"train.total_timesteps": 16, "base.seed": seed, "base.run_dir": folder}
        with Trainer(load_config(None, keys), env, **options) as trainer:
            if change:
                next(iter(trainer))
                trainer.set(*change)
            trainer.run()
        return str(folder)

    return train


def labels(capfd, *runs):
    return [curve["label"] for curve in curves(capfd, *runs, "--metric=entropy")]


def test_environments_from_python_are_told_apart_by_name_and_by_spaces(train, capfd):
    named = [train(0, cart_pole), train(1, cart_pole), train(2, mountain_car)]
    assert labels(capfd, *named) == ["cart_pole (median of 2)", "mountain_car"]
    names = ("CartPole-v1", "Acrobot-v1")
    made = [train(seed, partial(gymnasium.make, name)) for seed, name in enumerate(names)]
    assert labels(capfd, *made) == ["run3", "run4"]


def test_runs_are_drawn_apart_where_nothing_shows_that_they_are_seeds(train, capfd, caplog):
    lambdas = [train(0, lambda: cart_pole()), train(1, lambda: cart_pole())]
    assert labels(capfd, *lambdas) == ["run0", "run1"]
    assert "have no name" in caplog.text
    twins = [train(0, partial(gymnasium.make, "CartPole-v1", max_episode_steps=n)) for n in (2, 3)]
    assert labels(capfd, *twins) == ["run2", "run3"]
    assert "share a seed" in caplog.text


def test_a_run_that_was_changed_on_its_way_is_no_seed_of_the_others(train, capfd):
    runs = [train(0, cart_pole), train(1, cart_pole, ("train.vf_coef", 0.5))]
    assert labels(capfd, *runs) == ["cart_pole vf_coef(set)=default", "cart_pole vf_coef(set)=0.5"]


def test_a_run_begun_from_weights_is_no_seed_of_those_begun_from_nothing(train, capfd):
    first = train(0, cart_pole)
    later = [train(seed, cart_pole, init=first) for seed in (1, 2)]
    assert labels(capfd, first, *later) == ["run0", "run1 (median of 2)"]
