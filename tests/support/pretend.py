"""A pretend cuda:0 on a CPU build of torch, so that the CUDA paths can be tested on any machine.

    with pretend_gpu() as gpu:
        db.ingest(texts, model)
    gpu.waits  # Counter({"engines/encode.py:21 bool": 3, ...}): where the host would wait for the device

The values are real and are computed at once by the CPU. Being "on the device" is a tag on a tensor's storage, so views
share it. A TorchFunctionMode sees every torch call, refuses what CUDA refuses, and tags the results.

It cannot see speed, CUDA's own kernels and rounding, autocast, the order between two streams, a shortage of memory,
what a backward pass does inside, other processes, or threads that were started before it.
"""

import contextlib
import sys
import threading
import weakref
from collections import Counter
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_TORCH_FOLDER = str(Path(torch.__file__).parent)
_HALF_TYPES = (torch.float16, torch.bfloat16)
_PROPERTIES = {"device": GPU, "is_cuda": True, "is_cpu": False}
# The host needs these calls' results: as Python values, to know a result's shape, or to check for failure.
_WAITING = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "__repr__", "__format__"),
    *("equal", "allclose", "is_nonzero", "nonzero", "argwhere", "masked_select", "unique", "unique_consecutive"),
    *("bincount", "linalg_cholesky", "linalg_eigh", "linalg_eigvalsh", "linalg_svd", "linalg_svdvals", "linalg_inv"),
    *("linalg_solve", "linalg_lstsq", "linalg_pinv"),
}
# These take tensors from anywhere, and make none.
_UNCHECKED = {"__set__", "_has_compatible_shallow_copy_type", "_parse_to", "is_set_to", "is_same_size"}
# These read only the shape of their second tensor.
_SHAPED_LIKE = {"view_as", "reshape_as", "expand_as"}
_FROM_VALUES = {"tensor", "as_tensor", "asarray", "new_tensor"}


def on_device(tensor):
    try:
        return getattr(tensor.untyped_storage(), "on_pretend_gpu", False)
    except (NotImplementedError, RuntimeError):  # sparse, oneDNN and vmap's tensors have no storage
        return False


def _tagged(result):
    for tensor in _tensors_in(result):
        with contextlib.suppress(NotImplementedError):
            tensor.untyped_storage().on_pretend_gpu = True
    return result


def _tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return []


def _bytes_of(tensor):
    """A copy. Through NumPy, which any thread may use, in or out of inference mode."""
    return _as_integers(tensor).copy()


def _as_integers(tensor):
    """The tensor's own memory."""
    kind = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    return tensor.detach().view(kind).numpy()


def _mixed(name):
    return RuntimeError(f"{name}: Expected all tensors to be on the same device, but found cuda:0 and cpu!")


class Gpu:
    """What the device has been through, and the copies that are still on their way."""

    def __init__(self):
        self.waits = Counter()  # by "folder/file.py:line reason"
        self.n_calls = 0  # torch calls on device tensors, views among them: a stand-in for kernel launches
        self.bytes_sent = 0  # from the host
        self.free_bytes = 8 << 30  # what mem_get_info says
        self.is_on = True
        self._lock = threading.RLock()
        self._pinned = weakref.WeakValueDictionary()  # storages, by address
        self._copies = []  # for each non-blocking copy so far, what finishes it
        self._n_finished = 0

    @property
    def n_copies(self):
        return len(self._copies)

    def wait(self, reason, n_copies=None):
        """Count a wait at the caller's line. It finishes every copy so far, or the first `n_copies`."""
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith((_TORCH_FOLDER, __file__)):
            frame = frame.f_back
        file = "/".join(Path(frame.f_code.co_filename).parts[-2:])
        with self._lock:
            self.waits[f"{file}:{frame.f_lineno} {reason}"] += 1
        self.finish(n_copies)

    def finish(self, n_copies=None):
        with self._lock:
            while self._n_finished < (self.n_copies if n_copies is None else n_copies):
                finish, self._copies[self._n_finished] = self._copies[self._n_finished], None
                self._n_finished += 1
                finish()

    def pin(self, tensor):
        storage = tensor.untyped_storage()
        with self._lock:
            self._pinned[storage.data_ptr()] = storage
        return tensor

    def is_pinned(self, tensor):
        """By address, as CUDA tells, so that it holds after a trip through NumPy."""
        with self._lock:
            return any(0 <= tensor.data_ptr() - start < storage.nbytes() for start, storage in self._pinned.items())

    def copied(self, source, target, non_blocking):
        """Account for a copy that the CPU has just made."""
        if on_device(source) == on_device(target) or not target.numel():
            return
        host, direction = (source, "to device") if on_device(target) else (target, "to host")
        if host is source:
            self.bytes_sent += source.nbytes
        if not non_blocking:
            self.wait(f"copy {direction}")
        elif not self.is_pinned(host):
            self.wait(f"unpinned copy {direction}")
        else:
            finish = _upload(host) if host is source else _download(host)
            with self._lock:
                self._copies.append(finish)


def _upload(source):
    """The device may read a pinned source at any time until the next wait, so it must not change."""
    memory, sent = _as_integers(source), _bytes_of(source)

    def finish():
        if not np.array_equal(memory, sent):
            raise RuntimeError("Pinned memory was overwritten while a copy to cuda:0 could still be reading it.")

    return finish


def _download(target):
    """Until the next wait the target holds rubbish: all bits set, which is NaN or -1."""
    memory, received = _as_integers(target), _bytes_of(target)
    memory[...] = -1
    return lambda: np.copyto(memory, received)


class _Mode(TorchFunctionMode):
    """Torch turns a mode off while it runs, so the calls made below are the CPU's own."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if not self.gpu.is_on or name in _UNCHECKED:
            return func(*args, **kwargs)
        if name == "__get__":
            return self._property(func, args[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(args[0], *_destination(name, args, kwargs))
        if name == "copy_":
            return self._copy(*args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            return self._index(func, *args)
        if name in ("pin_memory", "is_pinned", "get_device"):
            return getattr(self, f"_{name}")(args[0])
        if kwargs.pop("pin_memory", False):
            return self.gpu.pin(func(*args, **kwargs))
        if device := _device_asked_for(func, name, args, kwargs):
            return self._create(func, name, device, args, kwargs)
        given = _tensors_in(args[:1] if name in _SHAPED_LIKE else [args, list(kwargs.values())])
        if not any(map(on_device, given)):
            return func(*args, **kwargs)
        return self._compute(func, name, given, args, kwargs)

    def _property(self, getter, tensor):
        if not on_device(tensor):
            return getter(tensor)
        name = getattr(getter.__self__, "__name__", "")
        # Tagging covers .grad, which a backward pass makes out of this mode's sight.
        return _PROPERTIES[name] if name in _PROPERTIES else _tagged(getter(tensor))

    def _pin_memory(self, tensor):
        if on_device(tensor):
            raise RuntimeError("cannot pin a cuda:0 tensor: only dense CPU tensors can be pinned")
        return tensor if self.gpu.is_pinned(tensor) else self.gpu.pin(tensor.clone())

    def _is_pinned(self, tensor):
        return self.gpu.is_pinned(tensor)

    def _get_device(self, tensor):
        return 0 if on_device(tensor) else -1

    def _move(self, tensor, device, dtype, non_blocking, options):
        to_device = on_device(tensor) if device is None else _is_gpu(device)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype, **options)
        crosses = to_device != on_device(tensor)
        options["copy"] = crosses or options.get("copy", False)
        result = tensor.to(CPU if crosses else tensor.device, dtype, **options)
        if to_device:
            self.gpu.n_calls += result is not tensor
            _tagged(result)
        elif crosses and non_blocking:
            self.gpu.pin(result)  # as torch does, so that the copy need not wait
        self.gpu.copied(tensor, result, non_blocking)
        return result

    def _copy(self, target, source, non_blocking=False):
        target.copy_(source)
        if isinstance(source, Tensor):
            self.gpu.n_calls += on_device(source) or on_device(target)
            self.gpu.copied(source, target, non_blocking)
        return target

    def _create(self, func, name, device, args, kwargs):
        """A call that is told which device its result is for."""
        given = _tensors_in([args, list(kwargs.values())])
        values = args[-1] if name in _FROM_VALUES and args else None
        if isinstance(values, Tensor):
            result = self._move(values, device, kwargs.get("dtype"), False, {"copy": name in ("tensor", "new_tensor")})
            return result.detach() if name in ("tensor", "new_tensor") else result
        if not _is_gpu(device):
            if values is not None and any(map(on_device, given)):
                self.gpu.wait("copy to host")
            return func(*args, **kwargs)
        self.gpu.n_calls += 1
        result = func(*args, **kwargs | {"device": CPU})
        if values is None:
            return _tagged(result)
        return self._move(result, GPU, None, False, {})

    def _index(self, func, tensor, index, *value):
        """tensor[index], or tensor[index] = value."""
        parts = index if isinstance(index, tuple) else (index,)
        arrays = [part for part in parts if isinstance(part, Tensor | np.ndarray | list | tuple | range)]
        arrays = [part for part in arrays if getattr(part, "ndim", 1)]
        bounds = [(part.start, part.stop) if isinstance(part, slice) else part for part in parts]
        if any(on_device(bound) and not bound.ndim for bound in _tensors_in(bounds)):
            self.gpu.wait("item")
        on_gpu = [part for part in arrays if isinstance(part, Tensor) and on_device(part)]
        if on_gpu and not on_device(tensor):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        source = value[0] if value and isinstance(value[0], Tensor) else None
        is_filled = bool(value) and (source is None or not (source.ndim or on_device(source)))  # with one host number
        if source is not None and not is_filled and on_device(source) != on_device(tensor):
            if arrays and source.ndim:
                raise _mixed("index_put_")
            self.gpu.copied(source, tensor, non_blocking=False)
        if not on_device(tensor):
            return func(tensor, index, *value)
        self.gpu.n_calls += 1
        has_mask = any(part.dtype == torch.bool for part in on_gpu)
        if len(on_gpu) < len(arrays):
            self.gpu.wait("host index")
        elif has_mask and not (is_filled and len(arrays) == 1):  # torch makes that case a masked_fill_
            self.gpu.wait("mask index")
        elif arrays and is_filled and not has_mask:
            self.gpu.wait("copy to device")  # of the number
        return _tagged(func(tensor, index, *value))

    def _compute(self, func, name, given, args, kwargs):
        """Any other call, with a device tensor among its arguments."""
        if name in ("numpy", "__array__") or any(isinstance(arg, np.ndarray) for arg in args):
            if name == "numpy" and kwargs.get("force"):
                return self._move(args[0].detach(), CPU, None, False, {}).numpy()
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        # CUDA takes a host tensor of no dimensions as a plain number, but cannot write to it.
        is_in_place = name.endswith("_") and not name.endswith("__")
        written = _tensors_in([given[:1] if is_in_place else None, kwargs.get("out")])
        if any(tensor.ndim and not on_device(tensor) for tensor in given) or not all(map(on_device, written)):
            raise _mixed(name)
        if _needs_the_host(name, args, kwargs):
            self.gpu.wait(name.strip("_"))
        if name.startswith("_flash_attention_forward"):
            func = _flash_kernel
        elif name in ("mm", "bmm", "addmm") and (kwargs.get("out_dtype") or isinstance(args[-1], torch.dtype)):
            return _tagged(self._widening_product(func, *args, **kwargs))
        result = func(*args, **kwargs)
        self.gpu.n_calls += bool(_tensors_in(result))
        return _tagged(result)

    def _widening_product(self, func, *args, out_dtype=None, **kwargs):
        """16-bit factors and a float32 result, which only CUDA has."""
        if out_dtype is None:
            *args, out_dtype = args
        a, b = args[-2:]
        if a.dtype != b.dtype or not (out_dtype == a.dtype or (out_dtype == torch.float32 and a.dtype in _HALF_TYPES)):
            raise RuntimeError(f"out_dtype {out_dtype} does not go with factors in {a.dtype} and {b.dtype}")
        self.gpu.n_calls += 1
        return func(*(tensor.to(out_dtype) for tensor in args), **kwargs)


def _is_gpu(device):
    if device.type == "cuda" and device.index:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return device.type == "cuda"


def _destination(name, args, kwargs):
    """The device, type, non_blocking and other options of any way to move a tensor."""
    options = {key: kwargs.pop(key) for key in ("copy", "memory_format") if key in kwargs}
    if name in ("cpu", "cuda"):
        return GPU if name == "cuda" else CPU, None, kwargs.get("non_blocking", False), options
    if len(args) > 1 and isinstance(args[1], Tensor):
        like = args[1]
        return GPU if on_device(like) else like.device, like.dtype, kwargs.get("non_blocking", False), options
    if len(args) > 1 and isinstance(args[1], int):
        args = (args[0], torch.device("cuda", args[1]), *args[2:])
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args[1:], **kwargs)
    return device, dtype, non_blocking, options


def _device_asked_for(func, name, args, kwargs):
    if (device := kwargs.get("device")) is not None:
        return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if name == "new_tensor" and on_device(args[0]):
        return GPU
    if func in _device_constructors():
        # `with torch.device("cuda")` is a mode too, which torch puts below all others.
        defaults = [mode.device for mode in _get_current_function_mode_stack() if isinstance(mode, DeviceContext)]
        if defaults:
            return defaults[-1]
    if name in _FROM_VALUES and args and isinstance(args[0], list | tuple):
        return CPU
    return None


def _needs_the_host(name, args, kwargs):
    if name == "where":
        return len(args) + len(kwargs) == 1
    if name == "repeat_interleave":
        repeats = kwargs.get("repeats", args[min(1, len(args) - 1)])
        return isinstance(repeats, Tensor) and kwargs.get("output_size") is None
    return name in _WAITING


def plain_kernel(query, key, value, query_bounds, key_bounds, most_queries, most_keys, *flags, scale):
    """What CUDA's causal flash attention computes for sequences of many lengths, as a loop."""
    out = []
    for (a, b), (c, d) in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        assert b - a <= most_queries
        assert d - c <= most_keys
        own = (x.transpose(0, 1)[None] for x in (query[a:b], key[c:d], value[c:d]))
        mask = torch.ones(b - a, d - c, dtype=torch.bool).tril((d - c) - (b - a))
        out.append(scaled_dot_product_attention(*own, mask, scale=scale, enable_gqa=True)[0].transpose(0, 1))
    return (torch.cat(out),)


def _has_flash_kernel(given, debug):
    return given.query.dtype in _HALF_TYPES and given.query.dtype == given.key.dtype == given.value.dtype


def _flash_kernel(query, key, value, query_bounds, key_bounds, *others, scale=None):
    if query.dtype not in _HALF_TYPES or key.dtype != query.dtype or value.dtype != query.dtype:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    if query_bounds.dtype != torch.int32 or key_bounds.dtype != torch.int32:
        raise RuntimeError("cu_seqlens must have dtype int32")
    return plain_kernel(query, key, value, query_bounds, key_bounds, *others, scale=scale)


def _record_stream(tensor, stream):
    if not on_device(tensor):
        raise NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend.")


def _cuda_module(gpu):
    """What stands in for torch.cuda's own functions. There is one queue, whatever the stream."""

    def nothing(*args, **kwargs):
        return None

    class Event:
        def __init__(self, *args, **kwargs):
            self._n_copies = 0

        def record(self, stream=None):
            self._n_copies = gpu.n_copies

        def synchronize(self):
            gpu.wait("event", self._n_copies)

        def query(self):
            gpu.finish(self._n_copies)
            return True

        wait = nothing

    class Stream(contextlib.nullcontext):
        device = GPU

        def __init__(self, *args, **kwargs):
            super().__init__(self)

        def record_event(self, event=None):
            event = event or Event()
            event.record()
            return event

        def synchronize(self):
            gpu.wait("stream")

        wait_stream = wait_event = nothing

    name, total = "Pretend GPU", gpu.free_bytes
    properties = SimpleNamespace(name=name, total_memory=total, major=9, minor=0, multi_processor_count=132)
    properties.memory_clock_rate, properties.memory_bus_width = 2_619_000, 5120
    return {
        "is_available": lambda: True,
        "get_rng_state": lambda device=None: None,  # it has no generator of its own
        "set_rng_state": lambda state, device=None: None,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "is_bf16_supported": lambda *args, **kwargs: True,
        "is_current_stream_capturing": lambda: False,
        "get_device_name": lambda device=None: name,
        "get_device_capability": lambda device=None: (properties.major, properties.minor),
        "get_device_properties": lambda device=None: properties,
        "mem_get_info": lambda device=None: (gpu.free_bytes, total),
        "synchronize": lambda device=None: gpu.wait("synchronize"),
        "empty_cache": nothing,
        "set_device": nothing,
        "Event": Event,
        "Stream": Stream,
        "current_stream": Stream,
        "default_stream": Stream,
        "stream": contextlib.nullcontext,
        "device": contextlib.nullcontext,
    }


def _starting_threads_with(gpu):
    """A mode holds on one thread only, so each new thread enters its own."""
    start = threading.Thread.start

    def start_with_mode(thread):
        run = thread.run

        def run_with_mode():
            del thread.run  # or the thread would refer to itself, and keep its arguments alive
            with _Mode(gpu):
                run()

        thread.run = run_with_mode
        start(thread)

    return mock.patch.object(threading.Thread, "start", start_with_mode)


def _grouping_on_device():
    """Optimisers and gradient clipping ask C++ where tensors are, and it would say the CPU."""
    group = torch._C._group_tensors_by_device_and_dtype

    def regroup(*args):
        return {(lists[0][0].device, dtype): (lists, places) for (_, dtype), (lists, places) in group(*args).items()}

    return mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", regroup)


@contextlib.contextmanager
def pretend_gpu():
    # On import these look at the real machine, and remember what they find.
    import torch._dynamo
    import transformers.modeling_utils  # noqa: F401

    gpu = Gpu()
    try:
        with (
            mock.patch.multiple(torch.cuda, **_cuda_module(gpu)),
            mock.patch.object(torch._C, "_can_use_flash_attention", _has_flash_kernel),
            mock.patch.object(Tensor, "record_stream", _record_stream),  # torch's own wants a real stream
            _grouping_on_device(),
            _starting_threads_with(gpu),
            _Mode(gpu),
        ):
            yield gpu
        gpu.finish()
    finally:
        gpu.is_on = False  # for threads that live on
