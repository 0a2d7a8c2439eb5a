"""The engine that runs a model in vLLM, and swaps checkpoints and adapters without a restart."""

import gc
import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from itertools import pairwise
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from actdb._util.errors import Error, first_line
from actdb._util.scratch import Scratch
from actdb._util.settings import shared_by_threads
from actdb._util.spelling import option
from actdb.ingest.engines.encode import start_encoding
from actdb.ingest.engines.interface import Setup, Variant
from actdb.ingest.engines.residual import BLOCK_SITES, adds_up
from actdb.ingest.engines.vllm.support import RANKS, check_adapter_weights, check_version, check_weights, refusal
from actdb.ingest.models.anatomy import Tap
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.models.hub import loading
from actdb.ingest.models.source import ModelSource
from actdb.ingest.plans.work import Work
from actdb.store.format.parts import Block

_BLOCK_TOKENS = 32
_MOST_PROMPTS = 512  # in one step
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    # Another process would run the user's script again, and this one has nothing else to do meanwhile.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Asking whether there is a GPU starts CUDA's driver, after which a forked worker cannot use it. vLLM would
    # still fork, since it looks only at whether torch has put something on the GPU.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
# vLLM refuses to start unless this share of the GPU is free, 92% by default. With the cache's size given, that check
# is all that the share is used for, and a model that does not fit says so itself.
_LEAST_FREE_SHARE = 0.01


@shared_by_threads
@contextmanager
def vllm_settings() -> Iterator[None]:
    """vLLM reads its settings only from the environment, so they are there for as long as an engine runs."""
    added = {name: value for name, value in _ENVIRONMENT.items() if name not in os.environ}
    os.environ.update(added)
    # In the worker of a device list. A spawned child inherits this name, and without joblib it would die of it.
    if multiprocessing.get_start_method(allow_none=True) == "loky":
        multiprocessing.set_start_method("spawn", force=True)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


class VllmEngine:
    def __init__(self, device: str) -> None:
        self._on_gpu = device != "cpu"
        self.batch_tokens = 0
        self._llm: Any = None
        self._shape: object = None  # all that a swap of weights cannot change
        self._weights = ""
        self._lora: Any = None
        self._n_adapters = 0
        self._setup: Setup | None = None
        self._folders = ExitStack()
        self._until_closed = ExitStack()

    def preload(self, checkpoint: Checkpoint, dtype: str, *, head: bool) -> None:
        """vLLM cannot start before the longest prompt is known."""

    def load(self, setup: Setup, source: ModelSource) -> dict[Tap, int]:
        self._until_closed.enter_context(vllm_settings())
        checkpoint, adapter = source.model, source.model.adapter
        assert isinstance(checkpoint, Checkpoint)  # a model in memory is refused before this
        if setup.has_token_types:
            raise refusal("use token_type_ids")
        check_weights(checkpoint)
        if adapter:
            check_adapter_weights(adapter, setup)
        check_version()
        from vllm.lora.request import LoRARequest
        from vllm.platforms import current_platform

        if current_platform.is_cpu() == self._on_gpu or not current_platform.device_type:
            raise refusal(f"run on {'a GPU' if self._on_gpu else 'the CPU'} with this build of vLLM")
        self.batch_tokens = setup.batch_tokens(on_gpu=self._on_gpu)
        # With other tensors, a swap would leave some of the old ones in place.
        tensors = {name: tensor.shape for name, tensor in checkpoint.tensors().items()}
        shape = (checkpoint.config_hash(), tensors, setup.dtype, self.batch_tokens)
        weights = checkpoint.base_fingerprint()
        with self._guarded(), loading(f"{checkpoint.name} in vLLM"):
            if shape != self._shape:
                self._stop()
                self._llm = self._start(setup, checkpoint)
            elif weights != self._weights:
                self._llm.collective_rpc("reload_weights", kwargs={"weights_path": self._linked(checkpoint)})
        self._shape, self._weights = shape, weights
        self._n_adapters += 1
        # A new number each time, since vLLM would reuse the adapter that it has under an old one.
        number = self._n_adapters
        self._lora = LoRARequest(str(number), number, str(adapter.weights.parent)) if adapter else None
        self._setup = setup
        self._check_blocks(setup)
        return _widths(setup)

    def _linked(self, checkpoint: Checkpoint) -> str:
        """Just the files that were fingerprinted: vLLM loads every safetensors file that it finds."""
        folder = self._folders.enter_context(Scratch())
        (folder / "config.json").symlink_to(checkpoint.files.folder / "config.json")
        for i, path in enumerate(checkpoint.weight_files()):
            (folder / f"model-{i}.safetensors").symlink_to(path)
        return str(folder)

    def _start(self, setup: Setup, checkpoint: Checkpoint) -> Any:
        from vllm import LLM

        config, needs, n_heads = checkpoint.text_config, setup.needs, setup.anatomy.n_heads
        length = min(max(needs.longest + 1, 16), checkpoint.context or sys.maxsize)
        n_prompts = min(_MOST_PROMPTS, self.batch_tokens)
        # Keys and values only for the prompts in flight. The rest of the device is for rows.
        head_size = getattr(config, "head_dim", None) or setup.anatomy.width // n_heads
        token_bytes = 2 * setup.anatomy.n_layers * getattr(config, "num_key_value_heads", n_heads) * head_size
        n_tokens = 2 * (self.batch_tokens + length) + (n_prompts + 2) * _BLOCK_TOKENS
        rank = next(rank for rank in RANKS if rank >= needs.adapter_rank)
        return LLM(
            self._linked(checkpoint),
            dtype=setup.dtype,
            tensor_parallel_size=setup.options.tensor_parallel,
            worker_extension_cls="actdb.ingest.engines.vllm.recorder.Extension",
            enforce_eager=True,  # a compiled model runs no hooks
            enable_prefix_caching=False,  # a cached token gives no row
            kernel_config={"enable_jit_warmup": False},
            skip_tokenizer_init=True,
            generation_config="vllm",
            use_tqdm_on_load=False,
            max_model_len=length,
            max_num_seqs=n_prompts,
            max_num_batched_tokens=self.batch_tokens,
            block_size=_BLOCK_TOKENS,
            kv_cache_memory_bytes=n_tokens * token_bytes * getattr(torch, setup.dtype).itemsize,
            gpu_memory_utilization=_LEAST_FREE_SHARE,
            **({"enable_lora": True, "max_lora_rank": rank} if needs.adapter_rank else {}),
        )

    def _check_blocks(self, setup: Setup) -> None:
        """Blocks differ in what they return. Read rightly, a block's branches add up, and feed the next."""
        anatomy = setup.anatomy
        layers = sorted({0, min(1, anatomy.n_layers - 1), anatomy.n_layers - 1})
        taps, tokens = [anatomy.tap(site, layer) for layer in layers for site in BLOCK_SITES], np.arange(4)
        work = Work(
            token_ids=tokens,
            bounds=np.array([0, len(tokens)]),
            prompt_ids=np.array([0]),
            row_starts=tokens,
            row_stops=tokens + 1,
            n_owned=1,
            completions=[],
            skipped=np.empty(0, np.int64),
        )
        rows, size = self._rows(work, taps, None), len(BLOCK_SITES)
        blocks = [rows[i : i + size] for i in range(0, len(rows), size)]
        first_feeds_second = len(blocks) == 1 or adds_up([blocks[0][-1], blocks[1][0]])
        if not first_feeds_second or not all(map(adds_up, blocks)):
            raise refusal(f"read the residual stream of {setup.model_name}: its blocks do not add up")

    def prepare(self, work: Work, variants: list[Variant]) -> Work:
        return work

    def start(self, work: Work, advance: Callable[[float], None]) -> Callable[[], Block]:
        setup = self._setup
        assert setup
        rows = self._rows(work, setup.taps, setup.choice.pooling, advance)
        return start_encoding(rows, setup.arrays(_widths(setup)), work.name_row)

    def _rows(
        self, work: Work, taps: list[Tap], pooling: str | None, advance: Callable[[float], None] = lambda share: None
    ) -> list[Tensor]:
        """Each tap's rows, on the device, where their norms cost the least."""
        from vllm import SamplingParams

        engine, n_done = self._llm.llm_engine, 0
        with self._guarded(), Scratch() as folder:
            (folder / "request.json").write_text(json.dumps({"taps": list(map(asdict, taps)), "pooling": pooling}))
            spans = {"starts": work.row_starts, "stops": work.row_stops, "skipped": work.skipped}
            np.savez(folder / "work.npz", allow_pickle=False, token_ids=work.token_ids, bounds=work.bounds, **spans)
            self._llm.collective_rpc("actdb_begin", args=(str(folder),))
            sampling = SamplingParams(max_tokens=1, temperature=0, detokenize=False)
            for i, (start, stop) in enumerate(pairwise(work.bounds)):
                prompt = {"prompt_token_ids": work.token_ids[start:stop].tolist()}
                engine.add_request(str(i), prompt, sampling, lora_request=self._lora)
            while engine.has_unfinished_requests():
                n_done += sum(output.finished for output in engine.step())
                advance(n_done / len(work.prompt_ids))
            if faults := [fault for fault in self._llm.collective_rpc("actdb_end") if fault]:
                raise refusal(f"be trusted here: {faults[0]}. Nothing of that part was stored")
            if self._llm.collective_rpc("actdb_process") == [os.getpid()]:
                return list(self._llm.collective_rpc("actdb_take_rows")[0])
            path = folder / "rows.safetensors"
            self._llm.collective_rpc("actdb_save_rows", args=(str(path),))
            found = safetensors.torch.load_file(path, "cuda" if self._on_gpu else "cpu")
        return [found[str(i)] for i in range(len(taps))]

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """After a failure, vLLM may hold half a request or half a checkpoint."""
        try:
            yield
        except BaseException as error:
            self._stop()
            if isinstance(error, Error) or not isinstance(error, Exception):
                raise
            remedy = f"Lower {option('batch_tokens')}, or use {option('engine', 'torch')}."
            raise Error(f"vLLM failed: {first_line(error)} {remedy}") from error

    def close(self) -> None:
        with self._until_closed:
            self._stop()

    def _stop(self) -> None:
        llm, self._llm, self._shape = self._llm, None, None
        if llm:
            from vllm.distributed import cleanup_dist_env_and_memory

            llm.llm_engine.engine_core.shutdown()
            del llm
            cleanup_dist_env_and_memory()
            gc.collect()
        self._folders.close()


def _widths(setup: Setup) -> dict[Tap, int]:
    """Only named sites get this far, and their widths are known."""
    return {tap: tap.width or 0 for tap in setup.taps}
