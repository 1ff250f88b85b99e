"""The process that calls NVML.

It writes messages to standard output. Each line on standard input is a request number, which asks for a
thorough reading of every GPU now. Each GPU has a thread and so do events, so that a call that hangs on one
GPU hides neither the others nor the Xid that explains it.
"""

import ctypes
import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec
import pynvml

from .device import Gpu, error_text
from .messages import DriverProblem, Inventory, Message, XidReport

_INTERVAL = 1.0
_THOROUGH_EVERY = 5
_PR_SET_PDEATHSIG = 1
_XID = 0x8
_EVENTS = _XID | 0x2 | 0x4000 | 0x8000  # And double-bit ECC, GPU unavailable, recovery action.
_NO_INSTANCE = 0xFFFFFFFF
_TIMEOUT = 10
_DRIVER_PROBLEMS: dict[int, DriverProblem] = {9: "absent", 12: "absent", 18: "mismatch"}

_output = threading.Lock()


def main(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        return
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        _send(Inventory(problem=_DRIVER_PROBLEMS.get(error.value, "error"), error=error_text(error)))
        return
    # CUDA does not count a GPU that this process may not open.
    _Monitor([gpu for gpu in map(Gpu, range(count)) if not gpu.forbidden]).run()


class _Monitor:
    def __init__(self, gpus: list[Gpu]) -> None:
        self._gpus = gpus
        self._wake = [threading.Event() for _ in gpus]
        self._request = 0

    def run(self) -> None:
        events = self._register()
        _send(Inventory(devices=tuple(gpu.device for gpu in self._gpus), driver=_driver_version()))
        if events is not None:
            _start(self._relay, events)
        for gpu, wake in zip(self._gpus, self._wake, strict=True):
            _start(self._poll, gpu, wake)
        for line in sys.stdin:
            self._request = int(line)
            self._read_now()
        os._exit(0)

    def _read_now(self) -> None:
        for wake in self._wake:
            wake.set()

    def _poll(self, gpu: Gpu, wake: threading.Event) -> None:
        asked = False
        for turn in itertools.count():
            _send(gpu.read(self._request, thorough=asked or turn % _THOROUGH_EVERY == 0))
            if asked := wake.wait(_INTERVAL):
                wake.clear()

    def _register(self) -> Any:
        try:
            events = pynvml.nvmlEventSetCreate()
        except pynvml.NVMLError:
            return None
        for gpu in self._gpus:
            # With one unsupported bit in the mask, nothing would be registered.
            if mask := (gpu.ask("nvmlDeviceGetSupportedEventTypes") or 0) & _EVENTS:
                gpu.ask("nvmlDeviceRegisterEvents", mask, events)
        return events

    def _relay(self, events: Any) -> None:
        uuids = {_address(gpu.handle): gpu.device.uuid for gpu in self._gpus if gpu.handle is not None}
        while True:
            try:
                event = pynvml.nvmlEventSetWait_v2(events, 5000)
            except pynvml.NVMLError as error:
                # Such an error does not say which GPU it is about; the readings will.
                time.sleep(0.01 if error.value == _TIMEOUT else _INTERVAL)
                continue
            if event.eventType & _XID and (uuid := uuids.get(_address(event.device))):
                instance = None if event.gpuInstanceId == _NO_INSTANCE else event.gpuInstanceId
                _send(XidReport(uuid, event.eventData, instance))
            self._read_now()


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _driver_version() -> str | None:
    try:
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None


def _start(function: Callable[..., None], *arguments: Any) -> None:
    def run() -> None:
        try:
            function(*arguments)
        finally:  # Half a monitor is worse than a fresh one.
            os._exit(1)

    threading.Thread(target=run, daemon=True).start()


def _send(message: Message) -> None:
    with _output:
        sys.stdout.buffer.write(msgspec.json.encode(message) + b"\n")
        sys.stdout.buffer.flush()
