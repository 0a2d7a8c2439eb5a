"""The options of an ingest, a sampling, a sweep and an import, declared once for Python and the command line."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from numbers import Real
from typing import Annotated, Any

import xxhash

from actdb._util.errors import Error, check_choice, check_count
from actdb._util.spelling import option, options
from actdb.ingest.loaded import is_in_memory
from actdb.ingest.parsing import TokenChoice, Words, as_list, dtype_name, header_of, parse_tags, share_of, split_words
from actdb.store.contents.runs import check_run_name
from actdb.store.format.records import SITE_NAME

NameOrPath = str | os.PathLike[str]
_RUN_HELP = "The run's name, by default base. For many models, a template of {checkpoint}, {step} or tags."
COLUMN_NAMES_HELP = "The names of the columns, for a CSV or .xlsx file that has no header."
# Arguments of apply_chat_template that actdb sets itself, or that would not reach the template.
_NO_VARIABLES = (
    *("messages", "conversation", "conversations", "add_generation_prompt", "continue_final_message", "tokenize"),
    *("padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
    *("tokenizer_kwargs", "sanitize_control_tokens", "strftime_now", "self"),
)
_MOST_SAMPLES = 100_000
_MOST_NEW_TOKENS = 1 << 20
_MOST_SCALES = 1000
MOST_EDITS = 100_000  # of a sweep
_LEAST_TEMPERATURE = 1e-6
_REPLACE_HELP = "Make the run anew if another has its name. That one stays readable until this is complete."
MAX_ACTIVE_HELP = "Stop a dictionary that has no k if its rows average more features. By default, 300 to 1,000."
ENCODING_HELP = "The encoding of text files, such as cp1252 or utf-16."


@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    """How a source's lines become prompts."""

    text_column: Annotated[str, "The column that holds the prompts: text, chat messages or token ids."] = "text"
    ids_column: Annotated[str | None, "A column of token ids, to use in place of tokenising the prompts."] = None
    words_column: Annotated[str | None, "A column of lists of words. Other lists hold a label for each word."] = None
    template: Annotated[str | None, r"Make each prompt from columns, as in 'Q: {question}\nA:'."] = None
    chat: Annotated[bool, "Send each text through the chat template, as a user's message."] = False
    system: Annotated[str | None, "A system message to start each chat with."] = None
    system_column: Annotated[str | None, "A column with each chat's system message."] = None
    tools_column: Annotated[str | None, "A column with the definitions of each chat's tools."] = None
    reply_column: Annotated[str | None, "A column of the assistant's replies. Each prompt and reply make a chat."] = (
        None
    )
    chat_template_kwargs: Annotated[
        Mapping[str, Any] | str | None, 'Variables for the chat template, as in {"enable_thinking": false}.'
    ] = None
    chat_end: Annotated[
        str, "reply (open one), closed, continue (the last message), or auto: reply unless the assistant spoke last."
    ] = "auto"
    add_special_tokens: Annotated[bool, "Let the tokenizer put its own tokens, such as BOS, around a text."] = True
    window: Annotated[int | None, "Cut each document into prompts of at most this many tokens."] = None
    stride: Annotated[int | None, "With a window: tokens from one's start to the next. By default, no overlap."] = None
    encoding: Annotated[str, ENCODING_HELP] = "utf-8"
    column_names: Annotated[Words | None, COLUMN_NAMES_HELP] = None
    skip_bad: Annotated[bool, "Go on past prompts that cannot be used. The view skipped_prompts lists them."] = False

    def __post_init__(self) -> None:
        # These two become text, since options are hashed, and sent to other processes.
        object.__setattr__(self, "chat_template_kwargs", _template_variables(self.chat_template_kwargs))
        object.__setattr__(self, "column_names", header_of(self.column_names) or None)
        for name in ("chat", "add_special_tokens", "skip_bad"):
            check_choice(name, getattr(self, name), [True, False])
        check_choice("chat_end", self.chat_end, ["auto", "reply", "closed", "continue"])
        columns = ("text_column", "ids_column", "words_column", "system_column", "tools_column", "reply_column")
        for name in (*columns, "template", "system"):
            if not isinstance(getattr(self, name), str | None):
                raise Error(f"{name} cannot be {getattr(self, name)!r:.60}. Give text.")
        if self.stride is not None and self.window is None:
            raise Error(f"{option('stride')} needs {option('window')}. Give both, or neither.")
        if self.system is not None and self.system_column:
            raise Error(f"{options('system', 'system_column')} both give the system message. Leave one out.")
        if self.words_column:
            # The last two are options of an ingest.
            others = ("ids_column", "template", "chat", "reply_column", "window", "role", "span")
            clash = next((name for name in others if getattr(self, name, None)), None)
            if clash:
                raise Error(f"Prompts that are split into words cannot take {option(clash)}. Leave it out.")

    @property
    def wants_chats(self) -> bool:
        """Whether texts become users' messages."""
        return self.chat or bool(self.reply_column)

    @property
    def chat_columns(self) -> dict[str, str]:
        named = {"system": self.system_column, "tools": self.tools_column, "reply": self.reply_column}
        return {key: name for key, name in named.items() if name}

    @property
    def template_variables(self) -> dict[str, Any]:
        return dict(json.loads(str(self.chat_template_kwargs or "{}")))

    @property
    def reading(self) -> "PromptOptions":
        return PromptOptions(**{field.name: getattr(self, field.name) for field in fields(PromptOptions)})


@dataclass(frozen=True, kw_only=True)
class RunOptions(PromptOptions):
    """What an ingest and a sweep have in common."""

    model: Annotated[
        NameOrPath | Iterable[NameOrPath] | Any,  # or, in Python, models in memory
        "A hub name (NAME or NAME@REVISION), or the folder of a model, a PEFT adapter or a Trainer's checkpoints.",
    ]
    run: Annotated[str | None, _RUN_HELP] = None
    dataset: Annotated[str | None, "A name for the prompts. By default, their file's, or prompts."] = None
    replace: Annotated[bool, _REPLACE_HELP] = False
    tag: Annotated[Words | Mapping[str, Any], "A column with one value for the whole run, as NAME=VALUE."] = ()
    edit: Annotated[Words, "A change to the forward pass, such as zero:heads=9.6,9.9."] = ()
    score: Annotated[Words, "Columns of completions, whose log-probabilities go to the scores view."] = ()
    predictions: Annotated[bool, "Keep each token's log-probability, entropy and top prediction."] = False
    generate: Annotated[int | None, "Continue each prompt greedily, by up to this many tokens."] = None
    tokenizer: Annotated[NameOrPath | Any, "A name or folder, if the model has no tokenizer."] = None
    base_model: Annotated[NameOrPath | None, "An adapter's base, in place of the one that its config names."] = None
    max_tokens: Annotated[int | None, "The longest prompt allowed. By default, the model's context."] = None
    truncate: Annotated[bool, "Keep the start of a longer prompt, rather than refuse it."] = False
    truncation_side: Annotated[str, "right, or left: cut the start off a longer prompt, and keep its end."] = "right"
    device: Annotated[Words, "auto (CUDA, else CPU), cpu, cuda, cuda:N, mps, or a list with a worker for each."] = (
        "auto"
    )
    device_map: Annotated[
        str | Mapping[str, str | int] | None, "Spread one model over the GPUs, then memory: auto, balanced, sequential."
    ] = None
    dtype: Annotated[str | Any, "What the model computes in: float32, float16 or bfloat16."] = None
    shard: Annotated[str | None, "I/N: do only share I of N, counted from 0, as in a Slurm array."] = None
    ray: Annotated[str | None, "Run on this Ray cluster: its HOST:PORT, auto, or local to start one."] = None
    workers: Annotated[int | None, "On Ray: how many. By default, one for each GPU, or else each node."] = None
    pack: Annotated[bool, "Compute shared prefixes once, without padding. Off: plain padded batches."] = True
    batch_tokens: Annotated[int | None, "Tokens in one forward pass. Halved when memory runs out."] = None
    part_tokens: Annotated[int | None, "Tokens between commits: the most work that a crash loses."] = None
    progress: Annotated[bool, "Show progress on stderr."] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        # Generators and arrays become lists, since they are read more than once.
        for name, value in vars(self).items():
            if isinstance(value, Iterator) or getattr(value, "ndim", False):
                object.__setattr__(self, name, list(value))
        if self.run is not None:
            check_run_name(self.run)
        if self.dataset is not None:
            check_run_name(self.dataset, "dataset")
        for model in as_list(self.model) or [self.model]:
            if not isinstance(model, str | os.PathLike) and not is_in_memory(model):
                raise Error(
                    f"model cannot be a {type(model).__name__}. Give a hub name, a saved model's folder, or a "
                    "transformers model."
                )
        if self.workers is not None and not self.ray:
            raise Error(
                f"{option('workers')} needs {option('ray')}. On one machine, list a device for each: {_two_gpus()}"
            )
        if self.device_map is not None:
            if not isinstance(self.device_map, Mapping):
                check_choice("device_map", self.device_map, ["auto", "balanced", "balanced_low_0", "sequential"])
            if self.device != "auto" or self.ray or getattr(self, "engine", "torch") != "torch":
                raise Error(
                    f"{option('device_map')} places one torch model itself. "
                    f"Leave out {options('device', 'ray', 'engine')}."
                )
        self.share(0)  # refuses a shard that is misspelt
        for name in ("dtype", "store_dtype"):
            if getattr(self, name, None) is not None:
                object.__setattr__(self, name, dtype_name(name, getattr(self, name)))
        sizes = ("max_tokens", "batch_tokens", "part_tokens", "window", "stride")
        for name in ("generate", "workers", *sizes):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        for name in ("predictions", "truncate", "pack", "replace"):
            check_choice(name, getattr(self, name), [True, False])
        check_choice("truncation_side", self.truncation_side, ["right", "left"])
        parse_tags(self.tag)

    def share(self, n_parts: int) -> range:
        """The parts that this shard does."""
        return share_of(self.shard, n_parts)

    @property
    def models(self) -> list[Any]:
        return as_list(self.model)

    @property
    def scored(self) -> list[str]:
        return list(dict.fromkeys(split_words(self.score or ())))

    @property
    def tables(self) -> tuple[str, ...]:
        asked = {"scores": self.scored, "predictions": self.predictions, "generations": self.generate}
        return tuple(name for name, wanted in asked.items() if wanted)


@dataclass(frozen=True, kw_only=True)
class IngestOptions(RunOptions):
    layers: Annotated[str | int | Iterable[int] | None, "Zero-based blocks, such as 0-4,7. All by default."] = None
    sites: Annotated[
        Words,
        "resid_pre, resid_mid, resid_post, attn_q, attn_k, attn_v, attn_heads, attn_out, mlp_hidden, mlp_out, "
        "final_norm, module paths, or none.",
    ] = "resid_post"
    tokens: Annotated[str | int | Iterable[int], "all, first, last, mean, max, last:K, or positions as in 0,-1."] = (
        "all"
    )
    role: Annotated[Words, "Choose tokens within each message of these roles, such as assistant."] = ()
    span: Annotated[str | None, "Choose tokens within each span: column=NAME, regex=PATTERN or chars=START,END."] = None
    skip_special: Annotated[bool, "Leave special tokens out of the rows, and out of pooling."] = False
    skip_unmatched: Annotated[bool, "Give no rows to a prompt that lacks the role or span, not an error."] = False
    measure: Annotated[
        Words, "A saved probe or vector, whose value for each row goes to the measures view: NAME, or NAME:layers=3."
    ] = ()
    encode: Annotated[
        Words, "A saved dictionary, or neurons:K, whose non-zeros go to the features view: NAME, or NAME:layers=3."
    ] = ()
    max_active: Annotated[int | None, MAX_ACTIVE_HELP] = None
    attention: Annotated[
        int | str | None, "Keep this many of each kept token's largest attention weights, or all, for every head."
    ] = None
    store_dtype: Annotated[str | Any, "What is stored: a float type, or int8. By default, as computed."] = None
    engine: Annotated[str, "What runs the model: torch or vllm."] = "torch"
    tensor_parallel: Annotated[int, "With vllm: how many devices share each copy of the model."] = 1
    dry_run: Annotated[bool, "Report rows, disk need and free space, and write nothing."] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("engine", self.engine, ["torch", "vllm"])
        check_count("tensor_parallel", self.tensor_parallel)
        if self.tensor_parallel != 1 and self.engine != "vllm":
            raise Error(
                f"{option('tensor_parallel')} needs {option('engine', 'vllm')}. For a copy on each GPU, list them: "
                f"{_two_gpus()}"
            )
        if not all(isinstance(name, str) for name in as_list(self.measure)):
            raise Error(f"measure cannot be {self.measure!r:.60}. Give the name of a saved probe or vector.")
        if not all(isinstance(name, str) for name in as_list(self.encode)):
            raise Error(f"encode cannot be {self.encode!r:.60}. Give the name of a saved dictionary, or neurons:64.")
        if self.max_active is not None:
            check_count("max_active", self.max_active)
        if self.attention is not None:
            self._check_attention()
        if not self.keeps_something:
            raise Error(
                "With no sites, this run would keep nothing. Give one of "
                f"{options('sites', 'encode', 'measure', 'attention', 'score', 'predictions', 'generate')}."
            )
        for name in ("skip_special", "skip_unmatched"):
            check_choice(name, getattr(self, name), [True, False])
        if not self.reads_rows and (self.role or self.span or self.skip_special):
            raise Error(
                f"{options('role', 'span', 'skip_special')} choose vectors, and this run keeps none. Leave them out."
            )
        if self.skip_unmatched and self.tables:
            raise Error(
                f"A skipped prompt would have no {self.tables[0]}. Make those in a run without "
                f"{option('skip_unmatched')}."
            )

    def _check_attention(self) -> None:
        if not re.fullmatch(r"all|[1-9]\d{0,8}", str(self.attention)):
            raise Error(f"attention cannot be {self.attention!r:.60}. Give the number of weights to keep, or all.")
        if TokenChoice.parse(self.tokens).pooling:
            raise Error(
                f"A pooled row is no token, so it has no attention. Change {option('tokens')}, or leave out "
                f"{option('attention')}."
            )

    @property
    def kept_sites(self) -> list[str]:
        sites = sorted(set(split_words(self.sites)))
        return [] if sites in (["none"], ["None"]) else sites

    @property
    def reads_rows(self) -> bool:
        return bool(self.kept_sites or self.measure or self.encode or self.attention)

    @property
    def keeps_something(self) -> bool:
        return self.reads_rows or bool(self.tables)


@dataclass(frozen=True)
class Sampling:
    """All that decides the replies of a model to some prompts."""

    n_samples: int
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int

    def seed_of(self, prompt_id: int, sample: int) -> int:
        """Each reply has its own, below 2 ** 63."""
        return xxhash.xxh3_64_intdigest(f"{self.seed}/{prompt_id}/{sample}".encode()) >> 1


@dataclass(frozen=True, kw_only=True)
class SampleOptions(IngestOptions):
    run: Annotated[str | None, _RUN_HELP.replace("base", "samples")] = None
    samples: Annotated[int, "How many replies each prompt gets."] = 4
    max_new_tokens: Annotated[int, "A reply ends at the model's end token, or after this many."] = 64
    temperature: Annotated[float, "What the logits are divided by. 0 takes the likeliest token."] = 1.0
    top_p: Annotated[float, "Draw among the fewest likeliest tokens that hold this much of the probability."] = 1.0
    seed: Annotated[int, "Decides each reply's random draws, together with its prompt's place and its own number."] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.generate:
            raise Error(f"{option('generate')} continues a prompt greedily. Here, give {option('max_new_tokens')}.")
        check_count("seed", self.seed, 0)
        for name, most in (("samples", _MOST_SAMPLES), ("max_new_tokens", _MOST_NEW_TOKENS)):
            check_count(name, getattr(self, name))
            if getattr(self, name) > most:
                raise Error(f"{name} cannot be {getattr(self, name):,}. Give at most {most:,}.")
        temperature = self.temperature
        if not isinstance(temperature, Real) or not (temperature == 0 or _LEAST_TEMPERATURE <= temperature < math.inf):
            raise Error(f"temperature cannot be {temperature!r}. Give 0, or a number from {_LEAST_TEMPERATURE:g} up.")
        if not isinstance(self.top_p, Real) or not 0 < self.top_p <= 1:
            raise Error(f"top_p cannot be {self.top_p!r}. Give a share above 0, and at most 1.")

    @property
    def keeps_something(self) -> bool:
        return True  # the replies, if nothing else

    @property
    def sampling(self) -> Sampling:
        counts = int(self.samples), int(self.max_new_tokens)
        return Sampling(*counts, float(self.temperature), float(self.top_p), int(self.seed))


@dataclass(frozen=True, kw_only=True)
class SweepOptions(RunOptions):
    run: Annotated[str | None, _RUN_HELP.replace("base", "sweep")] = None
    edit: Annotated[
        Words, "The edit to sweep, less its place, such as mean:from=base. Earlier ones hold throughout."
    ] = "zero"
    over: Annotated[str, "heads, neurons, features, layers, positions (layer x position), or scales."] = "heads"
    layers: Annotated[str | int | Iterable[int] | None, "The blocks to sweep, such as 0-4,7. All by default."] = None
    heads: Annotated[Words, "A set of heads to edit together, such as 9.6,9.9, in place of each head alone."] = ()
    scales: Annotated[str | Iterable[float], "The scales of a steering edit to try, such as -4,-2,2,4."] = ()
    method: Annotated[str, "exact: a pass for each edit. gradient: estimate them all from one backward pass."] = "exact"
    confirm: Annotated[int, "With gradient: run this many of the largest estimates exactly."] = 0
    to: Annotated[
        str | None, "Let each head's edit reach only the logits, or some heads' inputs: logits, or attn_q:9.6,9.9."
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("over", self.over, ["heads", "neurons", "features", "layers", "positions", "scales"])
        self._check_method()
        if self.over == "scales" and not self.scale_values:
            raise Error(f"A sweep over scales needs them. Add, for example: {option('scales', '-4,-2,2,4')}")
        if self.scale_values and (self.over not in ("heads", "scales") or self.heads):
            raise Error(f"{option('scales')} makes a sweep over scales. Leave out {options('over', 'heads')}.")
        if not as_list(self.edit):
            raise Error(f"There is no edit to sweep. Give one, such as: {option('edit', 'zero')}")
        if self.heads and (self.over != "heads" or self.layers is not None):
            raise Error(f"{option('heads')} names the whole sweep. Leave out {options('over', 'layers')}.")
        if numbers := [one for group in as_list(self.heads) for one in as_list(group) if not isinstance(one, str)]:
            raise Error(
                f"heads cannot hold {numbers[0]!r}: as numbers, 9.1 and 9.10 are one. Give text, such as '9.10'."
            )
        if self.predictions and "loss" in self.scored:
            raise Error(f"With {option('predictions')}, a sweep has its own score 'loss'. Rename that column.")
        if not self.scored and not self.predictions:
            raise Error(
                f"A sweep needs something to measure. Name columns of completions, as in "
                f"{option('score', 'answer,foil')}, or all tokens' loss with {option('predictions', True)}."
            )

    def _check_method(self) -> None:
        check_choice("method", self.method, ["exact", "gradient"])
        check_count("confirm", self.confirm, 0)
        if self.confirm and not self.is_estimated:
            raise Error(f"{option('confirm')} checks estimates. Add {option('method', 'gradient')}, or leave it out.")
        if self.confirm > MOST_EDITS:
            raise Error(f"confirm cannot be {self.confirm:,}. Give at most {MOST_EDITS:,}.")
        if self.generate and (self.is_estimated or self.to is not None):
            raise Error(f"Neither estimates nor paths give continuations. Leave out {option('generate')}.")
        if self.to is not None and self.is_estimated:
            raise Error(f"A path is run exactly. Leave out {option('to')} or {option('method')}.")
        if self.to is not None and (self.over != "heads" or self.scale_values):
            raise Error(f"A path starts at a head. Leave out {option('to')}, or sweep over heads.")

    @property
    def is_estimated(self) -> bool:
        return self.method == "gradient"

    @property
    def scale_values(self) -> list[float]:
        with suppress(ValueError):
            values = sorted({float(f"{float(word):.12g}") for word in split_words(as_list(self.scales))})
            if all(map(math.isfinite, values)) and len(values) <= _MOST_SCALES:
                return values
        raise Error(f"scales cannot be {self.scales!r:.60}. Give up to {_MOST_SCALES:,} numbers, such as -4,-2,2,4.")


@dataclass(frozen=True, kw_only=True)
class DeriveOptions:
    replace: Annotated[bool, _REPLACE_HELP] = False
    store_dtype: Annotated[str | Any, "A float type, or int8. By default, float32."] = None

    def __post_init__(self) -> None:
        check_choice("replace", self.replace, [True, False])
        if self.store_dtype is not None:
            object.__setattr__(self, "store_dtype", dtype_name("store_dtype", self.store_dtype))


@dataclass(frozen=True, kw_only=True)
class ImportOptions(DeriveOptions):
    run: Annotated[str, "The run's name."]
    rows_of: Annotated[str | None, "A run whose rows these stand for, and whose text and labels they keep."] = None
    site: Annotated[str, "Where in the model the vectors were read."] = "resid_post"
    layer: Annotated[int, "The zero-based block that they were read from."] = 0
    checkpoint: Annotated[str, "The name of the model that they came from."] = "imported"
    tensor: Annotated[str | None, "Which tensor of a safetensors file, if it holds several."] = None
    store_dtype: Annotated[str | Any, "A float type, or int8. By default, as given, and float64 as float32."] = None
    encoding: Annotated[str, ENCODING_HELP] = "utf-8"
    column_names: Annotated[Words | None, COLUMN_NAMES_HELP] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_run_name(self.run)
        if not SITE_NAME.fullmatch(str(self.site)):
            raise Error(f"A site cannot be named {self.site!r}. Use letters, digits, _ and dots.")
        object.__setattr__(self, "checkpoint", str(self.checkpoint))


def _template_variables(given: Any) -> str | None:
    """As JSON, from a mapping or from JSON."""
    if given is None:
        return None
    try:
        variables = json.loads(given) if isinstance(given, str) else given
        spelt = json.dumps(dict(variables)) if isinstance(variables, Mapping) else None
    except (ValueError, TypeError, RecursionError):
        spelt = None
    if spelt is None:
        example = '{"enable_thinking": false}'
        raise Error(f"chat_template_kwargs cannot be {given!r:.60}. Give names and JSON values, such as {example}.")
    taken = next((name for name in variables if name in _NO_VARIABLES), None)
    if taken:
        raise Error(f"chat_template_kwargs cannot set {taken!r}: actdb decides that. Leave it out.")
    return spelt if variables else None


def _two_gpus() -> str:
    return option("device", "cuda:0,cuda:1")
