"""Leaving a process group."""

import os
import subprocess
import sys

PROGRAM = """
import atexit, weakref
atexit.register(lambda: print("alive" if group() else "gone"))
import torch.distributed as dist
from puffer_train.runs import ranks
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
ranks.leave_at_exit()
group = weakref.ref(ranks._group("gloo"))
"""


def test_a_group_is_gone_before_python_shuts_down():
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], env=loopback) == b"gone\n"
