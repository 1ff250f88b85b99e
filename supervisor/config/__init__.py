"""Turns flags, SUPERVISE_* variables and a TOML file into checked Settings."""
