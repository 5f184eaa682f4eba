import pytest
from byte_tokenizer import build_tokenizer

from etude.chat.prompts import PromptRenderer
from etude.config.data import DataConfig
from etude.data.loading import load_data


@pytest.fixture(autouse=True)
def row_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    return tmp_path / ".cache" / "etude" / "data"


@pytest.fixture(scope="session")
def load():
    default_tokenizer = build_tokenizer()

    def load(train_files=(), seed=0, tokenizer=default_tokenizer, **settings):
        config = DataConfig(train_files=train_files, **settings)
        return load_data(config, PromptRenderer(tokenizer, config), seed)

    return load


@pytest.fixture(scope="session")
def pairs(load):
    """Returns a function that loads data and lists the prompt and answer of each kept training row."""
    return lambda *files, **settings: [(task.prompt, task.answer) for task in load(*files, **settings).rows]
