"""Probes on real activations, against scikit-learn given the same rows already in memory.

python -m benchmarks.probes [logistic] [wide] [ridge] [layers] [large] [gpu]

The activations are kept in the system's temporary folder, and made again only if they are gone.
`large` needs 25 GB of disk there. `gpu` runs only when it is named, and downloads nothing.
"""

import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import actdb
from benchmarks.common import in_own_process, paragraphs, race, verdict

C = 0.1
TOKENS = "run = 'tokens' AND row < 100000"
LABEL = "next_is_word"


def activations():
    """pythia-70m on Python's help topics. The label: does the next token begin a word?"""
    db = actdb.open(Path(tempfile.gettempdir(), "actdb-benchmark-activations"))
    if ("wide",) in db.sql("SELECT run FROM runs WHERE complete").fetchall():
        return db
    texts = [text for _, text in paragraphs()]
    sentences = list(
        dict.fromkeys(" ".join(text.split()[i : i + 12]) for text in texts for i in (0, 6) if text.split()[i + 12 :])
    )[:2000]
    db.ingest(
        {"text": sentences, "label": [" the " in s for s in sentences]},
        "openai-community/gpt2",
        run="gpt2",
        tokens="last",
    )
    texts += [" ".join(text.split()[3:]) for text in texts[:700] if text.split()[3:]]  # to reach 100,000 tokens
    db.ingest(texts, "EleutherAI/pythia-70m", run="tokens", layers=3)
    following = "lead(token, 1, '') OVER (PARTITION BY prompt_id ORDER BY pos)"
    db.annotate(
        db.sql(
            f"SELECT prompt_id, pos, regexp_matches({following}, '^ [a-z]') AS {LABEL} FROM tokens WHERE run = 'tokens'"
        ),
        run="tokens",
    )
    db.ingest(texts, "EleutherAI/pythia-70m", run="mlp", layers=[1, 2], sites="mlp_hidden")
    halves = [db.select(f"run = 'mlp' AND row < 50000 AND layer = {layer}") for layer in (1, 2)]
    db.import_activations(
        np.hstack([half.numpy() for half in halves]), halves[0].metadata(["prompt_id", "pos", LABEL]), run="wide"
    )
    db.remove("mlp")
    return db


def in_memory(db, where, label):
    selection = db.select(where)
    return selection.numpy(), selection.metadata(label)[label].to_numpy()


def logistic(db, where=TOKENS, target=5):
    """Each solver gets the loosest tolerance at which it comes within 1e-5 of the optimum."""
    x, y = in_memory(db, where, LABEL)
    scaler = StandardScaler().fit(x)
    z = scaler.transform(x)

    def objective(scores, weights):
        return (
            C * np.logaddexp(0, np.where(y, -scores, scores).astype(float)).sum()
            + np.square(weights, dtype=float).sum() / 2
        )

    def theirs(solver, tol):
        model = LogisticRegression(C=C, solver=solver, tol=tol, max_iter=10_000).fit(z, y)
        return lambda: objective(model.decision_function(z), model.coef_)

    def ours():
        (probe,) = db.probe(db.select(where), LABEL, C=C, folds=0).probes
        return lambda: objective(probe.decision_function(x), probe.coef_ * scaler.scale_)

    best, fastest = min(ours()(), theirs("newton-cg", 1e-7)()), (np.inf, None, None)
    print(f"\nLogistic, {x.shape[0]:,} x {x.shape[1]:,}, C = {C}")
    for solver in ("newton-cg", "newton-cholesky", "lbfgs"):
        for tol in (1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6, 1e-7):
            seconds, results = race({solver: partial(theirs, solver, tol)}, 1)
            gap = results[solver]() / best - 1
            if gap < 1e-5 or seconds[solver] > fastest[0]:  # a tighter tolerance is only slower
                break
        print(f"  {solver:16} {seconds[solver]:7.2f} s   objective gap {gap:.0e} at tol {tol:g}, one run")
        fastest = min(fastest, (seconds[solver], solver, tol)) if gap < 1e-5 else fastest
    _, solver, tol = fastest
    seconds, results = race({solver: partial(theirs, solver, tol), "actdb": ours}, 3)
    for name, value in seconds.items():
        print(f"  {name:16} {value:7.2f} s   objective gap {results[name]() / best - 1:.0e}")
    verdict("against the fastest solver", seconds[solver] / seconds["actdb"], target)


def wide(db):
    logistic(db, "run = 'wide'", 3)


def ridge(db):
    alphas, (x, y) = np.logspace(-1, 6, 8).tolist(), in_memory(db, TOKENS, "ln(pos + 1)")
    search = GridSearchCV(Ridge(), {"alpha": alphas}, cv=KFold(5))
    options = {"kind": "ridge", "alpha": alphas, "standardize": False}
    sides = {
        "GridSearchCV": lambda: search.fit(x, y).predict,
        "actdb": lambda: db.probe(db.select(TOKENS), "ln(pos + 1)", folds=0, **options).probes[0].predict,
        "actdb, nested in 5 outer folds": lambda: (
            db.probe(db.select(TOKENS), "ln(pos + 1)", **options).probes[0].predict
        ),
    }
    seconds, results = race(sides, 3)
    print(f"\nRidge, {x.shape[0]:,} x {x.shape[1]:,}, 5 folds x 8 penalties, then a refit")
    for name, value in seconds.items():
        print(f"  {name:32} {value:7.2f} s   R2 on the training rows {1 - np.var(y - results[name](x)) / y.var():.4f}")
    verdict("against GridSearchCV", seconds["GridSearchCV"] / seconds["actdb"], 20)


def layers(db):
    """scikit-learn keeps its default tolerance here, and so stops well short of where actdb does."""
    rows = [in_memory(db, f"run = 'gpt2' AND layer = {layer}", "label") for layer in range(12)]

    def theirs(solver, rows):
        model = make_pipeline(StandardScaler(), LogisticRegression(solver=solver, max_iter=10_000))
        return lambda: np.mean(
            [cross_val_score(model, x, y, cv=StratifiedKFold(5, shuffle=True, random_state=0)) for x, y in rows]
        )

    trials, _ = race(
        {name: theirs(name, rows[6:7]) for name in ("lbfgs", "newton-cg", "newton-cholesky", "liblinear")}, 1
    )
    print("\nOn one layer:", ", ".join(f"{name} {seconds:.1f} s" for name, seconds in trials.items()))
    sides = {(fastest := min(trials, key=trials.get)): theirs(fastest, rows)}
    sides["actdb"] = lambda: db.probe(db.select("run = 'gpt2'"), "label").table["accuracy"].to_numpy().mean()
    seconds, results = race(sides, 3)
    print(f"\n5-fold logistic on 12 layers of {rows[0][0].shape[0]:,} x {rows[0][0].shape[1]}")
    for name, value in seconds.items():
        print(f"  {name:16} {value:7.2f} s   mean accuracy {results[name]:.3f}")
    verdict(
        "against the fastest solver", min(s for name, s in seconds.items() if name != "actdb") / seconds["actdb"], 3
    )


def probe_rows(path, n_rows):
    import actdb.probes.probe

    started = time.perf_counter()
    assert actdb.open(path).probe(f"row < {n_rows}", LABEL, C=C).table["converged"][0].as_py()
    return time.perf_counter() - started


def large(db):
    """The 100,000 real rows a hundred times over, with fresh noise each time."""
    x, y = in_memory(db, TOKENS, LABEL)
    random, scale = np.random.default_rng(0), 0.1 * np.median(x.std(0))
    copies = ((x + scale * random.standard_normal(x.shape, np.float32)).astype(np.float16) for _ in range(100))
    with tempfile.TemporaryDirectory() as name:
        actdb.open(name).import_activations(copies, pa.table({LABEL: np.tile(y, 100)}), run="base")
        small, big = (in_own_process("probes", "probe_rows", name, n) for n in (10**6, 10**7))
    print(f"\n5-fold logistic on 1M and 10M x 512: {small[0]:.0f} and {big[0]:.0f} s")
    verdict("time for 10x the rows", big[0] / small[0], 11, at_most=True)
    verdict("peak memory that is not page cache", big[1] / 1e9, 2, at_most=True, unit=" GB")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    on_activations = {"logistic": logistic, "wide": wide, "ridge": ridge, "layers": layers, "large": large}
    for part in sys.argv[1:] or on_activations:
        if part == "gpu":
            from benchmarks.gpu_probe import gpu

            gpu()
        else:
            on_activations[part](activations())
