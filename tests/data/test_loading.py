import json
import subprocess
import sys
from collections import Counter

import pytest

from etude.errors import UserError


def numbered(count, prefix="q"):
    return [{"prompt": f"{prefix}{number}", "answer": number} for number in range(count)]


def answers(tasks):
    return [int(task.answer) for task in tasks]


def test_no_files_is_no_data(load):
    data = load()
    assert (data.train_count, len(data.validation), data.longest_prompt, data.report) == (0, 0, 0, [])


def test_five_rows_fill_a_batch_of_eight_and_the_tail_is_played(write, load):
    source = load(write(numbered(5)), shuffle=False).source()
    assert answers(source.take(8) + source.take(3)) == [0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 0]


def test_order_is_a_pure_function_of_seed_and_epoch(write, load):
    path = write(numbered(20))
    order = answers(load(path).source().take(40))
    assert sorted(order[:20]) == sorted(order[20:]) == list(range(20))
    assert order[:20] != order[20:]
    one_by_one = load(path).source()
    assert [answers(one_by_one.take(1))[0] for _ in range(40)] == order
    assert answers(load(path, seed=1).source().take(40)) != order


@pytest.mark.parametrize("weight", [None, 2.5])
@pytest.mark.parametrize("steps", [3, 4, 5])
def test_a_resumed_source_plays_what_would_have_come_next(write, load, weight, steps):
    files = [{"path": write(numbered(5)), "weight": weight}, write(numbered(3, "r"), "b.jsonl")]
    source, resumed = load(files).source(), load(files).source()
    source.take(2 * steps)
    resumed.load_state_dict(json.loads(json.dumps(source.state_dict())))
    assert resumed.take(12) == source.take(12)


def test_weights_are_shares_of_every_batch_and_without_them_rows_are_pooled(write, load):
    small, large = write(numbered(2), "small.jsonl"), write(numbered(30), "large.jsonl")
    data = load([{"path": small, "weight": 3}, large])
    source = data.source()
    for _ in range(5):
        assert Counter(task.origin for task in source.take(8)) == {"small.jsonl": 6, "large.jsonl": 2}
    assert "share of draws: small.jsonl 75.0%, large.jsonl 25.0%" in data.report
    assert len({task.id for task in load([small, large]).source().take(32)}) == 32


# The test template adds 18 tokens to a prompt.
LONG = [{"prompt": "x" * 12}, {"prompt": "y" * 13}, {"prompt": "z" * 400_000}]


def test_length_is_measured_after_the_template_and_drops_are_counted(write, load):
    data = load(write(LONG), max_prompt_length=30)
    assert (data.train_count, data.longest_prompt) == (1, 30)
    assert "train.jsonl: kept 1 of 3 rows, dropped 2" in data.report
    assert "dropped 2 rows (first: line 2): the prompt is longer" in data.warnings[0]


def test_truncated_rows_keep_their_own_prompt(write, load):
    data = load(write(LONG), max_prompt_length=30, overlong="truncate")
    assert [task.prompt for task in data.rows] == [row["prompt"] for row in LONG]
    assert data.longest_prompt == 30
    assert "truncated 2 rows" in data.warnings[0]


def test_overlong_error_names_the_row(write, load):
    with pytest.raises(UserError, match=r"train\.jsonl, line 2: the prompt has 31 tokens"):
        load(write(LONG), max_prompt_length=30, overlong="error")


def test_dropping_every_row_is_an_error_that_says_why(write, load):
    with pytest.raises(UserError, match=r"no row is left\.\s+dropped 3 rows.*max_prompt_length"):
        load(write(LONG), max_prompt_length=5)


def test_validation_rows_are_never_dropped_silently(write, load):
    data = load(val_files=write([*LONG[:2], {"prompt": " ", "note": "lost"}], "val.jsonl"), max_prompt_length=30)
    assert (len(data.validation), data.longest_prompt) == (2, 31)
    assert "dropped 1 row (line 3): the prompt is empty" in data.warnings[0]
    assert "(line 2)" in data.warnings[1] and "kept whole" in data.warnings[1]


def test_validation_is_a_sequence_with_origins_that_tell_files_apart(write, load):
    files = [write(numbered(2), "easy/test.jsonl"), write(numbered(3), "hard/test.jsonl")]
    validation = load(val_files=files).validation
    assert [task.origin for task in validation] == ["easy/test.jsonl"] * 2 + ["hard/test.jsonl"] * 3
    assert [answers(validation[start : start + 3]) for start in (0, 3)] == [[0, 1, 0], [1, 2]]
    assert validation[-1].id == "hard/test.jsonl:3"


def test_validation_prompts_are_not_trained_on_unless_that_is_asked_for(write, load):
    train = write(numbered(5))
    held = write([{"prompt": "new"}, {"prompt": [{"role": "user", "content": " q3\n"}]}], "val.jsonl")
    data = load(train, val_files=held)
    assert (sorted(set(answers(data.source().take(20)))), len(data.validation)) == ([0, 1, 2, 4], 2)
    assert "dropped 1 row (first: train.jsonl:4): the prompt is in the validation data" in data.warnings[0]
    data = load(train, val_files=held, val_overlap="keep")
    assert answers(data.rows) == [0, 1, 2, 3, 4]
    assert "also holds 1 of its 2 validation prompts (first: val.jsonl:2)" in data.warnings[0]


def test_a_file_that_is_named_for_both_purposes_serves_both_with_a_warning(write, load):
    data = load(path := write(numbered(3)), val_files=path)
    assert answers(data.rows) == answers(data.validation) == [0, 1, 2]
    assert "the validation score will be too high" in data.warnings[0]


def test_a_split_column_sorts_the_rows_of_a_file_whose_name_gives_no_split(write, load):
    rows = [row | {"split": split} for row, split in zip(numbered(4), ["train", "Test", None, "dev"], strict=True)]
    data = load(path := write(rows, "all.jsonl"), val_files=path)
    assert (answers(data.rows), answers(data.validation)) == ([0, 2], [1, 3])
    assert "dropped 2 rows (first: line 2): the split column holds it out" in data.warnings[0]
    assert load(path, val_overlap="keep").train_count == load(write(rows, "train.jsonl")).train_count == 4
    assert load(write(rows[1::2], "hard.jsonl")).train_count == 2


def test_a_held_out_fraction_shares_no_prompt_with_training_and_ignores_the_seed(write, load):
    path = write(numbered(50) * 2)
    data = load(path, val_fraction=0.2)
    assert (data.train_count, len(data.validation), data.warnings) == (80, 20, [])
    assert set(answers(data.source().take(200))) == set(range(50)) - set(answers(data.validation))
    assert list(load(path, val_fraction=0.2, seed=1).validation) == list(data.validation)
    assert load(path, val_fraction=0.2, val_files=write(numbered(1, "v"), "val.jsonl")).train_count == 100


def test_too_few_prompts_to_hold_some_out(write, load):
    assert len(load(write(numbered(2)), val_fraction=0.01).validation) == 1
    with pytest.raises(UserError, match=r"data\.val_fraction"):
        load(write(numbered(1) * 3), val_fraction=0.5)


def test_the_fingerprint_follows_content_not_place(write, load):
    rows = numbered(5)
    same = load(write(rows)).fingerprint
    assert load(write(json.dumps(rows, indent=1), "elsewhere/other.json")).fingerprint == same
    changed = [
        load(write([*rows[:4], {**rows[4], "answer": 9}])),
        load(write([*rows[:4], {**rows[4], "hint": 9}])),
        load(write(rows[::-1])),
        load(write(rows), val_fraction=0.2),
        load(write(rows), val_files=write(rows, "val.jsonl")),
    ]
    assert len({same, *(data.fingerprint for data in changed)}) == 6


def test_loading_imports_nothing_heavy():
    code = "import sys, etude.data.loading; print({'torch', 'transformers', 'datasets', 'pyarrow'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"
