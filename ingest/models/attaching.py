"""Putting an adapter on its base, whichever class of that base it was trained on."""

import re
import warnings
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from actdb._util.errors import Error, listing, require
from actdb.ingest.models.adapter import Adapter
from actdb.ingest.models.classes import count_layers, find_blocks, models_around, with_head
from actdb.ingest.models.hooks import body_of
from actdb.ingest.models.hub import building, loading
from actdb.ingest.models.leftovers import is_unread

_ROOT = "base_model.model."  # PEFT's name for the model that it was given
_IN_A_STACK = re.compile(r"(.*?)\.\d+\.")


class _Classifier(nn.Module):
    """Stands for the classifier that an adapter was trained on, so that its body has the same path."""

    def __init__(self, name: str, body: Any) -> None:
        super().__init__()
        self.add_module(name, body)
        self.config, self.get_input_embeddings = body.config, body.get_input_embeddings


def attach(adapter: Adapter, model: Any) -> Any:
    """Change `model` in place. The result's `unload()` undoes that, unless the adapter changed the base itself."""
    require("peft", f"Adapter {adapter.name}", "peft")
    import peft

    tensors = adapter.tensors()
    # PEFT only warns of weights that it did not use, and goes on with an adapter that does nothing.
    with loading(f"adapter {adapter.name}"), warnings.catch_warnings(action="ignore"):
        _resize(adapter, model)
        trained_on = _as_trained(adapter, model)
        if isinstance(trained_on, _Classifier):  # no row comes from its head
            body = f"{_ROOT}{next(trained_on.named_children())[0]}."
            tensors = {name: tensor for name, tensor in tensors.items() if name.startswith(body)}
        head = getattr(trained_on, "lm_head", None)
        adapted = peft.PeftModel(trained_on, peft.PeftConfig.from_pretrained(str(adapter.weights.parent)))
        report = peft.set_peft_model_state_dict(adapted, tensors)
        if getattr(trained_on, "lm_head", None) is not head:  # PEFT replaced it, perhaps in a stand-in alone
            model.set_output_embeddings(trained_on.lm_head)
    missing = [name for name in report.missing_keys if re.search(r"\.(lora|ia3)_\w+\.default", name)]
    # An embedding that was both resized and trained whole is saved twice.
    unused = [name for name in report.unexpected_keys if not _is_a_copy(name, tensors)]
    for fault, names in (("weights that fit no module", unused), ("no weights", missing)):
        if names := [name for name in names if not is_unread(name)]:
            raise Error(f"Adapter {adapter.name} has {fault}: {listing(names, 2)}. Check that this is its base model.")
    return adapted.eval().requires_grad_(False)


def _is_a_copy(name: str, tensors: dict[str, Tensor]) -> bool:
    original = name.replace(".modules_to_save.", ".")
    return original != name and {name, original} <= tensors.keys() and torch.equal(tensors[name], tensors[original])


def needs_head(adapter: Adapter, body: Any) -> bool:
    """Whether it was trained on a language model with its head, and not on that body alone or on a classifier."""
    if adapter.is_for_classifier:
        return False
    if blocks := _their_blocks(adapter):
        return _holder(body, blocks) is None
    children = tuple(f"{_ROOT}{name}." for name, _ in body.named_children())
    return not all(name.startswith(children) for name in adapter.tensors())


def changes_ends(adapter: Adapter) -> bool:
    """Whether it has weights outside the blocks, as for the embeddings, the final norm or the head."""
    return any(not _IN_A_STACK.match(name) and not is_unread(name) for name in adapter.tensors())


def vocabulary_size(adapter: Adapter, model: Any) -> int:
    """How many tokens have an embedding once the adapter is on. A training may have added some, or cut off spares."""
    embeddings = model.get_input_embeddings()
    return _n_rows(adapter, model, embeddings) or int(embeddings.weight.shape[0])


def _n_rows(adapter: Adapter, model: Any, layer: nn.Module) -> int | None:
    """The rows that the adapter gives an embedding or a head, if it holds the whole or trains every new one."""
    name = next(path for path, module in model.named_modules() if module is layer).rpartition(".")[2]
    tensors: dict[str, Tensor] = adapter.tensors()
    for key, tensor in tensors.items():
        if re.search(rf"\.{name}\.((token_adapter|base_layer|modules_to_save|original_module)\.)*weight$", key):
            return len(tensor)
    trained = adapter.settings.get("trainable_token_indices") or []
    if isinstance(trained, dict):
        trained = [i for path, own in trained.items() if path.rpartition(".")[2] == name for i in own]
    elif layer is not model.get_input_embeddings():
        trained = []
    n_rows = len(layer.get_parameter("weight"))
    new = {i for i in trained if i >= n_rows}
    return n_rows + len(new) if new and max(new) == n_rows + len(new) - 1 else None


def _resize(adapter: Adapter, model: Any) -> None:
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    size = vocabulary_size(adapter, model)
    if size == len(embeddings.weight):
        return
    is_head_known = head is None or head.weight is embeddings.weight or _n_rows(adapter, model, head) == size
    is_growing = size > len(embeddings.weight)
    model.resize_token_embeddings(size, mean_resizing=False)
    if is_growing and not is_head_known:  # its new rows would be random, and so would every probability
        model.set_output_embeddings(None)


def _as_trained(adapter: Adapter, model: Any) -> Any:
    """A model with the paths that the adapter knows, around `model`'s own modules."""
    blocks = _their_blocks(adapter)
    if not blocks:
        return model if needs_head(adapter, body_of(model)) else body_of(model)
    if (holder := _holder(model, blocks)) is not None and not (adapter.is_for_classifier and holder is model):
        return holder
    body_name, _, within = blocks.partition(".")
    body = _holder(model, within)
    if body is None:
        return model  # PEFT knows some older layouts
    if adapter.is_for_classifier:
        return _Classifier(body_name, body)
    # It was trained on a multimodal model's text model and head alone, which is what AutoModelForCausalLM gives.
    if with_head(body.config) is None:
        return model
    with building(adapter.name), torch.device("meta"):
        text_model = with_head(body.config)._from_config(body.config)
    setattr(text_model, body_name, body)
    text_model.set_output_embeddings(model.get_output_embeddings())
    return text_model


def _their_blocks(adapter: Adapter) -> str | None:
    """The path of the text blocks in the model that it was trained on, if it changes any."""
    matches = [_IN_A_STACK.match(name.removeprefix(_ROOT)) for name in adapter.tensors() if not is_unread(name)]
    paths = Counter(match[1] for match in matches if match)
    return paths.most_common(1)[0][0] if paths else None


def _holder(model: Any, blocks: str) -> Any:
    """The model, or the one within it, that has the text blocks at that path."""
    ours = find_blocks(model, count_layers(model.config.get_text_config()))
    path = next((path for path in models_around(model, ours) if f"{path}.{blocks}".lstrip(".") == ours), None)
    return None if path is None else model.get_submodule(path)
