"""Pages about one feature: prompts coloured by it, and all that is known of it."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from actdb._util.errors import Error, check_count
from actdb.analyses.options import HeadOptions, TopTokenOptions
from actdb.analyses.top_tokens import top_tokens
from actdb.probes.tables import Line
from actdb.query.select.features import EncodedRows, are_at_one_place, check_feature, encoded_rows
from actdb.query.select.rowset import RowSet
from actdb.query.sql.quoting import literal
from actdb.reports.colours import PALETTE
from actdb.reports.comparison.section import Section
from actdb.reports.figures import drawing
from actdb.reports.page import Page, Paint, colour_scale, pieces
from actdb.reports.templates import as_png, render
from actdb.store.contents.dictionaries import SITE_OF_MODULE

_N_TOP, _N_RANGES, _N_SAMPLES, _N_TOKENS, _N_BINS = 20, 4, 5, 10, 40
_TOKENS_BEFORE, _TOKENS_AFTER = 16, 6
_TOKEN_COLUMNS = ["pos_start", "pos", "token", "char_start", "char_end"]
_RESIDUAL_SITES = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", *SITE_OF_MODULE)


class _Feature:
    """The rows of a selection in which a feature is not 0, strongest first. `source` is a place in `sources`."""

    def __init__(self, rows: RowSet, name: str, feature: object) -> None:
        self.sources = encoded_rows(rows, name)
        self.number = check_feature(self.sources, feature)
        self.title = f"Feature {self.number} of {name}"
        types = {"source": int, "row": int, "prompt_id": int, "pos": int, "value": float}
        frames = [pd.DataFrame(columns=list(types))]
        for i, source in enumerate(self.sources):
            frames += [batch.to_pandas().assign(source=i) for batch in source.non_zeros(self.number) if len(batch)]
        lines = pd.concat([frame[list(types)].astype(types) for frame in frames]).drop_duplicates(["source", "row"])
        self.lines = lines.sort_values(["value", "source", "row"], ascending=[False, True, True])
        self.strongest = self.lines.drop_duplicates(["source", "prompt_id"])  # each prompt's

    def prompts(self, chosen: pd.DataFrame, paint: Paint, *, whole: bool) -> list[Line]:
        """The prompt of each of some lines, with its selected rows coloured. Unless `whole`, only around the line."""
        read = {int(i): self._read(int(i), own.prompt_id.unique().tolist()) for i, own in chosen.groupby("source")}
        shown = []
        for line in chosen.itertuples():
            source, (text, tokens) = self.sources[line.source], read[line.source][line.prompt_id]
            if whole:
                parts = list(pieces(text, tokens, paint))
            else:
                near = [one for one in tokens if -_TOKENS_BEFORE <= one["pos"] - line.pos <= _TOKENS_AFTER]
                parts = _cut_short(list(pieces(text, near, paint)))
            place = {"run": source.run.name, "site": source.spec.site, "layer": source.spec.layer}
            caption = f"{line.value:.3g} · {source.run.name} · prompt {line.prompt_id}, pos {line.pos}"
            shown.append(place | {"prompt_id": line.prompt_id, "caption": caption, "pieces": parts})
        return shown

    def _read(self, i: int, prompts: list[int]) -> dict[int, tuple[str | None, list[Line]]]:
        source, own = self.sources[i], self.lines[(self.lines.source == i) & self.lines.prompt_id.isin(prompts)]
        values = dict(zip(zip(own.prompt_id, own.pos, strict=True), own.value, strict=True))
        dataset = literal(source.rows.snapshot.contents.datasets[source.run.dataset].name)
        query = f"SELECT prompt_id, text FROM prompts WHERE dataset = {dataset} AND prompt_id IN {prompts}"
        found: dict[int, Any] = {
            one["prompt_id"]: (one["text"], []) for one in source.rows.session.fetch(query).to_pylist()
        }
        rows = source.rows.where(f"prompt_id IN ({', '.join(map(str, prompts))})")
        lines = {
            (line["prompt_id"], line["pos"]): line for line in rows.metadata(["prompt_id", *_TOKEN_COLUMNS]).to_pylist()
        }
        for key, line in lines.items():
            found[key[0]][1].append(line | {"value": float(values.get(key, 0))})
        return found


def _cut_short(parts: list[Line]) -> list[Line]:
    """With little of the text that lies before and after the coloured tokens."""
    n_chars = 6 * _TOKENS_BEFORE if len(parts) <= 3 else 0  # a lone row, such as a last token's, needs its text
    for place in (0, -1):
        text = parts[place]["text"]
        if "title" not in parts[place] and len(text) > n_chars:
            parts[place] = {"text": f"{text[:n_chars]}…" if place else f"…{text[len(text) - n_chars :]}"}
    return parts


def coloured_by_feature(rows: RowSet, name: str, number: object, limit: int) -> Page:
    check_count("limit", limit)
    feature = _Feature(rows, name, number)
    paint, legend = colour_scale(feature.strongest.value.tolist())
    prompts = feature.prompts(feature.strongest[:limit], paint, whole=True)
    shown = {"color": feature.title, "where": rows.description, "prompts": prompts, "legend": legend, "numeric": True}
    return Page(render("reports/page.html", **shown, total=len(feature.strongest)))


def feature_page(rows: RowSet, name: str, number: object, options: HeadOptions) -> Page:
    feature = _Feature(rows, name, number)
    if not are_at_one_place(feature.sources):
        raise Error(
            f"Each site and layer has its own neuron {feature.number}, and these rows are of several. Select one."
        )
    values, n_rows = feature.lines.value.to_numpy(), sum(one.rows.n_rows for one in feature.sources)
    code = (
        f'db.sql("FROM features WHERE dictionary = {literal(name)} AND feature = {feature.number} ORDER BY value DESC")'
    )
    sections = []
    if len(values):
        paint, legend = colour_scale(values[[0, -1]].tolist())
        top = feature.prompts(feature.strongest[:_N_TOP], paint, whole=False)
        sections.append(
            Section("Top examples", "The strongest row of each prompt.", [], code, prompts=top, legend=legend)
        )
        edges = np.linspace(values[0], min(values[-1], 0), _N_RANGES + 2)[1:]
        for high, low in pairwise(edges):
            within = feature.lines[(values > low) & (values <= high)]
            if len(within):
                drawn = within.sample(min(_N_SAMPLES, len(within)), random_state=0).sort_values(
                    "value", ascending=False
                )
                title, text = f"From {low:.3g} to {high:.3g}", f"{len(drawn)} of {len(within):,} rows, drawn at random."
                sections.append(Section(title, text, [], "", prompts=feature.prompts(drawn, paint, whole=False)))
        with drawing(None, size=(6, 2.4)) as (figure, (axes,)):
            axes.hist(values, _N_BINS, range=(min(values[-1], 0), max(values[0], 0)), color=PALETTE[0], log=True)
            axes.set(xlabel="value", ylabel="rows")
        sections.insert(0, Section("Its values", "In the rows where it is not 0.", [], "", as_png(figure)))
    sections.insert(0, _promoted(feature.sources[0], feature.number, options))
    places = sorted({f"{one.spec.site} {one.spec.layer} of {one.run.name}" for one in feature.sources})
    counts = {"n_active": len(values), "n_rows": n_rows}
    return Page(
        render(
            "reports/feature.html",
            title=feature.title,
            places=places,
            where=rows.description,
            sections=sections,
            **counts,
        )
    )


def _promoted(source: EncodedRows, feature: int, options: HeadOptions) -> Section:
    title, saved = "The tokens that it promotes", source.encoder.saved
    site = (saved and saved.output_site) or source.spec.site
    if site not in _RESIDUAL_SITES:
        return Section(title, f"None are shown, since the model's head cannot read {site}.", [], "")
    direction = source.encoder.directions()[feature].numpy() if saved else np.arange(source.spec.width) == feature
    asked = TopTokenOptions(run=source.run.name, k=_N_TOKENS, **vars(options))
    try:
        found = top_tokens(source.rows.session.current(), np.outer([1.0, -1.0], direction), asked)["token"].to_pylist()
    except Error as error:
        return Section(title, f"None are shown. {error}", [], "")
    half = len(found) // 2
    lines = [{"effect": "promotes", "tokens": found[:half]}, {"effect": "suppresses", "tokens": found[half:]}]
    return Section(
        title, "Its direction, read by the model's head as db.top_tokens does. Later layers may change it.", lines, ""
    )
