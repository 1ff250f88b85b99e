"""What a known engine's command line says about how it will run."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class EngineCommand:
    engine: str
    serves: bool = False
    model: str | None = None
    host: str | None = None
    port: int | None = None
    unix_socket: str | None = None
    # None where this node has no HTTP server.
    ready_url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    tensor_parallel: int = 1
    # Model ranks over all replicas and nodes, and on this node; None where the command does not settle it.
    ranks: int | None = None
    local_ranks: int | None = None
    starts_own_workers: bool = False
    # Told to cope with the loss of a rank by itself: elastic scaling, its own fault tolerance.
    manages_own_ranks: bool = False
    nnodes: int = 1
    node_rank: int = 0
    master_host: str | None = None
    # Options as given, by canonical long name without the dashes in front; secrets are left out.
    flags: dict[str, str] = field(default_factory=dict)
