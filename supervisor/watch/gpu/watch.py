"""Watches the GPUs and the kernel's log for one attempt. Every wait here is bounded."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from engine_adapter.command import EngineCommand
from engine_probes.gpus.messages import FaultReport, Inventory, Message, Reading, XidReport
from engine_probes.gpus.visibility import visible_devices
from engine_probes.kernel_log import oom_kill_in, sees_host_pids
from engine_probes.nccl_ras import ras_report

from ...core.causes.catalogue import HARDWARE_CAUSES
from ...core.documents.verdict import Finding
from ...core.events.base import Event
from ...core.events.gpu import (
    GpuCondition,
    GpuIdentity,
    GpusFound,
    GpuSlot,
    GpuUnobserved,
    GpuXid,
    SwitchFault,
)
from ...core.events.kernel import KernelOomKill
from ...core.gpus.faults import meaning_of
from ...core.gpus.health import SAME_FAULT
from ...core.gpus.kernel_lines import program_in, read_driver_line
from ...core.gpus.placement import slot_named
from ...core.gpus.ras import status_from
from ...loop.tasks import Tasks
from ...loop.threads import in_thread_or
from ...store.gpu_faults import load_contained_errors
from ..kernel_log import KernelWatch
from .driver_link import DriverLink
from .fault_keeper import FaultKeeper
from .memory_errors import XID_DELAY, MemoryErrors
from .needs import gpu_environment
from .tracker import GpuTracker

_START_TIMEOUT = 2.0
_FOLLOW_TIMEOUT = 1.0
_SNAPSHOT_TIMEOUT = 0.5
_ANSWER_TIMEOUT = 1.0
# A snapshot waits this long for NCCL's report; a later one still counts, until the verdict is made.
_RAS_TIMEOUT = 3.0
_RAS_GIVE_UP_AFTER = 15.0
_RELEASE_POLL = 0.1
# A storm of Xids or a flapping clock must not fill the journal.
_REPEAT_XID_AFTER = 60.0
_REPEAT_CONDITION_AFTER = {"slowdown": 3600.0, "link-down": 3600.0, "vm-fault": 60.0, "reset": 60.0}


class GpuWatch:
    def __init__(
        self,
        state_dir: Path,
        env: Mapping[str, str],
        emit: Callable[[Event], None],
        our_pids: Callable[[], set[int]],
    ) -> None:
        self._faults = FaultKeeper(state_dir)
        self._memory_errors = MemoryErrors(self._report, self._faults.keep_contained_error)
        self._state_dir = state_dir
        self._driver = DriverLink(env, self._on_message, self._lose_sight, self._settle)
        self._emit = emit
        self._our_pids = our_pids
        self._host_pids = sees_host_pids()
        self._kernel_log = KernelWatch(self._on_kernel_line)
        self._tasks, self._asking_nccl = Tasks(), Tasks()
        self._inventory: Inventory | None = None
        self._found: GpusFound | None = None
        self._trackers: dict[str, GpuTracker] = {}
        # The names that ranks gave for their GPUs.
        self._reported: set[str] = set()
        self._unobserved: dict[str | None, str] = {}
        self._said: dict[tuple[object, ...], float] = {}
        self._has_weight_daemon = False
        self._request = 0
        self._settled = False
        self._news = asyncio.Event()

    async def follow(
        self, command: Sequence[str], engine: EngineCommand | None, env: Mapping[str, str]
    ) -> None:
        """Takes the visible GPUs from the engine's own command, which a wrapper may reveal only later."""
        self._has_weight_daemon = bool(engine and engine.gpu_use.has_weight_daemon)
        if found := await in_thread_or(None, _FOLLOW_TIMEOUT, gpu_environment, command, engine, env):
            self._driver.env, self._driver.vendor = found
            self._choose()

    def include(self, name: str) -> None:
        """Watches a GPU that a rank says it uses, which a wrapper script may have chosen for it."""
        if name not in self._reported:
            self._reported.add(name)
            self._choose()

    async def start(self) -> None:
        """Returns once events are registered and baselines read, or the driver has had its time."""
        self._kernel_log.start()
        self._tasks.start(self._driver.run())
        self._memory_errors.earlier = await in_thread_or(
            {}, _FOLLOW_TIMEOUT, load_contained_errors, self._state_dir
        )
        await self._until(lambda: self._settled, _START_TIMEOUT)

    async def snapshot(self) -> None:
        """Emits whatever is pending, who holds each GPU's memory, and how busy each has been."""
        self._kernel_log.read()
        await self._refresh(_SNAPSHOT_TIMEOUT)
        self._kernel_log.read()
        for tracker in self._watched_trackers():
            for event in filter(None, (tracker.holders(), tracker.load())):
                self._emit(event)
        await self._asking_nccl.finish(_RAS_TIMEOUT)

    def ask_nccl(self) -> None:
        """Emits NCCL's own view of a stall, once it has come."""

        async def ask() -> None:
            report = await in_thread_or(
                "", _RAS_GIVE_UP_AFTER, ras_report, self._driver.env, self._our_pids()
            )
            self._emit(status_from(report))

        if self._driver.chosen:
            self._asking_nccl.start(ask())

    async def wait_for_xid(self, *, engine_saw_ecc_error: bool) -> None:
        """Gives the driver a moment to say whether it contained a memory error."""
        errors = self._memory_errors
        if engine_saw_ecc_error and self._driver.chosen:
            await self._until(errors.explained_lately, XID_DELAY)
            await self._refresh(_ANSWER_TIMEOUT)
        await self._until(lambda: not errors.undecided, XID_DELAY + _ANSWER_TIMEOUT)

    async def wait_released(self, pids: Collection[int], timeout: float) -> str | None:
        """Waits for our memory to come back, and says whether it did. None without GPUs."""
        deadline = time.monotonic() + timeout
        while trackers := [tracker for tracker in self._trackers.values() if tracker.matters]:
            await self._refresh(_ANSWER_TIMEOUT)
            held = {t.device.index: t.still_held(pids) if self._answered(t) else None for t in trackers}
            if any(held.values()) and time.monotonic() < deadline:
                await asyncio.sleep(_RELEASE_POLL)
            elif busy := [str(index) for index, answer in held.items() if answer]:
                self._faults.keep_held_memory([t.held_memory(pids) for t in trackers if held[t.device.index]])
                return f"Memory on GPU {', '.join(busy)} was not back after {timeout:g} s."
            elif unknown := [str(index) for index, answer in held.items() if answer is None]:
                return f"The driver did not say whether memory on GPU {', '.join(unknown)} is back."
            else:
                return "GPU memory is back."
        return None

    def listed_pids(self) -> set[int]:
        """Every process that the driver last listed on a GPU that is watched."""
        readings = filter(None, (tracker.reading for tracker in self._watched_trackers()))
        return {process.pid for reading in readings for process in reading.processes or ()}

    def remember(self, finding: Finding) -> None:
        """Stores a hardware finding about one of this node's GPUs; any other is ignored."""
        uuid = finding.facts.get("gpu_uuid") or (finding.culprit and finding.culprit.gpu)
        tracker = self._trackers.get(uuid or "")
        if finding.cause in HARDWARE_CAUSES and tracker and tracker.device.identified:
            self._faults.keep(tracker.device, finding)

    async def close(self) -> None:
        self._kernel_log.close()
        self._memory_errors.close()
        await asyncio.gather(self._tasks.cancel(), self._asking_nccl.cancel())
        await self._faults.close()

    def _watched_trackers(self) -> list[GpuTracker]:
        return [self._trackers[device.uuid] for device in self._driver.chosen or ()]

    def _settle(self) -> None:
        self._settled = True
        self._news.set()

    def _on_message(self, message: Message) -> None:
        match message:
            case Reading():
                self._on_reading(message)
            case XidReport():
                self._on_xid(GpuXid(message.uuid, message.xid, instance=message.instance))
            case FaultReport():
                self._report(GpuCondition(message.uuid, message.fault, detail=message.text or None))
            case Inventory():
                self._on_inventory(message)

    def _on_inventory(self, inventory: Inventory) -> None:
        if self._unobserved.pop(None, None):
            self._found = None  # Announcing them again ends the warning.
        # A later child cannot identify a GPU that has been lost meanwhile, so the first inventory stands.
        if self._inventory is None:
            self._inventory = inventory
            self._trackers = {d.uuid: GpuTracker(d, self._host_pids) for d in inventory.devices}
        self._choose()

    def _choose(self) -> None:
        """Decides which GPUs to hold open. The driver refuses to reset one that any process has open."""
        if (inventory := self._inventory) is None:
            return
        devices = inventory.devices
        seen = visible_devices(devices, self._driver.env, inventory.vendor)
        found = GpusFound(
            tuple(GpuIdentity(d.uuid, d.index, d.name, {i.uuid: i.id for i in d.instances}) for d in devices),
            tuple(GpuSlot(slot.device.uuid, slot.instance) for slot in seen.slots),
            seen.chosen,
            seen.ordered,
            inventory.vendor,
            inventory.driver,
        )
        ours = {
            slot.uuid for slot in (*found.visible, *(slot_named(found, n) for n in self._reported)) if slot
        }
        for uuid, tracker in self._trackers.items():
            tracker.visible = uuid in ours
            tracker.has_weight_daemon = self._has_weight_daemon
        any_may_be_ours = bool(seen.slots and not seen.ordered) or (seen.chosen and not seen.complete)
        watched = [d for d in devices if self._trackers[d.uuid].matters or any_may_be_ours]
        self._driver.choose(watched, inventory.vendor)
        found = replace(found, unwatched=tuple(d.uuid for d in devices if d not in watched))
        if found != self._found:
            self._found = found
            self._emit(found)

    def _on_reading(self, reading: Reading) -> None:
        by_index = {f"unidentified-{tracker.device.index}": tracker for tracker in self._trackers.values()}
        if (tracker := self._trackers.get(reading.uuid) or by_index.get(reading.uuid)) is None:
            return
        reading.uuid = tracker.device.uuid
        if not reading.error:
            self._unobserved.pop(reading.uuid, None)
        for event in tracker.update(reading, self._our_pids()):
            if isinstance(event, GpuUnobserved):
                self._lose_sight(event.uuid, event.reason)
            elif isinstance(event, GpuCondition) and event.condition == "ecc":
                self._memory_errors.count_rose(event)
            elif isinstance(event, GpuCondition):
                self._report(event)
            else:
                self._emit(event)
        self._settled |= all(tracker.reading for tracker in self._watched_trackers())
        self._news.set()

    def _lose_sight(self, uuid: str | None, reason: str) -> None:
        if self._unobserved.get(uuid) != reason:
            self._unobserved[uuid] = reason
            self._emit(GpuUnobserved(reason, uuid))

    def _on_xid(self, event: GpuXid) -> None:
        self._report(event)
        self._memory_errors.heard(event)
        self._news.set()

    def _report(self, event: GpuXid | GpuCondition | SwitchFault) -> None:
        key: tuple[object, ...]
        pause = _REPEAT_XID_AFTER
        if isinstance(event, GpuXid) and event.foreign:
            # Each accounts for the nameless reports around it, and none of them must hold back our own.
            key, pause = (event.uuid, "foreign"), SAME_FAULT / 2
            self._said = {said: at for said, at in self._said.items() if said[-1] != "application"}
        elif isinstance(event, GpuXid):
            key = (event.uuid, event.xid, event.instance, event.text is None, meaning_of(event).severity)
        elif isinstance(event, SwitchFault):
            key = (event.sxid, meaning_of(event).severity)
        else:
            key = (event.uuid, event.condition, event.value)
            pause = _REPEAT_CONDITION_AFTER.get(event.condition, float("inf"))
        now = time.monotonic()
        if key not in self._said or now - self._said[key] > pause:
            self._said[key] = now
            self._emit(event)
            self._news.set()

    async def _refresh(self, timeout: float) -> None:
        self._request += 1
        if child := self._driver.child:
            child.request(self._request)
            awaited = [t for uuid, t in self._trackers.items() if t.matters and uuid not in self._unobserved]
            await self._until(
                lambda: self._driver.child is not child or all(map(self._answered, awaited)), timeout
            )

    def _answered(self, tracker: GpuTracker) -> bool:
        return tracker.reading is not None and tracker.reading.request >= self._request

    async def _until(self, condition: Callable[[], bool], timeout: float) -> None:
        async def wait() -> None:
            while not condition():
                self._news.clear()
                await self._news.wait()

        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(wait(), timeout)

    def _on_kernel_line(self, text: str) -> None:
        if (line := read_driver_line(text)) and line.switch:
            self._report(SwitchFault(line.code, line.text))
        elif line:
            # Without its PCI domain, an address can fit several GPUs. NVML then says which is lost.
            fitting = [uuid for uuid, tracker in self._trackers.items() if line.is_about(tracker.device.pci)]
            if len(fitting) == 1:
                theirs = self._trackers[fitting[0]].is_other_tenant(program_in(line.text))
                foreign = theirs and line.meaning.severity == "application"
                self._on_xid(GpuXid(fitting[0], line.code, line.text, line.instance, foreign))
        elif self._host_pids and (kill := oom_kill_in(text)):
            self._emit(KernelOomKill(kill.pid, kill.name))
