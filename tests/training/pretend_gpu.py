"""A pretend `cuda:0`, on which training takes its CUDA branches while the CPU does the arithmetic.

It keeps track of which tensors were sent there, and raises where CUDA would. So it shows a missing
`.to(device)` or `.cpu()`. It says nothing about cuDNN, half precision, memory or speed.
"""

import threading
import weakref
from contextlib import nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from cnewscls.inference import cuda

GPU = torch.device("cuda:0")
# The place of the one argument that must stay on the host. The packing functions' second result stays too.
HOST_ARGUMENT = {"_pack_padded_sequence": 1, "_pad_packed_sequence": 1, "lstm": 1, "gru": 1, "rnn_tanh": 1}
MAY_MIX = {"copy_", "__setitem__", "__set__", "_has_compatible_shallow_copy_type"}


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def storage_of(tensor):
    """Views share it, as they share a device."""
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()
        self.operations = set()  # the names of those that ran there

    def holds(self, tensor):
        return storage_of(tensor) in self.storages

    def take(self, result):
        self.storages.update(map(storage_of, tensors_in(result)))
        return result

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        if name in ("to", "cpu"):
            return self.move(args[0], *(args[1:] if name == "to" else ["cpu"]), **kwargs)
        if kwargs.get("device") is not None:
            if torch.device(kwargs["device"]).type != "cuda":
                return function(*args, **kwargs)
            return self.take(function(*args, **kwargs | {"device": "cpu"}).clone())
        if name in MAY_MIX or not any(map(self.holds, tensors_in((args, kwargs)))):
            return function(*args, **kwargs)
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cuda"):
            return GPU if function.__self__.__name__ == "device" else True
        self.check(name, list(args), kwargs)
        self.operations.add(name)
        result = function(*args, **kwargs)
        self.take(result[0] if name.endswith("_sequence") else result)
        return result

    def move(self, tensor, *args, copy=False, **kwargs):
        like = tensors_in(args)
        device, dtype = torch._C._nn._parse_to(*args, **kwargs)[:2]
        there = self.holds(tensor)
        wanted = self.holds(like[0]) if like else device.type == "cuda" if device else there
        moved = tensor.to(dtype or tensor.dtype, copy=copy or wanted != there)
        return self.take(moved) if wanted else moved

    def check(self, name, args, kwargs):
        if name in ("numpy", "__array__"):
            raise TypeError("Cannot convert a cuda:0 tensor to numpy.")
        if name in HOST_ARGUMENT and isinstance(args[HOST_ARGUMENT[name]], torch.Tensor):
            if self.holds(args.pop(HOST_ARGUMENT[name])):
                raise RuntimeError(f"{name} needs its lengths on the host.")
        elif name == "__getitem__":
            del args[1:]  # an index may be on the host
        # CUDA takes a single number from the host.
        if any(tensor.dim() and not self.holds(tensor) for tensor in tensors_in((args, kwargs))):
            raise RuntimeError(f"{name} found tensors on two devices, cuda:0 and cpu.")


def install(monkeypatch):
    """Returns the mode, for the caller to enter. Threads that start later enter it by themselves."""
    gpu, run = PretendGpu(), threading.Thread.run

    def run_in_mode(thread):
        with gpu:
            run(thread)

    monkeypatch.setattr(threading.Thread, "run", run_in_mode)
    monkeypatch.setattr(cuda, "check_gpu", lambda *given: cuda.Gpu("Pretend", (9, 0)))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *given, **named: True)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: None)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: None)
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    return gpu
