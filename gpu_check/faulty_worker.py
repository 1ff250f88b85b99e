"""A worker for vLLM's `--worker-cls`, which meets the fault in $GPU_CHECK_FAULT once `strike` exists."""

import os
from typing import Any

from vllm.platforms import current_platform

from . import faults

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as PlatformWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker

_FAULTS = {"illegal-access": faults.illegal_access, "spin": faults.spin}


class Worker(PlatformWorker):
    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        if os.path.exists("strike"):
            _FAULTS[os.environ["GPU_CHECK_FAULT"]](self.model_runner.device)
        return super().execute_model(*args, **kwargs)
