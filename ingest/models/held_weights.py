"""The fingerprint of a model in memory: the one that its folder would have, were it saved now."""

import json
import math
import re
from collections import defaultdict
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from actdb.ingest.models.adapter import check_settings, identify_adapter
from actdb.ingest.models.fingerprint import fingerprint_of, hash_tensors
from actdb.ingest.models.hub import loading
from actdb.store.local import content_id

_OF_AN_ADAPTER = re.compile(r"\.(lora_\w+|ia3_l|modules_to_save|trainable_tokens_\w+)\.")
_PEFT_WRAPPER = re.compile(r"\.(token_adapter|base_layer|original_module)(?=\.)")


def fingerprint_held(given: Any, module: Any) -> str:
    """`module` is the transformers model within what was given."""
    configs = getattr(given, "peft_config", None) or getattr(module, "peft_config", None) or {}
    settings = {name: json.loads(json.dumps(config.to_dict(), default=list)) for name, config in configs.items()}
    for name, own in settings.items():
        check_settings(name, own)
    with loading(f"the weights of this {type(module).__name__}"):
        base = _base(module)
        layers = {name: layer for name, layer in module.named_modules() if hasattr(layer, "merged_adapters")}
        if all(layer.disable_adapters and not layer.merged_adapters for layer in layers.values()):
            return base
        active = dict.fromkeys(name for layer in layers.values() for name in layer.active_adapters)
        adapters = [identify_adapter(_adapter(module, name), settings[name]) for name in active]
    return content_id([base, *adapters, *_departures(layers)])


def _base(module: Any) -> str:
    """The fingerprint without any adapter, of the tensors under the names that saving would give them."""
    state = {name: value for name, value in module.state_dict().items() if not _OF_AN_ADAPTER.search(name)}
    state = {_PEFT_WRAPPER.sub("", name): value for name, value in state.items() if isinstance(value, Tensor)}
    for name in module._keys_to_ignore_on_save or ():
        state.pop(name, None)
    # Saving renames weights and splits fused ones, which copies them. A block at a time, that takes little memory.
    blocks: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, value in remove_tied_weights_from_state_dict(state, module).items():
        blocks["".join(re.findall(r"^.*?\.\d+\.", name))][name] = value
    hashes: dict[str, str] = {}
    for block in blocks.values():
        hashes |= hash_tensors(revert_weight_conversion(module, block))
    return fingerprint_of(hashes)


def _adapter(module: Any, name: str) -> str:
    import peft

    # "auto" would ask the hub whether the vocabulary has grown. The base's fingerprint covers the embeddings.
    state = peft.get_peft_model_state_dict(module, adapter_name=name, save_embedding_layers=False)
    return fingerprint_of(hash_tensors({f"base_model.model.{key}": value for key, value in state.items()}))


def _departures(layers: dict[str, Any]) -> list[object]:
    """The layers whose adapters were disabled, merged or rescaled. That changes the rows, and no file records it."""
    found: list[object] = []
    for path, layer in layers.items():
        if layer.disable_adapters or layer.merged_adapters:
            found.append([path, layer.disable_adapters, list(layer.merged_adapters)])
        for name, scale in getattr(layer, "scaling", {}).items():
            if scale not in (layer.lora_alpha[name] / layer.r[name], layer.lora_alpha[name] / math.sqrt(layer.r[name])):
                found.append([path, name, float(scale)])
    return found
