"""Whole jobs against other tools, from the start of a new process to the answers.

python -m benchmarks.race PYTHON_OF_THE_PEERS [10x] [JOB or TOOL ...]
"""

import ast
import compileall
import glob
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers

import actdb
from actdb.doctor.hardware import matmul_rate, operations_per_token
from benchmarks.common import paragraphs, statements, unrelated, verdict
from benchmarks.jobs import ANSWER, FOIL, HEAD_SIZE, HEADS, LAYER, MODEL, WIDTH

JOBS = Path(__file__).parent / "jobs"
PEERS = ("transformer_lens", "nnsight", "lmprobe", "sae_lens")
N_CHECKED, ROUNDS = 40, 3
CHECKED_HEADS = slice(None, None, 7)  # of every layer, and in every place but one
# The model is in the hub's cache by then, so that no side waits for a network.
QUIET = {"WANDB_MODE": "disabled", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}


def many_paragraphs(scale):
    """600 paragraphs, and then the same with their words shuffled, so that no tool gains from repeats."""
    pairs, shuffler = paragraphs(600), random.Random(0)
    words = [(topic, text.split(" ")) for topic, text in pairs]
    return pairs + [(topic, " ".join(shuffler.sample(own, len(own)))) for topic, own in words * (scale - 1)]


def write_inputs(folder, tokenizer, scale):
    # All different, since actdb would compute a repeated prompt only once.
    texts = list(dict.fromkeys(statements(tokenizer, 2000 * scale)))[: 1000 * scale]
    labels = np.array([len(text) for text in texts]) > np.median([len(text) for text in texts])
    tables = {
        "probes": pd.DataFrame({"text": texts, "label": labels}),
        "topics": pd.DataFrame(many_paragraphs(scale), columns=["topic", "text"]),
        "heads": pd.DataFrame({"text": unrelated(tokenizer, 32 * scale, 14), "answer": ANSWER, "foil": FOIL}),
    }
    for job, table in tables.items():
        table.to_csv(folder / f"{job}.csv", index=False)
    np.save(folder / "direction.npy", np.random.default_rng(0).standard_normal(WIDTH, np.float32))
    return tables


@torch.no_grad()
def reference(job, model, ids):
    """Solo passes over the first prompts; for some of the heads, a full pass each."""
    if job != "heads":
        passes = (model.base_model(torch.tensor([own]), output_hidden_states=True) for own in ids[:N_CHECKED])
        return torch.cat([out.hidden_states[LAYER + 1][0, -(job == "probes") :] for out in passes]).numpy()
    (answer,), (foil,) = transformers.AutoTokenizer.from_pretrained(MODEL)([ANSWER, FOIL])["input_ids"]
    effects = []
    for layer, head in HEADS[CHECKED_HEADS]:
        dims = torch.arange(head * HEAD_SIZE, (head + 1) * HEAD_SIZE)
        projection = model.base_model.layers[layer].attention.dense
        with projection.register_forward_pre_hook(lambda module, args, dims=dims: args[0].index_fill(2, dims, 0)):
            logits = model(torch.tensor(ids), logits_to_keep=1).logits[:, -1]
        effects.append(float((logits[:, answer] - logits[:, foil]).mean()))
    return np.array(effects)


def n_lines(tool, job):
    """Of the job's function and those that it calls, less blank lines and docstrings. 0 if the tool cannot do it."""
    modules = (ast.parse((JOBS / f"{name}.py").read_text()) for name in (f"with_{tool}", "shared"))
    functions = {node.name: node for module in modules for node in module.body if isinstance(node, ast.FunctionDef)}

    def count(name):
        body = functions[name].body[bool(ast.get_docstring(functions[name])) :]
        called = {node.func.id for node in ast.walk(functions[name]) if isinstance(getattr(node, "func", 0), ast.Name)}
        return sum(node.end_lineno - node.lineno + 1 for node in body) + sum(map(count, called & set(functions)))

    return count(job) if job in functions else 0


def run(python, tool, job, inputs):
    """Seconds, peak bytes and rows. Nothing but compiled code is kept from an earlier run."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(shutil.copytree(inputs, name, dirs_exist_ok=True))
        caches = {"XDG_CACHE_HOME": name, "HF_HOME": transformers.utils.hub.constants.HF_HOME}
        environment = os.environ | QUIET | caches | {"PYTHONPATH": str(JOBS.parents[1])}
        started, command = time.time(), [python, "-m", "benchmarks.jobs", tool, job]
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if result.returncode:
            sys.exit(result.stderr)
        ended, peak = json.loads((folder / "done.json").read_text())
        return ended - started, peak, np.load(folder / "rows.npy") if (folder / "rows.npy").exists() else None


def start_up():
    """What no tool can avoid: importing transformers, and loading the tokenizer and the model."""
    code = f"import transformers as t; [kind.from_pretrained({MODEL!r}) for kind in (t.AutoTokenizer, t.AutoModel)]"
    started = time.time()
    ended = subprocess.check_output(
        [sys.executable, "-c", f"{code}; import time; print(time.time())"],
        env=os.environ | QUIET,
        stderr=subprocess.DEVNULL,
    )
    return float(ended) - started


def worst(found, expected):
    if found is None:
        return "not checked"
    if expected.ndim == 1:
        return f"{np.abs(found[CHECKED_HEADS] - expected).max():.0e}"
    difference = found[: len(expected)] - expected
    return f"{(np.linalg.norm(difference, axis=1) / np.linalg.norm(expected, axis=1)).max():.0e}"


def share_of_ceiling(model, ids, seconds):
    """The time that the blocks' matrix products would take at the hardware's rate, in percent of the whole job's."""
    operations = sum(map(len, ids)) * operations_per_token(model.base_model.layers[: LAYER + 1], model.config)
    return 100 * operations / matmul_rate(torch.device("cpu"), torch.float32) / seconds


def main(peers_python, *chosen):
    scale, rounds = (10, 1) if "10x" in chosen else (1, ROUNDS)
    for path in glob.glob(f"{actdb.__path__[0]}/**/*.py", recursive=True):  # noqa: PTH207 (follows links)
        compileall.compile_file(path, quiet=1)  # as pip did for the peers
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    pythons = dict.fromkeys(("actdb", "hand"), sys.executable) | dict.fromkeys(PEERS, Path(peers_python).absolute())
    print(f"start-up alone: {statistics.median(start_up() for _ in range(ROUNDS)):.1f} s")
    with tempfile.TemporaryDirectory() as name:
        tables = write_inputs(Path(name), tokenizer, scale)
        for job in [job for job in tables if job in chosen] or tables:
            ids = tokenizer(list(tables[job].text))["input_ids"]
            expected, runs = reference(job, model, ids), {}
            tools = [tool for tool in [tool for tool in pythons if tool in chosen] or pythons if n_lines(tool, job)]
            for tool in tools + [tool for tool in tools if tool not in PEERS] * (rounds - 1):
                runs.setdefault(tool, []).append(run(pythons[tool], tool, job, name))
            seconds = {tool: statistics.median(one[0] for one in own) for tool, own in runs.items()}
            print(f"\n{job}: {len(ids):,} prompts, {sum(map(len, ids)):,} tokens")
            for tool, (*_, (_, peak, rows)) in runs.items():
                size = f"{peak / 1e9:5.2f} GB {n_lines(tool, job):3} lines"
                print(f"  {tool:17} {seconds[tool]:6.1f} s {size}   error {worst(rows, expected)}", flush=True)
            is_bound = job == "topics" and scale > 1  # by the matrix products, which every side must make
            if is_bound and "actdb" in seconds:
                verdict("of the matmul ceiling", share_of_ceiling(model, ids, seconds["actdb"]), 85, unit="%")
            goals = (("the fastest peer", PEERS, 1 if is_bound else 4), ("the hand-written loop", ["hand"], 1))
            for what, names, target in goals:
                if "actdb" in seconds and (theirs := [seconds[tool] for tool in names if tool in seconds]):
                    verdict(f"against {what}", min(theirs) / seconds["actdb"], target)


if __name__ == "__main__":
    main(*sys.argv[1:])
