"""Turning computed rows into what is stored: cast, checked, measured, and copied to the host."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from actdb._util.errors import Error
from actdb.ingest.engines.transfer import to_host
from actdb.store.format.casting import norms_of, refusal, to_stored
from actdb.store.format.parts import Block
from actdb.store.format.records import ArraySpec


class BadValue(Error):
    """A value that cannot be stored. The same recipe would meet it again."""


def encode(tensors: list[Tensor], arrays: tuple[ArraySpec, ...], name_row: Callable[[int], str]) -> Block:
    return start_encoding(tensors, arrays, name_row)()


def start_encoding(
    tensors: list[Tensor], arrays: tuple[ArraySpec, ...], name_row: Callable[[int], str]
) -> Callable[[], Block]:
    """Queue the work on the device, and return a function that waits for the result."""
    stored = [to_stored(tensor, spec.encoding) for tensor, spec in zip(tensors, arrays, strict=True)]
    arrived = to_host([*stored, torch.stack([norms_of(values) for values in stored], 1)])

    def finish() -> Block:
        *values_on_host, norms = arrived()
        if not np.isfinite(norms).all():
            for given, values, spec in zip(tensors, stored, arrays, strict=True):
                if found := refusal(given, values, spec.encoding):
                    row, reason = found
                    raise BadValue(f"{spec.site} at layer {spec.layer}, {name_row(row)}, {reason}")
        return Block(values_on_host, norms)

    return finish
