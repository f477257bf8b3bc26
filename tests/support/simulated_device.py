"""An accelerator that computes on the CPU. Like CUDA it refuses to mix devices, and it counts what it is asked for.

Importing this makes it torch's accelerator for good, so only a process of its own may do that.
"""

import threading
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "simulated"
_setup_privateuseone_for_python_backend(NAME)
DEVICE = torch.device(NAME, 0)
_COPIES = {"copy_", "_to_copy"}
_INDEXED_FROM_THE_HOST = {"index", "index_put_", "_index_put_impl_"}
_WAITS = {"_local_scalar_dense", "bincount", "nonzero", "equal"}  # The host needs their result, or its size.
_tensor = torch.tensor
# torch lists these once. If the list had the stand-in below, transformers would leave RoPE's frequencies unset.
_device_constructors()
# Making a tensor from a list is the one operation that torch does not show to a dispatch mode.
torch.tensor = lambda data, device=None, **options: _tensor(data, **options).to(device)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        return torch.Tensor._make_wrapper_subclass(cls, host.shape, device=DEVICE, **layout)

    def __init__(self, host):
        self.host = host

    def tolist(self):
        return self.cpu().tolist()

    def new_tensor(self, data):
        return torch.tensor(data, dtype=self.dtype, device=DEVICE)

    def data_ptr(self):
        return self.host.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("the device was used outside its simulation")


def fused_attention(*tensors, usual=torch.nn.functional.scaled_dot_product_attention, **options):
    """On a device that it does not know, torch would keep all scores in memory, which only gradients need here."""
    if any(each.requires_grad for each in tensors) or options.get("attn_mask") is not None:
        return usual(*tensors, **options)
    return OnDevice(usual(*(each.host for each in tensors), **options))


class Simulation(TorchDispatchMode):
    """`counts` has "operations", the "transfers" that the host waits for, and of those the "copies to the host". It
    has the "bytes to the host" too, and of those the "uint8 to the host", and the "bytes to the device". Only the main
    thread is counted, since nothing waits for the others.

    The device says that it has so much `free`, but a tensor over `largest` does not fit.
    """

    def __init__(self, free=80 * 10**9, largest=None):
        super().__init__()
        self.counts, self.largest = Counter(), largest
        module = torch.get_device_module(DEVICE)
        module.mem_get_info, module.empty_cache = lambda _: (free, free), lambda: None
        module.max_memory_allocated = lambda _: 0

    @contextmanager
    def in_all_threads(self):
        """A dispatch mode is its thread's own, so each new thread enters it too."""
        usual = threading.Thread.run

        def run(thread):
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                usual(thread)
            finally:
                torch._C._pop_torch_dispatch_stack(None)

        with self, patch.object(threading.Thread, "run", run):
            yield

    @contextmanager
    def counting(self, into):
        """Adds what happens meanwhile to another counter."""
        before = self.counts.copy()
        try:
            yield
        finally:
            into += self.counts - before

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name, here, on_host = kwargs or {}, operation.overloadpacket.__name__, [], []

        def unwrapped(value):
            if isinstance(value, list | tuple):
                return [unwrapped(each) for each in value]
            if isinstance(value, OnDevice):
                here.append(value)
                return value.host
            if isinstance(value, torch.Tensor) and value.ndim and not value.is_meta:
                on_host.append(value)
            return value

        arguments, options = unwrapped(args), {key: unwrapped(value) for key, value in kwargs.items()}
        stays = kwargs["device"].type == NAME if kwargs.get("device") else bool(here)
        if not (here or stays):
            return operation(*args, **kwargs)

        may_mix = name in _COPIES or (name in _INDEXED_FROM_THE_HOST and isinstance(args[0], OnDevice))
        if here and on_host and not may_mix:
            raise RuntimeError(f"{name} got tensors on two devices")
        leaves = name in _WAITS or not stays or (name == "copy_" and not isinstance(args[0], OnDevice))
        if threading.current_thread() is threading.main_thread():
            self.counts["copies to the host"] += leaves
            is_non_blocking = kwargs.get("non_blocking") or (name == "copy_" and args[2:] == (True,))
            self.counts["transfers"] += bool(leaves or (may_mix and on_host and not is_non_blocking))
            self.counts["operations"] += not operation.is_view
            if name in _COPIES and leaves:
                self.counts["bytes to the host"] += here[0].nbytes
                self.counts["uint8 to the host"] += here[0].nbytes * (here[0].dtype == torch.uint8)
            elif name in _COPIES and on_host:
                self.counts["bytes to the device"] += on_host[0].nbytes

        result = operation(*arguments, **options | ({"device": "cpu"} if kwargs.get("device") else {}))
        if operation._schema.is_mutable:
            return None if result is None else kwargs.get("out", args[0])
        return self._wrapped(result, is_new=not operation.is_view) if stays else result

    def _wrapped(self, result, is_new):
        if isinstance(result, list | tuple):
            return [self._wrapped(each, is_new) for each in result]
        if not isinstance(result, torch.Tensor):
            return result
        if is_new and self.largest and result.nbytes > self.largest:
            raise torch.OutOfMemoryError(f"{NAME} out of memory")
        return OnDevice(result)
