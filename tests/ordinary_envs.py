"""Environments that do what ordinary programs do. Workers import this, so it imports no torch."""

import atexit
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from python_envs import Counter

UNSEEN = {"random": random, "numpy": np.random}  # no reading of the code finds these draws


class Drawing(Counter):
    """Shows draws from a global generator, from its step `start` on. At 0, also from its making."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, source, start=0, own_seed=None):
        super().__init__(length=5)
        self.source, self.start = source, start
        if own_seed is not None:
            UNSEEN[source].seed(own_seed)
        self.made_with = self.draw()

    def draw(self):
        if self.steps < self.start:
            return 0.0
        if self.source == "numpy":
            return UNSEEN["numpy"].normal()
        return UNSEEN["random"].gauss()

    def reset(self, **options):
        super().reset(**options)
        return np.array([self.draw(), self.made_with], np.float32), {}

    def step(self, action):
        _, *rest = super().step(action)
        return np.array([self.draw(), self.made_with], np.float32), *rest


class DrawingByName(Drawing):
    def draw(self):
        return 0.0 if self.steps < self.start else noise()


def noise():
    return np.random.normal() + random.random()


class Closing(Counter):
    """Leaves a file for each close() that gets to its end, and one for each exit handler."""

    def __init__(self, folder, seconds=0.0, fails=False, hangs_at=None):
        super().__init__()
        self.folder, self.seconds, self.fails, self.hangs_at = folder, seconds, fails, hangs_at

    def mark(self, what):
        Path(self.folder, f"{what} {os.getpid()} {id(self)}").touch()

    def step(self, action):
        if self.steps == self.hangs_at:
            time.sleep(3600)
        return super().step(action)

    def leave_work_for_the_exit(self):
        atexit.register(self.mark, "atexit")
        threading.Timer(0.4, self.mark, ["thread"]).start()
        subprocess.Popen(["sh", "-c", 'sleep 0.7; touch "$0/child $$"', self.folder])

    def leave_a_thread_running(self):
        threading.Thread(target=time.sleep, args=[3600], name="physics").start()

    def close(self):
        time.sleep(self.seconds)
        self.mark("closed")
        if self.fails:
            raise OSError("the licence server is gone")


class Parent(Counter):
    def end_children(self):
        """The exit statuses of children that were terminated at once, and a Pool's results."""
        statuses = []
        for method in ("fork", "fork", "fork", "spawn"):
            child = multiprocessing.get_context(method).Process(target=time.sleep, args=[20])
            child.start()
            child.terminate()
            child.join()
            statuses.append(child.exitcode)
        program = subprocess.Popen(["sleep", "20"])
        program.terminate()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            return [*statuses, program.wait()], pool.map(abs, [-1, -2])

    def read_input(self):
        return sys.stdin.read()


class Moving(Counter):
    """Moves into a folder, and reads its pay from there at every step."""

    has_moved = False

    def __init__(self, how):
        super().__init__()
        if how == "own":
            os.chdir(tempfile.mkdtemp(dir="."))
            Path("pay").write_text("7")
        elif how == "each" or not Moving.has_moved:
            os.chdir("assets")
            Moving.has_moved = True
        assert Path("pay").exists()

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(Path("pay").read_text()), *rest

    def folder(self):
        return Path.cwd()
