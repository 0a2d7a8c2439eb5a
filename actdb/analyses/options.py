"""The options of each analysis, declared once for Python and the command line."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

from actdb._util.errors import Error, check_choice, check_count
from actdb._util.spelling import option
from actdb.ingest.parsing import Words, split_words
from actdb.probes.options import as_names
from actdb.query.compare.options import CompareOptions
from actdb.store.format.attention import HEAD_SCORES

ModelOption = Annotated[str | os.PathLike[str] | Any, "The run's model. By default, where the run was made from."]


@dataclass(frozen=True, kw_only=True)
class AnalysisOptions:
    by: Annotated[str | Iterable[str], "Columns or SQL expressions to group by, beside run, site and layer."] = ()
    device: Annotated[str, "auto (CUDA, else CPU), cpu, cuda or cuda:N."] = "auto"

    def __post_init__(self) -> None:
        object.__setattr__(self, "by", tuple(n for n in as_names(self.by) if n not in ("run", "site", "layer")))


@dataclass(frozen=True, kw_only=True)
class DimensionOptions(AnalysisOptions):
    limit: Annotated[int, "How many rows of each group to draw."] = 5_000
    fraction: Annotated[float, "The share of the smallest distance ratios that is fitted."] = 0.9
    seed: Annotated[int, "Decides which rows are drawn."] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("limit", self.limit, 10)
        check_count("seed", self.seed, 0)
        if not isinstance(self.fraction, float) or not 0 < self.fraction < 1:
            raise Error(f"fraction cannot be {self.fraction!r}. Give a number between 0 and 1, such as 0.9.")


@dataclass(frozen=True, kw_only=True)
class TokenOptions(AnalysisOptions):
    name: Annotated[str | None, "The name in the measures view. By default, that of the analysis."] = None
    save: Annotated[bool, "Keep each token's value in the measures view, in place of any of that name."] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("save", self.save, [True, False])
        if not isinstance(self.name, str | None):
            raise Error(f"name cannot be {self.name!r}. Give text.")


@dataclass(frozen=True, kw_only=True)
class AnswerOptions(AnalysisOptions):
    model: ModelOption = None
    tokenizer: Annotated[str | os.PathLike[str] | Any, "A name or folder, if the model has no tokenizer."] = None
    score: Annotated[Words, "A column of answers, or two whose difference counts, such as answer,foil."] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "score", tuple(dict.fromkeys(split_words(self.score or ()))))
        if len(list(self.score)) > 2:
            raise Error(f"score cannot be {self.score!r:.60}. Give one column, or two for their difference.")


@dataclass(frozen=True, kw_only=True)
class DirectOptions(AnswerOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.score:
            raise Error(f"Direct effects are on an answer. Name its column, as in: {option('score', 'answer,foil')}")


@dataclass(frozen=True, kw_only=True)
class LensOptions(AnswerOptions, TokenOptions):
    norm: Annotated[bool, "Apply the final norm before the head."] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("norm", self.norm, [True, False])


@dataclass(frozen=True, kw_only=True)
class ContextOptions(TokenOptions):
    model: ModelOption = None
    held_out: Annotated[int, "One prompt in this many is scored, and the others train the decoder."] = 5
    epochs: Annotated[int, "Passes over the training tokens."] = 1
    rate: Annotated[float, "AdamW's first rate, which falls to zero."] = 3e-4
    batch_size: Annotated[int, "Tokens in a step."] = 64
    seed: Annotated[int, "Decides the split, the decoder's start and the order."] = 0
    progress: Annotated[bool, "Show progress on stderr."] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, least in {"held_out": 2, "epochs": 1, "batch_size": 1, "seed": 0}.items():
            check_count(name, getattr(self, name), least)
        if not isinstance(self.rate, float) or not 0 < self.rate < 1:
            raise Error(f"rate cannot be {self.rate!r}. Give a small number, such as 3e-4.")


@dataclass(frozen=True, kw_only=True)
class HeadOptions:
    """How to find and run the heads of runs' models."""

    model: Annotated[
        str | os.PathLike[str] | Iterable[Any] | Any, "Where else to look for a run's head: a name or a folder."
    ] = None
    tokenizer: Annotated[str | os.PathLike[str] | Any, "A name or folder, if the model has no tokenizer."] = None
    device: Annotated[str, "Where the head runs: auto (CUDA, else CPU), cpu, cuda or cuda:N."] = "auto"


@dataclass(frozen=True, kw_only=True)
class TopTokenOptions(HeadOptions):
    run: Annotated[str, "The run whose model's head reads the vector."] = "base"
    k: Annotated[int, "How many tokens to list."] = 10
    norm: Annotated[bool, "Apply the final norm before the head."] = True

    def __post_init__(self) -> None:
        check_count("k", self.k)
        check_choice("norm", self.norm, [True, False])


@dataclass(frozen=True, kw_only=True)
class CompareWithHeadsOptions(HeadOptions, CompareOptions):
    pass


ANALYSES: dict[str, tuple[type[AnalysisOptions], str]] = {
    "linearity": (AnalysisOptions, "How well one linear map turns the layer before into each layer."),
    "nonlinearity": (TokenOptions, "What that map misses, for each token."),
    "anisotropy": (AnalysisOptions, "The first principal component's share of the variance."),
    "dimension": (DimensionOptions, "The intrinsic dimension, from each row's two nearest neighbours."),
    "lens": (LensOptions, "What the model's head predicts from each row, and the loss of the next token or an answer."),
    "direct": (DirectOptions, "Each head's and each MLP's direct share of an answer's logit."),
    "attention": (AnalysisOptions, "Each head's weight on the previous, first, duplicate and induction tokens."),
    "contextualization": (ContextOptions, "How well a trained decoder recovers the text so far from one token's rows."),
}
# The columns that hold an analysis's scores, where that is not just the one of its own name.
SCORE_COLUMNS = {
    "linearity": ["linearity", "update_linearity"],
    "lens": ["lens_loss", "lens_accuracy", "lens_difference"],
    "direct": ["head", "value", "value_low", "value_high", "logit"],
    "attention": ["head", *HEAD_SCORES],
    "contextualization": ["contextualization", "contextualization_per_token"],
}
