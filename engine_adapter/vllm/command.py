"""Reads vLLM's command line."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace

from ..arguments import Arguments, health_url, is_set, parse, product, unix_health_url
from ..command import EngineCommand, GpuUse, ModelSource
from ..config_file import config_options
from ..invocation import Invocation
from .standby import obstacle
from .variables import lifted_time_limits

# The lowest default of any release.
_DEFAULT_MEMORY_SHARE = 0.9
# In older releases, these wait for a peer's KV cache, or raise, unless a proxy has prepared the request.
_CONNECTORS_THAT_NEED_A_PROXY = ("P2pNcclConnector", "MoRIIOConnector")
_CLI_PROGRAMS = ("vllm", "vllm.entrypoints.cli.main", "vllm.scripts")
_ALIASES = {
    "-tp": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-pcp": "prefill-context-parallel-size",
    "-dcp": "decode-context-parallel-size",
    "-dp": "data-parallel-size",
    "-dpl": "data-parallel-size-local",
    "-dpn": "data-parallel-rank",
    "-dpr": "data-parallel-start-rank",
    "-dpa": "data-parallel-address",
    "-dpp": "data-parallel-rpc-port",
    "-dpb": "data-parallel-backend",
    "-dph": "data-parallel-hybrid-lb",
    "-dpe": "data-parallel-external-lb",
    "-dpm": "data-parallel-multi-port-external-lb",
    "-ep": "enable-expert-parallel",
    "-asc": "api-server-count",
    "-cc": "compilation-config",
    "-sc": "speculative-config",
    "-n": "nnodes",
    "-r": "node-rank",
    "-q": "quantization",
}
_SWITCHES = {
    "headless",
    "grpc",
    "enforce-eager",
    "trust-remote-code",
    "enable-expert-parallel",
    "data-parallel-hybrid-lb",
    "data-parallel-external-lb",
    "data-parallel-multi-port-external-lb",
}
_VALUED = (set(_ALIASES.values()) - _SWITCHES) | {
    "model",
    "config",
    "host",
    "port",
    "uds",
    "kv-cache-memory-bytes",
    "ssl-keyfile",
    "ssl-certfile",
    "ssl-cert-reqs",
    "master-addr",
    "master-port",
    "distributed-executor-backend",
    "gpu-memory-utilization",
    "max-model-len",
    "max-num-seqs",
    "max-num-batched-tokens",
    "dtype",
}


def recognise(invocation: Invocation) -> EngineCommand | None:
    command = _read(invocation)
    if command is None:
        return None
    flags, env = command.flags, invocation.env
    servers = flags.get("api-server-count") or flags.get("data-parallel-size", "1")
    connectors = " ".join(value for name, value in flags.items() if name.startswith("kv-transfer-config"))
    return replace(
        command,
        gpu_use=_gpu_use(flags, env),
        model_source=_model_source(flags, env),
        takes_plain_requests=not any(name in connectors for name in _CONNECTORS_THAT_NEED_A_PROXY),
        standby_obstacle=obstacle(flags, env),
        lifted_time_limits=lifted_time_limits(servers != "1", env),
    )


def _read(invocation: Invocation) -> EngineCommand | None:
    program, args = invocation.program, invocation.args
    if program in _CLI_PROGRAMS:
        serves = args[:1] == ("serve",)
        args = args[1:]
    elif program.startswith("vllm.entrypoints."):
        serves = program.endswith(("api_server", "api_server.entry", "grpc_server"))
    else:
        return None
    given = parse(args, aliases=_ALIASES, valued=_VALUED, switches=_SWITCHES)
    if any(name in given.options for name in ("h", "help", "version")):
        return EngineCommand(engine="vllm")
    from_file = config_options(given.text("config"), invocation.cwd)
    if from_file is None:
        # The file may hold any option, so the command settles nothing.
        return EngineCommand(engine="vllm", serves=serves, starts_own_workers=True)
    given.options = from_file | given.options
    if not serves:
        # `vllm bench`, `vllm chat` and the like: most are clients, whose --host and --port are another's.
        return EngineCommand(engine="vllm", starts_own_workers=True, flags=given.without_secrets())
    if program.endswith("grpc_server"):
        given.options["grpc"] = []
    return _server(given, invocation)


def _server(given: Arguments, invocation: Invocation) -> EngineCommand:
    listens = not given.is_on("headless") and given.number("api-server-count", 1) != 0
    uds = given.text("uds") if listens else None
    on_tcp = listens and not uds
    ranks, local_ranks = _ranks(given, invocation, listens)
    return EngineCommand(
        engine="vllm",
        serves=True,
        model=given.positional[0] if given.positional else given.text("model"),
        host=given.text("host") if on_tcp else None,
        port=given.number("port", 8000) if on_tcp else None,
        unix_socket=os.path.join(invocation.cwd, uds) if uds else None,
        ready_url=_ready_url(given) if listens else None,
        api_key=given.text("api-key") or invocation.env.get("VLLM_API_KEY") or None,
        tensor_parallel=given.number("tensor-parallel-size") or 1,
        ranks=ranks,
        local_ranks=local_ranks,
        starts_own_workers=True,
        manages_own_ranks=given.is_on("enable-elastic-ep") or given.is_on("enable-fault-tolerance"),
        nnodes=given.number("nnodes") or 1,
        node_rank=given.number("node-rank") or 0,
        master_host=given.text("master-addr"),
        flags=given.without_secrets(),
    )


def _ready_url(given: Arguments) -> str | None:
    # We speak no gRPC and hold no client certificate: a probe that cannot pass would keep it unready.
    if given.is_on("grpc") or given.text("ssl-cert-reqs") == "2":
        return None
    tls = bool(given.text("ssl-certfile"))
    if given.text("uds"):
        return unix_health_url(tls=tls)
    return health_url(given.text("host"), given.number("port", 8000), tls=tls)


def _ranks(given: Arguments, invocation: Invocation, listens: bool) -> tuple[int | None, int | None]:
    """The ranks that answer to this command's server, and those of them on this node."""
    per_replica = product(
        given.number("tensor-parallel-size", 1),
        given.number("pipeline-parallel-size", 1),
        given.number("prefill-context-parallel-size", 1),
    )
    backends = (given.text("distributed-executor-backend"), given.text("data-parallel-backend"))
    if "external_launcher" in backends or invocation.env.get("VLLM_DP_SIZE", "1") != "1":
        return None, None
    replicas = given.number("data-parallel-size", 1)
    local_replicas = given.number("data-parallel-size-local", replicas)
    total = product(per_replica, replicas)
    nnodes = given.number("nnodes", 1)
    if "ray" in backends:
        return total, None
    if total is None or not nnodes:
        return None, None
    # Behind an outside balancer, the other replicas belong to other commands and are not waited for.
    external = given.is_on("data-parallel-external-lb") or "data-parallel-rank" in given.options
    hybrid = (
        given.is_on("data-parallel-hybrid-lb")
        or given.is_on("data-parallel-multi-port-external-lb")
        or (listens and "data-parallel-start-rank" in given.options)
    )
    if nnodes > 1:
        return (per_replica if external and nnodes < (replicas or 1) else total), total // nnodes
    local = per_replica if external else product(per_replica, local_replicas)
    return (local if external or hybrid else total), local


def _gpu_use(flags: Mapping[str, str], env: Mapping[str, str]) -> GpuUse:
    backend = flags.get("distributed-executor-backend", "mp")
    return GpuUse(
        devices=(flags.get("device", ""), env.get("VLLM_TARGET_DEVICE", "")),
        places_ranks="device-ids" in flags or "worker-cls" in flags or backend not in ("mp", "uni", "ray"),
        chooses_gpus=any(re.match("data-parallel-(?!size$)", flag) for flag in flags),
        memory_share=_memory_share(flags),
        has_weight_daemon=flags.get("load-format") == "ipc_cache",
    )


def _memory_share(flags: Mapping[str, str]) -> float | None:
    # With these, the share is not what vLLM asks of the free memory.
    if "kv-cache-memory-bytes" in flags or "ipc" in flags.get("load-format", ""):
        return None
    given = flags.get("gpu-memory-utilization") or flags.get("device-memory-utilization")
    if given is None:
        return _DEFAULT_MEMORY_SHARE
    return float(given) if re.fullmatch(r"0?\.\d+|1(\.0*)?", given) else None


def _model_source(flags: Mapping[str, str], env: Mapping[str, str]) -> ModelSource:
    usual_format = flags.get("load-format", "auto") in ("auto", "safetensors")
    overrides = ("hf-overrides", "hf-config-path", "config-format")
    return ModelSource(
        revision=flags.get("revision"),
        redirected=is_set(env, "VLLM_MODEL_REDIRECT_PATH", "VLLM_USE_MODELSCOPE"),
        own_cache="download-dir" in flags,
        may_be_a_label=not usual_format or "hf-config-path" in flags,
        config_overridden=any(flag.startswith(overrides) for flag in flags),
        reads_all_weights=usual_format and "download-dir" not in flags and "ignore-patterns" not in flags,
    )
