"""Pages about one feature: prompts coloured by it, and all that is known of it."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from actdb._util.errors import Error, check_count
from actdb.analyses.options import HeadOptions
from actdb.probes.tables import Line
from actdb.query.select.features import EncodedRows, are_at_one_place, check_feature, encoded_rows
from actdb.query.select.rowset import RowSet
from actdb.query.sql.quoting import literal
from actdb.reports.comparison.section import Section
from actdb.reports.page import Page, Paint, colour_scale, excerpt, pieces
from actdb.reports.plots import N_BINS, histogram
from actdb.reports.promoted import promoted
from actdb.reports.templates import as_png, render

_N_TOP, _N_RANGES, _N_SAMPLES = 20, 4, 5
_TOKEN_COLUMNS = ["pos_start", "pos", "token", "char_start", "char_end"]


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
            parts = list(pieces(text, tokens, paint)) if whole else excerpt(text, tokens, line.pos, paint)
            place = {"run": source.run.name, "site": source.spec.site, "layer": source.spec.layer}
            caption = f"{line.value:.3g} · {source.run.name} · prompt {line.prompt_id}, pos {line.pos}"
            shown.append(place | {"prompt_id": line.prompt_id, "pos": line.pos, "caption": caption, "pieces": parts})
        return shown

    def _read(self, i: int, prompts: list[int]) -> dict[int, tuple[str | None, list[Line]]]:
        source, own = self.sources[i], self.lines[(self.lines.source == i) & self.lines.prompt_id.isin(prompts)]
        values = dict(zip(zip(own.prompt_id, own.pos, strict=True), own.value, strict=True))
        dataset = source.rows.snapshot.of_dataset(source.run)
        query = f"SELECT prompt_id, text FROM prompts WHERE {dataset} AND prompt_id IN {prompts}"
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


def coloured_by_feature(rows: RowSet, name: str, number: object, limit: int) -> Page:
    check_count("limit", limit)
    feature = _Feature(rows, name, number)
    paint, legend = colour_scale(feature.strongest.value.tolist())
    prompts = feature.prompts(feature.strongest[:limit], paint, whole=True)
    shown = {"color": feature.title, "where": rows.description, "prompts": prompts, "legend": legend, "numeric": True}
    return Page(render("reports/page.html", **shown, total=len(feature.strongest)))


def feature_page(rows: RowSet, name: str, number: object, options: HeadOptions) -> Page:
    return Page(render("reports/feature.html", **feature_parts(rows, name, number, options), where=rows.description))


def feature_parts(rows: RowSet, name: str, number: object, options: HeadOptions) -> dict[str, Any]:
    """All that a feature's page shows."""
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
        counts, edges = np.histogram(values, N_BINS, (min(values[-1], 0), max(values[0], 0)))
        png = as_png(histogram(edges[:-1], edges[1] - edges[0], counts))
        sections.insert(0, Section("Its values", "In the rows where it is not 0.", [], "", png))
    sections.insert(0, _promoted(feature.sources[0], feature.number, options))
    places = sorted({f"{one.spec.site} {one.spec.layer} of {one.run.name}" for one in feature.sources})
    return {"title": feature.title, "places": places, "sections": sections, "n_active": len(values), "n_rows": n_rows}


def _promoted(source: EncodedRows, feature: int, options: HeadOptions) -> Section:
    saved, spec = source.encoder.saved, source.spec
    direction = source.encoder.directions()[feature].numpy() if saved else np.arange(spec.width) == feature
    site = (saved and saved.output_site) or spec.site
    return promoted(source.rows.session.current(), source.run, site, spec.layer, direction, options)
