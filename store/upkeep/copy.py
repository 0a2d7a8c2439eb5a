"""Copying runs between stores, part by part through the usual writer, so that a copy is checked and resumes."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, check_choice, format_bytes, notify
from actdb._util.progress import showing_progress
from actdb._util.scratch import Scratch
from actdb._util.spelling import how_to_remove, how_to_verify
from actdb.store.bucket.keys import Location
from actdb.store.contents.annotations import add_annotation, check_kinds
from actdb.store.contents.dictionaries import copy_dictionaries
from actdb.store.contents.features import attach, stored_sets
from actdb.store.contents.measures import add_measures, measure_files
from actdb.store.contents.runs import Draft, check_are_names, publish, recipe_changes
from actdb.store.contents.vectors import load_vector, read_vector, save_vector, vector_path, vector_paths
from actdb.store.contents.writer import Writer, seal
from actdb.store.files import file_checksum, read_blocks, writing_to
from actdb.store.format.arrays import all_arrays
from actdb.store.format.commits import Commit, commit_path
from actdb.store.format.encodings import ENCODINGS, decode
from actdb.store.format.parts import Block
from actdb.store.format.records import Annotation, Audit, Dataset, Run
from actdb.store.format.tables import table_path
from actdb.store.format.validation import require_keys
from actdb.store.store import Contents, Store


def copy(source: Store, target: Store, names: list[str], progress: bool, store_dtype: object = None) -> list[str]:
    """Copy the named runs, or with no names all, and all that is saved by name. Returns the runs' names."""
    encoding = None if store_dtype is None else str(store_dtype).removeprefix("torch.")
    if encoding is not None:
        check_choice("store_dtype", encoding, ENCODINGS)
    if source.root == target.root:
        raise Error(f"{source.root} is both the source and the destination. Give another store.")
    contents = source.contents()
    runs = _choose_runs(contents, names)
    # A copy replaces nothing in the target, whatever its run replaced in the source.
    copies = [replace(_converted(run, encoding), generation=0).as_ordinary() for run in runs]
    _check_target(target, copies)
    used = {one.about.dictionary for run in runs for one in stored_sets(contents, run) if one.about.dictionary_id}
    copy_dictionaries(source, target, used, all_saved=not names)
    run_ids = {}
    for run, wanted in zip(runs, copies, strict=True):
        target_run = _publish(source, target, wanted, contents)
        _copy_parts(source, target, run, target_run, progress)
        for attached in contents.attached_to(run):
            if in_target := _attach(source, target, attached, target_run, contents):
                _copy_parts(source, target, attached, in_target, progress)
        run_ids[run.id] = target_run.id
    _copy_measures(source, target, run_ids)
    if not names:
        _copy_vectors(source, target)
    return [run.name for run in runs]


def _choose_runs(contents: Contents, names: list[str]) -> list[Run]:
    if names:
        check_are_names(names)
        named = map(contents.run, names)
        return list({one.id: one for run in named for one in (run, *contents.confirming(run.id))}.values())
    if contents.faults:
        fault = next(iter(contents.faults.values()))
        raise Error(f"{fault} Name the runs to copy, or remove that one.")
    return sorted(contents.runs.values(), key=lambda run: run.name)


def _converted(run: Run, encoding: str | None) -> Run:
    """The run in another encoding, with an id of its own. Each rounding shapes its values, so its recipe lists all."""
    if not encoding or all(spec.encoding == encoding for spec in run.arrays):
        return run
    earlier = [*run.recipe.get("converted_from", ()), run.arrays[0].encoding]
    recipe = run.recipe | {"store_dtype": encoding, "converted_from": earlier}
    return replace(run, id="", recipe=recipe, arrays=tuple(replace(spec, encoding=encoding) for spec in run.arrays))


def _check_target(target: Store, runs: list[Run]) -> None:
    """Refuse, before anything is copied, if one of these names stands for another run there."""
    contents = target.contents()
    for run in runs:
        if existing := contents.find(run.name):
            if changes := recipe_changes(existing, run.recipe):
                raise Error(
                    f"{target.root} has a run {run.name!r} that was made from {changes}. "
                    "Rename or remove it there first."
                )
            if existing.layout != run.layout:
                raise Error(
                    f"{target.root} has a run {run.name!r} that is cut into other parts. Remove it there first."
                )


def _copy_measures(source: Store, target: Store, run_ids: dict[str, str]) -> None:
    """`run_ids` has each run's id in the target, by its id in the source."""
    for file in measure_files(source):
        if file.run_id not in run_ids:
            continue
        name = file.path.name.replace(file.run_id, run_ids[file.run_id], 1)
        if not (target.root / "measures" / name).is_file():
            with Scratch() as folder:
                add_measures(target, name, _download(file.path, file.checksum, folder))


def _copy_vectors(source: Store, target: Store) -> None:
    for path in vector_paths(source):
        saved = read_vector(path)
        if not vector_path(target, saved.name).is_file():
            save_vector(target, saved)
        elif not np.array_equal(load_vector(target, saved.name).weights, saved.weights):
            notify(f"{target.root} has another vector named {saved.name!r}, and keeps it.")


def _publish(source: Store, target: Store, run: Run, contents: Contents) -> Run:
    """Add a run to the target, with its dataset, plan and labels but no rows. `contents` are the source's."""
    in_target = target.contents()
    if existing := in_target.find(run.name):
        run = replace(run, tags=existing.tags | run.tags)
    with Scratch() as scratch:
        draft = _draft(source, run, contents, in_target, scratch)
        published = publish(target, run, draft)
        for labels in contents.annotations.values():
            if labels.dataset == run.dataset and labels.id not in in_target.annotations:
                _copy_labels(source, target, labels, draft.dataset, scratch)
    return published


def _draft(source: Store, run: Run, contents: Contents, in_target: Contents, scratch: Path) -> Draft:
    """A run's dataset and plan, with the files of those that the target lacks."""
    dataset, plan = contents.datasets[run.dataset], contents.plans[run.plan]
    for kind, record in (("datasets", dataset), ("plans", plan)):
        if record.id not in getattr(in_target, kind):
            for file, checksum in record.checksums.items():
                _download(source.root / kind / record.id / file, checksum, scratch)
    return Draft(dataset, plan, scratch)


def _attach(source: Store, target: Store, run: Run, owner: Run, contents: Contents) -> Run | None:
    """Add a run of features to its `owner` in the target. None if that has encoded those rows in its own way."""
    in_target = target.contents()
    ours = [(one.recipe, one.layout) for one in contents.attached.values() if one.attached_to == run.attached_to]
    theirs = [one for one in in_target.attached_to(owner) if one.feature_sets == run.feature_sets]
    if any((one.recipe, one.layout) not in ours for one in theirs):
        name = run.feature_sets[0].dictionary
        notify(f"{target.root} has encoded run {owner.name!r} with {name!r} itself, and keeps those features.")
        return None
    with Scratch() as scratch:
        draft = _draft(source, run, contents, in_target, scratch)
        return attach(target, replace(run, attached_to=owner.id), draft, [one.id for one in theirs])


def _copy_labels(source: Store, target: Store, labels: Annotation, dataset: Dataset, scratch: Path) -> None:
    folder = source.root / "annotations" / labels.id
    require_keys(labels.checksums, ["labels.parquet"], folder / "annotation.json")
    path = _download(folder / "labels.parquet", labels.checksums["labels.parquet"], scratch)
    # Labels may correct a column of the dataset, and the target may show that column under another name.
    shown_in_target = {column.name: column.shown_as for column in target.contents().datasets[dataset.id].columns}
    new_names = {c.shown_as.lower(): shown_in_target[c.name] for c in dataset.columns if c.name in shown_in_target}
    columns = tuple(replace(c, shown_as=new_names.get(c.shown_as.lower(), c.shown_as)) for c in labels.columns)
    labels = replace(labels, columns=columns)
    with target.lock():
        in_target = target.contents()
        if labels.id not in in_target.annotations:
            check_kinds(labels, in_target)
            add_annotation(target, labels, path)


def _download(file: Location, checksum: str, folder: Path) -> Path:
    path = folder / file.name
    if not file.is_file():
        raise Error(f"{file} is missing, so it cannot be copied. See: {how_to_verify()}")
    with writing_to(folder), path.open("wb") as out:
        out.writelines(read_blocks(file))
    if file_checksum(path) != checksum:
        raise Error(f"{file} was altered, so it was not copied. See: {how_to_verify()}")
    return path


def _copy_parts(source: Store, target: Store, run: Run, target_run: Run, progress: bool) -> None:
    available = source.committed_parts(run)
    done = target.committed_parts(target_run)
    to_do = sorted(set(available) - set(done))
    needed = sum(map(target_run.part_bytes, to_do))
    free = target.free_bytes()
    if free is not None and needed > free:
        raise Error(
            f"Run {run.name!r} needs {format_bytes(needed)}, and {target.root} has {format_bytes(free)} free. "
            "Free some."
        )
    with (
        showing_progress(run.name, len(done), len(done) + len(to_do), progress and bool(to_do), "parts") as update,
        Writer(target, target_run) as writer,
        Scratch() as scratch,
    ):
        for n_copied, part in enumerate(to_do, 1):
            for first_row, block in _read_part(source, run, part, scratch):
                is_converted = run.arrays != target_run.arrays
                writer.write(first_row, _recast(block, first_row, run, target_run) if is_converted else block)
            update(n_copied)
    seal(target, target_run)
    n_parts = run.layout.n_parts
    if len(available) < n_parts:
        notify(f"Run {run.name!r} is incomplete: {len(available):,} of its {n_parts:,} parts were there to copy.")


def _recast(block: Block, first_row: int, run: Run, target_run: Run) -> Block:
    """The block in the target's encodings, with the norms of the new values."""
    import torch  # which a plain copy does without

    from actdb.store.format.casting import as_array, norms_of, refusal, to_stored

    values, norms = list(block.values), block.norms.copy()
    for i, (old, new) in enumerate(zip(run.arrays, target_run.arrays, strict=True)):
        if old.encoding == new.encoding:
            continue
        given = torch.from_numpy(decode(values[i], old.encoding))
        stored = to_stored(given, new.encoding)
        values[i], norms[:, i] = as_array(stored), norms_of(stored).numpy()
        if not np.isfinite(norms[:, i]).all() and (found := refusal(given, stored, new.encoding)):
            row, reason = found
            raise Error(
                f"In run {run.name!r}, {old.site} at layer {old.layer}, row {first_row + row}, {reason} "
                f"First remove the unfinished copy from the destination: {how_to_remove(run.name)}"
            )
    return replace(block, values=values, norms=norms)


def _read_part(source: Store, run: Run, part: int, scratch: Path) -> Iterator[tuple[int, Block]]:
    """Yield (first row, block) for each chunk of a part, checked against the part's commit."""
    folder = source.folder(run)
    rows = run.layout.rows(part)
    commit = Commit.load(run, folder, part)
    audit = Audit.of_commit(commit_path(folder, part))
    tables = {}
    for name in run.tables:
        tables[name] = pq.ParquetFile(_download(table_path(folder, name, part), commit.tables[name], scratch)).read()
    arrays = all_arrays(run, folder)
    if not arrays:
        yield rows.start, replace(Block.without_vectors(len(rows), tables), audit=audit)
        return

    def read_chunk(chunk: int, number_in_part: int) -> list[NDArray]:
        return source.read_each(
            lambda i: arrays[i].read_checked(chunk, commit.crc32c[i][number_in_part]), range(len(arrays))
        )

    for number_in_part, chunk in enumerate(run.layout.chunks(part)):
        *values, norms = read_chunk(chunk, number_in_part)
        block = Block(values, norms, tables, audit) if number_in_part == 0 else Block(values, norms)
        first_row = chunk * run.layout.rows_per_chunk
        yield first_row, block[: rows.stop - first_row]  # without the last chunk's padding
