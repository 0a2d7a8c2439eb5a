"""The first screen: what the store holds."""

from actdb.explorer.address import Address, href
from actdb.explorer.layout import Card, Link, Panel, Screen
from actdb.explorer.reader import Reader
from actdb.explorer.screens.places import NO_RUNS
from actdb.reports.description import for_people

_KINDS = {"Vectors": "vector", "Probes": "probe", "Dictionaries": "feature"}
_NOTHING_SAVED = "No vector, probe or dictionary is saved. See db.save_vector, db.save_probe and actdb save-dictionary."


def screen(reader: Reader, address: Address) -> Screen:
    return Screen(str(reader.db.path), [Panel("Runs", _cards)], is_live=True)


def _cards(reader: Reader) -> list[Card]:
    parts = for_people(reader.db.describe())
    sweeps = {run.name for run in reader.snapshot.runs if run.sweep}
    runs = parts.pop("Runs", [])
    for line in runs:
        line["run"] = Link(line["run"], href("sweep" if line["run"] in sweeps else "prompts", run=line["run"]))
    cards = [Card("" if runs else NO_RUNS, lines=runs)]
    for title, lines in parts.items():
        for line in lines if title in _KINDS else ():
            line["name"] = Link(line["name"], href("unit", by=f"{_KINDS[title]}:{line['name']}"))
        cards.append(Card(title=title, lines=lines))
    return [*cards, Card("" if _KINDS.keys() & parts.keys() else _NOTHING_SAVED, python="db.describe()")]
