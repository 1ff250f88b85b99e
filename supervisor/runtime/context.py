"""What all attempts of one run share."""

from dataclasses import dataclass

from ..core.catalogue import Catalogue
from ..core.masking import Masker
from ..settings import Settings
from ..store.disk import Disk
from ..store.output_log import OutputLog
from ..store.run_store import RunStore
from .outlet import Outlet
from .plan import Plan


@dataclass(frozen=True)
class Context:
    settings: Settings
    plan: Plan
    catalogue: Catalogue
    masker: Masker
    disk: Disk
    store: RunStore
    output_log: OutputLog
    outlets: tuple[Outlet, Outlet]
