"""Arguments of `supervise run` that these tests share."""

from ..harness import STAND_IN, free_port


def serving(ranks=2, port=None):
    """The stand-in as a server, whose ranks are its grandchildren."""
    port = port or free_port()
    return "--ready-url", f"http://127.0.0.1:{port}/health", "--", *STAND_IN, "serve", port, ranks


def shell(script):
    return "sh", "-c", script
