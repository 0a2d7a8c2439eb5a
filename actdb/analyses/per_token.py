"""Values for each token: saved as measures, and averaged by group."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa

from actdb._util.errors import Error
from actdb._util.scratch import Scratch
from actdb._util.spelling import option
from actdb.analyses.options import TokenOptions
from actdb.probes.tables import Line
from actdb.query.select.rowset import RowSet
from actdb.store.contents.measures import MEASURES, save_measures
from actdb.store.files import writing_to
from actdb.store.format.index import IndexWriter


@dataclass(frozen=True)
class TokenValues:
    """What an analysis found for each token of one slice."""

    key: Line  # run, site and layer
    columns: list[pa.ChunkedArray]  # those of `token_columns`
    values: dict[str, Any]  # by the suffix of the measure's name, such as "_loss"; NaN for a token with none
    detail: pa.Array | None = None


def token_columns(options: TokenOptions) -> list[str]:
    return ["prompt_id", "pos", *options.by]


def summarise(rows: RowSet, found: Iterable[TokenValues], analysis: str, options: TokenOptions) -> list[Line]:
    """The mean of each group. With `options.save`, each run's values are also kept as measures."""
    lines = []
    name = options.name or analysis
    for run, members in groupby(found, lambda values: values.key["run"]):
        with Scratch() as folder, writing_to(folder):
            with IndexWriter(Path(folder, "measures"), MEASURES) as writer:
                for values in members:
                    lines += _means(rows, values, analysis, list(options.by))
                    if options.save:
                        for suffix in values.values:
                            writer.write(_measures(values, name, suffix))
            if options.save:
                save_measures(rows.snapshot.store, rows.snapshot.contents.run(run), name, Path(folder, "measures"))
    return lines


def _measures(found: TokenValues, name: str, suffix: str) -> pa.Table:
    prompts, positions, *_ = found.columns
    if positions.null_count:
        raise Error(f"These rows have no positions to be saved under. Add {option('save', False)}.")
    n = len(prompts)
    constants = [pa.repeat(found.key["site"], n), pa.repeat(pa.scalar(found.key["layer"], pa.int32()), n)]
    values = pa.array(found.values[suffix], from_pandas=True)
    columns = [*constants, prompts, positions, pa.repeat(name + suffix, n), values, found.detail or pa.nulls(n)]
    return pa.table(columns, names=MEASURES.names).cast(MEASURES)


def _means(rows: RowSet, found: TokenValues, analysis: str, by: list[str]) -> list[Line]:
    columns = {f"k{i}": column for i, column in enumerate(found.columns[2:])}
    keys = "".join(f"{key}, " for key in columns)
    columns |= {f"v{i}": pa.array(values, from_pandas=True) for i, values in enumerate(found.values.values())}
    means = ", ".join(f"avg(v{i})" for i in range(len(found.values)))
    table = rows.session.table(pa.table(columns))
    result = rows.session.fetch(f"SELECT {keys}count(v0), {means} FROM {table} GROUP BY ALL ORDER BY ALL")
    names = [*by, "n_rows", *(analysis + suffix for suffix in found.values)]
    return [found.key | line for line in result.rename_columns(names).to_pylist()]
