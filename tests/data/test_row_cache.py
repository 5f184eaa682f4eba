import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from etude.data import cache, preparation
from etude.errors import UserError

ROWS = [{"prompt": "a" * 10, "answer": 1}, {"prompt": "b" * 20, "answer": 2}, {"prompt": "", "answer": 3}]
PAIRS = [("a" * 10, "1"), ("b" * 20, "2")]


def test_a_second_load_converts_nothing_and_reports_the_same(write, load, monkeypatch):
    first = load(write(ROWS))
    monkeypatch.setattr(preparation, "convert", None)
    second = load(write(ROWS))
    assert list(second.rows) == list(first.rows)
    assert (second.report, second.warnings, second.fingerprint) == (first.report, first.warnings, first.fingerprint)
    assert load(write(ROWS, "train-copy.jsonl")).rows[0].id == "train-copy.jsonl:1"


def test_an_edit_that_keeps_size_and_time_is_seen(write, pairs):
    path = write(ROWS)
    before = path.stat()
    assert pairs(path) == PAIRS
    path.write_text(path.read_text().replace("1", "9"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert pairs(path)[0][1] == "9"


def test_whatever_changes_a_length_is_seen(write, load, byte_tokenizer):
    path = write(ROWS)
    assert load(path).longest_prompt == 38
    assert load(path, max_prompt_length=30).longest_prompt == 28
    assert load(path, chat_template="off").longest_prompt == 20
    assert load(path, system_prompt="S").longest_prompt == 48
    assert load(path, tokenizer=byte_tokenizer(adds_bos=True)).longest_prompt == 39
    assert load(path, tokenizer=byte_tokenizer("{{ messages[0].content }}!")).longest_prompt == 21
    assert load(path, format_prompt=write("{{ content }}!", "f.jinja")).longest_prompt == 39
    assert load(path, format_prompt=write("{{ content }}!!", "f.jinja")).longest_prompt == 40


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b.replace(b"aaa", b"xxx")])
def test_a_damaged_entry_is_rebuilt(write, pairs, row_cache, damage):
    pairs(write(ROWS))
    (entry,) = row_cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert pairs(write(ROWS)) == PAIRS
    assert entry.read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_done_without(write, pairs, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(write("", "a-file")))
    assert pairs(write(ROWS)) == PAIRS


def test_a_failed_load_leaves_nothing(write, load, row_cache):
    with pytest.raises(UserError):
        load(write([*ROWS, {"answer": 4}]))
    assert list(row_cache.iterdir()) == []


def test_loads_that_race_agree(write, pairs, row_cache, byte_tokenizer):
    path = write(ROWS * 200)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda own: pairs(path, tokenizer=own), [byte_tokenizer() for _ in range(4)]))
    assert results == [PAIRS * 200] * 4
    assert len(list(row_cache.iterdir())) == 1


def test_pruning_keeps_the_newest_and_does_not_disturb_a_run(write, load, row_cache, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 1)
    running = load(write(ROWS))
    (old,) = row_cache.iterdir()
    load(write(ROWS[:1]))
    (new,) = row_cache.iterdir()
    assert new != old
    assert [(task.prompt, task.answer) for task in running.rows] == PAIRS


def test_the_cache_is_keyed_by_the_code_that_reads_renders_and_decodes():
    names = {file.name for file in preparation.reading_code()}
    assert {"csv_rows.py", "layouts.py", "preparation.py", "prompts.py", "decoding.py", "text.py"} <= names
