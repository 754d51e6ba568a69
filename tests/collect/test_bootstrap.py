import numpy as np
import pytest

from puffer_train.backend.arrays import tensor
from puffer_train.backend.buffers import Rollout
from puffer_train.collect.base import bootstrap
from puffer_train.core.device import CPU
from puffer_train.core.schema import Layout


@pytest.mark.parametrize("form", [np.asarray, tensor], ids=["arrays", "tensors"])
def test_each_way_for_a_step_to_end_gets_its_next_value(form):
    # Going on, terminated, truncated, truncated with no final observation, and sat out.
    rollout = Rollout.allocate(Layout(1), 1, 5, 0, CPU).map(form)
    rollout.ended[0, 1:4], rollout.valid[0, 4] = True, False
    rollout.rewards[:], rollout.values[:], rollout.next_values[:] = 1, 2, 3
    truncated, unseen = form(np.array([[[0, 0, 1, 1, 0]], [[0, 0, 0, 1, 0]]], bool))
    bootstrap(rollout, form(np.full((1, 5), 4, np.float32)), truncated, unseen)
    assert rollout.next_values.tolist() == [[4, 0, 3, 2, 0]]
    assert rollout.ended.tolist() == [[0, 1, 1, 1, 1]]
    assert (rollout.rewards[0, 4], rollout.values[0, 4]) == (0, 0)
