"""`puffer check` for a Python environment: random play, by the path that training takes."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np

from puffer_train.backend import devices
from puffer_train.backend.arrays import Array
from puffer_train.backend.buffers import Decision, HiddenState, Observed
from puffer_train.check import CheckReport
from puffer_train.collect.choice import make_collector
from puffer_train.core import notes
from puffer_train.core.device import CPU
from puffer_train.core.environment import EnvOptions
from puffer_train.core.errors import RunError
from puffer_train.core.spaces import Layout, Spaces
from puffer_train.core.spaces.description import UNBOUNDED, spell
from puffer_train.core.spaces.groups import ObservationKeys
from puffer_train.engines.base import ActingEngine, RngKey
from puffer_train.environments.bridges import may_be_in_jax
from puffer_train.environments.hosted import PythonEnvironment
from puffer_train.environments.placement import open_python_environment
from puffer_train.environments.recipe import Recipe
from puffer_train.environments.shard import FAULT_ADVICE

AGENTS = 4
HORIZON = 50
LONGEST_SECONDS = 20.0
SLOW_STEPS_PER_SECOND = 1000

# By a phrase of the fault: its topic and its fix.
_FIXES = {
    "captured": ("capture", "Give tensors on the GPU, and keep all state in them."),
    "raised an exception": (
        "exception",
        "Mend the line above. If an action was illegal there, say so with an action mask.",
    ),
    "its worker": ("crash", "Train with --vec.num_workers 0 under a debugger to find the crash."),
    "mask": (
        "masks",
        "From reset() and step(), give one flag for each choice, and allow at least one choice of "
        "each discrete action: add a choice that does nothing if need be.",
    ),
    "step() returned": ("spaces", "Return all five, as Gymnasium has done since 0.26."),
    "declare": ("spaces", "Return what the space declares, or declare what is returned."),
    "must be": ("values", "Return real numbers, and one reward and two booleans for each agent."),
    "": ("values", f"Keep every number finite. {FAULT_ADVICE}"),
}


class RandomPlayer(ActingEngine):
    """The acting half of an engine: any legal choice, and continuous values within the bounds."""

    name = "random"

    def __init__(self, layout: Layout) -> None:
        self.layout, self.generator = layout, np.random.default_rng(0)

    def act(self, observed: Observed, hidden: HiddenState, rng: RngKey, out: Decision) -> None:
        layout = self.layout
        noise = self.generator.random((len(out.actions), layout.head_size))
        if layout.masked:
            noise[:, : layout.logits] += observed.masks
        *heads, continuous = np.split(noise, np.cumsum(layout.heads, dtype=int), axis=1)
        out.actions[:] = np.column_stack([*(head.argmax(1) for head in heads), 2 * continuous - 1])

    def value(self, observed: Observed, hidden: HiddenState, out: Array) -> None:
        out[:] = 0


@dataclass
class _Play:
    """What some random play showed."""

    environment: PythonEnvironment
    first_rollout: list[np.ndarray]  # its observations and rewards
    lowest: np.ndarray  # of each feature, and then of each pixel
    highest: np.ndarray
    rewards: np.ndarray
    steps_per_second: float


def check_python(
    source: Any, parameters: Mapping[str, Any], steps: int, seed: int, capture: bool | None = None
) -> CheckReport:
    recipe = Recipe(source, parameters)
    report = CheckReport(recipe.name)
    # A fresh process for each play, so that a crash is reported and no state is carried over.
    workers = 0 if recipe.ready or recipe.asks_for("num_envs") or may_be_in_jax() else 1
    seen = ObservationKeys(has_critic=True)  # all that training reads
    env_options = EnvOptions(AGENTS, seed, CPU, parameters, num_workers=workers, observations=seen)
    try:
        play = _play(source, env_options, steps)
        _state_facts(report, play)
        _check_spaces(report, play.environment.spaces)
        for notice in play.environment.notices:
            report.warning(*notice)
        _check_observations(report, play)
        _check_rewards_and_speed(report, play, steps)
        _check_seeding(report, source, env_options, play)
        if getattr(play.environment, "asks_for_capture", False) if capture is None else capture:
            _check_capture(report, source, env_options, steps)
    except RunError as error:
        problem = str(error).removesuffix(FAULT_ADVICE).rstrip()
        headline = problem.splitlines()[0].removeprefix(recipe.name)
        topic, fix = next(entry for phrase, entry in _FIXES.items() if phrase in headline)
        report.error(topic, problem, fix)
    return report


def _check_capture(report: CheckReport, source: Any, env_options: EnvOptions, steps: int) -> None:
    if (device := devices.choose_device("auto")) == CPU:
        report.facts["capture"] = "not checked, as there is no GPU"
        return
    from puffer_train.check.capture import check_capture

    on_gpu = replace(env_options, device=device, num_workers=0)
    check_capture(report, source, on_gpu, steps)


def _play(source: Any, env_options: EnvOptions, steps: int) -> _Play:
    environment = open_python_environment(source, env_options)
    with closing(environment):
        environment.quiet = True
        player = RandomPlayer(environment.spaces.layout)
        rng = RngKey(0, np.zeros(1, np.int64))
        state = np.zeros((environment.num_agents, 0), np.float32)
        collector = make_collector(environment, player, rng, state, HORIZON)
        first: list[np.ndarray] = []
        extremes: list[np.ndarray] = []
        rewards, seconds = [], 0.0
        for _ in range(0, steps, HORIZON):
            start = perf_counter()
            rollout = collector.collect()
            seconds += perf_counter() - start
            seen = rollout.observed[rollout.valid]
            rewards.append(rollout.rewards[rollout.valid])
            first = first or [seen.features, seen.pixels, seen.masks, rewards[0]]
            if len(rewards[-1]):
                rows = np.hstack([seen.features, seen.pixels])
                extremes += [rows.min(0), rows.max(0)]
            if seconds > LONGEST_SECONDS:
                break
        lowest, highest = np.min(extremes, 0), np.max(extremes, 0)
        paid = np.concatenate(rewards, dtype=np.float64)
        return _Play(environment, first, lowest, highest, paid, len(paid) / seconds)


def _state_facts(report: CheckReport, play: _Play) -> None:
    environment = play.environment
    episodes, total_reward, _, length = environment.totals.sum(0).tolist()[:4]
    report.facts |= {
        "kind": environment.kind,
        "observations": " ".join(str(environment.spaces.observation_space).split())[:200],
        "actions": " ".join(str(environment.spaces.action_space).split())[:200],
        "masks": environment.spaces.layout.masked,
        "steps": len(play.rewards),
        "steps_per_second": play.steps_per_second,
        "episodes": round(episodes),
    }
    if episodes:
        report.facts["episode_return"] = total_reward / episodes
        report.facts["episode_length"] = length / episodes


def _check_spaces(report: CheckReport, spaces: Spaces) -> None:
    for unused in spaces.unused:
        report.warning(
            "spaces",
            f"the policy does not see {unused}.",
            "If it should, give it as numbers under a key of its own.",
        )
    for action in spaces.action_parts:
        if action.leaf.use == "continuous" and (np.abs(action.bounds) >= UNBOUNDED).any():
            report.warning(
                "spaces",
                f"{spell('action', action.path)} has no bounds, so the policy tries values of "
                "about 1.",
                "Give the Box the range that is worth exploring.",
            )


def _check_observations(report: CheckReport, play: _Play) -> None:
    spaces = play.environment.spaces
    for part in spaces.observation_parts:
        if part.leaf.use != "numbers":
            continue
        with np.errstate(over="ignore"):
            low, high = (b.ravel().astype(np.float32) for b in (part.leaf.low, part.leaf.high))
        lowest, highest = play.lowest[part.columns], play.highest[part.columns]
        for index in np.flatnonzero((lowest < low) | (highest > high))[:1].tolist():
            value = lowest[index] if lowest[index] < low[index] else highest[index]
            report.error(
                "spaces",
                f"{part.name_of(index)} was {value:g}, outside its "
                f"bounds of {low[index]:g} to {high[index]:g}.",
                "Widen the Box, or clip the observation.",
            )
    if (play.lowest == play.highest).all():
        report.warning(
            "values",
            "the observation never changed.",
            "Return what the policy needs to know, and update it in step().",
        )


def _check_rewards_and_speed(report: CheckReport, play: _Play, steps: int) -> None:
    sizes = np.abs(play.rewards[play.rewards != 0])
    if not len(sizes):
        report.warning(
            "rewards",
            f"random play earned no reward in {len(play.rewards):,} steps.",
            "Learning starts from luck: add a reward for progress, or begin with easier episodes.",
        )
    elif sizes.max() > 1e4 * np.median(sizes):
        report.warning(
            "rewards",
            f"the largest reward is {sizes.max():.3g} in size and the typical one "
            f"{np.median(sizes):.3g}, so the small ones will hardly count.",
            "Bring them closer together, or set train.reward_clip.",
        )
    elif not 1e-3 <= np.median(sizes) <= 1e3:
        report.warning(
            "rewards",
            f"the typical reward is {np.median(sizes):.3g} in size.",
            "Leave train.normalize_rewards on, or scale rewards to about 1.",
        )
    if not report.facts["episodes"]:
        report.warning(
            "episodes",
            "no episode ended, so training will report only reward_per_step.",
            f"If they are longer than {steps:,} steps, raise --steps. Otherwise end them, or set "
            "vec.max_episode_steps.",
        )
    if play.steps_per_second < SLOW_STEPS_PER_SECOND:
        report.warning(
            "speed",
            f"one process makes {play.steps_per_second:.0f} steps/s: a million steps take "
            f"{1e6 / 60 / play.steps_per_second:.0f} minutes.",
            "Profile step() and reset(), or use more cores: each gets a worker.",
        )


def _check_seeding(report: CheckReport, source: Any, env_options: EnvOptions, play: _Play) -> None:
    def repeats(**changes: Any) -> bool:
        with notes.silenced():  # the first play gave them
            again = _play(source, replace(env_options, **changes), HORIZON)
        return all(map(np.array_equal, again.first_rollout, play.first_rollout))

    if not repeats():
        report.error(
            "seeding",
            "the same seed and the same actions gave different episodes.",
            "Call super().reset(seed=seed), and draw every random number from self.np_random.",
        )
        return
    environment = play.environment
    shares_a_process = environment.num_agents > environment.agents_per_world
    if env_options.num_workers and shares_a_process and not repeats(num_workers=2):
        report.error(
            "seeding",
            "copies in one process affect each other, so a run depends on its number of workers.",
            "Keep all state in the instance: no globals or class attributes.",
        )
    elif repeats(seed=env_options.seed + 1):
        report.warning(
            "seeding",
            "another seed gave the same episodes.",
            "If it is meant to be random, seed its generator from reset()'s seed.",
        )
