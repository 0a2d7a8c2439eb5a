"""Write a small store that uses every feature of the current format, and what its views hold.

python -m tests.released.make_store NEW_FOLDER

A folder that has been released is never made again: the point is that today's code did not write it.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import actdb
from tests.ingest.prompts.test_chats import PLAIN, chat, tokenizer_with
from tests.released.surface import VIEWS
from tests.support.dictionaries import Plain
from tests.support.models import build, save


def contents(db, view):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*incomplete", actdb.Notice)
        columns = {"activations": "* REPLACE (vec(act) AS act), norm(act) AS norm", "runs": "* EXCLUDE (path)"}
        return db.sql(f"SELECT {columns.get(view, '*')} FROM {view}").to_arrow_table()


PROMPTS = [
    {"text": f"é{i} 'x'", "label": i % 2 == 0, "answer": " a", "foil": " b", "layer": i / 2, "word": "x"}
    for i in range(6)
]


def tiny_model(folder):
    model = save(build("llama"), folder / "tiny")
    tokenizer_with(PLAIN).save_pretrained(model)
    return model


def half_run(db, model, **options):
    return db.ingest(PROMPTS, model, run="../'half'", layers=0, store_dtype="float16", part_tokens=24, **options)


def half_replacement(db, model, **options):
    return db.ingest(["a", "b", "cc", "dd"], model, run="replaced", layers=0, replace=True, part_tokens=3, **options)


def half_sampling(db, model, **options):
    return db.sample(
        ["a", "b"], model, run="half drawn", samples=2, max_new_tokens=3, layers=0, part_tokens=7, **options
    )


def half_encoding(db, **options):
    return db.encode("run = 'base' AND pos > 0", "sae", part_tokens=12, **options)


def half_attention(db, model, **options):
    return db.ingest(PROMPTS, model, run="attended", sites="none", layers=1, attention=2, part_tokens=24, **options)


def half_estimates(db, model, **options):
    return db.sweep(PROMPTS, model, run="half estimated", score="answer", method="gradient", part_tokens=24, **options)


def fill(db, model):
    db.ingest(PROMPTS, model, layers="1-2", score="answer", predictions=True, generate=2, part_tokens=24, tag="seed=1")
    half_run(db, model, shard="0/2")
    db.save_vector("direction", np.arange(len(db.select("run = 'base'").mean())))
    options = {"layers": 2, "sites": "mlp_hidden", "tokens": "mean", "span": "column=word", "dtype": "bfloat16"}
    db.ingest(PROMPTS, model, run="edited", edit="steer:vector=direction:layers=1", tag={"step": 5}, **options)
    db.sweep(PROMPTS, model, score="answer,foil", layers=2)
    db.ingest([chat("hi", "yo")], model, run="chat", layers=0, role="assistant")
    db.ingest(["a long document"], model, run="windows", layers=0, tokens="last", window=8, stride=4)
    db.import_activations(np.eye(3), {"prompt_id": [0, 0, 1], "pos": [0, 1, 0], "kind": [1, 2, 3]}, run="imported")
    db.annotate({"prompt_id": [0], "label": [False], "checked": ["yes"]}, run="base")
    db.annotate({"prompt_id": [1], "char_start": [1], "char_end": [2], "digit": [True]}, run="base")
    words = {"words": [["ab", "c"], []], "upos": [["NOUN", "VERB"], []]}
    db.ingest(
        words, model, run="words", layers=0, words_column="words", tokens="last", skip_bad=True, store_dtype="int8"
    )
    db.derive("draft", "SELECT act, unit(act) AS vector FROM activations WHERE run = 'base' AND layer = 1 AND pos > 1")
    db.rename("draft", "derived")
    for texts in (["a"], ["b", "a"]):
        db.ingest(texts, model, run="replaced", layers=0, replace=True)
    half_replacement(db, model, shard="0/2")
    db.ingest(["ab"], build("llama"), tokenizer=model, run="held", layers=2)
    rows = db.select("run = 'base' AND layer = 2")
    db.save_vector("plane", rows.pca(2))
    db.save_probe("probe", db.probe(rows, folds=0).probes[0])
    db.analyze("lens", rows, model=model)
    db.sample(list("abcdefgh"), model, run="sampled", samples=2, max_new_tokens=3, layers=2, role="assistant")
    half_sampling(db, model, shard="0/2")
    options = {"kind": "mlp", "hidden": 3, "pool": "attention:2", "control": "run = 'base' AND layer = 2", "fpr": 0.2}
    db.save_probe("monitor", db.probe("run = 'sampled'", "prompt_no < 4", folds=0, **options).probes[0])
    db.export_probe("monitor", db.path.parent / "monitor.safetensors")
    db.ingest(PROMPTS, model, run="measured", sites="none", measure=["monitor", "plane:layers=2"])
    db.sweep(PROMPTS, model, run="scales", score="answer", edit="steer:vector=direction:layers=1", scales=[-1, 0.5])
    Plain("gated", n_features=40).save(db, site="resid_post", layer=2)
    half_encoding(db, shard="0/2")
    db.encode("run = 'derived'", "neurons:2")
    db.ingest(PROMPTS, model, run="features", sites="none", encode="sae", edit="zero:dictionary=sae:features=1")
    half_attention(db, model, shard="0/2")
    half_estimates(db, model, shard="0/2")
    inner = {"layers": 1, "score": "answer,foil"}
    db.ingest(PROMPTS, model, run="inner", sites="attn_k,resid_mid,attn_heads", edit="zero:heads=0.0", **inner)
    db.sweep(PROMPTS, model, run="estimated", edit="patch:from=inner", method="gradient", confirm=2, **inner)
    db.sweep(PROMPTS, model, run="paths", to="attn_q:2.1", **inner)


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    db = actdb.open(folder / "store")
    with tempfile.TemporaryDirectory() as name:
        fill(db, tiny_model(Path(name)))
    for view in VIEWS:
        pq.write_table(contents(db, view), folder / f"{view}.parquet", compression="zstd")
