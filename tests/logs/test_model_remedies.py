"""Remedies that say which part of a model or a server to look at. The logs are model-written."""

import pytest

from .short_logs import PREFILL, SGLANG_UP, UNANSWERED, core_fails
from .writing import explain

LOADING = "vllm/model_executor/models/heron.py:load_weights"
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
    ],
)
def test_the_remedy_names_the_part(log, advice):
    assert advice in explain(log).remedy
