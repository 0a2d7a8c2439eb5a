"""Where a worker gets a run's model and tokenizer."""

from dataclasses import dataclass

from actdb.ingest.models.model import Model
from actdb.ingest.models.tokenizer import TokenizerSource


@dataclass(frozen=True)
class ModelSource:
    """A model in files travels to another process as their names. One in memory never leaves this process."""

    model: Model
    tokenizer: TokenizerSource

    def here(self) -> "ModelSource":
        """The same on this machine, which may not be the one that found the files."""
        return ModelSource(self.model.here(), self.tokenizer)
