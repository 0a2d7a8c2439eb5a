"""Faults to plant in the packed path. Each is a context manager."""

from unittest import mock

import torch
from torch.nn.functional import scaled_dot_product_attention

from actdb.ingest.engines.hf.forward import schedule
from actdb.ingest.engines.hf.forward.attention import Pack

_attend, _send_inputs = Pack.attend, schedule._on


def leak():
    """A token sees everything before it in its pack, also other prompts."""

    def attend(pack, query, key, value, scale):
        found = _attend(pack, query, key, value, scale)
        if pack._n_inherited:
            return found
        options = {"is_causal": True, "scale": scale, "enable_gqa": True}
        return scaled_dot_product_attention(query, key, value, **options).transpose(1, 2)

    return mock.patch.object(Pack, "attend", attend)


def _moved_positions(move):
    def send_inputs(device, **inputs):
        if "position_ids" in inputs:
            inputs["position_ids"] = move(inputs["position_ids"])
        return _send_inputs(device, **inputs)

    return mock.patch.object(schedule, "_on", send_inputs)


def positions():
    """A token's position is its index in the pack, as when position ids are dropped."""
    return _moved_positions(lambda ids: torch.arange(ids.shape[1])[None].numpy() % 128)


def late_positions():
    """Positions stop growing at 12, which is past the end of the self-check's prompts."""
    return _moved_positions(lambda ids: ids.clip(max=12))


def scale():
    def attend(pack, query, key, value, own):
        return _attend(pack, query, key, value, 1.5 * (own or query.shape[-1] ** -0.5))

    return mock.patch.object(Pack, "attend", attend)


def far_end(start):
    """Queries are scaled from this index of a pack on, as Llama 4 does."""

    def attend(pack, query, key, value, own):
        return _attend(pack, torch.cat([query[:, :, :start], 1.5 * query[:, :, start:]], 2), key, value, own)

    return mock.patch.object(Pack, "attend", attend)


FAULTS = {"leak": leak, "positions": positions, "scale": scale}
