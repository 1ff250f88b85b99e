"""The watch, through the real binding and a scripted library."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from engine_probes.gpus.launch import possible_vendors
from engine_supervisor.core.documents.verdict import Culprit, Finding
from engine_supervisor.core.events.gpu import GpuCondition, GpuMemoryGrew, GpuUnobserved, GpuXid
from engine_supervisor.core.events.kernel import KernelOomKill
from engine_supervisor.core.gpus.wording import describe
from engine_supervisor.loop.helpers import helper_pids
from engine_supervisor.store.gpu_faults import load_faults
from engine_supervisor.watch.gpu import driver_link, memory_errors
from engine_supervisor.watch.gpu import watch as gpu_watch

from . import fake_nvml as fake
from .fake_nvml import DRIVER, GIB, HANG, FakeNvml, uuid
from .watching import RANKS, Watched, asynchronous, is_gone, until, watching

OURS, THEIRS = RANKS[0].pid, os.getpid()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(gpu_watch, "_START_TIMEOUT", 0.1)
    monkeypatch.setattr(driver_link, "SILENT_AFTER", 0.9)


@pytest.mark.parametrize(
    ("change", "cause", "words"),
    [
        ({"every_call": fake.LOST}, "gpu-lost", "lost"),
        ({"every_call": fake.RESET_REQUIRED}, "gpu-fault", "needs a reset"),
        ({"ecc": 8}, "gpu-ecc", "uncorrectable"),
        ({"remap_failed": 1}, "gpu-ecc", "could not be remapped"),
        ({"recovery": 2}, "gpu-fault", "needs a reboot"),
    ],
)
@asynchronous
async def test_a_fatal_condition_names_the_rank(nvml, change, cause, words):
    nvml.set(1, ecc=7)
    async with watching(nvml) as seen:
        assert seen.health() == ["ok", "ok"]
        nvml.set(1, **change)
        await seen.watch.snapshot()
        finding = await until(lambda: seen.evidence.fatal(RANKS))
        assert (finding.cause, finding.confidence, finding.culprit) == (cause, "certain", RANKS[1])
        assert words in finding.what
        assert seen.health() == ["ok", "failed"]
        assert seen.evidence.fatal(RANKS[:1]) is None


@asynchronous
async def test_a_fatal_xid_is_heard_and_remembered(nvml, tmp_path):
    nvml.xid(0, 48)  # Before we listen.
    async with watching(nvml) as seen:
        nvml.xid(1, 79)
        finding = await until(lambda: seen.evidence.fatal(RANKS))
        seen.watch.remember(Finding(cause="gpu-oom", confidence="certain", culprit=RANKS[0]))
        seen.watch.remember(finding)
    assert (finding.cause, finding.facts["gpu_index"], finding.facts["xid"]) == ("gpu-lost", "1", "79")
    [fault], _ = load_faults(tmp_path / "state")
    assert (fault.uuid, fault.cause) == (uuid(1), "gpu-lost")
    assert all(map(is_gone, nvml.callers()))


@asynchronous
async def test_notices_degrade_and_are_said_once(nvml):
    nvml.set(0, remap_failed=1)
    async with watching(nvml) as seen:
        for clocks in (0x48, 0, 0x48):
            nvml.set(1, clocks=clocks)
            await seen.read_again()
            assert seen.health() == ["degraded", "degraded" if clocks else "ok"]
        nvml.set(1, links="1010", remap_pending=1)
        for _ in range(200):
            nvml.xid(1, 13)
        nvml.xid(1, 63)
        await until(lambda: len(seen.of(GpuXid)) == 2)
        await seen.read_again()
        assert seen.evidence.fatal(RANKS) is None
    conditions = sorted(event.condition for event in seen.of(GpuCondition))
    assert conditions == ["link-down", "remap-failed", "remap-pending", "slowdown"]
    assert any("NVLink went down (link 1)" in describe(event) for event in seen.of(GpuCondition))


@asynchronous
async def test_unsupported_calls_are_neither_health_nor_failure(nvml):
    nvml.set(0, ecc=None, recovery=None, remap_pending=None, links=None, total=None, processes=None)
    nvml.set(1, ecc=None, recovery=None, clocks=None, event_types=None)
    async with watching(nvml) as seen:
        assert seen.health() == ["ok", "unknown"]
        assert seen.evidence.statuses()[0].memory_total is None
        assert seen.evidence.fatal(RANKS) is None
        assert "did not say whether memory on GPU 0" in await seen.watch.wait_released({OURS}, 30)


@asynchronous
async def test_an_old_driver_lacks_symbols(tmp_path):
    nvml = FakeNvml(fake.build(tmp_path, "-DOLD_DRIVER"), tmp_path / "driver")
    nvml.set(1, clocks=0x80, used=GIB)
    async with watching(nvml) as seen:
        assert seen.health() == ["ok", "degraded"]
        assert seen.evidence.statuses()[1].memory_free == 79 * GIB


@asynchronous
async def test_only_our_mig_instance_counts(nvml):
    nvml.partition(0, {"MIG-aaaa": 3, "MIG-bbbb": 5})
    ranks = [Culprit(rank=0, local_rank=0, pid=OURS)]
    async with watching(nvml, CUDA_VISIBLE_DEVICES="MIG-bbbb") as seen:
        nvml.set(0, ecc=1)
        nvml.xid(0, 48, instance=3)
        await until(lambda: seen.of(GpuXid) and seen.of(GpuCondition))
        assert seen.evidence.fatal(ranks) is None
        nvml.xid(0, 48, instance=5)
        assert (await until(lambda: seen.evidence.fatal(ranks))).confidence == "likely"


@asynchronous
async def test_a_wrappers_choice_of_gpus_replaces_ours(nvml):
    ranks = [Culprit(rank=0, local_rank=0, pid=OURS)]
    async with watching(nvml) as seen:
        await seen.watch.follow(["vllm"], None, nvml.env | {"CUDA_VISIBLE_DEVICES": "1"})
        await until(lambda: nvml.held_open() == {1})
        await seen.read_again()
        nvml.xid(0, 79)
        nvml.xid(1, 79)
        assert (await until(lambda: seen.evidence.fatal(ranks))).culprit.gpu == uuid(1)


@asynchronous
async def test_an_erring_driver_is_unknown_until_it_recovers(nvml):
    async with watching(nvml) as seen:
        nvml.set(0, every_call=fake.UNKNOWN)
        await seen.watch.snapshot()
        await until(lambda: seen.health() == ["unknown", "ok"])
        nvml.set(0, every_call=None)
        await seen.read_again()
        assert seen.health() == ["ok", "ok"]
    assert len(seen.of(GpuUnobserved)) == 1


@asynchronous
async def test_a_call_that_hangs_hides_no_xid_and_holds_nothing_up(nvml, impatient):
    async with watching(nvml) as seen:
        nvml.set(0, nvmlDeviceGetTotalEccErrors=HANG)
        await until(lambda: nvml.is_hanging() and seen.health() == ["unknown", "ok"])
        assert seen.evidence.fatal(RANKS) is None
        assert "did not say" in await seen.watch.wait_released({OURS}, 600)
        nvml.xid(0, 119)
        assert "GSP" in (await until(lambda: seen.evidence.fatal(RANKS))).what
    await until(lambda: all(map(is_gone, nvml.callers())))


@asynchronous
async def test_a_child_that_hangs_at_the_start_is_replaced(nvml, impatient, monkeypatch):
    monkeypatch.setattr(driver_link, "REPLACE_AFTER", 0.9)
    nvml.set(DRIVER, nvmlInitWithFlags=HANG)
    async with watching(nvml, settled=False) as seen:
        await until(lambda: nvml.is_hanging() and seen.evidence.warnings() and is_gone(nvml.callers()[0]))
        monkeypatch.setattr(driver_link, "REPLACE_AFTER", 60)
        nvml.set(DRIVER, nvmlInitWithFlags=None)
        await until(lambda: seen.health() == ["ok", "ok"])
        assert not seen.evidence.warnings()


@asynchronous
async def test_a_fresh_child_keeps_the_baselines_and_identities(nvml):
    async with watching(nvml) as seen:
        os.kill(nvml.callers()[0], signal.SIGKILL)
        await until(lambda: seen.health() == ["unknown", "unknown"])
        nvml.set(0, ecc=1)
        nvml.set(1, every_call=fake.LOST)
        await until(lambda: seen.health() == ["failed", "failed"])
        assert seen.evidence.fatal(RANKS[1:]).cause == "gpu-lost"


@asynchronous
async def test_a_stuck_child_dies_with_its_parent(nvml):
    nvml.set(DRIVER, nvmlInitWithFlags=HANG)
    program = (
        "import subprocess, engine_probes.gpus.launch as nvml; subprocess.run(nvml.child_command(['nvidia']))"
    )
    with subprocess.Popen([sys.executable, "-c", program], env=os.environ | nvml.env) as parent:
        try:
            await until(nvml.is_hanging)
        finally:
            parent.kill()
    await until(lambda: is_gone(nvml.callers()[0]))


@asynchronous
async def test_no_driver_leaves_no_process_and_says_nothing(nvml, tmp_path):
    nvml.set(DRIVER, nvmlInitWithFlags=fake.NOT_LOADED)
    for env in [nvml.env] if possible_vendors({}) else [nvml.env, {}]:
        seen = Watched(tmp_path, env)
        await seen.watch.start()
        await until(lambda: nvml.callers() and not helper_pids())
        await seen.watch.snapshot()
        assert await seen.watch.wait_released({OURS}, 600) is None
        await seen.watch.close()
        assert [event for event in seen.events if not isinstance(event, KernelOomKill)] == []


@asynchronous
async def test_only_our_memory_is_progress_and_is_waited_for(nvml):
    nvml.hold(0, {THEIRS: GIB})
    async with watching(nvml) as seen:
        seen.pids.add(OURS)
        nvml.hold(0, {THEIRS: 9 * GIB})
        await seen.read_again()
        assert seen.evidence.last_growth == 0
        nvml.hold(0, {THEIRS: 9 * GIB, OURS: 70 * GIB})
        await seen.read_again()
        assert seen.evidence.last_growth > 0

        seen.pids.clear()
        await seen.watch.snapshot()
        oom = seen.evidence.enrich(Finding(cause="gpu-oom", confidence="certain", culprit=RANKS[0]), RANKS)
        assert oom.facts["holder"].startswith(f"pid {THEIRS} (")
        assert "1.0 GiB free" in oom.evidence[0].text
        assert "not ours, held 9.0 GiB; the engine held 70.0 GiB" in oom.evidence[0].text

        assert await seen.watch.wait_released({OURS}, 0) == "Memory on GPU 0 was not back after 0 s."
        nvml.hold(0, {THEIRS: 9 * GIB}, unlisted=70 * GIB)  # Off the list, and not yet freed.
        assert "not back" in await seen.watch.wait_released({OURS}, 0.15)
        waiting = asyncio.create_task(seen.watch.wait_released({OURS}, 600))
        nvml.hold(0, {THEIRS: 60 * GIB})
        assert await waiting == "GPU memory is back."


@asynchronous
async def test_in_a_container_unmatched_memory_on_our_gpus_counts(nvml, monkeypatch):
    monkeypatch.setattr(gpu_watch, "sees_host_pids", lambda: False)
    async with watching(nvml, CUDA_VISIBLE_DEVICES="0") as seen:
        seen.pids.add(OURS)
        nvml.hold(1, {4_200_001: 5 * GIB})
        nvml.hold(0, {4_200_000: 5 * GIB})
        await seen.read_again()
        await seen.watch.snapshot()
        assert [event.uuid for event in seen.of(GpuMemoryGrew)] == [uuid(0)]
        oom = seen.evidence.enrich(Finding(cause="gpu-oom", confidence="certain"), [])
        assert "may be ours" in oom.evidence[0].text
        assert "holder" not in oom.facts
        assert "not back" in await seen.watch.wait_released({OURS}, 0)


@pytest.mark.parametrize("host_pids", [True, False])
@asynchronous
async def test_a_snapshot_drains_the_kernel_log(nvml, kernel, monkeypatch, host_pids):
    monkeypatch.setattr(gpu_watch, "sees_host_pids", lambda: host_pids)
    async with watching(nvml) as seen:
        kernel.send(b"4,1,1,-;NVRM: Xid (PCI:0000:99:00): 79, GPU has fallen off the bus.\n")
        kernel.send(b"4,2,1,-;NVRM: Xid (PCI:0000:11:00): 145, RLW_RX Fatal XC0 i0 Link 00\n")
        kernel.send(b"3,3,1,-;Out of memory: Killed process 77 (VLLM::Worker) total-vm:1kB\n")
        await seen.watch.snapshot()
        assert [(kill.pid, kill.name) for kill in seen.of(KernelOomKill)] == [
            (77, "VLLM::Worker")
        ] * host_pids
        assert seen.health() == ["ok", "failed"]
        assert seen.evidence.fatal(RANKS).evidence[0].source == "kernel"


@pytest.mark.parametrize(("chosen", "ours"), [("1", {1}), (uuid(0), {0}), ("", set()), ("1,0", {0, 1})])
@asynchronous
async def test_only_our_gpus_are_held_open_and_a_rank_can_add_one(nvml, chosen, ours):
    async with watching(nvml, CUDA_VISIBLE_DEVICES=chosen) as seen:
        await until(lambda: nvml.held_open() == ours)
        assert seen.health() == ["ok" if gpu in ours else "unknown" for gpu in range(2)]
        assert not seen.evidence.warnings()
        seen.watch.include(uuid(0).removeprefix("GPU-"))
        await until(lambda: nvml.held_open() == ours | {0} and seen.health()[0] == "ok")


@asynchronous
async def test_a_neighbours_lost_gpu_is_not_taken_for_ours(nvml):
    async with watching(nvml, CUDA_VISIBLE_DEVICES="1") as seen:
        nvml.set(0, every_call=fake.LOST)
        os.kill(nvml.callers()[-1], signal.SIGKILL)
        await until(lambda: seen.health()[1] == "unknown")
        await until(lambda: seen.health()[1] != "unknown")
        assert seen.health() == ["unknown", "ok"]


@pytest.mark.parametrize("order", [("count", "xid"), ("xid", "count")])
@pytest.mark.parametrize(("xid", "cause"), [(94, "gpu-ecc-contained"), (95, "gpu-ecc")])
@pytest.mark.parametrize("mig", [False, True])
@asynchronous
async def test_the_xid_says_what_a_new_ecc_error_comes_to(nvml, monkeypatch, order, xid, cause, mig):
    monkeypatch.setattr(memory_errors, "XID_DELAY", 60)
    ranks = [Culprit(rank=0, pid=OURS, gpu="MIG-bbbb" if mig else uuid(0))]
    if mig:
        nvml.partition(0, {"MIG-aaaa": 3, "MIG-bbbb": 5})
    async with watching(nvml) as seen:
        for step in order:
            if step == "count":
                nvml.set(0, ecc=1)
                await seen.read_again()
            else:
                nvml.xid(0, xid, *[5] * mig)
                await until(lambda: seen.of(GpuXid))
        await until(lambda: seen.of(GpuCondition))
    raised = Finding(cause="gpu-ecc", confidence="certain", culprit=ranks[0])
    assert bool(seen.evidence.fatal(ranks)) == (xid == 95)
    assert (seen.evidence.fatal(ranks) or seen.evidence.enrich(raised, ranks)).cause == cause


@asynchronous
async def test_the_kernel_log_gives_sxids_and_a_lost_gpu_with_no_pci_domain(nvml, kernel):
    hang = Finding(cause="hang", confidence="certain")
    async with watching(nvml) as seen:
        kernel.send(b"3,1,1,-;nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 20009, Non-fatal, Link 28 RX\n")
        await seen.watch.snapshot()
        noted = seen.evidence.enrich(hang, RANKS)
        assert (noted.cause, "SXid 20009" in noted.evidence[-1].text) == ("hang", True)
        kernel.send(b"3,2,1,-;nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 20034, Fatal, Link 30 LTSSM\n")
        await seen.watch.snapshot()
        explained = seen.evidence.enrich(hang, RANKS)
        assert (explained.cause, explained.confidence) == ("gpu-fault", "likely")
        assert "SXid 20034" in explained.what
        assert seen.evidence.enrich(hang, RANKS[:1]).cause == "hang"
        assert seen.evidence.fatal(RANKS) is None
        kernel.send(b"4,3,1,-;NVRM: GPU at 11:00.0 has fallen off the bus.\n")
        await seen.watch.snapshot()
        assert seen.evidence.fatal(RANKS).culprit == RANKS[1]
