"""What the vLLM engine refuses, all of it before a model loads."""

import re
from dataclasses import fields
from importlib import import_module, metadata

from actdb._util.errors import Error, listing, require
from actdb._util.spelling import option
from actdb.ingest.engines.interface import Setup
from actdb.ingest.models.adapter import Adapter
from actdb.ingest.models.anatomy import NAMED_SITES, SITES
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.models.leftovers import check_unquantised, check_unused
from actdb.ingest.models.model import Model
from actdb.ingest.models.weight_files import is_pickled, is_wrapped, read_tensors

VERSION = "0.35"
# vLLM has its own code for each model, so only those whose every site was held to transformers.
FAMILIES = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3")
BATCH_FIELDS = ("req_ids", "query_start_loc_np", "num_computed_tokens_np", "input_ids")
RANKS = (8, 16, 32, 64, 128, 256, 512)
# vLLM refuses some of these, and ignores the others in silence.
_LORA_EXTRAS = ("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias", "target_parameters")


def refusal(what: str) -> Error:
    return Error(f"The vLLM engine cannot {what}. Use {option('engine', 'torch')}.")


def check_request(setup: Setup, checkpoint: Model, longest: int) -> None:
    options, config = setup.options, checkpoint.text_config
    if setup.edited_taps:
        raise refusal("edit the forward pass")
    if unknown := [table for table in setup.tables if table in ("predictions", "generations", "attention")]:
        raise refusal(f"keep {unknown[0]}")
    if paths := [tap.site for tap in (*setup.taps, *setup.measured_taps) if tap.site not in SITES]:
        what = "site" if paths[0] in NAMED_SITES else "module path"
        raise refusal(f"read the {what} {paths[0]!r}, only {listing(SITES)}")
    if checkpoint.config.model_type not in FAMILIES or getattr(config, "quantization_config", None):
        raise refusal(f"run {checkpoint.name}, only unquantised models of the types {listing(FAMILIES)}")
    if re.search("longrope|dynamic", str(getattr(config, "rope_parameters", ""))):
        raise refusal(f"run {checkpoint.name}, whose rotations depend on the length of the input")
    if checkpoint.context and longest >= checkpoint.context:
        raise refusal(f"read {longest:,} tokens in a row, which leaves no room in the context for vLLM's own output")
    if setup.anatomy.n_heads % options.tensor_parallel:
        raise Error(
            f"{setup.anatomy.n_heads} heads do not divide among {options.tensor_parallel}. "
            f"Change {option('tensor_parallel')}."
        )
    if adapter := checkpoint.adapter:
        settings = adapter.settings
        extras = any(settings.get(key) for key in _LORA_EXTRAS) or settings.get("bias", "none") != "none"
        if settings["peft_type"] != "LORA" or extras or adapter.rewrites_base or adapter.rank > RANKS[-1]:
            raise refusal(f"load adapter {adapter.name}, which is more than a plain LoRA of rank {RANKS[-1]} or less")
        if checkpoint.config.model_type in ("gpt2", "gpt_neox"):
            raise refusal(f"put an adapter on a {checkpoint.config.model_type} model")


def check_weights(checkpoint: Checkpoint) -> None:
    """vLLM reads the files itself, and skips biases and scales that fit no module."""
    if is_pickled(checkpoint.weight_files()[0]):
        raise refusal(f"read the pickled weights of {checkpoint.name}")
    tensors = checkpoint.tensors()
    if wrapped := [name for name in tensors if is_wrapped(name)]:
        raise refusal(f"take the prefix of torch.compile or DDP off {wrapped[0]!r}")
    check_unquantised(checkpoint.name, tensors, None)
    body = checkpoint.skeleton()
    placed = body.state_dict()
    unused = [name for name in tensors if name.removeprefix(f"{body.base_model_prefix}.") not in placed]
    check_unused(checkpoint.name, body, unused, tensors)


def check_adapter_weights(adapter: Adapter, setup: Setup) -> None:
    """vLLM would skip weights that fit no module."""
    if is_pickled(adapter.weights):
        raise refusal(f"read the pickled weights of adapter {adapter.name}")
    keys = set(read_tensors([adapter.weights]))
    for key in sorted(keys):
        match = re.fullmatch(r"base_model\.model\.model\.(layers\..*)\.lora_[AB]\.weight", key)
        if (
            not match
            or not setup.anatomy.has(match[1])
            or not {re.sub("lora_[AB]", f"lora_{side}", key) for side in "AB"} <= keys
        ):
            raise refusal(f"place weight {key!r} of adapter {adapter.name} in a block of its base")


def check_version() -> None:
    """Which token a row belongs to is read from private fields of vLLM's model runner."""
    require("vllm", option("engine", "vllm"), "vllm")
    version = metadata.version("vllm")
    try:
        present = {field.name for field in fields(import_module("vllm.v1.worker.gpu.input_batch").InputBatch)}
    except (ImportError, AttributeError, TypeError):
        present = set()
    if not version.startswith(f"{VERSION}.") or not present.issuperset(BATCH_FIELDS):
        raise Error(
            f"actdb reads private fields of vLLM {VERSION}, and cannot rely on those of this one ({version}). "
            f"Install vllm=={VERSION}.*, or use {option('engine', 'torch')}."
        )
