"""Chooses the checks that apply to a command, and runs them all at once, each with a deadline.

A check may fail without stopping a launch. Only a failure that the engine is sure to meet carries a finding.
"""

import asyncio
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from engine_adapter.command import EngineCommand
from engine_adapter.invocation import unwrap
from probes.preflight import folders, machine, model, network
from probes.preflight.result import Outcome, Result, softened

from .causes import load_catalogue
from .core.verdict import Culprit, Evidence, Finding
from .gpu_fault_store import RememberedFault, load_faults
from .gpu_needs import GPU_ENGINES, GpuNeeds, gpu_needs, hides_environment
from .preflight_gpus import Judged, judge_gpus, judge_remembered
from .runtime.nvml_child import survey
from .runtime.threads import in_thread

_TIMEOUT = 0.9
# Without persistence mode, a healthy driver can take over a second to attach the GPUs.
_DRIVER_TIMEOUT = 2.0
# With any of these, the engine's model is not simply what the name and the folder say.
_OTHER_SOURCES = ("VLLM_MODEL_REDIRECT_PATH", "VLLM_USE_MODELSCOPE", "SGLANG_USE_MODELSCOPE")
_OTHER_CONFIG = ("hf-overrides", "hf-config-path", "config-format", "json-model-override-args")
# With these, llama.cpp's model path is where a download goes.
_DOWNLOAD_FLAGS = ("hf-repo", "hfr", "model-url", "mu", "docker-repo", "dr")
_DOWNLOAD_VARIABLES = ("LLAMA_ARG_HF_REPO", "LLAMA_ARG_MODEL_URL", "LLAMA_ARG_DOCKER_REPO")
_WHATEVER_THE_ENVIRONMENT = ("port", "gpu-fault")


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

    @property
    def tensor_parallel(self) -> int:
        return self.engine.tensor_parallel if self.engine else self.local_ranks or 1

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
    only_remembered: bool = False,
) -> list[Check]:
    """`local_ranks` and `model` are for ranks that we start ourselves, and for the built-in engine.

    With `only_remembered`, nothing is checked but the GPU faults that are remembered.
    """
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
        _gpu_checks(launch, state_dir, only_remembered),
        *(_bounded(name, check, launch) for name, check in _CHECKS.items() if not only_remembered),
    )
    hidden = hides_environment(command)
    return [
        _check(name, result, certain and (not hidden or name in _WHATEVER_THE_ENVIRONMENT), launch)
        for group in groups
        for name, result, certain in group
    ]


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
        evidence=[Evidence("preflight", result.text)],
        facts=result.facts,
    )
    return Check(name, "fail", result.text, remedy, result.cause, finding)


async def _gpu_checks(launch: _Launch, state_dir: Path, only_remembered: bool) -> list[Judged]:
    needs = GpuNeeds(count=launch.local_ranks)
    faults: list[RememberedFault] = []

    def find_needs(launch: _Launch) -> Iterator[Judged]:
        nonlocal needs
        needs = gpu_needs(launch.command, launch.engine, launch.env, launch.local_ranks)
        if needs.other_hardware:
            yield "driver", Result("ok", f"The engine needs no NVIDIA GPU ({needs.other_hardware})."), False

    def recall(_: _Launch) -> Iterator[Judged]:
        found, unreadable = load_faults(state_dir)
        faults.extend(found)
        for path in unreadable:
            remedy = "Remove it with: supervise clear-gpu-fault"
            yield "gpu-fault", Result("unknown", f"{path} is not understood.", remedy), False

    build, memory = await asyncio.gather(
        _bounded("driver", find_needs, launch), _bounded("gpu-fault", recall, launch)
    )
    judged = build + memory
    if needs.other_hardware or (only_remembered and not faults):
        return judged
    inventory, readings = await survey(launch.env, _DRIVER_TIMEOUT)
    judged += judge_remembered(faults, inventory, launch.env, needs)
    if only_remembered:
        return judged
    judged += judge_gpus(inventory, readings, launch.env, needs)
    if interfaces := launch.env.get("NCCL_SOCKET_IFNAME"):
        # Data-parallel replicas of one rank each may never start NCCL.
        used = needs.sure and bool(inventory.devices and launch.local_ranks) and launch.tensor_parallel > 1

        def nccl(_: _Launch) -> Iterator[Judged]:
            yield "nccl-interface", network.check_nccl_interfaces(interfaces), used

        judged += await _bounded("nccl-interface", nccl, launch)
    return judged


def _program(launch: _Launch) -> Iterator[Judged]:
    if launch.command and not shutil.which(launch.command[0], path=launch.env.get("PATH", os.defpath)):
        text = f"{launch.command[0]} is not a program that can be run from here."
        yield "command", Result("fail", text, "Give its full path, or put its folder on PATH."), False


def _port(launch: _Launch) -> Iterator[Judged]:
    engine = launch.engine
    if engine and engine.serves and engine.port:
        # llama.cpp and SGLang listen on loopback unless told otherwise.
        host = engine.host or (None if engine.engine == "vllm" else "127.0.0.1")
        yield "port", network.check_port(host, engine.port), engine.engine == "vllm" or engine.node_rank == 0


def _gloo_interface(launch: _Launch) -> Iterator[Judged]:
    if interfaces := launch.env.get("GLOO_SOCKET_IFNAME"):
        # These engines make a Gloo group even on GPUs. Under Ray, the ranks may be on other nodes.
        used = launch.serves(*GPU_ENGINES) and bool(launch.local_ranks)
        yield "gloo-interface", network.check_gloo_interfaces(interfaces), used


def _model(launch: _Launch) -> Iterator[Judged]:
    flags, variables = launch.flags, (*_OTHER_SOURCES, *_DOWNLOAD_VARIABLES)
    if not launch.model or any(flag in flags for flag in _DOWNLOAD_FLAGS):
        return
    if any(launch.env.get(name, "").lower() not in ("", "0", "false") for name in variables):
        return
    overridden = any(flag.startswith(_OTHER_CONFIG) for flag in flags)
    usual_format = flags.get("load-format", "auto") in ("auto", "safetensors")
    result, path = model.locate(launch.model, flags.get("revision"), launch.env, launch.cwd)
    own_cache = "download-dir" in flags or launch.serves("llamacpp")
    if own_cache and result.cause == "permission-denied":
        result = softened(result)
    # With the configuration or the weights from elsewhere, the model's name may be only a label.
    yield "model", result, usual_format and "hf-config-path" not in flags
    if path is None or not path.is_dir():
        return
    ranks = launch.tensor_parallel
    if ranks > 1 and not overridden and (heads := model.check_heads(path, ranks)):
        yield "attention-heads", heads if launch.serves("vllm", "builtin") else softened(heads), True
    loaded = usual_format and "download-dir" not in flags and "ignore-patterns" not in flags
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
