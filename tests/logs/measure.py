"""Measures the log reader on a busy server's log: python -m tests.logs.measure [MEGABYTES]."""

import itertools
import os
import random
import subprocess
import sys
import time

from engine_supervisor.logs import LogScanner

from . import vllm_log as v
from .writing import CATALOGUE, traceback, vllm

LINES_PER_SECOND = 50_000
LINES_PER_READ = 150


def busy_server():
    chance = random.Random(0)
    for number in itertools.count():
        client = f"192.0.2.{chance.randrange(255)}:{chance.randrange(60000)}"
        yield v.api(f'INFO:     {client} - "POST /v1/chat/completions HTTP/1.1" 200 OK')
        yield vllm(v.API, "INFO", f"Added request chatcmpl-{chance.getrandbits(128):x}.")
        if number % 20 == 0:
            yield v.stats(chance.randrange(999) + 0.5, chance.randrange(999) + 0.5, chance.randrange(30))
        if number % 500 == 0:
            error = traceback(f"ValueError: {number} tokens are too many", *["vllm/serving.py:check"] * 8)
            yield vllm(v.API, "ERROR", f"Error in preprocessing prompt inputs\n{error}")


def measure_explain(megabytes):
    command = [sys.executable, "-m", "engine_supervisor", "explain", "-"]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    written, records = child.stdin.write(v.SERVING), busy_server()
    while written < megabytes * 1e6:
        written += child.stdin.write(next(records))
    child.stdin.write(v.worker_fails(v.TP1, v.OOM) + v.CANCELLED)
    child.stdin.close()
    print(child.stdout.read().partition("\n")[0])
    usage = os.wait4(child.pid, 0)[2]
    seconds = usage.ru_utime + usage.ru_stime
    print(f"explain, {megabytes} MB: {seconds:.1f} s of CPU, {usage.ru_maxrss >> 10} MiB")


def measure_scanner(seconds=20):
    now = spent = 0.0
    scanner, records = LogScanner(CATALOGUE, clock=lambda: now), busy_server()
    while now < seconds:
        data = "".join(itertools.islice(records, LINES_PER_READ)).encode()
        now += data.count(b"\n") / LINES_PER_SECOND
        before = time.process_time()
        scanner.feed(data)
        spent += time.process_time() - before
    print(f"live, {LINES_PER_SECOND} lines a second: {spent / now:.0%} of a core")


if __name__ == "__main__":
    measure_explain(int(sys.argv[1]) if sys.argv[1:] else 100)
    measure_scanner()
