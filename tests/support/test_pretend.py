"""The pretend GPU catches each fault that it is there to catch, and lets correct code through."""

import copy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.support.pretend import pretend_gpu

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the pretend GPU is for machines without one")


@pytest.fixture
def gpu():
    with pretend_gpu() as gpu:
        yield gpu


@pytest.fixture
def t(gpu):
    """Tensors of each kind."""
    x, index = torch.arange(4.0, device="cuda"), torch.arange(4, device="cuda")
    return SimpleNamespace(x=x, index=index, mask=x > 1, host=torch.ones(4), pinned=torch.ones(4, pin_memory=True))


def reasons(gpu):
    return [place.split(" ", 1)[1] for place in gpu.waits.elements()]


REFUSED = [
    "x + host",
    "x[1:].clone().double() @ host[1:].double()",
    "torch.cat([x, host])",
    "x.index_select(0, torch.arange(2))",
    "torch.where(mask, x, other=host)",
    "torch.add(x, x, out=host)",
    "torch.zeros(()).add_(x.sum())",
    "host[index]",
    "x[index] = host",
    "x.numpy()",
    "np.asarray(x)",
    "x * np.ones(4)",
    "np.ones(4) - x",
    "x.pin_memory()",
    "host.record_stream(torch.cuda.current_stream())",
    "host.to('cuda:1')",
    "torch.nn.Linear(4, 1)(x)",
    "torch.nn.Linear(4, 1).to('cuda')(host)",
    "torch.mm(x[None].half(), x[:, None].bfloat16(), out_dtype=torch.float32)",
    "torch.mm(host[None].half(), host[:, None].half(), out_dtype=torch.float32)",
    "torch.ops.aten._flash_attention_forward(x, x, x, index.int(), index.int(), 2, 2, 0.0, True, False)",
]


@pytest.mark.parametrize("code", REFUSED)
def test_what_cuda_refuses(t, code):
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)cuda|cpu|out_dtype|fp16|ndarray"):
        exec(code, {"torch": torch, "np": np}, vars(t))


WAITS = {
    "x[0].item()": ["item"],
    "x.tolist()": ["tolist"],
    "bool(mask.any())": ["bool"],
    "float(x.sum())": ["float"],
    "mask.nonzero()": ["nonzero"],
    "torch.where(mask)": ["where"],
    "x.unique()": ["unique"],
    "torch.equal(x, x)": ["equal"],
    "x.repeat_interleave(index)": ["repeat_interleave"],
    "x[mask]": ["mask index"],
    "x[mask] = x[:2] + 1": ["mask index"],
    "x[index] = 0": ["copy to device"],
    "x[index[1] :]": ["item"],
    "x[[0, 1]]": ["host index"],
    "x[np.arange(2)]": ["host index"],
    "x[None][:, torch.arange(2)]": ["host index"],
    "x.cpu()": ["copy to host"],
    "host[:] = x": ["copy to host"],
    "torch.tensor([x[0], x[1]])": ["copy to host"],
    "host.copy_(x, non_blocking=True)": ["unpinned copy to host"],
    "pinned.cuda()": ["copy to device"],
    "host.to(x)": ["copy to device"],
    "x[:] = host": ["copy to device"],
    "x.new_tensor([1])": ["copy to device"],
    "torch.as_tensor(np.ones(2), device='cuda')": ["copy to device"],
    "host.to('cuda', non_blocking=True)": ["unpinned copy to device"],
    "pinned.double().to('cuda', non_blocking=True)": ["unpinned copy to device"],
    "torch.cuda.synchronize()": ["synchronize"],
    "torch.cuda.Stream().synchronize()": ["stream"],
    "torch.cuda.current_stream().record_event().synchronize()": ["event"],
    "x[index] * torch.tensor(2.0) + x[1] + x[1:2]": [],
    "x[mask] = 0": [],
    "x[:2] = 0": [],
    "torch.where(mask, x, 0).repeat_interleave(2)": [],
    "torch.as_tensor(x, device='cuda').to('cuda:0', torch.half)": [],
    "host.pin_memory().to('cuda', non_blocking=True)": [],
    "torch.from_numpy(pinned.numpy()[1:]).to('cuda', non_blocking=True)": [],
    "pinned[:2].copy_(x[:2], non_blocking=True)": [],
    "host.sum().item(), host[[0]], host.numpy()": [],
}


@pytest.mark.parametrize("code", WAITS)
def test_waits(gpu, t, code):
    exec(code, {"torch": torch, "np": np}, vars(t))
    assert reasons(gpu) == WAITS[code]


def test_a_wait_is_counted_at_the_line_outside_torch(gpu, t):
    for _ in range(3):
        t.x.unique()
    line = test_a_wait_is_counted_at_the_line_outside_torch.__code__.co_firstlineno + 2
    assert gpu.waits == {f"support/test_pretend.py:{line} unique": 3}


def test_a_move_is_a_copy(gpu):
    values = np.ones(3)
    host = torch.from_numpy(values)
    for moved in (host.to("cuda"), torch.as_tensor(values, device="cuda")):
        assert moved.zero_().device == torch.device("cuda:0")
        assert not moved.cpu().is_cuda
    assert values.all()
    assert not host.is_cuda
    assert gpu.bytes_sent == 2 * values.nbytes


def test_a_download_arrives_with_the_wait_for_it(t):
    first = t.x.to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    t.pinned.copy_(t.x, non_blocking=True)
    assert first.isnan().all()
    event.synchronize()
    assert first.tolist() == [0, 1, 2, 3]
    assert t.pinned.isnan().all()
    torch.cuda.synchronize()
    assert t.pinned.equal(first)


def test_a_buffer_reused_too_early(t):
    t.x.copy_(t.pinned, non_blocking=True)
    torch.cuda.synchronize()
    t.pinned.numpy()[:] = 2
    t.x.copy_(t.pinned, non_blocking=True)
    t.pinned.numpy()[:] = 3
    with pytest.raises(RuntimeError, match="overwritten"):
        torch.cuda.synchronize()


def test_a_product_of_16_bit_factors_in_float32(gpu):
    ones = torch.ones(1, 257, dtype=torch.bfloat16, device="cuda")
    product = torch.mm(ones, ones.T, out_dtype=torch.float32)
    assert (product.is_cuda, product.item()) == (True, 257)  # bfloat16 has no 257


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}, {"foreach": False}])
def test_training_stays_on_the_device(gpu, options):
    models = {"cpu": torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))}
    models["cuda"] = copy.deepcopy(models["cpu"]).to("cuda")
    gpu.waits.clear()
    for device, model in models.items():
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, **options)
        model(torch.eye(4, device=device))[:, 0].sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert not gpu.waits
    weight = models["cuda"][0].weight
    assert all(tensor.is_cuda for tensor in (weight, weight.grad, optimizer.state[weight]["exp_avg"]))
    assert copy.deepcopy(models["cuda"])[0].weight.is_cuda
    torch.testing.assert_close(weight.cpu(), models["cpu"][0].weight)


def test_other_modes_inside(t):
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return 2 * result if func is torch.add and result.is_cuda else result

    with Doubling():
        assert torch.add(t.x, 1).tolist() == [2, 4, 6, 8]
        with pytest.raises(RuntimeError, match="same device"):
            torch.add(t.x, t.host)
    with torch.device("cuda"):
        assert (torch.ones(1).is_cuda, torch.ones(1, device="cpu").is_cuda) == (True, False)
    with torch.device("meta"):
        assert torch.tensor([1]).is_meta


def test_threads(gpu, t):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: t.host.to("cuda")).result().is_cuda
        with pytest.raises(RuntimeError, match="same device"):
            pool.submit(lambda: t.x + t.host).result()
    assert reasons(gpu) == ["copy to device"]


def test_nothing_is_left_behind():
    with ThreadPoolExecutor(1) as pool:
        with pretend_gpu():
            x = pool.submit(lambda: torch.ones(1, device="cuda")).result()
        assert not torch.cuda.is_available()
        assert not x.is_cuda
        assert not pool.submit(lambda: x.is_cuda).result()
