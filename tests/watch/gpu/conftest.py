import socket

import pytest

from engine_probes.kernel_log import KernelLog


@pytest.fixture
def kernel(monkeypatch):
    """A socket whose messages the watch reads as the records of /dev/kmsg."""
    kernel, device = socket.socketpair(type=socket.SOCK_SEQPACKET)
    device.setblocking(False)
    monkeypatch.setattr(KernelLog, "open", lambda: KernelLog(device.detach()))
    with kernel:
        yield kernel
