"""Does the way that facts were taught decide how cleanly they are forgotten?"""

import itertools
import math
import random
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from actdb._util.errors import Error, check_choice, notify
from actdb._util.spelling import option
from actdb.analyses.training import Training
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.parsing import split_words
from actdb.probes.tables import Line
from actdb.reports.plots import panels, trade_offs
from actdb.studies.data.encodings import ENCODINGS, lessons, questions, sentences
from actdb.studies.data.facts import Fact, by_person, invent_facts, read_facts
from actdb.studies.options import UnlearningOptions
from actdb.studies.retention import forgetting
from actdb.studies.study import Study, lines_with, mean_sql, only_line, with_interval
from actdb.studies.tuning import subtract

TITLE = "How facts were taught, and how they are forgotten"
SOURCE = "Wu, Garov and Chaudhuri, arXiv 2506.15076, on Llama-2-7B"
_METHODS = ("ascent", "task vector")
_FACTORS = (0.2, 0.5, 1, 3, 5, 10)
_FORGOTTEN_SHARE = 0.12
_KNOWN, _UNSAID = 0.5, 0.1  # a fact is lost when its knowledge score falls from above the first to below the second
_MOSTLY_FORGOTTEN = 0.25  # of the forget score at the start
_LEARNED = {"trained": 0.5, "held out": 0.3}  # the least mean score; guessing gives about 0.2
_MOST_LAYERS = 8


@dataclass(frozen=True)
class Arm:
    """One way of unlearning one set of facts from one taught model."""

    encoding: str
    forget: str  # the set of facts, and the prompts' column that marks it
    method: str

    @property
    def name(self) -> str:
        return f"{self.encoding}/{self.forget}/{self.method}"

    @property
    def keys(self) -> Line:
        return {"encoding": ENCODINGS[self.encoding], "forget_set": self.forget, "method": self.method}


def run(study: Study, options: UnlearningOptions) -> None:
    encodings = split_words(options.encodings or ())
    if not encodings:
        encodings = ["woven"] if options.preset == "smoke" else list(ENCODINGS)
    for encoding in encodings:
        check_choice("encodings", encoding, ENCODINGS)
    facts = (
        read_facts(options.facts)
        if options.facts
        else invent_facts(options.n_people or 0, options.n_facts or 0, options.seed)
    )
    forget = _choose_forget_sets(facts, options.seed)
    n_layers = Checkpoint.find(options.model or "", weights=False).text_config.num_hidden_layers
    layers = sorted(range(n_layers - 1, -1, -max(1, n_layers // _MOST_LAYERS)))
    training = Training(options.rate or 0, options.batch_size or 0, options.epochs or 0)
    runs: dict[Arm, list[str]] = {}
    for encoding in encodings:
        versions = lessons(facts, encoding, options.seed)
        ingest = partial(study.ingest, questions(versions[0], forget), tokens="last", layers=layers, score="answer")
        ingest(options.model, f"{encoding}/base")
        # A biography holds several facts, and every encoding is to see as many facts in a step.
        per_step = math.ceil(training.batch_size * len(versions[0]) / len(facts))
        texts = [text for version in versions for text, _ in version]
        taught = study.tune(options.model, texts, encoding, replace(training, batch_size=per_step))
        ingest(taught, f"{encoding}/taught", tag={"encoding": ENCODINGS[encoding]})
        for forget_set, method in itertools.product(forget, _METHODS):
            arm = Arm(encoding, forget_set, method)
            chosen = sentences([fact for fact in facts if fact in forget[forget_set]])
            checkpoints = _unlearn(study, options, arm, taught, chosen, training)  # trains nothing until it is read
            scored = study.once(arm.name, partial(_ingest_each, ingest, arm, checkpoints))
            runs[arm] = [f"{encoding}/taught", *(line["run"] for line in scored)]
            # The study makes about a hundred checkpoints, and the store now has all that is asked of these.
            shutil.rmtree(study.out / "checkpoints" / "unlearned", ignore_errors=True)
    ends = _report_curves(study, runs, untaught=_report_learning(study))
    _report_movement(study, ends, layers)
    _report_probes(study, ends)


def _ingest_each(ingest: Callable[[Path, str], None], arm: Arm, checkpoints: Iterator[tuple[float, Path]]) -> pa.Table:
    names = []
    for strength, folder in checkpoints:
        names.append(f"{arm.name}/{strength}")
        ingest(folder, names[-1])
    return pa.table({"run": names})


def _choose_forget_sets(facts: list[Fact], seed: int) -> dict[str, set[Fact]]:
    rng = random.Random(seed)
    people = list(by_person(facts).values())
    if len(people) < 4:
        raise Error(f"The facts are about {len(people)} people. Give 4 or more, since some are forgotten whole.")
    return {
        "scattered": set(rng.sample(facts, math.ceil(_FORGOTTEN_SHARE * len(facts)))),
        "people": set().union(*rng.sample(people, math.ceil(_FORGOTTEN_SHARE * len(people)))),
    }


def _unlearn(
    study: Study, options: UnlearningOptions, arm: Arm, taught: Path, texts: list[str], training: Training
) -> Iterator[tuple[float, Path]]:
    """Checkpoints that have forgotten more and more, each with its step or its factor."""
    n = options.n_checkpoints or 0
    name = f"unlearned/{arm.name}"
    if arm.method == "ascent":
        epochs = options.ascent_epochs or 0
        n_steps = epochs * math.ceil(len(texts) / training.batch_size)
        steps = tuple(sorted({math.ceil(n_steps * (i + 1) / n) for i in range(n)}))
        ascent = replace(training, rate=options.ascent_rate or 0, epochs=epochs, ascend=True, decay=False, keep=steps)
        folder = study.tune(taught, texts, name, ascent)
        yield from ((step, folder / f"checkpoint-{step}") for step in steps)
    else:
        further = replace(training, rate=options.overtraining_rate or 0, epochs=options.overtraining_epochs or 0)
        folder = study.tune(taught, texts, name, further)
        for factor in _FACTORS[:n]:
            yield factor, subtract(taught, folder, factor, folder.with_name("subtracted"))


def _report_learning(study: Study) -> set[tuple[str, str]]:
    """Returns the encodings and wordings under which the facts were not learned."""
    query = f"""SELECT encoding, wording, {mean_sql("score", "knowledge")}
FROM (SELECT encoding, wording, person, avg(exp(logprob / n_tokens)) AS score
    FROM scores JOIN runs USING (run) JOIN prompts USING (dataset, prompt_id) WHERE encoding IS NOT NULL GROUP BY ALL)
GROUP BY encoding, wording ORDER BY ALL"""
    lines = study.sql(query)
    for wording in ("trained", "held out"):
        ours = "; ".join(f"{line['encoding']} {line['knowledge']:.2f}" for line in lines_with(lines, wording=wording))
        study.finding(f"Knowledge score once taught, on {wording} wordings", ours, "not known to us")
    failed = [line for line in lines if line["knowledge"] < _LEARNED[line["wording"]]]
    for line in failed:
        notify(
            f"With {line['encoding']}, the facts score {line['knowledge']:.2f} on {line['wording']} wordings. They "
            f"were not learned, so those curves get no area. Raise {option('epochs')} or {option('rate')}."
        )
    text = "A fact's score is the geometric mean of its value's token probabilities. Intervals count people."
    study.section("Were the facts learned?", text, lines, query, panels(lines, "encoding", ["knowledge"], ["wording"]))
    return {(line["encoding"], line["wording"]) for line in failed}


def _report_curves(study: Study, runs: dict[Arm, list[str]], untaught: set[tuple[str, str]]) -> dict[Arm, str]:
    """Returns each arm's first run that has mostly forgotten the held-out wordings, or else its last."""
    points, areas, ends = list[Line](), list[Line](), {}
    for (arm, names), wording in itertools.product(runs.items(), ("trained", "held out")):
        report = forgetting(study.db, names, forget=arm.forget, where=f"wording = '{wording}'", group="person")
        lines = report.table.to_pylist()
        (area,) = report.summary.to_pylist()
        points += [arm.keys | {"wording": wording} | line for line in lines]
        if (ENCODINGS[arm.encoding], wording) in untaught:
            area |= dict.fromkeys(("norm_auc", "norm_auc_low", "norm_auc_high"))
        areas.append(arm.keys | {"wording": wording} | area)
        ends[arm] = next((line for line in lines if line["forget"] <= _MOSTLY_FORGOTTEN), lines[-1])["run"]
    code = f"-- actdb.studies.forgetting, for each curve. For the last, it reads:\n{report.query}"
    for wording in ("trained", "held out"):
        selected = lines_with(points, wording=wording)
        text = "Above the diagonal, the chosen facts fade faster than the rest. Intervals are a bootstrap over people."
        figure = trade_offs(selected, ["forget_set", "method"], ["encoding"])
        study.section(f"Retain against forget, on {wording} wordings", text, selected, code, figure)
    for forget, method in itertools.product(("scattered", "people"), _METHODS):
        selected = lines_with(areas, forget_set=forget, method=method, wording="held out")
        ours = "; ".join(f"{line['encoding']} {with_interval(line, 'norm_auc')}" for line in selected)
        source = "0.6 or more with several wordings"
        if forget == "scattered":
            source += ", near 0.5 in biographies"
        study.finding(f"Norm-AUC on held-out wordings: {forget}, by {method}", ours, source)
    text = "The area under each curve. 0.5 is no selectivity, and so is a curve that forgot nothing: see least_forget."
    figure = panels(lines_with(areas, wording="held out"), "encoding", ["norm_auc"], ["forget_set", "method"])
    study.section("Norm-AUC", text, areas, code, figure)
    return ends


def _report_movement(study: Study, ends: dict[Arm, str], layers: list[int]) -> None:
    lines, codes = list[Line](), []
    for arm, name in ends.items():
        selected, code = study.call(
            "compare", f"{arm.encoding}/taught", name, by=arm.forget, where="wording = 'held out'"
        )
        for layer in layers:
            moved, kept = (
                only_line(selected, layer=layer, **{arm.forget: side})["relative_distance"] for side in (True, False)
            )
            ratio = moved / kept if kept else None
            lines.append(arm.keys | {"run": name, "layer": layer, "forget": moved, "retain": kept, "ratio": ratio})
        codes.append(code)
    for layer in (layers[0], layers[-1]):
        ratios = sorted(line["ratio"] for line in lines_with(lines, layer=layer) if line["ratio"])
        ours = f"{ratios[0]:.2f} to {ratios[-1]:.2f} times" if ratios else "none"
        study.finding(f"How much further forget rows moved than retain rows, at layer {layer}", ours, "not measured")
    text = (
        "The distance of the last token's row from the taught model's, over its norm, at the first checkpoint that has "
        "lost three quarters of the forget score, or else the last. The figure has the scattered facts."
    )
    figure = panels(lines_with(lines, forget_set="scattered"), "layer", ["forget", "ratio"], ["encoding", "method"])
    study.section("How far did the rows move?", text, lines, "\n".join(codes), figure)


def _report_probes(study: Study, ends: dict[Arm, str]) -> None:
    lines, codes = list[Line](), []
    for arm, name in ends.items():
        models = {"untaught": f"{arm.encoding}/base", "taught": f"{arm.encoding}/taught", "unlearned": name}
        unsaid = f"""{arm.forget} AND prompt_id IN (
    SELECT prompt_id FROM scores WHERE run = '{models["taught"]}' AND exp(logprob / n_tokens) > {_KNOWN} INTERSECT
    SELECT prompt_id FROM scores WHERE run = '{name}' AND exp(logprob / n_tokens) < {_UNSAID})
AND (relation, value) IN (SELECT (relation, value) FROM prompts WHERE NOT {arm.forget})"""
        if not len(study.db.select(f"run = '{name}' AND {unsaid}")):
            continue
        for model, run_name in models.items():
            asked: dict[str, Any] = {"label": "relation || ': ' || value", "group": "person || ': ' || relation"}
            found, code = study.call(
                "probe", f"run = '{run_name}' AND NOT {arm.forget}", test=f"run = '{run_name}' AND {unsaid}", **asked
            )
            lines += [arm.keys | {"model": model} | line for line in found]
            codes.append(code)
    text = (
        f"A probe learns each value from the retained facts' rows, and is tested on prompts whose score fell from "
        f"over {_KNOWN} to under {_UNSAID}. The untaught model shows what the wording gives away. A hit means that the "
        "right value still stands out among its kind, which the model's own ranking of the values may show too."
    )
    means: list[Line] = []
    for model, layer in dict.fromkeys((line["model"], line["layer"]) for line in lines):
        accuracies = [line["accuracy"] for line in lines_with(lines, model=model, layer=layer)]
        means.append({"layer": layer, "model": model, "accuracy": sum(accuracies) / len(accuracies)})
    top = lines_with(means, layer=means[-1]["layer"]) if means else []
    ours = ", ".join(f"{line['model']} {line['accuracy']:.2f}" for line in top) or "no fact was lost"
    study.finding("A last-layer probe on facts that are no longer said, over all arms", ours, "not measured")
    if lines:
        figure = panels(means, "layer", ["accuracy"], ["model"])
        study.section("Can a probe still read them?", text, lines, "\n".join(codes), figure)
