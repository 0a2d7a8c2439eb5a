"""It joins texts into windows and drops which text a token came from: no labels, centroids or rows to check."""

import datasets
import numpy as np
import pandas as pd
import torch
import transformers
from sae_lens import CacheActivationsRunner, CacheActivationsRunnerConfig

from benchmarks.jobs import LAYER, MODEL, WIDTH


def topics(path):
    table, tokenizer = pd.read_csv(path), transformers.AutoTokenizer.from_pretrained(MODEL)
    n_tokens, name = sum(map(len, tokenizer(list(table.text))["input_ids"])), f"blocks.{LAYER}.hook_resid_post"
    config = CacheActivationsRunnerConfig(path, MODEL, 16, name, WIDTH, n_tokens, 128, shuffle=False, device="cpu")
    config.new_cached_activations_path, config.model_from_pretrained_kwargs = "cache", {"dtype": torch.float32}
    config.buffer_size_gb = 0.005  # it fills whole buffers, and goes round the texts again to do so
    cache = CacheActivationsRunner(config, datasets.Dataset.from_pandas(table)).run().with_format("torch")[:]
    scores = cache[name].flatten(0, 1) @ torch.from_numpy(np.load("direction.npy"))
    return tokenizer.batch_decode(cache["token_ids"].flatten()[scores.topk(20).indices, None]), None
