"""From rollouts to updates: the loop, PPO, its schedule and its metrics."""
