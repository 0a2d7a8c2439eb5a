"""What a query pays beside its vectors: for other runs, for columns that it does not name, and for each row.

python -m benchmarks.views [crowds] [columns] [texts] [narrow] [scattered] [--scale 0.1]

`--scale` multiplies the numbers of rows, runs and annotations. Each part builds its stores once. Linux only.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

import actdb
from actdb.query.scan.tiles import dots
from benchmarks import query
from benchmarks.common import in_own_process, race, verdict

TOP_20 = "SELECT prompt_id, pos, dot(act, 'v') AS s FROM activations ORDER BY s DESC LIMIT 20"


def ones(n_rows):
    return np.ones((n_rows, 2), np.float16)


def crowds(folder, scale):
    n_tokens, n_runs, n_annotations = (int(scale * n) for n in (20_000_000, 300, 1000))

    def labelled_tokens(db):
        rows = np.arange(n_tokens)
        db.import_activations(ones(n_tokens), {"prompt_id": rows // 50, "label": rows % 7}, run="other")

    def token_columns(db):
        for i in range(n_runs):
            columns = {"prompt_id": np.arange(200) // 10, "label": np.arange(200), f"k{i}": np.arange(200)}
            db.import_activations(ones(200), columns, run=f"other{i}")

    def annotations(db):
        db.import_activations(ones(200), run="other")
        for i in range(n_annotations):
            db.annotate({"prompt_id": [i % 200], "label": [i], f"k{i}": [i]}, run="other")

    stores = {}
    for name, fill in {
        "alone": lambda db: None,
        f"{n_tokens:,} labelled tokens": labelled_tokens,
        f"{n_runs} runs with token columns": token_columns,
        f"{n_annotations:,} annotations": annotations,
    }.items():
        stores[name] = actdb.open(folder / name)
        stores[name].import_activations(ones(10), {"label": np.arange(10) % 2}, run="small")
        fill(stores[name])
    sql = "SELECT label, centroid(act) FROM activations WHERE run = 'small' GROUP BY ALL ORDER BY label"
    for title, ask in {
        "in SQL": lambda db: db.sql(sql).fetchall(),
        "as a selection": lambda db: db.select("run = 'small'").arrow(["label"]).to_pylist(),
        "in SQL, opening the store first": lambda db: actdb.open(db.path).sql(sql).fetchall(),
    }.items():
        seconds, results = race({name: lambda db=db, ask=ask: ask(db) for name, db in stores.items()}, 9)
        print(f"\nA run of 10 rows, {title}: {1000 * seconds['alone']:.1f} ms alone")
        for name in list(stores)[1:]:
            assert results[name] == results["alone"]
            verdict(f"beside {name}", seconds[name] / seconds["alone"], 2, at_most=True)


def columns(folder, scale):
    rows = np.arange(int(scale * 20_000))
    stores = {n: actdb.open(folder / str(n)) for n in (0, 300)}
    for n, db in stores.items():
        db.import_activations(ones(len(rows)), {"prompt_id": rows // 10} | {f"k{i}": rows for i in range(n)}, run="a")
    count = "SELECT count(*) FROM activations"
    seconds, results = race({n: lambda db=db: db.sql(count).fetchall() for n, db in stores.items()}, 21)
    assert results[0] == results[300] == [(len(rows),)]
    print(f"\ncount(*) of {len(rows):,} rows: {1000 * seconds[0]:.1f} ms")
    verdict("with 300 token columns", seconds[300] / seconds[0], 1.2, at_most=True)


def all_metadata(path):
    selection, started = actdb.open(path, memory="1GB").select(), time.perf_counter()
    assert len(selection.metadata()) == len(selection)
    return time.perf_counter() - started


def save_all(path):
    selection, started = actdb.open(path, memory="1GB").select(), time.perf_counter()
    selection.save(f"{path}.safetensors")
    return time.perf_counter() - started


def texts(folder, scale):
    print("\n40 long prompts, in a new process with a budget of 1 GB. The memory includes Python's and torch's own.")
    for n_tokens in (int(scale * 5000), int(scale * 10_000)):
        prompts = np.arange(40).repeat(n_tokens)
        text = pa.array([f"{i:04} " * n_tokens for i in range(40)])
        db = actdb.open(folder / str(n_tokens))
        # One chunk for each prompt, which all its rows share.
        rows = pa.chunked_array(
            [pa.DictionaryArray.from_arrays(np.zeros(n_tokens, np.int32), text[i : i + 1]) for i in range(40)]
        )
        db.import_activations(ones(len(prompts)), pa.table({"prompt_id": prompts, "passage": rows}), run="base")
        for function in ("all_metadata", "save_all"):
            seconds, peak = in_own_process("views", function, db.path)
            verdict(
                f"{function}, {n_tokens:,} tokens each, in {seconds:.2f} s", peak / 1e9, 1, at_most=True, unit=" GB"
            )


def cpu_seconds(work):
    times = []
    for _ in range(4):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


def narrow(folder, scale):
    n_rows = int(scale * 20_000_000)
    db, random = actdb.open(folder / "narrow"), np.random.default_rng(0)
    prompts, vector = np.arange(n_rows) // 50, random.normal(size=8)
    values = random.standard_normal((n_rows, 8), np.float32).astype(np.float16)
    db.import_activations(values, {"prompt_id": prompts, "label": prompts % 10}, run="base")
    db.save_vector("v", vector)
    rows = db.select()._rows
    handles = rows.read_index()
    kernel = cpu_seconds(lambda: dots(handles, vector, "v"))
    best = np.sort(dots(handles, vector, "v"))[::-1][:20]
    np.testing.assert_allclose([line[-1] for line in db.sql(TOP_20).fetchall()], best)
    print(f"\n{n_rows:,} rows, 8 wide. CPU time for each row; the kernel takes {1e9 * kernel / n_rows:.0f} ns.")
    for title, sql in {
        "top 20": TOP_20,
        "top 20 of 9 labels in 10": TOP_20.replace("ORDER", "WHERE label > 0 ORDER"),
        "the largest dot product, as an aggregate": "SELECT max(dot(act, 'v')) FROM activations",
    }.items():
        seconds = cpu_seconds(lambda sql=sql: db.sql(sql).fetchall()) - kernel
        verdict(f"{title}, outside the kernel", 1e9 * seconds / n_rows, 50, at_most=True, unit=" ns")
    seconds = cpu_seconds(lambda: db.select().top(20).fetchall())
    print(f"  the top 20 of every dimension, kernel and all: {1e9 * seconds / n_rows:.0f} ns")


def scattered(folder, scale):
    db, rows = query.make_store(folder, "float16")
    numbers = np.sort(np.random.default_rng(2).choice(query.N, 2000, replace=False))
    peers = query.sharded_peers(folder, rows, numbers)

    def by_join():
        wanted = pa.table({"row": numbers})  # noqa: F841 (the query names it)
        return db.select(db.sql("SELECT act FROM activations JOIN wanted USING (row)")).numpy()

    def by_parameter():
        return db.select(db.sql("SELECT act FROM activations WHERE row IN ?", [numbers])).numpy()

    ours = {"a join": by_join, "a list parameter": by_parameter}
    seconds, results = race(peers | ours, 15)
    best = min(seconds[name] for name in peers)
    print(f"\n2,000 scattered rows: {1000 * best:.1f} ms in TensorStore's best layout")
    for name in ours:
        assert torch.equal(torch.from_numpy(results[name]), rows[numbers].float())
        verdict(f"by {name}, in {1000 * seconds[name]:.1f} ms", best / seconds[name], 1)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (crowds, columns, texts, narrow, scattered)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--scale", type=float, default=1)
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as name:
            parts[part](Path(name), arguments.scale)
