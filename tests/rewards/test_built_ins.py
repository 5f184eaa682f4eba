import json
from dataclasses import replace

import pytest

from etude.errors import RunError, UserError

PERSON = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}


@pytest.fixture
def check(make_grader, group, rewards_of):
    def compare(name, expected, answer="7", extra=None, **kwargs):
        grader = make_grader({"path": name, "kwargs": kwargs, "in_process": True})
        rewards = rewards_of(grader, group(*expected, answer=answer, **extra or {}))
        assert dict(zip(expected, rewards, strict=True)) == pytest.approx(expected)

    return compare


def test_exact(check):
    marked = {"<answer> 007 </answer>": 1, "\\boxed{007}": 1, "The answer is 007.": 1, "<think>7</think>007": 1}
    check("exact", {" 007\n": 1, "7": 0, "1007": 0, "007 or 008": 0, "": 0, **marked}, answer="007")
    check("exact", {"0": 1, "0.0": 0}, answer="0")
    check("exact", {"New  York": 1, "new york": 0}, answer="New York")
    check("exact", {"new york": 1, "York": 0}, answer="New York", ignore_case=True)


def test_choice(check):
    right = ["B", "b", "(B)", "B. Paris", "The answer is B.", "Answer: (B) Vitamin C", "\\boxed{\\text{B}}", "I pick B"]
    right += ["A is too small, so the answer is **B**", "<answer>B</answer>", "A good guess is B.", "B, not A"]
    wrong = ["A", "Because.", "A or B", "The answer is B or C.", "Answer: B, C", "A B C D", "\\boxed{A} \\boxed{B}", ""]
    check("choice", dict.fromkeys(right, 1) | dict.fromkeys([*wrong, "The answer is not B."], 0), answer="(B)")
    check("choice", {"A": 1, "The answer is A because it fits.": 1, "A cat.": 0}, answer="A")
    with pytest.raises(RunError, match="needs a letter"):
        check("choice", {"B": 0}, answer="Paris")


def test_regex(check):
    check("regex", {"a 12 b": 1, "none": 0}, pattern=r"\d+", answer=None)
    check("regex", {"12\n": 1, "a 12": 0}, pattern=r"\d+", full_match=True)
    check("regex", {"=8 then =7": 1, "=7 then =8": 0, "7": 0}, pattern=r"=(?P<answer>\d+)")


def test_format(check):
    good = "<think>\nHm.\n</think>\n<answer>7</answer>\n"
    bad = [f"Well, {good}", f"{good} Done.", good * 2, "<answer>7</answer><think>Hm.</think>", good.replace("7", " ")]
    check("format", {good: 1, "Hm.</think><answer>7</answer>": 0} | dict.fromkeys(bad, 0))
    check("format", {"<think>Hm.</think> 7": 1, "<think>Hm.</think>": 0}, tags=["think"], text_after=True)


def test_json_schema(check, write):
    fits = ['{"age": 3}', '```json\n{"age": 3}\n```', '<think>Hm.</think><answer>{"age": 3}</answer>']
    expected = dict.fromkeys(fits, 1) | dict.fromkeys(['{"age": "3"}', "{}", "{age: 3}", 'So {"age": 3}'], 0)
    check("json_schema", expected, schema=PERSON)
    check("json_schema", expected, schema=write(json.dumps(PERSON), "person.json"))
    check("json_schema", expected, column="shape", extra={"shape": json.dumps(PERSON)})
    check("json_schema", {"[1]": 1, "7": 0, "[NaN]": 0, "[" * 100_000: 0})


@pytest.mark.parametrize(
    ("name", "answer", "said", "kwargs"),
    [
        ("math", "7", "\\boxed{7}", {}),
        ("exact", "7", "The answer is 7.", {}),
        ("choice", "B", "The answer is B.", {}),
        ("regex", "7", "=7", {"pattern": r"=(?P<answer>\d+)"}),
        ("regex", "7", "\\boxed{7}", {"pattern": "boxed"}),
    ],
)
def test_an_unfinished_thought_is_no_answer(name, answer, said, kwargs, check):
    check(name, {f"<think>\n{said}": 0, f"[THINK]{said}": 0, f"<think>Hm.</think>{said}": 1}, answer=answer, **kwargs)


def test_thoughts_of_any_spelling_are_not_the_form_of_a_reply(check):
    check("format", {"<answer>7</answer><think>Hm": 0, "<answer>7</answer> Done": 1}, tags="answer", text_after=True)
    check("json_schema", {"[THINK]Hm.[/THINK][1]": 1, "<think>[1]": 0, '["a </think> tag"]': 1})


def test_an_unfinished_thought_escapes_no_penalty(make_grader, group, rewards_of):
    grader = make_grader({"path": "regex", "weight": -1, "kwargs": {"pattern": "darn"}, "in_process": True})
    assert rewards_of(grader, group("<think>darn", "darn", "<think>fine")) == [-1, -1, 0]


@pytest.mark.parametrize(
    ("name", "answer", "kwargs"),
    [("math", "7", {}), ("exact", "7", {}), ("choice", "B", {}), ("regex", "7", {"pattern": r"is (?P<answer>\d+)"})],
)
def test_an_answer_that_may_have_been_cut_short_earns_nothing(name, answer, kwargs, make_grader, group, rewards_of):
    made = group(f"The answer is {answer}", f"The answer is {answer}. I hope", answer=answer)
    cut_off = replace(made, episodes=tuple(replace(episode, stop="length") for episode in made.episodes))
    assert rewards_of(make_grader({"path": name, "kwargs": kwargs, "in_process": True}), made, cut_off) == [1, 1, 0, 1]


def test_exact_and_choice_take_the_last_stated_answer_and_a_worked_gold(check):
    check("choice", {"\\boxed{A}. No, the answer is B.": 1, "\\boxed{B}. No, the answer is A.": 0}, answer="B")
    check("choice", {"B": 1, "A": 0}, answer="A is too small. The answer is B.")
    check("exact", {"\\boxed{Rome}. Sorry, the answer is Paris.": 1, "Paris": 1}, answer="The answer is Paris.")


def test_length_counts_tokens(check):
    check("length", {"a": 0, "a b": 0, "a b c": -0.5, "a b c d": -1, "a b c d e": -1}, free_tokens=2, max_tokens=4)


def test_repetition(check):
    check("repetition", {"": 0, "a b c d": 0, "a b A b a": -0.5, "好好好好好": -0.75}, ngram=2)


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("regex", {"pattern": "("}, "not a regular expression"),
        ("format", {"tags": ["<think>"]}, "without angle brackets"),
        ("length", {"max_tokens": 0}, "less than max_tokens"),
        ("repetition", {"ngram": 0}, "at least 1"),
        ("json_schema", {"schema": {"type": "text"}}, "schema is not valid"),
        ("json_schema", {"schema": "absent.json"}, "cannot read"),
        ("judge", {"url": "127.0.0.1:8000", "model": "m"}, "must look like"),
        ("judge", {"url": "http://127.0.0.1", "model": "m", "prompt": "Grade it."}, "must hold"),
        ("judge", {"url": "http://127.0.0.1", "model": "m", "api_key_env": "ABSENT_KEY"}, "not set"),
    ],
)
def test_bad_settings_are_refused_at_the_start(name, kwargs, message, make_grader):
    with pytest.raises(UserError, match=message):
        make_grader({"path": name, "kwargs": kwargs, "in_process": True})
