"""Compiles the C files once for this CPU, and calls them. Without a compiler, callers fall back to plain torch."""

import ctypes
import hashlib
import logging
import os
import platform
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from etude.system.user_folders import cache_folder

log = logging.getLogger("etude")

_SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
_FLAGS = ("-O3", "-march=native", "-fopenmp", "-fPIC", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast")
_DEFINES = {torch.float32: "-DFLOAT32", torch.bfloat16: "-DBFLOAT16"}


class Kernels:
    def __init__(self, file: Path) -> None:
        self._library = ctypes.CDLL(str(file))
        names = ("panel_width", "per_word", "deepest", "amx_deepest")
        self.panel, self.per_word, self.deepest, self.amx_deepest = (
            ctypes.c_int64.in_dll(self._library, name).value for name in names
        )
        self.uses_amx = self.amx_deepest > 0
        self.operand = torch.bfloat16 if self.per_word == 2 else torch.float32

    def __call__(self, name: str, *arguments: Tensor | int | float) -> None:
        """Calls the C function `name`. Tensors are passed as raw pointers, so the caller must get the layout right."""
        getattr(self._library, name)(
            *[
                ctypes.c_float(one)
                if type(one) is float
                else ctypes.c_int64(one.data_ptr() if isinstance(one, Tensor) else one)  # type: ignore[arg-type]
                for one in arguments
            ]
        )


def kernels_for(tensor: Tensor) -> Kernels | None:
    """Returns the kernels for this tensor's dtype, or None if it must take the plain torch fallback."""
    return _load(tensor.dtype) if tensor.is_cpu and tensor.dtype in _DEFINES and _wanted() else None


def _wanted() -> bool:
    return os.environ.get("ETUDE_KERNELS") != "0"


@cache
def _load(dtype: torch.dtype) -> Kernels | None:
    # The kernels must share torch's OpenMP threads: a second pool would spin while the first one works.
    threads = next(Path(torch.__file__).parent.glob("lib/libgomp*"), None)
    if platform.system() != "Linux" or threads is None or ctypes.sizeof(ctypes.c_void_p) != 8:
        return None
    try:
        with suppress(PermissionError, RuntimeError):  # RuntimeError: there is no home folder
            (folder := cache_folder() / "kernels").mkdir(parents=True, exist_ok=True, mode=0o700)
            return _built(folder, dtype, threads)
        with tempfile.TemporaryDirectory() as scratch:
            return _built(Path(scratch), dtype, threads)
    except (OSError, subprocess.SubprocessError) as error:
        cause = getattr(error, "stderr", None) or str(error)
        log.info(f"The CPU kernels were not built, so this is slower. They need gcc. ({cause.strip()[-200:]})")
        return None


def _built(folder: Path, dtype: torch.dtype, threads: Path) -> Kernels:
    # The CPU's flags are part of the file's hash, since machines with different CPUs may share a home folder.
    cpu = sorted(
        {line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith(("flags", "Feat"))}
    )
    # Linux lets a process use AMX only once it has asked, and some kernels and virtual machines refuse.
    flags = (*_FLAGS, _DEFINES[dtype], *(() if torch.cpu._init_amx() else ("-DWITHOUT_AMX",)))
    recipe = repr((flags, cpu, threads.name, [source.read_bytes() for source in _SOURCES]))
    file = folder / f"{hashlib.sha256(recipe.encode()).hexdigest()[:24]}.so"
    with suppress(OSError):
        return Kernels(file)
    with tempfile.TemporaryDirectory(dir=folder) as scratch, ThreadPoolExecutor() as pool:
        files = [source for source in _SOURCES if source.suffix == ".c"]
        list(pool.map(partial(_gcc, scratch, *flags, "-c"), files))
        _gcc(scratch, "-shared", *(f"{one.stem}.o" for one in files), threads, "-lm", "-Wl,-z,defs", "-o", "all.so")
        Path(scratch, "all.so").replace(file)
    return Kernels(file)


def _gcc(folder: str, *arguments: object) -> None:
    command = [os.environ.get("CC") or "gcc", *map(str, arguments)]
    subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True, timeout=120)
