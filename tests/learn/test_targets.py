"""What whole runs train towards, under V-trace, priorities, reward clipping and normalisation.

The policy is a table that never learns, so every value and probability is known. The targets and
advantages that the learner used are read back from the gradients that reach that table's outputs.
"""

import functools
import math
from collections import Counter
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import puffer_train as pt

STEPS = 16  # that an observation can name
ENGINES = ("fused", "ops", "reference")


@dataclass
class Script:
    """One agent's steps, over and over. `values` has one more, for the step after the last."""

    rewards: list
    values: list | None = None
    chances: list | None = None  # that training gives the action taken; acting gave it a half
    terminated: int | None = None  # the step that ends so
    truncated: int | None = None
    final_value: float = 0.0  # of the observation that an episode ends on
    actions: dict = field(default_factory=dict)

    def value(self, step):
        return self.final_value if step == STEPS - 1 else self.values[step] if self.values else 0.0

    def ratio(self, step):
        return 2 * self.chances[step] if self.chances else 1.0


class Stage(gym.Env):
    """An observation names the agent and its step."""

    observation_space, action_space = gym.spaces.Discrete(8 * STEPS), gym.spaces.Discrete(2)

    def __init__(self, agent, script):
        self.first, self.script, self.clock = agent * STEPS, script, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.first + self.clock, {}

    def step(self, action):
        script, step = self.script, self.clock % len(self.script.rewards)
        script.actions[step], self.clock = int(action), step + 1
        ends = (step == script.terminated, step == script.truncated)
        return (
            self.first + (STEPS - 1 if any(ends) else self.clock),
            script.rewards[step],
            *ends,
            {},
        )


@dataclass
class Update:
    agents: list  # of the minibatch's sequences
    targets: np.ndarray  # (B, T), of the value
    advantages: np.ndarray  # (B, T), as they weigh the policy's gradient


class Table(nn.Module):
    def __init__(self, scripts, updates, valid_rows):
        super().__init__()
        self.scripts, self.updates, self.valid_rows = scripts, updates, valid_rows
        self.zero = nn.Parameter(torch.zeros(1))

    def initial_state(self, n):
        return torch.zeros(n, 1)

    def forward(self, observations, state, reset):
        rows = [self._row(*divmod(seen, STEPS)) for seen in observations.flatten().tolist()]
        rows = torch.tensor(rows).view(*observations.shape, 3)
        out = rows.to(observations.device) + self.zero
        if out.requires_grad:
            out.register_hook(functools.partial(self._read, observations.cpu(), rows))
        return out[..., :2], out[..., 2], state

    def _row(self, agent, step):
        script, logits = self.scripts[agent], [0.0, 0.0]
        if torch.is_grad_enabled() and script.chances and step in script.actions:
            chance = script.chances[step]
            logits[script.actions[step]] = math.log(chance / (1 - chance))
        return [*logits, float(script.value(step))]

    def _read(self, observations, rows, gradient):
        """A row's loss is (value − target)² / 2 − advantage × chance of the action / 0.5."""
        gradient = gradient.cpu().double() * (self.valid_rows or observations.numel())
        agents = (observations[:, 0] // STEPS).tolist()
        actions = torch.tensor(
            [[self.scripts[a].actions.get(t, 0) for t in range(rows.shape[1])] for a in agents]
        )[..., None]
        chance = rows[..., :2].softmax(-1).gather(-1, actions)[..., 0]
        advantages = -gradient.gather(-1, actions)[..., 0] / (2 * chance * (1 - chance))
        targets = rows[..., 2] - gradient[..., 2]
        self.updates.append(Update(agents, targets.numpy(), advantages.numpy()))


@pytest.fixture(params=["ops", "reference"])
def updates_of(request, device):
    def run(scripts, *, sequences=None, iterations=1, mode="SameStep", valid_rows=None, **keys):
        horizon, updates = len(scripts[0].rewards), []
        train = {"horizon": horizon, "minibatch_size": horizon * (sequences or len(scripts))}
        train |= {"total_timesteps": iterations * horizon * len(scripts), "replay_ratio": 1}
        train |= {"learning_rate": 0, "vector_learning_rate": 0, "precision": "float32"}
        train |= {"clip_coef": None, "vf_clip_coef": None, "vf_coef": 1, "ent_coef": 0}
        train |= {"gamma": 0, "normalize_rewards": False, "normalize_advantages": False}
        settings = {f"train.{key}": value for key, value in (train | keys).items()}
        settings |= {"base.engine": request.param, "base.device": str(device)}
        config = pt.load_config(None, settings | {"vec.total_agents": len(scripts)})
        stages = [functools.partial(Stage, *pair) for pair in enumerate(scripts)]
        env = gym.vector.SyncVectorEnv(stages, autoreset_mode=mode)
        table = Table(scripts, updates, valid_rows)
        with pt.Trainer(config, env, policy=lambda *spaces: table, run_folder=False) as trainer:
            trainer.run()
        return updates

    return run


def assert_close(found, expected):
    """To the operators' accuracy in float32, on numbers of about 1."""
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def test_vtrace_gives_the_targets_worked_by_hand_once_a_sequence_has_been_replayed(updates_of):
    script = Script([1, 2, 4], values=[1, 2, 2, 8], chances=[0.9, 0.25, 0.6])
    keys = {"gamma": 0.5, "gae_lambda": 1, "vtrace_rho_clip": 1.5, "vtrace_c_clip": 1}
    first, second = updates_of([script], vtrace=True, replay_ratio=2, **keys)
    # The first knows no ratios, so its targets are the discounted returns.
    assert_close(first.targets, [[1 + 1 + 1 + 1, 2 + 2 + 2, 4 + 4]])
    # The errors are 1, 1 and 6, and the ratios 1.8, 0.5 and 1.2. From the last step back:
    # 1.2 × 6 = 7.2; 0.5 × 1 + 0.5 × 0.5 × 7.2 = 2.3; 1.5 × 1 + 0.5 × 1 × 2.3 = 2.65.
    assert_close(second.advantages, [[2.65, 2.3, 7.2]])
    assert_close(second.targets, [[3.65, 4.3, 9.2]])


def papers_targets(script, gamma, gae_lambda, rho_clip, c_clip, ratio):
    """V-trace as it is defined: a sum forwards from each step, with no recursion."""
    targets = []
    for s in range(len(script.rewards)):
        target = script.value(s)
        for t in range(s, len(script.rewards)):
            after = {script.truncated: script.final_value, script.terminated: 0.0}
            error = script.rewards[t] + gamma * after.get(t, script.value(t + 1)) - script.value(t)
            trace = math.prod(gae_lambda * min(c_clip, ratio(i)) for i in range(s, t))
            target += gamma ** (t - s) * trace * min(rho_clip, ratio(t)) * error
            if t in after:
                break
        targets.append(target)
    return targets


def random_scripts():
    random = np.random.default_rng(0)
    endings = [{}, {"terminated": 2}, {"truncated": 3}, {"truncated": 1, "terminated": 7}]
    return [
        Script(
            random.normal(size=8).tolist(),
            random.normal(size=9).tolist(),
            random.uniform(0.1, 0.9, size=8).tolist(),
            final_value=random.normal(),
            **ending,
        )
        for ending in endings
    ]


@pytest.mark.parametrize(("rho_clip", "c_clip"), [(1, 1), (1.5, 0.7), (None, None)])
def test_vtrace_gives_the_papers_targets_across_the_ends_of_episodes(updates_of, rho_clip, c_clip):
    scripts = random_scripts()
    keys = {"gamma": 0.9, "gae_lambda": 0.8, "vtrace_rho_clip": rho_clip, "vtrace_c_clip": c_clip}
    updates = updates_of(scripts, sequences=2, vtrace=True, replay_ratio=2, **keys)
    assert len(updates) == 4
    replayed = set()
    for update in updates:
        for agent, targets in zip(update.agents, update.targets, strict=True):
            ratio = scripts[agent].ratio if agent in replayed else lambda step: 1.0
            clips = (rho_clip or math.inf, c_clip or math.inf)
            assert_close(targets, papers_targets(scripts[agent], 0.9, 0.8, *clips, ratio))
        replayed.update(update.agents)


def test_without_vtrace_neither_the_ratios_nor_its_clips_move_the_targets(updates_of):
    scripts = random_scripts()
    keys = {"gamma": 0.9, "gae_lambda": 0.8, "vtrace_rho_clip": 0.5, "vtrace_c_clip": 0.5}
    _, second = updates_of(scripts, vtrace=False, replay_ratio=2, **keys)
    expected = [papers_targets(script, 0.9, 0.8, 1, 1, lambda step: 1.0) for script in scripts]
    assert_close(second.targets, np.array(expected)[second.agents])


def unequal_scripts():
    """With a gamma of 0 and no values, a reward is its step's advantage. Sizes: 1, 0, 4 and 25."""
    return [Script(rewards) for rewards in ([1, 0], [0, 0], [-2, 2], [20, -5])]


@pytest.mark.parametrize(("alpha", "shares"), [(0.5, [1, 0, 2, 5]), (1, [1, 0, 4, 25])])
def test_priorities_draw_sequences_as_often_as_their_advantages_say(updates_of, alpha, shares):
    updates = updates_of(unequal_scripts(), sequences=3, prio_alpha=alpha, replay_ratio=150)
    counts = Counter(agent for update in updates for agent in update.agents)
    assert counts.total() == 600 and counts[1] == 0
    for agent, share in enumerate(shares):
        chance = share / sum(shares)  # three deviations of independent draws
        assert abs(counts[agent] - 600 * chance) <= 3 * math.sqrt(600 * chance * (1 - chance))


@pytest.mark.parametrize(
    ("beta", "weights"),
    [(0, [1, 0, 1, 1]), (0.5, [2**0.5, 0, 1, 0.4**0.5]), (1, [2, 0, 1, 0.4])],
)
def test_priorities_weigh_a_sequence_back_by_how_often_it_is_drawn(updates_of, beta, weights):
    """The sequences are drawn a half, once and two and a half times as often as in turn."""
    scripts = unequal_scripts()
    updates = updates_of(scripts, prio_alpha=0.5, prio_beta0=beta, replay_ratio=4)
    assert {agent for update in updates for agent in update.agents} == {0, 2, 3}
    for update in updates:
        rewards = np.array([scripts[agent].rewards for agent in update.agents])
        assert_close(update.advantages, rewards * np.array(weights)[update.agents, None])
        assert_close(update.targets, rewards)


def test_the_correction_for_priorities_grows_along_the_run(updates_of):
    updates = updates_of(unequal_scripts(), prio_alpha=0.5, prio_beta0=0.2, iterations=4)
    largest = [update.advantages[update.agents.index(3), 0] for update in updates]
    assert_close(largest, [20 * 0.4**beta for beta in (0.2, 0.4, 0.6, 0.8)])


def test_reward_clip_limits_each_reward_but_not_their_sum_or_the_bootstrap(updates_of):
    script = Script([5, -0.5, -7, 3], truncated=3, final_value=40)
    (update,) = updates_of([script], reward_clip=2, gamma=0.5, gae_lambda=1)
    # From the last step back: 2 + 20; −2 + 11; −0.5 + 4.5; 2 + 2.
    assert_close(update.targets, [[4, 4, 9, 22]])


def test_advantages_are_normalised_over_the_whole_rollout_and_targets_are_not(updates_of):
    rewards = [[2, 4, 4, 4], [5, 5, 7, 9]]  # their mean is 5 and their deviation 2
    scripts = [Script(row) for row in rewards]
    first, second = updates_of(scripts, sequences=1, normalize_advantages=True)
    assert_close([*first.advantages, *second.advantages], [[-1.5, -0.5, -0.5, -0.5], [0, 0, 1, 2]])
    assert_close([*first.targets, *second.targets], rewards)


def test_rows_that_only_reset_an_environment_are_left_out_of_the_normalisation(updates_of):
    """The last row of each is Gymnasium's reset step, whose value would stand out."""
    rewards, values = [[2, 4, 4, 4, 0], [5, 5, 7, 9, 0]], [0] * 6
    scripts = [Script(row, values, terminated=3, final_value=100) for row in rewards]
    (update,) = updates_of(scripts, mode="NextStep", valid_rows=8, normalize_advantages=True)
    assert_close(update.advantages, [[-1.5, -0.5, -0.5, -0.5, 0], [0, 0, 1, 2, 0]])


def test_advantages_that_are_all_equal_are_normalised_to_nothing(updates_of):
    (update,) = updates_of([Script([3, 3]), Script([3, 3])], normalize_advantages=True)
    assert_close(update.advantages, np.zeros((2, 2)))


def trained(env, engine, device="cpu", **train):
    settings = {f"train.{key}": value for key, value in train.items()}
    small = {"vec.total_agents": 8, "vec.num_workers": 0, "vec.max_episode_steps": 10}
    small |= {"policy.hidden_size": 32, "policy.num_layers": 1, "train.horizon": 12}
    small |= {"train.minibatch_size": 48, "train.replay_ratio": 2, "train.total_timesteps": 192}
    small |= {"base.engine": engine, "base.device": str(device)}
    small |= {"train.precision": "float32"} if device == "cpu" else {}
    with pt.Trainer(pt.load_config(None, small | settings), env, run_folder=False) as trainer:
        summary = trainer.run()
        return summary, nn.utils.parameters_to_vector(trainer.agent().policy.parameters())


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("scaled", [False, True])
def test_reward_clip_trains_as_an_environment_that_clips_does(engine, device, scaled):
    def pendulum():
        """Its rewards pass the limit on both sides."""
        return gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: reward + 5)

    def clipping():
        return gym.wrappers.ClipReward(pendulum(), -1.5, 1.5)

    run = functools.partial(trained, engine=engine, device=device, normalize_rewards=scaled)
    (ours, weights), (theirs, their_weights) = run(pendulum, reward_clip=1.5), run(clipping)
    assert torch.equal(weights, their_weights)
    assert not torch.equal(weights, run(pendulum)[1])
    assert ours.episode_return != theirs.episode_return  # a report has the environment's own


def test_the_fused_cpu_engine_follows_each_of_these_settings_as_the_reference_does():
    """A table cannot be fused, so the losses of an iteration's four updates stand in."""

    def losses(engine, **train):
        summary, _ = trained("pendulum", engine, total_timesteps=96, learning_rate=0.05, **train)
        return np.array([summary.policy_loss, summary.value_loss])

    on = {"vtrace": True, "prio_alpha": 0.8, "reward_clip": 4, "normalize_advantages": True}
    off = {"vtrace": False, "prio_alpha": 0, "reward_clip": None, "normalize_advantages": False}
    expected = losses("reference", **on)
    close = functools.partial(np.allclose, b=expected, rtol=4e-5, atol=4e-5)  # 1e-5 an update
    assert close(losses("fused", **on))
    for key, value in off.items():
        assert not close(losses("fused", **on | {key: value})), key
