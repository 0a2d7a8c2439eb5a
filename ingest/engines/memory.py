"""Telling a lack of memory from other failures."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from actdb._util.errors import Error, first_line

# Only torch's own CUDA allocator raises OutOfMemoryError. The CPU's, and libraries such as cuBLAS, say it in words.
_WORDS = re.compile(r"can't allocate memory|out of memory|_ALLOC_FAILED|bad_alloc", re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_WORDS.search(str(error)))


@contextmanager
def running(model: torch.nn.Module, how: str, remedy: str = "Give another model.") -> Iterator[None]:
    """Around the first trial of a model's own code. If that fails, and not for memory, the model is refused."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Error) or is_out_of_memory(error):
            raise
        raise Error(f"{type(model).__name__} does not {how} ({first_line(error)}). {remedy}") from error
