"""Remedies for a GPU's memory and kernels, live and from a log. The logs are model-written."""

import pytest

from engine_supervisor.notify.report import render
from tests.core.blame.test_both_ways import both_ways

from . import vllm_log as v
from .short_logs import SGLANG_UP, core_fails, scheduler_fails, script_fails
from .writing import BECAUSE, explain, traceback, vllm

SHARE, BYTES = "--gpu-memory-utilization", "--kv-cache-memory-bytes"
OOM = "torch.OutOfMemoryError: CUDA out of memory."
PROFILING = ("vllm/worker.py:determine_available_memory", "vllm/runner.py:profile_run")
ALLOCATING = ("vllm/runner.py:initialize_kv_cache", "vllm/runner.py:_allocate_kv_cache_tensors")
SAMPLING = "vllm/runner.py:_dummy_sampler_run"
MODEL = "vllm/model_executor/models/heron.py:forward"


def given(**settings):
    return vllm("APIServer pid=1", "INFO", f"non-default args: {settings}")


@pytest.mark.parametrize(
    "place",
    [
        ALLOCATING[-1],
        "vllm/runner.py:capture_model",
        "vllm/worker.py:compile_or_warm_up_model",
        "vllm/core.py:run_busy_loop",
        "vllm/worker.py:wake_up",
        "vllm/a.py:f",
    ],
)
def test_the_setting_that_sizes_the_cache_is_the_one_to_lower(place):
    failure = core_fails(OOM, place)
    by_bytes = explain(given(gpu_memory_utilization=0.5, kv_cache_memory_bytes=4096) + failure).remedy
    by_share = explain(given(gpu_memory_utilization=0.5) + failure).remedy
    assert (f"{BYTES} (now 4096)" in by_bytes, SHARE in by_bytes) == (True, False)
    assert (f"{SHARE} (now 0.5)" in by_share, BYTES in by_share) == (True, False)


def test_the_share_must_still_be_free_at_the_start():
    error = (
        "ValueError: Free memory on device (20.0/80.0 GiB) on startup is less than desired GPU memory "
        "utilization (0.9, 72.0 GiB)."
    )
    assert f"LOWER {SHARE}" in explain(given(kv_cache_memory_bytes=4096) + core_fails(error)).remedy


def test_a_cache_that_does_not_fit_is_not_mended_by_a_shorter_context():
    for verdict in both_ways(OOM, *ALLOCATING):
        assert "--max-model-len" not in verdict.remedy
    assert explain(core_fails(OOM, *ALLOCATING)).remedy == f"The KV cache itself does not fit: lower {SHARE}."


@pytest.mark.parametrize(
    "failure",
    [
        core_fails(OOM, *PROFILING, SAMPLING, "vllm/logits.py:forward"),
        core_fails("RuntimeError: CUDA out of memory occurred when warming up sampler with 9", *PROFILING),
    ],
    ids=["frames", "words"],
)
def test_the_samplers_trial_needs_fewer_sequences(failure):
    verdict = explain(given(max_num_seqs=900) + failure)
    assert verdict.phase == "profile"
    assert verdict.remedy.endswith("lower --max-num-seqs (now 900).")


def test_a_smaller_cache_also_helps_the_samplers_trial_once_there_is_a_cache():
    assert SHARE in explain(core_fails(OOM, "vllm/worker.py:compile_or_warm_up_model", SAMPLING)).remedy


@pytest.mark.parametrize("share", [0.3, 0.98])
def test_no_room_for_the_cache_may_be_a_neighbours_doing(share):
    failure = core_fails("ValueError: No available memory for the cache blocks.")
    remedy = explain(given(gpu_memory_utilization=share) + failure).remedy
    assert remedy.startswith("If the weights")
    assert "another process" in remedy


def capped(asked, free, cap="6.00 GiB allowed; "):
    return (
        f"{OOM} Tried to allocate {asked}. GPU 0 has a total capacity of 40.00 GiB of which {free} is free. "
        f"Including non-PyTorch memory, this process has 5.90 GiB memory in use. {cap}Of the allocated memory"
    )


@pytest.mark.parametrize("fails", [core_fails, scheduler_fails, script_fails])
@pytest.mark.parametrize("asked", ["2.00 GiB", "512.00 MiB"])
def test_a_cap_on_the_process_is_named(fails, asked):
    remedy = explain(fails(capped(asked, "33.00 GiB"))).remedy
    assert remedy.startswith("torch allows this process only 6.00 GiB, though 33.00 GiB of the GPU is free")


@pytest.mark.parametrize(
    "error",
    [capped("35.00 GiB", "33.00 GiB"), capped("1.00 GiB", "2.00 GiB"), capped("2.00 GiB", "33.00 GiB", "")],
    ids=["too-large-anyway", "only-headroom", "no-cap"],
)
def test_a_cap_is_not_named_if_lifting_it_would_not_help(error):
    assert "torch allows" not in explain(core_fails(error)).remedy


@pytest.mark.parametrize("layer", ["model_executor/layers/attention/attention.py", "attention/layer.py"])
def test_the_attention_layer_is_not_the_models_code(layer):
    failure = core_fails("AssertionError", MODEL, f"vllm/{layer}:forward")
    remedy = explain(given(kv_cache_dtype="fp8_e5m2") + failure).remedy
    assert remedy.startswith("It was raised in vLLM's attention layer.")
    assert "--kv-cache-dtype (now fp8_e5m2)" in remedy
    assert "--kv-cache-dtype" not in explain(given(kv_cache_dtype="auto") + failure).remedy


def test_an_error_in_a_kernels_source_is_not_mended_by_clearing_a_cache():
    reason = traceback("ValueError: the block is odd", "triton/language/semantic.py:arange")
    error = "triton.compiler.errors.CompilationError: at 2:8:\ndef add(x):\n    ^\nthe block is odd"
    failure = script_fails(error, "triton/compiler/compiler.py:make_ir")
    for log in (failure, reason + BECAUSE + failure):
        remedy = explain(log).remedy
        assert "kernel's source" in remedy
        assert "~/.triton" not in remedy


LOADING_A_KERNEL = ("transformers/modeling_utils.py:from_pretrained", "site-packages/kernels/load.py:get")


@pytest.mark.parametrize(
    "log",
    [
        script_fails("ValueError: Version 1 of 'a/b' is not available in the local cache", *LOADING_A_KERNEL),
        traceback("LocalEntryNotFoundError: outgoing traffic has been disabled", "huggingface_hub/a.py:f")
        + BECAUSE
        + script_fails("FileNotFoundError: Cannot find a local snapshot for a/b", *LOADING_A_KERNEL),
    ],
    ids=["version", "snapshot"],
)
def test_a_kernel_from_the_hub_can_be_fetched_or_done_without(log):
    remedy = explain(log).remedy
    assert "once online" in remedy
    assert "USE_HUB_KERNELS=0" in remedy


def test_an_engines_own_kernels_are_not_the_hubs():
    assert "USE_HUB" not in explain(core_fails("KeyError: 1", "site-packages/vllm/kernels/a.py:f")).remedy


STOCK_LINES = (
    "\nSearch for `cudaErrorOdd' in https://example.com/errors.html for more information."
    "\nCUDA kernel errors might be asynchronously reported at some other API call."
    "\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1"
    "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
)


def test_a_live_verdict_shows_the_kernels_assertion_and_not_torchs_stock_lines():
    error = "torch.AcceleratorError: CUDA error: device-side assert triggered"
    kernel = "gather.cu:15: pick: block: [0,0,0], thread: [0,0,0] Assertion `row < rows` failed.\n"
    live, logged = both_ways(error + STOCK_LINES, before=kernel)
    assert live.error == logged.error == f"{error} … Assertion `row < rows` failed"
    assert "Assertion `row < rows` failed" in render(live)
    assert STOCK_LINES in live.traceback


def test_a_live_verdict_keeps_the_other_lines_of_a_gpus_error():
    error = "torch.AcceleratorError: CUDA error: an illegal memory access was encountered"
    live, _ = both_ways(f"{error}{STOCK_LINES}It was in layer 3.")
    assert live.error == f"{error}\nIt was in layer 3."


def test_graphs_that_are_tried_before_the_cache_is_sized_need_no_smaller_cache():
    remedy = explain(core_fails(OOM, PROFILING[0], "vllm/runner.py:profile_cudagraph_memory")).remedy
    assert ("--max-num-seqs" in remedy, SHARE in remedy) == (True, False)


def test_more_places_to_fill_than_values_point_at_a_requests_media():
    said = "Index.cu:4: check: block: [0,0,0], thread: [0,0,0] Assertion `totalElements <= srcSize` failed.\n"
    error = "RuntimeError: CUDA error: device-side assert triggered"
    assert "more placeholders" in explain(v.SERVING + said + v.worker_fails(v.TP1, error)).remedy


def test_an_assertion_of_an_amd_kernel_beats_the_abort_that_follows():
    asserted = "hip/Index.hip:9: operator(): Device-side assertion `index < size' failed.\n"
    aborted = "Queue 0x7f00 aborting with error : HSA_STATUS_ERROR_EXCEPTION: An HSAIL operation failed.\n"
    assert explain(asserted + aborted).cause == "cuda-device-assert"


@pytest.mark.parametrize("engine_log", ["", v.SERVING, SGLANG_UP])
@pytest.mark.parametrize("place", ["torch/_tensor.py:backward", "torch/optim/adam.py:step"])
def test_a_trainer_that_runs_out_of_memory_is_not_told_its_engines_settings(engine_log, place):
    remedy = explain(engine_log + script_fails(OOM, place)).remedy
    assert ("micro-batch" in remedy, " --" in remedy) == (True, False)
    assert (
        "micro-batch"
        not in explain(engine_log + script_fails(OOM, "torch/autograd/function.py:apply")).remedy
    )
