"""All copies of a Python environment, spread over workers and stepped in groups."""

import functools
import os
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Collection
from itertools import pairwise
from typing import Any

import numpy as np

from puffer_train.core.errors import RunError
from puffer_train.core.notes import note
from puffer_train.environments.buffers import StepArrays
from puffer_train.environments.host import EnvDescription, Host
from puffer_train.environments.link import WorkerLink, nameless_file, program_settings
from puffer_train.environments.recipe import Recipe
from puffer_train.environments.shard import Outcome, Rules, blame
from puffer_train.environments.worker import LEFTOVER_SECONDS
from puffer_train.environments.wrappers import layers

PATIENCE_SECONDS = 10.0
_JAX_COMPILER = "jax._src.compiler"
GROUPS = 2  # one steps while the policy works on the other


class LocalLink:
    """As a `WorkerLink`, for this process: it does the work when the answer is asked for.

    Only a vector in halves begins its step at once, on threads of its own.
    """

    def __init__(self, host: Host) -> None:
        self.host = host
        self._requests: deque[tuple[str, tuple[Any, ...]]] = deque()
        self._thread = threading.get_ident()
        self._earlier_threads = threading.enumerate()

    def send(self, method: str, *args: Any) -> None:
        if method != "step":
            self._requests.clear()
        elif self.host.recipe.in_halves:
            self.host.shards[args[0]].begin_step()
        self._requests.append((method, args))

    def receive(self) -> Any:
        method, args = self._requests.popleft()
        self._thread = threading.get_ident()
        try:
            return self.host.serve(method, args)
        except SystemExit as error:
            raise RunError(blame(self.host.recipe.name, error)) from error

    def whereabouts(self) -> str:
        frame = sys._current_frames().get(self._thread)
        if frame and frame.f_globals.get("__name__") == _JAX_COMPILER:
            return "JAX is compiling it. With JAX_COMPILATION_CACHE_DIR set, it keeps the result."
        return "It is at:\n" + "".join(traceback.format_stack(frame, limit=4)).rstrip()

    def close(self, watchdog: "Watchdog") -> None:
        self._thread = threading.get_ident()
        self.host.close(lambda: watchdog.begin("close()", self.whereabouts))
        new = set(threading.enumerate()).difference(self._earlier_threads)
        # Weakly, for the reason that `Watchdog.close` gives: a thread may hold its environment.
        if left := weakref.WeakSet(thread for thread in new if not thread.daemon):
            name = self.host.recipe.name
            threading.Thread(target=_explain_a_stalled_exit, args=(name, left), daemon=True).start()


Link = LocalLink | WorkerLink


def _explain_a_stalled_exit(name: str, threads: Collection[threading.Thread]) -> None:
    while threading.main_thread().is_alive() and any(thread.is_alive() for thread in threads):
        time.sleep(1)
    time.sleep(LEFTOVER_SECONDS)
    for thread in filter(threading.Thread.is_alive, threads):
        note(
            f"Python cannot exit while the thread '{thread.name}' runs, which began while {name} "
            "was open. Ctrl-C ends it. Stop it in close(), or start it with daemon=True."
        )


class Watchdog:
    """Warns of an environment that takes long to answer, which it may do for a reason."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._wait: tuple[float, str | int, Callable[[], str]] | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def begin(self, task: str | int, whereabouts: Callable[[], str]) -> None:
        """`task` is a description, or the number of a step."""
        self._wait = time.monotonic(), task, whereabouts

    def end(self) -> None:
        self._wait = None

    def close(self) -> None:
        """Waits for the thread, which would else be the last to hold the environment. A daemon
        thread that frees a tensor while Python exits aborts the process.
        """
        self._closed.set()
        # The garbage collector closes a dropped pool on any thread, under any lock.
        if threading.current_thread() is not self._thread:
            self._thread.join(LEFTOVER_SECONDS)

    def _watch(self) -> None:
        patience = PATIENCE_SECONDS
        while not self._closed.wait(PATIENCE_SECONDS / 5):
            if (wait := self._wait) is None:
                continue
            since, task, whereabouts = wait
            seconds = time.monotonic() - since
            if seconds >= patience:
                patience = 3 * seconds  # an environment that is always slow is named once
                doing = f"step {task}, or the reset after it" if isinstance(task, int) else task
                note(
                    f"{self._name} has spent {seconds:.0f} s on {doing}. Still waiting; Ctrl-C "
                    f"stops the run. {whereabouts()}"
                )


def split(whole: range, parts: int) -> list[range]:
    edges = [whole.start + -(-len(whole) * part // parts) for part in range(parts + 1)]
    return [range(*ends) for ends in pairwise(edges)]


def share_out(groups: list[range], hosts: int) -> list[list[range]]:
    """For each host, its copies of each group. Host 0 has copy 0, and none goes without."""
    shares: list[list[range]] = [[] for _ in range(hosts)]
    turn = 0
    for group in groups:
        each, spare = divmod(len(group), hosts)
        start = group.start
        for host in range(hosts):
            count = each + ((host - turn) % hosts < spare)
            shares[host].append(range(start, start + count))
            start += count
        turn += spare
    return shares


class Pool:
    """Made in stages, as each needs the answer to the last: `describe`, `open`, `attach`."""

    def __init__(
        self, recipe: Recipe, workers: int, seed: int, first_agent: int, render: bool
    ) -> None:
        self.recipe, self.name, self.has_workers = recipe, recipe.name, workers > 0
        packed = recipe.pack() if workers else b""
        self.links: list[Link] = []
        self._file, self._tell = nameless_file(), functools.cache(note)
        self.watchdog = Watchdog(self.name)
        self.close = weakref.finalize(self, _close, self.links, self._file, self.watchdog)
        if not workers:
            self.links.append(LocalLink(Host(recipe, seed, first_agent, render)))
            return
        self._loading = packed, program_settings(), seed, first_agent, render
        self.add_workers(workers)

    def add_workers(self, count: int) -> None:
        added = [WorkerLink(self.name, self._file, self._tell) for _ in range(count)]
        self.links.extend(added)
        for link in added:
            link.send("load", *self._loading)
        try:
            for link in added:
                self._receive(link, "starting")
        except BaseException:
            self.close()
            raise

    def describe(self) -> EnvDescription:
        return self._ask_first("describe", "being made and reset")

    def open(self, copies: int) -> None:
        """Make and reset the copies. It can be tried again with fewer."""
        _dismiss(self.links[copies:], self.watchdog)
        del self.links[copies:]
        # The groups depend on the number of copies alone, and so does all that follows.
        self._copies = split(range(copies), min(GROUPS, copies))
        self._shares = share_out(self._copies, len(self.links))
        for link, share in zip(self.links, self._shares, strict=True):
            link.send("open", [number for part in share for number in part])
        self._receive_all("being made and reset")

    def attach(self, width: int, rules: Rules) -> None:
        """Have the copies, of `width` agents each, write their first observations."""
        groups, shares = self._copies, self._shares
        agents, layout = groups[-1].stop * width, rules.spaces.layout
        self.buffers = StepArrays.in_file(self._file, layout, agents)
        for link, share in zip(self.links, shares, strict=True):
            link.send("attach", self._file, agents, share, rules)
        self._receive_all("its first observations")

        self.groups = [slice(group.start * width, group.stop * width) for group in groups]
        self._members = [
            [link for link, share in zip(self.links, shares, strict=True) if share[group]]
            for group in range(len(groups))
        ]
        self._steps = [0] * len(groups)

    def begin_step(self, group: int) -> None:
        """The group's rows of the buffers are the environments' until `finish_step`."""
        self._steps[group] += 1
        for link in self._members[group]:
            link.send("step", group)

    def finish_step(self, group: int) -> list[Outcome]:
        """Groups finish in the order in which they began."""
        outcomes = []
        for link in self._members[group]:
            if outcome := self._receive(link, self._steps[group]):
                outcomes.append(outcome)
        return outcomes

    def restart(self) -> None:
        """New episodes everywhere, whatever was under way."""
        self._ask_all("restart", task="a reset")

    def rewind(self) -> None:
        self._ask_all("rewind", task="a reset")

    def copies_here(self) -> set[int]:
        """The identities of those that live in this process."""
        hosts = [link.host for link in self.links if isinstance(link, LocalLink)]
        return {id([*layers(x.env)][-1]) for host in hosts for x in host.adapters.values()}

    def call(self, name: str, args: Any, kwargs: Any) -> list[Any]:
        found = {}
        for answer in self._ask_all("call", name, args, kwargs, task=f"{name}()"):
            found.update(answer)
        return [result for number in sorted(found) for result in found[number]]

    def set_parameter(self, key: str, value: Any) -> None:
        self._ask_all("set_parameter", key, value, task=f"setting {key}")

    def frame(self) -> np.ndarray:
        return self._ask_first("frame", "render()")

    def _ask_first(self, method: str, task: str) -> Any:
        self.links[0].send(method)
        return self._receive(self.links[0], task)

    def _ask_all(self, method: str, *args: Any, task: str) -> list[Any]:
        for link in self.links:
            link.send(method, *args)
        return self._receive_all(task)

    def _receive_all(self, task: str) -> list[Any]:
        return [self._receive(link, task) for link in self.links]

    def _receive(self, link: Link, task: str | int) -> Any:
        self.watchdog.begin(task, link.whereabouts)
        try:
            return link.receive()
        finally:
            self.watchdog.end()


def _close(links: list[Link], file: int, watchdog: Watchdog) -> None:
    os.close(file)
    try:
        _dismiss(links, watchdog)
    finally:
        watchdog.close()


def _dismiss(links: list[Link], watchdog: Watchdog) -> None:
    WorkerLink.dismiss([link for link in links if isinstance(link, WorkerLink)])
    for link in links:
        if isinstance(link, LocalLink):
            link.close(watchdog)
