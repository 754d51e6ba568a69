"""The rules of the MinAtar games, played by hand in Python. test_minatar_pgx.py checks the rest."""

import numpy as np
import pytest

import puffer_train as pt
from envs import minatar_asterix as asterix
from envs import minatar_breakout as breakout
from envs import minatar_space_invaders as invaders
from puffer_train import games


class World:
    """A game without sticky actions, whose fields start as they are given."""

    def __init__(self, rules, random=None, **fields):
        self.game, self.random = rules(sticky=0.0), random or games.Random()
        self.game.reset(self.random)
        for name, value in fields.items():
            assert hasattr(self.game, name)
            setattr(self.game, name, value)
        self.reward, self.ended = 0, False

    def play(self, *actions):
        for action in actions:
            assert not self.ended
            step = games.Step([action], random=self.random)
            self.game.step(step)
            self.reward, self.ended = self.reward + step.rewards[0], not step.alive()
        return self

    def cells(self, channel):
        """The (column, row) of each cell that is set in a channel of the observation."""
        features = games.Features(self.game.spec().features)
        self.game.observe(0, features)
        plane = np.reshape(features, (10, 10, -1))[..., channel]
        return {(int(x), int(y)) for y, x in np.argwhere(plane)}


def block(columns, rows):
    return {(x, y) for x in columns for y in rows}


@pytest.mark.parametrize("name", ["asterix", "breakout", "space_invaders"])
def test_one_action_in_ten_is_replaced_by_the_last(name):
    worlds = pt.make_vec(f"minatar_{name}", num_envs=4000)
    before = worlds.reset(seed=0)[0].reshape(4000, 100, -1)[..., 0].copy()  # the player's channel
    after = worlds.step(np.ones(4000, int))[0].reshape(4000, 100, -1)[..., 0]  # to the left
    assert (before == after).all(1).mean() == pytest.approx(0.1, abs=0.015)  # 3 standard errors


def test_breakouts_ball_starts_from_either_side_below_three_rows_of_bricks():
    random = games.Random()
    worlds = [World(breakout.Breakout, random) for _ in range(8)]
    assert all(w.cells(breakout.Channel.BRICK) == block(range(10), (1, 2, 3)) for w in worlds)
    after = {(*w.play(0).cells(breakout.Channel.TRAIL), *w.cells(1)) for w in worlds}
    assert after == {((0, 3), (1, 4)), ((9, 3), (8, 4))}


@pytest.mark.parametrize(("paddle", "then"), [(4, (6, 7)), (5, (4, 7)), (3, None), (6, None)])
def test_breakouts_ball_bounces_on_from_the_paddles_top_and_back_from_its_corner(paddle, then):
    world = World(breakout.Breakout, x=4, y=8, dx=1, paddle=paddle).play(0)
    assert world.ended == (then is None)
    assert world.ended or world.play(0).cells(breakout.Channel.BALL) == {then}


def test_breakouts_last_brick_pays_and_the_wall_is_back_when_the_ball_is_down():
    world = World(breakout.Breakout, x=0, y=4, dx=1, dy=-1, wall=1 << 21, paddle=5).play(0)
    assert (world.reward, world.cells(breakout.Channel.BALL)) == (1, {(1, 4)})
    assert not world.play(0, 0, 0, 0).cells(breakout.Channel.BRICK)
    assert len(world.play(0).cells(breakout.Channel.BRICK)) == 30 and not world.ended


def test_asterix_stays_between_the_first_and_the_last_row():
    for action, end in enumerate([(5, 5), (0, 5), (5, 1), (9, 5), (5, 8)]):
        assert World(asterix.Asterix).play(*[action] * 7).cells(asterix.Channel.PLAYER) == {end}


@pytest.mark.parametrize("gold", [True, False])
@pytest.mark.parametrize("actions", [[asterix.Action.LEFT], [asterix.Action.STAY] * 6])
def test_asterix_takes_gold_and_dies_of_an_enemy_whichever_of_them_moves(gold, actions):
    world = World(asterix.Asterix)
    world.game.movers[4] = asterix.Mover(x=4, dx=1, gold=gold)
    assert world.cells(asterix.Channel.GOLD if gold else asterix.Channel.ENEMY) == {(4, 5)}
    assert world.cells(asterix.Channel.TRAIL) == {(3, 5)}
    world.play(*actions)
    assert (world.reward, world.ended) == (gold, not gold)
    assert not world.cells(asterix.Channel.GOLD)


def test_asterix_goes_from_a_newcomer_in_ten_steps_to_one_in_each_and_a_third_are_gold():
    world, arrivals, gold = World(asterix.Asterix), [], []
    for step in range(1500):
        world.game.movers = [asterix.Mover() for _ in range(8)]
        world.play(0)
        if world.cells(asterix.Channel.GOLD) | world.cells(asterix.Channel.ENEMY):
            arrivals.append(step)
            gold.append(bool(world.cells(asterix.Channel.GOLD)))
    gaps = np.diff(arrivals)
    assert arrivals[0] == 10 and sorted(gaps, reverse=True) == list(gaps)
    assert set(gaps) == set(range(1, 11))
    assert np.mean(gold) == pytest.approx(1 / 3, abs=0.05)


def test_invaders_march_to_the_side_and_then_come_down_and_turn():
    world = World(invaders.SpaceInvaders, until_bomb=1000)
    assert world.cells(invaders.Channel.ALIEN) == block(range(2, 8), range(4))
    assert world.play(*[0] * 25).cells(invaders.Channel.GOING_LEFT) == block(range(6), range(4))
    assert world.play(*[0] * 12).cells(invaders.Channel.GOING_RIGHT) == block(range(6), range(1, 5))
    assert not world.cells(invaders.Channel.GOING_LEFT)


def test_the_cannon_fires_every_fifth_step_and_a_shot_takes_one_alien():
    world = World(invaders.SpaceInvaders, until_bomb=1000).play(*[invaders.Action.FIRE] * 5)
    assert (world.reward, world.cells(invaders.Channel.SHOT)) == (0, {(5, 4)})
    world.play(invaders.Action.FIRE)
    assert (world.reward, world.cells(invaders.Channel.SHOT)) == (1, {(5, 8)})
    assert world.cells(invaders.Channel.ALIEN) == block(range(2, 8), range(4)) - {(5, 3)}


@pytest.mark.parametrize(("cannon", "bombed"), [(5, 5), (0, 2), (9, 7)])
def test_the_nearest_alien_drops_a_bomb_which_ends_the_game_if_it_hits(cannon, bombed):
    world = World(invaders.SpaceInvaders, cannon=cannon).play(*[0] * 11)
    assert world.cells(invaders.Channel.BOMB) == {(bombed, 3)}
    assert world.play(*[0] * 6).ended == (cannon == bombed)


def test_a_new_and_faster_wave_follows_the_last_alien():
    world = World(invaders.SpaceInvaders, ranks=[0, 0, 0, 1 << 5], top=5, until_bomb=1000)
    assert world.play(invaders.Action.FIRE).reward == 1
    assert world.cells(invaders.Channel.ALIEN) == block(range(2, 8), range(4))
    assert world.play(*[0] * 23).cells(invaders.Channel.ALIEN) == block(range(6), range(4))
