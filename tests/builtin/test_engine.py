"""The engine's own behaviour, with no supervisor: real ranks on Gloo, and the `openai` client."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from engine_adapter.builtin.launch import commands
from engine_supervisor.core.stack_groups import odd_one_out, waiting_in
from engine_supervisor.runtime.stack_taker import rank_stack
from probes.engine_http import Endpoint
from probes.stacks import take_stacks

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, on completions

PATIENCE = 300
PROMPTS = ["x", "Once upon a time", "long " * 70]


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Engine:
    def __init__(self, stack, folder, model, size, **variables):
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
            self.port, master_port = one.getsockname()[1], two.getsockname()[1]
        self.model, self.log = model, folder / "log"
        env = {**os.environ, **variables, "WORLD_SIZE": str(size), "MASTER_PORT": str(master_port)}
        env.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
        env.update(OMP_NUM_THREADS="1", TORCH_LOGS="recompiles")
        output = stack.enter_context(self.log.open("a"))

        def start(command, **more):
            child = subprocess.Popen(
                command, env={**env, **more}, stdout=output, stderr=output, start_new_session=True
            )
            stack.callback(lambda: child.poll() is None and (os.killpg(child.pid, 9), child.wait()))
            return child

        rank, core = commands(model, self.port, compile=True)
        self.core = start(core)
        self.ranks = [start(rank, RANK=str(index), LOCAL_RANK=str(index)) for index in range(size)]
        self.client = stack.enter_context(
            openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key="none", max_retries=0)
        )
        self.endpoint = Endpoint(f"http://127.0.0.1:{self.port}/health")

        def answers():
            assert all(each.poll() is None for each in [self.core, *self.ranks]), self.log.read_text()
            return self.endpoint.answers(5).outcome == "ok"

        wait_for(answers)

    def complete(self, prompt="Once upon a time", **options):
        options = {"temperature": 0, "max_tokens": 40, **options}
        return self.client.completions.create(model=self.model, prompt=prompt, **options)

    def text(self, *prompt, **options):
        return self.complete(*prompt, **options).choices[0].text

    def send(self, body, path="/v1/completions"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body))
        return contextlib.closing(connection)


@pytest.fixture(scope="module")
def engine(tiny_model, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Engine(stack, tmp_path_factory.mktemp("engine"), tiny_model, 2)


@pytest.fixture(scope="module")
def lone_engine(tiny_model, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Engine(stack, tmp_path_factory.mktemp("engine"), tiny_model, 1, CXX="/no/compiler")


def test_greedy_text_is_the_same_sharded_and_compiled_as_whole_and_eager(engine, lone_engine):
    texts = [engine.text(prompt) for prompt in PROMPTS]
    assert texts == [lone_engine.text(prompt) for prompt in PROMPTS]
    assert len(set(texts)) == len(PROMPTS)
    assert "Running uncompiled: there is no C++ compiler" in lone_engine.log.read_text()


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_requests_cause_no_recompile(engine):
    for prompt in PROMPTS:
        engine.complete(prompt)
    for rank in engine.ranks:
        assert any("torchinductor" in mapped.path for mapped in psutil.Process(rank.pid).memory_maps())
    assert "Recompiling" not in engine.log.read_text()


def test_models_usage_and_the_probe(engine):
    assert [model.id for model in engine.client.models.list()] == [engine.model]
    completion = engine.complete("abc", max_tokens=5)
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (3, 5)
    assert completion.choices[0].finish_reason == "length"
    assert engine.endpoint.generate(PATIENCE).outcome == "ok"


def test_the_context_can_be_filled(engine):
    assert engine.complete([7] * 509, max_tokens=3).usage.total_tokens == 512


def test_a_stream_gives_the_same_text_and_never_leaks_a_stop_string(engine):
    whole = engine.text()
    stop = whole[20:23]
    for options, text, reason in [({}, whole, "length"), ({"stop": [stop]}, whole.split(stop)[0], "stop")]:
        *chunks, last = engine.complete(stream=True, stream_options={"include_usage": True}, **options)
        assert "".join(chunk.choices[0].text for chunk in chunks) == engine.text(**options) == text
        assert len(chunks) > 2
        assert chunks[-1].choices[0].finish_reason == reason
        assert last.usage == engine.complete(**options).usage


def test_sampling_follows_the_seed(engine):
    first, again, other = (engine.text(temperature=1, seed=seed) for seed in (-(2**63), -(2**63), 2**63 - 1))
    assert first == again != other
    assert engine.text(temperature=2, top_p=1e-300) == engine.text(temperature=1e-300) == engine.text()


def test_chat_uses_the_models_template(engine):
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    options = {"model": engine.model, "messages": messages, "temperature": 0, "max_tokens": 40}
    expected = engine.text("user: Hi<end>assistant:")
    assert engine.client.chat.completions.create(**options).choices[0].message.content == expected
    chunks = engine.client.chat.completions.create(stream=True, **options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected


def test_requests_at_once_do_not_mix(engine):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(engine.text, PROMPTS)) == [engine.text(prompt) for prompt in PROMPTS]


BAD_FIELDS = {
    "model": ["other", 1],
    "prompt": ["", None, [], [""], [257], [-1], [2**70], [True], ["a", "b"], [[1]], "x" * 512, "\ud800"],
    "max_tokens": [0, -1, 512, 10**30, 1.5, "1"],
    "temperature": [-1, 3, "hot", float("nan"), float("inf")],
    "top_p": [0, 2],
    "seed": [2**64, 0.5],
    "stop": ["", [""], [1], ["x"] * 99],
    "stream": ["yes"],
    "n": [2],
    "logprobs": [5],
}
BAD_BODIES = [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"x":' + b"[" * 100_000, b" " * (2**20 + 1)]
BAD_MESSAGES = [[], "Hi", [{"role": "user"}], [{"role": "tool", "content": "x"}]]


def test_every_bad_request_gets_a_400_and_harms_no_rank(engine):
    before = engine.text()
    bodies = [{"prompt": "x", field: value} for field, values in BAD_FIELDS.items() for value in values]
    requests = [(body, "/v1/completions") for body in bodies + BAD_BODIES]
    requests += [({"messages": messages}, "/v1/chat/completions") for messages in BAD_MESSAGES]
    for request in requests:
        with engine.send(*request) as connection:
            response = connection.getresponse()
            assert response.status == 400, str(request)[:200]
            assert json.load(response)["error"]["message"]
    assert engine.text() == before
    assert "Traceback" not in engine.log.read_text()


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_leave_harm_nothing(engine, stream):
    before = engine.text()
    for _ in range(5):
        with engine.send(
            {"prompt": "x", "max_tokens": 500, "temperature": 0, "stream": stream}
        ) as connection:
            if stream:
                assert connection.getresponse().read(5) == b"data:"
    assert engine.text() == before
    assert "Traceback" not in engine.log.read_text()


@pytest.mark.skipif(os.geteuid() != 0, reason="py-spy needs root to read a process that has no agent")
def test_stacks_show_idle_ranks_on_a_queue_and_the_peer_of_a_stopped_rank_in_a_collective(engine):
    def stacks():
        return [rank_stack(take_stacks(rank.pid, timeout=PATIENCE), name="rank") for rank in engine.ranks]

    wait_for(lambda: [(stack.state, waiting_in(stack)) for stack in stacks()] == [("S", "queue")] * 2)
    engine.ranks[1].send_signal(signal.SIGSTOP)
    with engine.send({"prompt": "abc"}) as connection:
        try:
            wait_for(lambda: waiting_in(stacks()[0]) == "collective")
            assert odd_one_out(stacks()).pid == engine.ranks[1].pid
        finally:
            engine.ranks[1].send_signal(signal.SIGCONT)
        assert connection.getresponse().status == 200


def test_the_core_imports_no_torch():
    check = "import sys, engine_adapter.builtin.core; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


def test_the_core_exits_quietly_on_sigterm_with_a_request_in_flight(tiny_model, tmp_path):
    with contextlib.ExitStack() as stack:
        engine = Engine(stack, tmp_path, tiny_model, 1, CXX="/no/compiler")
        engine.ranks[0].send_signal(signal.SIGSTOP)
        with engine.send({"prompt": "x", "stream": True}) as connection:
            response = connection.getresponse()
            assert response.status == 200
            before = engine.log.read_text()
            engine.core.terminate()
            assert engine.core.wait(PATIENCE) == 0
        assert engine.log.read_text() == before
