"""The processes that train a group's runs, and the queue that feeds them."""

import contextlib
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle

from puffer_train.backend.quotas import default_threads
from puffer_train.core.stopping import StopRequest
from puffer_train.many.orders import Ended, Idle, Opened, Orders
from puffer_train.runs.group import Member

_LARGEST_WAVE = 128
_LARGEST_WAVE_IN_COMPANY = 32  # so that one job makes its runs while another's train
_RUNS_A_GPU_JOB, _MOST_GPU_JOBS = 16, 16  # more than one only share the host's work
_POLL_SECONDS = 0.05
_QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"
_TORCHRUNS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
# It needs neither fork nor the user's main module, and finds what its command finds.
_BOOTSTRAP = """
import json, sys
sys.path[:], descriptor = json.loads(sys.argv.pop())
from puffer_train.core.streams import protect_standard_streams
protect_standard_streams()
from puffer_train.many.worker import serve
serve(descriptor)
"""


class _Forked:
    """As much of a `Popen` as a job needs. It saves loading Python and the trainer again."""

    def __init__(
        self, descriptor: int, variables: dict[str, str], others: list[Connection]
    ) -> None:
        from puffer_train.many.worker import serve

        def run() -> None:
            os.setsid()
            for connection in others:  # or a job would not see its command's end
                connection.close()
            os.environ.clear()
            os.environ.update(variables)
            serve(descriptor)

        self._process = multiprocessing.get_context("fork").Process(target=run)
        self._process.start()
        self.terminate, self.kill = self._process.terminate, self._process.kill

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self) -> int:
        self._process.join()
        return self._process.exitcode or 0


class _Job:
    """In a session of its own, so that a terminal's Ctrl-C comes once, from the command."""

    def __init__(self, settings: dict[str, str], forked_after: "list[_Job] | None" = None) -> None:
        ours, theirs = socket.socketpair()
        self.connection = Connection(ours.detach())
        variables = {name: x for name, x in os.environ.items() if name not in _TORCHRUNS}
        variables |= settings
        self.process: subprocess.Popen[bytes] | _Forked
        with theirs:
            if forked_after is None:
                given = json.dumps([[*map(str, sys.path)], theirs.fileno()])
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOTSTRAP, given],
                    stdin=subprocess.DEVNULL,
                    env=variables,
                    start_new_session=True,
                    pass_fds=[theirs.fileno()],
                )
            else:
                others = [job.connection for job in (*forked_after, self)]
                self.process = _Forked(theirs.fileno(), variables, others)
        self.runs: dict[str, Member] = {}  # that it was given, and has not ended
        self.is_busy = self.is_dismissed = False

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # its death is seen when it is next read
            self.connection.send_bytes(b"" if message is None else cloudpickle.dumps(message))

    def give(self, members: list[Member]) -> None:
        self.runs, self.is_busy = {member.name: member for member in members}, True
        self.send(members)

    def dismiss(self) -> None:
        self.is_dismissed = True
        self.send(None)


class Jobs:
    """They start at once, so that they load while the command prepares their work."""

    def __init__(
        self, on_gpu: bool, runs: int, asked: int | None, native: bool, may_fork: bool
    ) -> None:
        cores = max(1, default_threads() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        count = cores
        if on_gpu:
            count = min(runs // _RUNS_A_GPU_JOB, _MOST_GPU_JOBS, cores) if native else 1
        count = min(asked or max(count, 1), runs)
        self._on_gpu, self._was_asked = on_gpu, asked is not None
        self._settings = {"OMP_NUM_THREADS": str(max(1, cores // max(count, 1)))}
        if native:  # it uses one stream, and the driver opens jobs' queues one after another
            self._settings[_QUEUES] = os.environ.get(_QUEUES, "1")
        # What loads NumPy may have started threads, or opened a GPU, which a fork would lack.
        forks = may_fork and native and sys.platform == "linux" and "numpy" not in sys.modules
        self._all: list[_Job] = []
        for _ in range(count):
            self._all.append(_Job(self._settings, self._all if forks else None))
        self._live = list(self._all)
        self._waiting = deque[Member]()
        self._opened: Opened | None = None
        self._has_heard = False  # of any run

    @property
    def count(self) -> int:
        return sum(not job.is_dismissed for job in self._live)

    def train(
        self,
        orders: Orders,
        members: Sequence[Member],
        stop: StopRequest,
        tell: Callable[..., None],
    ) -> None:
        """`tell` gets each message, and None whenever there has been none for a while."""
        self._waiting += members
        self._orders = orders
        for job in self._live:
            job.send(orders)
        has_stopped = False
        while self._live:
            if stop.received and not has_stopped:
                has_stopped = True
                self._waiting.clear()
                for job in filter(lambda job: job.is_busy, self._live):
                    job.process.terminate()
            self._hand_out(has_stopped)
            ready = wait([job.connection for job in self._live], _POLL_SECONDS)
            for job in list(self._live):
                # A process that it has started may keep the connection open after its death.
                if job.connection in ready or job.process.poll() is not None:
                    self._read(job, has_stopped, tell)
            tell(None)

    def _hand_out(self, has_stopped: bool) -> None:
        """Only one run is made at first: it compiles for all, and shows a config's mistakes."""
        idle = [job for job in self._live if not (job.is_busy or job.is_dismissed)]
        is_any_busy = any(job.is_busy for job in self._live)
        if has_stopped or not (self._waiting or is_any_busy):
            for job in idle:
                job.dismiss()
        elif self._has_heard or not is_any_busy:
            for number, job in enumerate(idle if self._has_heard else idle[:1]):
                if size := self._wave_size(len(idle) - number):
                    job.give([self._waiting.popleft() for _ in range(size)])

    def _wave_size(self, idle: int) -> int:
        may_share = self._opened.shares_launches if self._opened else self._on_gpu
        largest = _LARGEST_WAVE if self.count == 1 else _LARGEST_WAVE_IN_COMPANY
        return min(-(-len(self._waiting) // idle), largest if may_share else 1)

    def _read(self, job: _Job, has_stopped: bool, tell: Callable[..., None]) -> None:
        try:
            if not job.connection.poll():
                raise EOFError
            message: Any = job.connection.recv()
        except (EOFError, OSError):
            self._bury(job, has_stopped, tell)
            return
        if isinstance(message, Opened):
            self._take_note_of(message)
        elif isinstance(message, Idle):
            job.is_busy, job.runs = False, {}
            self._waiting.extendleft(reversed(message.left))
        elif isinstance(message, Ended):
            member, self._has_heard = job.runs.pop(message.name), True
            others = any(other.is_busy for other in self._live if other is not job)
            if message.lacked_memory and message.summary is None and others:
                self._waiting.append(member)  # for a job that has the memory
                job.dismiss()
                return
        tell(message)

    def _take_note_of(self, opened: Opened) -> None:
        if not (self._opened or opened.shares_launches or self._was_asked):
            for job in self._live if opened.device != "cpu" else ():
                if not job.is_busy:  # they would only take turns
                    job.dismiss()
        self._opened, self._has_heard = opened, True

    def _bury(self, job: _Job, has_stopped: bool, tell: Callable[..., None]) -> None:
        status = job.process.wait()
        self._live.remove(job)
        if has_stopped:
            return
        lost = list(job.runs.values())
        if not (self._opened and self._opened.shares_launches):  # only the first had begun
            self._waiting.extendleft(reversed(lost[1:]))
            del lost[1:]
        how = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
        for member in lost:
            tell(Ended(member.name, None, f"Its process ended {how}."))
        if self._waiting and (not job.is_dismissed or not self.count):
            self._all.append(_Job(self._settings))
            self._live.append(self._all[-1])
            self._live[-1].send(self._orders)

    def close(self) -> None:
        """Those that are still at work have not stopped when asked, or have nothing to keep."""
        for job in self._all:
            job.process.kill()
        for job in self._all:
            job.process.wait()
            job.connection.close()
