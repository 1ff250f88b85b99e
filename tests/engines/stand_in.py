"""A light engine on the SDK, with no torch, that starts in a fraction of a second.

    stand_in.py                     one rank, for `--tp N`
    stand_in.py serve PORT RANKS    an HTTP server whose child starts the ranks. As with vLLM, each parent
                                    answers a child's death by killing the rest and exiting with status 0.

Fault points are RANK.load, RANK.step, RANK.idle, core.start, server.start and server.request.
"""

import http.server
import json
import multiprocessing
import multiprocessing.connection
import os
import sys
import threading
import time

from faults import point

import engine_adapter as sdk


def introduce(parent, **identity):
    """A parent is not ready until its child has said who it is."""
    sdk.identify(**identity)
    if parent:
        os.write(parent, b".")


def start(target, *arguments):
    heard, tell = os.pipe()
    child = multiprocessing.Process(target=target, args=(*arguments, tell))
    child.start()
    os.close(tell)
    os.read(heard, 1)
    return child


def rank_main(rank, parent=None):
    if parent:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    introduce(parent, role="worker")
    with sdk.phase("load"):
        sdk.progress(1, 3, "shards")
        point(rank, "load")
        sdk.progress(3, 3, "shards")
    sdk.ready()
    while True:
        with sdk.step():
            point(rank, "step")
        point(rank, "idle")
        time.sleep(float(os.environ.get("STAND_IN_PAUSE", 0.02)))


def follow(children):
    multiprocessing.connection.wait([child.sentinel for child in children])
    for child in children:
        child.kill()
        child.join()
    print("A child died unexpectedly, shutting down.", file=sys.stderr)
    os._exit(0)


def core_main(ranks, parent):
    introduce(parent, role="core")
    point("core", "start")
    workers = [start(rank_main, rank) for rank in range(ranks)]
    sdk.ready()
    follow(workers)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"data": [{"id": "stand-in"}]})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        with sdk.step():
            point("server", "request")
            self.answer({"choices": [{"text": "x"}], "usage": {"completion_tokens": 1}})

    def answer(self, document):
        body = json.dumps(document).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *details):
        pass


def serve(port, ranks):
    sdk.identify(role="frontend", name="Server")
    point("server", "start")
    core = start(core_main, ranks)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sdk.ready()
    follow([core])


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve(int(sys.argv[2]), int(sys.argv[3]))
    else:
        rank_main(int(os.environ["RANK"]))
