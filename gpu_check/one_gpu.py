"""Lets several NCCL ranks share one GPU, so that a machine with only one can check a process group."""

import os

import torch


def share_if_alone(rank: int) -> bool:
    """NCCL refuses two ranks on a GPU of one host. As two hosts, they talk over sockets."""
    if alone := torch.cuda.device_count() == 1:
        os.environ.update(NCCL_HOSTID=f"host-of-rank-{rank}", LOCAL_RANK="0")
    return bool(alone)
