"""Copying runs between stores, part by part through the usual writer, so that a copy is checked and resumes."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from actdb._util.errors import Error, format_bytes, notify
from actdb._util.progress import showing_progress
from actdb.store.bucket.keys import Location
from actdb.store.contents.annotations import add_annotation, check_kinds
from actdb.store.contents.measures import add_measures, measure_files
from actdb.store.contents.runs import Draft, check_recipe, publish
from actdb.store.contents.vectors import load_vector, read_vector, save_vector, vector_path, vector_paths
from actdb.store.contents.writer import Writer, seal
from actdb.store.files import file_checksum, read_blocks, read_json, writing_to
from actdb.store.format.arrays import all_arrays
from actdb.store.format.parts import Block
from actdb.store.format.records import Audit, Run
from actdb.store.format.tables import table_path
from actdb.store.store import Contents, Store


def copy(source: Store, target: Store, names: list[str], progress: bool) -> list[str]:
    """With no names: every run, and the saved vectors."""
    if source.root == target.root:
        raise Error(f"{source.root} is both the source and the destination. Give another store.")
    contents, there = source.contents(), target.contents()
    for fault in () if names else contents.faults.values():
        raise Error(f"{fault} Name the runs to copy, or remove that one.")
    runs = [contents.run(name) for name in dict.fromkeys(names)] or sorted(contents.runs.values(), key=lambda r: r.name)
    for run in runs:
        if existing := there.find(run.name):
            check_recipe(existing, run.recipe)
            if existing.id != run.id:
                raise Error(
                    f"{target.root} has a run {run.name!r} that is cut into other parts. Remove it there first."
                )
    for run in runs:
        _copy_parts(source, target, run, _publish(source, target, run, contents), progress)
    for file in measure_files(source):
        if file.run_id in {run.id for run in runs} and not (target.root / "measures" / file.path.name).is_file():
            with tempfile.TemporaryDirectory(prefix="actdb-") as folder:
                add_measures(target, file.path.name, _download(file.path, file.checksum, Path(folder)))
    for saved in () if names else map(read_vector, vector_paths(source)):
        if not vector_path(target, saved.name).is_file():
            save_vector(target, saved)
        elif not np.array_equal(load_vector(target, saved.name).weights, saved.weights):
            notify(f"{target.root} has another vector named {saved.name!r}, and keeps it.")
    return [run.name for run in runs]


def _publish(source: Store, target: Store, run: Run, contents: Contents) -> Run:
    there = target.contents()
    tags = existing.tags if (existing := there.find(run.name)) else {}
    dataset, plan = contents.datasets[run.dataset], contents.plans[run.plan]
    with tempfile.TemporaryDirectory(prefix="actdb-") as name:
        for kind, record in (("datasets", dataset), ("plans", plan)):
            for file, checksum in () if record.id in getattr(there, kind) else record.checksums.items():
                _download(source.root / kind / record.id / Path(file).name, checksum, Path(name))
        published = publish(target, replace(run, tags=tags | run.tags), Draft(dataset, plan, Path(name)))
        for labels in contents.annotations.values():
            if labels.dataset == run.dataset and labels.id not in there.annotations:
                place = source.root / "annotations" / labels.id / "labels.parquet"
                path = _download(place, labels.checksums["labels.parquet"], Path(name))
                # A label follows its column, which may go by another name there.
                shown = {c.shown_as.lower(): c.name for c in dataset.columns}
                now = {c.name: c.shown_as for c in target.contents().datasets[run.dataset].columns}
                columns = (
                    replace(c, shown_as=now.get(shown.get(c.shown_as.lower(), ""), c.shown_as)) for c in labels.columns
                )
                labels = replace(labels, columns=tuple(columns))
                with target.lock():
                    if labels.id not in (held := target.contents()).annotations:
                        check_kinds(labels, held)
                        add_annotation(target, labels, path)
    return published


def _download(file: Location, checksum: str, folder: Path) -> Path:
    path = folder / file.name
    if not file.is_file():
        raise Error(f"{file} is missing, so it cannot be copied. See: actdb verify STORE")
    with writing_to(folder), path.open("wb") as out:
        out.writelines(read_blocks(file))
    if file_checksum(path) != checksum:
        raise Error(f"{file} was altered, so it was not copied. See: actdb verify STORE")
    return path


def _copy_parts(source: Store, target: Store, run: Run, twin: Run, progress: bool) -> None:
    folder, layout = source.folder(run), run.layout
    arrays, available, done = all_arrays(run, folder), source.committed_parts(run), target.committed_parts(twin)
    to_do = sorted(set(available) - set(done))
    needed, free = sum(map(run.part_bytes, to_do)), target.free_bytes()
    if free is not None and needed > free:
        raise Error(
            f"Run {run.name!r} needs {format_bytes(needed)}, and {target.root} has {format_bytes(free)} free. "
            "Free some."
        )
    with (
        showing_progress(run.name, len(done), len(done) + len(to_do), progress and bool(to_do), "parts") as update,
        Writer(target, twin) as writer,
        tempfile.TemporaryDirectory(prefix="actdb-") as name,
    ):
        for number, part in enumerate(to_do, 1):
            commit, rows = read_json(folder / "commits" / str(part)), layout.rows(part)
            tables = {
                table: pq.ParquetFile(
                    _download(table_path(folder, table, part), commit["tables"][table], Path(name))
                ).read()
                for table in run.tables
            }
            audit = Audit.of_commit(folder / "commits" / str(part))
            if not arrays:
                writer.write(rows.start, replace(Block.without_vectors(len(rows), tables), audit=audit))
            for j, chunk in enumerate(layout.chunks(part) if arrays else ()):
                first = chunk * layout.rows_per_chunk
                found = source.each(lambda i: arrays[i].read_checked(chunk, commit["crc32c"][i][j]), range(len(arrays)))  # noqa: B023
                block = Block(found[:-1], found[-1]) if j else Block(found[:-1], found[-1], tables, audit)
                writer.write(first, block[: rows.stop - first])
            update(number)
    seal(target, twin)
    if len(available) < layout.n_parts:
        notify(
            f"Run {run.name!r} is incomplete: {len(available):,} of its {layout.n_parts:,} parts were there to copy."
        )
