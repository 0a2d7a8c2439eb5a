"""What each library's config and names mean. Whatever would change the features and is not implemented is refused."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from actdb._util.errors import Error, listing
from actdb.dictionaries.files import GEMMA_SCOPE, SAELENS, SPARSIFY, read_config, read_tensors

# TransformerLens's hooks within a block.
_SITE_OF_HOOK = {
    **{f"hook_{site}": site for site in ("resid_pre", "resid_mid", "resid_post", "mlp_out", "attn_out")},
    **{"hook_in": "resid_pre", "hook_out": "resid_post", "mlp.hook_out": "mlp_out", "attn.hook_out": "attn_out"},
    **{"attn.hook_z": "attn_heads", "mlp.hook_post": "mlp_hidden"},
}
_SITE_OF_PATH = {"": "resid_post", "input": "resid_pre", "self_attn.o_proj.input": "attn_heads"}
_SITE_OF_PATH |= {"post_feedforward_layernorm": "mlp_out"}
_MODULE_PATH = re.compile(r"(?:[\w.]*\.)?(?:layers|h|blocks)\.(\d{1,6})((?:\.\w+)*)")
# For each of SAELens's architectures, the tensors that it has beside those of all.
_SAELENS_TENSORS = {
    **dict.fromkeys(("standard", "topk", "transcoder"), ("b_enc",)),
    **dict.fromkeys(("jumprelu", "jumprelu_transcoder"), ("b_enc", "threshold")),
    "gated": ("b_gate", "b_mag", "r_mag"),
    "skip_transcoder": ("b_enc", "W_skip"),
    "jumprelu_skip_transcoder": ("b_enc", "threshold", "W_skip"),
}
_SPARSIFY_KEYS = (
    *("activation", "d_in", "expansion_factor", "k", "multi_topk"),
    *("normalize_decoder", "num_latents", "skip_connection", "transcode"),
)
_GEMMA_SITES = {"res": "resid_post", "mlp": "mlp_out", "att": "attn_heads"}


@dataclass(frozen=True)
class Place:
    site: str | None = None
    layer: int | None = None
    hook: str | None = None  # what the files call it, if that is no site of ours

    @classmethod
    def named(cls, hook: object) -> "Place":
        """From one of TransformerLens's hooks, or a module's path."""
        if hook is None:
            return cls()
        match = _MODULE_PATH.fullmatch(str(hook).removesuffix(".output"))
        if not match:
            return cls(hook=str(hook))
        layer, inner = int(match[1]), match[2].removeprefix(".")
        if "hook_" in inner:
            return cls(_SITE_OF_HOOK[inner], layer) if inner in _SITE_OF_HOOK else cls(None, layer, str(hook))
        return cls(_SITE_OF_PATH.get(inner, inner), layer)


@dataclass(frozen=True)
class Found:
    """A dictionary as its files have it. Its tensors have SAELens's names and shapes."""

    tensors: dict[str, Tensor]
    place: Place = field(default_factory=Place)
    output: Place | None = None  # of a transcoder
    k: Any = None
    subtract_b_dec: bool = False
    center: bool = False
    normalize: Any = "none"
    scales_by_decoder: bool = False  # whether each feature is multiplied by the length of its direction
    model: str | None = None
    is_plain: bool = False


def read_files(path: Path) -> Found:
    """`path` is the file of weights."""
    if path.name == SAELENS:
        return _saelens(path)
    if path.name == SPARSIFY:
        return _sparsify(path)
    return _gemma_scope(path) if path.name in GEMMA_SCOPE else _plain(path)


def _plain(path: Path) -> Found:
    if path.with_name("cfg.json").is_file():
        raise Error(
            f"A cfg.json lies beside {path.name}, and would be ignored. Name the weights as their library does, "
            f"{SAELENS} or {SPARSIFY}, or move them to a folder of their own."
        )
    return Found(read_tensors(path), is_plain=True)


def _choice(config: dict[str, Any], key: str, allowed: Collection[object]) -> Any:
    """A setting's value. The first that is allowed is the default."""
    value = config.get(key)
    if value is not None and value not in list(allowed):
        raise Error(f"Its setting {key} is {value!r:.60}, and actdb implements only {listing(allowed)}.")
    return next(iter(allowed)) if value is None else value


def _within(config: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(config.get(key) or {}, dict):
        raise Error(f"Its setting {key} is {config[key]!r:.60}, not more settings. Give the library's own file.")
    return config.get(key) or {}


def _expect(tensors: dict[str, Tensor], names: Collection[str]) -> None:
    if others := sorted(tensors.keys() ^ names):
        raise Error(
            f"Its config and its weights disagree on the tensors {listing(others)}. Give files that go together."
        )


def _saelens(path: Path) -> Found:
    config, tensors = read_config(path.with_name("cfg.json")), read_tensors(path)
    config |= _within(config, "metadata")  # before version 6, all stood at the top
    architecture = _choice(config, "architecture", _SAELENS_TENSORS)
    for key in ("activation_fn", "activation_fn_str"):
        if _choice(config, key, ["relu", "topk"]) == "topk":
            config["k"], architecture = _within(config, "activation_fn_kwargs").get("k"), "topk"
    if architecture == "topk" and config.get("k") is None:
        raise Error("It is a TopK dictionary, and its config has no k. Add it.")
    for key in ("hook_head_index", "hook_point_head_index", "hook_head_index_out"):
        _choice(config, key, [None])
    _choice(config, "reshape_activations", ["none", "hook_z"])
    for name in ("scaling_factor", "finetuning_scaling_factor"):
        if name in tensors and not (tensors.pop(name) == 1).all():
            raise Error(f"It has a {name} other than 1, which actdb does not implement. Multiply W_dec by it.")
    if config.get("normalize_activations") in (True, "expected_average_only_in"):
        raise Error(
            "Its setting normalize_activations is 'expected_average_only_in', and the factor for that is not in its "
            "files. Load it with SAELens's from_pretrained, which folds the factor in, and save it again."
        )
    config["normalize_activations"] = config.get("normalize_activations") or None
    _expect(tensors, {"W_enc", "W_dec", "b_dec", *_SAELENS_TENSORS[architecture]})
    is_transcoder = "transcoder" in architecture
    return Found(
        tensors,
        _known_place(config.get("hook_name") or config.get("hook_point"), config.get("hf_hook_name")),
        _known_place(config.get("hook_name_out"), config.get("hf_hook_name_out")) if is_transcoder else None,
        k=config["k"] if architecture == "topk" else None,
        subtract_b_dec=_choice(config, "apply_b_dec_to_input", [True, False]) and not is_transcoder,
        center=_choice(_within(config, "model_from_pretrained_kwargs"), "center_writing_weights", [False, True]),
        normalize=_choice(config, "normalize_activations", ["none", "layer_norm", "constant_norm_rescale"]),
        scales_by_decoder=architecture == "topk" and _choice(config, "rescale_acts_by_decoder_norm", [False, True]),
        model=config.get("model_name"),
    )


def _known_place(hook: object, path: object) -> Place:
    place = Place.named(hook)
    return place if place.site or path is None else Place.named(path)


def _sparsify(path: Path) -> Found:
    config, tensors = read_config(path.with_name("cfg.json")), read_tensors(path)
    _choice(config, "activation", ["topk"])
    for key in config.keys() - _SPARSIFY_KEYS:
        _choice(config, key, [False])
    skips = ["W_skip"] if _choice(config, "skip_connection", [False, True]) else []
    if skips and "transcode" not in config:
        raise Error('Its config has skip_connection, and does not say whether it is a transcoder. Add "transcode".')
    _expect(tensors, {"encoder.weight", "encoder.bias", "W_dec", "b_dec", *skips})
    tensors["W_enc"], tensors["b_enc"] = tensors.pop("encoder.weight").transpose(0, -1), tensors.pop("encoder.bias")
    # The folder is named after its module, unless someone has renamed it.
    module = path.parent.name
    place = Place.named(module) if _MODULE_PATH.fullmatch(module) else Place()
    if config.get("k") is None:
        raise Error("It is a TopK dictionary, and its config has no k. Add it.")
    if not _choice(config, "transcode", [False, True]):
        return Found(tensors, place, k=config["k"], subtract_b_dec=True)
    return Found(tensors, Place.named(f"{module}.input") if place.site else place, place, k=config["k"])


def _gemma_scope(path: Path) -> Found:
    tensors = {re.sub("^w_", "W_", name): tensor for name, tensor in read_tensors(path).items()}
    if "affine_skip_connection" in tensors:
        tensors["W_skip"] = tensors.pop("affine_skip_connection").transpose(0, -1)
    if "threshold" not in tensors:
        return _plain(path)
    if path.name == "params.safetensors" and path.with_name("config.json").is_file():
        config = read_config(path.with_name("config.json"))
        _choice(config, "architecture", ["jump_relu"])
        place, output = (Place.named(config.get(f"hf_hook_point_{side}")) for side in ("in", "out"))
        return Found(tensors, place, None if output in (place, Place()) else output, model=config.get("model_name"))
    # The first release has no config, and only its folders say where each dictionary belongs.
    folders = path.parent.as_posix()
    numbers = re.findall(r"(?<![a-z])layer_(\d{1,6})", folders)
    layer = int(numbers[-1]) if numbers else None
    repository = re.search(r"gemma-scope-\w+-(?:pt|it)-(res|mlp|att|transcoders)\b(.*)", folders)
    if not repository:
        return Found(tensors, Place(None, layer))
    if repository[1] == "transcoders":
        return Found(tensors, Place(None, layer, "the MLP's input before its norm's weights"), Place("mlp_out", layer))
    return Found(
        tensors,
        Place(hook="the embedding") if "/embedding/" in repository[2] else Place(_GEMMA_SITES[repository[1]], layer),
    )
