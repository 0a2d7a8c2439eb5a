"""The CPU's shortcuts for linear layers, against the layers themselves."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.pytorch_utils import Conv1D

from actdb.ingest.engines import products
from tests.support.models import assert_rows

LAYERS = [torch.nn.Linear, lambda a, b: torch.nn.Linear(a, b, bias=False), lambda a, b: Conv1D(b, a)]


@pytest.mark.parametrize(("onednn", "room"), [(False, 0), (True, 0), (True, 1 << 30)])
@given(
    build=st.sampled_from(LAYERS),
    width=st.integers(1, 130),
    n_rows=st.integers(1, 200),
    n_distinct=st.integers(1, 400),
    strided=st.booleans(),
)
@torch.inference_mode()
def test_products_equal_the_layer_s_own(onednn, room, build, width, n_rows, n_distinct, strided):
    torch.manual_seed(0)
    layer, x = build(width, 37), torch.randn(n_distinct, width)[torch.randint(n_distinct, (2, n_rows))]
    x = x.permute(2, 0, 1).contiguous().permute(1, 2, 0) if strided and not isinstance(layer, Conv1D) else x
    with (
        mock.patch.object(products.onednn, "PAYS", onednn and products.onednn.PAYS),
        mock.patch.object(products, "_MOST_PACKED_BYTES", room),
    ):
        found = products.products([layer])[layer](x)
    assert found.shape == (2, n_rows, 37)
    assert_rows(found.flatten(0, 1).numpy(), layer(x).flatten(0, 1).numpy(), 1e-5)


@pytest.mark.parametrize(("last", "n_multiplied"), [(1.0, 1), (1.5, 100)])
@torch.inference_mode()
def test_only_rows_that_are_equal_throughout_are_multiplied_once(last, n_multiplied):
    layer, x = torch.nn.Linear(200, 8), torch.ones(100, 200)
    x[50, -1] = last
    product = products.products([layer])[layer]
    with mock.patch.object(product, "_multiply", wraps=product._multiply) as multiply:
        assert_rows(product(x).numpy(), layer(x).numpy(), 1e-5)
    assert len(multiply.call_args.args[0]) == n_multiplied
