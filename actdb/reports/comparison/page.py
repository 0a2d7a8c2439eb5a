"""Putting the sections together."""

from actdb.analyses.ends import EndsFinder
from actdb.reports.comparison.amounts import amount_sections
from actdb.reports.comparison.examples import example_sections
from actdb.reports.comparison.meaning import meaning_sections
from actdb.reports.comparison.section import Material, Section
from actdb.reports.display import tidied
from actdb.reports.page import Page
from actdb.reports.templates import render

_N_FIRST_PROMPTS = 5


def main_sections(material: Material, finder: EndsFinder) -> list[Section]:
    return [*amount_sections(material), *meaning_sections(material, finder), *example_sections(material)]


def as_page(material: Material, sections: list[Section], notices: list[str]) -> Page:
    comparison, base = material.comparison, material.comparison.base
    runs = [base, *comparison.others]
    first = f"SELECT prompt_id, text FROM {comparison.prompts} ORDER BY prompt_id LIMIT {_N_FIRST_PROMPTS}"
    html = render(
        "reports/comparison.html",
        title=f"What changed from {base.name} to {material.last.name}",
        n_prompts=comparison.snapshot.contents.datasets[base.dataset].n_prompts,
        where=comparison.options.where,
        runs=tidied([{"run": run.name, "model": run.checkpoint, "step": run.step, "edit": run.edit} for run in runs]),
        examples=tidied(comparison.session.fetch(first).to_pylist()),
        findings=[section.finding for section in sections if section.finding],
        sections=sections,
        notices=list(dict.fromkeys(notices)),
    )
    return Page(html)
