import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from etude.config.data import DataConfig
from etude.tasks.loading import load_data
from etude.tasks.prompts import PromptRenderer

CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def build_tokenizer(chat_template=CHAT_TEMPLATE, adds_bos=False):
    """One token a byte, so that a test can count them. `<s>` is 0 and `</s>` is 1."""
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


@pytest.fixture(scope="session")
def byte_tokenizer():
    return build_tokenizer


@pytest.fixture(autouse=True)
def row_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    return tmp_path / ".cache" / "etude" / "data"


@pytest.fixture
def write(tmp_path):
    """Saves bytes, text, or a list of rows as JSON Lines."""

    def write(content, name="train.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture(scope="session")
def load():
    default_tokenizer = build_tokenizer()

    def load(train_files=(), seed=0, tokenizer=default_tokenizer, **settings):
        config = DataConfig(train_files=train_files, **settings)
        return load_data(config, PromptRenderer(tokenizer, config), seed)

    return load


@pytest.fixture(scope="session")
def pairs(load):
    """The prompt and answer of each kept training row."""
    return lambda *files, **settings: [(task.prompt, task.answer) for task in load(*files, **settings).rows]
