"""What a machine can do at best, to hold ingest's speed against."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from actdb._util.scratch import Scratch
from actdb.ingest.engines.products import products

_FILE_BYTES = 64 << 20
_MOST_FILES = 32


def matmul_rate(device: torch.device, dtype: torch.dtype, seconds: float = 2) -> float:
    """Floating-point operations a second in large square products, by the faster kernel where ingest has two."""
    size = 8192 if device.type == "cuda" else 1024
    linear = torch.nn.Linear(size, size, bias=False, device=device, dtype=dtype).requires_grad_(False)
    rows = torch.randn(size, size, device=device, dtype=dtype)
    kernels: list[Callable[[torch.Tensor], torch.Tensor]] = [linear, *products([linear]).values()]
    rates = []
    for kernel in kernels:
        kernel(rows)[0, 0].item()
        n_products, started = 0, time.perf_counter()
        while not n_products or time.perf_counter() - started < seconds / len(kernels):
            # Reading a value waits for a GPU, so several products are queued first.
            results = [kernel(rows) for _ in range(8 if device.type == "cuda" else 1)]
            results[-1][0, 0].item()
            n_products += len(results)
        rates.append(2 * size**3 * n_products / (time.perf_counter() - started))
    return max(rates)


def operations_per_token(blocks: torch.nn.Module, config: Any) -> float:
    """In the products of these blocks: a multiplication and an addition for each weight that a token meets."""
    total = 0.0
    for name, weight in blocks.named_parameters():
        if weight.dim() == 2:
            total += weight.numel()
        elif weight.dim() == 3 and "experts" in name:  # stacked, and a token goes to only a few
            total += weight[0].numel() * getattr(config, "num_experts_per_tok", 1)
    return 2 * total


def disk_rate(folder: Path, seconds: float = 2) -> float:
    """Bytes a second in plain synced writes of new files."""
    data = np.random.default_rng(0).bytes(_FILE_BYTES)
    with Scratch(folder) as scratch:
        n_files, started = 0, time.perf_counter()
        while not n_files or (n_files < _MOST_FILES and time.perf_counter() - started < seconds):
            with (scratch / str(n_files)).open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            n_files += 1
        return n_files * _FILE_BYTES / (time.perf_counter() - started)
