import sys
from types import SimpleNamespace

from puffer_train.bench import acting
from puffer_train.cli.main import main


def test_the_race_times_the_default_policy_and_not_the_tasks_own(monkeypatch, capfd):
    """Stable-Baselines3 is no dependency of the tests, so its side does nothing here."""
    idle = SimpleNamespace(predict=lambda *_, **__: None)
    monkeypatch.setitem(
        sys.modules, "stable_baselines3", SimpleNamespace(PPO=lambda *_, **__: idle)
    )
    monkeypatch.setattr(acting, "TASKS", acting.TASKS[:1])
    monkeypatch.setitem(acting.TRAINING, "train.total_timesteps", 1)
    assert main(["bench", "acting", "--seeds=1", "--rounds=1"]) == 0
    printed = capfd.readouterr().out
    assert "mingru, 64×2" in printed and "header_us" in printed
