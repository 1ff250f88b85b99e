"""The `supervise` command."""
