"""Hooks for torch: process groups, compilation, CUDA graphs and build locks."""

import os
import sys
import threading

from .. import build_locks
from ..protocol import FOLDER_VARIABLE
from . import graphs, groups, imports, stop
from .hook import Call, Hook, Version, around, install_table, release_of
from .identity import introduce, plain_identity, report_gpu
from .process import agent, safely

_C10D = "torch.distributed.distributed_c10d"

_local = threading.local()


def _joining(call: Call) -> None:
    rank = call["rank"]
    introduce(plain_identity(rank=rank if isinstance(rank, int) and rank >= 0 else None))
    stop.allow_parking()


def _joined(call: Call) -> None:
    c10d = sys.modules[_C10D]
    agent.hello(rank=c10d.get_rank(), world_size=c10d.get_world_size())
    groups.joined("nccl" if _uses_nccl(None) else "gloo")
    report_gpu()


def _added_group(call: Call) -> None:
    # A rank outside the new group gets a number in its place.
    if agent.backend and call.result is not None and not isinstance(call.result, int):
        groups.joined("nccl" if _uses_nccl(call.result) else "gloo")


def _uses_nccl(group: object) -> bool:
    c10d = sys.modules[_C10D]
    return bool(c10d.is_nccl_available()) and "nccl" in str(c10d.get_backend_config(group))


def _destroying(call: Call) -> None:
    # An engine may drop one of its other groups at any time, and step on.
    if call["group"] in (None, sys.modules[_C10D].GroupMember.WORLD):
        graphs.free_if_stopping(call)


def _destroyed(call: Call) -> None:
    if not sys.modules[_C10D].is_initialized():
        groups.released("destroy")


def _enter_inductor(call: Call) -> None:
    _local.depth = getattr(_local, "depth", 0) + 1


def _leave_inductor(outcome: Call | Exception) -> None:
    # compile_fx calls itself, up to several times for one graph.
    _local.depth -= 1
    if not _local.depth and isinstance(outcome, Call):
        agent.spans.count("compile", "graphs")


def _begin_capture(call: Call) -> None:
    _local.capture = agent.spans.begin("graph_capture")


def _end_capture(outcome: Call | Exception) -> None:
    if isinstance(outcome, Call):
        agent.spans.count("graph_capture", "graphs")
        safely(graphs.note, outcome.args[0])
    if span := vars(_local).pop("capture", None):
        agent.spans.end(span, outcome if isinstance(outcome, Exception) else None)


def _took_baton(call: Call) -> None:
    if call.result and (folder := os.environ.get(FOLDER_VARIABLE)):
        build_locks.note_held(folder, id(call["self"]), os.fsdecode(call["self"].lock_file_path))


def _released_baton(call: Call) -> None:
    if folder := os.environ.get(FOLDER_VARIABLE):
        build_locks.note_released(folder, id(call["self"]))


HOOKS = (
    Hook(
        _C10D,
        "init_process_group",
        around(before=_joining, phase="distributed_init", after=_joined),
        reads=("rank",),
    ),
    Hook(_C10D, "new_group", around(after=_added_group)),
    Hook(_C10D, "destroy_process_group", around(before=_destroying, after=_destroyed)),
    Hook("torch._dynamo.convert_frame", "_compile", around(phase="compile")),
    Hook("torch._dynamo.aot_compile", "aot_compile_fullgraph", around(phase="compile"), since=(2, 10)),
    Hook(
        "torch._inductor.compile_fx",
        "compile_fx",
        around(before=_enter_inductor, phase="compile", returned=_leave_inductor, failed=_leave_inductor),
    ),
    Hook("torch.cuda.graphs", "CUDAGraph.capture_begin", around(before=_begin_capture, failed=_end_capture)),
    Hook("torch.cuda.graphs", "CUDAGraph.capture_end", around(after=_end_capture, failed=_end_capture)),
    Hook("torch.utils.file_baton", "FileBaton.try_acquire", around(after=_took_baton)),
    Hook("torch.utils.file_baton", "FileBaton.release", around(after=_released_baton)),
    # AITER imports its own copy under the bare name.
    Hook("file_baton", "FileBaton.try_acquire", around(after=_took_baton)),
    Hook("file_baton", "FileBaton.release", around(after=_released_baton)),
)


def _version() -> Version:
    return release_of(getattr(sys.modules.get("torch.version"), "__version__", ""))


def install() -> None:
    imports.load_table(imports.TABLES["subprocess"])
    install_table(HOOKS, _version)
