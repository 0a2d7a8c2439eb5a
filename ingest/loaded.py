"""What `actdb.load_model` returns. Importing this loads no torch."""

from typing import Any


class LoadedModel:
    """A model on its device, to give as `model=`. Its memory is freed when the last reference to it goes."""

    def __init__(self, model: Any) -> None:
        self._model = model  # an InMemory of actdb.ingest.models

    def __repr__(self) -> str:
        return f"<{self._model.name}, loaded on {self._model.device} in {self._model.dtype}>"


def is_in_memory(model: object) -> bool:
    """Whether it is one of those, or a torch module."""
    return isinstance(model, LoadedModel) or hasattr(model, "named_modules")
