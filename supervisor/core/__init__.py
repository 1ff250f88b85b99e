"""Pure functions of events and a given time: no I/O and no clock."""
