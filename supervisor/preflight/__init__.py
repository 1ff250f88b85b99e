"""The checks before a launch: which apply to a command, and which failures are sure to stop it."""
