"""Arrays on a GPU behave as NumPy's do, and torch sees the same memory."""

import gc

import numpy as np
import pytest

from puffer_train.backend import arrays, driver
from puffer_train.backend.graphs import Replayed
from puffer_train.core.device import Device

pytestmark = pytest.mark.gpu
GPU = Device("cuda:0")
VALUES = np.random.default_rng(0).normal(size=(5, 7, 3)) * 50


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float32", "float64", "int64"])
@pytest.mark.parametrize("value", [0, 1, 77])
def test_an_array_is_filled_with_its_value(dtype, value):
    found = arrays.on_host(arrays.full((3, 5), dtype, GPU, value))
    np.testing.assert_array_equal(found, np.full((3, 5), value, dtype), strict=True)


@pytest.mark.parametrize("index", [2, -1, np.s_[1:4], np.s_[:, 3], np.s_[::2, 1:, 0], np.s_[:, :0]])
def test_torch_sees_the_slice_that_numpy_takes(index):
    view = arrays.tensor(arrays.placed(VALUES, GPU)[index])
    gc.collect()
    np.testing.assert_array_equal(view.cpu().numpy(), VALUES[index], strict=True)


@pytest.mark.parametrize("dtype", ["bool", "float32", "float64"])
def test_a_copy_between_columns_touches_nothing_else(dtype):
    expected = (VALUES * (VALUES > 0)).astype(dtype)
    array = arrays.placed(expected, GPU)
    arrays.copy(array[:, 2], array[:, 5])
    expected[:, 2] = expected[:, 5]
    np.testing.assert_array_equal(arrays.on_host(array), expected)


def test_a_graph_repeats_its_work_on_what_torch_has_written():
    counter, copied = arrays.full((1,), "int64", GPU), arrays.full((1,), "int64", GPU)
    graph, calls = Replayed(GPU, True, uses_torch=False), []

    def work():
        calls.append(arrays.advance(counter, 3))
        arrays.copy(copied, counter)

    for _ in range(4):
        graph.run(work)
        arrays.tensor(counter).mul_(10)
    assert (arrays.on_host(copied).item(), len(calls)) == (3333, 2)


def test_memory_goes_back_with_its_last_view():
    for _ in range(12):  # which together would not fit
        view = arrays.tensor(arrays.full((driver.free_and_total_bytes(0)[1] // 10,), "uint8", GPU))
        assert view[-1] == 0
        del view
