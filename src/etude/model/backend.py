"""Chooses the device and the precision, and knows what each device is good at."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property

import psutil
import torch

from etude.errors import RunError, UserError

LOGITS_PER_CHUNK = 2**24


@dataclass(frozen=True)
class Backend:
    device: torch.device
    dtype: torch.dtype
    planned: int | None = None
    """The bytes of a card that a run is only being planned for, and that need not exist."""

    def in_bfloat16(self) -> "Backend":
        return Backend(self.device, torch.bfloat16, self.planned)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @cached_property
    def logits_per_chunk(self) -> int:
        """How many logits the trainer holds at a time. A GPU needs far more to be busy, and takes 5% of its memory."""
        return self.memory()[1] // 128 if self.device.type == "cuda" else LOGITS_PER_CHUNK

    def memory(self) -> tuple[int, int]:
        """Returns the device's free and total memory, in bytes."""
        if self.planned:
            return self.planned, self.planned
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)
        system = psutil.virtual_memory()
        return system.available, system.total

    def take_peak_memory(self) -> int | None:
        """Returns the most bytes that tensors have held on a GPU since the last call. Other devices give None."""
        if self.device.type != "cuda":
            return None
        peak = torch.cuda.max_memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        return peak


def choose_backend(device: str = "auto", dtype: str = "auto") -> Backend:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if device == "auto":
        device = next(name for name, found in present.items() if found)
    elif not present[device]:
        raise UserError(f"model.device is {device}, but torch finds no such device. Use model.device=auto.")
    if dtype == "auto":
        dtype = "bfloat16" if has_fast_bfloat16(device) else "float32"
    return Backend(torch.device(device), getattr(torch, dtype))


def planned_card(size: int, dtype: str = "auto") -> Backend:
    """Returns a card of `size` bytes to plan for. It is taken to have bfloat16."""
    return Backend(torch.device("cuda"), getattr(torch, "bfloat16" if dtype == "auto" else dtype), size)


@cache
def has_fast_bfloat16(device_type: str) -> bool:
    if device_type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device_type == "cpu":
        return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
    return False


def matmul_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which matrices of `dtype` are multiplied.

    A CPU without bfloat16 instructions emulates them four or more times slower than it multiplies float32. The
    emulation also sums in float32, so widening the operands first gives the same numbers.
    """
    return torch.float32 if device.type == "cpu" and not has_fast_bfloat16("cpu") else dtype


def return_freed_memory() -> None:
    """Hands freed memory back to the system. glibc would keep it for the threads that loaded the weights."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def explaining_out_of_memory(activity: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(f"Out of memory while {activity}. {remedy}") from error


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, torch.OutOfMemoryError) or any(phrase in str(error) for phrase in phrases)
