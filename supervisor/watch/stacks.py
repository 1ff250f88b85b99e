"""Takes the stacks of the engine's processes, each of the thread that matters in it."""

import asyncio
import functools

from engine_adapter import protocol
from engine_probes.stacks.frames import ProcessStacks
from engine_probes.stacks.take import take_stacks

from ..core.stacks.compare import MAX_FRAMES, Frame, LockWait, RankStack
from ..core.state.process import Process
from ..loop.threads import in_thread_or
from .agents import AgentLink

PARALLEL_DUMPS = 8
DUMP_TIMEOUT = 5.0
MAX_TEXT = 500


async def stacks_of(
    processes: list[Process], folder: str, agents: AgentLink, locks: dict[int, LockWait], quiet_since: float
) -> list[RankStack]:
    """A process that has ended a step after `quiet_since` is marked as stepping."""
    turns = asyncio.Semaphore(PARALLEL_DUMPS)

    async def one(process: Process) -> RankStack:
        pid, page = process.pid, agents.pages.get(process.pid)
        step = next(iter(page.open_steps), None) if page else None
        take = functools.partial(
            take_stacks,
            pid,
            dump_file=protocol.stacks_file(folder, pid) if process.agent else None,
            send_dump_signal=functools.partial(agents.ask_for_stacks, pid) if process.agent else None,
            thread=(step.id, step.pthread) if step and step.id != pid else None,
        )
        async with turns:
            blocked = ProcessStacks(pid, problem="reading the process blocked")
            stacks = await in_thread_or(blocked, DUMP_TIMEOUT, take)
        return rank_stack(stacks, process, locks.get(pid), stepping=process.stepped_at > quiet_since)

    return list(await asyncio.gather(*map(one, processes)))


def rank_stack(
    stacks: ProcessStacks, process: Process, lock: LockWait | None = None, *, stepping: bool = False
) -> RankStack:
    thread = stacks.wanted_thread
    return RankStack(
        node=process.node,
        pid=stacks.pid,
        name=process.name,
        role=process.role,
        rank=process.rank,
        dp_rank=process.dp_rank,
        state=stacks.state,
        frames=tuple(
            Frame(_storable(frame.function), _storable(frame.file), frame.line, frame.code)
            for frame in (thread.frames[:MAX_FRAMES] if thread else ())
        ),
        waited_file=stacks.waited_file and _storable(stacks.waited_file),
        lock=lock,
        stepping=stepping,
        spinning=bool(process.backend == "nccl" and stacks.state == "R" and thread and not thread.holds_gil),
        source=stacks.source,
        problem=stacks.problem or (None if thread else "the main thread was not in the dump"),
    )


def _storable(text: str) -> str:
    """A file's name need not be UTF-8, but JSON must be."""
    return text[-MAX_TEXT:].encode(errors="backslashreplace").decode()
