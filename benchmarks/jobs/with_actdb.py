import numpy as np

import actdb
from benchmarks.jobs import LAYER, LAYERS, MODEL


def probes(path):
    db = actdb.open("store")
    db.ingest(path, MODEL, layers=LAYERS, tokens="last")
    return db.probe("run = 'base'", "label"), lambda: db.select(f"layer = {LAYER}").numpy()


def topics(path):
    db = actdb.open("store")
    db.ingest(path, MODEL, layers=LAYER)
    db.save_vector("direction", np.load("direction.npy"))
    top = db.sql("SELECT token FROM activations ORDER BY dot(act, 'direction') DESC LIMIT 20").fetchall()
    centroids = db.sql("SELECT topic, centroid(act) FROM activations GROUP BY ALL").fetchall()
    return (top, centroids), lambda: db.select().numpy()


def heads(path):
    report = actdb.open("store").sweep(path, MODEL, score="answer,foil")
    return report, lambda: report.table.to_pandas().query("name == 'answer - foil'")["after"]
