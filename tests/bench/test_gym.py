"""What the benchmarks on Python environments run, count and show."""

import json

import pytest

from puffer_train import Summary, Trainer
from puffer_train.bench import gym, measuring, sb3, workers
from puffer_train.bench.gym import TASKS
from puffer_train.cli.main import main
from puffer_train.config import load_config


def bench(capfd, words):
    assert main(["bench", *words.split(), "--vec.num_workers", "0", "--json"]) == 0
    return json.loads(capfd.readouterr().out)


@pytest.mark.parametrize("name", TASKS)
def test_naming_a_tasks_environment_takes_its_bundled_config(name):
    assert load_config(TASKS[name][0]) == load_config(f"gym/{name}.ini")


def test_the_defaults_are_measured_without_the_bundled_config(monkeypatch, capfd):
    def describe(task, config):
        return [config.base.seed, config.policy.cell]

    monkeypatch.setattr(gym, "train_and_score", describe)
    assert bench(capfd, "gym cartpole --seeds 2") == {
        "cartpole": {
            "defaults": [[1, "mingru"], [2, "mingru"]],
            "bundled": [[1, "mlp"], [2, "mlp"]],
        }
    }


def test_wins_are_counted_for_the_agents_side():
    class FirstFreeCell:
        def act(self, observation, state, greedy):
            return observation["action_mask"].argmax(), None

    # Over the whole game tree it wins 78.1% moving first and 44.0% moving second, and loses 35%.
    wins = gym.wins(FirstFreeCell(), TASKS["tictactoe"][0])
    assert wins == pytest.approx(0.611, abs=0.07)  # three standard errors


def test_a_race_does_not_count_the_time_of_scoring(monkeypatch):
    now, looks = [0.0], []
    monkeypatch.setattr(sb3.time, "perf_counter", lambda: now[0])
    race = sb3.Race(target=6000)

    def score():
        now[0] += 100
        looks.append(steps)
        return steps

    for steps in range(500, 10_000, 500):
        now[0] += 1
        if race.look(steps, score):
            break
    assert looks == [4500, 5500, 6500]
    assert (race.result["steps"], race.result["seconds"]) == (6500, 13)


@pytest.mark.parametrize(
    ("ours", "theirs", "ratio"),
    [(True, True, "0.250"), (False, True, "inf"), (True, False, "at most 0.250")],
)
def test_a_missed_target_never_flatters_the_ratio(ours, theirs, ratio, capsys):
    def runs(seconds, reached):
        return [{"seconds": seconds, "cpu_seconds": seconds, "reached": reached}]

    sb3.show({"cartpole": {"puffer-train": runs(2.0, ours), "sb3": runs(8.0, theirs)}})
    assert capsys.readouterr().out.split("ratio")[1].strip() == ratio


@pytest.mark.parametrize(
    ("flag", "steps"), [("--train.total_timesteps 1600", 1600), ("--limit 0.000001", 4800)]
)
def test_a_race_is_lost_when_the_steps_or_the_time_run_out(flag, steps, capfd):
    words = f"sb3 pendulum --only puffer-train --seeds 1 --train.learning_rate 1e-9 {flag}"
    (run,) = bench(capfd, words)["pendulum"]["puffer-train"]
    assert (run["steps"], run["reached"]) == (steps, False)


def test_training_is_compared_with_random_stepping(monkeypatch, capfd):
    monkeypatch.setattr(workers, "RANDOM_SECONDS", 0.05)
    measure, pretended = workers._random_rate, [1000, 3000]  # before training, and after it
    monkeypatch.setattr(workers, "_random_rate", lambda config: measure(config) and pretended.pop())
    monkeypatch.setattr(Trainer, "summary", lambda _: Summary(steps=2048, seconds=4.096))
    result = bench(capfd, "workers gym:CartPole-v1 --seeds 1 --train.total_timesteps 2048")
    assert [result[key] for key in ("training_sps", "random_sps", "share")] == [
        [500],
        [2000],
        [0.25],
    ]


def test_a_benchmark_does_not_say_that_the_training_return_lags(caplog):
    keys = {"vec.total_agents": 64, "train.horizon": 8, "train.total_timesteps": 64 * 8 * 12}
    config = load_config("cartpole", keys)
    measuring.steps_per_second(config)
    assert "Evaluate the run" not in caplog.text
    with Trainer(config, run_folder=False) as trainer:
        trainer.run()
    assert "Evaluate the run" in caplog.text
