"""Choosing the torch device, for models and for reductions alike."""

import re
from typing import TYPE_CHECKING

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb._util.spelling import option

if TYPE_CHECKING:
    import torch


def choose_device(name: object, *, for_model: bool = False) -> "torch.device":
    """Only a model may run on mps, Apple's GPU. Probes and reductions need float64, which that lacks."""
    import torch

    if str(name) in ("mps", "mps:0"):
        if not for_model:
            raise Error(f"device cannot be {name!r} here: this sums in float64, which mps lacks. Give cpu.")
        if not torch.backends.mps.is_available():
            raise Error(f"There is no device {name!r}: torch sees no Apple GPU. Use {option('device', 'cpu')}.")
        return torch.device("mps")
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", str(name)):
        others = "cuda, cuda:N or mps" if for_model else "cuda or cuda:N"
        raise Error(f"device cannot be {name!r}. Give auto, cpu, {others}.")
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else str(name))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        n_gpus = torch.cuda.device_count()
        raise Error(f"There is no device {str(name)!r}: torch sees {n_gpus} GPUs. Use {option('device', 'cpu')}.")
    return device


def with_float64(tensor: "torch.Tensor") -> "torch.Tensor":
    """The tensor on a device that has float64: its own, unless that is mps."""
    return tensor.cpu() if tensor.device.type == "mps" else tensor


def send(values: "NDArray | torch.Tensor", device: "torch.device") -> "torch.Tensor":
    """Copy values to a device, without waiting for the work that a GPU has queued, as a plain copy would."""
    import torch

    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
