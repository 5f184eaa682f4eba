"""Which of a folder's files are trained on, which are held out, and how the rest are accounted for."""

import datasets
import pytest

from etude.errors import UserError


@pytest.fixture
def folder(write, tmp_path):
    """Returns a function that makes a folder of files. Each has one row, whose prompt is the file's name."""

    def make(names):
        for name in names.split():
            write([{"prompt": name}], f"data/{name}.jsonl")
        return tmp_path / "data"

    return make


def read(tasks):
    return " ".join(task.prompt for task in tasks)


@pytest.mark.parametrize(
    ("train", "validation"),
    [
        ("algebra geometry", "test"),
        ("training", "test"),
        ("trainset", "testset"),
        ("train", "evaluation"),
        ("MATHTrain", "MATHTest"),
        ("contest latest", "held-out"),
        ("unit_test_train", "unit_test_dev"),
        ("train/a train/unit_test", "valid/a"),
        ("split=train/0", "split=test/0"),
    ],
)
def test_each_file_goes_to_the_split_that_its_name_gives(folder, load, train, validation):
    path = folder(f"{train} {validation}")
    data = load(path, val_files=path)
    assert (read(data.rows), read(data.validation), data.warnings) == (train, validation, [])
    data = load(path)
    assert (read(data.rows), data.warnings) == (train, [])
    assert f"data: not read, since the name gives another split: {validation}.jsonl" in data.report


@pytest.mark.parametrize(
    ("names", "wanted"), [("dev test val", "val"), ("eval test", "eval"), ("test valset", "valset")]
)
def test_validation_takes_one_held_out_split_and_is_reported_by_its_name(folder, load, names, wanted):
    (task,) = load(val_files=folder(names)).validation
    assert (task.prompt, task.origin) == (wanted, f"data@{wanted}")


def test_a_held_out_split_is_trained_on_only_where_it_is_named(folder, load, write, tmp_path):
    path = folder("test")
    with pytest.raises(UserError, match=r"only the held-out split test\. To train on it all the same, add @test"):
        load(path)
    for entry in (f"{path}@test", path / "test.jsonl", path / "test*"):
        assert read(load(entry).rows) == "test"
    assert read(load(write([{"prompt": "a"}], "test/test-0.jsonl").parent).rows) == "a"
    datasets.DatasetDict(test=datasets.Dataset.from_list([{"prompt": "a"}])).save_to_disk(tmp_path / "saved")
    with pytest.raises(UserError, match="only the held-out split"):
        load(tmp_path / "saved")


def test_all_names_every_file(folder, load):
    assert read(load(f"{folder('extra testset trainset')}@all").rows) == "extra testset trainset"


def test_naming_a_subject_or_a_pattern_does_not_name_its_held_out_files(folder, load):
    path = folder("algebra_train algebra_test geometry_train geometry_test")
    for entry in (f"{path}@algebra", path / "algebra*"):
        data = load(entry, val_files=entry)
        assert (read(data.rows), read(data.validation)) == ("algebra_train", "algebra_test")


def test_validation_does_not_fall_back_on_the_training_file_beside_another(folder, load):
    with pytest.raises(UserError, match="none that is named for validation"):
        load(val_files=folder("train aime"))


def test_a_validation_file_within_the_training_folder_is_not_trained_on(folder, load):
    path = folder("algebra aime")
    data = load(path, val_files=path / "aime.jsonl")
    assert (read(data.rows), read(data.validation)) == ("algebra", "aime")


def test_files_that_are_not_read_and_files_without_rows_are_named(folder, load, write):
    path = folder("train-0 extra")
    for name in ("train-1.jsonl", "train-2.jsonl.part", "more.zip", "README.txt", "cat.png", "~$train.xlsx"):
        write("", f"data/{name}")
    empty, unread = load(path).warnings
    assert "train-1.jsonl has no rows" in empty
    assert unread.endswith(": extra.jsonl, more.zip, train-2.jsonl.part.")


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        ("train-00000-of-00003 train-00002-of-00003", "train-00001-of-00003"),
        ("train-00000-of-00002 test-00001-of-00002", "train-00001-of-00002"),
        ("part_1_of_3 part_3_of_3", "part_2_of_3"),
    ],
)
def test_a_missing_shard_is_named(folder, load, names, missing):
    path = folder(names)
    for entry in (path, path / "*.jsonl"):
        with pytest.raises(UserError, match=f"lacks the shard {missing}"):
            load(entry)


def test_some_of_the_shards_can_be_chosen(folder, load):
    path = folder("0-of-3 1-of-3 2-of-3")
    assert read(load(path / "[02]-of-3.jsonl").rows) == "0-of-3 2-of-3"


def test_a_pattern_may_span_folders_and_tells_its_files_from_anothers(folder, load):
    path = folder("a/1 a/test b/2 x1 y1")
    assert read(load(path / "*/*.jsonl").rows) == "a/1 b/2"
    assert [task.origin for task in load(val_files=[path / "x*", path / "y*"]).validation] == ["data:x*", "data:y*"]
    with pytest.raises(UserError, match="no file matches"):
        load(path / "*.csv")
