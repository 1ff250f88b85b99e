"""Read-only looks at the machine."""
