"""Each value that an environment gives arrives whole, or is told of, on every path alike."""

from decimal import Decimal

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from python_envs import NUMBER, number
from scripted import play, playing

from puffer_train.check.python import check_python
from puffer_train.core.errors import RunError, UsageError
from puffer_train.core.spaces import SpaceError, Spaces

THREE = spaces.Discrete(3)
GRID = spaces.Box(-9, 9, (2, 3))
PAIR = spaces.Box(-np.inf, np.inf, (2,), np.float64)
IMAGE = spaces.Dict(n=NUMBER, view=spaces.Box(0, 255, (16, 16), np.uint8))
AGENTS = 4


def with_image(value):
    return {"n": number(0), "view": np.full((16, 16), value)}


class Giving(gym.Env):
    """Sound at its resets. Its steps give what it was made with, and end every second time."""

    def __init__(self, observation_space=NUMBER, action_space=THREE, **given):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)
        self.sound = observation_space.sample()
        self.given = {"observation": self.sound, "reward": 1.0, "info": {}} | given
        flags = int(np.sum(getattr(action_space, "nvec", getattr(action_space, "n", 0))))
        self.first_info = {"action_mask": np.ones(flags, bool)} if "mask" in given else {}
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        return self.spread(self.sound), self.spread(self.first_info)

    def step(self, action):
        self.steps += 1
        given = {"terminated": self.steps % 2 == 0, "truncated": False} | self.given
        if callable(given["observation"]):
            given["observation"] = given["observation"](self.steps)
        if "mask" in given:
            given["info"] = {"action_mask": given["mask"]}
        names = ("observation", "reward", "terminated", "truncated", "info")
        return tuple(given.get(f"all_{name}", self.spread(given[name])) for name in names)

    def spread(self, value):
        return value


class GivingArrays(Giving):
    num_envs = AGENTS

    def __init__(self, *arguments, **given):
        super().__init__(*arguments, **given)
        self.single_observation_space = self.observation_space
        self.single_action_space = self.action_space

    def spread(self, value):
        if isinstance(value, dict):
            return {key: self.spread(part) for key, part in value.items()}
        return np.stack([np.asarray(value)] * AGENTS)


class GivingTensors(GivingArrays):
    def spread(self, value):
        value = super().spread(value)
        is_number = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
        return torch.from_numpy(value) if is_number else value


BATCHES = [GivingArrays, GivingTensors]
PATHS = [Giving, *BATCHES]

REFUSED = {
    "transposed": (GRID, {"observation": np.zeros((3, 2))}, r"3, 2\), but .* shape \(2, 3\)"),
    "batched": (PAIR, {"observation": np.zeros((5, 2))}, r"5, 2\), but .* shape \(2,\)"),
    "complex": (PAIR, {"observation": np.array([1j, 0])}, "must be real numbers"),
    "none": (PAIR, {"observation": np.array([None, 1])}, "must be real numbers"),
    "text": (PAIR, {"observation": np.array(["1", "2"])}, "must be real numbers"),
    "fraction": (THREE, {"observation": 1.5}, "whole values from 0 to 2"),
    "beyond": (THREE, {"observation": 3}, "whole values from 0 to 2"),
    "embedded": (spaces.Discrete(5000), {"observation": -1}, "whole values from 0 to 4999"),
    "wrapping": (IMAGE, {"observation": with_image(256)}, r"\['view'\].* from 0 to 255"),
    "negative": (IMAGE, {"observation": with_image(np.int8(-1))}, "from 0 to 255"),
    "dim": (IMAGE, {"observation": with_image(0.5)}, "from 0 to 255"),
    "missing": (IMAGE, {"observation": {"n": number(0)}}, r"\['view'\] is missing"),
    "additive": (NUMBER, {"mask": np.array([0, -np.inf, 0])}, "1 or True for a legal"),
    "penalty": (NUMBER, {"mask": np.array([0, -1e9, 0])}, "1 or True for a legal"),
    "logits": (NUMBER, {"mask": np.array([0.3, -1.2, 2])}, "1 or True for a legal"),
    "nan mask": (NUMBER, {"mask": np.array([1, np.nan, 0])}, "1 or True for a legal"),
    "indices": (NUMBER, {"mask": [0, 2]}, "not a list of the legal ones"),
    "text mask": (NUMBER, {"mask": np.array(["1", "0", "0"])}, "must be real numbers"),
    "text reward": (NUMBER, {"reward": "1.5"}, "the reward is .* must be"),
    "complex reward": (NUMBER, {"reward": np.complex64(1 + 1j)}, "the reward is .* must be"),
    "two rewards": (NUMBER, {"reward": np.ones(2)}, "the reward .* must be"),
    "text flag": (NUMBER, {"terminated": "False"}, "terminated is .* must be"),
    "nan flag": (NUMBER, {"truncated": np.nan}, "truncated is nan"),
    "two flags": (NUMBER, {"terminated": [False, False]}, "terminated has shape"),
    "late mask": (NUMBER, {"info": {"action_mask": np.ones(3)}}, "first reset gave none"),
}

TOLD = {
    "flat": (GRID, {"observation": np.zeros(6)}, "so it is reshaped"),
    "undeclared": (
        spaces.Dict(n=NUMBER),
        {"observation": {"n": number(0), "goal": number(1)}},
        "does not see observation['goal']",
    ),
    "float64": (PAIR, {"observation": lambda t: np.array([t, 1.7e9 + t / 9])}, "observation[1] is"),
    "int64": (PAIR, {"observation": lambda t: np.array([1_700_000_000 + t, t])}, "float32 cannot"),
    "all indices": (NUMBER, {"mask": [0, 1, 2]}, "not indices, logits or probabilities"),
    "probabilities": (NUMBER, {"mask": [0.9, 0.1, 0]}, "not indices, logits or probabilities"),
    "half done": (NUMBER, {"terminated": 0.5}, "terminated holds other numbers than 0 and 1"),
    "no flag": (NUMBER, {"all_truncated": None}, "truncated is None, which counts as false"),
    "array": (NUMBER, {"info": {"path": [1.0, 2.0]}}, "not reported: 'path'"),
    "infinite": (NUMBER, {"info": {"lap": np.inf}}, "info['lap'] is not always finite"),
    "collision": (NUMBER, {"info": {"a/b": 1, "a": {"b": 2}}}, "two metrics have the name 'a/b'"),
}

WHOLE = {
    "unit axis": (PAIR, {"observation": np.array([[7.0, 1.0]])}, 7),
    "objects": (PAIR, {"observation": np.array([7, 0.5], object)}, 7),
    "float64": (PAIR, {"observation": lambda t: np.array([7, np.sin(t)])}, 7),
    "large and constant": (PAIR, {"observation": np.array([7, 1.7e9 + 0.1])}, 7),
    "large and varied": (PAIR, {"observation": lambda t: np.array([7, 1e6 + 99.9 * t])}, 7),
    "whole float": (THREE, {"observation": 0.0}, 1),
    "float mask": (NUMBER, {"observation": number(7), "mask": np.array([-0.0, 1, 0])}, 7),
    "odd types": (NUMBER, {"observation": [7], "reward": [1], "truncated": np.zeros(1)}, 7),
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("case", REFUSED)
def test_a_value_that_would_be_changed_is_refused(case, path):
    space, given, message = REFUSED[case]
    with pytest.raises(RunError, match=f"at step 1: .*{message}"):
        play(path(space, **given))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("case", TOLD)
def test_a_value_that_is_doubtful_or_left_out_is_told_of_once(case, path, caplog):
    space, given, message = TOLD[case]
    with playing(path(space, **given), horizon=12) as (_, collector):
        collector.collect()
        collector.collect()
    assert len(caplog.messages) == 1
    assert message in caplog.text


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("case", WHOLE)
def test_a_value_in_another_harmless_form_arrives_without_a_note(case, path, caplog):
    space, given, first_feature = WHOLE[case]
    rollout, found = play(path(space, **given), horizon=24)
    assert rollout.observed.features[0, 1, 0] == first_feature
    assert (found["episode_return"], caplog.messages) == (2, [])


@pytest.mark.parametrize("case", REFUSED)
def test_an_agent_refuses_the_same_observations_and_masks(case):
    space, given, message = REFUSED[case]
    if given.keys() & {"observation", "mask"}:
        with pytest.raises(SpaceError, match=message):
            encode(space, given)


def encode(space, given):
    known = Spaces.from_gymnasium(space, THREE)
    return known.encode(given.get("observation", space.sample()), given.get("mask"))


def test_an_agent_tells_of_the_same_things_once(caplog):
    known = Spaces.from_gymnasium(spaces.Dict(n=PAIR), THREE)
    for step in range(40):
        known.encode({"n": [0, 1.7e9 + step / 9], "goal": 1})
    first, second = caplog.messages
    assert "does not see observation['goal']" in first
    assert "observation['n'][1] is so large" in second


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_number_beyond_float32_is_named_as_such():
    given = {"observation": np.array([0, 1e300])}
    with pytest.raises(RunError, match=r"observation\[1\] is inf, or too large for float32"):
        play(Giving(PAIR, **given))
    with pytest.raises(SpaceError, match="too large for float32"):
        encode(PAIR, given)


def test_an_array_with_masked_entries_is_refused():
    with pytest.raises(RunError, match="observation has masked entries"):
        play(Giving(PAIR, observation=np.ma.masked_equal([1.0, 2.0], 2)))


def test_a_feature_that_grows_large_late_is_still_told_of(caplog):
    def observation(step):
        return np.array([0, (step > 100) * 1.7e9 + step % 7])

    play(GivingArrays(PAIR, observation=observation), horizon=2100)
    assert "float32 cannot hold its variation" in caplog.text


def test_the_quick_copy_does_not_take_complex_numbers_late_in_a_run():
    with pytest.raises(RunError, match=r"step 41: .* must be real numbers"):
        play(Giving(PAIR, observation=lambda t: np.array([0, 1j if t > 40 else 1.0])), horizon=50)


@pytest.mark.parametrize("path", PATHS)
def test_whole_numbers_of_any_type_make_the_same_image(path):
    rollout, _ = play(path(IMAGE, observation=with_image(200)))
    assert (rollout.observed.pixels[:, 1] == 200).all()


@pytest.mark.parametrize("path", PATHS)
def test_nested_and_boxed_numbers_of_an_info_are_metrics(path, caplog):
    info = {
        "stats": {"depth": 4.0, "deep": {"won": np.True_}},
        "boxed": np.array(2.5),
        "listed": [3],
        "tensor": torch.tensor(1.5),
        "label": "no number",
        "nothing": None,
    }
    _, found = play(path(info=info))
    own = {
        name: value for name, value in found.items() if not name.startswith(("epi", "cut", "unf"))
    }
    assert own == {"stats/depth": 4, "stats/deep/won": 1, "boxed": 2.5, "listed": 3, "tensor": 1.5}
    assert caplog.messages == []


def test_a_nested_info_is_read_before_the_reset_clears_it():
    class Clearing(Giving):
        def reset(self, **options):
            self.given["info"]["stats"]["depth"] = 0
            return super().reset(**options)

        def step(self, action):
            self.given["info"]["stats"]["depth"] += 2
            return super().step(action)

    assert play(Clearing(info={"stats": {}}))[1]["stats/depth"] == 4


@pytest.mark.parametrize("path", BATCHES)
def test_a_batch_with_its_agents_on_the_last_axis_is_refused(path):
    with pytest.raises(RunError, match=r"shape \(2, 4\), but .* \(4, 2\) for its 4 agents"):
        play(path(PAIR, all_observation=torch.zeros(2, AGENTS)))
    with pytest.raises(RunError, match=r"mask has shape \(3, 4\), but must have \(4, 3\)"):
        play(path(mask=[1, 1, 1], all_info={"action_mask": torch.ones(3, AGENTS)}))


@pytest.mark.parametrize("path", BATCHES)
def test_one_reward_for_a_whole_batch_is_told_of_and_one_flag_is_not(path, caplog):
    rollout, _ = play(path(all_reward=2.0, all_truncated=False))
    assert (rollout.rewards == 2).all()
    assert ["one number for 4 agents" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("path", BATCHES)
def test_a_list_of_each_members_mask_keeps_its_rows(path):
    masks = list(np.eye(AGENTS, 8, dtype=bool))
    env = path(NUMBER, spaces.Discrete(8), mask=masks[0], all_info={"action_mask": masks})
    assert play(env)[0].observed.masks[:, 1].tolist() == np.array(masks).tolist()


@pytest.mark.parametrize(
    ("actions", "mask"),
    [
        (spaces.MultiDiscrete([2, 3]), ([1, 0, 1], [1, 1])),
        (spaces.MultiDiscrete([3, 3]), np.ones((3, 2))),
        (spaces.Tuple([THREE, THREE]), ([1, 1, 1],)),
        (spaces.MultiBinary(2), [0, 3]),
        (THREE, {0, 1, 2}),
    ],
)
def test_a_mask_that_is_cut_otherwise_than_the_action_is_refused(actions, mask):
    with pytest.raises(SpaceError, match="the action mask"):
        Spaces.from_gymnasium(NUMBER, actions).encode([0], mask)


def test_a_mask_may_be_shaped_as_a_board_or_by_head(caplog):
    for actions in (spaces.Discrete(6), spaces.MultiDiscrete([3, 3])):
        rows = Spaces.from_gymnasium(NUMBER, actions).encode([0], np.array([[1, 0, 0], [0, 1, 1]]))
        assert rows.masks.tolist() == [1, 0, 0, 0, 1, 1]
    assert caplog.messages == []


def test_masks_that_are_not_obeyed_are_told_of(caplog):
    Spaces.from_gymnasium(NUMBER, spaces.Dict(move=THREE)).encode([0], {"moves": [1, 0, 0]})
    play(Giving(NUMBER, NUMBER, info={"action_mask": [1]}))
    misnamed = Giving()
    misnamed.first_info = {"action_masks": [1, 0, 0]}
    play(misnamed)
    phrases = ("the key 'moves'", "no discrete part", "info['action_masks'] is not read")
    assert all(phrase in note for phrase, note in zip(phrases, caplog.messages, strict=True))


def test_what_several_workers_notice_is_told_once(caplog):
    def make():
        flat = gym.wrappers.FlattenObservation(gym.make("CartPole-v1"))
        flat.observation_space = spaces.Box(-9, 9, (2, 2))
        return flat

    play(make, agents=4, num_workers=2)
    assert ["so it is reshaped" in message for message in caplog.messages] == [True]


def test_check_gives_the_same_refusals_and_notices_as_findings(caplog):
    def findings(**given):
        report = check_python(Giving(GRID, **given), {}, steps=50, seed=0)
        return {(found.level, found.topic): found.problem for found in report.findings}

    assert "(3, 2)" in findings(observation=np.zeros((3, 2)))["error", "spaces"]
    assert "-inf" in findings(mask=[0, -np.inf, 0])["error", "masks"]
    assert "not reported: 'path'" in findings(info={"path": [1, 2]})["warning", "metrics"]
    assert caplog.messages == []


def test_a_picture_that_gets_no_convolutions_is_told_of(caplog):
    assert play(Giving(spaces.Box(0, 1, (32, 32, 3))))[0].observed.pixels.numel() == 0
    assert "(32, 32, 3) of float32, but gets no convolutions" in caplog.text


def test_a_simulator_may_declare_only_its_batched_spaces():
    env = GivingArrays(PAIR)
    env.single_observation_space = env.single_action_space = None
    env.observation_space, env.action_space = (batch_space(one, AGENTS) for one in (PAIR, THREE))
    with playing(env) as (environment, _):
        assert environment.spaces == Spaces.from_gymnasium(PAIR, THREE)


class Plain(gym.Env):
    def __init__(self):
        self.observation_space, self.action_space = spaces.Box(-9, 9, (1,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.legal = [0, 0, 1]
        return self.observe(), self.info()

    def step(self, action):
        return self.observe(), self.pay(), True, False, self.info()

    def observe(self):
        return number(0)

    def pay(self):
        return 1.0

    def info(self):
        return {}


def plain(**members):
    return type("Own", (Plain,), members)


class Forwarding:
    def __init__(self):
        self._env = plain(action_masks=lambda self: self.legal)()

    def __getattr__(self, name):
        return getattr(self._env, name)


@pytest.mark.parametrize(
    "make", [Forwarding, plain(info=lambda self: {"action_mask": {2: True, 0: False, 1: False}})]
)
def test_a_mask_is_obeyed_behind_a_forwarding_wrapper_and_when_keyed_by_choice(make):
    assert (play(make)[0].actions == 2).all()


def with_observation(extra):
    space = spaces.Dict(n=NUMBER, **extra)
    return plain(
        __init__=lambda self: vars(self).update(observation_space=space, action_space=THREE),
        observe=lambda self: space.sample(),
    )


@pytest.mark.parametrize(
    "make",
    [
        plain(action_mask=lambda self: self.legal),
        plain(action_masks=property(lambda self: self.legal)),
        with_observation({"action_masks": spaces.MultiBinary(3)}),
        with_observation({"board": spaces.Dict(action_mask=spaces.MultiBinary(3))}),
    ],
)
def test_a_mask_that_is_given_some_other_way_is_told_of(make, caplog):
    play(make)
    assert "is not read, so every action counts as legal" in caplog.text


def test_decimals_and_a_number_called_observations_arrive():
    make = plain(pay=lambda self: Decimal("1.5"), info=lambda self: {"observations": Decimal(3)})
    found = play(make)[1]
    assert (found["episode_return"], found["observations"]) == (1.5, 3)


def test_draws_from_an_environments_own_spaces_follow_the_seed():
    make = plain(
        pay=lambda self: float(self.action_space.sample()),
        observe=lambda self: self.observation_space.sample(),
    )
    first, again, other = (play(make, 2, seed=seed)[0] for seed in (1, 1, 2))
    assert torch.equal(first.rewards, again.rewards) and torch.equal(first.features, again.features)
    assert not torch.equal(first.features, other.features)
    assert not torch.equal(*first.features)


@pytest.mark.parametrize(("use", "told"), [(dict.pop, True), (dict.get, False)])
def test_a_parameter_that_an_environment_changes_is_told_of(caplog, use, told):
    play(lambda config: (use(config, "size", 1), Plain())[1], 2, parameters={"config": {"size": 7}})
    assert ("changes the value of env.config" in caplog.text) == told


@pytest.mark.parametrize(("gravity", "told"), [(1.6, True), (9.8, False)])
def test_a_parameter_that_kwargs_swallow_is_told_of(caplog, gravity, told):
    play(lambda **ignored: plain(gravity=9.8)(), parameters={"gravity": gravity})
    assert ("its attribute gravity is 9.8" in caplog.text) == told


def test_a_read_only_property_is_refused_as_a_parameter():
    with pytest.raises(UsageError, match="'size' is a read-only property"):
        play(plain(size=property(lambda self: 1)), parameters={"size": 2})
