"""`etude export RUN model.gguf`, held to the real llama.cpp where that is installed."""

import copy
import shutil
import sys
from pathlib import Path

import gguf
import llama_cpp
import pytest
import tiny
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import etude
from etude.api.export.gguf.families import FAMILIES, Unconvertible, settings_of
from etude.api.export.gguf.vocabulary import Vocabulary, splitters
from etude.api.export.gguf.writing import write_gguf
from etude.runs.folder import RunFolder

with_llama_cpp = pytest.mark.skipif(not llama_cpp.PROGRAM, reason="llama.cpp's llama-server is not on the PATH")

TEXT = "They'RE sure it's 1234567 or 12.5/3, in camelCase: HTTPServer!\n\n\tdef f(x):\r\n    return naïve 数学 🙂  "
SYSTEM = "It's brief\xa0:\n\\x41\u200d\U000e0067."
SPECIAL = ["<end>", "<start>", "<over>"]
TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }} {{ m.content }}<over>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant {% endif %}"
)


def bpe(splitter="qwen2"):
    """Returns a tokenizer whose merges cross the places where text is split, so that a wrong split shows."""
    core = Tokenizer(models.BPE(ignore_merges=splitter == "llama-bpe"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([TEXT[at : at + 4] for at in range(len(TEXT))], trainer)
    core.pre_tokenizer = splitters()["dbrx" if splitter == "llama-bpe" else splitter]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE)


def sentencepiece(kind):
    """Returns Llama 2's or Gemma's tokenizer, in which any two tokens that make a third are a merge."""
    text = TEXT.replace(" ", "▁")
    pieces = dict.fromkeys(text[at : at + size] for size in (1, 2, 3) for at in range(text.index("🙂") - size + 1))
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    merges = [(one[:at], one[at:]) for one in pieces for at in range(1, len(one)) if {one[:at], one[at:]} <= {*pieces}]
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    special |= {"mask_token": "<unk>"} if kind == "Gemma" else {}
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return getattr(transformers, f"{kind}Tokenizer")(vocab=vocabulary, merges=merges, add_bos_token=True, **special)


def windows(period):
    kinds = ["sliding_attention"] * (period - 1) + ["full_attention"]
    return {"sliding_window": 5, "num_hidden_layers": period, "layer_types": kinds}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **settings}, "max_position_embeddings": 1024}


SHORT = {"original_max_position_embeddings": 256}
GEMMA3 = {"full_attention": rope("linear", factor=2.0), "sliding_attention": rope("default", rope_theta=30.0)}
OLMO3 = {"full_attention": rope("yarn", factor=4.0, **SHORT), "sliding_attention": rope("default")}
LONG = rope("longrope", short_factor=[1.5, 2.0], long_factor=[3.0, 9.0], partial_rotary_factor=0.5, **SHORT) | SHORT
CASES = {
    "llama": ("llama", rope("llama3", factor=8.0, low_freq_factor=4.0, high_freq_factor=32.0, **SHORT)),
    "llama, biased": ("llama-biased-scaled", rope("yarn", factor=4.0, **SHORT)),
    "mistral": ("mistral", {"sliding_window": 512, "head_dim": 16}),
    "mixtral": ("mixtral", {}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]}),
    "qwen2": ("qwen2", {"use_sliding_window": False, "layer_types": None}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3-moe", {"mlp_only_layers": [], "norm_topk_prob": True}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 8}),
    "gemma3_text": (
        "gemma3",
        windows(6)
        | {"query_pre_attn_scalar": 8, "rope_parameters": {k: v["rope_parameters"] for k, v in GEMMA3.items()}},
    ),
    "phi3": ("phi3", LONG),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", windows(4) | {"rope_parameters": {k: v["rope_parameters"] for k, v in OLMO3.items()}}),
    "olmoe": ("olmoe", {"clip_qkv": None, "num_key_value_heads": 4}),
    "granite": ("granite", {}),
    "granitemoe": ("granite-moe", {}),
}


def written(folder, network, tokenizer):
    vocabulary = Vocabulary.of(tokenizer, network.config.vocab_size)
    write_gguf(folder / "model.gguf", network, vocabulary, {tokenizer.eos_token_id}, "f32", "tiny", 1)
    return folder / "model.gguf"


def assert_same_logprobs(ask, network, tokens, vocabulary, tolerance=0.02):
    answer = ask("/completion", prompt=tokens, n_predict=1, n_probs=50, temperature=0, logit_bias=[[10, 100]])
    top = answer["completion_probabilities"][0]["top_logprobs"]
    wanted = network(input_ids=torch.tensor([tokens])).logits[0, -1, :vocabulary].log_softmax(-1)
    assert len(top) == 50
    assert [one["logprob"] for one in top] == pytest.approx(wanted[[one["id"] for one in top]].tolist(), abs=tolerance)


def test_every_family_has_a_case():
    assert {tiny.FAST[family][0] for family, _ in CASES.values()} == set(FAMILIES)


@with_llama_cpp
@pytest.mark.parametrize("case", CASES)
@pytest.mark.sampled(every=4)
def test_llama_cpp_gives_the_logprobs_that_transformers_does(case, tmp_path):
    tokenizer, (family, changes) = bpe(), copy.deepcopy(CASES[case])
    network = tiny.network(family, vocab_size=len(tokenizer) + 7, **changes)
    with llama_cpp.serving(written(tmp_path, network, tokenizer), *llama_cpp.EXACT) as ask:
        assert_same_logprobs(ask, network, tokenizer.encode(TEXT), len(tokenizer))


@with_llama_cpp
@pytest.mark.parametrize("case", [case for case in CASES if case != "gemma2"])
@pytest.mark.sampled(every=11)
def test_llama_cpp_reads_a_head_that_is_tied_or_not_against_the_familys_custom(case, tmp_path):
    tokenizer, (family, changes) = bpe(), copy.deepcopy(CASES[case])
    changes["tie_word_embeddings"] = not tiny.network(family).config.tie_word_embeddings
    network = tiny.network(family, vocab_size=len(tokenizer) + 7, **changes)
    with llama_cpp.serving(written(tmp_path, network, tokenizer), *llama_cpp.EXACT) as ask:
        assert_same_logprobs(ask, network, tokenizer.encode(TEXT), len(tokenizer))


def test_a_gemma_2_whose_head_was_adapted_is_refused(runs, command, tmp_path):
    tokenizer = bpe()
    base = tiny.save_model(tmp_path / "base", "gemma2", vocab_size=len(tokenizer), **CASES["gemma2"][1])
    tokenizer.save_pretrained(base)
    run = runs.train({"model.path": base, "tuner.target_modules": "lm_head", "run.steps": 1, "data.val_files": None})
    code, _, error = command("export", run.dir, "new/model.gguf")
    assert code == 2 and "its head differs from its embedding" in error and not Path("new").exists()


@with_llama_cpp
@pytest.mark.parametrize("kind", ["Llama", "Gemma", "llama-bpe", *splitters()])
@pytest.mark.sampled(every=4)
def test_llama_cpp_gives_the_tokens_that_transformers_does(kind, tmp_path):
    tokenizer = sentencepiece(kind) if kind.istitle() else bpe(kind)
    tokenizer.add_tokens(["<think>"])
    text = f"{TEXT}é{tokenizer.eos_token}<think>" + "sure" * (kind != "Llama")
    network = tiny.network(vocab_size=len(tokenizer))
    assert Vocabulary.of(tokenizer, len(tokenizer)).splitter == (None if kind.istitle() else kind)
    with llama_cpp.serving(written(tmp_path, network, tokenizer)) as ask:
        assert ask("/tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text)
        assert ask("/detokenize", tokens=tokenizer.encode(TEXT, add_special_tokens=False))["content"].endswith(TEXT)


@pytest.fixture
def run(runs, tmp_path):
    """Its turns end with another token than its documents, and it has a system prompt."""
    tokenizer = bpe()
    tiny.save_model(tmp_path / "base", vocab_size=len(tokenizer), intermediate_size=64)
    tokenizer.save_pretrained(tmp_path / "base")
    return runs.train({"model.path": str(tmp_path / "base"), "data.system_prompt": SYSTEM, "optim.lr": 0.03})


@with_llama_cpp
def test_llama_cpp_prompts_replies_and_stops_as_the_run_did(run, command):
    assert command("export", run.dir, "out/model.gguf", "--dtype=float32")[0] == 0
    assert [file.name for file in Path("out").iterdir()] == ["model.gguf"]
    network, tokenizer = etude.load(run.dir)
    with llama_cpp.serving("out/model.gguf", *llama_cpp.EXACT) as ask:
        assert_same_logprobs(ask, network, tokenizer.encode(TEXT), len(tokenizer))
        for logged in RunFolder(run.dir).episodes("validation", 3):
            asked = [{"role": "user", "content": logged["prompt"]}]
            prompt = ask("/apply-template", messages=asked)["prompt"]
            assert prompt == tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
            assert prompt == f"<start>system {SYSTEM}<over><start>user {logged['prompt']}<over><start>assistant "
        for end in ("<end>", "<over>"):
            forced = [[tokenizer.convert_tokens_to_ids(end), 100]]
            assert ask("/completion", prompt=prompt, n_predict=6, logit_bias=forced)["stop_type"] == "eos"


@with_llama_cpp
def test_llama_cpp_does_not_turn_on_the_thinking_that_the_run_turned_off(runs, command, tmp_path):
    tokenizer = bpe()
    tokenizer.chat_template += "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
    tokenizer.save_pretrained(base := tiny.save_model(tmp_path / "base", vocab_size=len(tokenizer)))
    changes = {"model.path": base, "data.chat_template_kwargs": {"enable_thinking": False}, "run.steps": 1}
    assert command("export", runs.train(changes | {"data.val_files": None}).dir, "model.gguf")[0] == 0
    with llama_cpp.serving("model.gguf") as ask:
        prompt = ask("/apply-template", messages=[{"role": "user", "content": "hi"}])["prompt"]
    assert prompt == "<start>user hi<over><start>assistant <think></think>"


@with_llama_cpp
@pytest.mark.parametrize(("kind", "tolerance"), [("q8_0", 0.3), ("q6_k", 0.3)])
def test_llama_cpp_runs_a_quantised_file(kind, tolerance, run, command):
    assert command("export", run.dir, "model.gguf", "--quantize", kind)[0] == 0
    assert gguf.LlamaFileType(gguf.GGUFReader("model.gguf").fields["general.file_type"].contents()).name.endswith(
        kind.upper()
    )
    network, tokenizer = etude.load(run.dir)
    with llama_cpp.serving("model.gguf") as ask:
        assert_same_logprobs(ask, network, tokenizer.encode(TEXT), len(tokenizer), tolerance)
    assert command("export", run.dir, "model.gguf", "--overwrite")[0] == 0


def test_the_file_holds_the_trained_weights_and_replaces_only_an_export(run, command, tmp_path, monkeypatch):
    code, _, said = command("export", run.dir, "model.gguf", "--quantize=Q8_0")
    assert code == 0 and "Rounding its weights moves the logits" in said
    tensors = {one.name: one for one in gguf.GGUFReader("model.gguf").tensors}
    stored, trained = tensors["blk.1.ffn_down.weight"], etude.load(run.dir)[0].model.layers[1].mlp.down_proj.weight
    assert (stored.tensor_type.name, tensors["output_norm.weight"].tensor_type.name) == ("Q8_0", "F32")
    torch.testing.assert_close(
        torch.tensor(gguf.dequantize(stored.data, stored.tensor_type)), trained, atol=5e-3, rtol=0
    )
    assert str(tmp_path).encode() not in (whole := Path("model.gguf").read_bytes())

    Path("mine.gguf").write_bytes(b"GGUF, and not Etude's")
    Path("folder.gguf").mkdir()
    monkeypatch.setattr(shutil, "which", lambda program: None)
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensors_to_file", lambda _: Path("/dev/full").write_bytes(b"x"))
    before = set(Path().iterdir())
    for arguments, cause in [
        (["model.gguf"], "already exists"),
        (["model.gguf", "--overwrite"], "No space left"),
        (["new/model.gguf"], "No space left"),
        (["mine.gguf", "--overwrite"], "was not written by an export"),
        (["folder.gguf", "--overwrite"], "is a folder"),
        (["new.gguf", "--quantize=q8"], "Did you mean q8_0?"),
        (["new.gguf", "--quantize=q4_k_m"], "needs llama.cpp's llama-quantize"),
        (["new.gguf", "--adapter"], "holds the whole model"),
        (["new", "--quantize=q8_0"], "ends in .gguf"),
    ]:
        code, _, error = command("export", run.dir, *arguments)
        assert code and cause in error
    assert set(Path().iterdir()) == before and Path("model.gguf").read_bytes() == whole


def test_a_run_on_quantised_weights_is_written_as_it_was_trained(run, runs, command):
    small = runs.train({"model.path": str(runs.folder / "base"), "model.quantize": "nf4", "run.steps": 1}, "small")
    assert command("export", small.dir, "model.gguf", "--quantize=f32")[0] == 0
    stored = next(one for one in gguf.GGUFReader("model.gguf").tensors if one.name == "blk.1.ffn_down.weight")
    torch.testing.assert_close(torch.tensor(stored.data), etude.load(small.dir)[0].model.layers[1].mlp.down_proj.weight)


def test_what_cannot_be_converted_is_refused_before_anything_is_written(runs, command, tmp_path, monkeypatch):
    run = runs.train({"run.steps": 1})
    other = runs.train({"run.steps": 1, "model.path": tiny.save_model(tmp_path / "gpt2", "gpt2")}, "other")
    monkeypatch.setattr("etude.api.export.gguf.load_tuned", None)
    for folder, cause in ((run.dir, "its tokenizer is of the kind WordLevel"), (other.dir, "it is a gpt2 model")):
        code, _, error = command("export", folder, "new/model.gguf")
        assert code == 2 and cause in error and not Path("new").exists()
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "needs gguf. Run: pip install" in command("export", run.dir, "model.gguf")[2]


@pytest.mark.parametrize("family", ["smollm3", "gemma2", "gemma3", "olmo3", "olmoe", "qwen3-moe", "dynamic-rope"])
def test_a_variant_that_llama_cpp_would_compute_otherwise_is_refused(family):
    with pytest.raises(Unconvertible, match=r"llama\.cpp has no way to say"):
        settings_of(tiny.network(family).config)


def test_a_tokenizer_that_llama_cpp_would_apply_otherwise_is_refused():
    lowering, other_split = bpe(), bpe()
    lowering.backend_tokenizer.normalizer = normalizers.Lowercase()
    other_split.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    for tokenizer, cause in ((lowering, "changes text"), (other_split, "splits text")):
        with pytest.raises(Unconvertible, match=cause):
            Vocabulary.of(tokenizer, len(tokenizer))
