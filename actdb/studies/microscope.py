"""Linearity and context by layer and token class, and what is lost with the filler words."""

import random
import re
from functools import partial
from pydoc_data.topics import topics

from actdb._util.errors import Error
from actdb.ingest.parsing import split_words
from actdb.reports.plots import panels
from actdb.studies.data.removal import question_prompts, without, word_classes
from actdb.studies.data.tasks import Question, generated_choices, generated_stories, read_choices, read_stories
from actdb.studies.options import MicroscopeOptions
from actdb.studies.study import Study, lines_with, mean_sql, only_line, with_interval

TITLE = "Under the microscope: linearity, context and filler words"
SOURCE = "Razzhigaev et al., LLM-Microscope, arXiv 2502.15007"
_CLASS = "token_class(text, char_start, char_end)"
# The first token of a prompt has a huge norm in most models, and would decide every fit.
_ROWS = "run = 'text' AND pos > 0"
_LENS_WINDOWS = 200
_LEAST_TOKENS = 100  # of a class, for it to be in the headline and the figure
_TOKENS = f"""
WITH by_token AS (
    SELECT prompt_id, pos, avg(value) FILTER (name = 'nonlinearity') AS nonlinearity,
        avg(value) FILTER (name = 'contextualization_per_token') AS loss
    FROM measures WHERE run = 'text' GROUP BY ALL HAVING loss IS NOT NULL),
-- Both change with the position, so each is taken from its position's mean.
centred AS (
    SELECT {_CLASS} AS class, prompt_id,
        by_token.loss - avg(by_token.loss) OVER (PARTITION BY pos) AS loss_,
        by_token.nonlinearity / avg(by_token.nonlinearity) OVER (PARTITION BY pos) - 1 AS nonlinearity_
    FROM by_token JOIN (FROM activations WHERE run = 'text' AND layer = 0) USING (prompt_id, pos))
"""
_REMOVAL = f"""
WITH marked AS (
    SELECT task, removed, at_random, prompt_id, 1 / count(*) AS chance,
        (arg_max(s.name, logprob / s.n_tokens) = any_value(right_answer))::INT AS hit
    FROM scores s JOIN runs USING (run) JOIN prompts USING (dataset, prompt_id) GROUP BY ALL)
SELECT a.task, a.removed, a.at_random, count(*) AS n, avg(a.chance) AS chance, {mean_sql("a.hit", "accuracy")},
    {mean_sql("a.hit - whole.hit", "change")},
    {mean_sql("a.hit - control.hit", "over_random")}
FROM marked a JOIN (FROM marked WHERE removed = 'nothing') whole USING (task, prompt_id)
LEFT JOIN (FROM marked WHERE at_random) control
    ON (control.task, control.removed, control.prompt_id) = (a.task, a.removed, a.prompt_id) AND NOT a.at_random
GROUP BY a.task, a.removed, a.at_random ORDER BY a.task, a.removed != 'nothing', a.removed, a.at_random"""


def run(study: Study, options: MicroscopeOptions) -> None:
    n, seed = options.n_questions or 0, options.seed
    tasks = {
        "choices": read_choices(options.choices) if options.choices else generated_choices(n, seed),
        "stories": read_stories(options.stories)
        if options.stories
        else generated_stories(n, options.n_filler or 0, seed),
    }
    if not tasks["choices"]:
        raise Error(f"There are no questions in {options.choices}. Give at least one.")
    study.ingest(options.prompts or _prose(seed)[: options.n_texts], options.model, "text", window=options.window)
    _report_layers(study, options)
    _report_tokens(study, options)
    study.keep_loaded(options.model)
    for task, questions in tasks.items():
        _ingest_removals(study, options, task, random.Random(seed).sample(questions, min(n, len(questions))))
    _report_removals(study)


def _prose(seed: int) -> list[str]:
    """Paragraphs of Python's manual, which comes with Python, less those with code or tables."""
    paragraphs = {" ".join(text.split()) for page in topics.values() for text in page.split("\n\n")}
    found = sorted(text for text in paragraphs if len(text) > 120 and not re.search(r"[=|>{}]|--|\*\*", text))
    return random.Random(seed).sample(found, len(found))


def _report_layers(study: Study, options: MicroscopeOptions) -> None:
    lines, code = study.call("analyze", "linearity", _ROWS)
    for name, title, source in (("held_out", "layer", "about 0.99"), ("update_held_out", "layer's update", "lower")):
        known = sorted(line[name] for line in lines if line[name] is not None)
        ours = f"median {known[len(known) // 2]:.3f}, from {known[0]:.3f} to {known[-1]:.3f}" if known else "none"
        study.finding(f"Linearity of each {title}, held out", ours, source)
    text = "The share of each layer, or of what it adds, that one linear map of the layer before explains."
    long = [
        {"layer": line["layer"], "rows": rows, "linearity": line[a], "update_linearity": line[b]}
        for line in lines
        for rows, a, b in (("fitted", "linearity", "update_linearity"), ("held out", "held_out", "update_held_out"))
    ]
    study.section("Linearity", text, lines, code, panels(long, "layer", ["linearity", "update_linearity"], ["rows"]))
    model = {"model": str(options.model)}
    few = f"{_ROWS} AND prompt_id < {_LENS_WINDOWS}"
    for title, text, ys, where, keywords in (
        ("nonlinearity", "What that map misses, by class of token.", ["nonlinearity"], _ROWS, {}),
        ("anisotropy", "The first principal component's share of the variance.", ["anisotropy"], _ROWS, {}),
        ("dimension", "TwoNN, on distinct rows.", ["dimension"], _ROWS, {"limit": 2000}),
        (
            "lens",
            "The next token, as the norm and the head read it off each layer.",
            ["lens_loss", "lens_accuracy"],
            few,
            model,
        ),
    ):
        lines, code = study.call("analyze", title, where, by=[_CLASS], **keywords)
        lines = [{"class": line.pop(_CLASS), **line} for line in lines]
        common = [line for line in lines if line["class"] not in ("other", "space", None)]
        study.section(title.capitalize(), text, lines, code, panels(common or lines, "layer", ys, ["class"]))


def _report_tokens(study: Study, options: MicroscopeOptions) -> None:
    _, code = study.call("analyze", "contextualization", _ROWS, model=str(options.model), seed=options.seed)
    # A prompt's tokens are not independent, so each prompt counts once.
    query = f"""{_TOKENS}SELECT class, sum(n)::BIGINT AS n_tokens, {mean_sql("loss_", "prefix_loss")},
    {mean_sql("nonlinearity_", "nonlinearity")}
FROM (SELECT class, prompt_id, count(*) AS n, avg(loss_) AS loss_, avg(nonlinearity_) AS nonlinearity_
    FROM centred GROUP BY ALL)
GROUP BY class ORDER BY prefix_loss"""
    lines = study.sql(query)
    common = [line for line in lines if line["n_tokens"] >= _LEAST_TOKENS] or lines
    ours = "; ".join(f"{line['class']} {with_interval(line, 'prefix_loss', '+.2f')}" for line in common)
    study.finding(
        "Loss of the prefix by class, in nats a token: lower holds more context",
        ours,
        "lowest for determiners and punctuation",
    )
    text = (
        "A decoder learns to recover a window so far from one token's rows, and is scored on other documents. The loss "
        "is per token of the prefix. Both figures are relative to all tokens at the same position."
    )
    figure = panels(common, "class", ["prefix_loss", "nonlinearity"], [])
    study.section("Which tokens hold context?", text, lines, f"-- After {code}{query}", figure)
    query = f"""{_TOKENS}SELECT count(*) AS n_tokens, count(DISTINCT prompt_id) AS n_prompts,
    corr(nonlinearity_, loss_) AS correlation,
    tanh(atanh(correlation) - 1.96 / sqrt(n_prompts)) AS correlation_low,
    tanh(atanh(correlation) + 1.96 / sqrt(n_prompts)) AS correlation_high
FROM centred"""
    lines = study.sql(query)
    study.finding(
        "Correlation of a token's nonlinearity with that loss", with_interval(lines[0], "correlation"), "positive"
    )
    text = "Positive if more linear tokens hold more context. The interval counts prompts, not tokens."
    study.section("Are they the most linear?", text, lines, query)


def _ingest_removals(study: Study, options: MicroscopeOptions, task: str, questions: list[Question]) -> None:
    changes = {("nothing", False): partial(without, is_removed=lambda piece: False)}
    for name, is_removed in word_classes(split_words(options.words or ())).items():
        changes[name, False] = partial(without, is_removed=is_removed)
        changes[name, True] = partial(without, is_removed=is_removed, rng=random.Random(options.seed))
    for (name, at_random), change in changes.items():
        prompts = question_prompts(questions, change, letters=options.letters and task == "choices")
        answers = [column for column in prompts[0] if re.fullmatch(r"a\d+", column)]
        tags = {"task": task, "removed": name, "at_random": at_random}
        run_name = f"{task}/{name}/random" if at_random else f"{task}/{name}"
        study.ingest(prompts, options.model, run_name, sites="none", score=answers, tag=tags)


def _report_removals(study: Study) -> None:
    lines = study.sql(_REMOVAL)
    for task, source in (("choices", "MMLU: 0.398 to 0.342"), ("stories", "BABILong-4k: 0.420 to 0.322")):
        whole = only_line(lines, task=task, removed="nothing")
        both, control = lines_with(lines, task=task, removed="both")
        ours = (
            f"{whole['accuracy']:.2f} to {both['accuracy']:.2f}, a change of {with_interval(both, 'change', '+.2f')}; "
            f"{control['accuracy']:.2f} without as many random words; chance is {whole['chance']:.2f}"
        )
        study.finding(f"Accuracy on the {task}, without stop words and punctuation", ours, source)
    points = [
        line | {"words": f"{line['task']}, as many at random" if line["at_random"] else line["task"]} for line in lines
    ]
    text = (
        "Words are deleted from each passage, and the answer with the highest mean log-probability is taken. "
        "Changes are paired by question. The control deletes as many words at random, which may be the very ones "
        "that are asked for."
    )
    study.section("Removing words", text, lines, _REMOVAL, panels(points, "removed", ["accuracy", "change"], ["words"]))
