"""What `actdb.open` returns. Each method imports what it needs, so that looking at a store never loads torch."""

import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import duckdb
import numpy as np

from actdb._util.errors import Error, listing
from actdb._util.importing import collector_paused
from actdb._util.options import build_options, takes
from actdb._util.spelling import option
from actdb.analyses.options import ANALYSES, CompareWithHeadsOptions, HeadOptions, TopTokenOptions
from actdb.dictionaries.options import DictionaryOptions, EncodeOptions
from actdb.ingest.libraries import with_libraries
from actdb.ingest.loaded import LoadedModel
from actdb.ingest.options import DeriveOptions, ImportOptions, IngestOptions, SampleOptions, SweepOptions
from actdb.keywords import (
    AnalysisKeywords,
    CentroidKeywords,
    CompareKeywords,
    DeriveKeywords,
    DictionaryKeywords,
    EncodeKeywords,
    EvaluateKeywords,
    HeadKeywords,
    ImportKeywords,
    IngestKeywords,
    JobKeywords,
    ProbeKeywords,
    SampleKeywords,
    SweepKeywords,
    TopTokenKeywords,
)
from actdb.probes.options import CentroidOptions, EvaluateOptions, ProbeOptions
from actdb.query.select.rowset import RowSet
from actdb.query.selection import Selection
from actdb.query.sql.errors import closed_error
from actdb.query.sql.session import Session, parse_memory
from actdb.readouts.readout import check_is_linear
from actdb.store.backends.opening import open_store
from actdb.store.contents.runs import check_run_name
from actdb.store.contents.vectors import SavedVector, as_weights, load_vector, save_vector
from actdb.store.store import Store
from actdb.store.upkeep.remove import remove, remove_dictionary
from actdb.store.upkeep.repair import repair as repair_store
from actdb.store.upkeep.replace import rename
from actdb.store.upkeep.verify import find_faults

if TYPE_CHECKING:
    import pyarrow as pa
    from matplotlib.figure import Figure

    from actdb.ingest.staging.request import Request
    from actdb.ingest.summary import IngestSummary
    from actdb.reports.analyses import AnalysisReport
    from actdb.reports.changes import CompareReport
    from actdb.reports.description import Description
    from actdb.reports.page import Page
    from actdb.reports.probes import CentroidReport, ProbeReport
    from actdb.reports.sweeps import SweepReport

SelectionLike = Selection | duckdb.DuckDBPyRelation | str | None
Models = str | os.PathLike[str] | LoadedModel | Iterable[Any] | Any  # Any: a transformers or PEFT model

# Held only while a session is made or let go. A lock in each Database would stop it from being pickled.
_SESSION_LOCK = threading.Lock()


class Database:
    """A store of activations. Wherever a method takes a selection, what `select` takes will do too."""

    def __init__(self, path: str | os.PathLike[str], *, memory: str | int | None = None) -> None:
        self._opened_store = open_store(path)
        self._memory = parse_memory(memory)
        self._open_session: Session | None = None
        self._closed = False

    def __repr__(self) -> str:
        return f"actdb.open({str(self.path)!r})"

    def _repr_html_(self) -> str | None:
        return None if self._closed else self.describe()._repr_html_()

    def describe(self) -> "Description":
        """What the store holds: its runs, your columns, and the saved vectors, probes and dictionaries."""
        from actdb.reports.description import Description

        snapshot = self._session.current()
        self._session.announce(snapshot, rows=False)
        return Description(snapshot)

    @property
    def path(self) -> Path | str:
        """The folder, or the URL."""
        return self._opened_store.path

    @property
    def _store(self) -> Store:
        self._check_open()
        return self._opened_store

    @property
    def _session(self) -> Session:
        """Made at the first query, so that writing to a store does not start DuckDB."""
        with _SESSION_LOCK:
            self._check_open()
            if self._open_session is None:
                self._open_session = Session(self._store, self._memory)
            return self._open_session

    def _check_open(self) -> None:
        if self._closed:
            raise closed_error()

    def close(self) -> None:
        """Wait for running queries, then free DuckDB's memory and the mapped files. Closing again does nothing.

        Any later use of this Database, or of a relation or selection from it, is an error.
        """
        with _SESSION_LOCK:
            self._closed = True
            session = self._open_session
            self._open_session = None
        if session is not None:
            session.close()
        self._opened_store.release()

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @takes(IngestOptions)
    def ingest(self, prompts: Any, model: Models, **options: Unpack[IngestKeywords]) -> "IngestSummary":
        """Run prompts (a file, glob, list or table) through one model or many, and return once they are committed.

        The same call again resumes, or does nothing if all is complete.
        """
        checked = build_options(IngestOptions, {"model": model, **options})
        with with_libraries():
            from actdb.ingest.staging.request import requests_for

            return self._ingest(requests_for(prompts, checked))

    @takes(SampleOptions, without=["generate"])
    def sample(self, prompts: Any, model: Models, **options: Unpack[SampleKeywords]) -> "IngestSummary":
        """Draw replies to each prompt, and ingest each after its prompt. A reply's tokens have the role `assistant`.

        The columns `prompt_no` and `sample_no` say which reply each is. The same call again resumes.
        """
        checked = build_options(SampleOptions, {"model": model, **options})
        with with_libraries():
            from actdb.ingest.staging.request import requests_for

            return self._ingest(requests_for(prompts, checked))

    @takes(IngestOptions)
    def run_job(self, path: str | os.PathLike[str], **options: Unpack[JobKeywords]) -> "IngestSummary":
        """Ingest the grid of checkpoints, datasets and edits in a TOML file. The options override the file's."""
        with with_libraries():
            from actdb.ingest.staging.jobfile import read_job

            return self._ingest(read_job(path, dict(options)))

    @takes(SweepOptions)
    def sweep(self, prompts: Any, model: Models, **options: Unpack[SweepKeywords]) -> "SweepReport":
        """Score completions under an edit of each head, neuron, feature, layer or position in turn, as one run.

        With `method="gradient"` the changes are estimated, and the `confirm` largest are then measured.
        """
        checked = build_options(SweepOptions, {"model": model, **options})
        with with_libraries():
            from actdb.ingest.staging.request import requests_for

            return self.report(*self._ingest(requests_for(prompts, checked)).runs)

    def report(self, run: str = "sweep", *runs: str) -> "SweepReport":
        """The report of one or more sweeps, from the store alone."""
        from actdb.query.compare.sweeps import sweep_effects, swept_tokens
        from actdb.reports.sweeps import SweepReport

        return SweepReport(sweep_effects(self._session, [run, *runs]), swept_tokens(self._session, run))

    def _ingest(self, requests: "list[Request]") -> "IngestSummary":
        from actdb.ingest.job import ingest
        from actdb.lookup import StoreLookup

        return ingest(self._store, requests, StoreLookup(lambda: self._session))

    @takes(IngestOptions, without=["model"])
    def callback(self, prompts: Any, *, every: int = 100, **options: Unpack[IngestKeywords]) -> Any:
        """For a transformers Trainer: ingest the prompts before its first step, after `every` steps, and at its end.

        Here `run` is by default "step{step}", and `progress` is off.
        """
        from actdb.callback import IngestCallback

        return IngestCallback(self._store, self.ingest, prompts, every, dict(options))

    @takes(CompareWithHeadsOptions)
    def compare(
        self, run: str, others: str | Iterable[str] | None = None, **options: Unpack[CompareKeywords]
    ) -> "CompareReport":
        """How other runs' vectors, scores and predictions differ from this one's. By default, of all that line up."""
        from actdb.query.compare.runs import compare
        from actdb.reports.changes import CompareReport

        checked = build_options(CompareWithHeadsOptions, dict(options))
        return CompareReport(compare(self._session, run, others, checked), checked)

    @takes(TopTokenOptions)
    def top_tokens(
        self, vector: Any, run: str = "base", k: int = 10, **options: Unpack[TopTokenKeywords]
    ) -> "pa.Table":
        """The `k` tokens that the head of a run's model reads in a vector: `rank`, `token_id`, `token` and `logit`.

        `vector` is a saved vector's name, or anything that `save_vector` takes. A basis adds the column `component`.
        """
        from actdb.analyses.top_tokens import top_tokens

        checked = build_options(TopTokenOptions, {"run": run, "k": k, **options})
        saved = load_vector(self._store, vector) if isinstance(vector, str) else _as_saved("given", vector)
        check_is_linear(saved)
        return top_tokens(self._session.current(), saved.weights, checked)

    @takes(ImportOptions)
    def import_activations(
        self, vectors: Any, metadata: Any = None, **options: Unpack[ImportKeywords]
    ) -> "IngestSummary":
        """Store vectors that you already have as a run, with one line of `metadata` for each.

        `vectors` is [rows, width]: an array, a .npy or .safetensors file, {layer: any of those}, or batches
        of them. `metadata` is a file, a table, an Arrow reader or batches; or each batch is (vectors, metadata).
        """
        from actdb.ingest.external.imports import import_activations

        return import_activations(self._store, vectors, metadata, build_options(ImportOptions, dict(options)))

    @takes(DeriveOptions)
    def derive(self, name: str, relation: Any, **options: Unpack[DeriveKeywords]) -> "IngestSummary":
        """Store the vectors that a query computes as a run, whose rows keep their prompt, token and labels.

        The query, which is SQL or a relation, has the columns `vector` and `act`: the stored row that it stands for.
        """
        from actdb.ingest.external.derived import derive
        from actdb.query.select.vectors import vectors_by_array

        check_run_name(name)
        checked = build_options(DeriveOptions, dict(options))
        return derive(self._store, name, vectors_by_array(self._session, relation), checked)

    def annotate(
        self,
        labels: Any,
        *,
        run: str | None = None,
        encoding: str = "utf-8",
        column_names: str | Iterable[str] | None = None,
    ) -> None:
        """Add or correct columns, from a file or table keyed by `prompt_id`.

        Those of tokens have `pos` too, or `char_start` and `char_end`.
        They show in every run of the same dataset. `run` says which that is, if the store has several.
        """
        from actdb.ingest.external.labels import annotate

        annotate(self._store, labels, run, encoding, column_names)

    def sql(self, query: str, params: Any = None) -> duckdb.DuckDBPyRelation:
        """Query the views (runs, prompts, tokens, activations, scores, ...), files, and data frames by name."""
        relation: duckdb.DuckDBPyRelation = self._session.sql(query, params)
        return relation

    def select(self, where: SelectionLike = None) -> Selection:
        """The rows of `activations` that meet a SQL condition, or those of a relation with an `act` column."""
        return Selection(self._rows(where))

    def save_vector(self, name: str, vector: Any) -> None:
        """Name a direction [width], a basis [components, width], a PCA, or a query's one column of lists.

        It replaces whatever had the name.
        """
        save_vector(self._store, _as_saved(name, vector))

    def save_probe(self, name: str, probe: Any) -> None:
        """Name one of a report's `.probes`, for decision(), predict() and probability() in SQL."""
        from actdb.probes.estimators import to_saved

        save_vector(self._store, to_saved(name, probe))

    def load_probe(self, name: str) -> Any:
        """A saved probe, as a scikit-learn estimator."""
        from actdb.probes.estimators import from_saved

        return from_saved(load_vector(self._store, name))

    def export_probe(self, name: str, path: str | os.PathLike[str]) -> None:
        """Write a saved probe to one .safetensors file, for `actdb.load_probe` or for plain torch."""
        from actdb.readouts.module import export_probe

        export_probe(load_vector(self._store, name), path)

    @takes(DictionaryOptions)
    def save_dictionary(
        self,
        name: str,
        source: Any,
        site: str | None = None,
        layer: int | None = None,
        **options: Unpack[DictionaryKeywords],
    ) -> None:
        """Keep a sparse autoencoder or a transcoder in the store. `site` and `layer` say which rows it takes.

        `source` is a folder of SAELens, sparsify or Gemma Scope, or OWNER/REPOSITORY/FOLDER on the hub. Or it is a dict
        of plain tensors: `W_enc` [width, features], `b_enc`, `W_dec`, `b_dec`, and perhaps `threshold`.
        """
        from actdb.dictionaries.saving import save

        save(self._store, name, source, build_options(DictionaryOptions, {"site": site, "layer": layer, **options}))

    @takes(EncodeOptions)
    def encode(self, selection: SelectionLike, dictionary: str, **options: Unpack[EncodeKeywords]) -> "IngestSummary":
        """Store the features of stored rows, for the features view. `dictionary` is a saved one, or "neurons:64".

        Rows that have those features already are left as they are, so the same call again resumes.
        """
        from actdb.dictionaries.encoding import encode

        return encode(self._rows(selection), dictionary, build_options(EncodeOptions, dict(options)))

    def remove_dictionary(self, name: str) -> None:
        """Delete a dictionary, and the features that `encode` made with it."""
        remove_dictionary(self._store, name)

    @takes(ProbeOptions)
    def probe(
        self,
        selection: SelectionLike,
        label: str = "label",
        *,
        test: SelectionLike = None,
        control: SelectionLike = None,
        **options: Unpack[ProbeKeywords],
    ) -> "ProbeReport":
        """Train and cross-validate a probe for each `by` group, or score it on the `test` selection.

        `control` is a selection of harmless rows, on which each probe's threshold is set at `fpr`.
        """
        with collector_paused():
            from actdb.probes.probe import probe
            from actdb.reports.probes import ProbeReport

        checked = build_options(ProbeOptions, {"label": label, **options})
        return ProbeReport(probe(self._rows(selection), self._rows_if_any(test), checked, self._rows_if_any(control)))

    @takes(EvaluateOptions)
    def evaluate(
        self,
        name: str,
        selection: SelectionLike,
        label: str | None = None,
        *,
        control: SelectionLike = None,
        **options: Unpack[EvaluateKeywords],
    ) -> "ProbeReport":
        """Score a saved probe on a selection, at its own threshold or at one that is set on `control`."""
        with collector_paused():
            from actdb.probes.evaluate import evaluate
            from actdb.reports.probes import ProbeReport

        saved, checked = load_vector(self._store, name), build_options(EvaluateOptions, {"label": label, **options})
        return ProbeReport(evaluate(saved, self._rows(selection), self._rows_if_any(control), checked))

    @takes(CentroidOptions)
    def centroids(
        self,
        selection: SelectionLike,
        label: str = "label",
        *,
        fit: SelectionLike = None,
        **options: Unpack[CentroidKeywords],
    ) -> "CentroidReport":
        """The centroid of each value of `label`, their distances, and whether they lie in `order`.

        The axis comes from half of the entities, or from the `fit` selection.
        """
        from actdb.probes.centroids import centroids
        from actdb.reports.probes import CentroidReport

        checked = build_options(CentroidOptions, {"label": label, **options})
        return CentroidReport(centroids(self._rows(selection), self._rows_if_any(fit), checked))

    @takes(by_name={name: kind for name, (kind, _) in ANALYSES.items()})
    def analyze(
        self, analysis: str, selection: SelectionLike = None, **options: Unpack[AnalysisKeywords]
    ) -> "AnalysisReport":
        """For each layer: linearity, nonlinearity, anisotropy, dimension, lens or contextualization.

        For each head: its `direct` share of an answer's logit, or its kind of `attention`. Values per token go to the
        measures view.
        """
        from actdb.analyses.run import analyze
        from actdb.reports.analyses import AnalysisReport

        return AnalysisReport(analysis, *analyze(self._rows(selection), analysis, dict(options)))

    def show(
        self,
        selection: SelectionLike,
        color: str = "norm(act)",
        *,
        limit: int = 50,
        probe: str | None = None,
        of: str | None = None,
        feature: int | None = None,
        heads: str | Iterable[str] | None = None,
    ) -> "Page":
        """A page of prompts whose tokens are coloured by a SQL expression, strongest prompts first.

        With `probe`, a saved one, they are coloured by what each adds to its score, highest score first. With `of`, a
        dictionary, they are coloured by its `feature`. With `heads`, such as "9.6,9.9", by where those attend.
        """
        from actdb.reports.page import make_page, probe_page

        asked = {"color": color != "norm(act)", "probe": probe is not None, "feature": feature is not None}
        asked["heads"] = heads is not None
        if len(given := [option(name) for name, is_given in asked.items() if is_given]) > 1:
            raise Error(f"{given[0]} and {given[1]} both colour the tokens. Leave one out.")
        if (of is None) != (feature is None):
            raise Error(f"A feature needs its dictionary and its number. Give {option('of')} and {option('feature')}.")
        if heads is not None:
            from actdb.reports.attention_page import attention_page

            return attention_page(self._rows(selection), heads, limit)
        if of is not None:
            from actdb.reports.feature_pages import coloured_by_feature

            return coloured_by_feature(self._rows(selection), of, feature, limit)
        if probe is None:
            return make_page(self._rows(selection), color, limit)
        return probe_page(self._rows(selection), load_vector(self._store, probe), limit)

    @takes(HeadOptions)
    def show_feature(
        self, dictionary: str, feature: int, selection: SelectionLike = None, **options: Unpack[HeadKeywords]
    ) -> "Page":
        """A page about one feature: its top examples, samples of lower values, a histogram, and tokens it promotes."""
        from actdb.reports.feature_pages import feature_page

        return feature_page(self._rows(selection), dictionary, feature, build_options(HeadOptions, dict(options)))

    def scatter(
        self,
        selection: SelectionLike,
        color: str | None = None,
        *,
        limit: int = 20_000,
        path: str | os.PathLike[str] | None = None,
        outliers: bool = False,
        ax: Any = None,
    ) -> "Figure":
        """Plot up to `limit` rows on the first two principal components of all of them, in Matplotlib's `ax` if given.

        A few rows that lie far from the rest are left out, and the title says how many. `outliers` keeps them.
        """
        from actdb.reports.canvas import Canvas
        from actdb.reports.figures import check_picture_path
        from actdb.reports.scatter import RowMap, scatter

        check_picture_path(path)
        return scatter(RowMap.of(self._rows(selection), color, limit, outliers), color, Canvas(path, ax))

    def verify(self, *, repair: bool = False) -> list[str]:
        """Check every stored byte, and return one message for each fault.

        `repair` drops what the same ingest would make again, and returns only the other faults.
        """
        return [fault.message for fault in (repair_store if repair else find_faults)(self._store)]

    def rename(self, run: str, new_name: str) -> None:
        """Give a run another name. Its handles stay valid, and its ingest resumes under the new name."""
        rename(self._store, run, new_name)

    def remove(self, run: str, *runs: str) -> None:
        """Delete runs, with the datasets and labels that no other run uses."""
        remove(self._store, [run, *runs])

    def copy_to(
        self, destination: str | os.PathLike[str], *runs: str, store_dtype: Any = None, progress: bool = True
    ) -> list[str]:
        """Copy runs with their prompts and labels into another store; by default all, and all that is saved.

        Every byte is checked on the way, and the same call again resumes. With `store_dtype`, such as "int8", the
        vectors are converted. Returns the runs' names.
        """
        from actdb.store.upkeep.copy import copy

        return copy(self._store, open_store(destination), list(runs), progress, store_dtype)

    def _rows(self, rows: SelectionLike) -> RowSet:
        self._check_open()
        return rows._rows if isinstance(rows, Selection) else RowSet.of(self._session, rows)

    def _rows_if_any(self, rows: SelectionLike) -> RowSet | None:
        return None if rows is None else self._rows(rows)


def _as_saved(name: str, vector: Any) -> SavedVector:
    origin, centre = {}, None
    if isinstance(vector, duckdb.DuckDBPyRelation):
        if len(vector.columns) != 1:
            raise Error(
                f"The query for vector {name!r} has the columns {listing(vector.columns)}. Select just the vector."
            )
        origin, vector = {"query": vector.sql_query()}, [value for (value,) in vector.fetchall()]
        if not vector or not all(isinstance(value, list | tuple) for value in vector):
            raise Error(
                f"The query for vector {name!r} gave {vector!r:.60}, not lists. Check its filters, and select a vector."
            )
    elif hasattr(vector, "explained_variance_ratio"):
        centre, vector = vector.mean, vector.components
    weights = as_weights(name, vector)
    return SavedVector(name, weights, np.zeros(len(weights)) if centre is None else -weights @ centre, origin)
