"""A script written for torchrun, which never destroys its process group.

    gloo_rank.py [STEPS]    with no count it never ends; with MARK_STEPS set, it marks steps with the SDK

Fault points are RANK.start, RANK.step and RANK.end.
"""

import contextlib
import itertools
import os
import sys
import time

import torch
import torch.distributed as dist
from faults import point

step = contextlib.nullcontext
if os.environ.get("MARK_STEPS"):
    from engine_adapter import step

rank = int(os.environ["RANK"])
point(rank, "start")
dist.init_process_group("gloo")
for _ in range(int(sys.argv[1])) if sys.argv[1:] else itertools.count():
    with step():
        point(rank, "step")
        total = torch.ones(1)
        dist.all_reduce(total)
    time.sleep(0.01)
sys.stdout.write(f"rank {rank} (local {os.environ['LOCAL_RANK']}) counted {total.item():.0f}\n")
point(rank, "end")
