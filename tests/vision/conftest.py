from functools import cache

import pytest
import tiny_vision
from tiny_runs import write_rows


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    return cache(lambda family: tiny_vision.save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def seeing_runs(runs, model_of):
    """`runs`, on questions about pictures with a text row among them."""
    rows = []
    for index in range(13):
        tiny_vision.noise(index, (24 + index % 2 * 24, 24)).save(runs.folder / f"{index}.png")
        rows.append({"prompt": "how many?", "answer": index, "images": None if index % 4 == 3 else [f"{index}.png"]})
    rows[11]["prompt"] = "how few?"
    runs.base["model"]["path"] = model_of("idefics3")
    write_rows(runs.folder / "train.jsonl", rows[:8])
    write_rows(runs.folder / "val.jsonl", rows[8:])
    return runs
