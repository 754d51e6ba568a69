"""Decides how many copies of a Python environment there are, and where they live."""

import os
from dataclasses import replace
from typing import Any

from puffer_train.backend import cpu
from puffer_train.backend.quotas import usable_cores
from puffer_train.config import Config
from puffer_train.core import lazy_torch
from puffer_train.core.environment import EnvOptions
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note
from puffer_train.environments.bridges import BatchRequest, may_be_in_jax
from puffer_train.environments.halves import goes_in_halves
from puffer_train.environments.host import EnvDescription, OnlyOnceError
from puffer_train.environments.hosted import HostEnvironment, PythonEnvironment
from puffer_train.environments.pool import Pool
from puffer_train.environments.recipe import NotPortableError, Recipe
from puffer_train.environments.shard import Rules

# With fewer, messages cost a quick environment more than its steps. One that takes longer than
# QUICK_RESET_SECONDS to reset is taken to be slow to step, and gets every core.
FEWEST_AGENTS_A_WORKER = 8
QUICK_RESET_SECONDS = 0.005
ONLY_ONCE_WORKERS = 8


class _NeedsThisProcessError(Exception):
    """A worker found a simulator whose tensors should never leave their device."""


def open_python_environment(source: Any, env_options: EnvOptions) -> PythonEnvironment:
    # Its state is not saved, and a resumed run must not replay the episodes that it began with.
    env_options = replace(env_options, seed=(env_options.seed + env_options.first_step) % 2**63)
    cores = allowed_cores()  # first, as many an environment's import sets OMP_NUM_THREADS
    recipe = Recipe(source, env_options.parameters)
    recipe.by_team = env_options.by_team
    many = env_options.simulator_agents
    recipe.batch = BatchRequest(many or env_options.agents, str(env_options.device))
    if many and recipe.asks_for("num_envs") and recipe.asks_for("device"):
        env_options = replace(env_options, agents=many)  # some can be made only once
    recipe.in_halves = goes_in_halves(source, env_options)
    recipe.offer("num_envs", env_options.agents // (2 if recipe.in_halves else 1))
    recipe.offer("device", str(env_options.device))
    workers = _choose_workers(recipe, env_options, cores)
    if env_options.device.type == "cuda" and (torch := lazy_torch.loaded()):
        torch.cuda.init()  # until then it has no generator on the GPU that could be seeded
    try:
        return _open(recipe, env_options, workers, cores)
    except NotPortableError as error:
        problem = f"{recipe.name} cannot be sent to a worker ({error})"
        if env_options.num_workers:
            raise UsageError(
                f"{problem}. Make what it refers to inside the callable, or set "
                "vec.num_workers = 0."
            ) from None
        note(f"{problem}, so it steps in this process.")
    except _NeedsThisProcessError:
        note(
            f"{recipe.name} gives torch tensors, so it is made again in this process. A parameter "
            "`num_envs` on its callable spares that."
        )
    return _open(recipe, env_options, 0, cores)


def _choose_workers(recipe: Recipe, env_options: EnvOptions, cores: int) -> int:
    if recipe.ready or recipe.asks_for("num_envs"):
        if env_options.num_workers:
            why = "is made already" if recipe.ready else "holds all the agents itself"
            note(f"{recipe.name} {why}, so it steps in this process, without workers.")
        return 0
    if may_be_in_jax() and not env_options.num_workers:
        return 0  # it brings its own threads, and a whole batch
    if env_options.num_workers is not None:
        return min(env_options.num_workers, env_options.agents)
    if recipe.asks_for("device"):
        return 0  # each worker would open the device for itself
    if cores < 2 or env_options.agents < 4:
        return 0
    return min(cores, max(2, env_options.agents // FEWEST_AGENTS_A_WORKER))


def allowed_cores() -> int:
    if "LOCAL_WORLD_SIZE" not in os.environ:
        return cpu.default_threads()
    # torchrun sets OMP_NUM_THREADS to 1 however large the machine, so its cores are shared out.
    return usable_cores() // int(os.environ["LOCAL_WORLD_SIZE"])


def _open(recipe: Recipe, env_options: EnvOptions, workers: int, cores: int) -> PythonEnvironment:
    pool, description = _first_copy(recipe, env_options, workers)
    try:
        each, spare = divmod(description.agents, env_options.agents)
        offered = recipe.asks_for("num_envs") and "num_envs" not in env_options.parameters
        wanted = (description.on_gpu and env_options.simulator_agents) or env_options.agents
        if offered and description.batched and not spare and description.agents != wanted:
            recipe.parameters["num_envs"] = -(-wanted // each)  # it counts worlds
            try:
                misfit, (pool, description) = pool, _first_copy(recipe, env_options, workers)
            except Exception:  # it can be made only once, or not in that size
                recipe.parameters["num_envs"] = env_options.agents
            else:
                misfit.close()
        if description.gives_tensors and workers:
            raise _NeedsThisProcessError
        known = description.spaces, description.whole_spaces, env_options.trained_for
        actor, seen = env_options.observations.divide(*known)
        description = replace(description, spaces=seen, actor_spaces=actor)
        environment: PythonEnvironment
        if not description.gives_tensors:
            _fill(pool, recipe, description, env_options, cores)
            environment = HostEnvironment(pool, description, env_options)
        else:
            from puffer_train.environments.simulator import Simulator  # which imports torch

            environment = Simulator(pool, description, env_options)
    except BaseException:
        pool.close()
        raise
    for part in actor.unused:
        but = "" if part in seen.unused else ", but its critic does"
        note(f"{recipe.name}: the policy does not see {part}{but}.")
    return environment


def _first_copy(
    recipe: Recipe, env_options: EnvOptions, workers: int
) -> tuple[Pool, EnvDescription]:
    pool = Pool(recipe, workers, env_options.seed, env_options.first_agent, env_options.render)
    try:
        return pool, pool.describe()
    except BaseException:
        pool.close()
        raise


def note_another_size(environment: PythonEnvironment, env_options: EnvOptions) -> None:
    """Say so if training has not got the number of agents that its user asked for."""
    asked, agents, recipe = env_options.agents, environment.num_agents, environment.pool.recipe
    set_by_user = "num_envs" in env_options.parameters
    offered = recipe.asks_for("num_envs") and not set_by_user
    is_rounded_up = 0 <= agents - asked <= asked // 8
    if (
        is_rounded_up
        or agents == env_options.simulator_agents
        or (asked == Config().vec.total_agents and not offered)
    ):
        return
    if recipe.ready:
        why = "It is made already. Give a callable with a parameter `num_envs` instead."
    elif set_by_user:
        why = "env.num_envs decides its size. Leave that key out."
    elif offered:
        why = f"It was given num_envs = {recipe.parameters['num_envs']}. Set env.num_envs yourself."
    elif agents > asked:
        why = f"They come {environment.agents_per_world} at a time: ask for a multiple of that."
    else:
        return  # it can be made only once, which has been said
    note(f"{recipe.name} has {agents:,} agents, though vec.total_agents asks for {asked:,}. {why}")


def _fill(
    pool: Pool, recipe: Recipe, description: EnvDescription, env_options: EnvOptions, cores: int
) -> None:
    whole = recipe.ready or (description.batched and recipe.asks_for("num_envs"))
    copies = 1 if whole and not recipe.in_halves else -(-env_options.agents // description.agents)
    may_grow = pool.has_workers and env_options.num_workers is None
    if may_grow and description.reset_seconds > QUICK_RESET_SECONDS:
        pool.add_workers(min(copies, cores) - len(pool.links))
    try:
        pool.open(copies)
    except OnlyOnceError as error:
        if may_grow:
            pool.add_workers(min(copies, ONLY_ONCE_WORKERS) - len(pool.links))
        copies = len(pool.links)
        note(
            f"{recipe.name} can be made only once in a process ({error}), so there are "
            f"{copies} of it, one for each process. vec.num_workers sets how many."
        )
        pool.open(copies)
    survive = env_options.on_fault == "reset"
    quota = env_options.episode_quota(copies * description.agents)
    limit, summed = env_options.max_episode_steps, env_options.summed_metrics
    rules = Rules(recipe.name, description.spaces, limit, survive, quota, summed)
    pool.attach(description.agents, rules)
