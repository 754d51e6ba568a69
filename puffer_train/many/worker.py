"""A job's own process: it trains each wave that it is given, until its command stops."""

import contextlib
import gc
import logging
import os
import pickle
import queue
import signal
import threading
import time
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

from puffer_train.backend import devices
from puffer_train.core import notes
from puffer_train.core.device import Device
from puffer_train.core.errors import PufferError, UsageError
from puffer_train.core.paths import returning_here
from puffer_train.core.stopping import StopRequest
from puffer_train.many.orders import Ended, Idle, Noted, Opened, Orders, Progressed
from puffer_train.many.wave import is_out_of_memory, train_wave
from puffer_train.report import Reporter, RunInfo
from puffer_train.report.loggers import TensorBoardLogger, WandbLogger, any_is_stalled
from puffer_train.runs.folder import CONFIG
from puffer_train.runs.group import Member
from puffer_train.trainer import Company, Trainer

_PROGRESS_SECONDS = 0.25


class _Uplink(logging.Handler):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection, self._sending = connection, threading.RLock()
        self._latest: dict[str, tuple[float, float | None]] = {}
        self._told_at = time.monotonic()

    def send(self, message: tuple[Any, ...]) -> None:
        with self._sending, contextlib.suppress(OSError):  # the command may have been killed
            self._connection.send(message)

    def emit(self, record: logging.LogRecord) -> None:
        self.send(Noted(record.getMessage(), getattr(record, "topic", "")))

    def progress(self, name: str, done: float, episode_return: float | None) -> None:
        self._latest[name] = done, episode_return
        if time.monotonic() - self._told_at > _PROGRESS_SECONDS:
            self.send(Progressed(self._latest))
            self._latest, self._told_at = {}, time.monotonic()


class _GroupRun:
    """An entrant of a wave, and its own reporter."""

    def __init__(self, member: Member, orders: Orders, uplink: _Uplink) -> None:
        self._member, self._orders, self._uplink = member, orders, uplink
        self._return: float | None = None

    def open(self, company: Company) -> Trainer:
        member, orders = self._member, self._orders
        folder = orders.folder / member.name
        reporters: list[Reporter] = [TensorBoardLogger()] if orders.tensorboard else []
        reporters += [WandbLogger(**orders.wandb), self] if orders.wandb else [self]
        given: dict[str, Any] = orders.code | {"reporters": reporters, "_company": company}
        if (folder / CONFIG).is_file():
            return Trainer.resume(folder, overrides=orders.overrides, **given)
        own = member.settings | {"base.seed": member.seed, "base.run_dir": str(folder)}
        return Trainer(orders.config.replace(own), init=orders.init, **given)

    def end(self, trainer: Trainer | None, error: Exception | None) -> None:
        failure = error and str(error)
        if error and not isinstance(error, PufferError):
            failure = f"{type(error).__name__}: {error}\n\n"
            failure += "".join(traceback.format_exception(error))
        summary = trainer.summary().to_dict() if trainer else None
        kinds = isinstance(error, UsageError), is_out_of_memory(error)
        self._uplink.send(Ended(self._member.name, summary, failure or None, *kinds))

    def start(self, info: RunInfo) -> None:
        self._total_steps = info.total_steps

    def report(self, metrics: Mapping[str, Any]) -> None:
        if metrics["episode_return"] is not None:
            self._return = metrics["episode_return"]
        self._uplink.progress(self._member.name, metrics["step"] / self._total_steps, self._return)

    def finish(self, summary: Mapping[str, Any]) -> None:
        pass

    def close(self) -> None:
        pass


def serve(descriptor: int) -> None:
    connection, stop = Connection(descriptor), StopRequest()
    uplink, inbox = _Uplink(connection), queue.SimpleQueue[bytes | None]()
    notes.logger.handlers[:] = [uplink]
    threading.Thread(target=_listen, args=(connection, inbox), daemon=True).start()
    gc.freeze()  # a collection that walks all that is imported takes as long as a short run
    device = Device("cpu")

    def opened(trainer: Trainer, shares: bool) -> None:
        nonlocal device
        summary = trainer.summary()
        device = Device(summary.device)
        uplink.send(Opened(summary.engine, summary.device, shares))

    if not (message := inbox.get()):
        return
    orders = pickle.loads(message)
    devices.open_meanwhile(orders.config.base.device, orders.local_rank)
    while not stop.received and (message := inbox.get()):
        members = pickle.loads(message)
        runs = [_GroupRun(member, orders, uplink) for member in members]
        with returning_here():
            taken = train_wave(runs, stop, orders.local_rank, opened)
        devices.synchronize(device)  # which ends the process if a run has left the GPU unusable
        uplink.send(Idle(members[taken:]))
    gc.freeze()
    if any_is_stalled():
        os._exit(0)


def _listen(connection: Connection, inbox: "queue.SimpleQueue[bytes | None]") -> None:
    """An empty message dismisses an idle job. The other end closes even if it is killed."""
    with contextlib.suppress(EOFError, OSError):
        while message := connection.recv_bytes():
            inbox.put(message)
        inbox.put(None)
        return
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
