"""The bundled poker games against OpenSpiel's, and self-play's way to their equilibrium."""

import numpy as np
import pyspiel
import pytest

import puffer_train as pt
from puffer_train.bench import selfplay


@pytest.mark.parametrize(("name", "cards"), [("kuhn_poker", 3), ("leduc_poker", 6)])
def test_every_hand_is_seen_and_paid_as_in_openspiel(name, cards):
    env, game, random = pt.make(name), pyspiel.load_game(name), np.random.default_rng(0)
    deals = set()
    for seed in range(600):
        env.reset(seed=seed)
        turns, returns = [], np.zeros(2)
        for agent in env.agent_iter():
            seen, _, over, _, info = env.last()
            if over:
                break
            legal = info.get("action_mask", np.ones(2, np.int8))
            turns.append((int(agent[-1]), seen.copy(), legal, random.choice(legal.nonzero()[0])))
            env.step(turns[-1][-1])
            returns += list(env.rewards.values())
        deal = [int(seen[2 : 2 + cards].argmax()) for _, seen, _, _ in turns[:2]]
        deals.add(tuple(deal))
        state = game.new_initial_state()
        for card in deal:
            state.apply_action(card)
        for seat, seen, legal, move in turns:
            if state.is_chance_node():
                state.apply_action(int(seen[8:14].argmax()))
            assert (state.current_player(), state.legal_actions_mask()) == (seat, legal.tolist())
            assert state.information_state_tensor() == seen.tolist()
            state.apply_action(move)
        assert state.is_terminal() and state.returns() == returns.tolist()
    assert len(deals) == cards * (cards - 1)


def test_the_bundled_settings_bring_kuhn_poker_near_its_equilibrium():
    keys = {"train.total_timesteps": 20_000_000, "base.device": "cpu", "vec.num_threads": 1}
    with pt.Trainer(pt.load_config("ocean/kuhn_poker.ini", keys), run_folder=False) as trainer:
        # Uniform play loses 11/24 to a best reply.
        assert selfplay.exploitability(trainer.agent(), "kuhn_poker") == pytest.approx(0.458, 0.1)
        trainer.run()
        assert selfplay.exploitability(trainer.agent(), "kuhn_poker") < 0.05


def test_pongs_players_see_one_field_from_either_end_and_a_point_pays_one_of_them():
    env, points = pt.make("pong_selfplay", max_score=3), []
    seen, _ = env.reset(seed=0)
    while env.agents:
        right, left = seen.values()
        assert right[[0, 1, 3, 7, 8]].tolist() == left[[1, 0, 3, 8, 7]].tolist()
        assert right[[2, 4]].tolist() == (-left[[2, 4]]).tolist()
        seen, paid, *_ = env.step({"agent_0": 1, "agent_1": 2})
        assert sum(paid.values()) == 0
        points.append(paid["agent_0"])
    assert max(points.count(1), points.count(-1)) == 3
