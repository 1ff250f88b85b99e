"""The daemon and its command line. Nothing here is a public Python interface."""
