"""An emulated CUDA device, so that a GPU code path can run on a CPU: `with emulated_cuda() as counts: ...`.

Tensors stay in main memory, and their storage is marked. As on a real card, it is an error for tensors of two
devices to meet, for NumPy to read a device's tensor, or for a graph that is being recorded to wait for the device.
A replay repeats the recorded operations on the recorded memory, and fails if any of it has been freed. Triton's kernels
run in its interpreter. Memory that nothing has written holds NaN. Launches, waits, and sums by atomics are counted.
It knows nothing of speed, of how much memory there is, of streams, or of which kernels a real card has.
"""

import threading
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle, interpreter_builder

from etude.kernels.lazy import LazyWeight

CUDA = torch.device("cuda", 0)
SIZED_BY_VALUES = {"nonzero", "masked_select", "unique_consecutive", "_unique2", "unique_dim", "bincount"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
READ_BACK = {"item", "_local_scalar_dense", "is_nonzero", "equal", "_linalg_check_errors"}
BY_ATOMICS = {"index_add", "index_add_", "scatter_add", "scatter_add_"}
UNWRITTEN = torch.nan
counts = Counter()


class State(threading.local):
    creating = False
    """Whether tensors that torch makes inside the present call belong on the device."""
    recording = None
    """The graph that is being recorded."""


state = State()


def tensors(*things):
    """Lists the tensors among an operation's arguments or results. `tree_leaves` would take longer than most do."""
    found = []
    for thing in things:
        if isinstance(thing, Tensor):
            found.append(thing)
        elif isinstance(thing, (tuple, list, dict)):
            found += tensors(*(thing.values() if isinstance(thing, dict) else thing))
    return found


def on_device(tensor):
    if isinstance(tensor, LazyWeight):
        return vars(tensor).get("on_device", False)
    with torch._C.DisableTorchFunction():
        return not tensor.is_mkldnn and getattr(tensor.untyped_storage(), "on_device", False)


def mark(result, there):
    with torch._C.DisableTorchFunction():
        for tensor in tensors(result):
            owner = tensor if isinstance(tensor, LazyWeight) or tensor.is_mkldnn else tensor.untyped_storage()
            owner.on_device = there and not tensor.is_meta
    return result


def wait(why):
    counts["waits"] += 1
    if state.recording is not None:
        raise RuntimeError(f"{why} waits for the device, which is not permitted while a graph is recorded")


def launch(work, args, kwargs, result=()):
    """Counts `work(*args, **kwargs)`, which gave `result`. A graph that is being recorded will repeat it."""
    if state.recording is None:
        counts["launches"] += 1
    else:
        state.recording.add(work, args, kwargs, result)


@contextmanager
def unwatched():
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def compute(op, *args, **kwargs):
    if op is torch.ops.aten.mm.dtype:  # which only CUDA has
        return args[0].to(args[2]) @ args[1].to(args[2])
    if op is torch.ops.aten.histc.default:  # which takes integers only on CUDA
        return op(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    return op(*args, **kwargs)


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(issubclass(kind, LazyWeight) for kind in types):
            return NotImplemented  # it then runs operations on plain tensors, which come here
        with torch._C.DisableTorchFunction():
            return self.run(op, args, kwargs or {})

    def run(self, op, args, kwargs):
        name, inputs = op.overloadpacket.__name__, tensors(args, kwargs)
        if not (any(map(on_device, inputs)) or (state.creating and (not inputs or name == "lift_fresh"))):
            return op(*args, **kwargs)
        strays = [tensor for tensor in inputs if not on_device(tensor) and tensor.dim()]
        if name == "copy_" and not on_device(args[0]):
            wait("a copy to the host")
            return op(*args, **kwargs)
        if name in INDEXING and on_device(args[0]) and all(map(on_device, strays and tensors(args[2:3]))):
            if strays or any(index.dtype == torch.bool for index in tensors(args[1])):
                wait("an index from the host, or a mask")
        elif name == "copy_" and strays and not (args[2:] and args[2]):
            wait("a copy from the host")
        elif strays and name not in ("copy_", "lift_fresh", "_has_compatible_shallow_copy_type"):
            raise RuntimeError(f"{op}: expected all tensors to be on the same device, but found cuda:0 and cpu")
        changes_memory = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
        # A card runs nothing while it records.
        result = kwargs.get("out", args[0]) if changes_memory and state.recording else compute(op, *args, **kwargs)
        if name in BY_ATOMICS and not torch.are_deterministic_algorithms_enabled():
            counts["sums by atomics"] += 1
        uneven = name == "repeat_interleave" and isinstance(args[-1], Tensor) and "output_size" not in kwargs
        if name in SIZED_BY_VALUES or uneven or name in READ_BACK:
            wait(name)
        given = {id(tensor.untyped_storage()) for tensor in inputs}
        fresh = [tensor for tensor in tensors(result) if id(tensor.untyped_storage()) not in given]
        if state.recording:
            state.recording.own.update({id(tensor.untyped_storage()): tensor for tensor in fresh})
        if "empty" in name:
            for tensor in fresh:
                tensor.fill_(UNWRITTEN if tensor.is_floating_point() and not state.recording else 0)
        elif changes_memory or (fresh and name not in READ_BACK):
            launch(compute, (op, *args), kwargs, fresh)
        mark(result if name == "lift_fresh" else fresh, True)
        return result


class Calls(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        there = any(map(on_device, tensors(args, kwargs)))
        if name == "__get__" and there:
            facts = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            return facts[field] if (field := func.__self__.__name__) in facts else mark(func(*args), True)
        if there and (name in ("numpy", "__array__") or "for_cpu" in name or "mkldnn" in str(func)):
            raise TypeError(f"{name} cannot take a tensor on cuda:0")
        if name == "_make_wrapper_subclass":
            return mark(func(*args, **kwargs | {"device": "cpu"}), kwargs["device"].type == "cuda")
        if name in ("to", "cpu", "cuda"):
            return self.move(name, *args, **kwargs)
        if name == "__deepcopy__":
            return mark(func(*args), on_device(args[0]))
        if name == "pin_memory":
            return args[0]
        if name == "tolist" and there:
            wait(name)
        if kwargs.get("device") is not None and isinstance(kwargs["device"], str | int | torch.device):
            device = CUDA if isinstance(kwargs["device"], int) else torch.device(kwargs["device"])
            if (there := device.type == "cuda") and name in ("tensor", "as_tensor", "asarray"):
                return self.move("cuda", func(*args, **kwargs | {"device": "cpu"}))
            kwargs["device"] = "cpu" if there else device
            if not there and name.endswith("_like") and on_device(args[0]):
                return mark(func(*args, **kwargs), False)
        kwargs.pop("pin_memory", None)
        before, state.creating = state.creating, there
        try:
            return func(*args, **kwargs)
        finally:
            state.creating = before

    def move(self, name, tensor, *args, copy=False, non_blocking=False, memory_format=None, **kwargs):
        target, dtype = {"cpu": False, "cuda": True}.get(name, on_device(tensor)), tensor.dtype
        for wish in (*args, *kwargs.values()):
            if isinstance(wish, Tensor):
                target, dtype = on_device(wish), wish.dtype
            elif isinstance(wish, torch.dtype):
                dtype = wish
            elif isinstance(wish, bool):
                non_blocking |= wish
            elif wish is not None and str(wish) == "meta":
                return tensor.to("meta", dtype)
            elif wish is not None:
                target = isinstance(wish, int) or torch.device(wish).type == "cuda"
        if target == on_device(tensor):
            return tensor.to(dtype, copy=copy)
        if not non_blocking:
            wait("a copy between devices")
        moved = mark(tensor.to(dtype, copy=True), target)
        if moved.requires_grad:
            moved.register_hook(lambda gradient: mark(gradient.clone(), not target))
        return moved


class Address:
    """Where a tensor lay when a graph was recorded. Like a card's graph, it does not keep that memory alive."""

    def __init__(self, tensor):
        self.storage, self.dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        if (storage := self.storage()) is None:
            raise RuntimeError(f"A graph reads a tensor of {list(self.layout[1])} that has since been freed.")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


class Graph:
    def __init__(self):
        self.steps, self.own = [], {}

    def add(self, work, args, kwargs, result):
        with unwatched():
            self.steps.append((work, *tree_map_only(Tensor, Address, (args, kwargs, result))))

    def replay(self):
        counts["replays"] += 1
        counts["launches in graphs"] += len(self.steps)
        with unwatched(), torch.inference_mode():
            for work, *addresses in self.steps:
                args, kwargs, result = tree_map_only(Address, Address.tensor, addresses)
                for old, new in zip(result, tensors(work(*args, **kwargs)), strict=False):
                    old.copy_(new)


@contextmanager
def record(graph, *args, **kwargs):
    counts["graphs recorded"] += 1
    state.recording = graph
    try:
        yield
    finally:
        state.recording = None


def interpreting():
    """Returns patches under which Triton's launches are checked, counted and recorded like torch's."""
    run, call, prepared = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def interpret(kernel, *args, **kwargs):
        prepared.clear()
        with unwatched(), np.errstate(all="ignore"):
            run(kernel, *args, **kwargs)

    def checked_run(kernel, *args, **kwargs):
        if not all(map(on_device, tensors(args, kwargs))):
            raise ValueError(f"{kernel.__name__}: a pointer argument cannot be accessed from Triton (cpu tensor?)")
        launch(interpret, (kernel, *args), kwargs)
        if not state.recording:
            interpret(kernel, *args, **kwargs)

    def quick_call(function, *args, **kwargs):
        """The interpreter patches its language at every call, which takes most of its time. Once a launch is enough."""
        if function.fn.__module__ in prepared:
            return function.rewrite()(*args, **kwargs)
        prepared.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    return patch.multiple(InterpretedFunction, run=checked_run, __call__=quick_call)


def with_bfloat16():
    """Returns patches that round and multiply bfloat16 as a card does. The interpreter multiplies its raw bits."""
    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def widened(tile):
        if tile.dtype.scalar != tl.bfloat16:
            return tile
        return TensorHandle((tile.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(builder, tile, kind):
        if kind.scalar != tl.bfloat16:
            return cast(builder, widened(tile), kind)
        rounded = torch.from_numpy(tile.data.astype(np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def widening_dot(builder, left, right, *rest):
        return dot(builder, widened(left), widened(right), *rest)

    return patch.multiple(InterpreterBuilder, cast_impl=rounding_cast, create_dot=widening_dot)


@contextmanager
def emulated_cuda(gigabytes=8):
    run_thread, run_backward = threading.Thread.run, torch.autograd._engine_run_backward
    start_autocast, dispatch = torch.autocast.__init__, LazyWeight.__torch_dispatch__.__func__

    def autocast(self, device_type, *args, **kwargs):
        start_autocast(self, "cpu", *args, **kwargs)

    def thread(self):
        with Operations(), Calls():
            run_thread(self)

    def backward(*args, **kwargs):
        with Calls():
            return run_backward(*args, **kwargs)

    def lazy_dispatch(kind, *args, **kwargs):
        """torch turns `Calls` off around an operation, and a lazy weight runs Etude's own code inside one."""
        with torch._C._EnableTorchFunction(), Calls():
            return dispatch(kind, *args, **kwargs)

    answers = {
        **dict.fromkeys(("is_available", "is_bf16_supported", "device_count"), 1),
        **dict.fromkeys(("current_device", "is_current_stream_capturing", "memory_reserved", "memory_allocated"), 0),
        **dict.fromkeys(("set_device", "synchronize", "empty_cache", "graph_pool_handle"), None),
        **{"Stream": None, "current_stream": None, "stream": nullcontext()},
        **dict.fromkeys(("get_rng_state", "set_rng_state", "reset_peak_memory_stats"), None),
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(memory_clock_rate=2_619_000, memory_bus_width=5120),
        "max_memory_allocated": 1 << 30,
        "mem_get_info": (gigabytes << 30, gigabytes << 30),
    }
    counts.clear()
    with ExitStack() as stack:
        stack.enter_context(interpreting())
        stack.enter_context(with_bfloat16())
        quicker = replace(interpreter_builder.options, sanitize_overflow=False)
        stack.enter_context(patch.object(interpreter_builder, "options", quicker))
        for name, answer in answers.items():
            stack.enter_context(patch.object(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer))
        stack.enter_context(patch.multiple(torch.cuda, CUDAGraph=Graph, graph=record))
        stack.enter_context(patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=Tensor.size))
        stack.enter_context(patch.object(torch.autocast, "__init__", autocast))
        stack.enter_context(patch.object(threading.Thread, "run", thread))
        stack.enter_context(patch.object(torch.autograd, "_engine_run_backward", backward))
        stack.enter_context(patch.object(LazyWeight, "__torch_dispatch__", classmethod(lazy_dispatch)))
        stack.enter_context(Operations())
        stack.enter_context(Calls())
        yield counts
