"""The sections that say how much changed: rows, predictions and scores."""

from collections.abc import Iterator

from actdb.reports.change_plots import drift_curves, prediction_curves
from actdb.reports.comparison import code
from actdb.reports.comparison.section import Material, Section, most_moved, pooled
from actdb.reports.templates import as_png


def amount_sections(material: Material) -> Iterator[Section]:
    if len(material.results.table):
        yield _drift(material)
    if any(material.predictions.table["n_tokens"].to_pylist()):
        yield _predictions(material)
    if len(material.results.scores):
        yield _scores(material)


def _drift(material: Material) -> Section:
    lines = material.results.table.to_pylist()
    overall = pooled(lines, ["run", "step", "site", "layer"]) if material.comparison.by else lines
    text = (
        "Relative distance is how far a token's row moved, as a share of its length, and cosine is 1 if it kept its "
        "direction. Centroid shift is how far the mean row moved, and CKA is 1 if the rows kept their arrangement."
    )
    finding = ""
    if moved := most_moved(material.of_last(material.results.table)):
        share = moved["relative_distance"]
        finding = f"The rows moved most at {moved['site']}, layer {moved['layer']}: by {share:.1%} of their length."
    png = as_png(drift_curves(overall, [], [], None))
    return Section("How far each layer moved", text, lines, code.drift(material.comparison), png, finding)


def _predictions(material: Material) -> Section:
    text = (
        "After each token, a model gives a probability to every token that could come next. KL is how far those "
        "moved, in nats: 0 is no change. The loss is the surprise at the token that really came, so a rise means "
        "that the model fits these prompts worse. top_changed is how often another token became the likeliest. "
        "The table has how many tokens that is over, as n_tokens, and how many KL is, as n_rows."
    )
    last, facts = material.predictions.overall[material.last.name], []
    if last["kl"] is not None:
        facts.append(f"the mean KL is {last['kl']:.3g} nats")
    if last["loss_change"] is not None:
        facts.append(f"the loss changed by {last['loss_change']:+.3g}")
    if last["top_changed"] is not None:
        facts.append(f"the likeliest next token changed {last['top_changed']:.0%} of the time")
    finding = f"In the predictions, {'; '.join(facts)}." if facts else ""
    lines = material.predictions.table.to_pylist()
    png = as_png(prediction_curves(lines, material.comparison.by, None))
    return Section("How the predictions changed", text, lines, code.predictions(material.comparison), png, finding)


def _scores(material: Material) -> Section:
    lines = material.results.scores.to_pylist()
    text = "A score is the log-probability of a given completion. Each change has its 95% interval."
    first = [line for line in lines if line["name"] == lines[0]["name"]]
    png = as_png(drift_curves([], first, material.comparison.by, None))
    return Section("How the scores changed", text, lines, code.call(material.comparison, "scores"), png)
