"""A rank: loads its shard, then runs each batch of tokens that the core sends. The SDK's worked example.

The core sends every rank the same request and waits for every reply, so ranks meet in a collective only
while they work. Rank 0's reply is the one that counts.

    {"describe": true}                            what the core needs to know of the model
    {"tokens": [...], "sampling": {...} or null}  the next token; `sampling` begins a new sequence
"""

import argparse
import gc
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers
import zmq
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

from .. import hold, identify, phase, progress, ready, step
from .launch import rank_address
from .runner import Runner, Sampler

_MODEL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]
_TOKENS_PER_STEP = 256  # A long prompt must not look like a hang.
_WAKE_MILLISECONDS = 500


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", required=True)
    parser.add_argument("--no-compile", action="store_true")
    options = parser.parse_args()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    identify(role="worker", name=f"Worker_TP{rank}")

    folder = _download(options.model)  # The agent sees huggingface_hub's downloads by itself.
    with phase("config"):
        _check_parallel_size(transformers.AutoConfig.from_pretrained(folder).get_text_config(), size)
    hold()
    with phase("distributed_init"):
        device = _join_group()
    with phase("load"):
        runner = Runner(_load(folder, device, size), device)
        description = _describe(folder, runner) if rank == 0 else {}
    _prepare(runner, compile=not options.no_compile)
    gc.freeze()  # Else each full collection, and the exit, spends seconds on the libraries' objects.
    _serve(runner, rank, description)


def _download(model: str) -> str:
    if os.path.isdir(model):
        return model
    if model.startswith(("/", ".", "~")):
        raise FileNotFoundError(f"The model folder {model} does not exist")
    disable_progress_bars()  # The supervisor shows the progress, and the ranks' bars would garble its log.
    return str(snapshot_download(model, allow_patterns=_MODEL_FILES, ignore_patterns="*/*"))


def _check_parallel_size(config: Any, size: int) -> None:
    if int(os.environ.get("LOCAL_WORLD_SIZE", size)) != size:
        raise ValueError("The built-in engine runs on one node only")
    if torch.cuda.is_available() and size > (gpus := torch.cuda.device_count()):
        raise ValueError(f"World size ({size}) is larger than the number of available GPUs ({gpus})")
    if size > 1 and not config.base_model_tp_plan:
        raise ValueError(f"A {config.model_type} model does not support tensor parallelism: use --tp 1")
    for label, key in (("attention heads", "num_attention_heads"), ("KV heads", "num_key_value_heads")):
        if (heads := getattr(config, key, None)) and heads % size:
            raise ValueError(
                f"Total number of {label} ({heads}) must be divisible by tensor parallel size ({size})."
            )


def _join_group() -> Any:
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def _load(folder: str, device: Any, size: int) -> Any:
    def count_tensors(_bar: object, arguments: tuple[Any, ...], _options: object) -> Iterator[Any]:
        tensors = arguments[0]
        for done, tensor in enumerate(tensors, 1):
            yield tensor
            progress(done, len(tensors), "tensors")

    if size > 1:
        placement = {"distributed_config": transformers.distributed.DistributedConfig(tp_size=size)}
    else:
        placement = {"device_map": device}
    # On a GPU, transformers would else fetch kernels from the hub and run them, even for a model in a folder.
    options = {"dtype": "auto" if device.type == "cuda" else torch.float32, "use_kernels": False}
    previous = transformers.logging.set_tqdm_hook(count_tensors)
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **options, **placement)
    finally:
        transformers.logging.set_tqdm_hook(previous)


def _describe(folder: str, runner: Runner) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ends = runner.model.generation_config.eos_token_id
    return {
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "chat_template": tokenizer.chat_template if isinstance(tokenizer.chat_template, str) else None,
        "special_tokens": tokenizer.special_tokens_map,
        "end_tokens": [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id],
        "vocabulary_size": runner.model.config.get_text_config().vocab_size,
        "context_length": runner.context_length,
    }


def _prepare(runner: Runner, compile: bool) -> None:
    with phase("warmup"):
        runner.warm_up()
    if compile and (obstacle := runner.obstacle_to_compiling()):
        print(f"Running uncompiled: {obstacle}.", flush=True)
    elif compile:
        with phase("compile"):
            runner.compile()
    if runner.can_capture:
        with phase("graph_capture"):
            progress(0, 1, "graphs")
            runner.capture_graph()
            progress(1, 1, "graphs")


def _serve(runner: Runner, rank: int, description: dict[str, Any]) -> None:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.REP)
    socket.linger = 0
    socket.bind(rank_address(rank))
    sampler = Sampler()
    ready()
    while True:
        # A signal that lands just before the wait, or on another thread, is handled only when it returns.
        if not socket.poll(_WAKE_MILLISECONDS):
            continue
        request: Any = socket.recv_json()
        if "describe" in request:
            socket.send_json(description)
            continue
        if request["sampling"]:
            runner.reset()
            sampler = Sampler(**request["sampling"])
        tokens = request["tokens"]
        for start in range(0, len(tokens), _TOKENS_PER_STEP):
            with step():
                logits = runner.forward(tokens[start : start + _TOKENS_PER_STEP])
        socket.send_json({"token": sampler.choose(logits)} if rank == 0 else {})


if __name__ == "__main__":
    with torch.no_grad():
        main()
