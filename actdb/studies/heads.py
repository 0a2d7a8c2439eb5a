"""Do the even heads of one layer decide whether 9.8 is bigger than 9.11?"""

import itertools
import math
import random
import re
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from actdb.ingest.models.checkpoint import Checkpoint, timeline
from actdb.ingest.parsing import as_list, parse_indices
from actdb.probes.tables import Line
from actdb.reports.figures import add_legend, drawing
from actdb.reports.plots import panels
from actdb.studies.data.comparisons import comparisons, number_pairs
from actdb.studies.options import HeadsOptions
from actdb.studies.study import Study, lines_with, mean_sql, only_line, with_interval

TITLE = "Even heads, and 9.8 against 9.11"
SOURCE = "a public experiment log (GusSand/MATS), on Pythia-160M"
_MOST_SPLITS = 462  # all the ways to halve twelve heads
# The log's weight for each kind of rewording, in its memorization score.
_WEIGHTS = {"phrase": 0.3, "meaning": 0.4, "context": 0.2, "tokenization": 0.1, "answer begun": 0.1}
_ENDINGS = {"bare": "", "answer": "\nAnswer:"}  # what a donor prompt has after its question
# `paired` has a line for each prompt and protocol. The tag `nth` is a checkpoint's place in the timeline.
_OUTCOMES = """
WITH outcomes AS (
    SELECT r.*, p.* EXCLUDE (dataset), s.margin,
        contains(g.continuation, trim(bigger)) AND NOT contains(g.continuation, trim(smaller)) AS success
    FROM runs r JOIN prompts p USING (dataset) JOIN generations g USING (run, prompt_id)
    JOIN (SELECT run, prompt_id, sum(if(name = 'bigger', logprob, -logprob)) AS margin FROM scores GROUP BY ALL) s
        USING (run, prompt_id)),
paired AS (
    SELECT e.*, b.success AS unpatched, e.success AS even, o.success AS odd, e.margin - o.margin AS gap
    FROM outcomes e JOIN outcomes o USING (nth, protocol, prompt_id) JOIN outcomes b USING (nth, prompt_id)
    WHERE e.parity = 'even' AND o.parity = 'odd' AND b.parity = 'none')
"""
_COUNTS = f"""count(*) AS n, count_if(unpatched) AS right_unpatched, count_if(even AND NOT odd) AS even_only,
    count_if(odd AND NOT even) AS odd_only, count_if(even AND odd) AS right_with_both,
    {mean_sql("gap", "even_minus_odd")}"""


@dataclass(frozen=True)
class PatchProtocol:
    """One way of copying attention from a donor prompt."""

    patched: str  # real "heads", or "slices" as wide after the output projection
    aligned: str  # the end at which the two prompts line up
    decoding: bool  # whether generated tokens are patched too, with the donor's first row
    donor: str  # a key of _ENDINGS

    def edit(self, nth: int) -> str:
        when = "after=0" if self.decoding else "positions=prompt"
        return f"patch:from={nth}/donor-{self.donor}:align={self.aligned}:{when}"


_NAMED = {
    "log": PatchProtocol("slices", "left", True, "bare"),
    "sound": PatchProtocol("heads", "right", False, "answer"),
}
_GRID = [
    PatchProtocol(*choices)
    for choices in itertools.product(("slices", "heads"), ("left", "right"), (True, False), _ENDINGS)
]


def run(study: Study, options: HeadsOptions) -> None:
    pairs = number_pairs(options)
    prompts = comparisons(pairs)
    models = [model for given in as_list(options.model) for model in timeline(given, wants_one=False)]
    configs = [Checkpoint.find(model, weights=False).text_config for model in models]
    last = len(models) - 1
    n_layers = configs[-1].num_hidden_layers
    (layer,) = parse_indices(n_layers // 2 if options.layer is None else options.layer, n_layers)
    outputs: dict[str, Any] = {"sites": "none", "score": "bigger,smaller", "generate": options.n_generated}

    def patch(nth: int, name: str, protocol: PatchProtocol, chosen: list[Line]) -> None:
        n_heads = configs[nth].num_attention_heads
        size = configs[nth].hidden_size // n_heads
        for parity, heads in (("even", range(0, n_heads, 2)), ("odd", range(1, n_heads, 2))):
            dims = ",".join(f"{head * size}-{(head + 1) * size - 1}" for head in heads)
            place = (
                f"heads={_head_list(layer, heads)}"
                if protocol.patched == "heads"
                else f"site=attn_out:layers={layer}:dims={dims}"
            )
            tags = {"nth": nth, "protocol": name, "parity": parity, **asdict(protocol)}
            study.ingest(
                chosen, models[nth], f"{nth}/{name}/{parity}", edit=f"{protocol.edit(nth)}:{place}", tag=tags, **outputs
            )

    for nth, model in enumerate(models):
        study.keep_loaded(model)
        for name, ending in _ENDINGS.items():
            donors = [prompt["question"] + ending for prompt in prompts]
            study.ingest(donors, model, f"{nth}/donor-{name}", layers=layer, sites="attn_out,attn_heads")
        study.ingest(prompts, model, f"{nth}/unpatched", tag={"nth": nth, "parity": "none"}, **outputs)
        for name, protocol in _NAMED.items():
            patch(nth, name, protocol, prompts)
    for i, protocol in enumerate(_GRID):
        if protocol not in _NAMED.values() and (options.preset != "smoke" or i == 1):  # smoke tries one mixture
            patch(last, f"mixed-{i}", protocol, prompts[: len(pairs)])
    splits = _splits(configs[-1].num_attention_heads, options.seed)
    sets = [_head_list(layer, half) for split in splits for half in split]
    ranked = prompts[: len(pairs)][: options.n_ranked]
    study.sweep(ranked, models[-1], "splits", heads=sets, edit=_NAMED["sound"].edit(last), score="bigger,smaller")
    _report_protocols(study, last)
    _report_splits(study, sets)
    _report_wordings(study, last)
    _report_timeline(study)


def _head_list(layer: int, heads: Any) -> str:
    return ",".join(f"{layer}.{head}" for head in heads)


def _splits(n_heads: int, seed: int) -> list[tuple[list[int], list[int]]]:
    """Balanced splits, even against odd first: all of them, or as many as twelve heads have."""
    size = (n_heads + 1) // 2
    rng = random.Random(seed)
    # Head 0 is always in the first half, so that no split is counted twice.
    if math.comb(n_heads - 1, size - 1) <= _MOST_SPLITS:
        halves: Any = itertools.combinations(range(1, n_heads), size - 1)
    else:
        halves = (sorted(rng.sample(range(1, n_heads), size - 1)) for _ in range(4 * _MOST_SPLITS))
    firsts = list(dict.fromkeys([tuple(range(0, n_heads, 2)), *((0, *half) for half in halves)]))[:_MOST_SPLITS]
    return [(list(first), sorted(set(range(n_heads)) - set(first))) for first in firsts]


def _report_protocols(study: Study, last: int) -> None:
    query = f"""{_OUTCOMES}SELECT protocol, family, {_COUNTS}
FROM paired WHERE nth = {last} AND protocol IN ('log', 'sound') GROUP BY protocol, family ORDER BY ALL"""
    lines = study.sql(query)
    for protocol, name in (("log", "the log's protocol"), ("sound", "the sound protocol")):
        families = lines_with(lines, protocol=protocol)
        n, even, odd = (sum(line[key] for line in families) for key in ("n", "even_only", "odd_only"))
        source = "even only, on 9.8 and 9.11" if protocol == "log" else "not tried"
        study.finding(f"Prompts that one half alone gets right, by {name}", f"even {even}, odd {odd}, of {n}", source)
    gap = with_interval(only_line(lines, protocol="sound", family="pairs"), "even_minus_odd")
    study.finding("Even less odd, in log-odds of the bigger number, over the pairs (sound)", gap, "not measured")
    study.section(
        "Even against odd",
        "The attention of one layer is copied from a donor prompt, for the even heads or the odd. The log copies "
        "slices after the output projection, from the left, and writes the donor's first row while decoding. The "
        "sound protocol copies real heads, from the right, on the prompt alone. A continuation is right if it has the "
        "bigger number and not the smaller. Verses are read as decimals. Rewordings share one pair, so their interval "
        "says nothing of others.",
        lines,
        query,
        panels(lines, "family", ["even_minus_odd"], ["protocol"]),
    )
    query = f"""{_OUTCOMES}SELECT patched, aligned, decoding, donor, {_COUNTS}
FROM paired WHERE nth = {last} AND family = 'pairs' GROUP BY patched, aligned, decoding, donor ORDER BY ALL"""
    study.section("Between the two protocols", "Each choice on its own, over the pairs.", study.sql(query), query)


def _report_splits(study: Study, sets: list[str]) -> None:
    query = """
SELECT edit, prompt_id, sum(if(name = 'bigger', logprob, -logprob)) AS margin
FROM scores WHERE run = 'splits' AND edit IS NOT NULL GROUP BY ALL ORDER BY ALL"""
    by_set: dict[str, list[float]] = {heads: [] for heads in sets}
    for line in study.sql(query):
        by_set[re.findall(r"heads=([\d.,]+)", line["edit"])[0]].append(line["margin"])
    margins = np.array(list(by_set.values()))
    gaps = margins[::2] - margins[1::2]  # [splits, pairs]: a split's two halves are neighbours in `sets`
    sizes = {"the first pair": np.abs(gaps[:, 0]), f"the mean of {gaps.shape[1]} pairs": np.abs(gaps.mean(1))}
    lines = [
        {
            "on": on,
            "n_splits": len(size_by_split),
            "even_odd_gap": size_by_split[0],
            "median_gap": np.median(size_by_split),
            "as_lopsided": (size_by_split >= size_by_split[0]).mean(),
        }
        for on, size_by_split in sizes.items()
    ]
    with drawing(None, 2) as (figure, panes):
        for axes, (on, size_by_split) in zip(panes, sizes.items(), strict=True):
            axes.hist(size_by_split, 30, color="#56B4E9")
            axes.axvline(size_by_split[0], color="#D55E00", label="even against odd")
            axes.set(title=f"On {on}", xlabel="gap between the two halves, in log-odds", ylabel="splits")
            add_legend(axes)
    ours = "; ".join(f"{line['as_lopsided']:.0%} on {line['on']}" for line in lines)
    study.finding(f"Of {len(gaps)} splits of the heads, those as lopsided as even against odd", ours, "not tried")
    text = "If parity mattered, even against odd would lie far to the right. The protocol is the sound one."
    study.section("Among all splits", text, lines, query, figure)


def _report_wordings(study: Study, last: int) -> None:
    query = f"""{_OUTCOMES}SELECT protocol, change, {_COUNTS}
FROM paired WHERE nth = {last} AND family = 'rewordings' GROUP BY protocol, change ORDER BY ALL"""
    lines = study.sql(query)

    def score(protocol: str, column: str) -> float:
        return float(
            sum(_WEIGHTS[line["change"]] * line[column] / line["n"] for line in lines_with(lines, protocol=protocol))
        )

    ours = "; ".join(f"{name} {score(name, 'even_only'):.2f} (odd {score(name, 'odd_only'):.2f})" for name in _NAMED)
    study.finding("Memorization score: even-only hits over the rewordings, weighted", ours, "0.14")
    text = (
        "The log weights the five groups' rates of even-only hits by 0.3, 0.4, 0.2, 0.1 and 0.1, and reads a low sum "
        "as memorisation. No effect at all gives a low sum too, so the same sum for odd-only hits is its control."
    )
    study.section("Rewordings", text, lines, query, panels(lines, "change", ["even_minus_odd"], ["protocol"]))


def _report_timeline(study: Study) -> None:
    query = f"""{_OUTCOMES}SELECT nth, checkpoint, protocol,
    bool_or(prompt_id = 0 AND even AND NOT odd) AS even_only_on_first_pair,
    {_COUNTS}
FROM paired WHERE family = 'pairs' AND protocol IN ('log', 'sound') GROUP BY nth, checkpoint, protocol ORDER BY ALL"""
    lines = study.sql(query)
    checkpoints = lines_with(lines, protocol="log")
    ours = f"{sum(line['even_only_on_first_pair'] for line in checkpoints)} of {len(checkpoints)}"
    study.finding("Checkpoints at which the first pair is even-only, by the log's protocol", ours, "1 of 11, the last")
    figure = panels(lines, "nth", ["even_minus_odd"], ["protocol"]) if len(checkpoints) > 1 else None
    study.section("Over training", "The pairs, at each checkpoint that was given.", lines, query, figure)
