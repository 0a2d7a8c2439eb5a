"""The sequences that a GPU's flash kernel is given, checked on a CPU with a plain loop in the kernel's place."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from actdb.ingest.engines.hf.forward.schedule import Sequences, packed
from tests.support.models import assert_rows
from tests.support.pretend import plain_kernel

over_trees = pytest.mark.parametrize(
    ("batch_tokens", "n_shared", "n_kv_heads"),
    [(size, *shape) for size in (1, 7, 200, 5000) for shape in ((0, 4), (3, 2), (300, 1))],
)


def assert_each_prompt_s_own_attention(batch_tokens, n_shared, n_kv_heads, device, dtype, tolerance):
    random = np.random.default_rng(0)
    prompts = [np.append(np.zeros(n_shared, int), random.integers(3, size=random.integers(1, 9))) for _ in range(80)]
    prompts.append(random.integers(3, size=400))
    ids, bounds = np.concatenate(prompts), np.cumsum([0, *map(len, prompts)])
    schedule = packed(
        Sequences(ids, ids, bounds[:-1], bounds[1:], bounds[1:]), batch_tokens, torch.device(device), flash=True
    )
    torch.manual_seed(0)
    given = [torch.randn(1, n, schedule.n_nodes, 64).to(device, dtype) for n in (4, n_kv_heads, n_kv_heads)]
    found = torch.cat([b.pack.attend(*(x[:, :, b.nodes] for x in given), 0.3)[0] for b in schedule.batches]).cpu()
    for nodes in np.split(schedule.node_of_token, bounds[1:-1]):
        own = (x[:, :, nodes].cpu().double() for x in given)
        expected = scaled_dot_product_attention(*own, is_causal=True, scale=0.3, enable_gqa=True)[0].transpose(0, 1)
        assert_rows(found[nodes].flatten(1).numpy(), expected.flatten(1).numpy(), tolerance)


@over_trees
def test_branches_give_each_prompt_s_own_attention(batch_tokens, n_shared, n_kv_heads):
    with (
        mock.patch("actdb.ingest.engines.hf.forward.attention.has_kernel", return_value=True),
        mock.patch.object(torch.ops.aten, "_flash_attention_forward", side_effect=plain_kernel) as kernel,
    ):
        assert_each_prompt_s_own_attention(batch_tokens, n_shared, n_kv_heads, "cpu", torch.float32, 1e-5)
    assert kernel.called
