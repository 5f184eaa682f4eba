"""Parquet, Arrow, folders and hub ids."""

import datetime
from decimal import Decimal

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from etude.config.data import DataConfig
from etude.data.readers.locations import HubId, check_files_exist, locate
from etude.errors import UserError


def rows(*prompts):
    return [{"prompt": prompt, "answer": "007"} for prompt in prompts]


def prompts(tasks):
    return [task.prompt for task in tasks]


def test_parquet_keeps_nested_columns_and_types(tmp_path, load):
    extra = {
        "reward_model": {"ground_truth": "007"},
        "extra_info": {"blob": b"\x00\xff", "day": datetime.date(2024, 2, 1), "price": Decimal("1.50")},
        "at": datetime.datetime(2024, 2, 1, 12, 30),
    }
    messages = [{"role": "system", "content": "S", "name": "rules"}, {"role": "user", "content": "Q"}]
    pq.write_table(pa.Table.from_pylist([{"prompt": messages, **extra}]), tmp_path / "a.parquet")
    (task,) = load(tmp_path / "a.parquet").rows
    assert (task.prompt, task.answer, task.extra, task.id) == (messages, "007", extra, "a.parquet:1")


def test_arrow_types_without_a_json_twin_read_as_they_were_meant(tmp_path, load):
    columns = {
        "prompt": ["Q"],
        "answer": pa.array([0.1], pa.float32()),
        "info": pa.array(['{"a": [1]}'], pa.json_()),
        "counts": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    (task,) = load(tmp_path / "a.parquet").rows
    assert (task.answer, task.extra) == ("0.1", {"answer": 0.1, "info": {"a": [1]}, "counts": {"a": 1}})


@pytest.mark.parametrize(
    ("content", "cause"), [(b"PAR1 cut", "cannot be read as Parquet"), (b"version https://git-lfs", "git lfs pull")]
)
def test_a_broken_parquet_file_is_explained(write, load, content, cause):
    with pytest.raises(UserError, match=cause):
        load(write(content, "a.parquet"))


def test_a_folder_saved_by_datasets(tmp_path, load):
    splits = {"train": datasets.Dataset.from_list(rows("a", "b")), "test": datasets.Dataset.from_list(rows("c"))}
    folder = tmp_path / "saved"
    datasets.DatasetDict(splits).save_to_disk(folder, num_shards={"train": 2, "test": 1})
    data = load(folder, val_files=folder)
    assert (prompts(data.rows), prompts(data.validation)) == (["a", "b"], ["c"])
    assert (data.validation[0].origin, data.validation[0].answer) == ("saved@test", "007")
    assert prompts(load(f"{folder}@test").rows) == prompts(load(folder / "test").rows) == ["c"]
    with pytest.raises(UserError, match="no split tset"):
        load(f"{folder}@tset")


def test_a_folder_of_files_is_split_by_their_names(write, tmp_path, load):
    for name, prompt in [("train-1", "b"), ("train-0", "a"), ("test-0", "c"), ("pretrained", "x"), ("._train", "x")]:
        write(rows(prompt), f"set/data/{name}.jsonl")
    data = load(tmp_path / "set", val_files=tmp_path / "set")
    assert (prompts(data.rows), prompts(data.validation)) == (["a", "b"], ["c"])
    assert data.validation[0].id == "set@test/data/test-0.jsonl:1"
    write([{"answer": 1}], "set/data/train-2.jsonl")
    with pytest.raises(UserError, match=r"set/data/train-2\.jsonl, line 1: the row has no prompt"):
        load(tmp_path / "set")


def test_a_folder_of_several_data_sets_is_not_mixed_silently(write, tmp_path, load):
    write(rows("a"), "set/main/train.jsonl")
    write(rows("a"), "set/socratic/train.jsonl")
    with pytest.raises(UserError, match="Name a subfolder"):
        load(tmp_path / "set")


def test_an_at_sign_in_a_file_name_and_a_split_on_a_lone_file(write, load):
    path = write(rows("a"), "pass@k.jsonl")
    assert load([path, f"{path}@train"]).train_count == 2
    with pytest.raises(UserError, match="Remove @test"):
        load(f"{path}@test")


@pytest.mark.parametrize("name", ["train.jsonl", "data/train.jsonl", "data/train.parquet@train", "here/set", "a/b/c"])
def test_a_missing_file_is_not_taken_for_a_hub_id(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    with pytest.raises(UserError, match=r"data\.val_files: .* does not exist"):
        check_files_exist(DataConfig(val_files=name))


def test_wrong_paths_get_a_remedy(write, tmp_path):
    write(rows("a"))
    with pytest.raises(UserError, match=r"Did you mean train\.jsonl"):
        check_files_exist(DataConfig(train_files=tmp_path / "trian.jsonl"))
    with pytest.raises(UserError, match=r"Save it as one of .*\.csv"):
        check_files_exist(DataConfig(train_files=write("", "a.ods")))
    with pytest.raises(UserError, match=r"data\.format_prompt names a Jinja file"):
        check_files_exist(DataConfig(format_prompt="Solve {{ content }} " * 30))


def test_a_hub_id_has_a_subset_and_a_split():
    assert locate("owner/set-1.5:main@train[:10%]", False) == HubId("owner/set-1.5", "main", "train[:10%]")


@pytest.fixture
def hub(write, tmp_path, monkeypatch):
    """The real `load_dataset`, offline, with a folder standing in for the repository owner/sums."""
    write(rows("a", "b", "c"), "repository/train.jsonl")
    write(rows("d"), "repository/test.jsonl")
    load_dataset = datasets.load_dataset

    def load_locally(repository, subset, split):
        if repository != "owner/sums":
            raise FileNotFoundError("Dataset doesn't exist on the Hub")
        return load_dataset(str(tmp_path / "repository"), subset, split=split, cache_dir=str(tmp_path / "hub"))

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", load_locally)


def test_a_hub_data_set(hub, load):
    data = load("owner/sums", val_files="owner/sums")
    assert (prompts(data.rows), prompts(data.validation)) == (["a", "b", "c"], ["d"])
    assert data.validation[0].id == "owner/sums@test:1"
    assert prompts(load("owner/sums@train[1:]").rows) == ["b", "c"]
    with pytest.raises(UserError, match=r"not a file or folder here.*doesn't exist on the Hub"):
        load("owner/absent")


def test_a_cached_data_set_is_read_after_one_try_of_the_hub(write, load, tmp_path, monkeypatch, dead_hub):
    write(rows("a", "b"), "sums/train.jsonl")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    datasets.load_dataset(str(tmp_path / "sums"))
    (tmp_path / "cache/sums").rename(tmp_path / "cache/owner___sums")
    assert prompts(load("owner/sums").rows) == ["a", "b"]
    assert sum(b"owner/sums" in line for line in dead_hub) == 1
