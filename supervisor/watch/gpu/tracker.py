"""Turns one GPU's successive readings into events: what changed, and whose the memory is."""

import time
from collections import deque
from collections.abc import Collection, Iterator

from engine_probes.gpus.messages import Device, GpuProcess, Reading

from ...core.events.gpu import (
    GpuCondition,
    GpuEvent,
    GpuHolders,
    GpuLoad,
    GpuMemoryGrew,
    GpuSample,
    GpuUnobserved,
    GpuUsed,
    Holder,
)
from ...store.gpu_memory import HeldMemory

_GROWTH = 1 << 20
_SLACK = 256 << 20
_MAX_HOLDERS = 16
_LOAD_SAMPLES = 5
# The driver averages utilisation over up to a second, so quicker readings only repeat each other.
_LOAD_INTERVAL = 0.9


def standing_conditions(reading: Reading, before_launch: bool) -> Iterator[GpuCondition]:
    """What one reading shows, with nothing to compare it with."""
    uuid = reading.uuid
    if reading.lost:
        yield GpuCondition(uuid, "lost", before_launch=before_launch)
    if reading.recovery_action:
        yield GpuCondition(uuid, "recovery-action", reading.recovery_action, before_launch=before_launch)
    if reading.reset_required:
        yield GpuCondition(uuid, "reset-required", before_launch=before_launch)
    if reading.remap_failed:
        yield GpuCondition(uuid, "remap-failed", before_launch=before_launch)
    if reading.remap_pending:
        yield GpuCondition(uuid, "remap-pending", before_launch=before_launch)
    if reading.slowdown:
        yield GpuCondition(uuid, "slowdown", detail=", ".join(reading.slowdown), before_launch=before_launch)


def health_was_checked(reading: Reading) -> bool:
    answers = (reading.ecc_errors, reading.recovery_action, reading.slowdown)
    return reading.error is None and any(answer is not None for answer in answers)


class GpuTracker:
    """Outlives the child process, so that a fresh child is compared with the same baselines."""

    def __init__(self, device: Device, host_pids: bool) -> None:
        self.device = device
        self.reading: Reading | None = None
        self.visible = False
        # Then memory that the driver does not list under our pids may well be the daemon's.
        self.has_weight_daemon = False
        self._host_pids = host_pids
        self._ecc_errors: int | None = None
        self._remap_known = False
        self._links: dict[int, bool] = {}
        self._ours: set[int] = set()
        self._earlier_tenants: set[int] = set()
        # Memory that is nobody's by the driver's list: before launch, and beside our listed processes.
        self._unlisted_before: int | None = None
        self._unlisted_beside_us = 0
        self._height = 0
        self._utilisation: deque[int] = deque(maxlen=_LOAD_SAMPLES)
        self._load_sampled_at = 0.0

    @property
    def matters(self) -> bool:
        return self.visible or bool(self._ours)

    @property
    def _listed(self) -> tuple[GpuProcess, ...]:
        return (self.reading.processes if self.reading else None) or ()

    def update(self, reading: Reading, our_pids: Collection[int]) -> Iterator[GpuEvent]:
        first = self.reading is None
        self.reading = reading
        if first and not our_pids:
            self._earlier_tenants = {process.pid for process in reading.processes or ()}
        if reading.error:
            yield GpuUnobserved(f"the driver answers with an error ({reading.error})", reading.uuid)
        else:
            checked = health_was_checked(reading)
            yield GpuSample(reading.uuid, reading.free, reading.total, checked, bool(reading.slowdown))
        if reading.utilisation is not None and time.monotonic() - self._load_sampled_at > _LOAD_INTERVAL:
            self._load_sampled_at = time.monotonic()
            self._utilisation.append(reading.utilisation)
        yield from self._memory_events(reading, our_pids)
        yield from self._faults(reading, first)

    def _faults(self, reading: Reading, first: bool) -> Iterator[GpuCondition]:
        for condition in standing_conditions(reading, before_launch=first):
            if condition.condition != "remap-failed":
                yield condition
        if reading.remap_failed is not None:
            # The flag never clears, so it is news only if it has been seen clear.
            if reading.remap_failed:
                yield GpuCondition(reading.uuid, "remap-failed", before_launch=not self._remap_known)
            else:
                self._remap_known = True
        if reading.ecc_errors is not None:
            if self._ecc_errors is not None and (new := reading.ecc_errors - self._ecc_errors) > 0:
                # The count is the whole GPU's, and an error in another MIG instance leaves ours unharmed.
                yield GpuCondition(reading.uuid, "ecc-shared" if self.device.mig else "ecc", new)
            self._ecc_errors = reading.ecc_errors
        for link, up in reading.links.items():
            if self._links.get(link) and not up:
                yield GpuCondition(reading.uuid, "link-down", link, f"link {link}")
        self._links |= reading.links

    def _memory_events(self, reading: Reading, our_pids: Collection[int]) -> Iterator[GpuEvent]:
        for process in reading.processes or ():
            if process.pid in our_pids and process.pid not in self._ours:
                self._ours.add(process.pid)
                yield GpuUsed(reading.uuid, process.pid)
        share = sum(process.memory or 0 for process in reading.processes or () if process.pid in self._ours)
        if (unclaimed := self._unclaimed(reading)) is not None:
            if self._unlisted_before is None:
                self._unlisted_before = unclaimed - share
            if share:
                self._unlisted_beside_us = unclaimed - share
            elif self.matters:  # In a container the driver may list us under other pids, or not at all.
                share = unclaimed - self._unlisted_before
        if share >= self._height + _GROWTH:
            self._height = share
            yield GpuMemoryGrew(reading.uuid)

    def _unclaimed(self, reading: Reading) -> int | None:
        """Memory in use, less what is known to be other tenants'."""
        if reading.free is None or reading.total is None:
            return None
        theirs = sum(p.memory or 0 for p in reading.processes or () if self._is_ours(p) is False)
        return reading.total - reading.free - theirs

    def _is_ours(self, process: GpuProcess) -> bool | None:
        if process.pid in self._ours:
            return True
        if self._host_pids or process.pid in self._earlier_tenants:
            return False
        # The driver may be using the host's pids, or our threads' ids.
        return False if self._ours else None

    def is_other_tenant(self, pid: int | None) -> bool:
        return any(process.pid == pid and self._is_ours(process) is False for process in self._listed)

    def holders(self) -> GpuHolders | None:
        if (reading := self.reading) is None:
            return None
        largest = sorted(reading.processes or (), key=lambda process: -(process.memory or 0))[:_MAX_HOLDERS]
        holders = tuple(Holder(p.pid, p.name, p.memory, self._is_ours(p)) for p in largest)
        return GpuHolders(reading.uuid, reading.free, reading.total, holders)

    def load(self) -> GpuLoad | None:
        """None where the samples are not of the last few seconds."""
        if self.reading is None or time.monotonic() - self._load_sampled_at > _LOAD_SAMPLES:
            return None
        return GpuLoad(self.device.uuid, tuple(self._utilisation), self.reading.watts)

    def held_memory(self, pids: Collection[int]) -> HeldMemory:
        """What must hold for our memory to be back."""
        counted = (True,) if self.has_weight_daemon else (True, None)
        ours = [p.pid for p in self._listed if p.pid in pids or self._is_ours(p) in counted]
        return HeldMemory(device=self.device, pids=ours, unlisted=self._most_unlisted())

    def _most_unlisted(self) -> int | None:
        if self._unlisted_before is None or self.has_weight_daemon:
            return None
        return max(self._unlisted_before, self._unlisted_beside_us) + _SLACK

    def still_held(self, pids: Collection[int]) -> bool | None:
        """Whether memory of ours has yet to come back; None where the driver does not say."""
        if (reading := self.reading) is None:
            return None
        if any(process.pid in pids or process.pid in self._ours for process in reading.processes or ()):
            return True
        unclaimed, most = self._unclaimed(reading), self._most_unlisted()
        if unclaimed is None or most is None:
            return None if reading.processes is None else False
        if not self._height or (self._host_pids and reading.processes is not None and not self._ours):
            return False
        return unclaimed > most
