"""JSON and CSV as people save them."""

import csv
import io
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from etude.data.readers import csv_rows, json_rows
from etude.errors import UserError

EXPECTED = [("Café, for two?", "007"), ('Say "hi"\n  twice', "0"), ("Half of 5?", "2.5")]
ROWS = [{"question": question, "answer": answer} for question, answer in EXPECTED]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=EXPECTED, header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


SAVED = {
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.replace("\n", "\r\n").encode("utf-16"),
    "cp1252.jsonl": JSONL.encode("cp1252"),
    "lines.json": JSONL,
    "misnamed.csv": JSONL,
    "array.jsonl": json.dumps(ROWS),
    "indented.JSON": json.dumps(ROWS, indent=2),
    "pretty_objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "joined.jsonl": "".join(f"\ufeff{line}\n  \n{{}}\n" for line in JSONL.splitlines()),
    "pasted.jsonl": f"```json\n// my rows\n{JSONL}```",
    "keys.jsonl": JSONL.replace('"answer"', '"Answer "', 1),
    "mixed_types.jsonl": JSONL.replace('"0"', "0.0").replace('"2.5"', "2.5"),
    "clean.csv": table(),
    "excel.csv": table(delimiter=";").replace("\n", "\r\n").encode("cp1252"),
    "unicode_text.csv": table(delimiter="\t").encode("utf-16"),
    "clean.tsv": table(delimiter="\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "header.csv": table(header=(" Question", "ANSWER ")),
    "title.csv": "Question\nExported by,me\n\n" + table(),
    "sep.csv": "sep=;\n" + table(delimiter=";"),
    "groups.csv": "Input,Output,\n" + table([(*row, "x") for row in EXPECTED], ("question", "answer", "note")),
    "empty_rows.csv": table([("", ""), *EXPECTED, (), ("", "")]),
    "empty_column.csv": table([(*row, "") for row in EXPECTED], ("question", "answer", "")),
    "short_rows.csv": table(header=("question", "answer", "note")),
    "pandas_index.csv": table([(index, *row) for index, row in enumerate(EXPECTED)], ("", "question", "answer")),
    "joined.csv": table(EXPECTED[:1]) + "\ufeff" + table(EXPECTED[1:]),
    "padded.csv": table().replace(",0", ", 0").replace("5?,", "5? ,"),
    "total.csv": table([*EXPECTED, ("Total", "9.5")]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_same_tasks(write, pairs, name):
    assert pairs(write(SAVED[name], name)) == EXPECTED


def test_guesses_are_reported(write, load):
    data = load(write(b"My sums\n" + SAVED["excel.csv"] + b"Third?;0,33\r\nWhole?;7.0\r\n", "a.csv"), decimal="point")
    assert "a.csv: cells are separated by semicolons" in data.report
    assert any("header is on line 2" in line for line in data.report)
    assert "Windows-1252" in data.warnings[0]
    assert "(line 7): an answer like 2,5" in data.warnings[1]
    assert [(task.answer, task.extra["answer"]) for task in data.rows][3:] == [("0,33", "0,33"), ("7", "7.0")]


def semicolons(*answers):
    return table([(f"Q{number}", answer) for number, answer in enumerate(answers)], delimiter=";")


@pytest.mark.parametrize(
    ("others", "settings", "wanted"),
    [
        ([], {"decimal": "comma"}, ["1.125", "1000"]),
        ([], {"decimal": "point"}, ["1,125", "1.000"]),
        (["2,5"], {}, ["1.125", "1000", "2.5"]),
        (["-1.234,5 €", "1,5E-03", "x, y"], {}, ["1.125", "1000", "-1234.5 €", "1.5E-03", "x, y"]),
        (["2.5"], {}, ["1,125", "1.000", "2.5"]),
    ],
)
def test_answers_in_a_semicolon_table_follow_its_decimal_mark(write, load, others, settings, wanted):
    tasks = load(write(semicolons("1,125", "1.000", *others), "a.csv"), **settings).rows
    assert [task.answer for task in tasks] == [task.extra["answer"] for task in tasks] == wanted


@pytest.mark.parametrize(
    "text",
    [
        semicolons("1,125", "1.000"),
        semicolons("1,125", "2,5", "2.5"),
        semicolons("1,125", "1,2", "1,2,3"),
        "question;answer;chapter\nQ;1,125;1.2\n",
    ],
)
def test_a_decimal_mark_that_the_answers_do_not_settle_is_refused(write, load, text):
    with pytest.raises(UserError, match=r"a\.csv, line 2: 1,125 is 1\.125 if .* Set data\.decimal"):
        load(write(text, "a.csv"))


def test_encoding_and_delimiter_can_be_given(write, pairs):
    path = write("вопрос~ответ\nсколько?~два\n".encode("cp1251"), "a.csv")
    with pytest.raises(UserError, match=r"set data\.encoding"):
        pairs(path)
    assert pairs(path, encoding="cp1251", delimiter="~", prompt_key="Вопрос", answer_key="ответ") == [
        ("сколько?", "два")
    ]


def test_a_tsv_joined_by_a_script_keeps_its_quotes(write, pairs):
    assert pairs(write('prompt\tanswer\n"Hi," he said\t"a\n', "a.tsv")) == [('"Hi," he said', '"a')]


def test_a_value_that_is_a_column_name_is_not_taken_for_the_header(write, pairs):
    with pytest.raises(UserError, match="are: q, kind"):
        pairs(write("q,kind\nWhy?,question\nBecause.,statement\n", "a.csv"))


def test_ids_name_the_line_that_a_row_starts_on(write, load):
    def ids(*file):
        return [task.id for task in load(write(*file)).rows]

    assert ids("\n" + JSONL) == ["train.jsonl:2", "train.jsonl:3", "train.jsonl:4"]
    assert ids(table(), "a.csv") == ["a.csv:2", "a.csv:3", "a.csv:5"]
    assert ids(json.dumps(ROWS), "a.json") == ["a.json:1", "a.json:1.2", "a.json:1.3"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"question": "a", "answer": 1', "closing brace"),
        ('{"question": "a}', "quote is not closed"),
        ('{"question": "a",}', "comma follows"),
        ("{'question': 'a'}", "double quotes"),
        ('{"question": "\\sqrt"}', "backslash"),
        ('{"question": "a", "question": "b"}', "appears twice"),
        ('"just text"', "expected a JSON object"),
        ('{"answer": 1}', "has no question"),
        ('{"question": ["a", "b"]}', "should hold text or messages"),
        ('{"question": "cut \\ud83d"}', "half of a character"),
        ('{"question": "a", "answer": ' + "9" * 5000 + "}", "thousands of digits"),
        ('{"question": "a", "x": ' + "[" * 101 + "]" * 101 + "}", "100 levels"),
        ('{"question": "a", "x": ' + "[" * 100_000, "100 levels"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_json_row_is_named_by_file_line_and_cause(write, load, row, cause):
    with pytest.raises(UserError, match=rf"train\.jsonl, line 4: .*{cause}"):
        load(write(f"{JSONL}{row}\n{JSONL}"))


@pytest.mark.parametrize("text", [JSONL[:-6], json.dumps(ROWS)[:-1]])
def test_json_that_was_cut_short_is_refused(write, load, text):
    with pytest.raises(UserError, match="cut short"):
        load(write(text))


@pytest.mark.parametrize(
    ("row", "cause"),
    [("One, two?,3", "3 cells, but the header has 2"), ("stray text", "1 cell,"), ('"Open?,3', "quote is not closed")],
)
def test_a_broken_csv_row_is_named_by_file_line_and_cause(write, load, row, cause):
    with pytest.raises(UserError, match=rf"a\.csv, line 6: .*{cause}"):
        load(write(f"{table()}{row}\nLast?,1\n", "a.csv"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("question,answer,Answer\na,1,2\n", "line 1: two columns"),
        ("question,answer,\nOne, two?,3\n", "line 2: cell 3 has no name"),
        ("question,answer\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_a_broken_header_is_explained(write, load, text, cause):
    with pytest.raises(UserError, match=cause):
        load(write(text, "a.csv"))


@pytest.mark.parametrize(("name", "text"), [("a.csv", "prompt\n%s\n"), ("a.jsonl", '\n{"prompt": "%s"}\n')])
def test_a_row_over_the_size_limit_is_refused(write, load, monkeypatch, name, text):
    monkeypatch.setattr(json_rows, "_CHUNK", 64)
    for reader in (csv_rows, json_rows):
        monkeypatch.setattr(reader, "MAX_ROW_CHARACTERS", 1000)
    with pytest.raises(UserError, match=r"line 2: the row has more than"):
        load(write(text % ("x" * 5000), name))


def test_a_cell_beyond_the_csv_modules_default_limit_is_read(write, load):
    (task,) = load(write(f"prompt,tests\na,{'x' * 200_000}\n", "a.csv")).rows
    assert len(task.extra["tests"]) == 200_000


quick = settings(
    max_examples=100, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=12),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=5,
)


@quick
@given(
    rows=st.lists(st.dictionaries(st.text(max_size=4), json_values, max_size=3), max_size=5),
    indent=st.sampled_from(["lines", None, 2]),
    escape=st.booleans(),
    chunk=st.integers(1, 40),
)
def test_any_json_rows_survive_any_window_size(write, monkeypatch, rows, indent, escape, chunk):
    monkeypatch.setattr(json_rows, "_CHUNK", chunk)
    if indent == "lines":
        text = "".join(f"// note\n{json.dumps(row, ensure_ascii=escape)}\n" for row in rows)
    else:
        text = json.dumps(rows, indent=indent, ensure_ascii=escape)
    read = list(json_rows.read_json_rows(write(text), "utf-8"))
    assert [row.columns for row in read] == rows
    assert len({row.key for row in read}) == len(rows)
    assert indent != "lines" or [row.key for row in read] == [str(2 * n + 2) for n in range(len(rows))]


cells = st.text(" \n\t,;|\"'\\07aé", min_size=1, max_size=12).map(str.strip).filter(bool)


@quick
@given(
    rows=st.lists(st.tuples(cells, cells), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    line_end=st.sampled_from(["\n", "\r\n"]),
)
def test_any_table_survives_any_dialect(write, load, rows, delimiter, encoding, line_end):
    path = write(table(rows, delimiter=delimiter, lineterminator=line_end).encode(encoding), "a.csv")
    assert [(task.prompt, task.extra["answer"]) for task in load(path, decimal="point").rows] == rows


@quick
@given(
    name=st.sampled_from(list(SAVED)), start=st.integers(0, 120), length=st.integers(0, 9), new=st.binary(max_size=4)
)
def test_a_damaged_file_gives_tasks_or_a_message_that_names_it(write, load, name, start, length, new):
    saved = write(SAVED[name], name).read_bytes()
    try:
        assert load(write(saved[:start] + new + saved[start + length :], name)).train_count
    except UserError as error:
        assert name in str(error)
