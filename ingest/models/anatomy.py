"""Where each site lies in a model. It is found from the modules' names, and checked when the model is loaded."""

import re
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from actdb._util.errors import Error, listing
from actdb.ingest.models.classes import count_layers, find_blocks, models_around
from actdb.ingest.parsing import parse_indices
from actdb.store.format.records import SITE_NAME

SITES = ("resid_pre", "resid_post", "attn_out", "mlp_out", "attn_heads", "mlp_hidden", "final_norm")
HEAD_INPUTS = ("attn_q", "attn_k", "attn_v")
NAMED_SITES = (*SITES, "resid_mid", *HEAD_INPUTS)  # those of SITES are whole inputs or outputs, which any engine reads
_ATTENTION = ("self_attn", "attn", "attention", "self_attention")
_ATTENTION_PROJECTION = ("o_proj", "c_proj", "dense", "out_proj", "output.dense")
_OWN_PROJECTIONS = {
    "attn_q": ("q_proj", "self.query"),
    "attn_k": ("k_proj", "self.key"),
    "attn_v": ("v_proj", "self.value"),
}
_FUSED_IN_TURN = ("c_attn", "qkv_proj", "Wqkv")  # all queries, then all keys, then all values
_FUSED_BY_HEAD = ("query_key_value",)  # for each key: its queries, itself and its value
_MLP_NORM = ("pre_feedforward_layernorm", "post_attention_layernorm", "ln_2", "final_layer_norm")
_MLP = ("mlp", "feed_forward", "block_sparse_moe")
_MLP_PROJECTION = ("down_proj", "c_proj", "dense_4h_to_h", "fc2", "fc_out")
_FINAL_NORM = ("norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f")


@dataclass(frozen=True)
class Share:
    """Some columns of a vector: it is cut into `n_groups` equal groups, and each gives those from `start` to `stop`."""

    n_groups: int
    start: int
    stop: int


@dataclass(frozen=True)
class Tap:
    """A site at one layer: the input or output of one module. `width` is None when only a forward pass can tell."""

    site: str
    layer: int
    module: str
    is_input: bool
    width: int | None
    share: Share | None = None  # of a projection that gives more than this site


class Anatomy:
    """A model's shape and the paths of its modules, as plain values."""

    def __init__(self, model: nn.Module, config: Any) -> None:
        modules = dict(model.named_modules())
        # Each one's input width, if it is a projection.
        self._modules = {name: getattr(m, "in_features", getattr(m, "nx", None)) for name, m in modules.items()}
        self._outputs = {name: getattr(m, "out_features", getattr(m, "nf", None)) for name, m in modules.items()}
        self._prefix = f"{getattr(model, 'base_model_prefix', 'model')}."
        self._family = type(model).__name__
        self.n_layers = count_layers(config)
        self.width: int = config.hidden_size
        self.n_heads: int = getattr(config, "num_attention_heads", 0)
        self.has_experts = any("expert" in name for name in modules)
        self.sees_ahead = not any(getattr(module, "is_causal", False) for module in modules.values())
        self.blocks = find_blocks(model, self.n_layers)
        self._text_model = models_around(model, self.blocks)[-1]

    @property
    def output(self) -> Tap:
        """What the LM head reads."""
        return Tap("output", self.n_layers - 1, self._text_model, False, None)

    def block(self, layer: int) -> str:
        return f"{self.blocks}.{layer}"

    def has(self, module: str) -> bool:
        return module in self._modules

    def mlp(self, layer: int) -> str | None:
        return self._child(self.block(layer), _MLP)

    def attention(self, layer: int) -> str | None:
        return self._child(self.block(layer), _ATTENTION)

    @property
    def attention_layers(self) -> list[int]:
        """A hybrid model has other kinds of block too."""
        return [layer for layer in range(self.n_layers) if self.attention(layer)]

    def head_size(self, layer: int) -> int:
        width = self.tap("attn_heads", layer).width
        if not self.n_heads or not width or width % self.n_heads:
            raise Error(f"The inputs of {self._family}'s output projection do not divide into heads. Use dims.")
        return width // self.n_heads

    def is_ordered(self, tap: Tap) -> bool:
        """Whether a tap's layer says when it runs. A module path outside the blocks has only a guessed layer."""
        return tap.site in NAMED_SITES or tap == self.output or self.is_in_a_block(tap)

    def is_in_a_block(self, tap: Tap) -> bool:
        return tap.module.startswith(f"{self.blocks}.")

    def taps(self, sites: list[str], layers: object) -> list[Tap]:
        """Every site at every layer, in the order that a run keeps its arrays."""
        numbers = parse_indices(layers, self.n_layers)
        taps = {self.tap(site, layer) for site in sites for layer in numbers}
        return sorted(taps, key=lambda tap: (tap.site, tap.layer))

    def tap(self, site: str, layer: int) -> Tap:
        block = self.block(layer)
        if site in ("resid_pre", "resid_post"):
            return Tap(site, layer, block, site == "resid_pre", self.width)
        if site not in NAMED_SITES:
            return self._module_tap(site, layer)
        attention_projection = self._child(self.attention(layer), _ATTENTION_PROJECTION)
        if site in HEAD_INPUTS:
            found = attention_projection and self._head_input(site, layer)
            if not found:
                raise self._not_found(site)
            return found
        mlp = self.mlp(layer)
        mlp_projection = self._child(mlp or block, _MLP_PROJECTION)
        # Gemma 2 and OLMo 2 normalise each branch's output before adding it to the stream.
        post_norm = self._child(block, ("post_feedforward_layernorm",))
        has_no_pre_norm = post_norm and not self._child(block, _MLP_NORM[:1])  # as OLMo 2
        module = {
            "resid_mid": mlp if has_no_pre_norm else self._child(block, _MLP_NORM),
            "attn_heads": attention_projection,
            "mlp_hidden": mlp_projection,
            "attn_out": self._child(block, ("post_attention_layernorm",)) if post_norm else attention_projection,
            "mlp_out": post_norm or mlp_projection or mlp,
            "final_norm": self._child(self.blocks.rpartition(".")[0], _FINAL_NORM),
        }[site]
        if module is None and site == "resid_mid":
            raise Error(
                f"Site 'resid_mid' was not found in {self._family}, whose attention and MLP may run side by side. "
                "Use resid_pre, or a module path."
            )
        if module is None:
            raise self._not_found(site)
        if site == "resid_mid":
            return Tap(site, layer, module, True, self.width)
        if site in ("attn_heads", "mlp_hidden"):
            return Tap(site, layer, module, True, self._modules[module])
        return Tap(site, self.n_layers - 1 if site == "final_norm" else layer, module, False, self.width)

    def _not_found(self, site: str) -> Error:
        return Error(f"Site {site!r} was not found in {self._family}. Give a module path instead.")

    def _head_input(self, site: str, layer: int) -> Tap | None:
        """What a projection gives, before any norm or rotation. The layout is a guess until the model is loaded."""
        attention, size = self.attention(layer), self.head_size(layer)
        n_queries = self.n_heads * size
        if own := self._child(attention, _OWN_PROJECTIONS[site]):
            width = self._outputs[own]
            if site == "attn_q" and width == 2 * n_queries:  # each head's query, then its gate
                return Tap(site, layer, own, False, n_queries, Share(self.n_heads, 0, size))
            return Tap(site, layer, own, False, width) if width and not width % size else None
        fused = self._child(attention, (*_FUSED_IN_TURN, *_FUSED_BY_HEAD))
        n_keys, rest = divmod((self._outputs.get(fused or "") or 0) - n_queries, 2 * size)
        if not fused or n_keys < 1 or rest or self.n_heads % n_keys:
            return None
        n_groups = n_keys if fused.endswith(_FUSED_BY_HEAD) else 1
        sizes = [n_queries // n_groups, n_keys * size // n_groups, n_keys * size // n_groups]
        place = HEAD_INPUTS.index(site)
        share = Share(n_groups, sum(sizes[:place]), sum(sizes[: place + 1]))
        return Tap(site, layer, fused, False, n_groups * sizes[place], share)

    def _module_tap(self, site: str, layer: int) -> Tap:
        """A path within each block, or one from the model's root, which fixes its own layer.

        With `.input` after it, the tap is that module's input.
        """
        module = site.removesuffix(".input")
        if module != site and not any(name.endswith(site) for name in self._modules):
            return replace(self._module_tap(module, layer), site=site, is_input=True)
        if SITE_NAME.fullmatch(site):
            if (inside := f"{self.blocks}.{layer}.{site}") in self._modules:
                return Tap(site, layer, inside, False, None)
            for path in (site, site.removeprefix(self._prefix)):
                if path in self._modules:
                    match = re.match(rf"{re.escape(self.blocks)}\.(\d+)", path)
                    outside = 0 if re.search("emb|wte|wpe|drop", path) else self.n_layers - 1
                    return Tap(site, int(match[1]) if match else outside, path, False, None)
        start = f"{self.block(layer)}."
        children = [name.removeprefix(start) for name in self._modules if name.startswith(start)]
        raise Error(
            f"There is no site {site!r} in layer {layer}. Sites: {listing(NAMED_SITES)}. "
            f"Module paths in a block: {listing(children)}."
        )

    def _child(self, parent: str | None, names: tuple[str, ...]) -> str | None:
        """The path of the first of these children that the parent has."""
        if parent is None:
            return None
        paths = (f"{parent}.{name}".lstrip(".") for name in names)
        return next((path for path in paths if path in self._modules), None)
