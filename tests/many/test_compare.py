"""The statistics over seeds, against SciPy, and what `puffer compare` says of them."""

import json

import numpy as np
import pytest
from scipy import stats

from puffer_train import load_config
from puffer_train.cli.main import main
from puffer_train.evaluation.comparison import improvement, summarized
from puffer_train.many import keeping
from puffer_train.many.orders import Ended, Progressed
from puffer_train.many.status import GroupStatus
from puffer_train.report.curves import _median_interval
from puffer_train.runs.group import Manifest, members_of


def interquartile_mean(x, axis=0):
    return stats.trim_mean(x, 0.25, axis=axis)


@pytest.mark.parametrize("count", [5, 10, 23])
def test_means_and_their_intervals_are_scipys(count):
    values = np.random.default_rng(count).lognormal(size=count)
    ours = summarized(values)
    for name, interval, statistic in (
        ("mean", "ci95", np.mean),
        ("iqm", "iqm_ci95", interquartile_mean),
    ):
        assert ours[name] == pytest.approx(statistic(values))
        theirs = stats.bootstrap([values], statistic, method="percentile", rng=1)
        # Two sets of 10,000 resamples put an end within a few hundredths of an error of each other.
        assert ours[interval] == pytest.approx(
            theirs.confidence_interval, abs=0.2 * theirs.standard_error
        )


@pytest.mark.parametrize("shift", [0, 1, 3])
def test_the_probability_of_improvement_and_its_test_are_mann_and_whitneys(shift):
    random = np.random.default_rng(shift)
    first, second = random.integers(0, 6, 9) + shift, random.integers(0, 6, 7)  # with ties
    ours = improvement(first, second)

    def chance(x, y, axis=0):
        return stats.mannwhitneyu(x, y, axis=axis, method="asymptotic").statistic / 63

    assert ours["probability_of_improvement"] == pytest.approx(chance(first, second))
    exact = stats.permutation_test(
        [first, second],
        lambda x, y, axis: abs(chance(x, y, axis) - 0.5),
        n_resamples=np.inf,
        alternative="greater",
    )
    assert ours["p_value"] == pytest.approx(exact.pvalue, abs=0.015)
    theirs = stats.bootstrap([first, second], chance, method="percentile", rng=1)
    assert ours["probability_of_improvement_ci95"] == pytest.approx(
        theirs.confidence_interval, abs=0.025
    )


@pytest.mark.parametrize("count", [6, 8, 9, 20, 301])
def test_a_curves_band_is_the_interval_of_its_median(count):
    values = np.random.default_rng(count).normal(size=(count + 1, 1))
    values[-1] = np.nan  # a run that has not come so far
    theirs = stats.quantile_test(values[:-1, 0]).confidence_interval()
    assert [end.item() for end in _median_interval(values)] == list(theirs)


def group(folder, returns, **changes):
    config = load_config("cartpole", changes).for_device("cpu")
    members = members_of(config, range(len(returns)), {})
    folder.mkdir()
    keeping.write_manifest(folder, Manifest(members), config)
    for member, last in zip(members, returns, strict=True):
        keeping.mark(folder / member.name, "It diverged.")
        keeping.mark(folder / member.name, None if last else "It diverged.")
        (folder / member.name / "config.ini").write_text(config.to_ini())
        rows = [{"step": 10**6 * n, "episode_return": x} for n, x in enumerate([1, last, None])]
        (folder / member.name / "metrics.jsonl").write_text(
            "".join(f"{json.dumps(x)}\n" for x in rows)
        )
    return str(folder)


@pytest.mark.parametrize(
    ("returns", "said"),
    [
        ([20, 21, 22, 23, 24], "a is higher than"),
        ([2, 3, 4, 5, 6], "a is lower than"),
        ([9, 11.5, 12.5, 13.5, 15], "do not show a difference"),
        ([20, 21, 22, 23, None], "too few seeds to tell"),
    ],
)
def test_compare_gives_a_verdict_and_the_keys_that_differ(tmp_path, capfd, returns, said):
    a = group(tmp_path / "a", returns, **{"train.gamma": 0.9})
    b = group(tmp_path / "b", [10, 11, 12, 13, 14])
    assert main(["compare", a, b]) == 0
    printed = capfd.readouterr()
    assert said in printed.out and "train.gamma: 0.9 | 0.995" in printed.out
    assert ("failed" in printed.err) == (None in returns)
    assert main(["compare", a, b, "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert result["groups"][0]["values"] == [x for x in returns if x]
    assert list(result["differences"]) == ["train.gamma"]
    assert main(["compare", a, b, "--metric=episode_retrun"]) == 2
    assert "Did you mean 'episode_return'" in capfd.readouterr().err


def test_a_groups_status_has_the_median_the_spread_and_the_failures():
    status = GroupStatus("cartpole", 6)
    status.take(Progressed({f"seed-{n}": (0.4, 10.0 * n) for n in range(6)}), 1)
    status.take(Ended("seed-5", None, "It diverged."), 1)
    assert status.spread() == "episode_return median 20, middle half 10 to 30, all 0 to 40"
    assert status.tally().startswith("0 of 6 runs ended, 1 failed")
    assert status.fraction == pytest.approx(0.5)
