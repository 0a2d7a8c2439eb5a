"""A feature, a neuron or a saved direction: its top examples, its values, and the tokens that it promotes."""

from collections import defaultdict
from functools import partial

import numpy as np

from actdb._util.errors import Error
from actdb.explorer.address import Address
from actdb.explorer.layout import Card, Field, Link, Panel, Screen
from actdb.explorer.reader import Reader, import_in_turn, tidy
from actdb.explorer.screens.places import NO_RUNS, NO_VECTORS, Place, choose_run, place_name
from actdb.explorer.screens.values import NO_FEATURES, Value, unit_options
from actdb.query.sql.quoting import literal
from actdb.reports.page import colour_scale, excerpt
from actdb.reports.plots import N_BINS, histogram
from actdb.reports.templates import as_png
from actdb.store.contents.vectors import load_vector

_N_HIGHEST, _N_LOWEST = 20, 5
_RARE = 0.01
_TITLE = "Features, neurons and directions"


def screen(reader: Reader, address: Address) -> Screen:
    snapshot = reader.snapshot
    options = unit_options(snapshot)
    value = Value(address.text("by", next(iter(options))), address)
    run, run_field = choose_run(snapshot, address, lambda run: run.arrays or run.feature_sets)
    if not run:
        return Screen(_TITLE, text=NO_VECTORS if snapshot.runs else NO_RUNS)
    place = value.place(snapshot, run)
    where = Field("where", "Only rows where", address.text("where"), hint="pos > 0")
    fields = [*value.fields("Show", options), run_field, *place.fields, where]
    if value.kind == "feature" and value.sets_in(snapshot, run) and not address.text("n"):
        return Screen(f"Features of {value.name}", [Panel("Some to start with", partial(_index, place, value))], fields)
    if value.kind == "feature":
        panels = [Panel(f"At {place.name} of {run.name}", partial(_feature, place, value))]
    else:
        panels = [
            Panel("The tokens that it promotes", partial(_promoted, place, value)),
            Panel("Its values", partial(_histogram, place, value)),
            Panel("Top examples", partial(_examples, place, value, "DESC", _N_HIGHEST)),
            Panel("Lowest examples", partial(_examples, place, value, "ASC", _N_LOWEST)),
        ]
    links = {"Layer (keys [ and ])": place.layer_links(address)}
    if value.kind in ("feature", "neuron"):
        title = f"Neuron {value.number}" if value.kind == "neuron" else f"Feature {value.number} of {value.name}"
        steps = [Link("previous", address.with_(n=value.number - 1), ",")] if value.number else []
        links["Number (keys , and .)"] = [*steps, Link("next", address.with_(n=value.number + 1), ".")]
    else:
        title = f"{value.kind.capitalize()} {value.name}: {value.caption(reader, place)}"
    if value.pool(snapshot):
        panels[2:] = [Panel("The examples that score highest", partial(_pooled, place, value))]
    has_features = any(name.startswith("feature:") for name in options)
    return Screen(title, panels, fields, links, "" if has_features else f"This store has no features. {NO_FEATURES}")


def _index(place: Place, value: Value, reader: Reader) -> list[Card]:
    query = tidy(f"""
        SELECT feature, site, layer, n_active, density, max FROM feature_stats
        WHERE run = {literal(place.run.name)} AND dictionary = {literal(value.name)} AND n_active > 0
        ORDER BY density < {_RARE} DESC, max DESC, feature LIMIT {_N_HIGHEST}""")
    lines = reader.lines(query)
    for line in lines:
        own = value.address.with_(n=line["feature"], at=place_name(line["site"], line["layer"]))
        line["feature"] = Link(line["feature"], own)
    return [Card(f"The strongest, with those in under {_RARE:.0%} of the rows first.", lines=lines, sql=query)]


def _feature(place: Place, value: Value, reader: Reader) -> list[Card]:
    if not place.spec:
        raise Error(f"Run {place.run.name!r} has no features. {NO_FEATURES}")
    condition = reader.narrowed(place.selection, value.address.text("where"))
    pages = import_in_turn("actdb.reports.feature_pages")
    found = pages.feature_parts(reader.rows(condition), value.name, value.number, reader.heads)
    python = f"db.show_feature({value.name!r}, {value.number}, {condition!r})"
    cards = [Card(f"It is active in {found['n_active']:,} of {found['n_rows']:,} rows.", python=python)]
    own_value = {"by": value.by, "n": value.number} if value.sets_in(reader.snapshot, place.run) else {}
    for one in found["sections"]:
        prompts = [p | {"href": place.prompt_href(p["prompt_id"], p["pos"], **own_value)} for p in one.prompts]
        cards.append(Card(one.text, one.title, one.lines, prompts, legend=one.legend, png=one.png))
    return cards


def _promoted(place: Place, value: Value, reader: Reader) -> list[Card]:
    spec, name = place.spec, place.run.name
    if not spec:
        return [Card("None are shown, since this run has no site.")]
    if value.kind == "neuron":
        direction = (np.arange(spec.width) == value.address.number("n", most=spec.width - 1)).astype(float)
        python = f"db.show_feature('neurons:{spec.width}', {value.number}, {place.condition!r})"
    else:
        saved = load_vector(reader.store, value.name)
        if saved.later_layers or str(saved.origin.get("pool")).startswith("attention"):
            return [Card("None are shown, since this probe is no single direction.")]
        direction = saved.weights[
            value.address.number("n", most=len(saved.weights) - 1) if saved.weights[1:].size else 0
        ]
        python = f"db.top_tokens({value.name!r}, {name!r})"
        if spec.site in ("mlp_hidden", "attn_heads"):
            python = f"# db.top_tokens, of this vector times the weights of the projection that follows {place.name}"
    promoted = import_in_turn("actdb.reports.promoted").promoted
    section = promoted(reader.snapshot, place.run, spec.site, spec.layer, direction, reader.heads)
    return [Card(section.text, lines=section.lines, python=python if section.lines else "")]


def _pooled(place: Place, value: Value, reader: Reader) -> list[Card]:
    condition = reader.narrowed(place.condition, value.address.text("where"))
    import_in_turn("torch")
    page = reader.db.show(condition, probe=value.name, limit=_N_HIGHEST)
    text = "This probe pools its rows' values, which the histogram has, into one score for each example."
    return [Card(text, page=page, python=f"db.show({condition!r}, probe={value.name!r}, limit={_N_HIGHEST})")]


def _histogram(place: Place, value: Value, reader: Reader) -> list[Card]:
    condition = reader.narrowed(place.condition, value.address.text("where"))
    query = tidy(f"""
        WITH own AS MATERIALIZED (SELECT {value.expression(reader)} AS value FROM activations WHERE {condition}),
        ends AS (SELECT min(value) AS low, greatest(max(value) - low, 1e-6) / {N_BINS} AS step FROM own)
        SELECT low + step * least(floor((value - low) / step), {N_BINS - 1}) AS start, step, count(*) AS n_rows
        FROM own, ends GROUP BY ALL ORDER BY start""")
    found = reader.table(query)
    if not len(found):
        return [Card("No row matches.", sql=query)]
    starts, steps, counts = (column.to_numpy() for column in found.columns)
    return [Card(f"In {counts.sum():,} rows.", png=as_png(histogram(starts, steps[0], counts)), sql=query)]


def _examples(place: Place, value: Value, order: str, n: int, reader: Reader) -> list[Card]:
    expression, condition = value.expression(reader), reader.narrowed(place.condition, value.address.text("where"))
    rows = f"{expression} AS value FROM activations WHERE {condition}"
    query = f"SELECT prompt_id, pos, {rows}\nORDER BY value {order} LIMIT {n}"
    hits = reader.lines(query)
    if not hits:
        return [Card("No row matches.", sql=query)]
    chosen, tokens = f"prompt_id IN ({', '.join(str(hit['prompt_id']) for hit in hits)})", defaultdict(list)
    for line in reader.lines(
        f"SELECT prompt_id, pos_start, pos, token, char_start, char_end, {rows} AND {chosen} ORDER BY pos"
    ):
        tokens[line["prompt_id"]].append(line)
    found = reader.lines(
        f"SELECT prompt_id, text FROM prompts WHERE {reader.snapshot.of_dataset(place.run)} AND {chosen}"
    )
    texts = {line["prompt_id"]: line["text"] for line in found}
    paint, legend = colour_scale([line["value"] for own in tokens.values() for line in own])
    prompts = [
        {
            "caption": f"{hit['value']:.3g} · prompt {hit['prompt_id']}, pos {hit['pos']}",
            "href": place.prompt_href(hit["prompt_id"], hit["pos"], by=value.by, n=value.number),
            "pieces": excerpt(texts[hit["prompt_id"]], tokens[hit["prompt_id"]], hit["pos"], paint),
        }
        for hit in hits
    ]
    return [Card(prompts=prompts, legend=legend, sql=query)]
