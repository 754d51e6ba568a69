"""Spreads a sweep over processes, each with its own GPU or its share of the cores."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn

from puffer_train.backend import cpu
from puffer_train.core.device import Device
from puffer_train.core.errors import PufferError, RunError, UsageError
from puffer_train.core.notes import note
from puffer_train.core.stopping import pass_on
from puffer_train.core.streams import protect_standard_streams
from puffer_train.sweep.records import Options, Question, Show, SweepFolder
from puffer_train.sweep.study import Study
from puffer_train.sweep.worker import POLL_SECONDS, DeviceLostError, work

_PATIENCE_SECONDS = 5  # for a job to stop when asked
_DEATHS_IN_A_ROW = 10


def devices_for(jobs: int, asked: str, device: Device, gpus: int) -> list[str]:
    """Jobs go round the GPUs, unless one was named."""
    if device.type == "cuda" and ":" not in asked:
        return [f"cuda:{job % gpus}" for job in range(jobs)]
    return [str(device)] * jobs


def work_in_jobs(study: Study, options: Options, devices: list[str], show: Show) -> None:
    """A job that dies is replaced. Its trial is marked by whoever next looks at the study."""
    threads = max(1, cpu.default_threads() // len(devices))
    room = cpu.default_threads() if devices[0] == "cpu" else len(set(devices))
    if len(devices) > room:
        shared = "cores" if devices[0] == "cpu" else "GPUs"
        note(f"There are more jobs than {shared} ({room}), so trials will seem slower.")
    context = multiprocessing.get_context("spawn")
    jobs: dict[Connection, tuple[BaseProcess, str]] = {}

    def start(device: str) -> None:
        config = study.question.config.replace({"base.device": device})
        question = dataclasses.replace(study.question, config=config)
        ours, theirs = context.Pipe()
        arguments = (study.folder.path, question, options, threads, theirs)
        process = context.Process(target=_job, args=arguments)
        process.start()
        theirs.close()
        jobs[ours] = process, device

    deaths = scored = 0
    try:
        for device in devices:
            start(device)
        while jobs:
            ended = wait(list(jobs), POLL_SECONDS)
            history = study.history()
            show(history)
            if len(history.scored) > scored:
                deaths, scored = 0, len(history.scored)
            for pipe in [pipe for pipe in jobs if pipe in ended]:
                with contextlib.suppress(EOFError, ConnectionError):
                    if failure := pipe.recv():
                        raise failure
                process, device = jobs.pop(pipe)
                process.join()
                pipe.close()
                if process.exitcode:
                    deaths += 1
                    if deaths == _DEATHS_IN_A_ROW:
                        raise RunError(
                            f"{deaths} jobs have died since a trial was last scored, the last with "
                            f"status {process.exitcode}. Try the config with `puffer train`."
                        )
                    note(f"A job on {device} died (status {process.exitcode}). Starting another.")
                    start(device)
    finally:
        for pipe in jobs:
            pipe.close()
        for process, _ in jobs.values():
            process.join(_PATIENCE_SECONDS)
            process.kill()
            process.join()


def _job(path: Path, question: Question, options: Options, threads: int, pipe: Connection) -> None:
    protect_standard_streams()
    os.environ["OMP_NUM_THREADS"] = str(threads)  # what `auto` threads and workers go by
    os.setpgid(0, 0)  # so that a terminal's Ctrl-C arrives once, by way of the pipe
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    threading.Thread(target=_stop_when_closed, args=[pipe], daemon=True).start()
    device = Device(question.config.base.device)
    try:
        with sigterm_as_exit():
            work(Study(SweepFolder(path), question), options, device, lambda history: None)
    except DeviceLostError:
        sys.exit(1)
    except Exception as error:
        if not isinstance(error, PufferError):
            traceback.print_exc()
        kind = UsageError if isinstance(error, UsageError) else RunError
        with contextlib.suppress(OSError):
            pipe.send(kind(str(error)))


def _stop_when_closed(pipe: Connection) -> None:
    """The other end closes when the command stops, even if it is killed."""
    with contextlib.suppress(OSError):
        pipe.poll(None)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


@contextlib.contextmanager
def sigterm_as_exit() -> Iterator[None]:
    """Between two trials too, so that the study is told."""

    def handle(*_: object) -> NoReturn:
        pass_on(signal.SIGTERM)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
