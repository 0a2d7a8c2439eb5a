"""A hash of a model's final norm and LM head. Two models that have the same one give the same logits for a last row."""

import re
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from actdb._util.errors import Error
from actdb.ingest.models.anatomy import Anatomy
from actdb.ingest.models.hooks import body_of
from actdb.store.local import content_id

_DECIDING_SETTING = re.compile(r"model_type|logit|lm_head|norm_eps")
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
_PIECE_VALUES = 1 << 24


def hash_head(model: Any, anatomy: Anatomy, dtype: str) -> str | None:
    """Of their values in `dtype`, so that it is the same for a folder and for a model that was loaded from it.

    None if the model lacks either, or if its head is quantised.
    """
    head = _in_use(model.get_output_embeddings())
    try:
        norm = _in_use(body_of(model).get_submodule(anatomy.tap("final_norm", 0).module))
    except Error:
        return None
    if type(getattr(head, "base_layer", head)) is not nn.Linear:
        return None
    config = model.config.get_text_config().to_dict()
    settings = {key: value for key, value in config.items() if _DECIDING_SETTING.search(key)}
    hashes = [{name: _hash(tensor, dtype) for name, tensor in part.state_dict().items()} for part in (norm, head)]
    adapters = [[repr(getattr(part, name, None)) for name in _ADAPTER_STATE] for part in (norm, head)]
    return content_id([settings, hashes, adapters])


def _in_use(module: Any) -> Any:
    """Of one of PEFT's wrappers, the plain module that gives the same values, if there is one."""
    if hasattr(module, "modules_to_save"):
        active = [] if module.disable_adapters else module.active_adapters
        return module.modules_to_save[active[0]] if active else module.original_module
    # A LoRA starts from a product of zero, so before its first step it changes nothing.
    is_lora = hasattr(module, "lora_B") and not any(module.use_dora.values())
    if is_lora and not any(weight.any() for weight in module.lora_B.parameters()):
        return module.base_layer
    return module


def _hash(tensor: Tensor, dtype: str) -> str:
    digest = xxhash.xxh3_128()
    for piece in tensor.reshape(-1).split(_PIECE_VALUES):
        digest.update(piece.to(getattr(torch, dtype)).cpu().view(torch.uint8).numpy().data)
    return f"{list(tensor.shape)} {digest.hexdigest()}"
