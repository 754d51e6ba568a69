import json
from xml.etree import ElementTree

import pytest
from PIL import Image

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
