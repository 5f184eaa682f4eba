"""Heads and embeddings with more rows than the tokenizer has tokens, or fewer."""

import peft
import pytest
import tiny
import torch
import transformers
from tiny_runs import write_rows
from torch.testing import assert_close

import etude
from etude.engines.interface import Request, SamplingParams, Vocabulary, complete
from etude.engines.local import local_engine
from etude.errors import UserError
from etude.loading.policies import load_tuned
from etude.model.backend import choose_backend

ROWS = [{"prompt": "1+1?", "answer": 2}] * 3 + [{"prompt": "new <tool>?", "answer": 2}]


def larger_tokenizer(folder, **kind):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<tool>"], **kind)
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize("fast", [True, False])
def test_rows_of_the_head_that_have_no_token_have_probability_0(fast, runs):
    path = tiny.save_model(runs.folder / "model", vocab_size=2 * tiny.VOCABULARY)
    policy = load_tuned(
        runs.config({"model.path": path, "model.fast_path": fast}), choose_backend("cpu", "float32")
    ).policy
    engine = local_engine(policy, Vocabulary(frozenset(), str), 999, 8)
    engine.refresh(policy)
    [samples] = complete(engine, [Request((5, 6), tuple(range(8)), SamplingParams(8))])
    assert max(max(sample.tokens) for sample in samples) < tiny.VOCABULARY
    path = samples[0].trajectory((5, 6), ())
    logits = policy.network(torch.tensor([path.tokens[:-1]])).logits[0, 1:, : tiny.VOCABULARY]
    wanted = logits.log_softmax(1)[range(8), path.tokens[2:]]
    assert_close(policy.logprobs([[path]], 1.0), wanted, atol=1e-4, rtol=0)
    assert_close(torch.tensor(path.sampler_logprobs), wanted, atol=1e-4, rtol=0)


def test_a_token_past_the_embedding_is_refused_by_name_if_a_row_or_the_template_uses_it(runs, command):
    larger_tokenizer(path := tiny.save_model(runs.folder / "model"))
    assert runs.train({"model.path": path, "run.steps": 1}, "unused").step == 1
    (runs.folder / "chat.jinja").write_text("<tool>" + tiny.TEMPLATE)
    uses = {"data.train_files": write_rows(runs.folder / "rows.jsonl", ROWS), "data.chat_template": "chat.jinja"}
    for key, value in uses.items():
        code, *said = command("check", runs.yaml({"model.path": path, key: value}))
        assert code == 2 and "<tool>" in "".join(said) and "resize_token_embeddings" in "".join(said)


@pytest.mark.parametrize("fast", [True, False])
def test_such_a_token_that_turns_up_later_is_named_too(fast):
    with pytest.raises(UserError, match=f"token {tiny.VOCABULARY}"):
        tiny.policy(tiny.network(), fast=fast).logprobs([[tiny.trajectory([5, tiny.VOCABULARY], [6])]], 1.0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", {}),
        pytest.param("qwen3", {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}, marks=pytest.mark.thorough),
        pytest.param("llama", {"trainable_token_indices": [tiny.VOCABULARY]}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_an_adapter_that_added_tokens_trains_and_exports(family, settings, runs, command):
    base, network, folder = tiny.save_model(runs.folder / "base", family), tiny.network(family), runs.folder / "adapter"
    network.resize_token_embeddings(tiny.VOCABULARY + 1, mean_resizing=False)
    made = peft.get_peft_model(network, peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | settings)).eval()
    tiny.disturb(weight for weight in made.parameters() if weight.requires_grad)
    made.save_pretrained(folder, save_embedding_layers="modules_to_save" not in settings)
    larger_tokenizer(folder)
    changes = {"model.path": base, "model.adapter": str(folder), "tuner": "peft", "run.steps": 2}
    changes["data.train_files"] = write_rows(runs.folder / "rows.jsonl", ROWS)
    path = tiny.trajectory([5, tiny.VOCABULARY], [tiny.VOCABULARY, 6])
    policy = load_tuned(runs.config(changes), choose_backend("cpu", "float32")).policy
    assert_close(policy.logprobs([[path]], 1.0), tiny.one_at_a_time(made, [path]), atol=1e-4, rtol=0)

    run = runs.train(changes)
    assert any(line.get("grad_norm") for line in run.metrics)
    assert command("export", run.dir, "whole")[0] == command("export", run.dir, "small", "--adapter")[0] == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained("whole")
    assert_close(*(tiny.one_at_a_time(one, [path]) for one in (exported, etude.load(run.dir)[0])), atol=1e-4, rtol=0)
