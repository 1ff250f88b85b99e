"""A worker for vLLM's `--worker-cls`, which meets the fault in $GPU_CHECK_FAULT once `strike` exists."""

import os
from typing import Any
from unittest import mock

from vllm.platforms import current_platform

from . import faults
from .one_gpu import share_if_alone

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as PlatformWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker

_FAULTS = {"illegal-access": faults.illegal_access, "spin": faults.spin, "block": faults.block}


class Worker(PlatformWorker):
    def init_device(self) -> None:
        size = self.parallel_config.world_size
        if size == 1 or not share_if_alone(self.rank):
            return super().init_device()
        self.local_rank = 0
        with mock.patch("torch.accelerator.device_count", return_value=size):
            return super().init_device()

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        if self.rank == self.parallel_config.world_size - 1 and os.path.exists("strike"):
            _FAULTS[os.environ["GPU_CHECK_FAULT"]](self.model_runner.device)
        return super().execute_model(*args, **kwargs)
