"""Whether two runs can be compared, row by row and score by score, and if not, why."""

from typing import Any

from actdb._util.errors import Error
from actdb._util.spelling import either, option
from actdb.query.sql.quoting import literal, parquet
from actdb.query.sql.session import Session
from actdb.query.sql.snapshot import Snapshot
from actdb.store.format.records import Run


def shared_arrays(a: Run, b: Run) -> list[tuple[str, int]]:
    return sorted({(s.site, s.layer) for s in a.arrays} & {(s.site, s.layer) for s in b.arrays})


def shared_scores(a: Run, b: Run) -> list[str]:
    return [name for name in a.recipe.get("score", []) if name in b.recipe.get("score", [])]


def shares_predictions(a: Run, b: Run) -> bool:
    return "predictions" in a.tables and "predictions" in b.tables


def check_aligned(session: Session, snapshot: Snapshot, a: Run, b: Run) -> None:
    for run in (a, b):
        if run.sweep:
            sweep = either("db.report", "actdb report")
            raise Error(f"Run {run.name!r} is a sweep. Its results come from {sweep}, and are in the scores view.")
        if not snapshot.is_complete(run):
            raise Error(f"Run {run.name!r} is incomplete. Finish it first, by repeating the same ingest.")
    if reason := _mismatch(session, snapshot, a, b):
        raise Error(f"Runs {a.name!r} and {b.name!r} do not line up: {reason}")


def _mismatch(session: Session, snapshot: Snapshot, a: Run, b: Run) -> str | None:
    """The first reason why the runs do not line up, with its remedy."""

    def first_difference(kind: str, file: str, columns: list[str], condition: str = "true") -> Any:
        """The first rows at which a file of the runs' datasets or plans differs, as two dicts; or None."""
        ids = [run.dataset if kind == "datasets" else run.plan for run in (a, b)]
        if ids[0] == ids[1]:
            return None
        paths = [snapshot.store.root / kind / folder / f"{file}.parquet" for folder in ids]
        left, right = (
            f"(SELECT struct_pack({', '.join(columns)}) AS s FROM {parquet([p])} WHERE {condition})" for p in paths
        )
        query = (
            f"SELECT l.s AS l, r.s AS r FROM {left} l POSITIONAL JOIN {right} r WHERE l.s IS DISTINCT FROM r.s LIMIT 1"
        )
        found = session.fetch(query).to_pylist()
        # A file that has ended gives NULL in every column.
        return [found[0][side] or dict.fromkeys(columns) for side in ("l", "r")] if found else None

    arrays, scores = shared_arrays(a, b), shared_scores(a, b)
    counts = [snapshot.contents.datasets[run.dataset].n_prompts for run in (a, b)]
    if counts[0] != counts[1]:
        return f"they have {counts[0]:,} and {counts[1]:,} prompts. Ingest the same prompts in both."
    if found := first_difference("datasets", "prompts", ["prompt_id", "text"]):
        texts = " and ".join(f"{row['text']!r:.60}" for row in found)
        return f"prompt {found[0]['prompt_id']} is {texts}. Ingest the same prompts, in the same order."
    if found := first_difference("plans", "tokens", ["prompt_id", "pos", "token_id"]):
        prompt, pos = min((row["prompt_id"], row["pos"]) for row in found if row["pos"] is not None)
        return (
            f"the tokens of prompt {prompt} differ from position {pos} on. "
            f"Ingest both with the same {option('max_tokens')} and the same tokenizer."
        )
    kept = [run.recipe.get("tokens") for run in (a, b)]
    # A pooled row has its last token's position, so positions alone cannot tell it from that token's own row.
    pooled_differently = kept[0] != kept[1] and any(tokens in ("mean", "max") for tokens in kept)
    if arrays and (pooled_differently or first_difference("plans", "rows", ["prompt_id", "pos"])):
        return (
            f"they keep different tokens ({kept[0] or 'imported'} and {kept[1] or 'imported'}). "
            f"Use the same {option('tokens')} in both."
        )
    for name in scores:
        if found := first_difference("plans", "completions", ["prompt_id", "token_ids"], f"name = {literal(name)}"):
            prompt = min(row["prompt_id"] for row in found if row["prompt_id"] is not None)
            return f"completion {name!r} of prompt {prompt} differs. Score the same completions in both."
    a_widths, b_widths = ({(s.site, s.layer): s.width for s in run.arrays} for run in (a, b))
    for site, layer in arrays:
        if a_widths[site, layer] != b_widths[site, layer]:
            return f"{site} is {a_widths[site, layer]} and {b_widths[site, layer]} wide. Compare models of one shape."
    if not arrays and not scores and not shares_predictions(a, b):
        return (
            f"they share no site and layer, and no score. Use the same {option('sites')} and {option('layers')} in "
            f"both, or the same {option('score')}, or {option('predictions', True)}."
        )
    return None
