"""The loggers, against the real libraries: what they wrote is read back."""

import json
import threading
from pathlib import Path

import pytest

import puffer_train as pt
from puffer_train.cli.main import main
from puffer_train.report.loggers import Background, any_is_stalled

SMALL = {"vec.total_agents": 16, "train.horizon": 8, "train.total_timesteps": 1280}
FLAGS = [f"--{key}={value}" for key, value in SMALL.items()]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))


def reports(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def wandb_records(file):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, in which a record may be split."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(record)
            record = b""


def items(entries):
    return {
        entry.key or "/".join(entry.nested_key): json.loads(entry.value_json) for entry in entries
    }


def test_wandb_gets_the_config_the_metrics_a_video_and_the_checkpoint(tmp_path):
    wandb = pytest.importorskip("wandb")
    run = tmp_path / "run"
    names = ["--wandb-project=games", "--wandb-group=tries", "--wandb-tags=a, b"]
    assert main(["train", "breakout", *FLAGS, f"--run-dir={run}", "--wandb", *names]) == 0
    wandb.teardown()
    (file,) = run.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(file))

    start = next(record.run for record in records if record.HasField("run"))
    assert (start.project, start.run_group, list(start.tags)) == ("games", "tries", ["a", "b"])
    assert items(start.config.update)["train.horizon"] == 8
    history = [items(record.history.item) for record in records if record.HasField("history")]
    logged = [(row["_step"], row["entropy"]) for row in history if "entropy" in row]
    assert logged == [(row["step"], row["entropy"]) for row in reports(run)]
    (video,) = file.parent.glob("files/media/videos/*.mp4")
    assert video.read_bytes() == (run / "video.mp4").read_bytes()
    artifacts = [record.artifact for record in records if record.artifact.type == "model"]
    assert [entry.path for entry in artifacts[0].manifest.contents] == ["step-1280.safetensors"]


def test_wandb_gets_each_evaluation_with_its_video(tmp_path):
    wandb = pytest.importorskip("wandb")
    run, evaluated = tmp_path / "run", ["--eval.every_steps=640", "--eval.video=true"]
    assert main(["train", "cartpole", *FLAGS, *evaluated, f"--run-dir={run}", "--wandb"]) == 0
    wandb.teardown()
    (file,) = run.glob("wandb/offline-run-*/*.wandb")
    history = [items(x.history.item) for x in wandb_records(file) if x.HasField("history")]
    filmed = [row for row in history if any(key.startswith("video") for key in row)]
    expected = [(row["step"], row["eval_return"]) for row in reports(run)[4::5]]
    assert [(row["_step"], row["eval_return"]) for row in filmed] == expected


def test_tensorboard_has_each_report_once_after_a_resume_from_an_older_checkpoint(tmp_path):
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = tmp_path / "run"
    config = pt.load_config("breakout", SMALL | {"base.run_dir": run})
    with pt.Trainer(config, reporters=[pt.TensorBoardLogger()]) as trainer:
        for metrics in trainer:
            if metrics["step"] == 512:
                halfway = Path(trainer.save())
    for later in set(halfway.parent.iterdir()) - {halfway}:
        later.unlink()
    assert main(["train", "--resume", str(run), "--tensorboard", "--train.ent_coef=0.5"]) == 0

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    expected = [(row["step"], pytest.approx(row["entropy"])) for row in reports(run)]
    assert [(event.step, event.value) for event in events.Scalars("entropy")] == expected
    assert len(expected) == 10
    assert b"train.ent_coef = 0.5" in events.Tensors("config")[-1].tensor_proto.string_val[0]


def test_training_outlives_a_logger_that_fails(tmp_path, caplog):
    pytest.importorskip("tensorboard")
    (tmp_path / "a file").touch()
    logger = pt.TensorBoardLogger(tmp_path / "a file" / "events")
    config = pt.load_config("breakout", SMALL | {"base.run_dir": tmp_path / "run"})
    with pt.Trainer(config, reporters=[logger]) as trainer:
        assert trainer.run().steps == 1280
    (complaint,) = (message for message in caplog.messages if "TensorBoard" in message)
    assert "Training goes on" in complaint


def test_a_stalled_logger_holds_up_neither_reports_nor_the_end(caplog):
    released, done = threading.Event(), []
    background = Background("slow", patience=0.01)
    background.submit(lambda: released.wait(60))
    background.submit(lambda: done.append(1))
    background.close()
    assert not done
    assert any_is_stalled()
    released.set()
    assert "slow had not finished" in caplog.text


def test_a_notebook_shows_progress_and_an_interrupt_leaves_the_trainer_usable(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    first = f"""
import os, signal, sys
sys.path.insert(0, {str(Path(pt.__file__).parents[1])!r})
import puffer_train as pt

class Interrupter:
    start = finish = close = lambda *_: None
    def report(self, metrics):
        self.report = lambda metrics: None
        os.kill(os.getpid(), signal.SIGINT)

config = pt.load_config("breakout", {SMALL!r} | {{"train.total_timesteps": 10**7}})
trainer = pt.Trainer(config, reporters=[*pt.report.default_reporters(), Interrupter()])
trainer.run()
"""
    cells = [
        first,
        "import glob; len(glob.glob('runs/*/checkpoints/*'))",
        "step = trainer.step; next(iter(trainer))['step'] > step",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    client = nbclient.NotebookClient(notebook, timeout=120, allow_errors=True)
    stopped, saved, continued = (cell.outputs for cell in client.execute(cwd=tmp_path).cells)

    def pictures(outputs):
        return [output.data for output in outputs if output.output_type == "display_data"]

    assert stopped[-1].ename == "KeyboardInterrupt"
    assert ["stopped" in picture["text/plain"] for picture in pictures(stopped)] == [True]
    assert saved[0].data["text/plain"] == "1"
    assert ["breakout" in picture["text/html"] for picture in pictures(continued)] == [True]
    assert continued[-1].data["text/plain"] == "True"
