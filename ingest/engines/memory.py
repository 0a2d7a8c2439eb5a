"""Telling a lack of memory from other failures."""

import re

import torch

# Only torch's own CUDA allocator raises OutOfMemoryError. The CPU's, and libraries such as cuBLAS, say it in words.
_WORDS = re.compile(r"can't allocate memory|out of memory|_ALLOC_FAILED|bad_alloc", re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_WORDS.search(str(error)))
