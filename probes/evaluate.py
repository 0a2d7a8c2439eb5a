"""A saved probe on new rows: the report that training gives, with nothing trained."""

from dataclasses import replace

import numpy as np

from actdb._util.devices import choose_device
from actdb._util.errors import Error, notify
from actdb._util.spelling import option
from actdb.probes.estimators import from_saved, predictor_of
from actdb.probes.folds import Split
from actdb.probes.judging import describe_threshold, judge
from actdb.probes.labels import LabelledGroups
from actdb.probes.options import EvaluateOptions, ProbeOptions, as_names
from actdb.probes.origin import notice_other_roles, plain_key
from actdb.probes.reading import Reader
from actdb.probes.results import ProbeResults
from actdb.probes.thresholds import Control, Thresholds
from actdb.probes.validation import FoldModels
from actdb.query.select.rowset import RowSet
from actdb.query.sql.quoting import literal
from actdb.readouts.readout import misplaced, trained_at
from actdb.store.contents.vectors import SavedVector, check_is_probe

_NO_FOLDS = Split(np.zeros(1, np.uint64), np.zeros(1, np.int32), 1, 0)


def evaluate(saved: SavedVector, rows: RowSet, control: RowSet | None, given: EvaluateOptions) -> ProbeResults:
    check_is_probe(saved)
    check_fits(saved, rows)
    classes = None if saved.origin["classes"] is None else np.array(saved.origin["classes"])
    is_binary = classes is not None and len(classes) == 2
    if control and not is_binary:
        raise Error(f"{option('control')} sets the threshold of a probe of two classes, and {saved.name!r} is none.")
    if given.fpr is not None and not control and "threshold" in saved.origin and given.fpr != saved.origin["fpr"]:
        raise Error(f"Another {option('fpr')} needs another threshold. Give {option('control')} to set it on.")
    options, by = _options(saved, given), list(as_names(given.by))
    if given.label == "":  # every row gets one class, so that none is left out
        options = replace(options, label="0" if classes is None else _as_sql(classes.tolist()[0]))
    reader = Reader(options, choose_device(given.device), rows.session.memory)
    groups, fitted = LabelledGroups(rows, by, options), FoldModels(_NO_FOLDS, [predictor_of(saved)], 0, classes, 0)
    harmless = Control(control, rows, by, reader) if control else None
    lines, judged, probes = [], [], []
    for labelled in groups:
        if not labelled.readers:
            continue
        thresholds = Thresholds.given(saved.origin.get("threshold", 0.0)) if is_binary else None
        if harmless:
            examples = harmless.examples(groups.keys[labelled.group], groups.groups.stored_arrays[labelled.group])
            thresholds = harmless.thresholds(examples, fitted.models)
        found = judge(fitted, thresholds, reader.examples(labelled, classes), labelled, reader)
        if given.label == "":
            kept = {"flagged": found.line["false_positive_rate"]} if thresholds else {}
            found = replace(found, line=kept, tables={})
        line = {"n_test": found.n_predictions} | found.line | describe_threshold(classes, thresholds)
        lines.append(labelled.group)
        judged.append(replace(found, line=line))
        newer = {}
        if harmless:
            newer = {"threshold": line["threshold"], "fpr": options.fpr, "by": plain_key(groups.keys[labelled.group])}
            newer |= dict(zip(("site", "layer"), trained_at(saved), strict=True))
        probes.append(from_saved(replace(saved, origin=saved.origin | newer)))
    if not judged:
        raise Error(f"{options.label!r} is NULL in every row. Name a {option('label')}, or give '' for scores alone.")
    keys = dict(zip(by, (column.take(lines) for column in groups.groups.keys.columns), strict=True))
    return ProbeResults(keys, judged, probes, [], rows, options, has_labels=given.label != "")


def _as_sql(value: object) -> str:
    return (
        literal(value) if isinstance(value, str) else f"{value!r}::DOUBLE" if isinstance(value, float) else str(value)
    )


def _options(saved: SavedVector, given: EvaluateOptions) -> ProbeOptions:
    """As if the probe were to be trained on these rows."""
    origin = saved.origin
    if given.per is not None and not origin.get("pool"):
        raise Error(f"Probe {saved.name!r} has no pool, so it scores every row. Leave out {option('per')}.")
    return ProbeOptions(
        kind="mlp" if saved.later_layers else "logistic",
        label=given.label or origin.get("label", "label"),
        group=given.group,
        pool=origin.get("pool"),
        per=given.per or origin.get("per"),
        fpr=origin.get("fpr", ProbeOptions.fpr) if given.fpr is None else given.fpr,
    )


def check_fits(saved: SavedVector, rows: RowSet) -> None:
    """Refuse rows of another width, and give notice of another site, layer or role."""
    rows.require_rows()
    if rows.width != saved.weights.shape[1]:
        raise Error(
            f"The rows are {rows.width} wide, and probe {saved.name!r} takes {saved.weights.shape[1]}. Select the site "
            "and model that it was trained on."
        )
    notices = (misplaced(saved, one.values.spec.site, one.values.spec.layer) for one in rows.stored_arrays)
    if notice := next(filter(None, notices), None):
        notify(notice)
    if saved.origin.get("pool") and saved.origin.get("roles"):
        notice_other_roles(saved.origin["roles"], rows, f"The examples of probe {saved.name!r}")
