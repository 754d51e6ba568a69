"""The command, from its flags to best.ini."""

import json
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("optuna")

import optuna
from PIL import Image
from sweep_tasks import DIAL, arguments, sweep

import puffer_train as pt
from puffer_train.backend import nvrtc
from puffer_train.cli.main import main
from puffer_train.sweep import ranking, search

FIXTURE = Path(__file__).parents[1] / "fixtures" / "sweep-v1"
write_plot = search._write_plot


@pytest.fixture(autouse=True)
def no_plot(monkeypatch):
    """Drawing takes longer than these sweeps do."""
    monkeypatch.setattr(search, "_write_plot", lambda *_: None)


def pays(runs):
    return [run["values"]["env.pay"] for run in runs]


def states(runs):
    return [run["state"] for run in runs]


def test_the_best_trial_is_rerun_on_fresh_seeds_and_written_as_a_config(tmp_path, capfd):
    result = sweep(capfd, tmp_path)
    trials, reruns = result["trials"], result["reruns"]
    assert pays(trials)[0] == 1  # the config's own value
    assert [trial["score"] for trial in trials] == pytest.approx([2 * x for x in pays(trials)])
    second, first = sorted(pays(trials))[-2:]
    assert pays(reruns) == [first, first, second, second]
    assert len({run["seed"] for run in trials + reruns} | {0}) == 4 + 4 + 1
    assert result["best"]["scores"] == pytest.approx([2 * first] * 2)
    best = pt.load_config(result["best_config"])
    assert (best.env["pay"], best.base.seed, best.base.run_dir) == (first, 0, None)
    assert pt.Trainer(best, run_folder=False).run().episode_return == pytest.approx(2 * first)


@pytest.mark.parametrize("flags", [[], ["--eval.every_steps=1", "--eval.target=0"]])
def test_trials_can_be_scored_by_their_evaluations(tmp_path, capfd, flags):
    trials = sweep(capfd, tmp_path, "--sweep.metric=eval_return", "--no-prune", *flags)["trials"]
    assert [trial["score"] for trial in trials] == pytest.approx([2 * x for x in pays(trials)])


def test_a_person_gets_the_front_the_leaders_the_next_command_and_a_plot(
    tmp_path, capfd, monkeypatch
):
    monkeypatch.setattr(search, "_write_plot", write_plot)
    assert main(arguments(tmp_path, "--sweep.target=100")) == 0
    printed = capfd.readouterr()
    for words in ("4 scored", "The front", "on 2 fresh seeds", "None reached 100", "env.pay = "):
        assert words in printed.out
    assert printed.out.endswith(f"train --config {tmp_path / 'best.ini'}\n")
    assert "trial-0 episode_return 2 in" in printed.err
    assert "\x1b" not in printed.err
    assert len(Image.open(tmp_path / "sweep.png").getcolors(2**16)) > 50


@pytest.mark.parametrize("metric", ["cost", "env_lap_seconds"])
def test_an_environments_own_metric_can_be_minimized(metric, tmp_path, capfd):
    result = sweep(capfd, tmp_path, f"--sweep.metric={metric}", "--sweep.goal=minimize")
    assert result["best"]["score"] == pytest.approx(10 - max(pays(result["trials"])))


@pytest.mark.parametrize(
    ("env", "keys", "wrong", "right"),
    [
        ({"env": "breakout"}, {"vec.max_episode_steps": 4}, "scroe", "score"),
        ({}, DIAL, "csot", "cost"),
        ({}, DIAL, "episode_retrun", "episode_return"),
    ],
)
def test_a_misspelt_metric_is_an_error_that_does_not_block_its_correction(
    tmp_path, capfd, env, keys, wrong, right
):
    error = sweep(capfd, tmp_path, f"--sweep.metric={wrong}", status=2, keys=keys, **env)["error"]
    assert f"{wrong!r}" in error
    assert f"Did you mean {right!r}?" in error
    result = sweep(capfd, tmp_path, f"--sweep.metric={right}", "--trials=1", keys=keys, **env)
    assert states(result["trials"]) == ["scored"]


@pytest.mark.parametrize(("key", "words"), [("nan", "nan"), ("raise", "the dial came off")])
def test_when_half_of_the_trials_fail_they_are_marked_and_a_healthy_one_wins(
    tmp_path, capfd, key, words
):
    result = sweep(capfd, tmp_path, f"--env.{key}_above=2", "--trials=12")
    trials = result["trials"]
    assert states(trials) == ["failed" if pay > 2 else "scored" for pay in pays(trials)]
    failed = [trial for trial in trials if trial["state"] == "failed"]
    assert 3 <= len(failed) <= 9
    for trial in failed:
        assert words in trial["reason"].lower()
        assert "Traceback" in (tmp_path / "failures" / f"trial-{trial['trial']}.txt").read_text()
    assert result["best"]["values"]["env.pay"] == max(pay for pay in pays(trials) if pay <= 2)


def test_a_trial_whose_losses_diverge_is_marked(tmp_path, capfd):
    keys = {"env.pay": 1, "train.normalize_rewards": False, "sweep.env.pay.min": 1}
    keys |= {"sweep.env.pay.max": 1e30, "env.nan_above": 1e31, "env.raise_above": 1e31}
    result = sweep(capfd, tmp_path, keys=keys)
    assert states(result["trials"]) == ["scored", "failed", "failed", "failed"]
    assert "diverged" in result["trials"][1]["reason"]
    assert result["best"]["trial"] == 0


def test_a_sweep_in_which_nothing_works_gives_up_with_the_cause(tmp_path, capfd):
    error = sweep(capfd, tmp_path, "--env.raise_above=-1", "--trials=1000", status=1)["error"]
    assert "the dial came off" in error
    assert len(list((tmp_path / "failures").iterdir())) == 10
    assert not (tmp_path / "best.ini").exists()
    assert states(sweep(capfd, tmp_path)["trials"]) == ["scored"] * 4
    assert not list((tmp_path / "failures").iterdir())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--trials=0"], "--trials must be"),
        (["--jobs=-1"], "--jobs must be"),
        (["--max-seconds=nan"], "--max-seconds must be"),
        (["--env.frameskp=2"], "Did you mean 'frameskip'"),
        (["--sweep.env.frameskp.min=1", "--sweep.env.frameskp.max=1"], "Did you mean 'frameskip'"),
    ],
)
def test_a_mistake_is_named(tmp_path, capfd, flags, words):
    assert words in sweep(capfd, tmp_path, *flags, status=2, env="breakout", keys={})["error"]


def test_a_poor_trial_is_stopped_early_unless_pruning_is_off(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("puffer_train.runs.pacing.SYNC_SECONDS", 0)  # a look at every iteration
    flags = ("--trials=10", "--train.total_timesteps=32")
    trials = sweep(capfd, tmp_path / "on", *flags)["trials"]
    assert set(states(trials)) == {"scored", "pruned"}
    for number, trial in enumerate(trials):
        earlier = sorted(pays(trials[:number]))
        margin = earlier and (earlier[-1] - statistics.median(earlier)) / 10
        poor = number >= 5 and pays(trials)[number] < earlier[-5] - margin
        assert (trial["state"], trial["steps"]) == (("pruned", 8) if poor else ("scored", 32))
    assert set(states(sweep(capfd, tmp_path / "off", *flags, "--no-prune")["trials"])) == {"scored"}


def test_a_trial_that_has_finished_training_is_scored_however_poor(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(ranking.PruningLimits, "broken_by", lambda *_: "poor")
    assert sweep(capfd, tmp_path, "--train.total_timesteps=8")["best"]


def test_the_same_command_goes_on_with_new_values(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = sweep(capfd, None, "--trials=3")
    assert sweep(capfd, None, "--trials=3")["reruns"] == first["reruns"]
    second = sweep(capfd, None, "--trials=6", "--no-prune")
    assert (second["run_dir"], second["trials"][:3]) == (first["run_dir"], first["trials"])
    assert len(set(pays(second["trials"]))) == 6
    assert sweep(capfd, None, "--train.gamma=0.5")["run_dir"] != first["run_dir"]


def test_a_folder_with_other_work_is_refused_and_left_as_it_was(tmp_path, capfd):
    sweep(capfd, tmp_path, "--train.gamma=0.5")
    before = (tmp_path / "study.journal").read_bytes()
    error = sweep(capfd, tmp_path, "--train.gamma=0.6", status=2)["error"]
    assert "train.gamma was 0.5 and is 0.6" in error
    assert (tmp_path / "study.journal").read_bytes() == before
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "config.ini").write_text("mine")
    assert "holds other work" in sweep(capfd, tmp_path / "run", status=2)["error"]
    assert (tmp_path / "run" / "config.ini").read_text() == "mine"


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_a_signal_stops_the_sweep_and_costs_no_trial(tmp_path, capfd, name, status):
    (tmp_path / name).touch()
    flag = f"--env.signals={tmp_path}"
    stopped = sweep(capfd, tmp_path / "sweep", flag, status=status)
    assert (stopped["stopped_by"], states(stopped["trials"])) == (name, ["scored"])
    assert sweep(capfd, tmp_path / "sweep", flag, "--max-seconds=0")["best"]["trial"] == 0
    assert states(sweep(capfd, tmp_path / "sweep", flag)["trials"]) == ["scored"] * 4


def test_after_sigkill_the_lost_trial_is_marked_and_the_sweep_goes_on(tmp_path, capfd):
    (tmp_path / "SIGKILL").touch()
    folder, flag = tmp_path / "sweep", f"--env.signals={tmp_path}"
    command = [sys.executable, "-m", "puffer_train", *arguments(folder, flag)]
    assert subprocess.run(command, capture_output=True).returncode == -9
    with (folder / "study.journal").open("ab") as journal:
        journal.write(b'{"op_code":4,"worker_id":"cut sho')
    trials = sweep(capfd, folder, flag)["trials"]
    assert states(trials) == ["scored", "failed", "scored", "scored"]
    assert trials[1]["reason"] == "its process died"
    assert not list((folder / "workers").iterdir())


def test_jobs_share_the_trials_and_one_that_dies_is_replaced(tmp_path, capfd):
    (tmp_path / "SIGKILL").touch()
    result = sweep(capfd, tmp_path / "sweep", f"--env.signals={tmp_path}", "--jobs=2", "--trials=8")
    assert sorted(states(result["trials"])) == ["failed"] + ["scored"] * 7
    assert len(set(pays(result["trials"]))) == 8
    assert states(result["reruns"]) == ["scored"] * 4


def test_a_mistake_that_a_job_finds_reaches_the_user(tmp_path, capfd):
    flags = ("--jobs=2", "--sweep.metric=csot")
    assert "Did you mean 'cost'?" in sweep(capfd, tmp_path, *flags, status=2)["error"]


def test_optuna_itself_can_read_the_study(tmp_path, capfd):
    result = sweep(capfd, tmp_path)
    backend = optuna.storages.journal.JournalFileBackend(str(tmp_path / "study.journal"))
    study = optuna.load_study(study_name="sweep", storage=optuna.storages.JournalStorage(backend))
    assert study.best_trial.user_attrs["run"]["trial"] == result["best"]["trial"]


def test_a_study_of_format_1_goes_on(tmp_path, capfd):
    folder = shutil.copytree(FIXTURE, tmp_path / "sweep")
    flags = ["--run-dir", str(folder), "--episodes=8", "--trials=4", "--seeds=1", "--json"]
    assert main(["sweep", "--config", str(folder), *flags]) == 0
    trials = json.loads(capfd.readouterr().out)["trials"]
    assert states(trials) == ["scored"] * 4
    assert trials[1]["values"] == {"train.gamma": 0.995517, "train.horizon": 4}
    assert trials[1]["score"] == 17.875


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("sweep.json", b'"format_version": 1', b'"format_version": 2', "has format 2"),
        ("sweep.json", b"{", b"[", "sweep.json is damaged"),
        ("study.journal", b"\n{", b"\n?", "study.journal:2 is damaged"),
    ],
)
def test_a_newer_or_damaged_study_is_refused_untouched(tmp_path, capfd, name, old, new, words):
    folder = shutil.copytree(FIXTURE, tmp_path / "sweep")
    content = (folder / name).read_bytes().replace(old, new, 1)
    (folder / name).write_bytes(content)
    assert main(["sweep", f"--config={folder}", f"--run-dir={folder}", "--episodes=8"]) == 2
    assert words in capfd.readouterr().err
    assert (folder / name).read_bytes() == content


def test_wandb_gets_each_run_in_one_group(tmp_path, capfd, monkeypatch):
    wandb = pytest.importorskip("wandb")
    from report.test_loggers import items, wandb_records

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    sweep(capfd, tmp_path / "dials", "--wandb", "--trials=1", "--seeds=1")
    wandb.teardown()
    names = set()
    for file in tmp_path.glob("dials/wandb/*/wandb/offline-run-*/*.wandb"):
        records = list(wandb_records(file))
        (run,) = (record.run for record in records if record.HasField("run"))
        assert (run.run_group, items(run.config.update)["env.pay"]) == ("dials", 1)
        assert 2 in [items(record.summary.update).get("sweep_score") for record in records]
        names.add(run.display_name)
    assert names == {"trial-0", "trial-0-rerun-0"}


@pytest.mark.gpu
def test_on_a_gpu_other_continuous_values_compile_nothing(tmp_path, capfd, monkeypatch):
    flags = ("--device=cuda", "--sweep.target=none", "--vec.max_episode_steps=20")
    keys = {"vec.total_agents": 64, "policy.hidden_size": 64, "train.horizon": 32}
    keys |= {"train.minibatch_size": 1024, "train.total_timesteps": 8192}
    sweep(capfd, tmp_path, *flags, "--trials=1", env="breakout", keys=keys)
    monkeypatch.setattr(nvrtc, "compiled", lambda source, _: pytest.fail(f"asked for {source}"))
    trials = sweep(capfd, tmp_path, *flags, "--trials=6", env="breakout", keys=keys)["trials"]
    assert states(trials) == ["scored"] * 6


@pytest.mark.slow
def test_a_sweep_mends_a_cartpole_config_whose_rate_is_100_times_too_low(tmp_path):
    rate = pt.load_config("cartpole").for_device("cpu").train.learning_rate / 100
    flags = [f"--train.learning_rate={rate}", "--sweep.target=none", "--seeds=5"]
    assert main(["sweep", "cartpole", *flags, "--device=cpu", f"--run-dir={tmp_path}"]) == 0

    def score(file, seed):
        config = pt.load_config(tmp_path / file, {"base.seed": seed})
        with pt.Trainer(config, run_folder=False) as trainer:
            trainer.run()
            return pt.evaluate(trainer.agent()).episode_return

    assert score("config.ini", 1) < 100
    assert min(score("best.ini", seed) for seed in (1, 2, 3)) >= 475
