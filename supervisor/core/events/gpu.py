"""Defines what is observed of the GPUs. A GPU is known by its node and UUID."""

from typing import Literal

from msgspec import Struct

from .base import Event, Retention
from .nccl import NcclStatus

Condition = Literal[
    "lost",
    "reset-required",
    "recovery-action",
    "ecc",
    "ecc-shared",
    "ecc-contained",
    "ecc-repeated",
    "remap-failed",
    "remap-pending",
    "link-down",
    "slowdown",
    "vm-fault",
    "reset",
]


class GpuIdentity(Struct, frozen=True, omit_defaults=True):
    uuid: str
    index: int
    name: str | None = None
    # The UUIDs of its MIG instances, each with its instance id.
    instances: dict[str, int | None] = {}


class GpuSlot(Struct, frozen=True, omit_defaults=True):
    """What one CUDA device number stands for."""

    uuid: str
    instance: int | None = None


class GpusFound(Event, frozen=True, tag="GpusFound"):
    """`chosen`: CUDA_VISIBLE_DEVICES is set. `ordered`: `visible` is known to be in CUDA's order."""

    gpus: tuple[GpuIdentity, ...]
    visible: tuple[GpuSlot, ...]
    chosen: bool = False
    ordered: bool = True
    vendor: Literal["nvidia", "amd"] = "nvidia"
    driver: str | None = None
    # Other engines' GPUs. One that we held open could not be reset.
    unwatched: tuple[str, ...] = ()


class GpuSample(Event, frozen=True, tag="GpuSample"):
    """Routine. `checked`: the driver answered at least one question about health, and erred on none."""

    retention = Retention.NONE

    uuid: str
    free: int | None = None
    total: int | None = None
    checked: bool = True
    slowed: bool = False


class GpuUnobserved(Event, frozen=True, tag="GpuUnobserved"):
    """The driver hangs or errs, for one GPU or for all."""

    reason: str
    uuid: str | None = None


class GpuXid(Event, frozen=True, tag="GpuXid"):
    """Only the kernel's log gives `text`. `foreign`: it is another program's own fault, on a shared GPU."""

    uuid: str
    xid: int
    text: str | None = None
    instance: int | None = None
    foreign: bool = False


class SwitchFault(Event, frozen=True, tag="SwitchFault"):
    """An NVSwitch's SXid, from the kernel's log. It does not say which GPUs it affects."""

    sxid: int
    text: str


class GpuCondition(Event, frozen=True, tag="GpuCondition"):
    """`value` is the recovery action, the count of new ECC errors or the link's number."""

    uuid: str
    condition: Condition
    value: int | None = None
    detail: str | None = None
    before_launch: bool = False


class GpuUsed(Event, frozen=True, tag="GpuUsed"):
    """The driver lists one of our processes on this GPU."""

    uuid: str
    pid: int


class GpuMemoryGrew(Event, frozen=True, tag="GpuMemoryGrew"):
    """Our share of this GPU's memory has reached a new height."""

    uuid: str


class Holder(Struct, frozen=True):
    """`ours` is None where the driver's pid cannot be matched with those that we see."""

    pid: int
    name: str | None
    memory: int | None
    ours: bool | None


class GpuHolders(Event, frozen=True, tag="GpuHolders"):
    """Who held the memory at the first sign of a failure, largest first."""

    uuid: str
    free: int | None = None
    total: int | None = None
    holders: tuple[Holder, ...] = ()


class GpuLoad(Event, frozen=True, tag="GpuLoad"):
    """The last few seconds' utilisation, in per cent, at the first sign of a failure."""

    uuid: str
    utilisation: tuple[int, ...]
    watts: int | None = None


GpuEvent = (
    GpusFound
    | GpuSample
    | GpuUnobserved
    | GpuXid
    | GpuCondition
    | GpuUsed
    | GpuMemoryGrew
    | GpuHolders
    | NcclStatus
    | GpuLoad
    | SwitchFault
)
