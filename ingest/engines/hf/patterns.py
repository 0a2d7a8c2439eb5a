"""Attention weights, worked out again from each layer's queries and keys, a tile of queries at a time.

The model's own kernel gives no weights. Ours are held to it: with the values, they must give its output.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb._util.spelling import option
from actdb.ingest.engines.encode import BadValue
from actdb.ingest.engines.hf.forward.passes import Passes
from actdb.ingest.engines.hf.forward.prefixes import Tree
from actdb.ingest.engines.hf.forward.schedule import Batch, NodeIndex, Schedule
from actdb.ingest.engines.hf.forward.watching import Call, watching
from actdb.ingest.engines.memory import running
from actdb.ingest.engines.precision import row_errors
from actdb.ingest.engines.rows import Collect
from actdb.ingest.engines.transfer import to_host
from actdb.store.format.attention import ATTENTION, KeptAttention

_TILE_VALUES = {"cpu": 1 << 20, "gpu": 1 << 26}  # weights at a time
_TILE_NODES = {"cpu": 64, "gpu": 512}  # a tile pays for the keys of all its queries, so they must lie close
_CHECKED_TOKENS = 9
_HIDDEN = -1e30  # a masked score. With -inf, the entropy would be 0 times infinity
# How far the median head may be from the kernel's output. In 16 bits an eager kernel rounds its scores.
_TOLERANCES = {4: 0.01, 2: 0.1}
_WORST_OVER_MEDIAN = 5  # in float32, the worst head may be this many times as far


@dataclass(frozen=True)
class _Tile:
    """Some queries of one sequence of a batch, and all keys that any of them may see."""

    sequence: int
    queries: Tensor
    keys: Tensor
    # In the terms of `Tree`: a query sees the keys that have it among their descendants.
    query_nodes: Tensor
    key_ends: Tensor
    key_pos: Tensor
    tokens: Tensor  # for each query, its token in the window
    pos: Tensor


class PatternReader:
    """Reads the attention of some tokens of a window. Sequence i is `token_ids[bounds[i] : bounds[i + 1]]`."""

    def __init__(
        self, passes: Passes, kept: KeptAttention, token_ids: NDArray, bounds: NDArray, tokens: NDArray
    ) -> None:
        # As a reader of the heads' outputs, it has those layers computed and audited.
        self.taps, self.tokens = [passes.anatomy.tap("attn_heads", layer) for layer in kept.layers], tokens
        self._passes, self._kept, self._token_ids = passes, kept, token_ids
        self._pos = tokens - bounds[bounds.searchsorted(tokens, "right") - 1]
        # Tokens that share a node are computed once. This has each one's place among the computed queries.
        self._computed, self._n_computed = np.zeros(len(tokens), np.int64), 0
        self._found: dict[int, list[list[Tensor]]] = defaultdict(list)  # by layer, and then by tile
        self._errors: dict[int, list[Tensor]] = defaultdict(list)

    def collector(self, nodes: NDArray, places: NDArray, device: torch.device) -> Collect:
        return lambda tap, values: None

    def around(self, schedule: Schedule) -> Callable[[Batch], AbstractContextManager[None]]:
        """What to enter for each of the schedule's passes."""
        ids = send(self._token_ids, self._passes.device)
        return partial(self._watching, NodeIndex(schedule.node_of_token, self.tokens), ids)

    @contextmanager
    def _watching(self, index: NodeIndex, ids: Tensor, batch: Batch) -> Iterator[None]:
        nodes, places = index.within(batch.nodes)
        nodes, firsts, inverse = np.unique(nodes, return_index=True, return_inverse=True)
        self._computed[places] = self._n_computed + inverse
        self._n_computed += len(nodes)
        tiles = list(self._tiles(batch, nodes, places[firsts]))
        with ExitStack() as stack:
            for layer in self._kept.layers if tiles else ():
                module = self._passes.model.get_submodule(self._passes.anatomy.attention(layer))
                stack.enter_context(watching(module, partial(self._read, layer, batch, tiles, ids)))
            yield

    def _tiles(self, batch: Batch, nodes: NDArray, places: NDArray) -> Iterator[_Tile]:
        device, width = self._passes.device, batch.inputs["input_ids"].shape[1]
        kind = "cpu" if device.type == "cpu" else "gpu"
        tree = batch.pack.key_tree if batch.pack else Tree(np.arange(width), np.full(width, width))
        n_inherited = len(tree.depth) - width
        span = max(1, min(_TILE_NODES[kind], _TILE_VALUES[kind] // (self._kept.n_heads * (int(tree.depth.max()) + 1))))
        sequences, queries = np.divmod(nodes, width)
        cuts = np.flatnonzero(np.diff(sequences) | np.diff(queries // span)) + 1
        for own in np.split(np.arange(len(nodes)), cuts) if len(nodes) else ():
            own_nodes = queries[own] + n_inherited
            stop = None if self._kept.sees_ahead else own_nodes[-1] + 1
            keys = np.flatnonzero(tree.end[:stop] > own_nodes[0])
            columns = queries[own], keys, own_nodes, tree.end[keys], tree.depth[keys]
            columns_of_tokens = self.tokens[places[own]], self._pos[places[own]]
            yield _Tile(int(sequences[own[0]]), *(send(one, device) for one in (*columns, *columns_of_tokens)))

    def _read(self, layer: int, batch: Batch, tiles: list[_Tile], ids: Tensor, call: Call) -> Callable[[Tensor], None]:
        key, value = batch.pack.with_inherited(call.key, call.value) if batch.pack else (call.key, call.value)
        has_plain_mask = call.mask is None or (isinstance(call.mask, Tensor) and call.mask.dim() == 4)
        if call.query.shape[1] != self._kept.n_heads or not has_plain_mask:
            raise self._refusal("its heads or masks are of a kind that actdb does not know")
        for tile in tiles:
            tile = _on(tile, key.device)
            weights, logs, is_seen = _weights(call, key, tile)
            scores = _scores(weights, logs, ids.to(key.device), tile)
            self._found[layer].append([*_largest(logs, weights, is_seen, tile, self._kept.k), scores])
        values = value[tile.sequence].index_select(1, tile.keys).float()
        ours = (weights.reshape(len(values), -1, len(tile.keys)) @ values).flatten(0, 1)

        def compare(output: Tensor) -> None:
            theirs = output[tile.sequence].index_select(0, tile.queries).transpose(0, 1).reshape(len(ours), -1)
            if theirs.shape != ours.shape:
                raise self._refusal("its heads are of a kind that actdb does not know")
            errors = row_errors(ours, theirs).float().nan_to_num(0, 1)
            error = errors.median()
            if output.dtype == torch.float32:
                error = torch.maximum(error, errors.max() / _WORST_OVER_MEDIAN)
            self._errors[layer].append(error)

        return compare

    def start_table(self, prompts: NDArray) -> Callable[[], pa.Table]:
        """Once the passes have run. `prompts` has each token's prompt. The result waits for the device."""
        if len(self._found) < len(self._kept.layers):
            raise self._refusal("it does not go through transformers' attention interface")
        arriving = {}
        for layer in self._kept.layers:
            columns = [torch.cat(pieces) for pieces in zip(*self._found.pop(layer), strict=True)]
            arriving[layer] = to_host([*columns, torch.stack(self._errors.pop(layer)).to(columns[0].device)])
        return lambda: pa.concat_tables(self._lines(layer, prompts, *wait()) for layer, wait in arriving.items())

    def _lines(self, layer: int, prompts: NDArray, *found: NDArray) -> pa.Table:
        key_pos, weights, counts, scores, errors = found
        n_heads = self._kept.n_heads
        if not np.isfinite(scores).all():
            is_bad = ~np.isfinite(scores.reshape(self._n_computed, -1).sum(1))
            raise BadValue(
                f"The attention of layer {layer} has NaN in prompt {prompts[is_bad[self._computed].argmax()]}. Use "
                f"{option('dtype', 'float32')}, or a weaker edit."
            )
        if errors.max() > _TOLERANCES[self._passes.model.dtype.itemsize]:
            raise self._refusal(
                f"in layer {layer}, softmax attention is at least {errors.max():.0%} from what its heads give"
            )
        is_seen, offsets = key_pos >= 0, np.append(0, counts.cumsum()).astype(np.int32)
        lists = [pa.ListArray.from_arrays(offsets, column[is_seen]) for column in (key_pos, weights)]
        lines = (self._computed[:, None] * n_heads + np.arange(n_heads)).ravel()
        keys = [np.full(len(lines), layer), lines % n_heads, prompts.repeat(n_heads), self._pos.repeat(n_heads)]
        return pa.table([*keys, *(one.take(lines) for one in lists), *scores.T[:, lines]], schema=ATTENTION)

    def _refusal(self, reason: str) -> BadValue:
        family = type(self._passes.model).__name__
        return BadValue(f"The attention of {family} cannot be kept: {reason}. Leave out {option('attention')}.")


def check_patterns(plain: Passes, kept: KeptAttention, context: int | None) -> None:
    """Refuse a model whose weights we cannot work out, by one random prompt, before anything is written."""
    n_ids = plain.model.get_input_embeddings().weight.shape[0]
    ids = np.random.default_rng(0).integers(n_ids, size=_CHECKED_TOKENS)[:context]
    bounds = np.array([0, len(ids)])
    reader = PatternReader(plain, kept, ids, bounds, np.arange(len(ids)))
    schedule = plain.schedule(ids, bounds, [reader], [])
    with running(plain.model, "show its attention", f"Leave out {option('attention')}."):
        plain.run_schedule(schedule, [reader], [], around=reader.around(schedule))
    reader.start_table(np.zeros_like(ids))()


def _on(tile: _Tile, device: torch.device) -> _Tile:
    """A model that is spread over several devices has its layers on different ones."""
    sequence, *tensors = vars(tile).values()
    return tile if tile.keys.device == device else _Tile(sequence, *(one.to(device) for one in tensors))


def _weights(call: Call, key: Tensor, tile: _Tile) -> tuple[Tensor, Tensor, Tensor]:
    """[heads, queries, keys] in float32; their logarithms; and whether each query sees each key."""
    queries = call.query[tile.sequence].index_select(1, tile.queries).float()
    keys = key[tile.sequence].index_select(1, tile.keys).float()
    queries = queries * (call.options.get("scaling") or queries.shape[2] ** -0.5)
    # The heads that share a key lie together, and are the queries of one product.
    scores = (queries.reshape(len(keys), -1, keys.shape[2]) @ keys.mT).view(*queries.shape[:2], -1)
    if cap := call.options.get("softcap"):
        scores.div_(cap).tanh_().mul_(cap)
    if call.mask is None:
        nodes = tile.query_nodes[:, None]
        is_seen = (nodes < tile.key_ends) & ((tile.keys <= nodes) | (not call.is_causal))
    else:
        mask = call.mask.expand(len(call.query), -1, call.query.shape[2], -1)[tile.sequence]
        mask = mask.index_select(1, tile.queries).index_select(2, tile.keys)
        is_seen = mask[0] if mask.dtype == torch.bool else mask[0] > torch.finfo(mask.dtype).min / 2
        if mask.dtype != torch.bool:  # it may hold a bias for each head, as under ALiBi
            scores += mask
    scores.masked_fill_(~is_seen, _HIDDEN)
    weights, logs = scores.softmax(2), scores.log_softmax(2)  # `exp` of the second is far slower
    if (sinks := call.options.get("s_aux")) is not None:  # a sink takes a share of the weight, and has no value
        left = torch.nn.functional.logsigmoid(scores.logsumexp(2, keepdim=True) - sinks.float()[:, None, None])
        weights, logs = weights * left.exp(), logs + left
    return weights, logs, is_seen


def _scores(weights: Tensor, logs: Tensor, ids: Tensor, tile: _Tile) -> Tensor:
    """[queries * heads, HEAD_SCORES]. A key that a query does not see has no weight, so its token does not matter."""
    key_pos, pos = tile.key_pos, tile.pos[:, None]
    key_tokens = (tile.tokens[:, None] - pos + key_pos).clamp(max=len(ids) - 1)
    own = ids[tile.tokens][:, None]
    duplicate = (ids[key_tokens] == own) & (key_pos < pos)
    induction = (ids[key_tokens - 1] == own) & (key_pos > 0) & (key_pos <= pos)
    kinds = torch.stack([key_pos == pos - 1, (key_pos == 0).expand_as(duplicate), duplicate, induction], 2)
    entropy = -torch.linalg.vecdot(weights, logs)
    return torch.cat([weights.transpose(0, 1) @ kinds.float(), entropy.T[:, :, None]], 2).flatten(0, 1)


def _largest(logs: Tensor, weights: Tensor, is_seen: Tensor, tile: _Tile, k: int | None) -> list[Tensor]:
    """By query and then head: the keys' positions, with -1 for one that is not seen; their weights; how many are."""
    key_pos = torch.where(is_seen, tile.key_pos, -1).int()[:, None].expand(-1, len(logs), -1)
    if k and k < len(tile.keys):
        # By the logarithms, since a weight may round to 0 and then tie with a key that is not seen.
        top, places = logs.transpose(0, 1).topk(k)
        key_pos, weights = key_pos.gather(2, places), top.exp()
    else:
        weights = weights.transpose(0, 1)
    return [key_pos.flatten(), weights.flatten(), (key_pos >= 0).sum(2).flatten()]
