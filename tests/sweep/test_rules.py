"""The space, the ranking, pruning and the shared study, with made-up results for training."""

import dataclasses
import math
import random
import statistics

import pytest

pytest.importorskip("optuna")

import torch

from puffer_train.config import Config, SweepRange, parse_config
from puffer_train.core.errors import UsageError
from puffer_train.sweep.display import table
from puffer_train.sweep.jobs import devices_for
from puffer_train.sweep.ranking import Goal, PruningLimits, Standings
from puffer_train.sweep.records import History, Options, Question, Run, SweepFolder
from puffer_train.sweep.space import Axis, with_ranges, with_values
from puffer_train.sweep.study import Study, open_study

BEST, FASTEST = Goal("score", 1, None), Goal("score", 1, 100)
OPTIONS = Options(trials=9, leaders=1, seeds=1)


def ranged(name, distribution, low, high):
    return parse_config(f"[sweep.{name}]\ndistribution = {distribution}\nmin = {low}\nmax = {high}")


def study_of(folder, config=None):
    config = config or ranged("train.gamma", "uniform", 0, 1)
    return Study(SweepFolder(folder), Question(config, "cpu", None, False))


def claim(study, worker, options):
    return next(iter(study.claim(worker, options)[0]), None)


def play(study, options, outcome):
    """`outcome(run)` gives a score and seconds, or None for a failure."""
    with study.folder.as_worker() as worker:
        while run := claim(study, worker, options):
            run.state = "failed"
            if result := outcome(run):
                run.state, (run.score, run.seconds) = "scored", result
            study.finish(run)
    return study.history()


@pytest.mark.parametrize(
    ("name", "distribution", "low", "high", "middle"),
    [
        ("train.vf_coef", "uniform", 1, 3, 2),
        ("train.learning_rate", "log_normal", 1e-5, 1e-1, 1e-3),
        ("train.gamma", "logit_normal", 0.9, 0.99999, 0.999),
        ("env.frameskip", "int_uniform", 1, 7, 4),
        ("train.horizon", "uniform_pow2", 3, 100, 16),
        ("train.total_timesteps", "log_normal", 1e4, 1e8, 10**6),
        ("policy.num_layers", "uniform", 1, 5, 3),
    ],
)
def test_each_distribution_is_even_on_its_own_scale(name, distribution, low, high, middle):
    axis = Axis(name, SweepRange(distribution, low, high))
    ends = axis.distribution.low, axis.distribution.high
    halfway = statistics.geometric_mean(ends) if axis.distribution.log else statistics.mean(ends)
    assert axis.value(halfway) == axis.value(axis.point(middle)) == middle
    assert all(low <= value <= high for value in axis.ends())
    assert {axis.value(axis.point(far)) for far in (-1, 1e12)} == set(axis.ends())


@pytest.mark.parametrize(
    ("bounds", "words"),
    [
        (("train.ent_coef", "log_normal", 0, 1), "min above 0"),
        (("train.gamma", "logit_normal", 0.9, 1), "to below 1"),
        (("train.horizon", "uniform_pow2", 9, 15), "no power of two from 9 to 15"),
        (("train.horizon", "int_uniform", 1.2, 1.8), "no whole number"),
        (("train.gamma", "uniform", 0.5, 2), "train.gamma must be a number from 0 to 1"),
        (("policy.cell", "uniform", 0, 1), "policy.cell must be mingru"),
    ],
)
def test_a_range_that_cannot_be_searched_is_refused_before_any_trial(bounds, words):
    with pytest.raises(UsageError, match=rf"\[sweep.{bounds[0]}\].*{words}"):
        with_ranges(ranged(*bounds))


@pytest.mark.parametrize(
    "changes",
    [
        {"train.learning_rate": 1e-5, "train.gamma": 0.9999, "sweep.target": 1},
        {
            "train.ent_coef": 0,
            "train.gamma": 1,
            "train.replay_ratio": 1000,
            "train.clip_coef": None,
        },
        {"train.total_timesteps": 1, "vec.total_agents": 1, "sweep.target": 1},
    ],
)
def test_the_default_space_suits_any_config(changes):
    config = Config().replace(changes)
    ranges = with_ranges(config).sweep.ranges
    rates = ranges["train.learning_rate"]
    assert rates.min <= config.train.learning_rate < 0.05 < rates.max
    assert ("train.total_timesteps" in ranges) == ("sweep.target" in changes)
    assert ("train.clip_coef" in ranges) == ("train.clip_coef" not in changes)


def test_the_sampler_closes_in_on_good_values_and_learns_to_avoid_failures(tmp_path):
    def outcome(run):
        gamma = run.values["train.gamma"]
        return None if gamma > 0.5 else (-abs(gamma - 0.2), 1.0)

    late = play(study_of(tmp_path), Options(50, 1, 1), outcome).trials[30:]
    assert sum(run.state == "failed" for run in late) <= 4  # by chance it would be 10
    assert statistics.median(abs(run.values["train.gamma"] - 0.2) for run in late) < 0.1


def by_table(rows):
    """A row for each trial: seconds, its own score, then its scores on fresh seeds."""

    def outcome(run):
        seconds, *scores = rows[run.trial]
        score = scores[0 if run.rerun is None else 1 + run.rerun]
        return None if score is None else (score, seconds)

    return outcome


@pytest.mark.parametrize(
    ("target", "rows", "order", "reruns"),
    [
        (None, [(1, 99, 10, 10), (1, 60, 50, 70), (1, 20, 90, 90)], [1, 0], 4),
        (None, [(1, 99, None, 99), (1, 60, 50, 70), (1, 20, 5, 5)], [1, 2], 5),
        (None, [(1, 70, 70, 70), (1, 90, 60, 60), (1, 80, 20, 20), (1, 30)], [0, 1], 5),
        (None, [(3, 50, 50, 50), (2, 50, 50, 50), (1, 50, 50, 50)], [2, 1], 4),
        (100, [(9, 150, 150, 150), (1, 101, 99, 200), (3, 100, 100, 101), (0.1, 9)], [2, 0], 5),
        (100, [(1, 101, 150, 99), (3, 100, 100, 100)], [1, 0], 4),
        (100, [(1, 10), (2, 80, 70, 70), (3, 101, 60, 60)], [1, 2], 4),
    ],
    ids=["lucky", "fails later", "no gain", "a tie", "fast but lucky", "one miss", "out of reach"],
)
def test_fresh_seeds_decide_among_the_leaders(tmp_path, target, rows, order, reruns):
    config = ranged("train.gamma", "uniform", 0, 1).replace({"sweep.target": target})
    study, options = study_of(tmp_path, config), Options(len(rows), leaders=2, seeds=2)
    history = play(study, options, by_table(rows))
    assert [x.trial.trial for x in Standings(history, study.goal, options).leaders()] == order
    assert len(history.reruns) == reruns


def test_a_search_for_speed_settles_where_the_target_is_reached_every_time(tmp_path):
    def outcome(run):  # certain from 0.6 seconds up, and a matter of luck down to 0.1
        seconds = run.values["train.gamma"] + 0.001
        return (100 if random.Random(run.seed).uniform(0.1, 0.6) < seconds else 0), seconds

    config = ranged("train.gamma", "uniform", 0, 1).replace({"sweep.target": 100})
    study, options = study_of(tmp_path, config), Options(30, leaders=2, seeds=8)
    best = Standings(play(study, options, outcome), study.goal, options).leaders()[0]
    assert best.reached
    assert 0.4 < best.seconds < 0.7


def test_a_search_for_score_sees_through_a_ceiling_that_many_reach_by_luck(tmp_path):
    def outcome(run):  # the chance of the highest score is the value itself
        return (500 if random.Random(run.seed).random() < run.values["train.gamma"] else 100), 1.0

    config = ranged("train.gamma", "uniform", 0, 1).replace({"train.gamma": 0.1})
    study, options = study_of(tmp_path, config), Options(40, leaders=3, seeds=5)
    history = play(study, options, outcome)
    assert Standings(history, study.goal, options).leaders()[0].trial.values["train.gamma"] > 0.8


def test_reruns_are_rationed_where_the_scores_are_all_noise(tmp_path):
    options = Options(20, leaders=2, seeds=3)
    history = play(study_of(tmp_path), options, lambda run: (random.Random(run.seed).random(), 1))
    assert len(history.reruns) <= 20 // 2 + 2 * (2 * 3)
    assert len(Standings(history, BEST, options).leaders()) >= 2


def test_two_workers_never_take_the_same_run_and_wait_for_each_other(tmp_path):
    one, other, options = study_of(tmp_path), study_of(tmp_path), Options(2, 1, 2)
    with one.folder.as_worker() as first, other.folder.as_worker() as second:
        runs = [claim(one, first, options), claim(other, second, options)]
        assert [run.trial for run in runs] == [0, 1]
        one.finish(dataclasses.replace(runs[0], state="scored", score=1.0))
        assert claim(one, first, options) is None
        other.finish(dataclasses.replace(runs[1], state="scored", score=2.0))
        reruns = [claim(one, first, options), claim(other, second, options)]
        assert [run.name for run in reruns] == ["trial-1-rerun-0", "trial-1-rerun-1"]


def test_a_study_in_use_is_not_replaced_even_before_its_first_result(tmp_path):
    question = Question(ranged("train.gamma", "uniform", 0, 1), "cpu", None, False)
    other = dataclasses.replace(question, greedy=True)
    with open_study(SweepFolder(tmp_path), question), pytest.raises(UsageError, match="--greedy"):
        open_study(SweepFolder(tmp_path), other).__enter__()
    with open_study(SweepFolder(tmp_path), other) as study:
        assert study.folder.question().greedy


def test_a_leader_survives_the_death_of_one_process_but_not_of_two(tmp_path):
    study, names = study_of(tmp_path), []
    play(study, Options(2, 0, 1), lambda run: (run.trial, 1.0))
    for _ in range(3):
        with study.folder.as_worker() as worker:
            names.append(claim(study, worker, Options(2, 1, 1)).name)
    assert names == ["trial-1-rerun-0", "trial-1-rerun-0", "trial-0-rerun-0"]


def test_a_journal_cut_at_any_line_or_within_one_goes_on_to_a_winner(tmp_path):
    options = Options(2, 1, 1)
    play(study_of(tmp_path), options, lambda run: (1.0, 1.0))
    whole = (tmp_path / "study.journal").read_bytes()
    ends = [at + 1 for at, byte in enumerate(whole) if byte == ord("\n")]
    for cut in [0, *ends, *(end - 5 for end in ends[::4])]:
        (tmp_path / "study.journal").write_bytes(whole[:cut])
        play(study_of(tmp_path), options, lambda run: (1.0, 1.0))
        study = study_of(tmp_path)
        assert len(study.history().trials) == 2, cut
        assert Standings(study.history(), study.goal, options).leaders(), cut


def scored(*rows):
    return [
        Run(number, state="scored", score=score, seconds=seconds, curve=list(curve))
        for number, (score, seconds, *curve) in enumerate(rows)
    ]


def test_the_front_holds_the_trials_that_no_faster_one_matches():
    runs = scored((5, 3.0), (9, 4.0), (5, 1.0), (4, 2.0), (2, 0.5), (9, 6.0))
    assert [run.trial for run in BEST.front(runs)] == [4, 2, 1]
    assert [run.trial for run in Goal("loss", -1, None).front(runs)] == [4]


def test_at_the_ceiling_the_trial_that_got_there_sooner_is_better_though_slower():
    late, early, lower = scored((500, 1.0, 20, 90), (500, 2.0, 80, 500), (499, 1.0, 499, 499))
    assert Standings(History([late, early, lower], []), BEST, OPTIONS).ranked()[0] is early
    assert BEST.objective(early) > BEST.objective(late) > BEST.objective(lower)


def test_a_slow_start_is_forgiven_where_slow_starters_win():
    hares, tortoises = [(10, 1.0, 8, 9, 10)] * 9, [(50, 1.0, 2, 20, 40)] * 5
    limits = PruningLimits.learned_from(History(scored(*hares, *tortoises), []), BEST, OPTIONS)
    assert limits.broken_by([-2], 1) is None  # the margin is a tenth of 50 - 8
    assert limits.broken_by([None], 1) is None
    assert limits.broken_by([-3], 1) == "-3 after 25%, behind -2.2"
    assert limits.broken_by([2, 4], 1) == "4 after 50%, behind 4.8"
    assert limits.seconds == math.inf


def test_with_a_target_a_trial_gets_twice_the_time_of_the_fifth_fastest():
    runs = scored(*[(100, float(seconds)) for seconds in range(1, 7)], (99, 0.1))
    limits = PruningLimits.learned_from(History(runs, []), FASTEST, OPTIONS)
    assert (limits.broken_by([], 9.9), limits.broken_by([], 10.1)) == (
        None,
        "still training after 10s",
    )
    assert PruningLimits.learned_from(History(runs[2:], []), FASTEST, OPTIONS).seconds == math.inf


def test_jobs_go_round_the_gpus_unless_one_is_named():
    gpu = torch.device("cuda", 1)
    assert devices_for(3, "auto", gpu, 2) == ["cuda:0", "cuda:1", "cuda:0"]
    assert devices_for(2, "cuda:1", gpu, 2) == ["cuda:1", "cuda:1"]
    assert devices_for(2, "cpu", torch.device("cpu"), 2) == ["cpu", "cpu"]


def test_the_live_table_lists_the_best_first_and_marks_the_front():
    runs = [*scored((5, 3.0), (9, 2.0)), Run(2, state="failed"), Run(3)]
    for run in runs:
        run.values = {"train.gamma": 0.5 + run.trial / 10}
    rows = [line.plain.split() for line in table("game", BEST, OPTIONS, History(runs, []), 1.0)]
    assert " ".join(rows[1]).startswith("3 of 9 trials · 0 pruned · 1 failed")
    assert rows[3:6] == [
        ["trial", "score", "reruns", "seconds", "steps", "gamma"],
        ["*", "1", "9", "-", "2", "-", "0.6"],
        ["0", "5", "-", "3", "-", "0.5"],
    ]
    assert [row[1] for row in rows[-3:-1]] == ["failed", "running"]


def test_the_usual_gamma_leaves_an_auto_one_as_it_is():
    auto, own = Config(), Config().replace({"train.gamma": 0.9})
    assert with_values(auto, {"train.gamma": 0.99}).train.gamma is None
    assert with_values(auto, {"train.gamma": 0.98}).train.gamma == 0.98
    assert with_values(own, {"train.gamma": 0.99}).train.gamma == 0.99
