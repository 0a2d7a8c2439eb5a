"""Prompt to disk, against the loops that people write.

python -m benchmarks.ingest          # EleutherAI/pythia-70m, float32, on the CPU
python -m benchmarks.ingest --gpu    # Llama-3.2-1B's shape, random bfloat16 weights, no download
"""

import argparse
import contextlib
import os
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers

import actdb
from actdb.ingest import staging
from actdb.ingest.checkpoint import Checkpoint
from benchmarks.common import in_own_process, paragraphs, race, statements, verdict

PYTHIA = "EleutherAI/pythia-70m"
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128_256}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}


class Stop(Exception):
    pass


def onednn(rows, weight):
    """Twice as fast as torch's default on some CPUs, so the ceiling is the faster of the two."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")


def random_llama(folder, shape):
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(
        [text for _, text in paragraphs()], vocab_size=8000, special_tokens=["<e>"], show_progress=False
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<e>").save_pretrained(folder)
    transformers.AutoModelForCausalLM.from_config(
        transformers.LlamaConfig(**shape), dtype=torch.bfloat16
    ).save_pretrained(folder)
    return folder


class Bench:
    """Every side starts with the same loaded model and tokenizer, and ends with its rows synced to disk."""

    def __init__(self, name, device, dtype, folder):
        self.name, self.device, self.dtype, self.out = name, device, dtype, folder / "out"
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.blocks = self.model.base_model.layers

    def clear(self):
        shutil.rmtree(self.out, ignore_errors=True)
        self.out.mkdir()

    def save(self, rows):
        rows = [torch.cat(layer) for layer in rows]
        with (self.out / "rows.pt").open("wb") as file:
            torch.save(rows, file)
            os.fsync(file.fileno())
        return rows[-1]

    def padded(self, texts):
        return self.tokenizer(texts, padding=True, return_tensors="pt").to(self.device)

    @staticmethod
    def kept(hidden, mask, last):
        lengths = mask.sum(1)
        return (
            hidden[torch.arange(len(hidden)), lengths - 1].cpu().split(1)
            if last
            else hidden[mask.bool()].cpu().split(lengths.tolist())
        )

    def usual(self, texts, layers, last):
        rows = [[] for _ in layers]
        for start in range(0, len(texts), 32):
            batch = self.padded(texts[start : start + 32])
            states = self.model(**batch, output_hidden_states=True).hidden_states
            for kept, layer in zip(rows, layers, strict=True):
                kept += self.kept(states[layer + 1], batch["attention_mask"], last)
        return self.save(rows)

    @contextlib.contextmanager
    def hooks(self, layers, states):
        def hook(module, args, output):
            states.append(output)
            if len(states) == len(layers):
                raise Stop

        with contextlib.ExitStack() as stack, contextlib.suppress(Stop):
            for layer in layers:
                stack.enter_context(self.blocks[layer].register_forward_hook(hook))
            yield

    def careful(self, texts, layers, last):
        """Length-sorted batches of a fixed number of tokens, hooks, no head, and an early stop."""
        lengths = [len(ids) for ids in self.tokenizer(texts)["input_ids"]]
        order, budget = np.argsort(lengths)[::-1].tolist(), 2048 if self.device == "cpu" else 16_384
        rows = [[None] * len(texts) for _ in layers]
        while order:
            size = max(1, budget // lengths[order[0]])
            chosen, order, states = order[:size], order[size:], []
            batch = self.padded([texts[i] for i in chosen])
            with self.hooks(layers, states):
                self.model.base_model(**batch, use_cache=False)
            for kept, hidden in zip(rows, states, strict=True):
                for i, values in zip(chosen, self.kept(hidden, batch["attention_mask"], last), strict=True):
                    kept[i] = values
        return self.save(rows)

    def actdb(self, texts, layers, last):
        """Planning, fingerprinting and the self-check all count. Returns a way to read the rows afterwards."""
        db = actdb.open(self.out / "store")
        with (
            mock.patch.object(Checkpoint, "load", lambda *args: self.model.base_model),
            mock.patch.object(staging, "load_tokenizer", lambda source: self.tokenizer),
        ):
            options = {"layers": layers, "tokens": "last" if last else "all", "dtype": self.dtype}
            db.ingest(texts, self.name, device=self.device, progress=False, **options)
        return lambda: db.select(f"layer = {layers[-1]}").torch()

    def solo(self, texts, layer, last):
        rows = []
        for text in texts:
            states = []
            with self.hooks([layer], states):
                self.model.base_model(**self.padded([text]))
            rows.append(states[0][0, -1 if last else 0 :].cpu())
        return torch.cat(rows).double()

    def matmuls(self, multiply=torch.nn.functional.linear):
        """A fixed amount of work in large square products; returns its floating-point operations."""
        size, repeats = (2048, 30) if self.device == "cpu" else (8192, 200)
        a = torch.randn(size, size, device=self.device, dtype=self.dtype)
        for _ in range(repeats):
            out = multiply(a, a)
        out[0, 0].item()
        return 2 * size**3 * repeats

    def compare(self, title, texts, layers, last, names):
        """Print and return each side's tokens/s."""
        n_tokens = sum(map(len, self.tokenizer(texts)["input_ids"]))
        sides = {name: lambda name=name: getattr(self, name)(texts, layers, last) for name in (*names, "actdb")}
        for name in sides:
            self.clear()
            getattr(self, name)(texts[:8], layers, last)
        slow = {"usual": sides.pop("usual")} if "usual" in sides else {}
        seconds, results = race(slow, 1, self.clear)
        kernels = {"torch": self.matmuls} | ({"onednn": lambda: self.matmuls(onednn)} if self.device == "cpu" else {})
        more_seconds, more_results = race(kernels | sides, 5, self.clear)
        seconds, results = seconds | more_seconds, results | more_results
        flops = max(results.pop(name) / seconds.pop(name) for name in kernels)
        weights = sum(p.numel() for block in self.blocks[: layers[-1] + 1] for p in block.parameters() if p.dim() == 2)
        rates = {name: n_tokens / value for name, value in seconds.items()}
        results["actdb"], expected = results["actdb"](), self.solo(texts[:100], layers[-1], last)
        print(f"\n{title}: {len(texts):,} prompts, {n_tokens:,} tokens, layers {layers[0]}-{layers[-1]}")
        for name, rate in rates.items():
            error = ((results[name][: len(expected)] - expected).norm(dim=1) / expected.norm(dim=1)).max()
            print(f"  {name:8} {rate:12,.0f} tokens/s   worst token against solo passes {error:.1e}")
        print(f"  ceiling  {flops / 2 / weights:12,.0f} tokens/s   ({flops / 1e9:,.0f} GFLOP/s)")
        return rates | {"ceiling": flops / 2 / weights}


def bulk(bench, texts):
    """Through every block, so the ceiling is the whole model's."""
    layers = list(range(len(bench.blocks)))
    last = bench.compare("Ragged prompts, last token of every layer", texts, layers, True, ["careful"])
    verdict("of the matmul ceiling", 100 * last["actdb"] / last["ceiling"], 50, unit="%")
    verdict("against the careful loop", last["actdb"] / last["careful"], 2)
    every = bench.compare("The same, all tokens of the last layer", texts, layers[-1:], False, ["careful"])
    verdict("of the rate for last tokens", 100 * every["actdb"] / last["actdb"], 90, unit="%")
    print(f"  writing {every['actdb'] * bench.model.config.hidden_size * bench.dtype.itemsize / 1e6:,.0f} MB/s")


def ingest_many(folder, copies):
    """Distinct prompts of the same lengths, so that none is shared."""
    texts = (f"{copy} {text}" for copy in range(int(copies)) for _, text in paragraphs(500))
    started = time.perf_counter()
    actdb.open(folder).ingest(texts, PYTHIA, layers=[3], device="cpu", progress=False)
    return time.perf_counter() - started


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--rehearse", action="store_true", help="run --gpu's code on the CPU, with a tiny model")
    args = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        folder, scale = Path(name), 1
        if args.rehearse:
            shape = LLAMA_1B | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "vocab_size": 8000}
            bench, scale = Bench(random_llama(folder / "model", shape), "cpu", torch.float32, folder), 0.05
        elif args.gpu:
            print(torch.cuda.get_device_name())
            bench, scale = Bench(random_llama(folder / "model", LLAMA_1B), "cuda", torch.bfloat16, folder), 20
        else:
            bench = Bench(PYTHIA, "cpu", torch.float32, folder)
        texts = statements(bench.tokenizer, int(1000 * scale))
        rates = bench.compare("Statements, last token", texts, list(range(len(bench.blocks) - 1)), True, ["careful"])
        verdict("against the careful loop", rates["actdb"] / rates["careful"], 3)
        texts = [text for _, text in paragraphs(int(600 * min(scale, 1)))]
        texts = texts if scale <= 1 else [f"{copy} {text}" for copy in range(scale) for text in texts]
        rates = bench.compare(
            "Paragraphs, all tokens", texts, [len(bench.blocks) * 2 // 3 - 1], False, ["usual", "careful"]
        )
        verdict("against the usual loop", rates["actdb"] / rates["usual"], 3)
        verdict("against the careful loop", rates["actdb"] / rates["careful"], 1)
        verdict("of the matmul ceiling", 100 * rates["actdb"] / rates["ceiling"], 85, unit="%")
        if args.gpu or args.rehearse:
            bulk(bench, texts)
        else:
            small, large = (in_own_process("ingest", "ingest_many", folder / str(n), n) for n in (1, 10))
            print(
                f"\n500 and 5,000 paragraphs: {small[0]:.1f} and {large[0]:.1f} s, {small[1] / 1e6:.0f} and "
                f"{large[1] / 1e6:.0f} MB"
            )
            verdict("time", large[0] / small[0], 11, at_most=True)
            verdict("peak memory", large[1] / small[1], 1.2, at_most=True)


if __name__ == "__main__":
    main()
