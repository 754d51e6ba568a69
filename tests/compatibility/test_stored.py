"""What users stored opens, whole, in every later release. The fixtures are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from compatibility.program import RELEASE, puffer
from safetensors import safe_open
from safetensors.torch import load_file

import puffer_train as pt

RECORDED = json.loads((RELEASE / "recorded.json").read_text())
STOPPED = "checkpoints/step-32.safetensors"


def metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def assert_kept(stored, saved_again, but=()):
    """The checkpoint that a resumed run writes before its first step holds all of the old one."""
    tensors = load_file(saved_again)
    for name, tensor in load_file(stored).items():
        if not name.startswith(but):
            assert name in tensors and torch.equal(tensors[name], tensor), name
    before, after = metadata(stored), metadata(saved_again)
    assert before.keys() <= after.keys()
    for key in ("step", "seconds", "metrics"):
        assert json.loads(after[key]) == json.loads(before[key]), key


def tour_run():
    """A copy, beside a link to its header, which is then compiled once for all tests."""
    Path("tour.h").symlink_to(RELEASE / "tour/tour.h")
    return shutil.copytree(RELEASE / "tour/run", "run")


def reports(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("game", RECORDED["games"])
def test_a_checkpoint_of_a_bundled_game_goes_on_in_its_own_worlds(game, notes):
    stored = RELEASE / f"games/{game}.safetensors"
    with pt.Trainer.resume(stored) as trainer:
        assert "new episodes" not in notes()
        assert_kept(stored, trainer.save())
        assert trainer.run().steps == 96


@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_stopped_run_of_a_version_1_header_ends_as_the_release_ended_it(on, notes):
    run = tour_run()
    with pt.Trainer.resume(run, overrides={"base.device": on}) as trainer:
        assert "new episodes" not in notes()
        assert (trainer.step, trainer.config.env) == (32, {"lifetime": 10, "pay": 1.5})
        assert_kept(RELEASE / "tour/run" / STOPPED, trainer.save())
        trainer.run()
    rows = reports(run)
    assert rows[:2] == reports(RELEASE / "tour/run")
    # These follow from the worlds' ages and random streams, whatever the policy does.
    names = ("step", "episode_length", "seat", "luck", "learning_rate")
    assert rows[2]["episode_length"] == 9  # eight of the steps were taken by the release
    for row, expected in zip(rows[2:], RECORDED["tour_reports"], strict=True):
        assert [row[name] for name in names] == pytest.approx([expected[name] for name in names])


def test_a_stopped_gymnasium_run_goes_on_with_its_changes_and_an_automatic_gamma(notes):
    run = shutil.copytree(RELEASE / "gymnasium-run", "run")
    with pt.Trainer.resume(run) as trainer:
        train = trainer.config.train
        assert (trainer.step, train.gamma, train.learning_rate) == (32, None, 0.002)
        assert trainer.call_env("g") == [4.0] * 4
        assert_kept(RELEASE / "gymnasium-run" / STOPPED, trainer.save(), but="collector.")
        summary = trainer.run()
    assert "lower than the 0.99 which it is now" in notes()
    assert [row["step"] for row in reports(run)] == [16, 32, 48, 64, 80, 96]
    changes = json.loads(metadata(summary.checkpoint)["changes"])
    assert changes == {"env.g": 4.0, "train.learning_rate": 0.002}


def test_a_checkpoint_with_teams_and_a_pool_goes_on_whole():
    stored = RELEASE.parent / "selfplay-v1.safetensors"
    assert puffer("rate", stored, "--episodes=2")["players"][0]["name"].startswith("step ")
    assert pt.load_agent(stored, team=1).observation_space.shape == (11,)
    with pt.Trainer.resume(stored) as trainer:
        assert_kept(stored, trainer.save())
        assert trainer.run().steps == 192


def test_stored_runs_are_scored_plotted_and_started_from():
    run = tour_run()
    assert puffer("eval", run, "--episodes=4", "--device=cpu")["episode_length"] == 9
    assert pt.evaluate(RELEASE / "gymnasium-run", episodes=2, device="cpu").episode_length == 6
    (curve,) = puffer("plot", run, "--metric=entropy")["curves"]
    assert curve["median"] == [row["entropy"] for row in reports(run)]
    with pt.Trainer(pt.load_config(f"{run}/config.ini"), init=run) as trainer:
        started = load_file(trainer.save())
    for name, tensor in load_file(f"{run}/{STOPPED}").items():
        assert not name.startswith("policy.") or torch.equal(started[name], tensor), name


def test_the_same_command_finds_a_stored_sweep_and_goes_on_with_it():
    optuna = pytest.importorskip("optuna")
    stored = RELEASE.parent / "sweep-v1"
    folder = shutil.copytree(stored, Path("runs", RECORDED["sweep_folder"]))
    journal = (stored / "study.journal").read_text()
    entries = [json.loads(line).get("user_attr", {}) for line in journal.splitlines()]
    scored = [x["run"] for x in entries if "run" in x and x["run"]["state"] == "scored"]

    result = puffer("sweep", "--config", stored, "--episodes=8", "--trials=4", "--seeds=1")
    assert Path(result["run_dir"]).samefile(folder) and len(result["trials"]) == 4
    keys = ("trial", "rerun", "values", "seed", "score", "steps", "seconds", "curve")
    found = [[run[key] for key in keys] for run in result["trials"] + result["reruns"]]
    assert len(scored) >= 2 and all([run[key] for key in keys] in found for run in scored)
    assert (folder / "study.journal").read_text().startswith(journal)
    assert pt.load_config(result["best_config"]).base.env_name == "cartpole"
    backend = optuna.storages.journal.JournalFileBackend(str(folder / "study.journal"))
    study = optuna.load_study(study_name="sweep", storage=optuna.storages.JournalStorage(backend))
    assert len(study.trials) >= 4
