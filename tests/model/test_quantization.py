"""Loading a model quantised, or as it was published, and its fast path against a plain model of the same values."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from etude.errors import UserError
from etude.kernels.lazy import LazyWeight, dense
from etude.kernels.quantized import Quantized, quantize
from etude.model.backend import choose_backend
from etude.model.loading import load_network, open_network, weights_fingerprint
from etude.model.quantization import make_plain

PUBLISHED = Path(__file__).parents[1] / "published"
CPU = choose_backend("cpu", "float32")


def quantised_names(network):
    return {name for name, weight in network.named_parameters() if isinstance(weight, Quantized)}


def assert_same_weights(found, wanted):
    found, wanted = (dict(one.named_parameters()) for one in (found, wanted))
    assert found.keys() == wanted.keys()
    for name, weight in wanted.items():
        assert torch.equal(dense(found[name]), dense(weight)), name


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt-oss", "gpt2", "gemma4", "qwen3.5-moe", "granite-moe"])
@pytest.mark.sampled(every=2)
def test_weights_that_are_read_one_at_a_time_are_those_that_transformers_loads(family, tmp_path):
    tiny.network(family).save_pretrained(tmp_path, max_shard_size="20KB")
    whole, opened = load_network(str(tmp_path), CPU), open_network(str(tmp_path), CPU)
    assert sum(isinstance(weight, LazyWeight) for weight in opened.parameters()) > 4
    assert_same_weights(opened, whole)
    paths = tiny.flat(tiny.random_groups(0))[:2]
    assert_close(tiny.one_at_a_time(opened, paths), tiny.one_at_a_time(whole, paths))
    assert opened.generation_config.eos_token_id == whole.generation_config.eos_token_id

    small = load_network(str(tmp_path), CPU, "int8")
    names = quantised_names(small)
    assert len(names) > 7 and not [name for name in names if "embed_tokens" in name or "lm_head" in name]
    for name, weight in whole.named_parameters():
        gap = (small.get_parameter(name) - weight).norm()
        assert 0 < gap < 0.01 * weight.norm() if name in names else gap == 0, name


@pytest.mark.parametrize("family", tiny.FAST)
@pytest.mark.sampled(every=4)
def test_the_fast_path_computes_what_a_plain_model_of_the_same_values_does(family):
    small, plain = (tiny.tuned(family, quantize="nf4") for _ in range(2))
    groups = tiny.random_groups(0)
    ours, theirs = small.logprobs(groups, 0.7), tiny.one_at_a_time(make_plain(plain.network), tiny.flat(groups), 0.7)
    assert quantised_names(small.network) and not quantised_names(plain.network)
    assert_close(ours, theirs, atol=5e-5, rtol=1e-5)
    ours, theirs = tiny.gradient(small, ours), tiny.gradient(plain, theirs)
    assert (ours - theirs).norm() < 5e-5 * theirs.norm()


def test_the_fingerprint_is_the_same_in_any_precision_and_tells_the_formats_apart(tmp_path):
    tiny.save_model(tmp_path)

    def fingerprint(dtype, kind):
        network = load_network(str(tmp_path), choose_backend("cpu", dtype), kind)
        return weights_fingerprint(dict(network.named_parameters()))

    assert fingerprint("float32", "nf4") == fingerprint("bfloat16", "nf4") != fingerprint("float32", "int8")


@pytest.mark.parametrize("name", ["nf4", "fp4-nested", "int8"])
def test_a_folder_of_bitsandbytes_stays_small_and_has_the_values_that_it_reads(name):
    network = load_network(str(PUBLISHED / name), CPU)
    assert len(quantised_names(network)) == 7
    assert_close(dense(network.model.layers[0].mlp.down_proj.weight), load_file(PUBLISHED / "values.safetensors")[name])
    assert not quantised_names(load_network(str(PUBLISHED / name), CPU, keep_quantized=False))


def publish(folder, family, settings, encode):
    """Saves a tiny model, with each tensor replaced by those that `encode` gives for it."""
    tiny.save_model(folder, family, **({"intermediate_size": 64} if family == "gpt-oss" else {}))
    tensors = load_file(folder / "model.safetensors")
    encoded = {key: one.contiguous() for name, tensor in tensors.items() for key, one in encode(name, tensor).items()}
    save_file(encoded, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return str(folder)


def in_fp8(scale_name, grid):
    def encode(name, tensor):
        if not name.endswith("proj.weight"):
            return {name: tensor}
        scales = torch.rand(grid(*tensor.shape), generator=torch.Generator().manual_seed(len(name))) / 100
        return {name: (100 * tensor).to(torch.float8_e4m3fn), f"{name}_{scale_name}": scales}

    return encode


def in_mxfp4(name, tensor):
    if tensor.dim() < 3:
        return {name: tensor}
    shape, generator = (len(tensor), tensor.shape[2], tensor.shape[1] // 32), torch.Generator().manual_seed(0)
    return {
        f"{name}_blocks": torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8),
        f"{name}_scales": torch.randint(121, 125, shape, generator=generator, dtype=torch.uint8),
    }


BY_BLOCKS = {"quant_method": "fp8", "weight_block_size": [8, 16], "activation_scheme": "dynamic"}
FOLDERS = {
    "fp8": ("qwen3", BY_BLOCKS, in_fp8("scale_inv", lambda rows, columns: (rows // 8, columns // 16))),
    "fp8 experts": ("qwen3-moe", BY_BLOCKS, in_fp8("scale_inv", lambda rows, columns: (rows // 8, columns // 16))),
    "mxfp4": ("gpt-oss", {"quant_method": "mxfp4"}, in_mxfp4),
}


@pytest.mark.parametrize("case", FOLDERS)
def test_fp8_and_mxfp4_stay_small_and_have_the_values_that_transformers_widens_them_to(case, tmp_path):
    path = publish(tmp_path, *FOLDERS[case])
    network = load_network(path, CPU)
    ending = ("proj", "proj.weight") if case != "mxfp4" else ("proj",)
    assert quantised_names(network) == {name for name, _ in network.named_parameters() if name.endswith(ending)}
    widening = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if case == "mxfp4" else {}
    assert_same_weights(
        network, transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, **widening)
    )


@pytest.mark.parametrize("block", [None, [12, 20]], ids=str)
def test_fp8_with_a_scale_for_each_row_or_with_ragged_blocks(block, tmp_path):
    group = {"weights": {"num_bits": 8, "type": "float", "block_structure": block}}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"all": group}}
    tall, wide = block or (1, 48)
    path = publish(
        tmp_path, "llama", settings, in_fp8("scale", lambda rows, size: (-(-rows // tall), -(-size // wide)))
    )
    name, saved = "model.layers.1.mlp.down_proj.weight", load_file(tmp_path / "model.safetensors")
    scales = saved[f"{name}_scale"][torch.arange(32)[:, None] // tall, torch.arange(48) // wide]
    assert torch.equal(dense(load_network(path, CPU).get_parameter(name)), saved[name].float() * scales)
    smaller = load_network(path, CPU, "nf4").get_parameter(name)
    assert torch.equal(smaller.read(), quantize(saved[name].float() * scales, "nf4").read())


def test_fp8_without_its_scales_is_refused(tmp_path):
    path = publish(tmp_path, "llama", BY_BLOCKS, in_fp8("factor", lambda *shape: (1,)))
    with pytest.raises(UserError, match="in FP8, and no scale"):
        load_network(path, CPU)


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_check_refuses_another_format_and_says_what_to_use(method, runs, command, tmp_path):
    path = publish(tmp_path / method, "llama", {"quant_method": method, "bits": 4}, lambda name, tensor: {name: tensor})
    status, _, output = command("check", runs.yaml({"model.path": path}))
    assert status == 2 and f"quantised as {method}" in output and "model.quantize=nf4" in output


@pytest.mark.parametrize(("case", "tuner"), [("nf4", "lora"), ("int8", "full"), ("mxfp4", "lora")])
def test_a_published_folder_trains_and_exports_as_an_ordinary_model(case, tuner, runs, command, tmp_path):
    folder = tmp_path / case
    if case in FOLDERS:
        publish(folder, *FOLDERS[case])
    else:
        tiny.tokenizer().save_pretrained(shutil.copytree(PUBLISHED / case, folder))
    changes = {"model.path": str(folder), "tuner": tuner, "run.steps": 2}
    assert ("Quantised:" in command("check", runs.yaml(changes))[1]) == (tuner == "lora")
    run = runs.train(changes)
    assert run.metrics[-1]["sampler/logprob_gap"] < 1e-4 < max(line.get("grad_norm", 0) for line in run.metrics)
    assert command("export", run.dir, tmp_path / "out")[0] == 0
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
