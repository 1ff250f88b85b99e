"""Whether an engine that reports nothing of its work still has clients."""

from urllib.parse import urlsplit

from probes.processes import read_proc

from .node import Node
from .threads import in_thread

ESTABLISHED = b"01"


def _has_clients(port: int) -> bool:
    tables = (read_proc(f"/proc/net/{table}") or b"" for table in ("tcp", "tcp6"))
    rows = (line.split() for table in tables for line in table.splitlines()[1:])
    return any(row[3] == ESTABLISHED and row[1].endswith(b":%04X" % port) for row in rows)


async def has_open_connections(node: Node) -> bool:
    endpoint = node.endpoint()
    if endpoint is None or endpoint.unix_socket:
        return False
    url = urlsplit(endpoint.url)
    return await in_thread(_has_clients, url.port or (443 if url.scheme == "https" else 80))
