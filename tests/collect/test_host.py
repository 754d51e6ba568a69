from scripted import playing


def test_rows_that_pad_a_turn_based_rollout_carry_no_reset_flags():
    with playing("pettingzoo.classic.tictactoe_v3:env", agents=2, horizon=9) as (_, collector):
        padded = 0
        for _ in range(4):
            collector.rollout.resets[:] = True  # as an earlier rollout may have left them
            rollout = collector.collect()
            padded += int((~rollout.valid).sum())
            assert not rollout.resets[~rollout.valid].any()
    assert padded
