import pytest

from etude.errors import UserError


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


SYSTEM = {"role": "system", "content": "S"}
VERL = {
    "data_source": "sums",
    "prompt": [user("Q")],
    "reward_model": {"style": "rule", "ground_truth": "7"},
    "extra_info": {"index": 3, "question": "raw", "answers": [8, 9]},
    "images": [],
}
SHAREGPT = [{"from": "system", "value": "S"}, {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
HH = "\n\nHuman: Q\n\nAssistant:"

CASES = {
    "verl": (VERL, "verl", [user("Q")], "7"),
    "easyr1": ({"problem": "Q", "answer": 7, "images": None}, "plain", "Q", "7"),
    "gsm8k": ({"question": "Q", "answer": "3+4=<<3+4=7>>7\n#### 7"}, "gsm8k", "Q", "7"),
    "markdown heading": ({"question": "Q", "answer": "#### Step\nSo 7"}, "plain", "Q", "#### Step\nSo 7"),
    "prompt only": ({"prompt": "Q "}, "plain", "Q ", None),
    "text": ({"text": "Q"}, "plain", "Q", None),
    "label": ({"prompt": "Q", "label": 0}, "plain", "Q", "0"),
    "completion": ({"prompt": "Q", "completion": " A"}, "plain", "Q", "A"),
    "chat completion": ({"prompt": [user("Q")], "completion": [assistant("A")]}, "plain", [user("Q")], "A"),
    "kto good": ({"prompt": "Q", "completion": "A", "label": True}, "plain", "Q", "A"),
    "kto bad": ({"prompt": "Q", "completion": "A", "label": False}, "plain", "Q", None),
    "prefill": ({"prompt": [user("Q"), assistant("So")]}, "plain", [user("Q"), assistant("So")], None),
    "messages": ({"messages": [SYSTEM, user("Q"), assistant("A")]}, "messages", [SYSTEM, user("Q")], "A"),
    "solution": ({"messages": [user("Q"), assistant("A")], "solution": "7"}, "messages", [user("Q")], "7"),
    "messages, kto": ({"messages": [user("Q"), assistant("A")], "label": False}, "messages", [user("Q")], None),
    "messages, class": ({"messages": [user("Q")], "label": 1}, "messages", [user("Q")], "1"),
    "parts": ({"messages": [user([{"type": "text", "text": "Q"}])]}, "messages", [user("Q")], None),
    "spelled out": ({"prompt": str([user("Q")]), "answer": "7"}, "plain", [user("Q")], "7"),
    "as numpy prints it": ({"prompt": f"[{SYSTEM}\n {user('Q')}]"}, "plain", [SYSTEM, user("Q")], None),
    "sharegpt": ({"conversations": SHAREGPT}, "messages", [SYSTEM, user("Q")], "A"),
    "rounds": (
        {"system": "S", "conversation": [{"human": "Q", "assistant": "A"}]},
        "messages",
        [SYSTEM, user("Q")],
        "A",
    ),
    "alpaca": ({"instruction": "Add", "input": "3 4", "output": "7"}, "alpaca", "Add\n3 4", "7"),
    "alpaca, no input": ({"instruction": "Add", "input": "", "output": "7"}, "alpaca", "Add", "7"),
    "query": (
        {"system": "S", "history": [["q", "a"]], "query": "Q", "response": "A", "rejected_response": "B"},
        "plain",
        [SYSTEM, user("q"), assistant("a"), user("Q")],
        "A",
    ),
    "pair": ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "preference", "Q", "A"),
    "alpaca pair": ({"instruction": "Q", "input": "I", "chosen": "A", "rejected": "B"}, "preference", "Q\nI", "A"),
    "sharegpt pair": (
        {"conversations": SHAREGPT[1:2], "chosen": SHAREGPT[2], "rejected": {"from": "gpt", "value": "B"}},
        "preference",
        [user("Q")],
        "A",
    ),
    "whole chats": (
        {"chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B")]},
        "preference",
        [user("Q")],
        "A",
    ),
    "whole texts": ({"chosen": "Sky is grey", "rejected": "Sky is green"}, "preference", "Sky is", "grey"),
    "transcripts": ({"chosen": HH + " I can", "rejected": HH + " I do"}, "preference", HH, "I can"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_layout_is_detected_named_and_read(write, load, case):
    row, layout, prompt, answer = CASES[case]
    data = load(write([row]))
    assert [(task.prompt, task.answer) for task in data.rows] == [(prompt, answer)]
    assert data.report[0].startswith(f"train.jsonl (train): {layout} layout")
    assert data.warnings == []


def test_rewards_get_every_column_but_the_prompt_and_images_as_it_was(write, load):
    first, second = load([write([VERL]), write([{"Question": "Q", "Answer": 7.0}], "b.jsonl")]).rows
    assert first.extra == {name: VERL[name] for name in ("data_source", "reward_model", "extra_info")}
    assert (first.origin, second.origin, second.extra) == ("sums", "b.jsonl", {"Answer": 7.0})


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (7, "7"),
        (7.0, "7"),
        (" 7 ", "7"),
        ("7.0", "7.0"),
        (0, "0"),
        (-0.0, "0"),
        ("007", "007"),
        (1e-7, "0.0000001"),
        (10**30, "1" + "0" * 30),
        (False, "false"),
        ("None", "None"),
        ([1, "é"], '[1, "é"]'),
        ([], "[]"),
        ([{"role": "chef", "content": "soup"}], '[{"role": "chef", "content": "soup"}]'),
        (None, None),
        ("", None),
        (float("nan"), None),
    ],
)
def test_an_answer_is_text_whatever_its_type(write, pairs, value, text):
    assert pairs(write([{"prompt": "Q", "answer": value}])) == [("Q", text)]


def test_doubtful_answers_are_warned_of_with_their_line(write, load):
    answers = ["#### 1", None, "#### 2", "#### 3", "\frac{1}{2}"]
    warnings = load(write([{"question": "Q", "answer": answer} for answer in answers])).warnings
    assert "(line 2): no answer" in warnings[0]
    assert "(line 5): the answer holds a control character" in warnings[1]
    assert "(line 5): the answer does not end in ####" in warnings[2]


def test_keys_override_detection_and_reach_nested_fields(write, pairs):
    assert pairs(write([VERL]), prompt_key="extra_info.question", answer_key="extra_info.answers.1") == [("raw", "9")]


def test_a_layout_overrides_detection(write, pairs):
    assert pairs(write([{"question": "Q", "answer": "a\n#### 7"}]), layout="plain") == [("Q", "a\n#### 7")]
    path = write([{"dialog": [user("Q"), assistant("A")]}])
    assert pairs(path, layout="messages", prompt_key="dialog") == [([user("Q")], "A")]
    with pytest.raises(UserError, match=r"data\.layout is verl, but .* no reward_model\.ground_truth"):
        pairs(write([{"prompt": "Q"}]), layout="verl")


def test_two_readings_are_named_with_the_setting(write, load):
    path = write([{"problem": "P", "question": "Q", "answer": "7", "solution": "So 7"}])
    assert load(path).warnings == [
        "train.jsonl: the prompt could be problem or question, and problem was taken. Set data.prompt_key to choose.",
        "train.jsonl: the answer could be answer or solution, and answer was taken. Set data.answer_key to choose.",
    ]
    assert load(path, prompt_key="question", answer_key="answer").warnings == []


def test_a_label_with_other_values_than_true_and_false_is_no_verdict(write, pairs):
    assert pairs(write([{"prompt": "Q", "response": "A", "label": label} for label in (0, 2)])) == [("Q", "A")] * 2


def test_columns_that_the_model_will_not_see_are_listed(write, load):
    report = load(write([{"question": "Q", "choices": ["a", "b"], "answer": 1}])).report
    assert "train.jsonl: other columns, which only rewards see: choices" in report


def test_an_answer_column_that_first_appears_late_is_found(write, pairs):
    assert pairs(write([{"prompt": "Q"}] * 500 + [{"prompt": "Q", "answer": 7}]))[-1] == ("Q", "7")


def test_unknown_columns_and_misspelt_keys_are_explained(write, load):
    with pytest.raises(UserError, match=r"are: riddle, key\. Set data\.prompt_key"):
        load(write([{"riddle": "Q", "key": "A"}]))
    with pytest.raises(UserError, match="list under data"):
        load(write([{"data": [{"prompt": "Q"}]}]))
    with pytest.raises(UserError, match=r"data\.answer_key: .* Did you mean reward_model\.ground_truth"):
        load(write([VERL]), answer_key="reward_model.groundtruth")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Q", "videos": ["a.mp4"]}, "text and images only"),
        ({"prompt": [user([{"type": "audio"}, {"type": "text", "text": "Q"}])]}, "text and images only"),
        ({"prompt": [{"role": "usr", "content": "Q"}]}, "Did you mean user"),
        ({"prompt": [{"role": "user"}]}, "no content"),
        ({"prompt": "Q", "history": "long"}, "history should hold pairs"),
    ],
)
def test_a_row_that_cannot_be_read_truly_is_refused(write, load, row, cause):
    with pytest.raises(UserError, match=rf"train\.jsonl, line 2: .*{cause}"):
        load(write([{"prompt": "Q"}, row]))


@pytest.mark.parametrize(
    "pair",
    [
        lambda good, bad: {"prompt": "Q", "chosen": good, "rejected": bad},
        lambda good, bad: {"query": "Q", "response": good, "rejected_response": bad},
        lambda good, bad: {"chosen": [user("Q"), assistant(good)], "rejected": [user("Q"), assistant(bad)]},
        lambda good, bad: {"chosen": f"Q {good}", "rejected": f"Q {bad}"},
    ],
)
def test_pairs_with_an_empty_side_or_equal_sides_are_dropped_and_counted(write, load, pair):
    data = load(write([pair("A", "B"), pair("", "B"), pair("A", " "), pair("A", "A"), pair("A", "A and B")]))
    assert [task.id for task in data.rows] == ["train.jsonl:1", "train.jsonl:5"]
    assert data.warnings == [
        "train.jsonl: dropped 2 rows (first: line 2): one side of the pair is empty.",
        "train.jsonl: dropped 1 row (line 4): the two sides of the pair are equal.",
    ]
