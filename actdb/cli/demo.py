"""A first tour: can a small model tell whether a city is paired with its own country?"""

import csv
import random
import shlex
from collections.abc import Callable
from pathlib import Path

from actdb._util.errors import check_choice
from actdb.store.files import writing_to
from actdb.store.format.encodings import DISK_TYPES

_MODEL = "EleutherAI/pythia-70m"
_INSTRUCTION = "Read the sentence about geography, and decide whether it is true or false.\n"
_CITIES = {
    "France": "Paris Lyon Marseille Bordeaux Toulouse Nantes Strasbourg Lille",
    "Germany": "Berlin Munich Hamburg Cologne Frankfurt Stuttgart Dresden Leipzig",
    "Italy": "Rome Milan Naples Turin Florence Venice Bologna Palermo",
    "Spain": "Madrid Barcelona Seville Valencia Bilbao Granada Malaga Zaragoza",
    "Japan": "Tokyo Osaka Kyoto Nagoya Sapporo Kobe Hiroshima Yokohama",
    "China": "Beijing Shanghai Shenzhen Wuhan Chengdu Nanjing Guangzhou Tianjin",
    "India": "Delhi Mumbai Chennai Kolkata Bangalore Jaipur Pune Lucknow",
    "Canada": "Toronto Vancouver Montreal Ottawa Calgary Edmonton Winnipeg Halifax",
    "Australia": "Sydney Melbourne Brisbane Perth Adelaide Canberra Hobart Darwin",
    "Russia": "Moscow Kazan Novosibirsk Sochi Omsk Samara Vladivostok Volgograd",
    "Poland": "Warsaw Krakow Gdansk Poznan Wroclaw Lodz Lublin Katowice",
    "Turkey": "Istanbul Ankara Izmir Antalya Bursa Konya Adana Trabzon",
}
_CITIES_PER_COUNTRY = 8
_WORDINGS = ("The city of {} is in {}", "{} is a city in {}", "Many people visit {}, {}")


def write_prompts(path: Path) -> None:
    """Every city and every country is as often in a true sentence as in a false one, so neither gives it away."""
    pairs = [(city, country) for country, cities in _CITIES.items() for city in cities.split()]
    countries = list(_CITIES)
    rng = random.Random(0)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label", "city", "country"])
        for wording in _WORDINGS:
            # Each country's nth city moves on by the same number of countries, so every country receives as many.
            shifts = rng.sample(range(1, len(countries)), _CITIES_PER_COUNTRY)
            for i, (city, country) in enumerate(pairs):
                wrong = countries[(countries.index(country) + shifts[i % _CITIES_PER_COUNTRY]) % len(countries)]
                for named in (country, wrong):
                    writer.writerow([_INSTRUCTION + wording.format(city, named), named == country, city, named])


def run_demo(folder: Path, run: Callable[[list[str]], object], dtype: str | None = None) -> None:
    if dtype is not None:
        check_choice("dtype", dtype, DISK_TYPES)
    store, prompts, plot = (str(folder / name) for name in ("store", "cities.csv", "probe.png"))
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        write_prompts(Path(prompts))
    direction = "SELECT vec_sub(centroid(act, label), centroid(act, NOT label)) FROM activations WHERE layer = 3"
    top = "SELECT city, country, label, dot(act, 'truth') AS score FROM activations "
    top += "WHERE layer = 3 ORDER BY score DESC LIMIT 5"
    ingest = ["ingest", store, prompts, "--model", _MODEL, "--tokens", "last"]
    if dtype:
        ingest += ["--dtype", dtype]
    probe = ["probe", store, "--label", "label", "--group", "city", "--plot", plot]
    steps = {
        "Store each sentence's last token at every layer.": ingest,
        "Save the direction from false sentences to true ones.": ["sql", store, direction, "--save-vector", "truth"],
        "Find the sentences that lie furthest along it.": ["sql", store, top],
        "Probe each layer, testing on cities that the probe has not seen.": probe,
    }
    for purpose, words in steps.items():
        print(f"\n# {purpose}\n$ actdb {' '.join(map(_quoted, words))}", flush=True)
        run(words)
    print(f"\nThe store is {store}. Change any of these commands and run it again, or see: actdb --help")


def _quoted(word: str) -> str:
    """For a shell. Double quotes are used where they are safe, since SQL is full of single ones."""
    return f'"{word}"' if " " in word and not set(word) & set('"$`\\!') else shlex.quote(word)
