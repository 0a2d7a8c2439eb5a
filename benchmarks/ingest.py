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

import numpy as np
import tokenizers
import torch
import transformers

import actdb
from actdb.doctor.hardware import disk_rate, matmul_rate, operations_per_token
from benchmarks.common import in_own_process, paragraphs, race, statements, verdict
from benchmarks.workloads import WORKLOADS, first, texts_of

PYTHIA = "EleutherAI/pythia-70m"
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128_256}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<e>{% endfor %}"
GPU_TOKENS = 1_500_000  # in each job


class Stop(Exception):
    pass


def random_llama(folder, shape):
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(
        [text for _, text in paragraphs()], vocab_size=8000, special_tokens=["<e>"], show_progress=False
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<e>")
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**shape), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return folder


class Bench:
    """Every side starts with the same loaded model and tokenizer, and ends with its rows synced to disk."""

    def __init__(self, name, device, dtype, folder):
        self.name, self.device, self.dtype, self.out = name, device, dtype, folder / "out"
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.loaded = actdb.load_model(name, device=device, dtype=dtype)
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

    def careful(self, prompts, layers, last):
        """Length-sorted batches of a fixed number of tokens, hooks, no head, and an early stop."""
        texts = texts_of(prompts, self.tokenizer)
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

    def actdb(self, prompts, layers, last):
        """Planning and the audit count. Returns a way to read the first rows afterwards."""
        db = actdb.open(self.out / "store")
        db.ingest(prompts, self.loaded, layers=layers, tokens="last" if last else "all", progress=False)
        return lambda: db.select(f"layer = {layers[-1]} AND prompt_id < 100").torch()

    def solo(self, texts, layer, last):
        rows = []
        for text in texts:
            states = []
            with self.hooks([layer], states):
                self.model.base_model(**self.padded([text]))
            rows.append(states[0][0, -1 if last else 0 :].cpu())
        return torch.cat(rows).double()

    def compare(self, title, prompts, layers, last, names, rounds=5):
        """Print and return each side's tokens/s."""
        texts = texts_of(prompts, self.tokenizer)
        n_tokens = sum(map(len, self.tokenizer(texts)["input_ids"]))
        sides = {name: lambda name=name: getattr(self, name)(prompts, layers, last) for name in (*names, "actdb")}
        for name in sides:
            self.clear()
            getattr(self, name)(first(prompts, 8 if name == "usual" else len(texts) // 20), layers, last)
        slow = {"usual": sides.pop("usual")} if "usual" in sides else {}
        seconds, results = race(slow, 1, self.clear)
        flops = matmul_rate(torch.device(self.device), self.dtype)
        more_seconds, more_results = race(sides, rounds, self.clear)
        seconds, results = seconds | more_seconds, results | more_results
        flops = max(flops, matmul_rate(torch.device(self.device), self.dtype))  # a shared machine's speed drifts
        ceiling = flops / operations_per_token(self.blocks[: layers[-1] + 1], self.model.config)
        rates = {name: n_tokens / value for name, value in seconds.items()}
        results["actdb"], expected = results["actdb"](), self.solo(texts[:100], layers[-1], last)
        print(f"\n{title}: {len(texts):,} prompts, {n_tokens:,} tokens, layers {layers[0]}-{layers[-1]}")
        for name, rate in rates.items():
            error = ((results[name][: len(expected)] - expected).norm(dim=1) / expected.norm(dim=1)).max()
            print(f"  {name:8} {rate:12,.0f} tokens/s   worst token against solo passes {error:.1e}")
        print(f"  ceiling  {ceiling:12,.0f} tokens/s   ({flops / 1e9:,.0f} GFLOP/s)")
        return rates | {"ceiling": ceiling}


def on_cpu(bench):
    texts = statements(bench.tokenizer, 1000)
    rates = bench.compare("Statements, last token", texts, list(range(len(bench.blocks) - 1)), True, ["careful"])
    verdict("against the careful loop", rates["actdb"] / rates["careful"], 3)
    texts = [text for _, text in paragraphs(600)]
    rates = bench.compare(
        "Paragraphs, all tokens", texts, [len(bench.blocks) * 2 // 3 - 1], False, ["usual", "careful"]
    )
    verdict("against the usual loop", rates["actdb"] / rates["usual"], 3)
    verdict("against the careful loop", rates["actdb"] / rates["careful"], 1)
    verdict("of the matmul ceiling", 100 * rates["actdb"] / rates["ceiling"], 85, unit="%")


def on_gpu(bench, workloads, n_tokens, rounds):
    """Through every block, so the ceiling is the whole model's."""
    layers, disk = list(range(len(bench.blocks))), disk_rate(bench.out.parent)
    row_bytes = bench.model.config.hidden_size * bench.dtype.itemsize
    for name in workloads:
        prompts = WORKLOADS[name](bench.tokenizer, n_tokens)
        last = bench.compare(f"{name}, last token of every layer", prompts, layers, True, ["careful"], rounds)
        verdict("of the matmul ceiling", 100 * last["actdb"] / last["ceiling"], 60, unit="%")
        verdict("against the careful loop", last["actdb"] / last["careful"], 4 if name == "instructed" else 2)
        every = bench.compare(f"{name}, all tokens of the last layer", prompts, layers[-1:], False, [], rounds)
        print(f"  writing {every['actdb'] * row_bytes / 1e6:,.0f} MB/s, and plain writes reach {disk / 1e6:,.0f}")
        bound = min(last["actdb"], disk / row_bytes)
        verdict("of the rate for last tokens, or the disk's", 100 * every["actdb"] / bound, 90, unit="%")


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
    parser.add_argument("--rounds", type=int, default=3, help="for --gpu")
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help="for --gpu")
    args = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.rehearse:
            shape = LLAMA_1B | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "vocab_size": 8000}
            on_gpu(Bench(random_llama(folder / "model", shape), "cpu", torch.float32, folder), args.workloads, 8000, 1)
        elif args.gpu:
            print(torch.cuda.get_device_name())
            bench = Bench(random_llama(folder / "model", LLAMA_1B), "cuda", torch.bfloat16, folder)
            on_gpu(bench, args.workloads, GPU_TOKENS, args.rounds)
        else:
            on_cpu(Bench(PYTHIA, "cpu", torch.float32, folder))
            small, large = (in_own_process("ingest", "ingest_many", folder / str(n), n) for n in (1, 10))
            print(
                f"\n500 and 5,000 paragraphs: {small[0]:.1f} and {large[0]:.1f} s, {small[1] / 1e6:.0f} and "
                f"{large[1] / 1e6:.0f} MB"
            )
            verdict("time", large[0] / small[0], 11, at_most=True)
            verdict("peak memory", large[1] / small[1], 1.2, at_most=True)


if __name__ == "__main__":
    main()
