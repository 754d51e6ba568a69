"""All instances of a Python environment, spread over workers and stepped in groups."""

import time
import weakref
from itertools import pairwise
from typing import Any

import numpy as np

from puffer_train.environments.buffers import Buffers
from puffer_train.environments.channel import SharedMemory
from puffer_train.environments.host import EnvDescription, Host
from puffer_train.environments.links import Link, LocalLink, WorkerLink
from puffer_train.environments.recipe import Recipe
from puffer_train.environments.shard import Outcome, Rules
from puffer_train.environments.watchdog import Watchdog

GROUPS = 2  # one steps while the policy works on the other
CLOSING_SECONDS = 3.0  # for an idle worker to close its environments
BUSY_CLOSING_SECONDS = 0.3  # for one that has not answered, and may never


def split(whole: range, parts: int) -> list[range]:
    edges = [whole.start + -(-len(whole) * part // parts) for part in range(parts + 1)]
    return [range(*ends) for ends in pairwise(edges)]


def share_out(groups: list[range], hosts: int) -> list[list[range]]:
    """For each host, its instances of each group. Host 0 has instance 0, and none goes without."""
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
        self.name, self.has_workers = recipe.name, workers > 0
        packed = recipe.pack() if workers else b""
        self.links: list[Link] = []
        self._memory = SharedMemory()
        self.watchdog = Watchdog(self.name)
        self.close = weakref.finalize(self, _close, self.links, self._memory, self.watchdog)
        if not workers:
            self.links.append(LocalLink(Host(recipe, seed, first_agent, render)))
            return
        self._loading = packed, seed, first_agent, render
        self.add_workers(workers)

    def add_workers(self, count: int) -> None:
        added = [WorkerLink(self.name, self._memory) for _ in range(count)]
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
        self.links[0].send("describe")
        return self._receive(self.links[0], "being made and reset")

    def open(self, instances: int) -> None:
        """Make and reset the instances. It can be tried again with fewer."""
        _dismiss(self.links[instances:])
        del self.links[instances:]
        # The groups depend on the number of instances alone, and so does all that follows.
        self._instances = split(range(instances), min(GROUPS, instances))
        self._shares = share_out(self._instances, len(self.links))
        for link, share in zip(self.links, self._shares, strict=True):
            link.send("open", [number for part in share for number in part])
        self._receive_all("being made and reset")

    def attach(self, width: int, rules: Rules) -> None:
        """Have the instances, of `width` agents each, write their first observations."""
        groups, shares = self._instances, self._shares
        agents, layout = groups[-1].stop * width, rules.spaces.layout
        self.buffers = Buffers.over(
            self._memory.allocate(Buffers.size(layout, agents)), layout, agents
        )
        for link, share in zip(self.links, shares, strict=True):
            where = (self._memory.handle, agents) if self.has_workers else (self.buffers,)
            link.send("attach", *where, share, rules)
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
        outcomes = [self._receive(link, self._steps[group]) for link in self._members[group]]
        return [outcome for outcome in outcomes if outcome is not None]

    def restart(self) -> None:
        """New episodes everywhere, whatever was under way."""
        self._ask_all("restart", task="a reset")

    def call(self, name: str, args: Any, kwargs: Any) -> list[Any]:
        found = {}
        for answer in self._ask_all("call", name, args, kwargs, task=f"{name}()"):
            found.update(answer)
        return [result for number in sorted(found) for result in found[number]]

    def set_parameter(self, key: str, value: Any) -> None:
        self._ask_all("set_parameter", key, value, task=f"setting {key}")

    def frame(self) -> np.ndarray:
        self.links[0].forget()
        self.links[0].send("frame")
        return self._receive(self.links[0], "render()")

    def _ask_all(self, method: str, *args: Any, task: str) -> list[Any]:
        for link in self.links:
            link.forget()
            link.send(method, *args)
        return self._receive_all(task)

    def _receive_all(self, task: str) -> list[Any]:
        try:
            return [self._receive(link, task) for link in self.links]
        except Exception:
            for link in self.links:
                link.forget()  # the others would only say the same
            raise

    def _receive(self, link: Link, task: str | int) -> Any:
        self.watchdog.begin(task, link.whereabouts)
        try:
            return link.receive()
        finally:
            self.watchdog.end()


def _close(links: list[Link], memory: SharedMemory, watchdog: Watchdog) -> None:
    watchdog.close()
    memory.close()
    _dismiss(links)


def _dismiss(links: list[Link]) -> None:
    workers = [link for link in links if isinstance(link, WorkerLink)]
    for worker in workers:
        worker.hang_up()
    now = time.monotonic()
    for worker in workers:
        worker.finish(now + (BUSY_CLOSING_SECONDS if worker.busy else CLOSING_SECONDS))
    for link in links:
        if isinstance(link, LocalLink):
            link.host.close()
