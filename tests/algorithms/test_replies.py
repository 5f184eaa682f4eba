"""From a row to the tokens that an offline algorithm learns."""

import json

import pytest
import tiny
from tiny_runs import write_rows

from etude import UserError
from etude.config.data import DataConfig
from etude.model.loading import load_tokenizer
from etude.tasks.loading import load_data
from etude.tasks.prompts import PromptRenderer
from etude.tasks.transcripts import Reading, Transcriber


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
        transcriber = Transcriber(renderer, config, Reading(form, earlier_turns=form == "reply"))
        read.data = load_data(config, renderer, 0, transcriber)
        read.episodes = [episode for task in read.data.rows for episode in transcriber.group(task).episodes]
        return [marked(tokenizer, path) for episode in read.episodes for path in episode.trajectories]

    return read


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
    ],
)
@pytest.mark.parametrize("form", ["pair", "verdict"])
def test_a_pair_in_each_layout(row, form, learned):
    start = "<user>p<end><assistant>x<end><user>q<end><assistant>"
    assert learned([row], form) == [f"{start}[a<end>]", f"{start}[b<end>]"]
    assert [episode.reward for episode in learned.episodes] == [1, 0]


@pytest.mark.parametrize("prompt", [{}, {"prompt": "sky is"}])
def test_bare_text_keeps_its_spaces(prompt, learned):
    rows = [prompt | {"chosen": "sky is blue", "rejected": "sky is big", "margin": "0.5"}]
    assert learned(rows, "pair", chat_template="off") == ["sky is[ blue<end>]", "sky is[ big<end>]"]
    assert learned.episodes[0].scores == {"margin": 0.5}


def test_labels_are_verdicts_and_sft_leaves_bad_replies_out(learned):
    rows = [{"prompt": "q", "completion": "a", "label": True}, {"prompt": "q", "completion": "b", "label": False}]
    assert len(learned(rows, "verdict")) == 2
    assert [episode.reward for episode in learned.episodes] == [1, 0]
    assert learned(rows) == [ONE_TURN]
    assert "the label marks the reply as bad" in learned.data.warnings[0]


def test_a_template_that_rewrites_past_turns_gives_each_turn_the_prompt_it_would_have_had(learned):
    template = tiny.TEMPLATE.replace("m.content", "m.content.split('.')[-1]")
    assert learned([{"messages": chat("p", "hm.x", "q", "so.a")}], template=template) == [
        "<user>p<end><assistant>[hm.x<end>]",
        "<user>p<end><assistant>x<end><user>q<end><assistant>[so.a<end>]",
    ]


def test_a_reply_ends_at_its_stop_token_whatever_the_template_adds_or_lacks(learned):
    row = {"messages": chat("p", "x", "q", "a")}
    assert learned([row], template=tiny.TEMPLATE.replace("<end>", ".<end> "))[0].endswith("<assistant>[a.<end>]")
    assert learned([row], template=tiny.TEMPLATE.replace("<end>", " "))[-1].endswith("<assistant>[a<end>]")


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
        ({"prompt": "q", "completion": "a"}, "verdict", "no label of true or false"),
        ({"prompt": "q", "chosen": "a", "rejected": "b", "margin": "big"}, "pair", "the margin is 'big'"),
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
