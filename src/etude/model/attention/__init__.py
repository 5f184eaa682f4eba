"""Attention over a pack, with a file for each back end. Every file here is imported, and so registered.

These serve CPUs and MPS. On CUDA, attention is one of the operations in `kernels/ops.py`.
"""

import importlib
import pkgutil

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
