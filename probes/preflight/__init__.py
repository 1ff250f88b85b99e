"""Checks made before a launch. They take plain values, change nothing, and may block on a dead mount."""
