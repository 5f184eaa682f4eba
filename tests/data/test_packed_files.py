"""Compressed files, workbooks and patterns."""

import bz2
import datetime
import gzip
import lzma

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from etude.config.loading import load_config
from etude.errors import UserError

JSONL = '{"question": "Café?", "answer": "007"}\n'.encode()
PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.fixture
def workbook(tmp_path):
    """Returns a function that saves sheets of rows. A cell is a value, or a pair of a value and its format."""

    def save(sheets):
        book = openpyxl.Workbook()
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for line, row in enumerate(rows, start=1):
                for column, cell in enumerate(row, start=1):
                    value, form = cell if isinstance(cell, tuple) else (cell, None)
                    written = sheet.cell(line, column, value)
                    written.number_format = form or written.number_format
        book.save(tmp_path / "a.xlsx")
        return tmp_path / "a.xlsx"

    return save


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_file_is_read_whole_or_refused(write, pairs, suffix):
    pack = PACKERS[suffix]
    for name, content in [("a.jsonl", JSONL), ("a", JSONL), ("a.tsv", "question\tanswer\nCafé?\t007".encode("utf-16"))]:
        assert pairs(write(pack(content), f"{name}.{suffix}")) == [("Café?", "007")]
    assert len(pairs(write(pack(JSONL) * 2, f"joined.jsonl.{suffix}"))) == 2
    for damaged in (pack(JSONL * 9)[:-6], JSONL):
        with pytest.raises(UserError, match=rf"b\.jsonl\.{suffix} cannot be unpacked"):
            pairs(write(damaged, f"b.jsonl.{suffix}"))


def test_a_compressed_file_is_read_beside_a_plain_one_but_not_beside_its_own_copy(write, pairs, tmp_path):
    write([{"question": "a", "answer": 1}], "data/part1.jsonl")
    write(gzip.compress(JSONL), "data/part2.jsonl.gz")
    assert pairs(tmp_path / "data") == [("a", "1"), ("Café?", "007")]
    write(JSONL, "data/part2.jsonl")
    for entry in ("data", "data/*"):
        with pytest.raises(UserError, match=r"several formats: part2\.jsonl and part2\.jsonl\.gz"):
            pairs(tmp_path / entry)


def test_a_pattern_in_a_config_file_is_looked_for_beside_that_file(write, pairs):
    config = write("model: {path: m}\ndata: {train_files: shards/*.parquet}", "project [1]/run.yaml")
    (shards := config.with_name("shards")).mkdir()
    for name in "ba":
        pq.write_table(pa.table({"prompt": [name], "answer": [1]}), shards / f"{name}.parquet")
    write([{"prompt": "c"}], "project [1]/shards/c.jsonl")
    assert pairs(load_config(config).data.train_files[0].path) == [("a", "1"), ("b", "1")]


def test_a_workbooks_cells_are_read_as_they_were_meant(workbook, load):
    cells = {
        "007": "007",
        (7, "000"): "007",
        0.1 + 0.2: "0.3",
        (1125.5, "#,##0"): "1125.5",
        (0.125, "0.0%"): "12.5%",
        1.2e11: "120000000000",
        True: "true",
        datetime.datetime(2024, 2, 1): "2024-02-01",
    }
    rows = [["My sums"], [], ["Question", "Answer"], *([f"Q{n}", cell] for n, cell in enumerate(cells))]
    tasks = load(workbook({"Read me": [["These are my sums."]], "Sums": rows})).rows
    assert [task.answer for task in tasks] == list(cells.values())
    assert (tasks[0].prompt, tasks[0].id) == ("Q0", "a.xlsx:4")


def test_a_workbooks_sheets_are_its_splits(workbook, load):
    path = workbook({name: [["prompt"], [name]] for name in ("Test", "Train", "More sums")})
    data = load(path, val_files=path)
    assert [task.prompt for task in (*data.rows, *data.validation)] == ["Train", "Test"]
    assert "a.xlsx: rows are from the sheet Train, and none from Test, More sums" in data.report
    assert load(f"{path}@more sums").rows[0].prompt == "More sums"
    with pytest.raises(UserError, match="has the splits Test, algebra"):
        load(workbook({name: [["prompt"], [name]] for name in ("Test", "algebra")}))


def test_a_damaged_workbook_is_explained(workbook, write, load):
    with pytest.raises(UserError, match="cannot be read as an Excel workbook"):
        load(write(workbook({"a": [["prompt"], ["a"]]}).read_bytes()[:-40], "b.xlsx"))
