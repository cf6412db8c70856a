"""A second device, for machines that have only a CPU: a PyTorch back end in Python, named "standin".

Its tensors are plain ones whose storage is main memory under another name, and each operation runs the CPU's kernel on
them. What it shares with a GPU is all that our code can get wrong: it refuses to mix with the CPU's tensors, it has its
own random state, autocast and limited memory, and autograd gives it a thread of its own. It also logs each kernel that
is launched, and each time that a GPU would have made the host wait. It says nothing about a GPU's speed or kernels.
"""

import warnings
import weakref
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
aten = torch.ops.aten
_CPU = DispatchKeySet(DispatchKey.CPU)
_libraries = []  # a library's kernels last as long as it does


@dataclass
class Log:
    launches: list = field(default_factory=list)
    waits: list = field(default_factory=list)


class Module:
    """`torch.standin`, with the functions of `torch.cuda` that PyTorch and we call."""

    def __init__(self):
        self.generator, self.log = torch.Generator(), None
        self.capacity, self.fraction, self.used, self.peak = 2**30, 1.0, 0, 0

    @contextmanager
    def logging(self):
        self.log = Log()
        try:
            yield self.log
        finally:
            self.log = None

    def note(self, kind, name):
        if self.log:
            getattr(self.log, kind).append(name)

    def allocate(self, n_bytes):
        if self.used + n_bytes > self.capacity * self.fraction:
            raise torch.OutOfMemoryError(f"The stand-in device is out of memory: tried to allocate {n_bytes} bytes.")
        self.used += n_bytes
        self.peak = max(self.peak, self.used)

    def free(self, n_bytes):
        self.used -= n_bytes

    def mem_get_info(self, device=None):
        return self.capacity - self.used, self.capacity

    def memory_reserved(self, device=None):
        return self.used

    def max_memory_reserved(self, device=None):
        return self.peak

    def reset_peak_memory_stats(self, device=None):
        self.peak = self.used

    def set_per_process_memory_fraction(self, fraction, device=None):
        self.fraction = fraction

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed + 1)  # not the CPU's numbers

    def synchronize(self, device=None):
        self.note("waits", "synchronize")

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_device_name(self, device=None):
        return "the stand-in device"

    def device(self, device):
        return nullcontext()

    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    empty_cache = set_device = staticmethod(lambda *_: None)


module = Module()


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _point_at(tensor, host):
    """Make the device's `tensor` a view of the memory of the CPU's tensor `host`."""
    memory = host.untyped_storage()
    module.allocate(memory.nbytes())
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage.memory = memory
    weakref.finalize(memory, module.free, memory.nbytes())
    layout = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *layout)


def _from_host(host):
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not _is_ours(value):
        return value
    layout = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype).set_(value.untyped_storage().memory, *layout)


_READ_VALUES = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_dim", "bincount"}
_READ_VALUES |= {"unique_consecutive", "repeat_interleave"}
_TAKE_INDICES = {"index", "_index_put_impl_"}


def _check_devices(name, args, kwargs):
    if name in _TAKE_INDICES:
        if any(index.dtype == torch.bool or index.is_cpu for index in args[1] if index is not None):
            module.note("waits", f"{name} by a mask, or by indices on the host")
        args = args[:1] + args[2:]
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if name in _TAKE_INDICES and not _is_ours(args[0]) or any(tensor.is_cpu and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {NAME} and cpu.")


@contextmanager
def _own_random_state():
    hosts = torch.get_rng_state()
    torch.set_rng_state(module.generator.get_state())
    try:
        yield
    finally:
        module.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _run(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    _check_devices(name, args, kwargs)
    if not name.startswith(("empty", "resize")):
        module.note("waits" if name in _READ_VALUES else "launches", name)
    originals = {}

    def unwrap(value):
        host = _on_host(value)
        if _is_ours(value):
            originals[id(host)] = host, value
        return host

    host_args, host_kwargs = tree_map(unwrap, (args, kwargs))
    with _own_random_state() if torch.Tag.nondeterministic_seeded in op.tags else nullcontext():
        # A number that stands for a tensor fits another overload only.
        has_number = any(
            type(value) in (int, float) and str(given.type) == "Tensor"
            for value, given in zip(args, op._schema.arguments, strict=False)
        )
        result = (op.overloadpacket if has_number else op)(*host_args, **host_kwargs)
    for host, original in originals.values():
        if host.shape != original.shape:  # an `out`, which the kernel has resized
            _point_at(original, host.clone())

    def wrap(value):
        if not isinstance(value, torch.Tensor):
            return value
        return originals[id(value)][1] if id(value) in originals else _from_host(value)

    return tree_map(wrap, result)


def _copy(target, source, non_blocking=False):
    if _is_ours(target) and _is_ours(source):
        module.note("launches", "copy_")
    elif not _is_ours(target):
        module.note("waits", "a copy to the host")
    elif not (non_blocking and _is_pinned(source)):
        module.note("waits", "a blocking copy to the device")
    _on_host(target).copy_(_on_host(source))
    return target


def _pin(tensor, device=None):
    pinned = tensor.clone()
    pinned.untyped_storage().is_locked = True
    return pinned


def _is_pinned(tensor, device=None):
    return hasattr(tensor.untyped_storage(), "is_locked")


def _restore(storage, location):
    """For `torch.load`, which would ask an allocator that a back end in Python cannot have."""
    if location.startswith(NAME):
        return _from_host(torch.empty(0, dtype=torch.uint8).set_(storage)).untyped_storage()


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    enter, forget, new, leave = (input_gates + hidden_gates + input_bias + hidden_bias).chunk(4, dim=1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _autocast(op, dtype, *args, **kwargs):
    def cast(value):
        is_eligible = _is_ours(value) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype or torch.get_autocast_dtype(NAME)) if is_eligible else value

    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastPrivateUse1)):
        return op(*tree_map(cast, args), **tree_map(cast, kwargs))


_IN_HALF = ["linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention"]
_IN_FULL = ["layer_norm", "softmax.int", "log_softmax.int", "nll_loss", "mse_loss", "binary_cross_entropy_with_logits"]


def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def install():
    """Register the device. That is for good and makes `torch.accelerator` available, so it needs its own process."""
    _setup_privateuseone_for_python_backend(NAME, module)
    torch.serialization.register_package(1, lambda _: None, _restore)
    kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([kernels, fallbacks])
    for full_name in torch._C._dispatch_get_all_op_names():
        has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, full_name)
        name = full_name.removeprefix("aten::")
        if name == full_name or has_kernel("CompositeImplicitAutograd") or name == "copy_":
            continue
        if has_kernel("CPU") or name.startswith("_foreach"):
            op = _operator(name)
            is_view = op.is_view or name.startswith(("set_", "is_set_to"))  # these read no memory
            kernels.impl(name, partial(op.redispatch, _CPU) if is_view else partial(_run, op), "PrivateUse1")
    kernels.impl("copy_", _copy, "PrivateUse1")
    kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    with warnings.catch_warnings(action="ignore"):
        kernels.impl("_pin_memory", _pin, "CPU")
        kernels.impl("is_pinned", _is_pinned, "CPU")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in ((_IN_HALF, None), (_IN_FULL, torch.float32)):
        for name in names:
            kernels.impl(name, partial(_autocast, _operator(name), dtype), "AutocastPrivateUse1")
