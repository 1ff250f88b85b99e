"""Whether an engine that reports nothing of its work still has clients."""

from .processes import read_proc

ESTABLISHED = b"01"


def has_clients(port: int) -> bool:
    tables = (read_proc(f"/proc/net/{table}") or b"" for table in ("tcp", "tcp6"))
    rows = (line.split() for table in tables for line in table.splitlines()[1:])
    return any(row[3] == ESTABLISHED and row[1].endswith(b":%04X" % port) for row in rows)
