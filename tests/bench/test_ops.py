import json
import re

import pytest

from puffer_train import ops
from puffer_train.bench import ops as bench
from puffer_train.bench.ops import CASES
from puffer_train.cli.main import main

COMMAND = ["bench", "ops", "fused_ppo_loss", "--repeats", "1"]


@pytest.fixture(autouse=True)
def without_the_large_copy(monkeypatch):
    monkeypatch.setattr(bench, "_copy_bandwidth", lambda device, repeats: 1e9)
    monkeypatch.setattr(bench.cpu, "set_threads", lambda count: 1)


def test_both_passes_are_reported_beside_the_reference(device, capfd):
    assert main([*COMMAND, "--device", device.type, "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert [row["pass"] for row in result["rows"]] == list(bench.PASSES)
    assert all(row[form]["median"] > 0 for row in result["rows"] for form in ("kernel", "eager"))
    bench.show(result)
    assert capfd.readouterr().out.count("fused_ppo_loss") == 2


def test_a_wrong_kernel_is_not_timed(monkeypatch, capfd):
    right = ops.fused_ppo_loss
    monkeypatch.setattr(ops, "fused_ppo_loss", lambda **given: 1.1 * right(**given))
    assert main([*COMMAND, "--device", "cpu"]) == 1
    assert "differs from its reference" in capfd.readouterr().err


def test_every_kernel_has_a_case():
    siblings = {"reference", "ppo_loss", "sample_actions"}  # on the kernels of two others
    assert {re.sub(r"_\d+$", "", case) for case in CASES} == set(ops.__all__) - siblings
