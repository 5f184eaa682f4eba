"""Each kernel against its plain version, at sizes that leave every kind of remainder."""

import random
import shutil
import sys
from pathlib import Path

import pytest
import tiny
import torch
from tiny_runs import record
from torch.testing import assert_close

from etude.engines.cpu.cache import Cache
from etude.engines.cpu.scheduler import Capacity
from etude.kernels.cpu import library, products, rows
from etude.kernels.cpu.attention import PackAttention, Runs
from etude.kernels.cpu.ops import CPU_OPS
from etude.kernels.inputs import NO_WINDOW, AttentionSpec
from etude.kernels.ops import Ops
from etude.loading import policies
from etude.model.attention.plain import plain_attention
from etude.model.backend import choose_backend
from etude.model.decoder import AttentionLayer
from etude.model.linear import narrow_frozen_weights
from etude.model.packing import Tree
from etude.model.sharing import Sharing

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="kernels need Linux and gcc")
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1e-2}


@pytest.fixture
def own_products(monkeypatch):
    monkeypatch.delenv("ETUDE_KERNELS", raising=False)
    monkeypatch.setattr(products, "_suits_this_cpu", lambda: True)
    monkeypatch.setattr(products, "_has_vectors_but_no_amx", lambda: True)


@pytest.fixture
def without_avx512(own_products, monkeypatch):
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        monkeypatch.setattr(library, "_FLAGS", (*library._FLAGS, "-mno-avx512f"))
        monkeypatch.setattr(library, "_load", library.cache(library._load.__wrapped__))


@pytest.fixture
def other_amx(own_products, monkeypatch):
    """Builds without AMX on a CPU that has it, and with emulated AMX on one that lacks it."""
    if not torch.cpu._is_avx512_bf16_supported():
        pytest.skip("both builds need AVX-512 BF16")
    if emulated := not torch.cpu._init_amx():
        header = Path(__file__).with_name("emulated_amx.h")
        monkeypatch.setattr(library, "_FLAGS", (*library._FLAGS, "-include", str(header)))
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: emulated)
    monkeypatch.setattr(library, "_load", library.cache(library._load.__wrapped__))
    assert library.kernels_for(torch.zeros(1, dtype=torch.bfloat16)).uses_amx == emulated


@pytest.fixture(
    params=["own_products", pytest.param("other_amx", marks=pytest.mark.thorough), "without_avx512"],
    ids=["widest", "other_amx", "narrow"],
)
def build(request):
    request.getfixturevalue(request.param)


@pytest.fixture(params=list(TOLERANCE), ids=str)
def dtype(request, build):
    assert library.kernels_for(torch.zeros(1, dtype=request.param))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield request.param


@pytest.fixture(params=[1, 2, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def assert_near(found, wanted, dtype):
    assert found.shape == wanted.shape and wanted.norm() > 0
    assert (found.double() - wanted.double()).norm() <= TOLERANCE[dtype] * wanted.double().norm()


def assert_rounded(found, wanted):
    """Each number is the exact one, rounded once."""
    assert_close(found.double(), wanted, rtol=2**-8 if found.dtype == torch.bfloat16 else 0, atol=1e-3)


def with_gradients(function, *inputs):
    inputs = [one.detach().requires_grad_() for one in inputs]
    output = function(*inputs)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return output, *torch.autograd.grad(output, inputs, weights.to(output.dtype))


@pytest.mark.sampled(every=5)
def test_products_of_any_shape(dtype, threads):
    rng, operand = random.Random(0), library.kernels_for(torch.zeros(1, dtype=dtype)).operand
    for height, depth, width in [
        (48, 1, 1),
        (97, 1601, 16),
        (53, 770, 203),
        (49, 4099, 33),
        *(rng.sample(range(48, 200), 3) for _ in range(4)),
    ]:
        left, total = torch.randn(height, depth + 4).to(operand)[:, 1:-3], torch.randn(height, width).to(operand)
        for right in (torch.randn(depth, width).to(dtype), torch.randn(width, depth).to(dtype).T):
            wanted = left.double() @ right.double()
            assert_rounded(products.matmul(left, right), wanted)
            assert_rounded(products.matmul(left.T.contiguous().T, right, total.clone()), wanted + total)
        packed = products.PackedLinear(right.T.to(operand), total[0])
        for few in (*range(1, 14), 32, height):
            assert_rounded(packed(left[:few]), wanted[:few] + total[0])


@pytest.mark.parametrize(("height", "width"), [(1, 40), (33, 5), (128, 96), (200, 1100)])
def test_a_sum_of_products(height, width, dtype, threads):
    operand = library.kernels_for(torch.zeros(1, dtype=dtype)).operand
    for depths in [(576, 16), (48, 1024, 193), (7, 2048, 2048, 64)]:  # the last is deeper than one pass on AMX
        lefts = [torch.randn(height, depth + 32).to(operand) for depth in depths]
        for left in lefts:
            left[:, -32:] = torch.nan  # which lies beside each row, and must not be read into the sum
        rights = [
            torch.randn(depth, width) if at % 2 else torch.randn(width, depth).T for at, depth in enumerate(depths)
        ]
        terms = [(left[:, :-32], right.to(dtype)) for left, right in zip(lefts, rights, strict=True)]
        found = products.sum_of_products(terms)
        assert_near(found, sum(left.double() @ right.double() for left, right in terms), operand)


def test_a_packed_layer_gives_a_row_the_same_outputs_in_any_batch(dtype, threads):
    inputs = torch.randn(200, 100).to(library.kernels_for(torch.zeros(1, dtype=dtype)).operand)
    layer = products.PackedLinear(torch.randn(70, 100).to(inputs.dtype), None)
    assert all(torch.equal(layer(inputs[:height]), layer(inputs)[:height]) for height in (1, 32, 40))


@pytest.mark.parametrize("name", ["norm", "swiglu", "rotate"])
def test_row_kernels_and_their_gradients(name, dtype, monkeypatch):
    gain, (cos, sin) = torch.randn(38), torch.randn(2, 500, 1, 38).to(dtype)
    function = {
        "norm": lambda x: rows.rms_norm(x.unflatten(1, (-1, 38))[:, 1:], gain, 1e-2),
        "swiglu": lambda x: rows.swiglu(*(20 * x).chunk(2, dim=1)),
        "rotate": lambda x: rows.rotate(x[:, 38:].unflatten(1, (-1, 38)), cos, sin),
    }[name]
    inputs = torch.randn(500, 3 * 38).to(dtype)
    found = with_gradients(function, inputs)
    monkeypatch.setenv("ETUDE_KERNELS", "0")
    for ours, plain in zip(found, with_gradients(function, inputs), strict=True):
        assert_near(ours, plain, dtype)


@pytest.mark.parametrize("wanted", ["0", "1"], ids=["plain", "kernel"])
def test_softmax_is_exact_to_its_precision_bans_wholly_and_keeps_nan(wanted, dtype, monkeypatch):
    monkeypatch.setenv("ETUDE_KERNELS", wanted)
    logits = (8 * torch.randn(5, 4099)).to(dtype)
    logits[:, 7], logits[3, 4098], logits[4, 9] = -torch.inf, torch.nan, torch.inf
    exact = (logits[:3].double() / 0.7).log_softmax(-1)
    probabilities = logits.clone()
    largest, normaliser, entropy = rows.softmax_(probabilities, 0.7)
    assert_close(probabilities[:3].double(), exact.exp(), atol=1e-30, rtol=2 * TOLERANCE[dtype])
    assert_close(((logits - largest[:, None]) / 0.7 - normaliser[:, None])[:3], exact.float(), atol=2e-5, rtol=1e-6)
    assert_close(entropy[:3], -(exact.exp() * exact).nansum(-1).float())
    assert not probabilities[:3, 7].any() and entropy[3:].isnan().all()


@pytest.mark.parametrize(("heads", "num_kv_heads", "width"), [(9, 3, 64), (2, 2, 16), (7, 1, 48), (3, 1, 6)])
@pytest.mark.sampled(every=5)
def test_attention_over_a_pack_and_its_gradient(heads, num_kv_heads, width, dtype, threads):
    trees = [
        Tree(range(37), (range(37, 38), range(38, 54), range(54, 103))),
        Tree(range(103, 104)),
        Tree(range(104, 136), (range(136, 141),)),
        Tree(range(141, 700), (range(700, 733),)),
    ]
    states = [(2 * torch.randn(733, count, width)).to(dtype) for count in (heads, num_kv_heads, num_kv_heads)]
    kernels = library.kernels_for(states[0])
    runs = Runs([(tree.prefix, tree.branches) for tree in trees], kernels.panel)
    found = with_gradients(lambda *own: PackAttention.apply(kernels, runs, 0.2, *own), *states)
    plain = with_gradients(
        lambda *own: plain_attention(*own, trees, AttentionSpec(own[0].shape[1], *own[1].shape[1:], 0.2), None),
        *(one.double() for one in states),
    )
    for ours, theirs in zip(found, plain, strict=True):
        assert_near(ours, theirs, dtype)


@pytest.mark.parametrize("window", [None, 3, 21, 90])
@pytest.mark.parametrize("width", [8, 72, 232])
def test_decoding_attends_and_stores_as_plain_torch_does(width, window, dtype, monkeypatch):
    spec = AttentionSpec(6, 2, width, 0.3, window or NO_WINDOW)
    block, cache = (
        AttentionLayer(1, spec, None),
        Cache(Capacity(3, 150, 6, 20), [spec] * 2, [], torch.zeros(1, dtype=dtype)),
    )
    (prompts,), (replies,) = cache._prompt_stacks, cache._reply_stacks
    prompts.normal_(), replies.normal_()
    places = cache.places([1, 0, 1, 1, 0], [139, 1, 139, 139, 1], [19, 0, 8, 19, 7])
    sharing, before = Sharing.among("abcad", torch.device("cpu")), replies.clone()
    states = torch.randn(4, 10, width).to(dtype).split([6, 2, 2], dim=1)
    found, stored = cache.decoding(places, sharing)(block, *states), replies.clone()
    replies.copy_(before)
    monkeypatch.setenv("ETUDE_KERNELS", "0")
    assert_near(found, cache.decoding(places, sharing)(block, *states), dtype)
    assert torch.equal(stored, replies) and not torch.equal(stored, before)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_the_plain_versions_run(compiler, monkeypatch, tmp_path, notes):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(library, "_load", library.cache(library._load.__wrapped__))
    tiny.assert_equals_plain_pass(tiny.tuned(), tiny.random_groups(0))
    assert notes.text.count("were not built") == 1


@pytest.mark.parametrize(
    ("family", "tuner"),
    [("llama", "lora"), ("gemma3", "lora"), *(("qwen3", kind) for kind in ("adalora", "boft", "reft", "llama_pro"))],
)
@pytest.mark.sampled(every=3)
def test_frozen_weights_that_are_held_in_bfloat16_change_no_number(family, tuner, runs, monkeypatch, without_avx512):
    tiny.network(family).to(torch.bfloat16).save_pretrained(runs.folder / "model")
    tiny.tokenizer().save_pretrained(runs.folder / "model")
    changes = {"model.path": str(runs.folder / "model"), "tuner": tuner, "rollout.group_size": 16, "run.steps": 2}
    network = policies.load_tuned(runs.config(changes), choose_backend("cpu", "float32"), training=True).policy.network
    assert sum(weight.dtype == torch.bfloat16 for weight in network.parameters()) >= 14
    narrow = record(runs.train(changes, "narrow").dir)
    monkeypatch.setattr(policies, "narrow_frozen_weights", lambda network: None)
    assert narrow == record(runs.train(changes, "wide").dir)


def test_a_weight_that_bfloat16_would_round_stays_in_float32(without_avx512):
    network = tiny.network()
    narrow_frozen_weights(network)
    assert {weight.dtype for weight in network.parameters()} == {torch.float32}


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("depth", "columns"), [(64, 101), (40, 3), (3, 70)])
def test_a_grouped_product_equals_one_product_for_each_expert(depth, columns, stored):
    counts, generator = [0, 1, 6, 0, 35, 150], torch.Generator().manual_seed(0)
    left, total = (torch.randn(sum(counts), width, generator=generator) for width in (depth, columns))
    right, ends = torch.randn(6, depth, columns, generator=generator).to(stored), torch.tensor(counts).cumsum(0).int()
    wanted = torch.cat([rows @ own.float() for rows, own in zip(left.split(counts), right, strict=True)])
    for laid_out in (right, right.mT.contiguous().mT):
        for ops in (CPU_OPS, Ops()):
            torch.testing.assert_close(ops.grouped_matmul(left, laid_out, ends), wanted, atol=1e-4, rtol=0)
            found = ops.grouped_matmul(left, laid_out, ends, total.clone())
            torch.testing.assert_close(found, wanted + total, atol=1e-4, rtol=0)
