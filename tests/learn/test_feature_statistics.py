"""The scaler's statistics, from the kernels and from their definitions, against a count by hand."""

import numpy as np
import pytest

from puffer_train.backend import cpu
from puffer_train.learn.observation_scaling import largest_magnitudes, zone_moments

SHAPES = [(1, 1, 1), (7, 5, 3), (70, 33, 37)]


@pytest.fixture(params=[*cpu.supported_isas(), "definition"])
def implementation(request, monkeypatch):
    if request.param == "definition":
        monkeypatch.setattr(cpu, "unavailable", lambda: "not built")
    with cpu.using_isa(request.param):
        yield


@pytest.mark.parametrize("shape", SHAPES)
def test_the_largest_magnitude_is_each_features_own(implementation, shape):
    features = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    features[-1, -1, -1] = -9
    found = largest_magnitudes(features)
    assert found.tolist() == np.abs(features).max((0, 1)).tolist()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("share_valid", [1, 0.7])
def test_each_valid_value_is_counted_in_its_zone(implementation, shape, share_valid):
    random = np.random.default_rng(0)
    features = random.normal(1000, 1, size=shape).astype(np.float32)
    valid = random.random(shape[:2]) < share_valid
    low, high = features[0, 0].astype(np.float64), np.full(shape[2], 1005.0)
    features[-1, -1] += 7
    given = None if share_valid == 1 else valid
    found = zone_moments(features, given, low, high)
    for column in range(shape[2]):
        values = features[valid][:, column].astype(np.float64)
        edges = [-np.inf, low[column], np.nextafter(high[column], np.inf), np.inf]
        zones = np.digitize(values, edges) - 1
        expected = [np.bincount(zones, values**power, minlength=3) for power in range(3)]
        np.testing.assert_allclose(found[:, :, column].T, expected, rtol=1e-13)


def test_a_value_on_a_bound_is_between_the_bounds(implementation):
    features, low, high = np.float32([[[-3], [1], [2], [4], [5], [6]]]), *np.array([[1.0], [4]])
    counts, sums, squares = zone_moments(features, None, low, high)[..., 0].T.tolist()
    assert (counts, sums, squares) == ([1, 3, 2], [-3, 7, 11], [9, 21, 61])
