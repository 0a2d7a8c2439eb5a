"""`actdb doctor`: the checks and the speed of this machine, as lines to paste into a bug report."""

import platform
import random
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import tokenizers
import torch
import transformers

from actdb._util.devices import choose_device
from actdb._util.errors import Error, collecting_notices
from actdb._util.machine import usable_cores
from actdb._util.scratch import Scratch
from actdb.database import Database
from actdb.doctor.hardware import disk_rate, matmul_rate, operations_per_token
from actdb.ingest.engines.hf.checks.audit import Mismatch
from actdb.ingest.engines.hf.checks.checked_model import checked_in_memory
from actdb.ingest.engines.hf.checks.self_check import REPLAY, TOLERANCES
from actdb.ingest.engines.hf.forward.passes import FLASH, PACKING, PADDING
from actdb.ingest.engines.hf.forward.shortcuts import ACTIVATIONS, NORMS, PRODUCTS
from actdb.ingest.engines.interface import usual_batch_tokens
from actdb.ingest.engines.memory import is_out_of_memory
from actdb.ingest.loaded import LoadedModel
from actdb.ingest.models import in_memory
from actdb.ingest.parsing import dtype_name
from actdb.store.files import writing_to

_PACKAGES = ("actdb", "torch", "transformers", "tokenizers", "numpy", "pyarrow", "duckdb", "zarr", "peft", "vllm")
# A GPU gets blocks of Llama-3.2-1B's size. The spelt-out GELU is there so that fusing it is checked too.
_SHAPES = {
    "cuda": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8, "num_attention_heads": 32},
    "cpu": {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 3, "num_attention_heads": 8},
}
_VOCABULARY = 8000
_JOB_SECONDS = 4  # at the ceiling
_MOST_JOB_TOKENS = 2_000_000
_MOST_JOB_BYTES = 4 << 30
_MOST_PROMPT_TOKENS = 256

Say = Callable[[str], None]


def examine(source: str | None, device: str, dtype: str | None, folder: Path, say: Say) -> bool:
    """Whether all is well. A model that lacks a fast path is well, unless it is the built-in one, which has all."""
    place = choose_device(device, for_model=True)
    dtype = None if dtype is None else dtype_name("dtype", dtype)
    with writing_to(folder):
        scratch = Scratch(folder)
    with scratch as path, collecting_notices() as notices:
        _describe_machine(place, say)
        loaded = in_memory.load(source, device, dtype, None, None) if source else _random_llama(place, dtype)
        model = in_memory.in_memory(loaded)
        say(f"model: {model.name} ({model.config.model_type}), in {model.dtype}")
        try:
            is_well = _check_fast_paths(model, say) or source is not None
            _time_jobs(loaded, path, say)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise Error(
                f"{place} has too little free memory for a full batch. Free some, or name a smaller model."
            ) from None
        except Mismatch as error:
            say(f"audit: FAILED. {error}")
            is_well = False
    for notice in dict.fromkeys(notices):
        say(f"note: {notice}")
    return is_well


def _describe_machine(device: torch.device, say: Say) -> None:
    installed = {one.name.lower(): one.version for one in metadata.distributions() if one.name}
    say(", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed))
    say(f"Python {platform.python_version()} on {platform.platform()}, {usable_cores()} cores")
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
        say(f"device: {torch.cuda.get_device_name(device)}, {memory / 1e9:.0f} GB, CUDA {torch.version.cuda}")
    elif device.type == "mps":
        say("device: mps, on which actdb has never been tested")
    else:
        say(f"device: CPU with {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")


def _paragraphs() -> list[str]:
    """Real text of ragged lengths that every Python has: its own help topics."""
    found = sorted({text for page in topics.values() for text in page.split("\n\n") if 80 < len(text) < 1500})
    random.Random(0).shuffle(found)
    return found


def _random_llama(device: torch.device, dtype: str | None) -> LoadedModel:
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator(_paragraphs(), vocab_size=_VOCABULARY, show_progress=False)
    library: Any = transformers
    tokenizer = library.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer.from_str(pieces.to_str()))
    shape = _SHAPES["cuda" if device.type == "cuda" else "cpu"]
    config = library.LlamaConfig(
        **shape, num_key_value_heads=shape["num_attention_heads"] // 4, hidden_act="gelu_new", vocab_size=_VOCABULARY
    )
    dtype = dtype or ("bfloat16" if device.type == "cuda" else "float32")
    with device:
        module = library.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    model = in_memory.in_memory(module)
    model.name, model.tokenizer = "random weights", in_memory.tokenizer_for(model, tokenizer)
    return LoadedModel(model)


def _check_fast_paths(model: in_memory.InMemory, say: Say) -> bool:
    checked = checked_in_memory(model)
    batch_tokens = usual_batch_tokens(on_gpu=model.device.type == "cuda")
    batch_tokens = min(batch_tokens, model.largest_pack or batch_tokens)
    tolerance = TOLERANCES[model.module.dtype]
    say(f"fast paths against the plain one, at {batch_tokens:,} tokens a pass (a step may be off by {tolerance:.0e}):")
    check = checked.self_check([checked.plain.anatomy.output], batch_tokens)
    candidates, all_pass = [*checked.candidates(pack=True), PADDING], True
    if checked.plain.has_one_stream:
        candidates.append(REPLAY)
    for path in (PACKING, FLASH, PADDING, NORMS, ACTIVATIONS, PRODUCTS, REPLAY):
        if path not in candidates:
            say(f"  {path:18} not for this model, type or device")
            continue
        finding = check.test([PACKING, FLASH] if path == FLASH else [path])
        verdict = f"NOT USED: {finding.objection}" if finding.objection else f"ok, off by {finding.error:.1e}"
        say(f"  {path:18} {verdict}")
        all_pass = all_pass and not finding.objection
    try:
        _ = checked.head  # which compares its logits with the model's own
        say(f"  {'float32 logits':18} ok")
    except Error as error:
        say(f"  {'float32 logits':18} NOT USED: {error}")
        all_pass = False
    return all_pass


def _time_jobs(loaded: LoadedModel, folder: Path, say: Say) -> None:
    model, db = in_memory.in_memory(loaded), Database(folder / "store")
    anatomy = model.anatomy
    operations = matmul_rate(model.device, model.module.dtype)
    ceiling = operations / operations_per_token(model.skeleton().get_submodule(anatomy.blocks), model.text_config)
    disk, row_bytes = disk_rate(folder), anatomy.width * model.module.dtype.itemsize
    prompts = _prompts(model, min(_JOB_SECONDS * ceiling, _MOST_JOB_TOKENS, _MOST_JOB_BYTES / row_bytes))

    def tokens_per_second(run: str, texts: list[str], **options: Any) -> float:
        started = time.perf_counter()
        summary = db.ingest(texts, loaded, run=run, progress=False, **options)
        return summary.n_tokens / (time.perf_counter() - started)

    tokens_per_second("warm-up", prompts[: 1 + len(prompts) // 8], tokens="last")
    last = tokens_per_second("last", prompts, tokens="last")
    every = tokens_per_second("all", prompts, layers=anatomy.n_layers - 1)
    say(f"speed on {len(prompts):,} paragraphs, from text to synced files:")
    say(f"  matmul ceiling             {ceiling:10,.0f} tokens/s ({operations / 1e12:.3g} TFLOP/s)")
    say(f"  last token of every layer  {last:10,.0f} tokens/s ({last / ceiling:.0%} of the ceiling)")
    say(f"  all tokens of one layer    {every:10,.0f} tokens/s ({every * row_bytes / 1e6:,.0f} MB/s)")
    say(f"  the disk's rate            {disk / row_bytes:10,.0f} tokens/s ({disk / 1e6:,.0f} MB/s)")
    n_prompts, worst, rounding = db.sql(
        "SELECT sum(n_prompts), max(worst_error), max(rounding) FROM audits"
    ).fetchall()[0]
    say(f"audit: ok on {n_prompts} prompts; the worst row is off by {worst:.1e}, and its type costs {rounding:.1e}")


def _prompts(model: in_memory.InMemory, n_tokens: float) -> list[str]:
    """Numbered, so that a paragraph which comes again shares no work."""
    tokenizer, texts = in_memory.tokenizer_for(model, None).load(), _paragraphs()
    longest = min(_MOST_PROMPT_TOKENS, model.context or _MOST_PROMPT_TOKENS) - 8  # with room for the number
    lengths = map(len, tokenizer(texts, verbose=False)["input_ids"])
    usable = [(text, length) for text, length in zip(texts, lengths, strict=True) if length <= longest]
    if not usable:
        raise Error(f"{model.name} takes only {model.context} tokens, too few to time it. Leave the model out.")
    prompts: list[str] = []
    while n_tokens > 0:
        number, i = divmod(len(prompts), len(usable))
        text, length = usable[i]
        prompts.append(f"{number} {text}")
        n_tokens -= length
    return prompts
