"""What happens to a run's folder, while it trains or afterwards, costs none of its work."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from small_runs import STEPS, Counter, differing, reports, small, tensors, train, train_until

import puffer_train as pt
from puffer_train.backend import quotas
from puffer_train.runs.folder import list_checkpoints

EVERY_STEP = [STEPS * n for n in range(1, 7)]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def disturbed(folder, disturb):
    with pt.Trainer(small(folder, base__checkpoint_seconds=0)) as trainer:
        train_until(trainer, 2)
        disturb()
        return trainer.run()


def assert_whole(summary, tmp_path):
    train(tmp_path / "undisturbed")
    assert not differing(tensors(summary.run_dir), tensors(tmp_path / "undisturbed"))
    assert [row["step"] for row in reports(summary.run_dir)] == EVERY_STEP
    assert Path(summary.checkpoint).is_file()
    assert pt.Trainer.resume(summary.run_dir).run().steps == 6 * STEPS


@pytest.mark.parametrize("how", ["deleted", "emptied", "renamed"])
def test_a_live_run_never_writes_into_another_that_took_its_name(tmp_path, caplog, how):
    folder, newcomer = tmp_path / "run", {}

    def replace_it():
        if how == "renamed":
            folder.rename(tmp_path / "moved")
        for path in {"deleted": [folder], "emptied": folder.glob("*"), "renamed": []}[how]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        train(folder, 1, base__seed=9)
        newcomer.update(files_in(folder))

    summary = disturbed(folder, replace_it)
    assert files_in(folder) == newcomer
    assert Path(summary.run_dir).name == ("moved" if how == "renamed" else "run-recovered")
    assert f"goes on in {summary.run_dir}" in caplog.text
    assert_whole(summary, tmp_path)


@pytest.mark.parametrize("name", ["checkpoints", "metrics.jsonl", "config.ini"])
def test_what_is_deleted_from_a_live_folder_is_made_again(tmp_path, name):
    path = tmp_path / "run" / name
    summary = disturbed(
        path.parent, lambda: shutil.rmtree(path) if path.is_dir() else path.unlink()
    )
    assert summary.run_dir == str(path.parent)
    assert_whole(summary, tmp_path)


def test_closing_saves_again_if_the_last_checkpoint_has_gone(tmp_path):
    with pt.Trainer(small(tmp_path)) as trainer:
        train_until(trainer, 2)
        trainer.save().unlink()
    assert list(list_checkpoints(tmp_path)) == [2 * STEPS]


def test_a_resume_with_no_checkpoint_keeps_the_reports(tmp_path, caplog):
    train(tmp_path)
    before = (tmp_path / "metrics.jsonl").read_text()
    shutil.rmtree(tmp_path / "checkpoints")
    pt.Trainer.resume(tmp_path).run()
    assert (tmp_path / "metrics.dropped.jsonl").read_text() == before
    assert "metrics.dropped.jsonl" in caplog.text


def test_only_automatic_checkpoints_are_pruned_even_after_a_resume(tmp_path):
    config = small(tmp_path, 8, base__checkpoint_seconds=0, base__keep_checkpoints=1)
    with pt.Trainer(config) as trainer:
        for iteration in range(1, 6):
            train_until(trainer, iteration)
            trainer.save()
        trainer.set("train.ent_coef", 0.02)  # so that closing saves this step once more
    pt.Trainer.resume(tmp_path).run()
    assert list(list_checkpoints(tmp_path)) == [STEPS * n for n in (1, 2, 3, 4, 5, 8)]


@pytest.mark.parametrize("run_dir", [None, "mine"])
def test_the_run_stays_where_it_was_asked_for_when_an_environment_changes_folder(
    tmp_path, monkeypatch, run_dir
):
    def make():
        os.chdir(tmp_path / "assets")
        return Counter()

    (tmp_path / "assets").mkdir()
    monkeypatch.chdir(tmp_path)
    with pt.Trainer(small(run_dir, 1, env=None), make) as trainer:
        assert Path(trainer.run().checkpoint).is_relative_to(tmp_path / (run_dir or "runs"))
    assert not list((tmp_path / "assets").iterdir())


def test_env_values_come_back_from_a_checkpoint_with_their_types(tmp_path):
    seen = []

    def make(**values):
        seen.append(values)
        return Counter()

    given = {"n": np.int64(3), "goal": np.float32([[1, 2]]), "size": (4, 5), "pay": {1: np.half(2)}}
    config = small(tmp_path, 1, env=None, **{f"env__{key}": x for key, x in given.items()})
    pt.Trainer(config, make).run()
    pt.evaluate(tmp_path, make, episodes=1)
    pt.Trainer.resume(tmp_path, make).close()
    for values in (seen[8], seen[-1]):
        assert repr(values) == repr(given | {"n": 3, "pay": {1: 2.0}})


def test_an_env_value_that_cannot_be_kept_is_told(tmp_path, caplog):
    pt.Trainer(small(tmp_path, 1, env=None, env__on_step=lambda steps: None), Counter).close()
    assert "A checkpoint cannot hold env.on_step" in caplog.text


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/job/step", "job/memory.max"),
        ("4:memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_a_memory_limit_on_a_parent_control_group_is_honoured(tmp_path, monkeypatch, line, file):
    (tmp_path / "membership").write_text(line)
    (tmp_path / file).parent.joinpath("step").mkdir(parents=True)
    (tmp_path / file).with_name("step").joinpath("memory.max").write_text("max")
    (tmp_path / file).write_text(str(10**9))
    monkeypatch.setattr(quotas.memory_quota, "__defaults__", (tmp_path, tmp_path / "membership"))
    with pytest.raises(pt.UsageError, match="Lower vec.total_agents"):
        pt.Trainer(small(vec__total_agents=600_000), run_folder=False)


def test_weights_changed_after_the_last_step_are_told_of(tmp_path, caplog):
    with pt.Trainer(small(tmp_path)) as trainer:
        trainer.run()
        trainer.policy.network.decoder.weight.data.zero_()
    assert caplog.text.count("changed after the last step, and are not saved") == 1
    assert tensors(tmp_path)["policy.network.decoder.weight"].any()


def test_saving_changed_weights_keeps_those_of_the_same_step(tmp_path, caplog):
    with pt.Trainer(small(tmp_path)) as trainer:
        trainer.run()
        trained = tensors(tmp_path)
        trainer.policy.network.decoder.weight.data.zero_()
        path = trainer.save()
        trainer.save()
    (earlier,) = set(path.parent.iterdir()) - {path}
    assert str(earlier) in caplog.text and "not saved" not in caplog.text
    assert not differing(tensors(earlier), trained)
    assert not tensors(tmp_path)["policy.network.decoder.weight"].any()
