"""Putting every kind of dictionary into the one form that a store keeps: a threshold for each feature, or a k."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from actdb._util.errors import Error, check_count, listing
from actdb._util.scratch import Scratch
from actdb._util.spelling import option, options
from actdb.dictionaries.files import find_weights
from actdb.dictionaries.formats import Found, Place, read_files
from actdb.dictionaries.options import DictionaryOptions
from actdb.store.contents.dictionaries import Dictionary, check_dictionary_name, save_dictionary
from actdb.store.files import writing_to
from actdb.store.store import Store

MAX_FEATURES = (1 << 24) - 1
_GATE = {"b_gate", "b_mag", "r_mag"}
_SHAPES = {
    **{"W_enc": ("width", "features"), "W_dec": ("features", "output"), "b_dec": ("output",)},
    **dict.fromkeys(("b_enc", "threshold", *sorted(_GATE)), ("features",)),
    "W_skip": ("output", "width"),
}


def save(store: Store, name: str, source: Any, given: DictionaryOptions) -> None:
    check_dictionary_name(name)
    path = find_weights(source) if isinstance(source, str | os.PathLike) else None
    try:
        found = _with_options(read_files(path) if path else _given_tensors(source), given)
        tensors = _checked(found)
    except Error as error:
        raise Error(f"Cannot save {path.parent if path else 'these tensors'} as a dictionary. {error}") from None
    width, n_features = tensors["W_enc"].shape
    saved = Dictionary(
        name=name,
        kind="topk" if found.k else "gated" if "r_mag" in tensors else "jumprelu" if "threshold" in tensors else "relu",
        weights="",
        width=width,
        n_features=n_features,
        k=found.k,
        subtract_b_dec=bool(found.subtract_b_dec),
        center=bool(found.center),
        normalize=found.normalize,
        site=found.place.site,
        layer=found.place.layer,
        output_site=found.output.site if found.output else None,
        model=found.model if isinstance(found.model, str) and found.model.isprintable() else None,
    )
    with Scratch() as folder:
        with writing_to(folder):
            safetensors.torch.save_file(_one_form(found, tensors), folder / "weights")
        save_dictionary(store, saved, folder / "weights")


def _given_tensors(source: Any) -> Found:
    if not isinstance(source, Mapping):
        raise Error(f"It is a {type(source).__name__}. Give a folder, a hub name, or a dict such as its state_dict().")
    tensors = {}
    for name, values in source.items():
        try:
            tensors[name] = values.detach().cpu() if isinstance(values, Tensor) else torch.tensor(values)
        except (TypeError, ValueError, RuntimeError):
            raise Error(f"{name!r} is not an array of numbers. Give settings, such as k, as keywords.") from None
    return Found(tensors, is_plain=True)


def _with_options(found: Found, given: DictionaryOptions) -> Found:
    if found.is_plain:
        found = replace(found, k=given.k, subtract_b_dec=given.subtract_b_dec)
    elif given.k or given.subtract_b_dec:
        raise Error(f"Its files say how it is used. Leave out {options('k', 'subtract_b_dec')}.")
    place, output = found.place, Place(given.output_site) if given.output_site else found.output
    if place.hook and not given.site:
        raise Error(
            f"It was trained on {place.hook:.80}, for which actdb has no site. If a site or a module path of your "
            f"model has the same values, name it with {option('site')}."
        )
    if output and not output.site:
        raise Error(f"It is a transcoder, and what it predicts is no known site. Give that as {option('output_site')}.")
    if output and place.layer is not None and output.layer not in (None, place.layer):
        raise Error(f"It predicts layer {output.layer} from layer {place.layer}. Only one block's is implemented.")
    place = Place(given.site or place.site, place.layer if given.layer is None else given.layer)
    DictionaryOptions(site=place.site, layer=place.layer, output_site=output.site if output else None)  # checks them
    found = replace(found, place=place, output=output, center=found.center or given.center)
    if output and (found.center or found.normalize != "none"):
        raise Error("A transcoder with normalize_activations or centred rows is not implemented.")
    return found


def _checked(found: Found) -> dict[str, Tensor]:
    """Its tensors in float32, with zeros for the biases that it lacks."""
    tensors = dict(found.tensors)
    if unknown := [name for name in tensors if name not in _SHAPES]:
        raise Error(f"It has the tensors {listing(unknown)}, which actdb has no use for. It takes {listing(_SHAPES)}.")
    needed = {"W_enc", "W_dec", *(_GATE if _GATE & tensors.keys() else ())}
    if missing := sorted(needed - tensors.keys()):
        raise Error(f"It lacks the tensors {listing(missing)}. Add them.")
    kinds = [bool(found.k), "threshold" in tensors, "r_mag" in tensors]
    if sum(kinds) > 1 or {"r_mag", "b_enc"} <= tensors.keys():
        raise Error("It mixes kinds. Give one of a k, a threshold, or a gate (b_gate, b_mag and r_mag, with no b_enc).")
    if "threshold" in tensors and tensors["threshold"].numel() == 1:
        tensors["threshold"] = tensors["threshold"].reshape(1).expand(tensors["W_dec"].shape[:1])
    sizes: dict[str, int] = {}
    for name, dimensions in _SHAPES.items():
        if name not in tensors:
            continue
        shape = list(tensors[name].shape)
        fits = len(shape) == len(dimensions) and 0 not in shape
        if not fits or any(sizes.setdefault(one, size) != size for one, size in zip(dimensions, shape, strict=True)):
            wanted = ", ".join(f"{one} {sizes[one]}" if one in sizes else one for one in dimensions)
            raise Error(f"{name} has shape {shape}, and must be [{wanted}]. Transpose it, or W_enc.")
        if not tensors[name].is_floating_point() or not tensors[name].float().sum().isfinite():
            raise Error(f"{name} holds NaN, infinity, or numbers that are not floats. Give finite floats.")
    if sizes["output"] != sizes["width"] and (not found.output or found.subtract_b_dec):
        raise Error(
            f"It takes rows {sizes['width']} wide and gives {sizes['output']}. If it is a transcoder, give "
            f"{option('output_site')}, and not {option('subtract_b_dec')}."
        )
    if max(sizes.values()) > MAX_FEATURES:
        raise Error(f"It has {max(sizes.values()):,} features or dimensions, and the limit is {MAX_FEATURES:,}.")
    if found.k is not None:
        check_count("k", found.k)
        if found.k > sizes["features"]:
            raise Error(f"k is {found.k:,}, and it has {sizes['features']:,} features. Lower it.")
    zeros = {"b_enc": torch.zeros(sizes["features"]), "b_dec": torch.zeros(sizes["output"])}
    return zeros | {name: tensor.float() for name, tensor in tensors.items()}


def _one_form(found: Found, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    encoder, bias, decoder = tensors["W_enc"].T, tensors["b_enc"], tensors["W_dec"]
    threshold = tensors.get("threshold", torch.zeros_like(bias))
    if "r_mag" in tensors:
        # The gate and the magnitude share their weights, so the gate opens where the magnitude passes a threshold.
        gains = tensors["r_mag"].exp()
        encoder, bias = encoder * gains[:, None], tensors["b_mag"]
        threshold = bias - gains * tensors["b_gate"]
    if found.scales_by_decoder:
        lengths = decoder.norm(dim=1)
        encoder, bias, decoder = encoder * lengths[:, None], bias * lengths, torch.nn.functional.normalize(decoder)
    kept = {"encoder": encoder, "b_enc": bias, "decoder": decoder, "b_dec": tensors["b_dec"]}
    if not found.k:
        kept["threshold"] = threshold.clamp(min=0)  # since a ReLU follows
    if "W_skip" in tensors:
        kept["skip"] = tensors["W_skip"]
    # Tied weights share their memory, which safetensors refuses.
    return {
        name: one.clone(memory_format=torch.contiguous_format) if name != "decoder" else one.contiguous()
        for name, one in kept.items()
    }
