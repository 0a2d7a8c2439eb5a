"""The sections that show the prompts and tokens that changed most."""

from collections.abc import Iterator

from actdb.probes.tables import Line
from actdb.query.sql.quoting import literal
from actdb.reports.comparison import code
from actdb.reports.comparison.section import Material, Section
from actdb.reports.page import colour_scale, pieces

_MEANINGS = {
    "kl": "the KL of the prediction after it",
    "loss_change": "the change in the next token's loss",
    "distance": "its relative distance, as a mean over the layers",
}


def example_sections(material: Material) -> Iterator[Section]:
    session = material.comparison.session
    changed = material.of_last(material.predictions.prompts)
    moved = [line for line in material.of_last(material.results.prompts) if line["relative_distance"]]
    if changed:
        values = material.predictions.by_token[material.last.name]
        # KL may be known only at a prompt's last token.
        name = "kl" if values["kl"].null_count <= values["loss_change"].null_count else "loss_change"
        table = session.table(values)
        query = f"SELECT prompt_id, pos, pos AS pos_start, {name} AS value FROM {table} WHERE {name} IS NOT NULL"
        yield _prompts(material, changed, query, name)
        yield _tokens(material)
    elif moved:
        yield _prompts(material, moved, _distances(material, [line["prompt_id"] for line in moved]), "distance")


def _prompts(material: Material, prompts: list[Line], values: str, measure: str) -> Section:
    """`values` is a query for `prompt_id`, `pos`, `pos_start` and `value`."""
    comparison = material.comparison
    tokens = f"(FROM tokens WHERE run = {literal(comparison.base.name)})"
    lines = comparison.session.fetch(f"""
        SELECT prompt_id, pos, v.pos_start, v.value::DOUBLE AS value, token, char_start, char_end
        FROM ({values}) v LEFT JOIN {tokens} USING (prompt_id, pos) ORDER BY prompt_id, pos""").to_pylist()
    paint, legend = colour_scale([line["value"] for line in lines])
    shown = []
    for prompt in prompts:
        own = [line for line in lines if line["prompt_id"] == prompt["prompt_id"]]
        parts = list(pieces(prompt["text"], own, paint)) if own else [{"text": prompt["text"]}]
        shown.append({"caption": f"prompt {prompt['prompt_id']}", "pieces": parts})
    text = f"In {material.last.name}. Each token is coloured by {_MEANINGS[measure]}. Point at one for its value."
    call = code.call(comparison, "prompts" if measure == "distance" else "changed_prompts")
    return Section("The prompts that changed most", text, prompts, call, prompts=shown, legend=legend)


def _distances(material: Material, prompts: list[int]) -> str:
    rows = material.comparison.rows
    assert rows
    names = ["act", "site", "layer", "row", "prompt_id", "pos", "pos_start"]
    columns = ", ".join(f"c{i} AS {name}" for i, name in enumerate(names))
    ours = f"SELECT {columns} FROM ({rows.where(f'prompt_id IN {prompts}').select(names)})"
    theirs = f"""
        SELECT site, layer, row, act AS after FROM activations
        WHERE run = {literal(material.last.name)} AND prompt_id IN {prompts}"""
    return f"""
        SELECT prompt_id, pos, pos_start, avg(distance(act, after) / nullif(norm(act), 0)) AS value
        FROM ({ours}) JOIN ({theirs}) USING (site, layer, row) GROUP BY ALL"""


def _tokens(material: Material) -> Section:
    lines = material.of_last(material.predictions.tokens)
    for line in lines:
        # In a list, each is drawn as a token, with its spaces.
        line.update({name: [line[name]] for name in ("token", "top_before", "top_after") if line[name]})
    text = f"In {material.last.name}: the tokens after which the prediction changed most, and the likeliest next one."
    return Section("The predictions that changed most", text, lines, code.call(material.comparison, "changed_tokens"))
