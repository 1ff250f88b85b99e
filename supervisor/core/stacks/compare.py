"""Compares the ranks' stacks: what each waits in, and which one holds up the rest."""

import re
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from .known_waits import Wait, classify

MAX_FRAMES = 60


class Frame(Struct, frozen=True, omit_defaults=True):
    function: str
    file: str
    line: int
    code: str | None = None


class LockWait(Struct, frozen=True):
    """A wait for a file lock. `holder` is a pid, or None where the holder's work cannot be seen."""

    path: str | None
    holder: int | None
    holder_name: str | None


class RankStack(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One process's thread with an open step, or else its main thread. Field names are stored."""

    node: int = 0
    pid: int
    name: str
    role: str | None = None
    rank: int | None = None
    dp_rank: int | None = None
    state: str | None = None  # the letter in /proc/PID/stat
    frames: tuple[Frame, ...] = ()  # innermost first, at most MAX_FRAMES
    waited_file: str | None = None
    lock: LockWait | None = None
    stepping: bool = False  # it has gone on ending steps during the stall
    spinning: bool = False  # it uses NCCL, and is on a CPU, but not known to be running Python
    awaits_gpu: bool = False  # presumed by `with_gpu_waits`, and never stored
    source: str | None = None
    problem: str | None = None  # why there are no frames

    @property
    def stopped(self) -> bool:
        return self.state in ("T", "t")


def engine_frames(stack: RankStack) -> list[Frame]:
    """The frames without the agent's wrappers, innermost first."""
    return [frame for frame in stack.frames if not re.search(r"(^|/)engine_adapter/agent\b", frame.file)]


def at_one_place(stacks: Sequence[RankStack]) -> bool:
    return len({stack.frames[:1] for stack in stacks}) == 1


def waiting_in(stack: RankStack) -> Literal["collective", "queue", "lock", "compile"] | None:
    """The known wait that the rank is in. A wait for the GPU counts as a collective: NCCL's end up there."""
    wait = wait_of(stack)
    if wait is None:
        return None
    return "collective" if wait.kind == "device" else wait.kind


def with_gpu_waits(stacks: Sequence[RankStack]) -> list[RankStack]:
    """Any line that touches a tensor can wait for the GPU, and CUDA spins meanwhile.

    So a spinning rank is taken to wait, wherever another rank of its replica could be what it waits for.
    Where all the others are in known waits, it remains the one that stands out.
    """

    def may_hold_up(other: RankStack, stack: RankStack) -> bool:
        if other is stack or other.rank is None or other.dp_rank != stack.dp_rank or other.stepping:
            return False
        if other.lock and (other.node, other.lock.holder) == (stack.node, stack.pid):
            return False
        return waiting_in(other) not in ("collective", "queue")

    def waits(stack: RankStack) -> bool:
        return stack.spinning and not wait_of(stack) and any(may_hold_up(other, stack) for other in stacks)

    return [replace(stack, awaits_gpu=True) if waits(stack) else stack for stack in stacks]


def odd_one_out(stacks: Sequence[RankStack]) -> RankStack | None:
    """Of one replica's ranks, the one that holds up the rest; None if that cannot be told."""
    if len(stacks) < 2:
        return None
    if stopped := [stack for stack in stacks if stack.stopped]:
        return _only(stopped)
    # Whatever its stack says, a rank in disk wait is not waiting for a peer.
    waits = [(stack, None if stack.state == "D" else wait_of(stack)) for stack in stacks]
    if any(not stack.frames and stack.state != "D" for stack in stacks):
        return None
    if working := [stack for stack, wait in waits if wait is None or wait.kind == "compile"]:
        return _only(working)
    return _outside_the_collective([(stack, wait) for stack, wait in waits if wait])


def _outside_the_collective(waits: list[tuple[RankStack, Wait]]) -> RankStack | None:
    inside = [wait for _, wait in waits if wait.kind in ("collective", "device")]
    outside = [(stack, wait) for stack, wait in waits if wait.kind not in ("collective", "device")]
    if len(outside) == 1:
        stack, wait = outside[0]
        # An idle rank may have done its part: it queues GPU work without waiting, and it may be the
        # one that broadcasts each request, with none to send.
        may_be_innocent = wait.kind == "queue" and not all(each.needs_every_rank for each in inside)
        return None if may_be_innocent else stack
    if outside or len(waits) < 3 or not all(wait.needs_every_rank for wait in inside):
        return None
    calls = [wait.call for wait in inside]
    if len(set(calls)) != 2:
        return None
    return _only([stack for stack, wait in waits if calls.count(wait.call) == 1])


def _only(stacks: list[RankStack]) -> RankStack | None:
    return stacks[0] if len(stacks) == 1 else None


def wait_of(stack: RankStack) -> Wait | None:
    if stack.awaits_gpu:
        return Wait("device")
    return classify([(frame.file, frame.function, frame.code or "") for frame in engine_frames(stack)])
