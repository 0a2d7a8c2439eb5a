"""Does the host keep a GPU busy? python -m benchmarks.feeding [--seconds N] [WORKLOAD ...]

The GPU is a stand-in. It queues each pass and takes the time of 175,000 tokens/s over it, as an H100 does with a model
of 1B weights. All the host's work is real: reading the plan, prefix trees, the flash kernel's indices, checksums and
synced writes of the last token at 16 layers of 2,048 in bfloat16. Audits need real values, so they are left out.
"""

import argparse
import shutil
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers

import actdb
from actdb.doctor.hardware import disk_rate
from actdb.ingest.engines.hf import engine
from actdb.ingest.engines.hf.checks.audit import Auditor
from actdb.ingest.engines.hf.forward import capture
from actdb.ingest.engines.rows import RowCollector
from actdb.ingest.workers.worker import Worker
from actdb.store.format.parts import Block
from benchmarks.common import verdict
from benchmarks.workloads import WORKLOADS, first, model_for

TOKENS_PER_SECOND, BATCH_TOKENS, LAYERS, WIDTH = 175_000, 16_384, 16, 2048
QUEUE_SECONDS = BATCH_TOKENS / TOKENS_PER_SECOND  # CUDA holds the host back once it is about two passes ahead
CALLS_PER_PASS = 4000  # small torch calls, which let go of the GIL and take it again as launching kernels does


class StandIn:
    def __init__(self):
        self.began = self.free_at = self.busy = 0.0
        self._rows = np.random.default_rng(0).integers(1 << 14, size=(1 << 15, WIDTH), dtype=np.uint16)

    def forward(self, model, batch, collectors):
        assert batch.pack._branches
        # A real GPU would begin with the first kernel. This one waits until the last has been launched.
        small = torch.zeros(1)
        for _ in range(CALLS_PER_PASS):
            small.add_(1)
        time.sleep(max(0, self.free_at - QUEUE_SECONDS - time.perf_counter()))
        now, seconds = time.perf_counter(), len(batch.nodes) / TOKENS_PER_SECOND
        self.began = self.began or now
        self.free_at, self.busy = max(now, self.free_at) + seconds, self.busy + seconds

    def start_encoding(self, n_rows, arrays, name_row):
        ready_at = self.free_at

        def finish():
            time.sleep(max(0, ready_at - time.perf_counter()))
            return Block([self._rows[:n_rows]] * len(arrays), np.ones((n_rows, len(arrays)), np.float32))

        return finish

    @contextmanager
    def installed(self):
        """From when the model is loaded and checked."""
        real_init, real_do = Worker.__init__, Worker.do

        def init(worker, *args):
            real_init(worker, *args)
            worker.on_gpu, worker._device = True, "a stand-in"

        def do(worker, *args):
            with ExitStack() as stack:
                stack.enter_context(mock.patch.object(capture, "_forward", self.forward))
                stack.enter_context(mock.patch.object(RowCollector, "finished", lambda rows: len(rows._lengths)))
                stack.enter_context(mock.patch.object(engine, "start_encoding", self.start_encoding))
                stack.enter_context(mock.patch.object(Auditor, "is_due", lambda auditor: False))
                real_do(worker, *args)

        with mock.patch.multiple(Worker, __init__=init, do=do):
            yield


def hollow_llama(folder):
    """As wide and deep as the real one, with next to nothing inside its blocks."""
    shape = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "intermediate_size": 8, "vocab_size": 50_304}
    config = transformers.LlamaConfig(**shape, num_attention_heads=1, head_dim=8, max_position_embeddings=8192)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return actdb.load_model(folder, device="cpu", tokenizer=model_for("short"))


def measure(workload, model, folder, seconds, n_layers):
    """Returns the bytes a second that the disk must take, if the device is not to wait for it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_for(workload))
    # Behind the instruction, a quarter of the tokens are computed.
    n_tokens = int(seconds * TOKENS_PER_SECOND) * (4 if workload == "instructed" else 1)
    prompts, db = WORKLOADS[workload](tokenizer, n_tokens), actdb.open(folder / "store")
    options = {"tokenizer": tokenizer, "tokens": "last", "store_dtype": "bfloat16", "batch_tokens": BATCH_TOKENS}
    options["layers"] = list(range(LAYERS - n_layers, LAYERS))
    with StandIn().installed():
        db.ingest(first(prompts, 2000), model, run="warm-up", progress=False, **options)
    device, started = StandIn(), time.perf_counter()
    with device.installed():
        summary = db.ingest(prompts, model, progress=False, **options)
    whole, span = time.perf_counter() - started, device.free_at - device.began
    shutil.rmtree(folder / "store")
    print(
        f"{workload}, {n_layers} layers: {summary.n_tokens:,} tokens, {device.busy:.1f} s of passes, "
        f"{summary.n_bytes / span / 1e6:,.0f} MB/s written; {device.began - started:.1f} s before the first pass and "
        f"{started + whole - device.free_at:.1f} s after the last"
    )
    verdict("idle between the first pass and the last", 100 * (1 - device.busy / span), 5, at_most=True, unit="%")
    return summary.n_bytes / device.busy


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=10, help="of passes in each job")
    arguments = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        disk = disk_rate(Path(name))
        print(f"Plain synced writes: {disk / 1e6:,.0f} MB/s")
        hollow = hollow_llama(Path(name, "model"))
        for one in arguments.workloads:
            needed = measure(one, hollow, Path(name), arguments.seconds, LAYERS)
            if needed > disk:
                print(f"  It needs {needed / 1e6:,.0f} MB/s. Again, with as many layers as this disk can take:")
                measure(one, hollow, Path(name), arguments.seconds, max(1, int(LAYERS * disk / needed)))
