"""Every way of giving prompts yields the same dataset, and no prompt is altered."""

import csv
import json
import lzma

import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import actdb
from actdb._util.spelling import spelling
from actdb.ingest.options import PromptOptions
from actdb.ingest.prompts import pieces
from actdb.ingest.prompts.dataset import stage_prompts
from actdb.ingest.prompts.formats.delimited import MAX_CELL_CHARS
from actdb.ingest.prompts.pieces import Reading
from actdb.ingest.prompts.sources import read_source
from actdb.ingest.prompts.tables import unified

AWKWARD = ["NA", "null", "007", "1e3", " x ", "#1", "two\nlines", 'say "hi", then;\tstop', "2024-01-02", "é😀\r\n"]
RECORDS = [{"text": text, "label": i % 2, "topic": f"t{i}"} for i, text in enumerate(AWKWARD)]


def read(source, folder, text_column="text", **options):
    stage_prompts(source, PromptOptions(text_column=text_column, **options), (), folder, None)
    return pq.read_table(folder / "prompts.parquet").drop_columns("prompt_id").to_pylist()


def write_delimited(path, records, delimiter=","):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(records[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(records)


def write_workbook(path, *sheets):
    book = openpyxl.Workbook(write_only=True)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append([cell.replace("\r", "_x000D_") if isinstance(cell, str) else cell for cell in row])
    book.save(path)


WRITERS = {
    "a.csv": write_delimited,
    "semicolons.CSV": lambda path, records: write_delimited(path, records, ";"),
    "a.tsv": lambda path, records: write_delimited(path, records, "\t"),
    "a[1].json": lambda path, records: path.write_text(json.dumps(records, indent=1)),
    "a.jsonl": lambda path, records: path.write_text("\n\n".join(map(json.dumps, records))),
    "a.xlsx": lambda path, records: write_workbook(path, [list(records[0]), *(list(r.values()) for r in records)]),
    "columns.json": lambda path, records: path.write_text(json.dumps(pa.Table.from_pylist(records).to_pydict())),
    "pandas.json": lambda path, records: pd.DataFrame(records).to_json(path),
    "wrapped.json": lambda path, records: path.write_text(json.dumps({"examples": records})),
    "a.parquet": lambda path, records: pq.write_table(pa.Table.from_pylist(records), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_files(tmp_path, monkeypatch, name):
    monkeypatch.setattr(pieces, "BATCH_ROWS", 3)
    WRITERS[name](tmp_path / name, RECORDS)
    assert read(tmp_path / name, tmp_path) == RECORDS
    monkeypatch.undo()
    assert (
        stage_prompts(tmp_path / name, PromptOptions(), (), tmp_path, None).id
        == stage_prompts(RECORDS, PromptOptions(), (), tmp_path, None).id
    )


@pytest.mark.parametrize("make", [list, iter, pd.DataFrame, pl.DataFrame, pa.Table.from_pylist])
def test_objects(tmp_path, make):
    assert read(make(RECORDS), tmp_path) == RECORDS


@pytest.mark.parametrize("make", [list, pd.Series, pl.Series, pa.array])
def test_bare_strings(tmp_path, make):
    assert read(make(AWKWARD), tmp_path) == [{"text": text} for text in AWKWARD]


def test_categories_and_a_filtered_index(tmp_path):
    assert read(pd.DataFrame(RECORDS).astype({"text": "category", "topic": "category"}).iloc[[1, 4]], tmp_path) == [
        RECORDS[1],
        RECORDS[4],
    ]


def test_text_lines_and_globs(tmp_path):
    (tmp_path / "p2.txt").write_text("last")
    (tmp_path / "p1.txt").write_bytes('\ufeff x \r\n\n"a,b\u2028c\n'.encode())
    assert [line["text"] for line in read(tmp_path / "p*.txt", tmp_path)] == [" x ", '"a,b\u2028c', "last"]


@given(st.lists(st.text(st.characters(codec="utf-8"), min_size=1), min_size=1, max_size=5))
def test_any_text_survives_a_csv_file(tmp_path_factory, texts):
    folder, records = tmp_path_factory.mktemp("csv"), [{"text": text, "n": 1} for text in texts]
    write_delimited(folder / "a.csv", records)
    assert read(folder / "a.csv", folder) == records


def test_a_csv_cell_has_its_own_limit_and_the_csv_modules_is_left_alone(tmp_path):
    usual = csv.field_size_limit(1000)
    try:
        write_delimited(tmp_path / "a.csv", [{"text": "a", "note": "x" * MAX_CELL_CHARS}])
        assert len(read(tmp_path / "a.csv", tmp_path)[0]["note"]) == MAX_CELL_CHARS
        assert csv.field_size_limit() == 1000
        write_delimited(tmp_path / "a.csv", [{"text": "a", "note": "x" * (MAX_CELL_CHARS + 1)}])
        with pytest.raises(actdb.Error, match=r"Line 2 .* not valid CSV \(field larger than field limit \(16777216\)"):
            read(tmp_path / "a.csv", tmp_path)
    finally:
        csv.field_size_limit(usual)


def test_a_remedy_is_spelt_as_the_caller_would_type_it(tmp_path):
    with pytest.raises(actdb.Error, match="Use text_column= or template= to name"):
        read({"question": ["a"]}, tmp_path)
    with spelling(flags=True), pytest.raises(actdb.Error, match="Use --text-column or --template to name"):
        read({"question": ["a"]}, tmp_path)


def test_a_column_has_one_type_that_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "BATCH_ROWS", 1)
    (tmp_path / "a.csv").write_text("text,zip,x,ok,late,none\n1,12,1,TRUE,5,\n2,007,2.5,,NA,\n")
    with pytest.warns(actdb.Notice, match="Column 'zip' stays text, because '007' in line 3"):
        found = read(tmp_path / "a.csv", tmp_path)
    assert found == [
        {"text": "1", "zip": "12", "x": 1.0, "ok": True, "late": "5", "none": None},
        {"text": "2", "zip": "007", "x": 2.5, "ok": None, "late": "NA", "none": None},
    ]


@pytest.mark.filterwarnings("ignore:The header of", "ignore:.*has a space after")
@pytest.mark.parametrize(
    "content",
    [
        "\ufefftext,label\r\na,1\r\nb,0\r\n",
        " TEXT ; label\na;1\n\n;\nb; 0\n",
        "My prompts,\n,\ntext,label\na,1\nb,0",
        "My prompts\n\ntext|label\na|1\nb|0",
        "text,label,\na,1,\nb,0,\n",
        "sep=;\ntext;label\na;1\nb;0",
    ],
)
def test_csv_as_spreadsheets_save_it(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content.encode())
    assert read(tmp_path / "a.csv", tmp_path) == [{"text": "a", "label": 1}, {"text": "b", "label": 0}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'text,label\n"a\nb",1\n,0\n', "line 4 of .* is empty"),
        ("a.csv", b"text,label\na,b,1\n", "Line 2 .* has 3 cells"),
        ("a.csv", b'text,label\n"a,1\nb,0\n', "Line 2 .* is not valid CSV"),
        ("a.csv", b"prompt;label\ntext;1\n", "no column 'text'.*'prompt', 'label'"),
        ("a.csv", b"text,a,a\nx,1,2\n", "Two columns"),
        ("a.csv", b"text\n", "no prompts"),
        ("a.csv", b"", "no header"),
        ("a.csv", "text\né".encode("latin-1"), "not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "Line 2 .* not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"label": 1}\n', "line 2 of .* is empty"),
        ("a.jsonl", b'{"text": "a", "x": 1}\n{"text": "b", "x": "one"}\n', "'x' is 'one' in line 2"),
        ("a.json", b'[{"text": 7}]', "item 0 of .* is 7. Give text"),
        ("a.json", b'[{"text": ', "Cannot read"),
        ("a.parquet", b"not parquet", "Cannot read"),
        ("a.xls", b"", "Cannot tell the format"),
        ("a.xlsx", b"text", "Cannot read .* as a workbook"),
        ("a.csv", b"a prompt,1\nanother,0\n", "no column 'text'.*column_names="),
        ("a.json", b'{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "several lists of records: 'train', 'test'"),
        ("a.json", b'{"text": ["a", "b"], "label": [1]}', "'text' has 2 values, and 'label' has 1"),
        ("a.jsonl", b'{"item": {"ask": "a"}}', "no column 'text'.*'item.ask'"),
        ("a.conllu", b"1\ta\ta\n", "Line 1 .* has 3 fields"),
        ("a.conllu", b"1\ta" + b"\t_" * 8 + b"\n1\tb" + b"\t_" * 8, "Line 2 .* blank line between sentences"),
    ],
)
def test_bad_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(actdb.Error, match=message):
        read(tmp_path / name, tmp_path)


def test_columns_whose_names_are_taken(db, tiny, tmp_path):
    write_delimited(tmp_path / "a.csv", [{"prompt": text, "Layer": 7, "text": "x", 'it\'s "q"': 1} for text in AWKWARD])
    with pytest.warns(actdb.Notice, match="shown as 'user_(Layer|text)'"):
        db.ingest(tmp_path / "a.csv", tiny().folder, text_column="prompt", layers=0, tokens="last")
    found = db.sql('SELECT text, layer, user_layer, user_text, "it\'s ""q""", dataset FROM activations ORDER BY row')
    assert found.fetchall() == [(text, 0, 7, "x", 1, "a") for text in AWKWARD]


def test_a_later_dataset_leaves_earlier_columns_alone(db, tiny):
    options = {"model": tiny().folder, "layers": 0}
    db.ingest({"text": ["a"], "label": [1], "size": [16777217]}, run="first", **options)
    with pytest.warns(actdb.Notice, match="shown as 'label_text'"):
        db.ingest(
            pa.table({"text": ["b"], "label": ["yes"], "SIZE": pa.array([0.5], pa.float32())}), run="second", **options
        )
    found = db.sql("SELECT label, label_text, size FROM activations ORDER BY run").fetchall()
    assert found == [(1, None, 16777217.0), (None, "yes", 0.5)]
    assert db.sql("SELECT count(DISTINCT dataset) FROM prompts").fetchall()[0] == (2,)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
@pytest.mark.parametrize("kind", ["csv", "jsonl", "json"])
def test_compressed_files(tmp_path, kind, suffix):
    plain, packed = tmp_path / f"p.{kind}", tmp_path / f"p.{kind}.{suffix}"
    if kind == "csv":
        write_delimited(plain, RECORDS)
    else:
        plain.write_text(json.dumps(RECORDS) if kind == "json" else "\n".join(map(json.dumps, RECORDS)))
    with lzma.open(packed, "wb") if suffix == "xz" else pa.output_stream(packed) as file:
        file.write(plain.read_bytes())
    assert read(packed, tmp_path) == RECORDS
    packed.write_bytes(packed.read_bytes()[:-20])
    with pytest.raises(actdb.Error, match="Cannot read"):
        read(packed, tmp_path)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_or_refused(tmp_path, encoding):
    (path := tmp_path / "p.csv").write_bytes("text;n\r\ncafé;1\r\n".encode(encoding))
    with pytest.raises(actdb.Error, match="not UTF-8 text.*encoding='cp1252'"):
        read(path, tmp_path)
    with pytest.raises(actdb.Error, match="no encoding 'rot13'"):
        read(path, tmp_path, encoding="rot13")
    assert read(path, tmp_path, encoding=encoding) == [{"text": "café", "n": 1}]


def test_hugging_face_datasets(tmp_path):
    import datasets

    whole = datasets.Dataset.from_list(RECORDS)
    chosen = whole.select([3, 1, 2])
    assert read(chosen.with_format("torch"), tmp_path) == [RECORDS[3], RECORDS[1], RECORDS[2]]
    assert read(whole.to_iterable_dataset(), tmp_path) == RECORDS
    assert read(chosen.with_transform(lambda batch: {"text": batch["topic"]}), tmp_path)[0] == {"text": "t3"}
    splits = datasets.DatasetDict(train=whole, test=chosen)
    splits.save_to_disk(tmp_path / "saved", num_shards={"train": 3, "test": 1})
    assert read(tmp_path / "saved/train", tmp_path) == RECORDS
    assert read(tmp_path / "saved/test", tmp_path) == [RECORDS[3], RECORDS[1], RECORDS[2]]
    assert read(chosen["text"], tmp_path) == [{"text": RECORDS[i]["text"]} for i in (3, 1, 2)]
    next(tmp_path.glob("saved/train/data-00001*")).unlink()
    for source, message in ((whole[0], "one text, not a list"), (tmp_path / "saved/train", "has 2 files like")):
        with pytest.raises(actdb.Error, match=message):
            read(source, tmp_path)
    for source in (splits, tmp_path / "saved"):
        with pytest.raises(actdb.Error, match="splits.*train"):
            read(source, tmp_path)


@pytest.mark.parametrize("content", ["text,1\nb;c,0\n", "text;1\n\nb,c;0", "Text\tLabel\ntext\t1\nb c\t0"])
def test_a_csv_file_with_no_header(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    first, second = read(tmp_path / "a.csv", tmp_path, column_names="text,label")
    assert (first, second["text"][::2], second["label"]) == ({"text": "text", "label": 1}, "bc", 0)
    with pytest.raises(actdb.Error, match="column_names= is for CSV"):
        read(["a"], tmp_path, column_names=["text"])


def test_a_workbook_as_people_keep_it(tmp_path):
    rows = [["My prompts"], [], ["Text", "n", "x", "ok"], [12, 1, 0.1, True], [None], ["b", 2.0, None]]
    write_workbook(tmp_path / "a.xlsx", [["Read me"]], rows, [["text"], ["unread"]])
    with pytest.warns(actdb.Notice, match="Only sheet 'Sheet1'.*not 'Sheet2'|header of .* is on row 3") as notices:
        found = read(tmp_path / "a.xlsx", tmp_path)
    assert len(notices) == 2
    assert found == [{"text": "12", "n": 1, "x": 0.1, "ok": True}, {"text": "b", "n": 2, "x": None, "ok": None}]


def test_one_json_object_that_is_a_record_or_is_large(tmp_path):
    path = tmp_path / "a.json"
    path.write_text('{"text": "a", "tags": [{"k": 1}]}')
    assert read(path, tmp_path) == [{"text": "a", "tags": [{"k": 1}]}]
    path.write_text(json.dumps({"version": 2, "data": [{"text": "a" * (1 << 20)}] * 40}))
    with pytest.warns(actdb.Notice, match="not what stands beside them: 'version'"):
        assert len(read(path, tmp_path)) == 40


@pytest.mark.parametrize("make", [list, pd.DataFrame, pa.Table.from_pylist])
def test_nested_fields(tmp_path, make):
    records = [{"item": {"ask": "why", "choices": ["x", "y"]}, "a.b": "dotted"}]
    assert read(make(records), tmp_path, "Item.Ask") == [{"text": "why"} | records[0]]
    assert read(make(records), tmp_path, template="{item.ask} {item.choices[1]} {a.b}")[0]["text"] == "why y dotted"
    for name in ("item.asks", "item.ask.__class__", "item.choices.2"):
        with pytest.raises(actdb.Error, match=f"empty, or has no '{name}'"):
            read(make(records), tmp_path, name)


def test_nested_fields_as_completions_spans_and_positions(db, tiny):
    records = [{"item": {"ask": "the sea is", "word": "sea", "next": " wet", "at": 5}}]
    options = {"text_column": "item.ask", "span": "column=item.word", "score": "item.next", "layers": 2}
    db.ingest(records, tiny().folder, **options, edit="zero:layers=2:positions=item.at")
    assert db.sql("SELECT token, norm(act) = 0 FROM activations ORDER BY pos").fetchall() == [
        ("s", False),
        ("e", True),
        ("a", False),
    ]
    assert db.sql("SELECT name, n_tokens FROM scores").fetchall() == [("item.next", 4)]


@pytest.mark.parametrize("batch_rows", [1, 100])
def test_objects_that_no_one_type_holds_become_json(tmp_path, monkeypatch, batch_rows):
    monkeypatch.setattr(pieces, "BATCH_ROWS", batch_rows)
    columns = {
        "mixed": [{"a": 1}, {"a": "b"}],
        "empty": [{}, {}],
        "wide": [dict.fromkeys(map(str, range(1001)), 1)] * 2,
    }
    found = read([{"text": "a"} | {name: cells[i] for name, cells in columns.items()} for i in (0, 1)], tmp_path)
    assert {name: [json.loads(line[name]) for line in found] for name in columns} == columns


@pytest.mark.filterwarnings("ignore:The header of")
@pytest.mark.parametrize("keys", [(), ("prompt_id",)])
@pytest.mark.parametrize(
    "above", ["", "sep=;\n", "Labels\n\n", "My labels, 2026\n", "Labels;\n;\n", "sep=;\nLabels;\n"]
)
def test_metadata_and_labels_below_a_title(tmp_path, above, keys):
    (tmp_path / "a.csv").write_text(f"{above}prompt_id;kind\n0;a\n1;b\n")
    assert whole_table(tmp_path / "a.csv", Reading(keys)).to_pydict() == {"prompt_id": [0, 1], "kind": ["a", "b"]}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("kind\na;b\nc;d\n", {"kind": ["a;b", "c;d"]}),
        (",kind\n0,a\n1,b\n", {"column_1": [0, 1], "kind": ["a", "b"]}),
    ],
)
def test_a_narrow_header_of_metadata_is_no_title(tmp_path, content, expected):
    (tmp_path / "a.csv").write_text(content)
    assert whole_table(tmp_path / "a.csv", Reading()).to_pydict() == expected


def test_metadata_and_labels_with_no_header(db, tmp_path):
    (tmp_path / "a.csv").write_text("0,a\n1,b\n")
    with pytest.raises(actdb.Error, match="2 vectors and 1 lines.*column_names="):
        db.import_activations([[[1.0], [2.0]]], tmp_path / "a.csv", run="a")
    db.import_activations([[[1.0], [2.0]]], tmp_path / "a.csv", run="a", column_names="n,kind")
    db.annotate(tmp_path / "a.csv", column_names=["prompt_id", "again"])
    assert db.sql("SELECT n, kind, again FROM activations ORDER BY row").fetchall() == [(0, "a", "a"), (1, "b", "b")]


def whole_table(path, reading):
    return pa.concat_tables(unified(read_source(path, reading), ("text", "token")))
