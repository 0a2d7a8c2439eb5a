"""The SQL function `context`, which shows a row's token within its prompt's text."""

import numpy as np
import pyarrow as pa

from actdb._util.errors import Error
from actdb.query.sql.quoting import parquet
from actdb.query.sql.scope import QueryScope

# `wanted` has the rows to show, and `n` tokens of context for each. In the prompt's text, the context runs from `low`
# to `high`, and the row's own tokens from `opens` to `closes`. A pooled row has several tokens. An imported row has
# none, and the last CASE makes its context NULL.
_QUERY = """
    WITH hit AS (SELECT wanted.i, wanted.n, r.* FROM wanted JOIN {rows} r USING (row)),
    span AS (
        SELECT i, any_value(hit.prompt_id) AS prompt_id, any_value(hit.token) AS token,
            min(t.char_start) AS low, max(t.char_end) AS high,
            min(t.char_start) FILTER (t.pos BETWEEN pos_start AND hit.pos) AS opens,
            max(t.char_end) FILTER (t.pos BETWEEN pos_start AND hit.pos) AS closes,
            max(t.char_end) FILTER (t.pos < pos_start) AS before
        FROM hit LEFT JOIN {tokens} t ON t.prompt_id = hit.prompt_id
            AND t.pos BETWEEN pos_start - n AND hit.pos + n AND t.char_end > 0
        GROUP BY i)
    SELECT CASE WHEN opens IS NULL  -- a token that the tokenizer added has no place in the text
        THEN concat(text[low + 1 : before], '[[', token, ']]', text[coalesce(before, low) + 1 : high])
        ELSE text[low + 1 : opens] || '[[' || text[opens + 1 : closes] || ']]' || text[closes + 1 : high] END
        || CASE WHEN token IS NOT NULL THEN '' END
    FROM span JOIN {prompts} USING (prompt_id) ORDER BY i"""


def context(scope: QueryScope, acts: pa.Array, n_tokens: pa.Array) -> pa.Array:
    sizes = n_tokens.to_numpy()
    if sizes.min() < 0:
        raise Error(f"context cannot show {sizes.min()} tokens on each side. Give 0 or more.")
    out = np.empty(len(acts), object)
    for stored_array, place, rows in scope.handles(acts).by_array():
        run, root = stored_array.values.run, scope.shared.store.root
        files = {name: parquet([root / "plans" / run.plan / f"{name}.parquet"]) for name in ("rows", "tokens")}
        query = _QUERY.format(prompts=parquet([root / "datasets" / run.dataset / "prompts.parquet"]), **files)
        with scope.shared.side_cursor() as cursor:
            cursor.register("wanted", pa.table({"i": np.arange(len(rows)), "row": rows, "n": sizes[place]}))
            out[place] = [text for (text,) in cursor.execute(query).fetchall()]
    return pa.array(out, pa.string())
