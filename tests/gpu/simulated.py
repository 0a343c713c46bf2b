"""A second device for a machine with no GPU. Its tensors hold real values, which CPU kernels compute.

Like CUDA, it refuses an op that mixes its tensors with the host's, and NumPy cannot read them. Like MPS, it
has no float64. It notes each op at which CUDA would make the host wait for the device.

``install`` makes it torch's accelerator for the rest of the process, so it needs a process of its own.
"""

import functools
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.utils import backend_registration

NAME = "simulated"

aten = torch.ops.aten
_ROOT = Path(__file__).parents[2]
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# The host needs a value to go on, or to know the size of the result.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim"}
_WAITING |= {"unique_consecutive"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_TAKING_A_HOST_SCALAR = {"fill_", "masked_fill_", "index_fill_", "_index_put_impl_"}
# These have no CPU kernel of their own, and their general one does not serve a new device.
_ALSO = ("convolution", "convolution_backward", "copy_", "_copy_from", "_grouped_mm")

_counters = []


@contextmanager
def waits():
    """Count the waits inside the block, by the line of the library that caused each."""
    _counters.append(counter := Counter())
    try:
        yield counter
    finally:
        _counters.pop()


def _wait():
    """A wait inside a dependency's own forward is put down to that file."""
    if not _counters:
        return
    frame, place = sys._getframe(), "backward"
    while frame := frame.f_back:
        path = Path(frame.f_code.co_filename)
        if "site-packages" in path.parts:
            if "transformers" in path.parts:
                place = f"transformers/{path.name}:{frame.f_lineno}"
                break
        elif path.is_relative_to(_ROOT) and path != Path(__file__):
            place = f"{path.relative_to(_ROOT)}:{frame.f_lineno}"
            break
    _counters[-1][place] += 1


def _on_host(x):
    """A CPU tensor over the same memory."""
    if x.is_cpu:
        return x
    host = torch.empty(0, dtype=x.dtype, device="cpu")
    return host.set_(x.untyped_storage().host, x.storage_offset(), x.shape, x.stride())


def _on_device(host, x=None):
    """A tensor of the device, ``x`` or a new one, over the memory of ``host``."""
    if host.dtype == torch.float64 and not torch.simulated.has_float64:
        raise TypeError("This device has no float64")
    x, memory = (
        torch._C._acc.create_empty_tensor((0,), host.dtype) if x is None else x,
        host.untyped_storage(),
    )
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), x.device, memory.nbytes())
    storage.host = memory
    layout = host.storage_offset(), host.shape, host.stride()
    with torch._C._AutoDispatchBelowADInplaceOrView():
        aten.set_.source_Storage_storage_offset.redispatch(_CPU, x, storage, *layout)
    return x


def _mapped(function, x):
    if isinstance(x, list | tuple):
        return type(x)(_mapped(function, each) for each in x)
    return function(x) if isinstance(x, torch.Tensor) else x


def _check(op, args, kwargs, tensors):
    """Refuse what CUDA refuses, and note where it waits."""
    name = op.overloadpacket.__name__
    if name in _INDEXING:
        if args[0].is_cpu:
            raise RuntimeError(f"{op}: a tensor on the host is indexed by one on the device")
        for index in args[1]:
            if index is not None and (index.is_cpu or index.dtype == torch.bool):
                _wait()
        tensors = args[2:3]
    elif name in _WAITING or (op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None):
        _wait()
    for x in tensors:
        if x.is_cpu and (x.ndim or not (torch.Tag.pointwise in op.tags or name in _TAKING_A_HOST_SCALAR)):
            raise RuntimeError(f"{op}: expected all tensors to be on the same device, but one is on the host")


def _run(op, *args, **kwargs):
    originals = {}

    def lower(x):
        host = _on_host(x)
        originals[id(host)] = x
        return host

    def lift(host):
        x = originals.get(id(host))
        return x if x is not None and x.shape == host.shape else _on_device(host, x)

    lowered = _mapped(lower, args)
    settings = {name: "cpu" if name == "device" else _mapped(lower, x) for name, x in kwargs.items()}
    _check(op, args, kwargs, originals.values())
    # A number that stood for a tensor arrives as a number, which takes another overload.
    numbers = op._overloadname == "Tensor" and any(isinstance(x, int | float) for x in args[:2])
    return _mapped(lift, (op.overloadpacket if numbers else op)(*lowered, **settings))


def _copy(target, source, non_blocking=False):
    if target.is_cpu != source.is_cpu and target.numel() and not non_blocking:
        _wait()
    _on_host(target).copy_(_on_host(source))
    return target


def _kernel(op):
    name = op.overloadpacket.__name__
    if op.is_view:
        return functools.partial(op.redispatch, _CPU)  # It only reads sizes and strides.
    if name == "_copy_from":
        return lambda source, target, non_blocking=False: _copy(target, source, non_blocking)
    if op is aten.histc.default:  # CUDA's takes integers, and transformers' experts count on that.
        return lambda x, *settings: _run(op, x.float(), *settings).to(x.dtype)
    return _copy if name == "copy_" else functools.partial(_run, op)


class _Module(backend_registration._DummyBackendModule):
    """``torch.simulated``. Random numbers come from the CPU's generator."""

    has_float64 = True

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    @contextmanager
    def device(self, device):
        yield


@functools.cache
def install():
    """Returns what must stay alive for the device to work."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    library = torch.library.Library("aten", "IMPL")
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, full = qualified.partition("::")
        name, _, overload = full.partition(".")
        own = torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CPU") and name != "set_"
        if space == "aten" and (own or (name in _ALSO and not overload)):
            op = getattr(getattr(aten, name), overload or "default")
            library.impl(op, _kernel(op), "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # So that ``Module.to`` keeps weights tied.
        library.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
    deepcopy = torch.Tensor.__deepcopy__  # It would ask the device for raw memory.
    torch.Tensor.__deepcopy__ = lambda x, memo: deepcopy(x, memo) if x.is_cpu else x.detach().clone()
    return library
