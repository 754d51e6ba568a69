"""vec.summed_metrics, in every kind of Python environment, against sums worked out by hand."""

import gymnasium as gym
import pytest
from python_envs import Counter
from scripted import play
from small_runs import small
from torch_simulator import Clocks
from zoo_envs import Relay

import puffer_train as pt


class Terms(Counter):
    """Its third copy alone ever pays a bonus."""

    made = 0

    def __init__(self):
        super().__init__()
        Terms.made += 1
        self.lucky = Terms.made % 4 == 3

    def reset(self, **options):
        return super().reset(**options)[0], {"terms": {"alive": 1000.0}}

    def step(self, action):
        *outcome, info = super().step(action)
        bonus = {"bonus": 8.0} if self.lucky and self.age == 2 else {}
        return *outcome, info | {"terms": {"alive": 1.0, "cost": -0.5 * self.age} | bonus}


def vector(mode):
    return lambda num_envs: gym.vector.SyncVectorEnv([Terms] * num_envs, autoreset_mode=mode)


@pytest.mark.parametrize("source", [Terms, *map(vector, gym.vector.AutoresetMode)])
def test_named_numbers_are_summed_and_the_others_are_the_last_steps(source):
    Terms.made = 0
    _, means = play(source, 4, horizon=12, summed_metrics="terms/*")
    own = {name: x for name, x in means.items() if name.startswith(("terms", "score"))}
    assert own == {"score": 30, "terms/alive": 3, "terms/cost": -3, "terms/bonus": 2}


def test_a_time_limit_ends_a_sum_in_a_worker_too():
    _, means = play(Counter, 4, 8, summed_metrics="a, score", max_episode_steps=2, num_workers=1)
    assert means["score"] == 10 + 20


def test_a_simulators_numbers_are_summed_on_its_device(device):
    _, means = play(Clocks, 4, horizon=6, summed_metrics="score,height", device=device)
    # Six episodes of two steps, and four of three.
    assert (means["score"], means["height"]) == pytest.approx((0.6 * 30 + 0.4 * 60, 1.5 * 2.4))


def test_each_agent_of_a_world_has_its_own_sum():
    _, means = play(Relay, 3, horizon=5, summed_metrics="time")
    assert means["time"] == ((1 + 2 + 3 + 4 + 5) + (1 + 2) + (4 + 5)) / 3


def test_training_and_scoring_report_the_sums_and_tell_of_a_name_that_never_came(tmp_path, caplog):
    with pt.Trainer(small(tmp_path, env=None, vec__summed_metrics="score, scor"), Counter) as t:
        assert t.run().score == 60
    assert pt.evaluate(tmp_path, Counter, episodes=2).score == 60
    assert caplog.text.count("names scor, which no finished episode") == 1


def test_a_native_game_is_told_to_keep_its_own_sums():
    with pytest.raises(pt.UsageError, match="give the sum in `report`"):
        pt.Trainer(small(vec__summed_metrics="score"), run_folder=False)
