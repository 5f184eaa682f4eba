"""From a row to the tokens that an offline algorithm learns."""

import json

import pytest
import tiny
from tiny_runs import write_rows

from etude import UserError
from etude.chat.prompts import PromptRenderer
from etude.chat.transcripts import ReplySettings, Transcriber
from etude.config.data import DataConfig
from etude.data.loading import load_data
from etude.model.loading import load_tokenizer


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.fixture
def learned(tmp_path, notes):
    """Each reply's trajectories as text, with what is learned in brackets."""

    def marked(tokenizer, path):
        pieces = [tokenizer.decode([token]) for token in path.tokens]
        return "".join(f"[{piece}]" if at in path.actions else piece for at, piece in enumerate(pieces)).replace(
            "][", ""
        )

    def read(rows, form="reply", template=None, tokenizer=None, **data):
        tokenizer = tokenizer or tiny.tokenizer()
        tokenizer.chat_template = template or tokenizer.chat_template
        config = DataConfig(train_files=write_rows(tmp_path / "rows.jsonl", rows), **data)
        renderer = PromptRenderer(tokenizer, config)
        transcriber = Transcriber(renderer, config, ReplySettings(form, earlier_turns=form == "reply"))
        read.data = load_data(config, renderer, 0, transcriber)
        read.episodes = [episode for task in read.data.rows for episode in transcriber.group(task).episodes]
        return [marked(tokenizer, path) for episode in read.episodes for path in episode.trajectories]

    return read


CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 7}'}}]}
ONE_TURN = "<user>q<end><assistant>[a<end>]"
TWO_TURNS = "<user>p<end><assistant>[x<end>]<user>q<end><assistant>[a<end>]"


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"prompt": "q", "completion": "a"}, ONE_TURN),
        ({"prompt": chat("q"), "completion": chat("q", "a")[1:]}, ONE_TURN),
        ({"instruction": "q", "output": "a"}, ONE_TURN),
        ({"problem": "q", "solution": "a", "answer": "7"}, ONE_TURN),
        ({"question": "q", "answer": 7}, "<user>q<end><assistant>[7<end>]"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, ONE_TURN),
        ({"messages": chat("p", "x", "q", "a")}, TWO_TURNS),
        ({"query": "q", "response": "a", "history": [["p", "x"]]}, TWO_TURNS),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}, ONE_TURN),
        ({"prompt": "p", "messages": chat("p", "x", "q", "a")}, TWO_TURNS),
        ({"prompt": "p", "chosen": chat("p", "x", "q", "a")}, TWO_TURNS),
        ({"prompt": chat("q", "a"), "completion": "b"}, "<user>q<end><assistant>a[b<end>]"),
        (
            {"messages": [*chat("p"), chat("p", "x")[1] | {"weight": 0}, *chat("q", "a")]},
            "<user>p<end><assistant>x<end>" + ONE_TURN,
        ),
    ],
)
def test_only_assistant_turns_are_learned(row, wanted, learned):
    assert learned([row]) == [wanted]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "a", "rejected": "b", "history": [["p", "x"]]},
        {"chosen": chat("p", "x", "q", "a"), "rejected": chat("p", "x", "q", "b")},
        {"prompt": "p", "chosen": chat("p", "x", "q", "a"), "rejected": chat("p", "x", "q", "b")},
        {"prompt": chat("p", "x", "q"), "chosen": chat("q", "a")[1:], "rejected": chat("q", "b")[1:]},
        {"messages": chat("p", "x", "q", "a"), "rejected_response": "b"},
        {"messages": chat("p", "x", "q", "a"), "rejected_messages": chat("p", "x", "q", "b")},
    ],
)
@pytest.mark.parametrize("form", ["pair", "unpaired"])
def test_a_pair_in_each_layout(row, form, learned):
    start = "<user>p<end><assistant>x<end><user>q<end><assistant>"
    assert learned([row], form) == [f"{start}[a<end>]", f"{start}[b<end>]"]
    assert [episode.reward for episode in learned.episodes] == [1, 0]


@pytest.mark.parametrize(
    "row",
    [{"chosen": "sky is blue", "rejected": "sky is big"}, {"prompt": "sky is", "chosen": " blue", "rejected": " big"}],
)
def test_bare_text_keeps_its_spaces(row, learned):
    rows = [row | {"margin": "0.5"}]
    assert learned(rows, "pair", chat_template="off") == ["sky is[ blue<end>]", "sky is[ big<end>]"]
    assert learned.episodes[0].scores == {"margin": 0.5}


@pytest.mark.parametrize("kind", [bool, int, float, lambda flag: str(float(flag))])
def test_labels_are_verdicts_and_sft_leaves_bad_replies_out(kind, learned):
    rows = [{"prompt": "q", "completion": "a", "label": kind(1)}, {"prompt": "q", "completion": "b", "label": kind(0)}]
    assert len(learned(rows, "unpaired")) == 2
    assert [episode.reward for episode in learned.episodes] == [1, 0]
    assert learned(rows) == [ONE_TURN]
    assert "the label marks the reply as bad" in learned.data.warnings[0]


def test_a_template_that_rewrites_past_turns_gives_each_turn_the_prompt_it_would_have_had(learned):
    template = tiny.TEMPLATE.replace("m.content", "m.content.split('.')[-1]")
    assert learned([{"messages": chat("p", "hm.x", "q", "so.a")}], template=template) == [
        "<user>p<end><assistant>[hm.x<end>]",
        "<user>p<end><assistant>x<end><user>q<end><assistant>[so.a<end>]",
    ]


@pytest.mark.parametrize("arguments", ['{"x": 7}', {"x": 7, "filled in by parquet": None}])
def test_a_tool_call_is_learned_as_its_template_writes_it(arguments, learned):
    arguments_shown = "{% for k, v in c.function.arguments.items() %}+{{ k }}{{ v }}{% endfor %}"
    calls = "{% for c in m.tool_calls %}" + arguments_shown + "{% endfor %}"
    call = CALL | {"content": "so.a", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    template = tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content.replace('.', ' ') }}" + calls)
    assert learned([{"messages": [*chat("q"), call]}], template=template) == ["<user>q<end><assistant>[so a+x7<end>]"]


@pytest.mark.parametrize(
    "reply", [{"content": "<think>\nhm\n</think>\n\na"}, {"content": "a", "reasoning_content": "hm"}]
)
def test_a_thought_that_the_template_opens_is_closed(reply, learned):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "\n"])
    template = tiny.TEMPLATE.replace("<assistant>", "<assistant><think>{{ '\\n' }}")
    rows = [{"messages": [*chat("q"), {"role": "assistant"} | reply]}]
    assert learned(rows, "reply", template, tokenizer) == ["<user>q<end><assistant><think>\n[hm\n</think>\n\na<end>]"]


def test_the_answer_key_and_a_false_label_hold_whatever_else_a_file_has(learned):
    assert learned([{"prompt": "q", "chosen": "c", "rejected": "b", "mended": "a"}], answer_key="mended") == [ONE_TURN]
    rows = [{"prompt": "q", "completion": "a", "label": "unsure"}, {"prompt": "q", "completion": "b", "label": "false"}]
    assert learned(rows) == [ONE_TURN]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"prompt": "hi", "chosen": "hi there", "rejected": "hi you"}, "both replies begin with the prompt"),
        ({side: f"\n\nHuman: q\n\nAssistant: {side}" for side in ("chosen", "rejected")}, "chat_template=off"),
    ],
)
def test_a_doubtful_row_is_kept_with_a_warning(row, said, learned):
    assert len(learned([row], "pair")) == 2
    assert said in learned.data.warnings[0]


def test_a_base_model_stops_at_the_end_of_turn_that_sft_taught_it(runs, tmp_path, command):
    model, tokenizer = tiny.save_model(tmp_path / "base", eos_token_id=3), tiny.tokenizer()
    tokenizer.eos_token = "<unknown>"
    tokenizer.save_pretrained(model)
    rows = {"data.train_files": write_rows(tmp_path / "ok.jsonl", [{"prompt": "q", "completion": "ok"}])}
    settings = {"model.path": model, "algorithm": "sft", "tuner": "full", "data.val_files": None, "run.steps": 30}
    taught = runs.train(settings | rows, "sft").dir
    assert runs.train({"model.path": str(taught), "rollout.temperature": 0.1} | rows).metrics[1]["reply/length"] == 3
    command("export", taught, "out")
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"] == [0, 3]


def test_a_reply_ends_at_its_stop_token_whatever_the_template_adds_or_lacks(learned):
    row = {"messages": chat("p", "x", "q", "a")}
    assert learned([row], template=tiny.TEMPLATE.replace("<end>", ".<end> "))[0].endswith("<assistant>[a.<end>]")
    assert learned([row], template=tiny.TEMPLATE.replace("<end>", " "))[-1].endswith("<assistant>[a <user>]")


def test_a_long_reply_is_dropped_cut_without_its_end_or_refused(learned):
    rows = [{"prompt": "q", "completion": "a"}, {"prompt": "q", "completion": "abcdef"}]
    assert learned(rows, max_reply_length=3) == [ONE_TURN]
    assert "dropped 1 row (line 2): a reply is longer than data.max_reply_length" in learned.data.warnings[0]
    assert learned(rows, max_reply_length=3, overlong="truncate")[1] == "<user>q<end><assistant>[abc]"
    with pytest.raises(UserError, match="line 2: a reply is longer"):
        learned(rows, max_reply_length=3, overlong="error")


def test_a_turn_that_truncation_cut_is_not_learned(learned):
    row = {"messages": chat("p", "x" * 20, "q", "a")}
    assert learned([row], max_prompt_length=12, overlong="truncate") == ["<user>p<end><assistant>xxx<end>" + ONE_TURN]


@pytest.mark.parametrize(
    ("row", "form", "said"),
    [
        ({"prompt": "q"}, "reply", "there is no reply"),
        ({"prompt": "q", "completion": "a"}, "pair", "needs chosen and rejected"),
        ({"prompt": "q", "completion": "a"}, "unpaired", "no label of true or false"),
        ({"prompt": "q", "chosen": "a", "rejected": "b", "margin": "big"}, "pair", "the margin is 'big'"),
        ({"messages": chat("p", "x", "q", "a"), "rejected_messages": chat("p", "y", "q", "b")}, "pair", "differs"),
        ({"prompt": "q", "chosen": "A", "rejected": "B"}, "pair", "equal, as the model would be shown them"),
        ({"prompt": "q", "completion": "a\ud83d"}, "reply", "a reply holds half of a character"),
        ({"messages": [*chat("q"), chat("q", "a")[1] | {"weight": 0}]}, "reply", "dropped 1 row"),
        ({"messages": [*chat("q"), CALL]}, "reply", "a tool call cannot be read back"),
    ],
)
def test_rows_that_do_not_fit_the_algorithm_say_what_it_needs(row, form, said, learned):
    with pytest.raises(UserError, match=said):
        learned([row], form)


def test_check_shows_what_is_learned(runs, command):
    config = runs.yaml({"algorithm": "dpo"} | runs.pairs())
    assert "<assistant>⟦111<end>⟧" in command("check", config)[1]
    assert json.loads(command("check", config, "--rows")[1].splitlines()[0])["replies"] == ["111", "abcdef"]


@pytest.mark.real_model
def test_a_real_conversation_has_the_tokens_of_its_own_template(learned):
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = chat("Hi", "Hello there!", "2 + 2?", "It is 4.")
    [text] = learned([{"messages": messages}], tokenizer=tokenizer)
    assert text.endswith(
        "[Hello there!<|im_end|>]\n<|im_start|>user\n2 + 2?<|im_end|>\n<|im_start|>assistant\n[It is 4.<|im_end|>]"
    )
    assert list(learned.episodes[0].trajectories[0].tokens) == tokenizer.apply_chat_template(messages)["input_ids"][:-1]
