"""Puts GPU events into words, for the log and for a verdict's evidence."""

from ..events.gpu import GpuCondition, GpuHolders, GpusFound, GpuUnobserved, GpuXid, Holder, SwitchFault
from ..text.quantities import size_label
from .faults import meaning_of

_HOLDERS_NAMED = 3


def describe(event: object) -> str | None:
    """The log line for an event, if it deserves one."""
    if isinstance(event, GpuXid) and event.foreign:
        return fault_line(f"Another program on {event.uuid}", event)
    if isinstance(event, GpuXid | GpuCondition):
        return fault_line(event.uuid, event)
    if isinstance(event, SwitchFault):
        return fault_line("NVSwitch", event)
    if isinstance(event, GpuUnobserved):
        return f"The health of {event.uuid or 'the GPUs'} is unknown: {event.reason}."
    if isinstance(event, GpusFound) and event.gpus:
        return f"GPUs found: {len(event.gpus)}; visible to the engine: {len(event.visible)}."
    return None


def fault_line(gpu: str, event: GpuXid | GpuCondition | SwitchFault) -> str:
    kernel = f" The kernel says: {event.text}" if not isinstance(event, GpuCondition) and event.text else ""
    return f"{gpu}: {meaning_of(event).words}.{kernel}"


def memory_line(gpu: str, memory: GpuHolders) -> str:
    free = f"{gpu} did not report its free memory"
    if memory.free is not None and memory.total is not None:
        free = f"{gpu} had {size_label(memory.free)} free of {size_label(memory.total)}"
    parts = [free]
    for holder in [holder for holder in memory.holders if not holder.ours][:_HOLDERS_NAMED]:
        whose = "which may be ours" if holder.ours is None else "not ours"
        parts.append(
            f"{holder_name(holder)}, {whose}, held {size_label(holder.memory) if holder.memory else 'some'}"
        )
    if ours := sum(holder.memory or 0 for holder in memory.holders if holder.ours):
        parts.append(f"the engine held {size_label(ours)}")
    if not memory.holders:
        parts.append("the driver named no holder (one in another container may be hidden)")
    return "; ".join(parts) + "."


def holder_name(holder: Holder) -> str:
    return f"pid {holder.pid} ({holder.name})" if holder.name else f"pid {holder.pid}"
