"""The SQL function `context`, which shows a row's token within its prompt's text."""

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, listing
from actdb.query.sql.quoting import parquet
from actdb.query.sql.scope import QueryScope
from actdb.store.format.records import Run

# `wanted` has the rows to show, and `n` tokens of context for each. In the prompt's text, the context runs from `low`
# to `high`, and the row's own tokens from `opens` to `closes`. A pooled row has several tokens. An imported row has
# none, and the last CASE makes its context NULL.
_QUERY = """
    WITH hit AS ({hits}),
    span AS (
        SELECT i, any_value(hit.prompt_id) AS prompt_id, any_value(hit.token) AS token,
            min(t.char_start) AS low, max(t.char_end) AS high,
            min(t.char_start) FILTER (t.pos BETWEEN pos_start AND hit.pos) AS opens,
            max(t.char_end) FILTER (t.pos BETWEEN pos_start AND hit.pos) AS closes,
            max(t.char_end) FILTER (t.pos < pos_start) AS before
        FROM hit LEFT JOIN {tokens} t ON t.prompt_id = hit.prompt_id
            AND t.pos BETWEEN pos_start - n AND hit.pos + n AND t.char_end > 0
        GROUP BY i)
    SELECT i, CASE WHEN opens IS NULL  -- a token that the tokenizer added has no place in the text
        THEN concat(text[low + 1 : before], '[[', token, ']]', text[coalesce(before, low) + 1 : high])
        ELSE text[low + 1 : opens] || '[[' || text[opens + 1 : closes] || ']]' || text[closes + 1 : high] END
        || CASE WHEN token IS NOT NULL THEN '' END
    FROM span JOIN {prompts} USING (prompt_id)"""
_BY_ROW = "SELECT wanted.i, wanted.n, r.* FROM wanted JOIN {rows} r USING (row)"
_BY_TOKEN = """
    SELECT i, n, prompt_id, pos, t.token, coalesce(r.pos_start, pos) AS pos_start
    FROM wanted JOIN {tokens} t USING (prompt_id, pos) LEFT JOIN {rows} r USING (prompt_id, pos)"""


def context(scope: QueryScope, acts: pa.Array, n_tokens: pa.Array) -> pa.Array:
    sizes, out = n_tokens.to_numpy(), np.empty(len(acts), object)
    for stored_array, place, rows in scope.handles(acts).by_array():
        out[place] = _contexts(scope, stored_array.values.run, _BY_ROW, sizes[place], row=rows)
    return pa.array(out, pa.string())


def context_at(scope: QueryScope, runs: pa.Array, prompts: pa.Array, pos: pa.Array, n_tokens: pa.Array) -> pa.Array:
    """Of any token, whether or not it has a row. One that the run does not have gives NULL."""
    out, names = np.empty(len(runs), object), runs.dictionary_encode()
    for i, name in enumerate(names.dictionary.to_pylist()):
        if name not in scope.shared.runs:
            raise Error(f"context was given the run {name!r}. Runs: {listing(scope.shared.runs)}.")
        place = names.indices.to_numpy() == i
        keys = {"prompt_id": prompts.to_numpy()[place], "pos": pos.to_numpy()[place]}
        out[place] = _contexts(scope, scope.shared.runs[name], _BY_TOKEN, n_tokens.to_numpy()[place], **keys)
    return pa.array(out, pa.string())


def _contexts(scope: QueryScope, run: Run, hits: str, sizes: NDArray, **keys: NDArray) -> NDArray:
    if sizes.min() < 0:
        raise Error(f"context cannot show {sizes.min()} tokens on each side. Give 0 or more.")
    root, out = scope.shared.store.root, np.empty(len(sizes), object)
    files = {name: parquet([root / "plans" / run.plan / f"{name}.parquet"]) for name in ("rows", "tokens")}
    prompts = parquet([root / "datasets" / run.dataset / "prompts.parquet"])
    with scope.shared.side_cursor() as cursor:
        cursor.register("wanted", pa.table({"i": np.arange(len(sizes)), "n": sizes, **keys}))
        for i, text in cursor.execute(_QUERY.format(hits=hits.format(**files), prompts=prompts, **files)).fetchall():
            out[i] = text
    return out
