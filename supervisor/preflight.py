"""Chooses the checks that apply to a command, and runs them all at once, each with a deadline.

A check may fail without stopping a launch. Only a failure that the engine is sure to meet carries a finding.
"""

import asyncio
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import Struct

from engine_adapter.command import EngineCommand
from engine_adapter.invocation import unwrap
from probes.preflight import folders, machine, model, network
from probes.preflight.result import Outcome, Result

from .causes import load_catalogue
from .core.verdict import Culprit, Evidence, Finding
from .gpu_fault_store import RememberedFault, load_faults
from .preflight_gpus import GpuNeeds, Judged, judge_gpus, judge_remembered
from .runtime.nvml_child import survey
from .runtime.threads import in_thread

_TIMEOUT = 0.9
# Without persistence mode, a healthy driver can take over a second to attach the GPUs.
_DRIVER_TIMEOUT = 2.0
_GPU_ENGINES = ("vllm", "sglang")
_OTHER_HARDWARE = re.compile(r"cpu|rocm|tpu|xpu|hpu|gaudi|neuron|ascend|empty|openvino|spyre")
# The lowest default of any vLLM release.
_DEFAULT_MEMORY_SHARE = 0.9
# With any of these, the engine's model is not simply what the name and the folder say.
_OTHER_SOURCES = ("VLLM_MODEL_REDIRECT_PATH", "VLLM_USE_MODELSCOPE", "SGLANG_USE_MODELSCOPE")
_OTHER_CONFIG = ("hf-overrides", "hf-config-path", "config-format", "json-model-override-args")


class Check(Struct, frozen=True):
    name: str
    outcome: Outcome
    text: str
    remedy: str | None = None
    cause: str | None = None
    # Set only where the engine is certain to fail.
    finding: Finding | None = None


@dataclass(frozen=True)
class _Launch:
    command: Sequence[str]
    engine: EngineCommand | None
    env: Mapping[str, str]
    cwd: str
    local_ranks: int | None
    model: str | None

    @property
    def flags(self) -> dict[str, str]:
        return self.engine.flags if self.engine else {}

    def serves(self, *engines: str) -> bool:
        return self.engine is not None and self.engine.serves and self.engine.engine in engines


async def run_checks(
    command: Sequence[str],
    engine: EngineCommand | None,
    env: Mapping[str, str],
    state_dir: Path,
    *,
    local_ranks: int | None = None,
    model: str | None = None,
) -> list[Check]:
    """`local_ranks` and `model` are for ranks that we start ourselves, and for the built-in engine."""
    inner = unwrap(command, env)  # `env NAME=value vllm …` gives the engine other variables than ours.
    launch = _Launch(
        command=command,
        engine=engine,
        env=inner.env if inner else env,
        cwd=inner.cwd if inner else "",
        local_ranks=local_ranks or (engine.local_ranks if engine else None),
        model=model or (engine.model if engine else None),
    )
    groups = await asyncio.gather(
        _gpu_checks(launch, state_dir),
        *(_bounded(name, check, launch) for name, check in _CHECKS.items()),
    )
    return [_check(name, result, certain, launch) for group in groups for name, result, certain in group]


async def _bounded(name: str, check: Callable[[_Launch], Iterable[Judged]], launch: _Launch) -> list[Judged]:
    done: list[Judged] = []

    def run() -> None:
        for judged in check(launch):
            done.append(judged)

    try:
        await asyncio.wait_for(in_thread(run), _TIMEOUT)
    except asyncio.TimeoutError:
        problem = Result("unknown", f"No answer in {_TIMEOUT:g} s.", "Look for a slow or dead mount.")
    except Exception as error:  # A check that breaks must never be what stops a launch.
        problem = Result("unknown", f"Could not be checked: {error}")
    else:
        return done
    return [*done, (name, problem, False)]


def _check(name: str, result: Result, certain: bool, launch: _Launch) -> Check:
    if result.outcome != "fail" or result.cause is None:
        return Check(name, result.outcome, result.text, result.remedy)
    remedy = result.remedy or load_catalogue().remedy(
        result.cause, phase=None, flags=launch.flags, facts=result.facts
    )
    if not certain:
        return Check(name, "fail", result.text, remedy, result.cause)
    uuid = result.facts.get("gpu_uuid")
    finding = Finding(
        cause=result.cause,
        confidence="certain",
        culprit=Culprit(gpu=uuid) if uuid else None,
        what=f"was not launched: {result.text}".removesuffix("."),
        evidence=[Evidence("preflight", text) for text in (result.text, result.remedy) if text],
        facts=result.facts,
    )
    return Check(name, "fail", result.text, remedy, result.cause, finding)


async def _gpu_checks(launch: _Launch, state_dir: Path) -> list[Judged]:
    needs = GpuNeeds(count=launch.local_ranks)
    faults: list[RememberedFault] = []
    other_hardware = False

    def find_needs(launch: _Launch) -> Iterator[Judged]:
        nonlocal needs, other_hardware
        if build := _other_hardware(launch):
            other_hardware = True
            yield "driver", Result("ok", f"The engine needs no NVIDIA GPU ({build})."), False
        else:
            needs = _gpu_needs(launch)

    def recall(_: _Launch) -> Iterator[Judged]:
        found, unreadable = load_faults(state_dir)
        faults.extend(found)
        for path in unreadable:
            remedy = "Remove it with: supervise clear-gpu-fault"
            yield "gpu-fault", Result("unknown", f"{path} is not understood.", remedy), False

    (inventory, readings), build, memory = await asyncio.gather(
        survey(launch.env, _DRIVER_TIMEOUT),
        _bounded("driver", find_needs, launch),
        _bounded("gpu-fault", recall, launch),
    )
    judged = build + memory
    if not other_hardware:
        judged += judge_remembered(faults, inventory, launch.env, needs)
        judged += judge_gpus(inventory, readings, launch.env, needs)
    if interfaces := launch.env.get("NCCL_SOCKET_IFNAME"):
        used = needs.cuda and bool(inventory.devices) and (launch.local_ranks or 1) > 1

        def nccl(_: _Launch) -> Iterator[Judged]:
            result = network.check_nccl_interfaces(interfaces)
            yield "nccl-interface", _softened(result) if other_hardware else result, used

        judged += await _bounded("nccl-interface", nccl, launch)
    return judged


def _other_hardware(launch: _Launch) -> str | None:
    """The sign, if there is one, that a known engine will not run on NVIDIA GPUs."""
    if launch.engine is None or launch.engine.engine not in _GPU_ENGINES:
        return None
    name = launch.engine.engine
    signs = [launch.flags.get("device", ""), launch.env.get("VLLM_TARGET_DEVICE", "")]
    programs = [
        word for word in launch.command if re.fullmatch(rf"{name}|python[\d.]*", os.path.basename(word))
    ]
    signs += machine.installed_builds(programs[0] if programs else name, name, launch.env)
    return next((sign for sign in signs if _OTHER_HARDWARE.search(sign)), None)


def _gpu_needs(launch: _Launch) -> GpuNeeds:
    flags = launch.flags
    placed = any(
        re.match(r"data-parallel-(?!size$)|device-ids|base-gpu-id|gpu-id-step", flag) for flag in flags
    )
    share = None
    # With these, the share is not what vLLM asks of the free memory.
    if (
        launch.serves("vllm")
        and "kv-cache-memory-bytes" not in flags
        and "ipc" not in flags.get("load-format", "")
    ):
        given = flags.get("gpu-memory-utilization") or flags.get("device-memory-utilization")
        if given is None:
            share = _DEFAULT_MEMORY_SHARE
        elif re.fullmatch(r"0?\.\d+|1(\.0*)?", given):
            share = float(given)
    cuda = launch.serves(*_GPU_ENGINES)
    return GpuNeeds(count=launch.local_ranks, cuda=cuda, in_order=not placed, memory_share=share)


def _softened(result: Result) -> Result:
    return replace(result, outcome="warn") if result.outcome == "fail" else result


def _program(launch: _Launch) -> Iterator[Judged]:
    if launch.command and not shutil.which(launch.command[0], path=launch.env.get("PATH", os.defpath)):
        text = f"{launch.command[0]} is not a program that can be run from here."
        yield "command", Result("warn", text, "Give its full path, or put its folder on PATH."), False


def _port(launch: _Launch) -> Iterator[Judged]:
    engine = launch.engine
    if engine and engine.serves and engine.port:
        # llama.cpp and SGLang listen on loopback unless told otherwise.
        host = engine.host or (None if engine.engine == "vllm" else "127.0.0.1")
        yield "port", network.check_port(host, engine.port), engine.engine == "vllm" or engine.node_rank == 0


def _gloo_interface(launch: _Launch) -> Iterator[Judged]:
    if interfaces := launch.env.get("GLOO_SOCKET_IFNAME"):
        # These engines make a Gloo group even on GPUs. Under Ray, the ranks may be on other nodes.
        used = launch.serves(*_GPU_ENGINES) and bool(launch.local_ranks)
        yield "gloo-interface", network.check_gloo_interfaces(interfaces), used


def _model(launch: _Launch) -> Iterator[Judged]:
    if not launch.model or any(
        launch.env.get(name, "").lower() not in ("", "0", "false") for name in _OTHER_SOURCES
    ):
        return
    flags = launch.flags
    result, path = model.locate(launch.model, flags.get("revision"), launch.env, launch.cwd)
    own_cache = "download-dir" in flags or launch.serves("llamacpp")
    yield "model", _softened(result) if own_cache and result.cause == "permission-denied" else result, True
    if path is None or not path.is_dir():
        return
    tensor_parallel = launch.engine.tensor_parallel if launch.engine else launch.local_ranks or 1
    overridden = any(flag.startswith(_OTHER_CONFIG) for flag in flags)
    if tensor_parallel > 1 and not overridden and (heads := model.check_heads(path, tensor_parallel)):
        yield "attention-heads", heads if launch.serves("vllm") else _softened(heads), True
    loaded = flags.get("load-format", "auto") in ("auto", "safetensors") and "download-dir" not in flags
    if loaded and (weights := model.check_weights(path)):
        # Online, the hub may have a newer revision than the cache; under Ray, other nodes may load it.
        final = path == Path(launch.cwd, launch.model) or model.is_offline(launch.env)
        yield "weights", weights, final and bool(launch.local_ranks or launch.engine is None)


def _compile_caches(launch: _Launch) -> Iterator[Judged]:
    yield "caches", machine.check_compile_caches(folders.compile_caches(launch.env)), False


def _disk(launch: _Launch) -> Iterator[Judged]:
    yield (
        "disk",
        machine.check_disk([folders.hub_cache(launch.env), *folders.compile_caches(launch.env)]),
        False,
    )


def _machine(launch: _Launch) -> Iterator[Judged]:
    yield "settings", machine.check_settings(launch.env), False
    yield "limits", machine.check_limits(), False
    if launch.local_ranks != 1:
        yield "shared-memory", machine.check_shared_memory(), False


def _compiler(launch: _Launch) -> Iterator[Judged]:
    yield "compiler", machine.check_compiler(launch.env), False


_CHECKS = {
    "command": _program,
    "port": _port,
    "gloo-interface": _gloo_interface,
    "model": _model,
    "caches": _compile_caches,
    "disk": _disk,
    "machine": _machine,
    "compiler": _compiler,
}
