"""These tests run on an emulated card, with Triton's interpreter. With --gpu, the same tests run on a real one."""

import sys

import pytest

collect_ignore_glob = [] if sys.platform == "linux" else ["*"]  # Triton is published only for Linux


def pytest_runtest_setup(item):
    real = item.config.getoption("--gpu")
    if item.get_closest_marker("emulated" if real else "card"):
        pytest.skip("it needs no card" if real else "it needs a real card: make test-gpu")


@pytest.fixture
def card(request, monkeypatch):
    """Makes "cuda" a device. An emulated one gives its counts, and its kernels are not tried again in every test."""
    from etude.kernels.triton import TRITON_OPS
    from etude.model.backend import has_fast_bfloat16

    if request.config.getoption("--gpu"):
        if "bfloat16" in request.node.name and not has_fast_bfloat16("cuda"):
            pytest.skip("this card has no bfloat16")
        yield None
        return
    from emulated_cuda import emulated_cuda

    monkeypatch.setattr("etude.model.fused.stack.checked_ops", lambda *given: TRITON_OPS)
    monkeypatch.setattr("etude.kernels.checked.checked_dequantize", lambda device: TRITON_OPS.dequantize)
    for name in ("_MOST_OWN_SPLITS", "_PREFIX_SPLITS"):  # the interpreter's time goes by the number of programs
        monkeypatch.setattr(f"etude.kernels.triton.decode_attention.{name}", 2)
    with emulated_cuda() as counts:
        yield counts
    has_fast_bfloat16.cache_clear()


@pytest.fixture
def plain_kernels(card, monkeypatch):
    """On an emulated card, takes the plain twins, which are far quicker than the interpreter."""
    from etude.kernels.ops import Ops

    if card is not None:
        monkeypatch.setattr("etude.model.fused.stack.checked_ops", lambda *given: Ops())
        monkeypatch.setattr("etude.kernels.checked.checked_dequantize", lambda device: Ops().dequantize)


@pytest.fixture
def gpu_runs(runs, card):
    """`runs`, with the device left for Etude to choose."""
    del runs.base["model"]["device"]
    return runs


@pytest.fixture(autouse=True)
def nothing_falls_back(request, caplog):
    """A test would pass just as well if a kernel or a graph were replaced by its plain twin, so that fails it."""
    yield
    if "notes" not in request.fixturenames:
        assert not [record.message for record in caplog.get_records("call") if "is slower" in record.message]
