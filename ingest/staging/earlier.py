"""What a store has under a run's name already: a run to go on with, or one to replace and to copy rows from."""

from typing import Any

import numpy as np

from actdb.ingest.edits.donors import Donor
from actdb.ingest.engines.interface import Variant
from actdb.ingest.plans.matching import KeyedPrompts
from actdb.ingest.plans.plan import skips_special
from actdb.ingest.staging.stager import StagedRun
from actdb.ingest.workers.reuse import Reuse
from actdb.ingest.workers.unaudited import parts_without_audit
from actdb.store.files import file_checksum
from actdb.store.format.records import Run
from actdb.store.store import Contents, Store

_OF_PROMPTS = ("token_ids", "rows", "completions")  # the keys of a recipe that hash the plan


def as_recorded(recipe: dict[str, Any], run: Run) -> dict[str, Any]:
    """A recipe, to be compared with a run's. Early releases did not name the quantiser, and `config` covers it."""
    return {key: value for key, value in recipe.items() if key != "quantization" or key in run.recipe}


def is_wanted(store: Store, run: Run, recipe: dict[str, Any], staged: StagedRun) -> bool:
    """Whether a run is the very one that a call with `replace` asks for, so that the call only resumes it."""
    has_index = (run.dataset, run.plan) == (staged.draft.dataset.id, staged.draft.plan.id)
    return has_index and run.recipe == as_recorded(recipe, run) and not parts_without_audit(store, run)


def find_reuse(store: Store, contents: Contents, run: Run, staged: StagedRun, variant: Variant) -> Reuse | None:
    """The prompts that a replacement can copy from the old run. None if there are none, or it replaces nothing."""
    old = contents.find(run.name)
    if not old or old.id == run.id or run.sweep or run.feature_sets or run.attention or old.arrays != run.arrays:
        return None
    before, now = (
        {key: value for key, value in recipe.items() if key not in _OF_PROMPTS}
        for recipe in (old.recipe, as_recorded(run.recipe, old))
    )
    # Such an edit gives a prompt other values at another place in its dataset.
    goes_by_place = any(len(edit.positions.from_columns) or isinstance(edit.value, Donor) for edit in variant.common)
    if before != now or goes_by_place:
        return None
    plan, folder = contents.plans[old.plan], store.root / "plans" / old.plan
    if any(
        not (folder / name).is_file() or file_checksum(folder / name) != own for name, own in plan.checksums.items()
    ):
        return None
    theirs = KeyedPrompts.of(folder, plan, skip_special=skips_special(folder, plan))
    ours = KeyedPrompts.of(staged.draft.folder, staged.draft.plan, skip_special=staged.request.options.skip_special)
    # Rows that were never audited may be wrong, and right rows must not join them.
    is_missing = np.ones(old.layout.n_parts, bool)
    is_missing[sorted(set(store.committed_parts(old)) - set(parts_without_audit(store, old)))] = False
    n_missing_before = np.append(0, is_missing.cumsum())
    first_parts = theirs.first_rows // old.layout.rows_per_part
    last_parts = (np.append(theirs.first_rows[1:], plan.n_rows) - 1) // old.layout.rows_per_part
    is_there = n_missing_before[last_parts + 1] == n_missing_before[first_parts]
    places = theirs.places_of(ours)
    found = np.flatnonzero((places >= 0) & is_there[places])
    if not len(found):
        return None
    ids, places = ours.ids[found], places[found]
    return Reuse.of(old, ids, theirs.ids[places] - ids, theirs.first_rows[places] - ours.first_rows[found])
