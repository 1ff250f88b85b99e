"""Runs a rank of the built-in engine, and makes the last rank meet a real fault.

$GPU_CHECK_FAULT names the fault, if any. One that comes while serving waits for the file `strike` to exist.
"""

import os
from collections.abc import Callable
from typing import Any

import torch

from engine_adapter.builtin import rank
from engine_adapter.builtin.runner import Runner

from . import faults
from .one_gpu import share_if_alone


def _in_load(fault: Callable[[Any], None]) -> None:
    load = rank._load

    def faulty(folder: str, device: Any, size: int) -> Any:
        fault(device)
        return load(folder, device, size)

    rank._load = faulty


def _in_capture(fault: Callable[[Any], None]) -> None:
    logits = Runner._logits

    def faulty(runner: Runner, tokens: Any) -> Any:
        if torch.cuda.is_current_stream_capturing():
            fault(tokens.device)
        return logits(runner, tokens)

    Runner._logits = faulty


def _in_step(fault: Callable[[Any], None]) -> None:
    forward = Runner.forward

    def faulty(runner: Runner, tokens: list[int]) -> Any:
        if os.path.exists("strike"):
            fault(runner._device)
        return forward(runner, tokens)

    Runner.forward = faulty


FAULTS = {
    "oom-in-load": (_in_load, faults.allocate),
    "oom-in-capture": (_in_capture, faults.allocate),
    "large-model": (_in_load, faults.allocate_half),
    "illegal-access": (_in_step, faults.illegal_access),
    "device-assert": (_in_step, faults.device_assert),
    "spin": (_in_step, faults.spin),
    "block": (_in_step, faults.block),
}

if __name__ == "__main__":
    own, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if size > 1 and share_if_alone(own):
        rank._check_parallel_size = lambda config, size: None
    if own == size - 1 and (name := os.environ["GPU_CHECK_FAULT"]):
        place, fault = FAULTS[name]
        place(fault)
    with torch.no_grad():
        rank.main()
