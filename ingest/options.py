"""The options of an ingest and an import, declared once for Python and the command line."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from actdb.store.encodings import DISK_TYPES
from actdb.store.errors import Error, check_choice, check_count
from actdb.store.records import SITE_NAME
from actdb.store.runs import check_run_name


@dataclass(frozen=True, kw_only=True)
class IngestOptions:
    model: Annotated[str | os.PathLike[str], "A Hugging Face name (NAME or NAME@REVISION) or a folder."]
    run: Annotated[str, "The run's name."] = "base"
    layers: Annotated[str | int | Iterable[int] | None, "Zero-based blocks, such as 0-4,7. All by default."] = None
    sites: Annotated[
        str | Iterable[str],
        "resid_pre, resid_post, attn_out, mlp_out, attn_heads, mlp_hidden, final_norm, or module paths.",
    ] = "resid_post"
    tokens: Annotated[str | int | Iterable[int], "all, last, mean, max, last:K, or positions such as 0,-1."] = "all"
    text_column: Annotated[str, "The column that holds the prompts."] = "text"
    tokenizer: Annotated[str | os.PathLike[str] | None, "A name or folder, if the model has no tokenizer."] = None
    max_tokens: Annotated[int | None, "The longest prompt allowed. By default, the model's context."] = None
    truncate: Annotated[bool, "Keep the start of a longer prompt, rather than refuse it."] = False
    device: Annotated[str, "auto (CUDA, else CPU), cpu, cuda or cuda:N."] = "auto"
    dtype: Annotated[str | None, "What the model computes in: float32, float16 or bfloat16."] = None
    store_dtype: Annotated[str | None, "What is stored. By default, the values as computed."] = None
    engine: Annotated[str, "What runs the model."] = "torch"
    pack: Annotated[bool, "Compute shared prefixes once, without padding. Off: plain padded batches."] = True
    batch_tokens: Annotated[int | None, "Tokens in one forward pass. Halved when memory runs out."] = None
    part_tokens: Annotated[int | None, "Tokens between commits: the most work that a crash loses."] = None
    dry_run: Annotated[bool, "Report rows, disk need and free space, and write nothing."] = False
    progress: Annotated[bool, "Show progress on stderr."] = True

    def __post_init__(self) -> None:
        check_run_name(self.run)
        if not isinstance(self.model, str | os.PathLike):
            raise Error(f"model cannot be a {type(self.model).__name__}. Give a hub name or a saved model's folder.")
        for name in ("layers", "sites", "tokens"):
            if isinstance(getattr(self, name), Iterator):
                object.__setattr__(self, name, list(getattr(self, name)))
        check_choice("engine", self.engine, ["torch"])
        for name in ("dtype", "store_dtype"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, dtype_name(name, getattr(self, name)))
        for name in ("max_tokens", "batch_tokens", "part_tokens"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    run: Annotated[str, "The run's name."]
    site: Annotated[str, "Where in the model the vectors were read."] = "resid_post"
    layer: Annotated[int, "The zero-based block that they were read from."] = 0
    checkpoint: Annotated[str, "The name of the model that they came from."] = "imported"
    tensor: Annotated[str | None, "Which tensor of a safetensors file, if it holds several."] = None
    store_dtype: Annotated[str | None, "What is stored. By default, the values as given, float64 as float32."] = None

    def __post_init__(self) -> None:
        check_run_name(self.run)
        if not SITE_NAME.fullmatch(str(self.site)):
            raise Error(f"A site cannot be named {self.site!r}. Use letters, digits, _ and dots.")
        object.__setattr__(self, "checkpoint", str(self.checkpoint))
        if self.store_dtype is not None:
            object.__setattr__(self, "store_dtype", dtype_name("store_dtype", self.store_dtype))


def dtype_name(option: str, value: object) -> str:
    name = str(value).removeprefix("torch.")
    check_choice(option, name, DISK_TYPES)
    return name


@dataclass(frozen=True)
class TokenChoice:
    """Which rows a prompt gives."""

    kind: Literal["all", "last", "mean", "max", "positions"]
    count: int = 1
    positions: tuple[int, ...] = ()

    @classmethod
    def parse(cls, value: str | int | Iterable[int]) -> Self:
        words = split_words(value)
        text = ",".join(words)
        for kind in ("all", "last", "mean", "max"):
            if text == kind:
                return cls(kind)
        if match := re.fullmatch(r"last:([1-9]\d{0,8})", text):
            return cls("last", int(match[1]))
        if words and all(re.fullmatch(r"-?\d{1,9}", word) for word in words):
            return cls("positions", positions=tuple(sorted({int(word) for word in words})))
        raise Error(f"tokens cannot be {value!r}. Give all, last, mean, max, last:K, or positions such as 0,-1.")

    @property
    def pooling(self) -> str | None:
        return self.kind if self.kind in ("mean", "max") else None

    def __str__(self) -> str:
        return ",".join(map(str, self.positions)) or (f"last:{self.count}" if self.count > 1 else self.kind)


def parse_indices(value: object, count: int, noun: str = "layer") -> list[int]:
    """Read `0-4,7`, a list or a number as sorted indices below `count`. Negative ones count from the end."""
    if value is None or split_words(value) == ["all"]:
        return list(range(count))
    chosen: set[int] = set()
    for word in split_words(value) or [""]:
        match = re.fullmatch(r"(-?\d{1,9})(?:-(\d{1,9}))?", word)
        if not match or (match[2] and not 0 <= int(match[1]) <= int(match[2])):
            raise Error(f"{word!r} names no {noun}. Give numbers or ranges, such as 0-4,7.")
        first, last = int(match[1]), int(match[2] or match[1])
        if not -count <= last < count:
            raise Error(f"There is no {noun} {last}: this model has {noun}s 0-{count - 1}.")
        chosen.update(index % count for index in range(first, last + 1))
    return sorted(chosen)


def split_words(value: object) -> list[str]:
    """The items of a list, or of its comma-separated spelling."""
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return [word.strip() for item in items for word in str(item).split(",") if word.strip()]
