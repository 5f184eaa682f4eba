from pathlib import Path

import pytest
from pydantic import ValidationError

from etude.config.data import DataConfig, DataFile


@pytest.mark.parametrize("files", ["a.jsonl", Path("a.jsonl"), ["a.jsonl"], {"path": Path("a.jsonl")}])
def test_every_spelling_of_files_gives_the_same_tuple(files):
    assert DataConfig(train_files=files).train_files == (DataFile(path="a.jsonl"),)


def test_a_dump_validates_back_equal():
    config = DataConfig(
        train_files=["a.csv", {"path": "b/c@train", "weight": 2}],
        format_prompt=Path("f.jinja"),
        chat_template=False,
        chat_template_kwargs={"enable_thinking": False},
        delimiter="tab",
    )
    assert (config.chat_template, config.delimiter) == ("off", "\t")
    assert DataConfig.model_validate(config.model_dump(mode="json")) == config


@pytest.mark.parametrize(
    "settings",
    [
        {"val_files": {"path": "a.jsonl", "weight": 2}},
        {"train_files": {"path": "a.jsonl", "weight": 0}},
        {"train_files": ""},
        {"val_batch_size": 0},
        {"val_fraction": 1},
        {"encoding": "base64"},
        {"delimiter": '"'},
        {"chat_template_kwargs": {"tokenize": True}},
    ],
)
def test_a_setting_that_cannot_work_is_refused(settings):
    with pytest.raises(ValidationError, match=next(iter(settings))):
        DataConfig(**settings)
