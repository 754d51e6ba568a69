"""The rules of the games on grids, each against a plain Python version."""

import itertools

import numpy as np
import pytest
from native_games import CPU

import puffer_train as pt
from puffer_train.bench.players import first_episodes, greedy_forager, random_player

MOVES = [(-1, 0), (0, 1), (1, 0), (0, -1)]  # up, right, down, left, as (row, column)


@pytest.mark.parametrize("obeys", [True, False])
def test_tmaze_shows_its_cue_once_and_pays_for_the_turn_that_it_names(obeys):
    game, cues = pt.make("tmaze"), set()
    for seed in range(6):
        cue = game.reset(seed=seed)[0][:2].argmax()
        cues.add(cue)
        corridor = [game.step(action)[0].tolist() for action in [1, 2] + [0] * 31]
        assert corridor == [[0, 0, 0]] * 31 + [[0, 0, 1]] * 2
        _, reward, terminated, _, info = game.step(1 + cue if obeys else 2 - cue)
        assert terminated and reward == info["right"] == obeys
    assert cues == {0, 1}


def test_a_maze_is_new_each_time_and_a_tree_with_one_way_out():
    game, mazes = pt.make("maze", size=7, window=15), set()
    game.reset(seed=0)
    for _ in range(20):
        walls, exits = game.reset()[0][:-4].reshape(2, 15, 15)
        free = {tuple(tile) for tile in np.argwhere(walls == 0)}
        routes, queue = {(7, 7): []}, [(7, 7)]
        for row, column in queue:
            for move, (down, right) in enumerate(MOVES):
                if (tile := (row + down, column + right)) in free and tile not in routes:
                    routes[tile] = [*routes[row, column], move]
                    queue.append(tile)
        assert len(routes) == len(free) == 9 + 8 + 1  # rooms, doors between them, the exit
        (way_out,) = np.argwhere(exits)
        outcomes = [game.step(move)[1:3] for move in routes[tuple(way_out)]]
        assert outcomes == [(0, False)] * (len(outcomes) - 1) + [(1, True)]
        mazes.add(walls.tobytes())
    assert len(mazes) > 15


def test_a_hand_on_the_wall_leaves_every_maze_in_time():
    def follow_wall(environment, _):
        seen = environment.observed.tensors().features
        choices = (seen[:, -4:].argmax(1, keepdim=True) + seen.new_tensor([1, 0, 3, 2]).long()) % 4
        blocked = seen[:, [7, 13, 17, 11]].gather(1, choices)
        return choices.gather(1, blocked.argmin(1, keepdim=True)).float()

    assert first_episodes("maze", follow_wall, 500, CPU)["escaped"] == 1


def test_snake_moves_grows_and_dies_as_a_list_of_cells_does():
    game, random, lengths = pt.make("snake", patience=25), np.random.default_rng(0), []
    for seed in range(25):
        seen, _ = game.reset(seed=seed)
        heading = complex(*seen[-2:])  # x + iy, so that times i turns right
        body, hunger, over = [5 + 5j - i * heading for i in range(3)], 0, False
        while not over:
            food = body[0] + complex(*np.round(seen[81:83] * 10)) * heading
            assert food not in body

            def deadly(cell, body=body):
                return cell in body or not (0 <= cell.real < 10 and 0 <= cell.imag < 10)

            view = itertools.product(range(4, -5, -1), range(-4, 5))
            assert (seen[:81] > 0).tolist() == [
                deadly(body[0] + complex(*v) * heading) for v in view
            ]
            ways = [heading, heading * -1j, heading * 1j]
            costs = [abs(body[0] + w - food) + 9 * deadly(body[0] + w, body[:-1]) for w in ways]
            action = np.argmin(costs) if random.random() > 0.02 else random.integers(3)
            heading = ways[action]
            head = body[0] + heading
            seen, reward, over, _, info = game.step(action)
            hunger = 0 if head == food else hunger + 1
            dies = deadly(head, body[:-1]) or hunger == 25
            assert (reward, over) == (-1 if dies else head == food, dies)
            body = body if dies else [head, *(body if head == food else body[:-1])]
        assert info["length"] == len(body)
        lengths.append(len(body))
    assert max(lengths) > 15


def slide(board, move):
    rows, points = [], 0
    for row in np.rot90(board, move + 1):
        merged = []
        for tile, run in itertools.groupby(row[row > 0]):
            pairs, single = divmod(len(list(run)), 2)
            merged += [2 * tile] * pairs + [tile] * single
            points += 2 * tile * pairs
        rows.append(merged + [0] * (4 - len(merged)))
    return np.rot90(rows, -move - 1), points


def test_2048_slides_pays_masks_and_adds_one_tile():
    def board_of(seen):
        kinds = seen[:192].reshape(4, 4, 12).argmax(2)
        return 2**kinds * (kinds > 0)

    game, random, new_tiles = pt.make("g2048"), np.random.default_rng(0), []
    for seed in range(6):
        (seen, info), over = game.reset(seed=seed), False
        assert np.count_nonzero(board_of(seen)) == 2
        while not over:
            board, move = board_of(seen), random.integers(4)
            legal = [not np.array_equal(slide(board, m)[0], board) for m in range(4)]
            assert info["action_mask"].tolist() == legal
            seen, reward, over, _, info = game.step(move)
            slid, points = slide(board, move)
            changed = board_of(seen) != slid
            assert reward == points and changed.sum() == legal[move] and not slid[changed].any()
            new_tiles += board_of(seen)[changed].tolist()
        board = board_of(seen)
        assert all(np.array_equal(slide(board, m)[0], board) for m in range(4))
        assert info["max_tile"] == board.max()
    assert set(new_tiles) == {2, 4} and new_tiles.count(4) / len(new_tiles) == pytest.approx(
        0.1, abs=0.04
    )


LINES = [
    line
    for column, row, (right, up) in itertools.product(
        range(7), range(6), [(1, 0), (0, 1), (1, 1), (1, -1)]
    )
    if 0 <= column + 3 * right < 7 and 0 <= row + 3 * up < 6
    for line in [frozenset(6 * (column + i * right) + row + i * up for i in range(4))]
]


def has_four(discs):
    return any(line <= discs for line in LINES)


def drops(taken):
    return [
        cell for cell in range(42) if cell not in taken and (cell % 6 == 0 or cell - 1 in taken)
    ]


def worth(mover, other, cell, depth):
    mover = mover | {cell}
    if has_four(mover):
        return depth
    replies = drops(mover | other) if depth > 1 else []
    return -max((worth(other, mover, reply, depth - 1) for reply in replies), default=0)


@pytest.mark.parametrize(("depth", "games"), [(0, 60), (1, 30), (2, 60), (4, 3)])
def test_connect4s_opponent_plays_a_best_move_and_four_in_a_line_wins(depth, games):
    def discs(seen):
        return [set(np.flatnonzero(side).tolist()) for side in seen.reshape(2, 42)]

    game, random, openings = pt.make("connect4", depth=depth), np.random.default_rng(0), set()
    for seed in range(games):
        (seen, info), over = game.reset(seed=seed), False
        assert [len(side) for side in discs(seen)] in ([2, 2], [2, 3])
        openings.add(seen.tobytes())
        while not over:
            mine, theirs = discs(seen)
            free = drops(mine | theirs)
            assert np.flatnonzero(info["action_mask"]).tolist() == [cell // 6 for cell in free]
            mine.add(cell := random.choice(free).item())
            seen, reward, over, _, info = game.step(cell // 6)
            assert discs(seen)[0] == mine
            replies = [] if has_four(mine) else drops(mine | theirs)
            worths = {r: depth and worth(theirs, mine, r, depth) for r in replies}
            played = [worths[reply] for reply in discs(seen)[1] - theirs]
            assert played == ([max(worths.values())] if worths else [])
            assert reward == has_four(mine) - has_four(discs(seen)[1])
            assert over == bool(reward or seen.sum() == 42)
    assert len(openings) > 0.8 * games


def test_a_full_column_loses_connect4():
    game, outcomes = pt.make("connect4", depth=0), []
    for seed in range(10):
        (_, info), over = game.reset(seed=seed), False
        while not over and info["action_mask"][0]:
            *_, over, _, info = game.step(0)
        if not over:
            outcomes.append(game.step(0)[1:3])
    assert set(outcomes) == {(-1, True)}


def test_a_forager_eats_what_it_steps_on_and_starves_at_no_energy():
    game, random, endings = pt.make("forage", agents=1, food=60), np.random.default_rng(0), set()
    for seed in range(20):
        seen, _ = game.reset(seed=seed)
        energy, eaten, over = 40, 0, False
        while not over:
            direction, runs = random.integers(5), random.integers(2)
            down, right = [(0, 0), *MOVES][direction]
            cells = 1 + runs * bool(direction)
            food = seen[:49].reshape(7, 7)
            meal = sum(food[3 + i * down, 3 + i * right] for i in range(1, cells + 1))
            seen, reward, terminated, truncated, info = game.step([direction, runs])
            energy, eaten = min(energy + 8 * meal - (3 if cells == 2 else 1), 40), eaten + meal
            assert (reward, terminated) == (meal, energy <= 0)
            assert seen[-1] == pytest.approx(max(energy, 0) / 40)
            over = terminated or truncated
        assert info["food"] == eaten
        endings.add(terminated)
    assert True in endings


def test_foragers_see_each_other_and_food_is_replaced():
    game = pt.make("forage", agents=2, size=9, window=9, food=5, max_energy=200)
    seen, _ = game.reset(seed=0)
    for step in range(50):
        (food, other), (_, back) = (view[:162].reshape(2, 9, 9) for view in seen.values())
        assert food.sum() == 5 and other.sum() == 1 and np.array_equal(other, back[::-1, ::-1])
        seen, *_ = game.step({"agent_0": [1 + step % 2, 1], "agent_1": [4, 0]})


def test_a_greedy_team_gathers_far_more_than_a_random_one():
    greedy, random = (
        first_episodes("forage", p, 256, CPU) for p in (greedy_forager(1), random_player)
    )
    assert greedy["food"] > 10 * random["food"] > 0 and 0.2 < greedy["survived"] < 0.9


@pytest.mark.parametrize("slip", [0, 1])
def test_recall_pays_for_the_value_that_came_with_the_key(slip):
    game = pt.make("recall", questions=3)
    for seed in range(10):
        (seen, _), pairs = game.reset(seed=seed), {}
        while not seen[-1]:
            pairs[seen[:32].argmax()] = seen[32:64].argmax()
            seen, reward, *_ = game.step(seen[32:64].argmax())
            assert reward == 0
        assert len(pairs) == 8
        for question in range(3):
            assert not seen[32:64].any()
            seen, reward, over, _, info = game.step((pairs[seen[:32].argmax()] + slip) % 32)
            assert (reward, over) == (1 - slip, question == 2)
        assert info["right"] == 1 - slip
