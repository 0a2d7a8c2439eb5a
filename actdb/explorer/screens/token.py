"""What is known of one token of a prompt: its features, its attention and its nearest rows."""

from functools import partial
from itertools import groupby
from operator import itemgetter

from actdb._util.errors import Error
from actdb.explorer.address import Address, href
from actdb.explorer.layout import Card, Link, Panel
from actdb.explorer.reader import Reader, tidy
from actdb.explorer.screens.places import Place, place_name
from actdb.explorer.screens.values import NO_FEATURES, attention_condition, feature_sets
from actdb.query.sql.quoting import literal

_N_FEATURES, _N_KEYS, _N_NEAREST = 10, 4, 10


def token_panels(place: Place, prompt: int, address: Address) -> list[Panel]:
    pos = address.number("pos")
    return [
        Panel(f"Top features of token {pos}", partial(_features, place, prompt, pos, address)),
        Panel("Where it attends", partial(_attention, place, prompt, pos, address)),
        Panel("Its nearest rows", partial(_nearest, place, prompt, pos)),
    ]


def _features(place: Place, prompt: int, pos: int, address: Address, reader: Reader) -> list[Card]:
    run = place.run
    if not feature_sets(reader.snapshot, run):
        return [Card(f"Run {run.name!r} has no features. {NO_FEATURES}")]
    query = tidy(f"""
        SELECT dictionary, site, layer, feature, value FROM features
        WHERE run = {literal(run.name)} AND prompt_id = {prompt} AND pos = {pos}
        QUALIFY row_number() OVER (PARTITION BY dictionary, site, layer ORDER BY value DESC) <= {_N_FEATURES}
        ORDER BY dictionary, site, layer, value DESC""")
    lines = reader.lines(query)
    for line in lines:
        own = {
            "by": f"feature:{line['dictionary']}",
            "n": line["feature"],
            "at": place_name(line["site"], line["layer"]),
        }
        line["feature"] = Link(line["feature"], href("unit", run=run.name, **own))
        line[""] = Link("colour by it", address.with_(**own))
    return [Card("" if lines else "None is active here, or this token was not encoded.", lines=lines, sql=query)]


def _attention(place: Place, prompt: int, pos: int, address: Address, reader: Reader) -> list[Card]:
    try:
        condition = attention_condition(place, prompt)
    except Error as error:
        return [Card(str(error))]
    tokens = f"SELECT pos AS key_pos, token FROM tokens WHERE run = {literal(place.run.name)} AND prompt_id = {prompt}"
    query = tidy(f"""
        SELECT head, entropy, key_pos, token, weight FROM attention JOIN ({tokens}) USING (key_pos)
        WHERE {condition} AND pos = {pos}
        QUALIFY row_number() OVER (PARTITION BY head ORDER BY weight DESC) <= {_N_KEYS} ORDER BY head, weight DESC""")
    lines = []
    for head, members in groupby(reader.lines(query), itemgetter("head")):
        keys = list(members)
        assert place.spec
        lines.append(
            {
                "head": Link(f"{place.spec.layer}.{head}", address.with_(by="attention", n=head, at=place.name)),
                "largest weights, with token and position": [
                    f"{key['weight']:.2f} {key['token']} @{key['key_pos']}" for key in keys
                ],
                "entropy": keys[0]["entropy"],
            }
        )
    text = "Choose a head to draw its weights over the text." if lines else "The run's --tokens left this token out."
    return [Card(text, lines=lines, sql=query)]


def _nearest(place: Place, prompt: int, pos: int, reader: Reader) -> list[Card]:
    try:
        condition = place.condition
    except Error as error:
        return [Card(str(error))]
    own = f"FROM activations WHERE {condition} AND prompt_id = {prompt} AND {pos} BETWEEN pos_start AND pos"
    found = reader.lines(f"SELECT act {own} LIMIT 1")
    if not found:
        return [Card("This token has no row: the run's --tokens left it out, or its part is not written yet.")]
    query = tidy(f"""
        SELECT prompt_id, pos, cosine, context(act) AS context FROM (
            SELECT act, prompt_id, pos, cosine(act, (SELECT act {own} LIMIT 1)) AS cosine
            FROM activations WHERE {condition} AND row != {found[0]["act"]["row"]}
            ORDER BY cosine DESC LIMIT {_N_NEAREST})
        ORDER BY cosine DESC""")
    lines = reader.lines(query)
    for line in lines:
        line["context"] = Link(line["context"] or "(no text)", place.prompt_href(line["prompt_id"], line["pos"]))
    return [Card(f"By cosine, at {place.name}.", lines=lines, sql=query)]
