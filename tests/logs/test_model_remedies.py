"""Remedies that say which part of a model or a server to look at. The logs are model-written."""

import pytest

from .short_logs import PREFILL, SGLANG_UP, UNANSWERED, core_fails, remedy, scheduler_fails, script_fails
from .writing import BECAUSE, explain, traceback

LOADING = "vllm/model_executor/models/heron.py:load_weights"
BUILDING = ("vllm/v1/worker/gpu_model_runner.py:load_model", "vllm/model_executor/models/heron.py:__init__")
LLAMA = "main: loading model\n"


def no_parameter(wanted, present):
    words = f"There is no module or parameter named 'mlp.{wanted}' in Heron. The available parameters"
    return core_fails(f"ValueError: {words} belonging to mlp are: {{'mlp.{present}'}}", LOADING)


def no_gguf(name):
    return f"{LLAMA}gguf_init_from_file: failed to open GGUF file '/m/{name}' (No such file or directory)\n"


@pytest.mark.parametrize(
    ("log", "advice"),
    [
        (no_parameter("weight", "qweight"), "quantization_config"),
        (no_parameter("bias", "qweight"), "Use a checkpoint made for this engine"),
        (
            core_fails("AssertionError: assert rows == self.org_vocab_size", LOADING),
            "vocab_size in config.json",
        ),
        (no_gguf("heron-00012-of-00020.gguf"), "Part 12 of this model"),
        (no_gguf("heron-00001-of-00020.gguf"), "Fix the model's name"),
        (SGLANG_UP + (PREFILL + UNANSWERED) * 3, "stacks of the detokenizer"),
        (core_fails("ValueError: Only plain positions are supported", *BUILDING), "supports this variant"),
        (
            core_fails("ValueError: Only 8 is supported", "vllm/model_executor/models/config.py:verify"),
            "Change the setting that the error names",
        ),
        (core_fails("ValueError: Odd model in /m. Should have a `model_type` key"), "not its parent"),
        (
            scheduler_fails(
                "ValueError: LayeredModelLoader requires a method that is not supported",
                "sglang/srt/server_args.py:check",
                serving=False,
            ),
            "drop --load-format",
        ),
        (
            scheduler_fails(
                "ValueError: Target model's context_length is greater than the derived context_length (20)."
            ),
            "Lower --context-length to 20, or let the draft",
        ),
        (
            core_fails("RuntimeError: numa_migrate_pages failed. errno: 1", "torch/_ops.py:__call__"),
            "SYS_NICE",
        ),
        (SGLANG_UP + script_fails("OSError: [Errno 28] No space left on device"), "Its script was writing"),
        (script_fails("RuntimeError: DataLoader worker (pid 7) is killed by signal: Hangup."), "tmux"),
        (
            script_fails("ValueError: Default process group has not been initialized"),
            "before init_process_group",
        ),
        (script_fails("IndentationError: unexpected indent"), "no valid Python"),
        (
            traceback(
                "IndexError: 1", "bin/vllm:<module>", "site-packages/vllm/v1/spec_decode/a.py:<module>"
            ),
            "in vLLM itself",
        ),
        (core_fails("RuntimeError: LoRA is not enabled."), "without --enable-lora"),
        (
            core_fails(
                "AttributeError: 'Runner' object has no attribute 'lora_manager'", "vllm/a.py:add_lora"
            ),
            "without --enable-lora",
        ),
        (core_fails("KeyError: '[CALL]'", "vllm/tool_parsers/heron.py:__init__"), "--tool-call-parser"),
        (core_fails("IndexError: 9", "vllm/distributed/eplb/eplb_state.py:step"), "without --enable-eplb"),
        (core_fails("IndexError: 9", "vllm/compilation/passes/fusion/a.py:__call__"), "pass_config"),
        (scheduler_fails("KeyError: 1", "sglang/srt/function_call/heron.py:parse"), "--tool-call-parser"),
        (
            scheduler_fails("KeyError: 1", "sglang/srt/eplb/eplb_manager.py:rebalance"),
            "without --enable-eplb",
        ),
        (scheduler_fails("KeyError: 1", "sglang/a.py:_all_reduce_out_place"), "disable-custom-all-reduce"),
    ],
)
def test_the_remedy_names_the_part(log, advice):
    assert advice in explain(log).remedy


@pytest.mark.parametrize(
    ("raised_in", "compiler"), [("vllm/distributed/a.py:reduce", False), ("torch/_subclasses/a.py:f", True)]
)
def test_compiled_code_is_not_blamed_for_an_operator_written_in_python(raised_in, compiler):
    places = ("torch/_inductor/utils.py:run", "torch/_ops.py:__call__", raised_in)
    assert ("torch.compile" in remedy("AssertionError: odd", *places)) == compiler


@pytest.mark.parametrize("client", ["httpx", "httpx2"])
def test_the_reason_that_the_hub_was_not_reached_fits_the_remedy(client):
    reason = f"{client}.ConnectError: [SSL] certificate verify failed: self-signed certificate\n"
    wrapper = traceback("OSError: We couldn't connect to 'https://example.com'", "job.py:<module>")
    assert "SSL_CERT_FILE" in explain(reason + BECAUSE + wrapper).remedy


@pytest.mark.parametrize("client", ["httpx", "httpx2"])
def test_a_refused_connection_is_a_failed_download_only_in_the_hubs_client(client):
    refused = f"{client}.ConnectError: [Errno 111] Connection refused"
    assert (
        explain(traceback(refused, "job.py:<module>", "huggingface_hub/a.py:f")).cause == "download-network"
    )
    assert explain(traceback(refused, "job.py:<module>", "openai/a.py:f")).cause == "service-unreachable"
