"""Reads from an error what its remedy depends on: the GPU's vendor, the memory, its advice and its place."""

import re
from collections.abc import Mapping, Sequence

from .frames import RAYS_FOLDERS, passes_through

_AMD = re.compile(
    r"\bHIP\b|\bROCm\b|\brocm\b|\b[Rr][Cc][Cc][Ll]\b|HSA_STATUS|by GPU node|\bhip[A-Z]|HIPBLAS|rocBLAS"
    r"|\blib(?:roc|hip|amdhip|rccl|MIOpen|torch_hip)\w{0,20}\.so"
)
_ASCEND = re.compile(r"\bNPU\b|\bACL\b|\baclnn|\bCANN\b|\bHCCL\b|torch_npu|ASCEND_|working operator name")
_OTHER_GPU = re.compile(r"\bvk::|Vulkan|SYCL|Native API|UR_RESULT_|\bnrt_|execute the model status=")
# Layers with a setting for their kernels. Not a model's own file, such as qwen3_moe.py, which holds all.
_LAYERS = {
    "moe": re.compile(r"/(?:fused_)?moe[/.]"),
    "in_attention": re.compile(r"/attention/"),
    "in_sampler": re.compile(r"/sampler?[/.]"),
    "linear": re.compile(r"/(?:layers|kernels)/linear[/.]"),
}
_ALLOCATING_CACHE = re.compile(r" in _?allocate_kv_cache\w{0,20}$")
_TRYING_SAMPLER = re.compile(r" in _dummy_(?:sampler|pooler)_run$")
_CHECKING_PEERS = re.compile(
    r"all_reduce_utils\.py.{0,20} in (?:producer|consumer|can_actually_p2p|gpu_p2p_\w{1,20})$"
)
_ADAPTING_TOKENIZER = re.compile(r"/outlines/models/|/xgrammar/tokenizer_info\.py|/llguidance/hf\.py")
_TRAINING = re.compile(
    r"/torch/optim/"
    r"| in (?:backward|training_step|train_batch|update_(?:actor|policy)|_forward_micro_batch)$"
)
# Not the files beside the models that check settings or look an architecture up.
_MODELS_FILE = re.compile(
    r"/(?:model_executor|vllm|srt)/models/(?!config\.py|registry\.py|interfaces|utils\.py)"
)
_HUB_KERNELS = re.compile(r"-packages/kernels/|/kernels/_internals/")
_GPU_CAPACITY = re.compile(r"total capac\w{2,4} of (\d{1,4}\.\d{1,3}) GiB")
_OTHER_PROCESS = re.compile(r"Process \d{1,9} has (\d{1,4}\.\d{1,3}) GiB memory in use")
_CAPPED = re.compile(
    r"Tried to allocate (?P<asked>\d{1,6}\.\d{1,3}) (?P<unit>[KMG])iB\..{1,80} of which "
    r"(?P<free>\d{1,4}\.\d{1,3}) GiB is free\..{0,4000}? (?P<allowed>\d{1,4}\.\d{1,3}) GiB allowed;"
)
_PER_GIB = {"K": 1024**2, "M": 1024, "G": 1}
# With less of a GPU than this free, a cap is only the headroom that an engine keeps on purpose.
_WORTH_LIFTING_A_CAP = 0.25
# Less of a GPU than this may be the contexts of the engine's other ranks.
_WORTH_TELLING = 0.2
_FREE_AT_START = re.compile(r"\((\d{1,4}\.\d{1,3})/([1-9]\d{0,3}\.\d{1,3}) GiB\) on startup")
# With more of a GPU than this taken by the weights, too little is left to run the model.
_WEIGHTS_FILL = 0.9
_LEAST_PERCENT_FOR_A_MODEL = 10
_ADVICE = re.compile(
    r"(?:^|(?<=[.!;,] )|(?:(?<=Error: )|(?<=\.))(?=Please))"
    r"(?:[Pp]lease|[Tt]ry|Consider|Set|Use|Pass|Upgrade|Install|Either|Decrease|Reduce"
    r"|You (?:can|may|must|should)|To (?:allow|fix|use|enable|disable|resolve))"
    r"\b(?:[^.\n]|\.(?=\S)){5,220}(?:\.|$)",
    re.MULTILINE,
)
# Such sentences end many errors, whatever went wrong.
_STOCK_PHRASE = re.compile(
    r"(?i)report|open an issue|(check|see) the (logs?|stack|error|documentation)|TORCH(DYNAMO)?_|suppress"
    r"|please note|you may see|please visit|detailed information|TensorFlow|Use [\w]{0,9}\.\w|:$"
    r"|try again|_FULL_ERROR|_LAUNCH_BLOCKING|_TRACEBACK_FILTERING"
)
_FRAMES_OF_A_LAYER = 8
_MAX_TEXT = 16 * 1024


def facts_of(message: str, known: Mapping[str, str]) -> dict[str, str]:
    message = message[:_MAX_TEXT]
    facts = {}
    if _AMD.search(message):
        facts["vendor"] = "amd"
    elif _ASCEND.search(message):
        facts["vendor"] = "ascend"
    elif _OTHER_GPU.search(message):
        facts["vendor"] = "other"
    if advice := [_whole_clauses(found) for found in _ADVICE.finditer(message)]:
        useful = (sentence for sentence in advice if not _STOCK_PHRASE.search(sentence))
        facts["advice"] = next((f"{sentence.removesuffix('.')}." for sentence in useful), "")
    capacity, weights = _GPU_CAPACITY.search(message), known.get("weights_gib", "")
    if capacity and re.fullmatch(r"\d{1,6}(\.\d+)?", weights):
        facts["gpu_gib"] = capacity[1]
        facts["weights_fill_gpu"] = "1" if float(weights) > _WEIGHTS_FILL * float(capacity[1]) else ""
    # In a container torch may not know its own process, and then lists that among the others.
    others = sum(map(float, _OTHER_PROCESS.findall(message))) if "this process has" in message else 0
    if capacity and others > float(capacity[1]) / 2:
        facts |= {"gpu_gib": capacity[1], "others_gib": f"{others:.1f}"}
    elif capacity and others > _WORTH_TELLING * float(capacity[1]):
        facts["neighbours_gib"] = f"{others:.1f}"
    if capacity:
        facts |= _cap_on_process(message, float(capacity[1]))
    if free := _FREE_AT_START.search(message):
        percent = int(100 * float(free[1]) / float(free[2]))  # Rounded down, so that it fits.
        facts |= {"free_gib": free[1], "gpu_gib": free[2]}
        if percent >= _LEAST_PERCENT_FOR_A_MODEL:
            facts["free_share"] = f"{percent / 100:.2f}"
    return facts


def _whole_clauses(advice: re.Match[str]) -> str:
    """A sentence that goes on in the next line is kept only up to its last comma."""
    goes_on = not advice[0].endswith(".") and advice.string[advice.end() + 1 : advice.end() + 2].islower()
    return ((goes_on and advice[0].rpartition(", ")[0]) or advice[0]).strip()


def _cap_on_process(message: str, capacity: float) -> dict[str, str]:
    """torch names its cap whenever one is set, so it is to blame only if the GPU had the room."""
    if not (capped := _CAPPED.search(message)):
        return {}
    asked = float(capped["asked"]) / _PER_GIB[capped["unit"]]
    if float(capped["free"]) <= max(asked, _WORTH_LIFTING_A_CAP * capacity):
        return {}
    return {"allowed_gib": capped["allowed"], "spare_gib": capped["free"]}


def facts_of_place(frames: Sequence[str]) -> dict[str, str]:
    """`frames` has the innermost last."""
    innermost = _innermost_layer(frames)
    places = {
        **{layer: layer == innermost for layer in _LAYERS},
        "listening": "".join(frames[-1:]).endswith(("in create_server_socket", "in server_bind")),
        "tls": "".join(frames[-1:]).endswith("in create_ssl_context"),
        "in_model": any(map(_MODELS_FILE.search, frames[-1:])),
        "in_lora": passes_through(frames, "lora"),
        "in_draft": passes_through(frames, "speculative", "spec_decode"),
        "in_connector": passes_through(frames, "kv_connector"),
        "in_training": any(map(_TRAINING.search, frames)),
        "opening_gpu": any(frame.endswith("in init_device") for frame in frames[-2:]),
        "checking_peers": any(map(_CHECKING_PEERS.search, frames)),
        "adapting_tokenizer": any(map(_ADAPTING_TOKENIZER.search, frames)),
        "waking": any(frame.endswith("in wake_up") for frame in frames),
        "allocating_cache": any(map(_ALLOCATING_CACHE.search, frames)),
        "trying_sampler": any(map(_TRYING_SAMPLER.search, frames)),
        "trying_graphs": any(frame.endswith("in profile_cudagraph_memory") for frame in frames),
        "in_hub_kernel": any(map(_HUB_KERNELS.search, frames)),
        "in_ray": any(folder in frame for frame in frames for folder in RAYS_FOLDERS),
    }
    return {name: "1" for name, holds in places.items() if holds}


def _innermost_layer(frames: Sequence[str]) -> str | None:
    near = reversed(frames[-_FRAMES_OF_A_LAYER:])
    return next((layer for frame in near for layer, path in _LAYERS.items() if path.search(frame)), None)
