"""A vLLM plug-in that gives tests their fault points, as a GPU or a bad machine would strike.

Points are WHO.init_device, WHO.load, WHO.warmup and WHO.step, where WHO is a rank, or "dp1-0" in replica 1.
"""

import functools
import os

from faults import point

POINTS = {"init_device": "init_device", "load_model": "load", "compile_or_warm_up_model": "warmup"}


def _with_point(method, name):
    @functools.wraps(method)
    def run(worker, *args, **kwargs):
        replica = worker.parallel_config.data_parallel_index
        point(f"dp{replica}-{worker.rank}" if replica else worker.rank, name)
        return method(worker, *args, **kwargs)

    return run


def register():
    if os.environ.get("TEST_FORK"):
        # As on GPUs. vLLM's CPU platform insists on spawn, which makes each start twice as long.
        from vllm.utils import system_utils

        system_utils._maybe_force_spawn = lambda: os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="fork")

    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def init_worker(wrapper, *args, **kwargs):
        from vllm.v1.worker.cpu_worker import CPUWorker

        for method, name in {**POINTS, "execute_model": "step"}.items():
            setattr(CPUWorker, method, _with_point(getattr(CPUWorker, method), name))
        return original(wrapper, *args, **kwargs)

    original = WorkerWrapperBase.init_worker
    WorkerWrapperBase.init_worker = functools.wraps(original)(init_worker)
