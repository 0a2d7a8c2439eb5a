"""What a job needs to know of a model, whether that lies in files or in memory."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import torch
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from actdb.ingest.models.adapter import Adapter
from actdb.ingest.models.known_folders import Folders
from actdb.store.local import content_id

# These do not change what a model computes.
_IDLE_CONFIG_KEYS = {"transformers_version", "_name_or_path", "architectures", "dtype", "torch_dtype", "use_cache"}
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


class Model(ABC):
    name: str
    step: int | None
    adapter: Adapter | None  # one that has yet to be put on the weights

    @property
    @abstractmethod
    def config(self) -> Any: ...

    @abstractmethod
    def fingerprint(self) -> str: ...

    @abstractmethod
    def config_hash(self) -> str: ...

    @abstractmethod
    def folders(self) -> list[Folders]:
        """Where on this machine it, or a model with its head, may be found later."""

    def head_hash(self) -> str | None:
        """For a model that may never be saved: what tells a saved one with the same final norm and head."""
        return None

    @abstractmethod
    def stop_ids(self) -> list[int]:
        """The tokens that end a continuation."""

    @abstractmethod
    def here(self) -> "Model":
        """The same model on this machine, which may not be the one that found it."""

    @abstractmethod
    def skeleton(self) -> torch.nn.Module:
        """The modules, with no head. They need not hold weights."""

    @abstractmethod
    def load_copy(self) -> Any:
        """The model with its head, in float32, for the caller to train."""

    @abstractmethod
    def load_ends(self, blocks: str) -> Any:
        """The same without the stack of blocks at that path: the embeddings, the final norm and the head."""

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @cached_property
    def context(self) -> int | None:
        """The most tokens that it reads, if there is a limit."""
        config = self.text_config
        stated = next((getattr(config, key) for key in _CONTEXT_KEYS if getattr(config, key, None)), None)
        if not isinstance(stated, int) or stated < 0:
            return None
        if rope := getattr(config, "rope_parameters", None):
            # Whoever turns on YaRN often leaves the stated length as it was. Dynamic scaling is not followed past
            # that length, where a prompt's rotations would depend on the prompts that ran before it.
            original = rope.get("original_max_position_embeddings")
            is_stretched = rope.get("rope_type") in ("yarn", "linear") and original
            return max(stated, int(original * (rope.get("factor") or 1))) if is_stretched else stated
        # RoBERTa and its like number the positions from just past the padding token's id.
        tables = [module for name, module in self.skeleton().named_modules() if name.endswith("position_embeddings")]
        padding = getattr(tables[0], "padding_idx", None) if tables else None
        return stated if padding is None else stated - int(padding) - 1

    @property
    def quantization(self) -> str | None:
        """The method that its weights are quantised by, if transformers has a quantiser for that."""
        method = named_quantization(self.config)
        return method if method == "bitsandbytes" or method in AUTO_QUANTIZATION_CONFIG_MAPPING else None

    @property
    def plain_attention_length(self) -> float:
        """The longest prompt for which sliding windows, chunks and length-dependent scales change nothing."""
        config = self.text_config
        limits = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "window_size")]
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            limits.append(rope.get("original_max_position_embeddings") or config.original_max_position_embeddings)
        limits.append(self.largest_pack)
        return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=math.inf)

    @property
    def largest_pack(self) -> int | None:
        """From this index on, Llama 4 scales a query by its index in the pass, which in a pack is not its position."""
        config = self.text_config
        return max(1, int(config.floor_scale) - 1) if getattr(config, "attn_temperature_tuning", False) else None

    @property
    def needs_eager_attention(self) -> bool:
        """The fused attention kernel has no soft cap, and some versions of transformers drop it in silence."""
        return bool(getattr(self.text_config, "attn_logit_softcapping", None))

    def default_dtype(self, *, on_gpu: bool) -> str:
        saved = str(self.config.dtype).removeprefix("torch.")
        return saved if on_gpu and saved in ("float16", "bfloat16") else "float32"


def named_quantization(config: Any) -> str | None:
    found = getattr(config, "quantization_config", None) or getattr(config.get_text_config(), "quantization_config", {})
    settings = found.to_dict() if hasattr(found, "to_dict") else found
    if not settings or not isinstance(settings, dict):
        return None
    method = settings.get("quant_method") or "bitsandbytes"  # which older configs do not name
    return str(getattr(method, "value", method))


def hash_config(raw: dict[str, Any]) -> str:
    """`raw` is what a config.json holds."""
    return content_id({key: value for key, value in raw.items() if key not in _IDLE_CONFIG_KEYS})
