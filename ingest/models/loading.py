"""Keeping one model in memory for as many runs as can use it."""

import gc
import weakref
from typing import Any

import torch

from actdb._util.errors import Error, require
from actdb._util.scratch import Scratch
from actdb._util.spelling import option
from actdb.ingest.models.attaching import attach, changes_ends, needs_head
from actdb.ingest.models.checkpoint import Checkpoint


class Loader:
    def __init__(self) -> None:
        self._model: Any = None
        self._key: object = None  # identifies the base in memory, or is None if that cannot be reused
        self._has_head = False
        self._adapted: Any = None  # PEFT's wrapper, while an adapter is on
        self._bare: object = None  # the base's `_state` as it was loaded

    def load(
        self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, device_map: Any, *, head: bool
    ) -> Any:
        """The model with its adapter on. What an earlier call returned must no longer be used."""
        adapter = checkpoint.adapter
        on_whole = bool(adapter and needs_head(adapter, checkpoint.skeleton()))
        self.load_base(checkpoint, dtype, device, device_map, head=head or on_whole)
        if not adapter:
            return self._model
        if any(parameter.is_meta for parameter in self._model.parameters()):
            raise Error("An adapter cannot go on a model that is partly offloaded. Merge it into its base first.")
        key, self._key = self._key, None  # so that a failure below leaves nothing to reuse
        self._adapted = attach(adapter, self._model)
        self._key = None if adapter.rewrites_base or changes_ends(adapter) else key
        return self._model

    def load_base(
        self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, device_map: Any, *, head: bool
    ) -> None:
        key = (checkpoint.base_fingerprint(), checkpoint.config_hash(), dtype, device, device_map)
        held, self._key = self._key, None  # so that a failure below leaves nothing to reuse
        if held != key or (head and not self._has_head) or not self._detach():
            if self._model is not None:
                self._model = self._adapted = None
                gc.collect()  # two models may not fit
            # A device map names the modules of the whole model, so it needs the head too.
            self._has_head = head or device_map is not None
            try:
                if device_map is not None:
                    self._model = _spread(checkpoint, dtype, device_map)
                elif checkpoint.quantization:  # many cannot be moved once they are loaded
                    require("accelerate", f"{checkpoint.name}, which is quantised,", "accelerate")
                    self._model = checkpoint.load(dtype, self._has_head, device_map={"": device})
                else:
                    self._model = checkpoint.load(dtype, self._has_head).to(device)
            except torch.OutOfMemoryError:
                raise Error(
                    f"{checkpoint.name} does not fit on {device}. Use a 16-bit {option('dtype')}, or "
                    f"{option('device_map', 'auto')}."
                ) from None
            self._bare = _state(self._model)
        self._key = key

    def _detach(self) -> bool:
        """Take off any adapter. False if it left traces, as trained biases and replaced modules do."""
        if self._adapted is not None:
            self._adapted.unload()
            self._adapted = None
        return _state(self._model) == self._bare


def _spread(checkpoint: Checkpoint, dtype: torch.dtype, device_map: Any) -> Any:
    require("accelerate", option("device_map"), "accelerate")
    scratch = Scratch()
    own = device_map if isinstance(device_map, str) else dict(device_map)
    model = checkpoint.load(dtype, True, device_map=own, offload_folder=str(scratch.path))
    weakref.finalize(model, scratch.close)
    return model


def _state(model: torch.nn.Module) -> object:
    """Changes if any tensor is replaced or written to."""
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {name: (tensor.data_ptr(), tensor.is_inference() or tensor._version) for name, tensor in tensors}
