"""The engine that runs a model in vLLM, and swaps checkpoints and adapters without a restart."""

import gc
import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, first_line
from actdb._util.scratch import Scratch
from actdb._util.settings import shared_by_threads
from actdb._util.spelling import option
from actdb.ingest.engines.encode import start_encoding
from actdb.ingest.engines.interface import BATCHES_IN_CACHE, Advance, Setup, Variant
from actdb.ingest.engines.outputs.logits import Head
from actdb.ingest.engines.outputs.measures import Measurer
from actdb.ingest.engines.outputs.tables import OutputTables, draws
from actdb.ingest.engines.residual import BLOCK_SITES, adds_up
from actdb.ingest.engines.sequences import sequences_of
from actdb.ingest.engines.vllm.support import RANKS, check_adapter_weights, check_version, check_weights, refusal
from actdb.ingest.models.anatomy import Tap
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.models.hub import loading
from actdb.ingest.models.source import ModelSource
from actdb.ingest.options import Sampling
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


@dataclass(frozen=True)
class _Rows:
    """A request to the recorder. Row i is read at each tap from the tokens from `starts[i]` up to `stops[i]`."""

    taps: list[Tap]
    starts: NDArray
    stops: NDArray
    pooling: str | None = None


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
        self._head: Head | None = None  # ours, since vLLM's logits are in the model's type
        self._measurer: Measurer | None = None
        self._stop_ids: list[int] = []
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
        shape = (checkpoint.config_hash(), tensors, setup.dtype, self.batch_tokens, setup.needs)
        weights = checkpoint.base_fingerprint()
        with self._guarded(), loading(f"{checkpoint.name} in vLLM"):
            if shape != self._shape:
                self._stop()
                self._llm = self._start(setup, checkpoint)
            elif weights != self._weights:
                self._llm.collective_rpc("reload_weights", kwargs={"weights_path": self._linked(checkpoint)})
                self._llm.reset_prefix_cache()
        self._shape, self._weights = shape, weights
        self._n_adapters += 1
        # A new number each time, since vLLM would reuse the adapter that it has under an old one.
        number = self._n_adapters
        self._lora = LoRARequest(str(number), number, str(adapter.weights.parent)) if adapter else None
        self._setup = setup
        self._check_blocks(setup)
        self._head = None
        if setup.options.scored:
            ends = checkpoint.load_ends(setup.anatomy.blocks).to("cuda" if self._on_gpu else "cpu")
            self._head = Head(ends, setup.anatomy.tap("final_norm", 0))
        self._measurer, self._stop_ids = Measurer(setup, _widths(setup)), checkpoint.stop_ids()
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
        n_batches = BATCHES_IN_CACHE if needs.draws else 2
        n_tokens = n_batches * self.batch_tokens + 2 * length + (n_prompts + 2) * _BLOCK_TOKENS
        rank = next(rank for rank in RANKS if rank >= needs.adapter_rank)
        return LLM(
            self._linked(checkpoint),
            dtype=setup.dtype,
            tensor_parallel_size=setup.options.tensor_parallel,
            worker_extension_cls="actdb.ingest.engines.vllm.recorder.Extension",
            enforce_eager=True,  # a compiled model runs no hooks
            enable_prefix_caching=needs.draws,  # for a prompt's samples alone: a cached token gives no row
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
        (rows,), size = (
            self._read(tokens, np.array([0, len(tokens)]), [_Rows(taps, tokens, tokens + 1)]),
            len(BLOCK_SITES),
        )
        blocks = [rows[i : i + size] for i in range(0, len(rows), size)]
        first_feeds_second = len(blocks) == 1 or adds_up([blocks[0][-1], blocks[1][0]])
        if not first_feeds_second or not all(map(adds_up, blocks)):
            raise refusal(f"read the residual stream of {setup.model_name}: its blocks do not add up")

    def prepare(self, work: Work, variants: list[Variant]) -> Work:
        return work

    def start(self, work: Work, advance: Advance) -> Callable[[], Block]:
        setup = self._setup
        assert setup
        assert self._measurer
        if setup.sampling:
            drawn = {"draws": draws(work, None, self._draw(work, setup.sampling, advance))}
            return lambda: Block.without_vectors(work.n_rows, drawn)
        sequences, predictors = sequences_of(work)
        tokens, places = np.unique(predictors, return_inverse=True)
        starts, stops, _ = np.empty((3, 0), np.int64) if work.measured is None else work.measured
        wanted = [
            _Rows(setup.taps, work.row_starts, work.row_stops, setup.choice.pooling),
            _Rows(self._measurer.taps, starts, stops, setup.choice.pooling),
            _Rows([self._head.tap] if self._head else [], tokens, tokens + 1),
        ]
        rows, measured, states = self._read(sequences.token_ids, sequences.bounds, wanted, work.skipped, advance)
        tables = [self._measurer.start(work, measured, None)] if measured else []
        if self._head and states:
            outputs = OutputTables(self._head, work, sequences, predictors, [None], described=False)
            order = places.argsort(kind="stable")
            with torch.inference_mode():
                outputs.reader.collector(places[order], order, states[0].device)(self._head.tap, states[0].float())
            tables.append(outputs.start_tables(None, scored=True))
        encoded = start_encoding(rows, setup.arrays(_widths(setup)), work.name_row) if rows else None

        def finish() -> Block:
            lines = {name: table for arrived in tables for name, table in arrived().items()}
            return replace(encoded(), tables=lines) if encoded else Block.without_vectors(work.n_rows, lines)

        return finish

    def _draw(self, work: Work, sampling: Sampling, advance: Advance) -> list[NDArray]:
        """Each reply is a request with its own seed. Its prompt's keys and values come from the prefix cache."""
        settings = {"max_tokens": sampling.max_new_tokens, "temperature": sampling.temperature, "top_p": sampling.top_p}
        settings |= {"ignore_eos": True, "stop_token_ids": self._stop_ids}  # type: ignore[dict-item]
        requests = [
            (prompt, settings | {"seed": sampling.seed_of(prompt_id, sample)})
            for prompt_id, prompt in zip(
                work.prompt_ids.tolist(), np.split(work.token_ids, work.bounds[1:-1]), strict=True
            )
            for sample in range(sampling.n_samples)
        ]
        with self._guarded():
            return self._run(requests, advance)

    def _run(self, requests: list[tuple[NDArray, dict[str, Any]]], advance: Advance) -> list[NDArray]:
        """The new tokens after each prompt, under its settings. A request is named by its place."""
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        engine = self._llm.llm_engine
        found: dict[int, NDArray] = {}
        for i, (ids, settings) in enumerate(requests):
            sampling = SamplingParams(detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, **settings)
            engine.add_request(str(i), {"prompt_token_ids": ids.tolist()}, sampling, lora_request=self._lora)
        while engine.has_unfinished_requests():
            found |= {int(one.request_id): np.array(one.outputs[0].token_ids) for one in engine.step() if one.finished}
            advance(len(found) / len(requests))
        return [found[i] for i in range(len(requests))]

    def _read(
        self,
        token_ids: NDArray,
        bounds: NDArray,
        wanted: list[_Rows],
        skipped: Any = (),
        advance: Advance = lambda share: None,
    ) -> list[list[Tensor]]:
        """For each request, each tap's rows, on the device, where their norms cost the least. Empty if it has none."""
        assert self._setup
        sizes = [len(rows.taps) if len(rows.starts) else 0 for rows in wanted]
        if not any(sizes):
            return [[] for _ in wanted]
        with self._guarded(), Scratch() as scratch:
            folders = [scratch / str(i) for i, size in enumerate(sizes) if size]
            for folder in folders:
                rows = wanted[int(folder.name)]
                folder.mkdir()
                request = {"taps": list(map(asdict, rows.taps)), "pooling": rows.pooling}
                (folder / "request.json").write_text(json.dumps(request))
                spans = {"starts": rows.starts, "stops": rows.stops, "skipped": skipped}
                np.savez(folder / "work.npz", allow_pickle=False, token_ids=token_ids, bounds=bounds, **spans)
            self._llm.collective_rpc("actdb_begin", args=(list(map(str, folders)),))
            settings = {"max_tokens": 1, "temperature": 0, "skip_reading_prefix_cache": self._setup.needs.draws}
            self._run([(ids, settings) for ids in np.split(token_ids, bounds[1:-1])], advance)
            if faults := [fault for fault in self._llm.collective_rpc("actdb_end") if fault]:
                raise refusal(f"be trusted here: {faults[0]}. Nothing of that part was stored")
            if self._llm.collective_rpc("actdb_process") == [os.getpid()]:
                found = iter(self._llm.collective_rpc("actdb_take_rows")[0])
            else:
                path = scratch / "rows.safetensors"
                self._llm.collective_rpc("actdb_save_rows", args=(str(path),))
                saved = safetensors.torch.load_file(path, "cuda" if self._on_gpu else "cpu")
                found = (saved[str(i)] for i in range(len(saved)))
        return [list(islice(found, size)) for size in sizes]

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
    return {tap: tap.width or 0 for tap in (*setup.taps, *setup.measured_taps)}
