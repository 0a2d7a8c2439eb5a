"""Which of transformers' classes a config is loaded as, and where a model keeps its text layers."""

import re
from typing import Any

import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from actdb._util.errors import Error

# The parts of a multimodal model that a prompt of text never reaches.
TOWER = re.compile(r"vision|visual|audio|image|video|vqmodel|multi_?modal|mm_projector|connector|perceiver")
# XLM has no blocks, but a list of each of their parts, whose outputs are not the residual stream.
_BRANCHES = re.compile(r"(^|\.)(attentions|ffns|layer_norm\d+)$")
# AutoModelForCausalLM may give a wrapper's text model alone, whose modules have other paths than AutoModel's.
_WRAPPER_MAPPINGS = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "MODEL_FOR_MULTIMODAL_LM_MAPPING",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
)


def with_head(config: Any) -> Any:
    """The class that predicts the next token, or None if the family has none."""
    mappings = _WRAPPER_MAPPINGS if config.get_text_config() is not config else ()
    for name in (*mappings, "MODEL_FOR_CAUSAL_LM_MAPPING"):
        if type(config) in getattr(modeling_auto, name):
            return getattr(modeling_auto, name)[type(config)]
    return None


def without_head(config: Any) -> Any:
    """The class of the body alone. Some decoders have none, or one that would add an encoder to them."""
    has_own = type(config) in modeling_auto.MODEL_MAPPING and not hasattr(config, "decoder_layers")
    found = modeling_auto.MODEL_MAPPING[type(config)] if has_own else with_head(config)
    if found is None:
        raise Error(f"transformers has no model of the type {config.model_type!r} that reads text. Give another.")
    return found[0] if isinstance(found, tuple | list) else found


def find_blocks(model: nn.Module, n_layers: int) -> str:
    """The path of the stack of blocks that text goes through."""
    stacks: dict[str, nn.Module] = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == n_layers and not re.search(r"\.\d+\.", name)
    }
    stacks = {name: module for name, module in stacks.items() if not (TOWER.search(name) or _BRANCHES.search(name))}
    if not stacks:
        raise Error(f"{type(model).__name__} has no stack of {n_layers} blocks. Give an ordinary transformer.")
    return max(stacks, key=lambda name: sum(p.numel() for p in stacks[name].parameters()))


def models_around(model: nn.Module, blocks: str) -> list[str]:
    """The paths of the models that hold these blocks: from `model` itself, which is "", to the text model."""
    names = blocks.split(".")
    paths = [".".join(names[:n]) for n in range(1, len(names))]
    return ["", *(path for path in paths if isinstance(model.get_submodule(path), transformers.PreTrainedModel))]


def count_layers(config: Any) -> int:
    """`config` is that of the text model."""
    n_layers = getattr(config, "decoder_layers", None) or getattr(config, "num_hidden_layers", None)
    if not isinstance(n_layers, int) or not isinstance(getattr(config, "hidden_size", None), int):
        raise Error(f"A {config.model_type} model is not one stack of blocks. Give an ordinary transformer.")
    return n_layers
