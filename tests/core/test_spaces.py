import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from gymnasium.vector.utils import batch_space, iterate

from puffer_train.core.errors import UsageError
from puffer_train.core.spaces import Layout, ObservedArrays, SpaceError, Spaces
from puffer_train.core.spaces.description import pick
from puffer_train.core.spaces.tensors import TensorCodec

STORED = Path(__file__).parents[1] / "fixtures" / "spaces-v1.json"
TWO = gym.Discrete(2)
VECTOR = gym.Box(-1, 1, (3,))
PLAIN = [
    gym.Box(2, 5, (2,)),
    gym.Box(0.1, 0.7, (2, 3), np.float64),
    gym.Box(-np.inf, np.inf, ()),
    gym.Box(2, np.inf, (1,)),
    gym.Box(-np.inf, -3, (1,)),
    gym.Box(-2, 2, (2,), np.int8),
    gym.Box(0, 10_000, (2,), np.int32),
    gym.Box(0, 1, (3,), np.bool_),
    gym.Discrete(3, start=-1),
    gym.MultiDiscrete([[2, 3], [4, 5]], start=[[0, -1], [7, 0]]),
    gym.MultiBinary([2, 2]),
    gym.Dict(move=VECTOR, tools=gym.Tuple([gym.Discrete(4, start=2), gym.MultiBinary(3)])),
]
RICH = gym.Dict(
    action_mask=gym.MultiBinary(3),
    camera=gym.Box(0, 255, (16, 20, 3), np.uint8),
    mission=gym.Text(8),
    room=gym.Discrete(5000, start=1),
    sensors=gym.Tuple([gym.Box(-np.inf, 1, (2,)), gym.MultiDiscrete([2, 3], start=[1, -1])]),
)
MIXED = gym.Dict(aim=gym.Box(2, 5, (2,)), fire=gym.Discrete(3, start=-1))


def random_rows(layout, count):
    random = np.random.default_rng(0)
    columns = [random.integers(size, size=count) for size in layout.heads]
    columns += [random.normal(scale=3, size=count) for _ in range(layout.continuous)]
    return np.stack(columns, 1).astype(np.float32)


@pytest.mark.parametrize("space", PLAIN, ids=str)
def test_observations_are_flattened_as_gymnasium_flattens_them(space):
    spaces = Spaces.from_gymnasium(space, TWO)
    batches = batch_space(space, 5)
    batches.seed(0)
    batch = batches.sample()
    expected = np.stack([gym.flatten(space, one) for one in iterate(batches, batch)])
    expected = expected.astype(np.float32)

    one_by_one = [spaces.encode(one).features for one in iterate(batches, batch)]
    rows = ObservedArrays(
        np.full_like(expected, np.nan), np.zeros((5, 0), np.uint8), np.zeros((5, 0), bool)
    )
    spaces.converter().write(batch, None, rows)
    parts = [torch.as_tensor(pick(batch, part.path)) for part in spaces.observation_parts]
    in_torch, _ = TensorCodec(spaces).encode(parts)

    for found in (one_by_one, rows.features, in_torch):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("space", PLAIN, ids=str)
def test_any_sample_decodes_to_an_action_of_the_space(space):
    spaces = Spaces.from_gymnasium(VECTOR, space)
    rows = random_rows(spaces.layout, 50)
    assert all(space.contains(action) for action in spaces.decode_each(rows))
    batch = spaces.decode_batch(rows)
    in_torch = TensorCodec(spaces).decode(torch.from_numpy(rows))
    for part, found in zip(spaces.action_parts, in_torch, strict=True):
        np.testing.assert_array_equal(found.numpy(), pick(batch, part.path), strict=True)


@pytest.mark.parametrize("space", PLAIN, ids=str)
def test_spaces_survive_being_stored(space):
    spaces = Spaces.from_gymnasium(space, space)
    stored = Spaces.from_json(spaces.to_json())
    assert stored == spaces
    assert (stored.observation_space, stored.action_space) == (space, space)


def test_the_first_stored_format_keeps_its_meaning():
    spaces = Spaces.from_json(STORED.read_text())
    assert spaces.layout == Layout(features=8, heads=(3,), continuous=2, masked=True, pixels=960)
    camera = np.arange(960).astype(np.uint8)
    observation = {
        "action_mask": [1, 0, 1],
        "camera": camera.reshape(16, 20, 3),
        "room": 42,
        "sensors": ([0.5, -2], [2, -1]),
    }
    rows = spaces.encode(observation)
    assert rows.features.tolist() == [41, 0.5, -2, 0, 1, 1, 0, 0]
    assert rows.masks.tolist() == [True, False, True]
    assert rows.pixels.tolist() == camera.tolist()
    action = spaces.decode([0, -1, 1 / 3])
    assert (action["fire"], action["aim"].tolist()) == (-1, [2, 4])


@pytest.mark.parametrize(
    "damage",
    [{"shape": [10**6, 10**6]}, {"dtype": "O"}, {"use": "run"}, {"low": []}, {"shape": None}],
)
def test_a_damaged_description_is_refused(damage):
    data = json.loads(Spaces.from_gymnasium(VECTOR, TWO).to_json())
    data["observation"].update(damage)
    with pytest.raises(ValueError):
        Spaces.from_json(json.dumps(data))


def test_rows_are_restored_to_the_observation_for_a_users_own_module():
    spaces = Spaces.from_gymnasium(RICH, MIXED)
    assert spaces.unused == ["observation['mission'], a Text"]
    RICH.seed(0)
    observation = RICH.sample()
    rows = [torch.from_numpy(row)[None, None] for row in spaces.encode(observation)]
    restored = TensorCodec(spaces).restore(*rows)
    assert list(restored) == list(spaces.observation_space)
    for path in (["action_mask"], ["camera"], ["room"], ["sensors", 0], ["sensors", 1]):
        np.testing.assert_array_equal(pick(restored, path)[0, 0], pick(observation, path))


@pytest.mark.parametrize(
    ("shape", "is_image"),
    [
        ((84, 84), 1),
        ((64, 64, 3), 1),
        ((4, 84, 84), 1),
        ((4, 32, 32, 3), 1),
        ((32, 32, 3, 4), 1),
        ((7, 7, 3), 0),
    ],
)
def test_pictures_stay_bytes_and_small_grids_are_numbers(shape, is_image):
    layout = Spaces.from_gymnasium(gym.Box(0, 255, shape, np.uint8), TWO).layout
    assert (layout.features, layout.pixels)[is_image] == np.prod(shape)


@pytest.mark.parametrize(
    ("space", "mask", "flags"),
    [
        (gym.Discrete(3), np.array([1, 0, 1], np.int8), "101"),
        (gym.Discrete(3), [False, True, True], "011"),
        (gym.MultiDiscrete([2, 3]), [1, 0, 0, 1, 1], "10011"),
        (gym.MultiDiscrete([2, 3]), (np.array([1, 0]), np.array([0, 1, 1])), "10011"),
        (gym.MultiBinary(3), np.array([0, 1, 2]), "100111"),
        (gym.Dict(a=TWO, b=VECTOR, c=TWO), {"c": [0, 1], "b": None}, "1101"),
        (gym.Tuple([TWO, VECTOR, TWO]), ([1, 0], None, None), "1011"),
        (gym.Tuple([TWO, VECTOR, TWO]), [1, 0, 0, 1], "1001"),
    ],
)
def test_a_mask_may_be_flat_or_nested_as_the_action_is(space, mask, flags):
    rows = Spaces.from_gymnasium(VECTOR, space, masked=True).encode(np.zeros(3), mask)
    assert rows.masks.tolist() == [flag == "1" for flag in flags]


@pytest.mark.parametrize(
    ("space", "observation", "mask", "message"),
    [
        (VECTOR, np.zeros(1), None, r"declares shape \(3,\)"),
        (gym.Box(0, 1, (1,)), None, None, "observation is None"),
        (gym.Discrete(3, start=1), 0, None, "is 0.* values from 1 to 3"),
        (gym.Box(0, 255, (16, 16), np.uint8), np.full((16, 16), 0.5), None, "holds 0.5.* uint8"),
        (gym.MultiDiscrete([2, 2]), [2, 0], None, "values from 0 to 1"),
        (gym.Dict(arm=VECTOR), {}, None, r"observation\['arm'\] is missing"),
        (VECTOR, np.zeros(3), [1], "has 1 flags, but the action space needs 2"),
    ],
)
def test_a_value_that_does_not_fit_is_named(space, observation, mask, message):
    with pytest.raises(SpaceError, match=message):
        Spaces.from_gymnasium(space, TWO).encode(observation, mask)


def test_a_policy_does_not_fit_spaces_that_put_the_same_numbers_elsewhere():
    def fits(one, other):
        return Spaces.from_gymnasium(one, TWO).fits(Spaces.from_gymnasium(other, TWO))

    def named(*names):
        return gym.Dict([(name, VECTOR) for name in names])

    assert fits(gym.Box(0, 1, (2, 3)), gym.Box(-5, 5, (6,)))
    assert not fits(gym.Box(0, 1, (2, 3)), gym.Box(0, 1, (3, 2)))
    assert fits(named("arm", "goal"), named("hand", "target"))
    assert not fits(named("arm", "goal"), named("goal", "arm"))


def test_a_stack_of_frames_that_was_stored_as_numbers_is_read_as_numbers():
    now = Spaces.from_gymnasium(gym.Box(0, 255, (16, 16, 3, 2), np.uint8), TWO)
    trained = Spaces.from_json(now.to_json().replace('"image"', '"numbers"'))
    assert now.as_trained(trained).layout == Layout(features=1536, heads=(2,))


def test_spaces_that_cannot_be_learned_are_refused():
    with pytest.raises(UsageError, match=r"action\['say'\] is a Text"):
        Spaces.from_gymnasium(VECTOR, gym.Dict(say=gym.Text(3)))
    with pytest.raises(UsageError, match="no part of the observation"):
        Spaces.from_gymnasium(gym.Text(3), TWO)


@pytest.mark.parametrize(
    "layout",
    [Layout(3, (4,)), Layout(3, (2, 5), masked=True), Layout(3, (), 2), Layout(1, (2,), 1)],
)
def test_a_native_games_spaces_have_its_layout(layout):
    assert Spaces.from_layout(layout).layout == layout
