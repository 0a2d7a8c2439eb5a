"""A probe outside its store: one safetensors file, and the torch module that reads it. docs/format.md has its keys."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import torch
from torch import Tensor, nn

from actdb._util.errors import Error, first_line
from actdb.readouts.pooling import shares
from actdb.readouts.pools import Pool
from actdb.readouts.readout import Readout, trained_at
from actdb.store.contents.vectors import SavedVector, check_is_probe
from actdb.store.files import replacing, writing_to

_FORMAT = "actdb probe 1"
_FACTS = ("model", "site", "layer", "tokens", "roles", "pool", "classes", "positive", "threshold", "fpr")


def export_probe(saved: SavedVector, path: str | os.PathLike[str]) -> None:
    check_is_probe(saved)
    if Path(path).suffix.lower() != ".safetensors":
        raise Error(f"A probe cannot be exported to {str(path)!r}. End the name in .safetensors.")
    readout = Readout.of(saved)
    *hidden, (weights, bias) = readout.layers
    n_values = len(bias) - readout.n_heads
    tensors = {"weight": weights[:n_values], "bias": bias[:n_values]}
    if readout.n_heads:
        tensors["query"] = weights[n_values:]  # its bias is left out, since a softmax ignores it
    for i, layer in enumerate(hidden):
        tensors |= {f"hidden.{i}.weight": layer[0], f"hidden.{i}.bias": layer[1]}
    classes = saved.origin["classes"] or []
    usual = {"positive": classes[1], "threshold": 0.0} if len(classes) == 2 else {}
    known = usual | saved.origin | dict(zip(("site", "layer"), trained_at(saved), strict=True))
    metadata = {"format": _FORMAT, "probe": json.dumps({name: known.get(name) for name in _FACTS})}
    with writing_to(path), replacing(Path(path).expanduser()) as temporary:
        stored = {name: np.ascontiguousarray(values, np.float32) for name, values in tensors.items()}
        temporary.write_bytes(safetensors.numpy.save(stored, metadata))


class ProbeModule(nn.Module):
    """An exported probe. Made by `actdb.load_probe`. Scores above `threshold` mean the class `positive`."""

    def __init__(self, readout: Readout, facts: dict[str, Any]) -> None:
        super().__init__()
        self.model: str | None = facts["model"]
        self.site: str | None = facts["site"]
        self.layer: int | None = facts["layer"]
        self.tokens: str | None = facts["tokens"]
        self.roles: list[str] | None = facts["roles"]
        self.pool: str | None = facts["pool"]
        self.classes: list[Any] | None = facts["classes"]
        self.positive: Any = facts["positive"]
        self.threshold: float | None = facts["threshold"]
        self.fpr: float | None = facts["fpr"]
        self._pool = readout.pool
        # Their bits are kept as integers, so that casting a parent model to 16 bits does not round them.
        for i, tensor in enumerate(tensor for layer in readout.layers for tensor in layer):
            self.register_buffer(f"_bits_{i}", tensor.view(torch.int32))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in _FACTS)

    def forward(self, rows: Tensor, mask: Tensor | None = None) -> Tensor:
        """A score for each of the rows [..., width]; with a pool, for each example [..., tokens, width].

        `mask` [..., tokens] is 0 at the tokens to leave out. A probe of many classes adds a last dimension.
        """
        tensors = [bits.view(torch.float32) for bits in self.buffers()]
        readout = Readout(tuple(zip(tensors[::2], tensors[1::2], strict=True)), self._pool)
        rows = torch.as_tensor(rows)
        wanted = "tokens, " if self._pool else ""
        if rows.dim() < (2 if self._pool else 1) or rows.shape[-1] != readout.width:
            raise Error(f"The rows have shape {list(rows.shape)}. Give [..., {wanted}{readout.width}].")
        if mask is not None and not self._pool:
            raise Error("This probe has no pool, so it scores every row. Leave out the mask.")
        # In float32 whatever the model's type, since 16 bits would move scores across the threshold.
        with torch.autocast(rows.device.type, enabled=False):
            scores: Tensor = readout.converted(lambda one: one.to(rows.device)).outputs(rows.float())
            if self._pool:
                scores = _pooled_within(self._pool, scores, mask)
        return scores.squeeze(-1)


def _pooled_within(pool: Pool, outputs: Tensor, mask: Tensor | None) -> Tensor:
    shape = outputs.shape[:-1]
    is_real = outputs.new_ones(shape, dtype=torch.bool) if mask is None else torch.as_tensor(mask).to(outputs) != 0
    if is_real.shape != shape:
        raise Error(f"The mask has shape {list(is_real.shape)}. Give one value for each token: {list(shape)}.")
    if not is_real.any(-1).all():
        raise Error("An example has no tokens, so it has no score. Leave it out.")
    # The tokens that count move to the front, in their order.
    is_real, order = is_real.reshape(-1, shape[-1]).sort(dim=-1, descending=True, stable=True)
    outputs = outputs.reshape(*is_real.shape, -1).take_along_dim(order[..., None], 1).where(is_real[..., None], 0)
    return shares(pool, outputs.movedim(1, -1), is_real).sum(-1).reshape(*shape[:-1], -1)


def load_probe(path: str | os.PathLike[str]) -> ProbeModule:
    remedy = "Give a file that export_probe wrote."
    try:
        with safetensors.safe_open(Path(path).expanduser(), "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).float() for name in file.keys()}  # noqa: SIM118 (it is no dict)
    except (OSError, safetensors.SafetensorError) as error:
        raise Error(f"Cannot read {path} ({first_line(error)}). {remedy}") from None
    if metadata.get("format") != _FORMAT:
        raise Error(f"{path} is not in the format {_FORMAT!r}. {remedy} If it is one, upgrade actdb.")
    try:
        facts = json.loads(metadata["probe"])
        module = ProbeModule(_readout(tensors, Pool.parse(facts["pool"]) if facts["pool"] else None), facts)
    except (KeyError, TypeError, ValueError, RuntimeError, IndexError) as error:
        raise Error(f"{path} is damaged ({type(error).__name__}: {first_line(error)}). Export it again.") from None
    return module


def _readout(tensors: dict[str, Tensor], pool: Pool | None) -> Readout:
    n_hidden = sum(name.startswith("hidden.") for name in tensors) // 2
    hidden = [(tensors[f"hidden.{i}.weight"], tensors[f"hidden.{i}.bias"]) for i in range(n_hidden)]
    weights, bias = tensors["weight"], tensors["bias"]
    if pool and pool.n_heads:
        weights, bias = torch.cat([weights, tensors["query"]]), torch.cat([bias, torch.zeros(len(tensors["query"]))])
    readout = Readout((*hidden, (weights, bias)), pool)
    if not readout.row_scores(readout.outputs(torch.ones(1, readout.width))).isfinite().all():
        raise ValueError("it holds NaN or infinity")
    return readout
