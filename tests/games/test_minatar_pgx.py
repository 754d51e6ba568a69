"""The compiled MinAtar games beside Pgx's, which is installed for these tests alone:

pip install --target build/pgx -r requirements/pgx.txt
PYTHONPATH=build/pgx ./scripts/test -m slow tests/games/test_minatar_pgx.py
"""

import numpy as np
import pytest
from native_games import CPU, open_game

from puffer_train.bench.players import first_episodes, random_player

pytestmark = pytest.mark.slow

# A score beyond the last change of the rules: Asterix's top speed, a third wall, the eighth wave.
LATE = {"asterix": 80, "breakout": 70, "space_invaders": 180}
BRED = 4096  # worlds


@pytest.fixture
def jax():
    pytest.importorskip("pgx")
    return pytest.importorskip("jax")


def theirs(name, **options):
    import pgx

    return type(pgx.make(f"minatar-{name}"))(**options)


def long_game(name, random):
    """A first world and the actions that take it to LATE, bred from the best of many at random."""
    many = open_game(f"minatar_{name}", BRED, sticky=0)
    first = many.worlds[0].copy()
    many.worlds[:] = first
    paths, scores = np.zeros((BRED, 0), np.float32), np.zeros(BRED)
    while scores.max() < LATE[name]:
        actions = np.float32(random.integers(many.game.layout.heads[0], size=(BRED, 1)))
        many.step(actions)
        scores += many.rewards
        fitness = np.exp(scores - scores.max()) * ~many.terminated
        parents = random.choice(BRED, BRED, p=fitness / fitness.sum())
        many.worlds[:] = many.worlds[parents]
        paths, scores = np.hstack([paths, actions])[parents], scores[parents]
    return first, paths[scores.argmax()]


@pytest.mark.parametrize("name", LATE)
def test_each_step_is_one_that_pgx_can_take_from_the_same_history(jax, name):
    """Through a long game, and from every fifth step of it at random to an ending."""
    ours, rules = open_game(f"minatar_{name}", sticky=0), theirs(name, sticky_action_prob=0.0)
    keys = np.asarray(jax.random.split(jax.random.PRNGKey(0), 4096))
    advance, choices, random = jax.jit(rules.step), rules.num_actions, np.random.default_rng(0)

    def is_ours(state):
        ended = ours.terminated[0]  # we then show the next episode
        told = (state.terminated.item(), state.rewards.item()) == (ended, ours.rewards[0])
        seen = np.array_equal(np.ravel(state.observation), ours.observed.features[0])
        return told and (ended or seen)

    def step_both(state, action):
        ours.step(np.float32([[action]]))
        state = next(filter(is_ours, (advance(state, int(action), key) for key in keys)), None)
        assert state is not None
        return state

    first, path = long_game(name, random)
    assert np.array_equal(ours.worlds[0], first) and ours.game.layout.heads == (choices,)
    state = next(filter(is_ours, map(jax.jit(rules.init), keys)))
    for step, action in enumerate(path):
        if step % 5 == 0:
            world, aside = ours.worlds.copy(), state
            while not aside.terminated:
                aside = step_both(aside, random.integers(choices))
            ours.worlds[:] = world
        state = step_both(state, action)
    print(f"{name}: {len(path)} steps to a score of {LATE[name]}")


@pytest.mark.parametrize("name", LATE)
def test_a_random_player_scores_and_lasts_as_in_pgx(jax, name):
    """With sticky actions and every chance that the games take."""
    episodes, rules = 10_000, theirs(name)

    def play(key):
        def step(so_far):
            state, score, steps = so_far
            choosing, stepping = jax.random.split(jax.random.fold_in(key, steps + 1))
            action = jax.random.randint(choosing, (), 0, rules.num_actions)
            state = rules.step(state, action, stepping)
            return state, score + state.rewards[0], steps + 1

        first = rules.init(jax.random.fold_in(key, 0)), 0.0, 0
        return jax.lax.while_loop(lambda so_far: ~so_far[0].terminated, step, first)[1:]

    sums = map(np.asarray, jax.lax.map(play, jax.random.split(jax.random.PRNGKey(0), episodes)))
    ours = first_episodes(f"minatar_{name}", random_player, episodes, CPU)
    for metric, values in zip(("episode_return", "episode_length"), sums, strict=True):
        error = values.std() * (2 / episodes) ** 0.5  # of a difference of two such means
        print(f"{name} {metric}: {ours[metric]:.3f}, Pgx {values.mean():.3f}, ± {error:.3f}")
        assert abs(ours[metric] - values.mean()) < 4 * error
