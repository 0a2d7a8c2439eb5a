"""Holding a loaded model to its files: no weight is made up, and none that bears on the rows is dropped.

transformers only logs such things, and goes on.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from actdb._util.errors import Error, listing, notify
from actdb.ingest.models.classes import TOWER, count_layers, find_blocks

# What older code saved and a model now works out from its config, then scales for a cache or for inputs that are
# not quantised here, then attention to an encoder's output, which text alone does not have.
_IDLE = re.compile(
    r"(inv_freq|(cos|sin)_cached|position_ids|token_type_ids|masked_bias|causal_mask|_extra_state|_float_tensor)$"
    r"|\.(attn|attention)\.bias$|\.attn\.embed_positions$"
    r"|\.(k|v|kv|input|activation)_scale$"
    r"|cross_?att"
)
# Modules that come after the last block, or predict further tokens beside it.
_AFTER = re.compile(r"(^|\.)(pooler|mtp\w*|\w*head|score|classifier)\.")
_PREDICTS_FURTHER = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_layers", "mtp_num_hidden_layers")


def is_unread(name: str) -> bool:
    """Whether a weight of the model lies where neither rows nor logits come from."""
    return bool(TOWER.search(name) or re.search(r"(^|\.)pooler\.", name))


def check_missing(owner: str, names: Iterable[str]) -> None:
    if missing := sorted(name for name in names if not is_unread(name)):
        raise Error(f"{owner} has no weights for {listing(missing, 3)}, which would be random. Save it again.")


def check_unquantised(owner: str, tensors: dict[str, Tensor], method: str | None) -> None:
    """For a model that no quantiser will read, though its config may name a `method`. A cast would give garbage."""
    coded = [
        name
        for name, tensor in tensors.items()
        if _is_weight(name, tensor) and (not tensor.is_floating_point() or (method and tensor.itemsize == 1))
    ]
    if coded:
        kind = str(tensors[coded[0]].dtype).removeprefix("torch.")
        reason = f"transformers has no quantiser for {method!r}" if method else "its config names no quantiser"
        raise Error(f"{owner} keeps {listing(sorted(coded), 2)} in {kind}, and {reason}. Give an unquantised copy.")


def _is_weight(name: str, tensor: Tensor) -> bool:
    """Fused experts have no `weight` in their names. Other large tensors of bytes are old masks."""
    is_of_bytes = tensor.dim() > 1 and tensor.itemsize == 1 and tensor.dtype != torch.bool
    return name.endswith("weight") or (is_of_bytes and not _IDLE.search(name))


def _is_float8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize == 1


def check_scaled(owner: str, tensors: dict[str, Tensor]) -> None:
    """For a quantised model. transformers widens an 8-bit float that has lost its scale as if that were 1."""
    scaled = {name.rpartition(".")[0] for name in tensors if "scale" in name and not _IDLE.search(name)}
    bare = [name for name, tensor in tensors.items() if _is_float8(tensor) and name.rpartition(".")[0] not in scaled]
    if bare:
        raise Error(f"{owner} has no scales for {listing(sorted(bare), 3)}, which are in 8 bits. Save it again.")


def check_shapes(owner: str, mismatched: Iterable[tuple[str, Any, Any]]) -> None:
    """Each is a weight's name, its shape in the files, and its shape by the config."""
    if first := min(mismatched, default=None):
        name, saved, wanted = first
        raise Error(f"{owner} has {name!r} as {list(saved)}, and its config says {list(wanted)}. Correct config.json.")


def check_unused(owner: str, model: Any, names: Iterable[str], tensors: dict[str, Tensor]) -> None:
    """`names` are those of the files' `tensors` that the model has no place for.

    One within a block or a layer is an error. Of a whole module that the model lacks we cannot tell, so it gets a
    notice, unless it is of a kind that text does not go through.
    """
    names = [name for name in names if not (_IDLE.search(name) or is_unread(name) or _adds_nothing(name, tensors))]
    if not names:
        return
    config, prefix = model.config.get_text_config(), f"{model.base_model_prefix}."
    modules, n_layers = dict(model.named_modules()), count_layers(config)
    blocks = find_blocks(model, n_layers)
    has_mtp = any(getattr(config, key, None) for key in _PREDICTS_FURTHER)
    needs_scales = any(map(_is_float8, tensors.values()))
    bearing, doubtful = [], []
    for name in sorted(names):
        # A file may have the body's prefix where the model does not, or the other way round.
        parent = max((_nearest(path, modules) for path in (name, name.removeprefix(prefix), prefix + name)), key=len)
        has_weights = parent and next(modules[parent].parameters(recurse=False), None) is not None
        is_in_body = name.startswith(prefix) or parent not in ("", model.base_model_prefix)
        if (
            has_weights
            or parent.startswith(f"{blocks}.")
            or (needs_scales and "scale" in name and not _AFTER.search(name))
        ):
            bearing.append(name)
        elif is_in_body and not _AFTER.search(name) and not (parent == blocks and has_mtp):
            doubtful.append(name)
    if bearing:
        raise Error(
            f"{owner} has weights that its config gives no place: {listing(bearing, 3)}. Without them the rows would "
            "be wrong. Correct its config.json, or give an unquantised copy if they are scales."
        )
    if doubtful:
        notify(f"{owner} runs without {listing(doubtful, 3)}, as in transformers: its config has no such modules.")


def _adds_nothing(name: str, tensors: dict[str, Tensor]) -> bool:
    """Some tools write a bias of zeros for every layer."""
    return name.endswith(".bias") and name in tensors and not tensors[name].any()


def _nearest(path: str, modules: dict[str, torch.nn.Module]) -> str:
    """The innermost of these modules that the path lies in."""
    while path not in modules:
        path = path.rpartition(".")[0]
    return path
