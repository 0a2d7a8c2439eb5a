"""What a model must allow for prompts that come with `token_type_ids`."""

import inspect
from typing import Any

import numpy as np

from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.ingest.engines.encode import BadValue
from actdb.ingest.engines.interface import Setup
from actdb.ingest.plans.work import Work


def count_token_types(model: Any, setup: Setup) -> float:
    """How many types the model knows. Refuses a run that cannot use any but 0."""
    name, config = setup.model_name, model.config.get_text_config()
    remedy = "Leave token_type_ids out of the prompts"
    if "token_type_ids" not in inspect.signature(model.forward).parameters:
        raise Error(f"The prompts have token_type_ids, and {name} takes none. {remedy}.")
    if setup.options.scored or setup.options.generate:
        raise Error(
            f"The prompts have token_type_ids, which do not say what type the tokens after them have. {remedy}, or "
            f"leave out {option('score')} and {option('generate')}."
        )
    # GPT-2 and its like look a type up among the tokens. DeBERTa may have no types, and then ignores them.
    n_types: float = getattr(config, "type_vocab_size", config.vocab_size) or np.inf
    if n_types == 1:
        raise Error(f"The prompts have token_type_ids other than 0, and {name} knows only that type. {remedy}.")
    return n_types


def check_token_types(work: Work, n_types: float, model_name: str) -> None:
    if work.token_types is None:
        return
    unknown = np.flatnonzero((work.token_types < 0) | (work.token_types >= n_types))
    if len(unknown):
        prompt = work.prompt_ids[work.bounds.searchsorted(unknown[0], "right") - 1]
        raise BadValue(
            f"Prompt {prompt} has {work.token_types[unknown[0]]} among its token_type_ids, and {model_name} knows "
            f"the types from 0 to {n_types - 1}. Tokenise it with that model's tokenizer."
        )
