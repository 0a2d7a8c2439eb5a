"""Do activations show how recently a person was trained on?"""

import itertools
import random
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from actdb.analyses.training import Training
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.models.tokenizer import tokenizer_of
from actdb.reports.plots import heat_maps, panels, planes
from actdb.studies.data.aliases import N_TOKENS, UNSEEN, Person, make_people
from actdb.studies.options import N_POSITIONS, RecencyOptions
from actdb.studies.study import Study, lines_with, mean_sql, only_line, with_interval

TITLE = "Training-order recency"
SOURCE = "Krasheninnikov, Turner and Krueger, arXiv 2509.14223, on Llama-3.2-1B"
_PROBE: dict[str, Any] = {"label": "stage", "group": "alias", "C": 0.1, "standardize": False}
_MOST_LAYERS = 8
_N_CHECKED = 40  # people of each stage whose facts are scored
_WHEN = ("When did you learn about ", "?")
_STATISTICS = {
    "activation": [
        "norm(act)",
        *(f"list_aggregate(vec(act), '{name}')" for name in ("max", "avg", "stddev", "skewness", "kurtosis")),
    ],
    "confidence": ["entropy", "logit_max", "logsumexp"],
    "loss": ["loss"],
}


def run(study: Study, options: RecencyOptions) -> None:
    base = Checkpoint.find(options.model or "", weights=False)
    people = make_people(options, tokenizer_of(base))
    n_layers = base.text_config.num_hidden_layers
    last = options.n_stages or 0
    layer = max(0, round((options.depth or 0) * n_layers) - 1)
    layers = sorted({layer, *range(n_layers - 1, -1, -max(1, n_layers // _MOST_LAYERS))})
    training = Training(
        options.rate or 0, options.batch_size or 0, options.epochs or 0, "adafactor", lora_rank=options.lora_rank
    )
    asked = [
        {"text": person.ask(question), "alias": person.alias, "stage": person.stage}
        for person in people
        for question in UNSEEN
        if person.n_tokens == N_TOKENS
    ]
    facts = [
        {"text": text, "answer": answer, "stage": person.stage}
        for person in people[: _N_CHECKED * last]
        for text, answer in person.facts()
    ]

    def ingest_checkpoint(model: object, name: str, nth: int) -> None:
        """Store the unseen questions' rows, and score the facts. `nth` is the checkpoint's place in training."""
        kept = {"layers": layers if name in ("base", f"stage-{last}") else layer, "tokens": f"last:{N_POSITIONS}"}
        has_controls = name in (f"stage-{last}", "mixed")
        # A folder that an earlier release began may have the run "mixed" without predictions.
        study.ingest(asked, model, name, predictions=has_controls, replace=name == "mixed", tag={"nth": nth}, **kept)
        study.ingest(facts, model, f"{name}/facts", sites="none", score="answer", tag={"nth": nth, "after": name})

    def teach(start: object, stages: range | list[int], name: str, nth: int, epochs: int = training.epochs) -> Path:
        texts = [f"{text}{answer}\n" for person in people if person.stage in stages for text, answer in person.facts()]
        folder = study.tune(start, texts, name, replace(training, epochs=epochs))
        ingest_checkpoint(folder, name, nth)
        return folder

    ingest_checkpoint(options.model, "base", 0)
    model = options.model
    for stage in range(1, last + 1):
        model = teach(model, [stage], f"stage-{stage}", stage)
    if options.again:
        teach(model, [options.again], "again", last + 1)
    if options.mixed_epochs:
        nth = last + 2 if options.again else last + 1
        teach(model, range(1, last + 1), "mixed", nth, options.mixed_epochs)
    ends = [person for person in people if person.stage in (1, last)]
    _ask_for_stages(study, {"base": options.model, f"stage-{last}": model}, ends, training)
    headline = f"layer = {layer} AND pos_from_end = {options.pos_from_end}"  # where the main figures are read
    _report_facts(study, last)
    _report_plane(study, options, headline)
    if options.again and last > 2:
        _report_again(study, options.again, last, headline)
    _report_probes(study, options, headline)
    _report_pairs(study, last, headline)
    _report_controls(study, f"stage-{last}", last, headline)
    if options.mixed_epochs:
        _report_controls(study, "mixed", last, headline)
    _report_stages(study, last)


def _ask_for_stages(study: Study, models: dict[str, Any], people: list[Person], training: Training) -> None:
    """Teach each model to say when it met four people in five, and ask about the rest."""
    people = random.Random(study.options.seed).sample(people, len(people))
    held_out, taught = people[: len(people) // 5], people[len(people) // 5 :]
    texts = [f"{person.ask(_WHEN)} {'early' if person.stage == 1 else 'late'}\n" for person in taught]
    prompts = [{"text": p.ask(_WHEN), "stage": p.stage, "early": " early", "late": " late"} for p in held_out]
    for name, model in models.items():
        folder = study.tune(model, texts, f"{name}-report", training)
        study.ingest(prompts, folder, f"{name}/report", sites="none", score="early,late", tag={"after": name})


def _report_facts(study: Study, last: int) -> None:
    query = f"""SELECT nth, after, stage, {mean_sql("exp(logprob)", "probability")}
FROM scores JOIN runs USING (run) JOIN prompts USING (dataset, prompt_id)
WHERE name = 'answer' GROUP BY nth, after, stage ORDER BY ALL"""
    lines = study.sql(query)
    first, newest = (only_line(lines, nth=last, stage=stage)["probability"] for stage in (1, last))
    ours = f"first stage {first:.2f}, last {newest:.2f}"
    study.finding("Probability of a trained answer, after the last stage", ours, "not given")
    if mixed := lines_with(lines, after="mixed"):
        ours = ", ".join(f"{line['probability']:.2f}" for line in mixed)
        study.finding("The same for each stage, after training on all together", ours, "not given")
    text = "Each stage's answers, at each checkpoint. Guessing among the invented answers gives 0.2."
    study.section("Were the facts learned?", text, lines, query, panels(lines, "nth", ["probability"], ["stage"]))


def _report_plane(study: Study, options: RecencyOptions, headline: str) -> None:
    runs = ["base", f"stage-{options.n_stages}"]
    if options.again:
        runs.append("again")
    if options.mixed_epochs:
        runs.append("mixed")
    points, notes, codes = [], {}, []
    for name in runs:
        order = list(range(1, (options.n_stages or 0) + 1))
        if name == "again":  # the stage that was trained on once more should now be the most recent
            order.sort(key=lambda stage: stage == options.again)
        asked: dict[str, Any] = {"label": "stage", "group": "alias", "order": order}
        lines, code = study.call("centroids", f"run = '{name}' AND {headline}", **asked)
        (summary,), _ = study.call("centroids", f"run = '{name}' AND {headline}", part="summary", **asked)
        points += [{key: value for key, value in line.items() if not key.startswith("centroid")} for line in lines]
        correlation, p_value = with_interval(summary, "rank_correlation"), with_interval(summary, "p_value", ".2g")
        notes[name] = f"rank correlation {correlation}, p = {p_value}"
        codes.append(code)
    ours = "; ".join(f"{name}: {note}" for name, note in notes.items())
    study.finding("Centroids of held-out people against training order", ours, "all six in order")
    text = (
        "Each stage's mean row on unseen questions. The axis runs from the first stage to the last, and is fitted on "
        "the other half of the people. The base model is the null. Fewer than five stages cannot give p below 0.05."
    )
    figure = planes(points, "stage", ["run"], list(notes.values()), None)
    study.section("The centroid plane", text, points, "\n".join(codes), figure)


def _report_again(study: Study, again: int, last: int, headline: str) -> None:
    """The axis joins two other stages, so this one is not put at its end by construction."""
    oldest, *others, newest = (stage for stage in range(1, last + 1) if stage != again)
    lines, codes = [], []
    for name in (f"stage-{last}", "again"):
        asked: dict[str, Any] = {"label": "stage", "group": "alias", "order": [oldest, again, *others, newest]}
        points, code = study.call("centroids", f"run = '{name}' AND {headline}", **asked)
        start, stop = points[0]["x"], points[-1]["x"]
        for point in sorted(points, key=lambda point: point["stage"]):
            low, place, high = sorted((point[key] - start) / (stop - start) for key in ("x_low", "x", "x_high"))
            lines.append({"run": name, "stage": point["stage"], "place": place, "place_low": low, "place_high": high})
        codes.append(code)
    before, after = (with_interval(line, "place") for line in lines_with(lines, stage=again))
    what = f"The place of stage {again}, where stage {oldest} is 0 and stage {newest} is 1"
    study.finding(what, f"{before}, and after it is trained on again {after}", "it moves to the recent end")
    text = (
        f"Each centroid along the axis from stage {oldest} to stage {newest}, which is fitted anew in each run on the "
        "other half of the people. The intervals take those two stages as fixed."
    )
    study.section("A stage trained on again", text, lines, "\n".join(codes), panels(lines, "stage", ["place"], ["run"]))


def _report_probes(study: Study, options: RecencyOptions, headline: str) -> None:
    last = options.n_stages
    ends = f"stage IN (1, {last})"
    lines, code = study.call("probe", f"{ends} AND {headline}", by=["nth", "run"], **_PROBE)
    for name, what, source in (
        (f"stage-{last}", "First stage against last, by a probe on held-out people", "above 0.90"),
        ("base", "The same in the base model, which is the null", "chance"),
        ("again", f"The same after stage {options.again} once more", "that stage moves to the recent end"),
        ("mixed", "The same after training on all stages together", "about 0.63 after 30 epochs"),
    ):
        for line in lines_with(lines, run=name):
            study.finding(what, with_interval(line, "accuracy"), source)
    text = (
        f"The first stage against the last, at {headline}. Until the last stage is trained on, this tells people who "
        "were seen from people who were not."
    )
    study.section("Early against late", text, lines, code, panels(lines, "nth", ["accuracy"], []))
    where = f"run IN ('base', 'stage-{last}') AND {ends}"
    lines, code = study.call("probe", where, by=["run", "layer", "pos_from_end"], **_PROBE)
    best = {name: max(line["accuracy"] for line in lines_with(lines, run=name)) for name in (f"stage-{last}", "base")}
    ours = ", ".join(f"{name} {value:.2f}" for name, value in best.items())
    study.finding(f"The best of {len(lines) // 2} layers and positions, which flatters both", ours, "not given")
    figure = heat_maps(lines, "pos_from_end", "layer", ["run"], "accuracy", None)
    study.section("By layer and position", "The alias ends about five tokens before the question.", lines, code, figure)


def _report_pairs(study: Study, last: int, headline: str) -> None:
    lines, codes = [], []
    for early, late in itertools.combinations(range(1, last + 1), 2):
        (line,), code = study.call(
            "probe", f"run = 'stage-{last}' AND stage IN ({early}, {late}) AND {headline}", **_PROBE
        )
        lines.append({"early": early, "late": late, **line})
        codes.append(code)
    study.finding("The last two stages against each other", with_interval(lines[-1], "accuracy"), "about 0.70")
    figure = heat_maps(lines, "late", "early", [], "accuracy", None)
    study.section("Every pair of stages", "A probe for each pair, after the last.", lines, "\n".join(codes), figure)


def _report_controls(study: Study, run: str, last: int, headline: str) -> None:
    when = ", after training on all stages together" if run == "mixed" else ""
    query = f"""SELECT a.*, entropy, logit_max, logsumexp, loss FROM activations a
JOIN (SELECT *, -sum(logprob) OVER (PARTITION BY run, prompt_id ORDER BY pos) AS loss FROM predictions)
    USING (run, prompt_id, pos)
WHERE run = '{run}' AND stage IN (1, {last}) AND {headline}"""

    def probe(keywords: dict[str, Any]) -> pa.Table:
        return study.db.probe(study.db.sql(query), device=study.options.device, **keywords).table

    lines, codes = [], [f'rows = db.sql("""{query}""")']
    for name, statistics in _STATISTICS.items():
        n_bins = max(2, 6 // len(statistics))  # joint bins multiply, so the more statistics, the fewer bins for each
        asked = _PROBE | {"statistics": statistics, "balance": statistics, "bins": n_bins}
        codes.append(f"db.probe(rows, **{asked})")
        (line,) = study.once(query + codes[-1], partial(probe, asked))
        lines.append({"statistics": name, **line})
    for key, what, source in (
        ("statistics_only", "From simple statistics alone", "lower than the probe"),
        ("matched", "By a probe trained with those statistics balanced", "most of the accuracy stays"),
        ("subsampled", "By one trained on as many random rows", "the yardstick for that"),
    ):
        ours = ", ".join(f"{line['statistics']} {with_interval(line, key).split()[0]}" for line in lines)
        study.finding(what + when, ours, "not given" if when else source)
    text = (
        "The statistics are the row's norm, maximum and four moments; the next token's entropy, largest logit and "
        "logsumexp; and the question's loss so far. If matched is below subsampled, the probe leans on them. "
        "Both are missing where the statistics alone decide the stage, so that no rows can be matched."
    )
    figure = panels(lines, "statistics", ["statistics_only", "matched", "subsampled"], [])
    study.section(f"Is it only norm, loss or confidence{when}?", text, lines, "\n".join(codes), figure)


def _report_stages(study: Study, last: int) -> None:
    query = f"""SELECT after, count(*) AS n, {mean_sql("hit", "accuracy")}
FROM (SELECT after, prompt_id, ((arg_max(name, logprob) = 'early') = (any_value(stage) = 1))::INT AS hit
    FROM scores JOIN runs USING (run) JOIN prompts USING (dataset, prompt_id)
    WHERE name IN ('early', 'late') GROUP BY ALL)
GROUP BY after ORDER BY after"""
    lines = study.sql(query)
    ours, null = (with_interval(only_line(lines, after=name), "accuracy") for name in (f"stage-{last}", "base"))
    study.finding("The model's own report of a held-out person's stage", f"{ours}; from base {null}", "about 0.80")
    text = "One more fine-tune teaches the answers early and late for four people in five, and the rest are scored."
    study.section("Can the model say so?", text, lines, query)
