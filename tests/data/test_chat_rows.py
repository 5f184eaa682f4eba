"""Rows with tools, calls, reasoning, weights or plain text, in the layouts of other trainers."""

import json

import pytest
import torch
from byte_tokenizer import build_tokenizer
from chat_families import ADD, call, tokenizer_for

from etude.chat.prompts import PromptRenderer
from etude.chat.transcripts import ReplySettings, Transcriber
from etude.config.data import DataConfig
from etude.data.loading import load_data
from etude.errors import UserError
from etude.runs.folder import RunFolder

ASK, RESULT, ANSWER = "Add them.", '{"sum": 3}', "It is 3."
ONE, TWO = (call(label=label, first=1) for label in "ab")
BOTH = [ONE["function"], TWO["function"]]


def turns(*pairs, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


def as_openai(one):
    return {"id": "1", "type": "function", "function": {**one, "arguments": json.dumps(one["arguments"])}}


def parts(kind, *values):
    return [{"type": kind, "value": value} for value in values]


LAYOUTS = {
    "openai": {
        "tools": [ADD],
        "messages": [
            *turns(("user", ASK)),
            {"role": "assistant", "content": None, "tool_calls": list(map(as_openai, BOTH))},
            *turns(("tool", RESULT), ("assistant", ANSWER)),
        ],
    },
    "sharegpt": {
        "tools": json.dumps([ADD["function"]]),
        "conversations": turns(
            *[("human", ASK), ("function_call", json.dumps(BOTH)), ("observation", RESULT), ("gpt", ANSWER)],
            keys=("from", "value"),
        ),
    },
    "ms-swift": {
        "tools": json.dumps([ADD]),
        "messages": turns(
            ("user", ASK),
            *(("tool_call", json.dumps(one)) for one in BOTH),
            *[("tool_response", {"sum": 3}), ("assistant", ANSWER)],
        ),
    },
    "typed parts": {
        "Tools": [json.dumps(ADD)],
        "messages": turns(
            ("user", parts("text", ASK)),
            ("assistant", parts("tool_call", *map(json.dumps, BOTH))),
            ("tool", parts("text", RESULT)),
            ("assistant", parts("text", ANSWER)),
        ),
    },
}


@pytest.fixture
def read(write):
    """Returns each sequence of the rows as text, with what is learned in brackets."""

    def read(rows, template="qwen2_5", form="reply", **settings):
        tokenizer = tokenizer_for(template) if template else build_tokenizer()
        config = DataConfig(train_files=str(write(rows)), **{"max_prompt_length": 9999} | settings)
        renderer = PromptRenderer(tokenizer, config)
        transcriber = Transcriber(renderer, config, ReplySettings(form, earlier_turns=form == "reply"))
        read.data = load_data(config, renderer, 0, transcriber)
        episodes = [episode for task in read.data.rows for episode in transcriber.group(task).episodes]
        read.paths = [path for episode in episodes for path in episode.trajectories]
        pieces = [
            [
                f"⟦{tokenizer.decode([token])}⟧" if at in path.actions else tokenizer.decode([token])
                for at, token in enumerate(path.tokens)
            ]
            for path in read.paths
        ]
        return ["".join(own).replace("⟧⟦", "") for own in pieces]

    return read


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_trace_is_learned_as_the_template_writes_it(layout, read):
    trace = turns(("user", ASK), ("assistant", ""), ("tool", RESULT), ("assistant", ANSWER))
    trace[1]["tool_calls"] = [ONE, TWO]
    wanted = tokenizer_for("qwen2_5").apply_chat_template(trace, tools=[ADD], tokenize=False).removesuffix("\n")
    calls = "\n".join(f"<tool_call>\n{json.dumps(one)}\n</tool_call>" for one in BOTH)
    for reply in (calls, ANSWER):
        wanted = wanted.replace(f"{reply}<|im_end|>", f"⟦{reply}<|im_end|>⟧")
    assert read([LAYOUTS[layout]]) == [wanted]
    assert any("what is learned is from every assistant turn" in line for line in read.data.report)


def test_a_call_with_null_content_is_learned_under_mistrals_template(read):
    assert (
        '⟦[TOOL_CALLS]add[ARGS]{"label": "a", "first": 1}[TOOL_CALLS]'
        in read([LAYOUTS["openai"]], "mistral_medium_3_5")[0]
    )


@pytest.mark.parametrize("template", ["llama3_1", "gptoss"])
def test_a_row_with_parallel_calls_is_dropped_by_name_where_the_template_writes_one(template, read):
    assert len(read([LAYOUTS["openai"], {"messages": turns(("user", ASK), ("assistant", ANSWER))}], template)) == 1
    assert "writes only one" in read.data.warnings[0]


def test_accents_are_composed_in_thoughts_and_calls_as_in_the_prompt(read):
    apart = "u\u0308"
    reply = {"role": "assistant", "reasoning_content": apart, "tool_calls": [call(label=apart)]}
    read([{"messages": [*turns(("user", apart)), reply]}])
    assert tokenizer_for("qwen2_5").decode(read.paths[0].tokens).count("\u00fc") == 3
    assert "\u00fc" in read.data.rows[0].answer


def test_each_row_is_shown_its_own_tools(load, write):
    rows = [{"prompt": name, "tools": [{"name": f"tool_{name}"}]} for name in "ab"] + [{"prompt": "c", "tools": None}]
    renderer = PromptRenderer(tokenizer_for("qwen2_5"), DataConfig())
    texts = [renderer.render(task).text for task in load(str(write(rows))).rows]
    assert [[name in text for name in ("tool_a", "tool_b", "<tools>")] for text in texts] == [
        [1, 0, 1],
        [0, 1, 1],
        [0, 0, 0],
    ]


def test_schemas_in_the_config_are_shown_and_start_no_second_turn(runs, command):
    changes = {"rollout.tools": [{"name": "look", "description": "looks"}], "run.steps": 1}
    assert "look?? looks" in command("check", runs.yaml(changes))[1].replace("<unknown>", "?")
    run = runs.train(changes)
    assert "turns" not in run.metrics[-1] and command("train", run.dir, "run.steps=2")[0] == 0


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a", "completion": "b", "tools": "a hammer"}, "JSON schemas like"),
        ({"messages": turns(("user", "a"), ("function_call", "not JSON"))}, "Write it like"),
        ({"messages": turns(("user", "a"), ("tool_call", '{"name": "f", "arguments": "{x"}'))}, "not a JSON object"),
        ({"messages": [*turns(("user", "a")), {"role": "assistant", "content": "b", "weight": -1}]}, "from 0 up"),
    ],
)
def test_a_bad_row_is_named_with_the_cause(row, cause, read):
    with pytest.raises(UserError, match=f"train.jsonl.*1.*{cause}"):
        read([row])


def weighted(*weights):
    exchanges = (
        ({"role": "user", "content": "q"}, {"role": "assistant", "content": "a", "loss_weight": w}) for w in weights
    )
    return {"messages": [message for exchange in exchanges for message in exchange]}


def test_a_turn_with_no_weight_is_not_learned(read):
    assert read([weighted(0, 1)], None) == ["[user]q</s>[assistant]a</s>[user]q</s>[assistant]⟦a</s>⟧"]


def test_a_turns_weight_scales_its_loss(runs, write):
    def loss(*weights):
        name = "-".join(map(str, weights))
        data = {"data.train_files": str(write([weighted(*weights)], f"{name}.jsonl")), "data.val_files": None}
        return runs.train({"algorithm": "sft", "run.steps": 1} | data, name).metrics[-1]["loss"]

    # Each turn has two tokens, and the loss is a mean over the tokens that are learned.
    assert loss(0.5, 2) == pytest.approx((0.5 * loss(1, 0) + 2 * loss(0, 1)) / 2)


def test_pairs_of_whole_conversations(read):
    row = {
        f"{side}_messages": turns(("user", parts("text", "q")), ("assistant", parts("text", side)))
        for side in ("chosen", "rejected")
    }
    assert read([row], None, "pair") == [f"[user]q</s>[assistant]⟦{side}</s>⟧" for side in ("chosen", "rejected")]


def test_reasoning_in_a_part_is_learned(read):
    row = {"messages": turns(("user", "q"), ("assistant", [*parts("reasoning", "Hm."), *parts("text", "a")]))}
    assert read([row], None) == ["[user]q</s>[assistant]⟦<think>\nHm.\n</think>\n\na</s>⟧"]


def test_plain_text_is_packed_and_every_token_is_learned_once(read):
    rows = [{"text": text} for text in ("ab", "cd</s>", "efghijklmno", "p")]
    sequences = read(rows, None, max_reply_length=7)
    assert sequences == ["<s>⟦ab</s>⟧", "<s>⟦cd</s>⟧", "<s>⟦efghijk⟧", "k⟦lmno</s>⟧", "<s>⟦p</s>⟧"]
    assert len(read.data.rows) == 3 and "kept 4 of 4 rows" in " ".join(read.data.report)


def test_documents_as_ms_swift_and_llamafactory_keep_them(read, load, tmp_path):
    rows = [{"messages": turns(("assistant", text))} for text in ("ab", "cd")]
    assert read(rows, None) == ["<s>⟦ab</s>⟧", "<s>⟦cd</s>⟧"]
    (file := tmp_path / "wiki.txt").write_bytes("\ufeffé b\r\n\r\n c".encode())
    assert [task.prompt for task in load(str(file)).rows] == ["é b", " c"]


def test_a_run_on_plain_text_has_the_loss_of_each_document_alone(runs, write, command, tiny_model):
    import transformers

    texts = ["one two", "3 4 5 6", "seven"]
    changes = {"algorithm": "sft", "data.train_files": str(write([{"text": text} for text in texts], "text.jsonl"))}
    changes |= {"data.val_files": None, "data.rollout_batch_size": 1}
    assert "<end>⟦one two<end>⟧" in command("check", runs.yaml(changes))[1]
    run = runs.train(changes)
    model, tokenizer = (
        kind.from_pretrained(tiny_model) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    documents = [torch.tensor([[0, *tokenizer.encode(text), 0]]) for text in texts]
    total = sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in documents)
    assert run.metrics[0]["loss"] == pytest.approx(total / sum(ids.shape[1] - 1 for ids in documents), rel=1e-5)
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"] and RunFolder(run.dir).episodes("episodes", 1)


def test_every_column_is_a_variable_of_format_prompt(load, write):
    template = write("{{ table_schema }}|{{ question }}|{{ content }}|{{ info.level }}", "format.jinja")
    row = {"question": "Q", "Table Schema": "t(a)</s>", "info": {"level": 2}, "answer": 1}
    config = DataConfig(format_prompt=str(template))
    (task,) = load(str(write([row])), format_prompt=str(template)).rows
    prompt = PromptRenderer(build_tokenizer(), config).render(task)
    assert prompt.messages[0]["content"] == "t(a)</s>|Q|Q|2" and prompt.tokens.count(1) == 1
    with pytest.raises(UserError, match="uses info, and the row has no such column"):
        load(str(write([{"question": "Q", "table_schema": "t"}])), format_prompt=str(template))
