"""Pooled probes against a torch loop, their memory, and long inputs; sampling; and what `measure` costs.

python -m benchmarks.monitors [speed] [memory] [long] [sampling] [measuring]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, train_test_split

import actdb
from benchmarks.common import in_own_process, paragraphs, race, verdict

POOLS = ("mean", "last", "max", "top:4", "rolling:4", "softmax:1", "attention:4")
N_HEADS = 4


def planted(lengths, width, shift, seed=0):
    """Noise, in which one row of every second example is shifted along one direction. Gives rows and metadata."""
    random = np.random.default_rng(seed)
    rows, labels = random.standard_normal((lengths.sum(), width), np.float32), np.arange(len(lengths)) % 2
    direction = np.random.default_rng(1000).normal(size=width)
    rows[(lengths.cumsum() - 1 - random.integers(lengths))[labels == 1]] += (
        shift * direction / np.linalg.norm(direction)
    )
    return rows, {"prompt_id": np.arange(len(lengths)).repeat(lengths), "label": labels.repeat(lengths)}


def torch_loop(padded, lengths, labels, by_length):
    """The mean AUROC of five folds, each stopped early, on standardised rows that are padded in memory.

    A batch is cut to its longest example. With `by_length`, batches hold examples of like length, and are made once.
    """

    def batches(examples):
        order = examples[lengths[examples].argsort()] if by_length else examples[torch.randperm(len(examples))]
        for batch in order.split(64):
            longest = int(lengths[batch].max())
            yield padded[batch, :longest], torch.arange(longest) >= lengths[batch, None], labels[batch]

    def scores(linear, rows, is_padding):
        weights = linear.weight / spread  # cheaper than scaling the rows
        values, keys = (rows @ weights.T + (linear.bias - weights @ mean)).chunk(2, -1)
        return (values * keys.masked_fill(is_padding[..., None], -torch.inf).softmax(1)).sum((1, 2))

    @torch.no_grad()
    def scored(linear, held):
        return torch.cat([scores(linear, *batch[:2]) for batch in held]), torch.cat([batch[2] for batch in held])

    torch.manual_seed(0)
    aurocs, loss = [], torch.nn.functional.binary_cross_entropy_with_logits
    sums, squares = padded.sum(1), torch.stack([example.square().sum(0) for example in padded])
    for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(labels, labels):
        mean = sums[train].sum(0) / lengths[train].sum()
        spread = (squares[train].sum(0) / lengths[train].sum() - mean**2).sqrt()
        train, inner = map(
            torch.tensor, train_test_split(train, test_size=1 / 6, stratify=labels[train], random_state=0)
        )
        linear = torch.nn.Linear(padded.shape[2], 2 * N_HEADS)
        linear.weight.data *= 0.1
        optimizer = torch.optim.Adam(linear.parameters(), 0.1 / padded.shape[2] ** 0.5, weight_decay=1 / len(train))
        inner, kept = list(batches(inner)), list(batches(train)) if by_length else None
        best, state, n_idle = np.inf, None, 0
        while n_idle < 4:
            for rows, is_padding, wanted in [kept[i] for i in torch.randperm(len(kept))] if kept else batches(train):
                loss(scores(linear, rows, is_padding), wanted).backward()
                optimizer.step()
                optimizer.zero_grad()
            now = float(loss(*scored(linear, inner)))
            n_idle = 0 if now < best - 0.002 else n_idle + 1
            if now < best:
                best, state = now, {name: value.clone() for name, value in linear.state_dict().items()}
        linear.load_state_dict(state)
        found, wanted = scored(linear, list(batches(torch.tensor(test))))
        aurocs.append(roc_auc_score(wanted, found))
    return np.mean(aurocs)


def speed(folder):
    lengths = np.random.default_rng(0).lognormal(4, 0.6, 1200).clip(8, 256).astype(int)
    rows, metadata = planted(lengths, 768, 8)
    db = actdb.open(folder / "speed")
    db.import_activations(rows, metadata, run="base")
    padded = torch.nn.utils.rnn.pad_sequence(torch.from_numpy(rows).split(lengths.tolist()), batch_first=True)
    given = padded, torch.tensor(lengths), (torch.arange(len(lengths)) % 2).float()

    def ours(seeds):
        return db.probe(None, pool=f"attention:{N_HEADS}", seeds=seeds).table["auroc"][0].as_py()

    ours(1)
    sides = {"actdb": lambda: ours(1), "16 seeds": lambda: ours(16)}
    sides |= {"torch": lambda: torch_loop(*given, False), "torch, by length": lambda: torch_loop(*given, True)}
    seconds, aurocs = race(sides, 1)
    for name in sides:
        print(f"{name}: {seconds[name]:.1f} s, AUROC {aurocs[name]:.3f}")
    verdict("against the torch loop", seconds["torch"] / seconds["actdb"], 3)
    verdict("against the one that sorts by length", seconds["torch, by length"] / seconds["actdb"], 3)
    verdict("16 seeds against 1", seconds["16 seeds"] / seconds["actdb"], 3, at_most=True)


def two_passes(store, run):
    import warnings

    warnings.simplefilter("ignore", actdb.Notice)
    db, started = actdb.open(store), time.perf_counter()
    db.probe(f"run = '{run}'", pool=f"attention:{N_HEADS}", max_passes=2)
    return time.perf_counter() - started


def memory(folder):
    db, peaks = actdb.open(folder / "memory"), {}
    sizes = {"1x": np.full(1000, 64), "10x": np.full(10_000, 64), "long": np.append(100_000, np.full(999, 64))}
    for run, lengths in sizes.items():
        db.import_activations(*planted(lengths, 768, 8), run=run, store_dtype="float16")
        seconds, peaks[run] = in_own_process("monitors", "two_passes", db.path, run)
        print(
            f"{len(lengths):,} examples, the longest of {lengths[0]:,} rows: {seconds:.1f} s, {peaks[run] / 1e9:.2f} GB"
        )
    verdict("memory at 10x the examples", peaks["10x"] / peaks["1x"], 1.2, at_most=True)


def long(folder):
    """Trained on 100 rows an example, with the threshold set on 500 more. Then on 3,000, with one shifted."""
    db, width, shift = actdb.open(folder / "long"), 32, 6
    for seed, (run, n, length) in enumerate([("short", 600, 100), ("harmless", 1000, 100), ("long", 400, 3000)]):
        db.import_activations(*planted(np.full(n, length), width, shift, seed), run=run)
    for pool in POOLS:
        report = db.probe("run = 'short'", pool=pool, control="run = 'harmless' AND label = 0")
        db.save_probe("probe", report.probes[0])
        short, far = report.table.to_pylist()[0], db.evaluate("probe", "run = 'long'").table.to_pylist()[0]
        figures = (f"{line[name]:.2f}" for line in (short, far) for name in ("auroc", "recall", "false_positive_rate"))
        print(pool, "AUROC, recall and false positives, short and then long:", *figures)


def sampling(folder, name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    """Both sides keep layer 15 of every reply's tokens. Transformers is also timed for the text alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").eval()
    loaded = actdb.load_model(name, device="cpu")
    texts = [f"Explain this to a child: {' '.join(text.split()[:12])}" for _, text in paragraphs(16)]
    chats = [[{"role": "user", "content": text}] for text in texts]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    settings = {"max_new_tokens": 48, "temperature": 0.8, "top_p": 0.95}

    def ours():
        db = actdb.open(tempfile.mkdtemp(dir=folder))
        db.sample(chats, loaded, samples=4, layers=15, role="assistant", progress=False, **settings)
        return len(db.select())

    def theirs():
        rows = []
        with model.model.layers[15].register_forward_hook(lambda module, args, output: rows.append(output[:, -1])):
            ids = model.generate(**inputs, do_sample=True, top_k=0, num_return_sequences=4, **settings)
        return int((ids[:, inputs["input_ids"].shape[1] :] != tokenizer.eos_token_id).sum())

    seconds, n_tokens = race({"actdb": ours, "generate": theirs}, 1)
    print(f"sampling: {seconds}, tokens {n_tokens}")
    rates = {side: n_tokens[side] / seconds[side] for side in seconds}
    verdict("tokens a second against generate", rates["actdb"] / rates["generate"], 1)


def measuring(folder, name="EleutherAI/pythia-70m"):
    """The bare pass is the same ingest as far as the same layer, which keeps one row of each prompt."""
    loaded, texts = actdb.load_model(name, device="cpu"), [text for _, text in paragraphs(200)]
    db = actdb.open(folder / "measuring")
    db.ingest({"text": texts, "label": ["class" in text for text in texts]}, loaded, layers=3, progress=False)
    db.save_probe("probe", db.probe(None, pool=f"attention:{N_HEADS}", folds=0).probes[0])
    runs = map(str, range(100))

    def ingest(**options):
        return lambda: db.ingest(texts, loaded, run=next(runs), progress=False, **options)

    # With the next layer's input as its site, the last MLP cannot skip the tokens that are not kept.
    sides = {
        "bare": ingest(sites="resid_pre", layers=4, tokens="last"),
        "measure": ingest(sites="none", measure="probe"),
    }
    seconds, _ = race(sides)
    print(f"{len(db.select('run = $$base$$')):,} tokens: {seconds}")
    verdict("of the bare pass", seconds["measure"] / seconds["bare"], 1.05, at_most=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part in sys.argv[1:] or ("speed", "memory", "long", "sampling", "measuring"):
            globals()[part](Path(scratch))
