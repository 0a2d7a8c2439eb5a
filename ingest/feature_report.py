"""Saying how each dictionary did on a run's rows. On the wrong rows it gives plausible nonsense, and no error."""

from typing import Any

from actdb._util.errors import notify
from actdb._util.spelling import option
from actdb.store.contents.features import Fit, StoredSet, fits
from actdb.store.store import Store

_LEAST_JUDGED_ROWS = 16
_LEAST_EXPLAINED = 0.5


def report_features(store: Store, sets: list[StoredSet]) -> tuple[dict[str, Any], ...]:
    """A line for each set, as in the view `feature_sets`."""
    committed = {holder.id: store.committed_parts(holder) for stored in sets for holder, _ in stored.holders}
    lines = []
    for stored in sets:
        whole, later = fits(store, stored, committed)
        about = stored.about
        if about.dictionary_id and (doubt := _doubt(whole, later)):
            place = f"{about.site} at layer {about.layer} of run {stored.run.name!r}"
            notify(f"Dictionary {about.dictionary!r}, on {place}, {doubt}")
        line = {"run": stored.run.name, "dictionary": about.dictionary, "site": about.site, "layer": about.layer}
        lines.append(
            line | {name: getattr(whole, name) for name in ("n_rows", "features_per_row", "variance_explained")}
        )
    return tuple(lines)


def _doubt(whole: Fit, later: Fit) -> str | None:
    remedy = (
        "That suggests another layer, site or model than it was trained on. If TransformerLens centred its training "
        f"rows, save it with {option('center', True)}."
    )
    judged = later if later.n_rows >= _LEAST_JUDGED_ROWS else whole
    if judged.n_rows < _LEAST_JUDGED_ROWS:
        return None
    if judged.n_active < judged.n_rows:
        return f"has only {judged.features_per_row:.2g} features a row. {remedy}"
    if _is_poor(judged):
        return f"explains only {judged.variance_explained:.0%} of the variance. {remedy}"
    if _is_poor(whole):
        return (
            f"explains {judged.variance_explained or 0:.0%} of the variance, but {whole.variance_explained:.0%} with "
            "first tokens. It may not have been trained on those: leave them out with pos > 0."
        )
    return None


def _is_poor(fit: Fit) -> bool:
    return fit.variance_explained is not None and fit.variance_explained < _LEAST_EXPLAINED
