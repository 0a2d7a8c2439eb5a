"""The `gpu` part of benchmarks.probes: a logistic probe on a GPU, against scikit-learn on the same machine's cores.

The full size is 8 GB on disk, 16 or 32 GB for scikit-learn, and 25 GB on the GPU. Without one it is a small rehearsal.
"""

import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from unittest import mock

import numpy as np
import scipy.optimize
import torch
from sklearn.linear_model import LogisticRegression

import actdb
from benchmarks.common import race, verdict

C = 0.1
CLOSE_ENOUGH = 1e-5  # as a share of the objective, as in the other parts
BLOCK_ROWS = 1 << 15


def synthetic_rows(n_rows, width, device):
    """bfloat16 rows like a residual stream's, and labels that they predict well but not perfectly.

    The variance of the k-th principal direction falls as 1/k, the directions are random so that all dimensions are
    correlated, the mean is far from zero, and a few dimensions are fifty times as large as the others.
    """
    torch.manual_seed(0)
    spreads = torch.arange(1, width + 1, device=device).rsqrt()
    mixing = spreads[:, None] * torch.linalg.qr(torch.randn(width, width, device=device))[0]
    mean = mixing.norm(dim=0) * torch.randn(width, device=device)
    scales = (0.3 * torch.randn(width, device=device)).exp()
    scales[:: max(1, width // 4)] *= 50
    truth = spreads * torch.randn(width, device=device)
    truth *= 4 / truth.norm()
    rows, labels = torch.empty(n_rows, width, dtype=torch.bfloat16, device=device), []
    for block in rows.split(BLOCK_ROWS):
        causes = torch.randn(block.shape, device=device)
        block.copy_((causes @ mixing + mean) * scales)
        labels.append(torch.rand(len(block), device=device) < (causes @ truth).sigmoid())
    return rows, torch.cat(labels)


class Problem:
    """The rows, their standardisation, and the objective that both sides minimise, in float64."""

    def __init__(self, rows, labels):
        self.rows, self.labels, blocks = rows, labels, rows.split(BLOCK_ROWS)
        self.mean = sum(block.double().sum(0) for block in blocks) / len(rows)
        self.scale = (sum((block - self.mean).square().sum(0) for block in blocks) / len(rows)).sqrt()

    def standardised(self):
        """On the host, in the type that this scikit-learn's lbfgs computes in, so that it need not copy them."""
        kind = LogisticRegression().fit(np.eye(2, dtype=np.float32), [0, 1]).coef_.dtype
        out = torch.from_numpy(np.empty(self.rows.shape, kind))
        for block, own in zip(self.rows.split(BLOCK_ROWS), out.split(BLOCK_ROWS), strict=True):
            own.copy_(((block - self.mean) / self.scale).to(out.dtype).cpu())
        return out.numpy()

    def objective(self, weights, bias, are_standardised):
        weights = torch.as_tensor(weights, dtype=torch.float64, device=self.rows.device)
        if are_standardised:
            weights = weights / self.scale
            bias = float(bias) - float(weights @ self.mean)
        scores = torch.cat([block.double() @ weights for block in self.rows.split(BLOCK_ROWS)]) + float(bias)
        losses = torch.nn.functional.softplus(torch.where(self.labels, -scores, scores))
        return float(C * losses.sum() + (weights * self.scale).square().sum() / 2)


@dataclass
class Pass:
    """One of lbfgs's passes over the rows."""

    seconds: float
    loss: float
    steepest: float  # the gradient's largest entry, which is what scikit-learn's tol bounds
    point: np.ndarray


class Stop(Exception):
    pass


def lbfgs_passes(z, y, goal, most_seconds):
    """scikit-learn's fit, stopped when it reaches the goal, as the best of tolerances would, or runs out of time."""
    minimize, passes, started = scipy.optimize.minimize, [], time.perf_counter()

    def watched_minimize(function, *args, **options):
        def watched(point, *data):
            loss, gradient = function(point, *data)
            objective = float(loss) * C * len(y)  # scikit-learn minimises the same, divided by C and the rows
            passes.append(Pass(time.perf_counter() - started, objective, np.abs(gradient).max(), point.copy()))
            if objective <= goal or passes[-1].seconds > most_seconds:
                raise Stop
            return loss, gradient

        return minimize(watched, *args, **options)

    with mock.patch.object(scipy.optimize, "minimize", watched_minimize), suppress(Stop):
        LogisticRegression(C=C, solver="lbfgs", tol=0, max_iter=100_000).fit(z, y)
    return passes


def gpu(n_rows=None, width=None, most_seconds=135):
    """`most_seconds` is for the whole part. scikit-learn gets what is left of it."""
    started, device = time.perf_counter(), "cuda" if torch.cuda.is_available() else "cpu"
    n_rows, width = (n_rows or 10**6, width or 4096) if device == "cuda" else (n_rows or 50_000, width or 512)
    name = torch.cuda.get_device_name() if device == "cuda" else "the CPU, as a rehearsal"
    print(f"\nLogistic on {name}: {n_rows:,} x {width:,} synthetic bfloat16 rows, C = {C}", flush=True)
    problem = Problem(*synthetic_rows(n_rows, width, device))
    y = problem.labels.cpu().numpy()
    with tempfile.TemporaryDirectory() as folder:
        db = actdb.open(folder)
        db.import_activations(problem.rows, {"label": y}, run="base")
        print(f"  made and imported in {time.perf_counter() - started:.0f} s, so the system has them cached")
        sides = {"actdb": lambda: db.probe(None, "label", C=C, folds=0, device=device)}
        first, _ = race(sides, 1)
        seconds, reports = race(sides, 3)
    (probe,), converged = reports["actdb"].probes, reports["actdb"].table["converged"][0].as_py()
    ours = problem.objective(probe.coef_[0], probe.intercept_[0], are_standardised=False)
    print(f"  actdb  {seconds['actdb']:7.2f} s   objective {ours:.3f}, converged: {converged}")
    print(f"         from the store, median of 3, after a first call of {first['actdb']:.2f} s", flush=True)

    z, goal = problem.standardised(), ours * (1 + CLOSE_ENOUGH)
    allowed = most_seconds - (time.perf_counter() - started)
    passes = lbfgs_passes(z, y, goal, allowed)

    def described(one):
        theirs = problem.objective(one.point[:-1], one.point[-1], are_standardised=True)
        return f"objective {theirs:.3f}, {theirs / ours - 1:+.0e} from actdb's"

    best, last = min(passes, key=lambda one: one.loss), passes[-1]
    print(f"  lbfgs  {last.seconds:7.2f} s   {described(best)}")
    print(f"         from standardised {z.dtype} rows in memory, one run of {len(passes)} passes")
    if default := next((one for one in passes if one.steepest <= LogisticRegression().tol), None):
        print(f"         its default tolerance would stop after {default.seconds:.2f} s, at {described(default)}")
    what = "against lbfgs"
    if best.loss > goal:
        reason = "was stopped early, for lack of time" if last.seconds > allowed else "gave up"
        print(f"  lbfgs {reason}, before it came within {CLOSE_ENOUGH:g} of actdb's objective.")
        what += ", as a lower bound"
    verdict(what, last.seconds / seconds["actdb"], 20)
