"""Whether two runs can be compared, row by row and score by score, and if not, why."""

from typing import Any

from actdb._util.errors import Error
from actdb.query.sql.quoting import literal, parquet
from actdb.query.sql.session import Session
from actdb.query.sql.views import Snapshot
from actdb.store.format.records import Run


def shared_arrays(a: Run, b: Run) -> list[tuple[str, int]]:
    return sorted({(s.site, s.layer) for s in a.arrays} & {(s.site, s.layer) for s in b.arrays})


def shared_scores(a: Run, b: Run) -> list[str]:
    return [name for name in a.recipe.get("score", []) if name in b.recipe.get("score", [])]


def check_aligned(session: Session, snapshot: Snapshot, a: Run, b: Run) -> None:
    for run in (a, b):
        if run.sweep:
            raise Error(f"Run {run.name!r} is a sweep. Its results come from actdb sweep, and are in the scores view.")
        if run in snapshot.incomplete:
            raise Error(f"Run {run.name!r} is incomplete. Finish it first, with the same ingest command.")
    if reason := _reason(session, snapshot, a, b):
        raise Error(f"Runs {a.name!r} and {b.name!r} do not line up: {reason}")


def _reason(session: Session, snapshot: Snapshot, a: Run, b: Run) -> str | None:
    def first_difference(kind: str, file: str, columns: list[str], condition: str = "true") -> Any:
        paths = (snapshot.store.root / f"{kind}s" / getattr(run, kind) / f"{file}.parquet" for run in (a, b))
        left, right = (
            f"(SELECT struct_pack({', '.join(columns)}) AS s FROM {parquet([p])} WHERE {condition})" for p in paths
        )
        query = (
            f"SELECT l.s AS l, r.s AS r FROM {left} l POSITIONAL JOIN {right} r WHERE l.s IS DISTINCT FROM r.s LIMIT 1"
        )
        lines = [] if getattr(a, kind) == getattr(b, kind) else session.fetch(query).to_pylist()
        return [lines[0][side] or dict.fromkeys(columns) for side in "lr"] if lines else None

    arrays, scores = shared_arrays(a, b), shared_scores(a, b)
    counts = [snapshot.contents.datasets[run.dataset].n_prompts for run in (a, b)]
    if counts[0] != counts[1]:
        return f"they have {counts[0]:,} and {counts[1]:,} prompts. Ingest the same prompts in both."
    if found := first_difference("dataset", "prompts", ["prompt_id", "text"]):
        texts = " and ".join(f"{line['text']!r:.60}" for line in found)
        return f"prompt {found[0]['prompt_id']} is {texts}. Ingest the same prompts, in the same order."
    if found := first_difference("plan", "tokens", ["prompt_id", "pos", "token_id"]):
        prompt, pos = min((line["prompt_id"], line["pos"]) for line in found if line["pos"] is not None)
        return f"the tokens of prompt {prompt} differ from position {pos} on. Use the same tokenizer and --max-tokens."
    kept = [run.recipe.get("tokens") for run in (a, b)]
    pooled_apart = kept[0] != kept[1] and {"mean", "max"} & set(kept)
    if arrays and (pooled_apart or first_difference("plan", "rows", ["prompt_id", "pos"])):
        return (
            f"they keep different tokens ({kept[0] or 'imported'} and {kept[1] or 'imported'}). Use the same --tokens."
        )
    for name in scores:
        if found := first_difference("plan", "completions", ["prompt_id", "token_ids"], f"name = {literal(name)}"):
            prompt = min(line["prompt_id"] for line in found if line["prompt_id"] is not None)
            return f"completion {name!r} of prompt {prompt} differs. Score the same completions in both."
    widths = [{(s.site, s.layer): s.width for s in run.arrays} for run in (a, b)]
    for key in (key for key in arrays if widths[0][key] != widths[1][key]):
        return f"{key[0]} is {widths[0][key]} and {widths[1][key]} wide. Compare models of one shape."
    if not arrays and not scores:
        return "they share no site and layer, and no score. Ingest both with the same --sites, --layers or --score."
    return None
