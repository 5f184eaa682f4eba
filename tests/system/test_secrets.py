"""A secret reaches the code that it was given for, and appears nowhere else."""

import pickle

import pytest

from etude.errors import UserError
from etude.system.secrets import Secret, as_written, concealed, revealed, scrubbed, without_secrets

KEY = "q8Zr41xWm0Lp7Tt2Vb"


@pytest.mark.parametrize(
    "kwargs",
    [
        {"api_key": KEY},
        {"client": {"options": [{"openaiApiKey": KEY}]}},
        {"headers": {"X-Api-Key": KEY}},
        {"headers": [["Authorization", f"Bearer {KEY}"]]},
        {"headers": [f"Authorization: Basic {KEY}"]},
        {"url": f"https://example.test/v1?version=2&key={KEY}"},
        {"url": f"https://example.test/sk-{KEY}/v1"},
        {"database": f"postgres://me:{KEY}@example.test/db"},
        {"connection": f"host=example.test password={KEY}"},
        {"anything": f"sk-{KEY}"},
        {"token": KEY},
        {"params": {"key": KEY}},
        {"options": f'{{"retries": 2, "api_key": "{KEY}"}}'},
    ],
    ids=str,
)
def test_a_secret_is_found_however_deep_it_stands(kwargs):
    hidden = concealed(kwargs, ("reward", "kwargs"))
    assert KEY not in f"{hidden} {as_written(hidden)} {without_secrets(kwargs)}"
    assert revealed(hidden) == revealed(pickle.loads(pickle.dumps(hidden))) == kwargs
    assert KEY not in scrubbed(f"It failed with {kwargs}")


@pytest.mark.parametrize(
    "kwargs",
    [
        {"answer_key": "solution"},
        {"answer_key": "gsm8k_final_answer"},
        {"answer_key": "extra_info.ground_truth_v2"},
        {"params": {"answer_key": "solution"}},
        {"pad_token": "reserved_special_token_0"},
        {"api_key": "EMPTY", "auth": "none"},
        {"command": ["serve", "--no-auth", "--port", "8000"]},
        {"prompt": 'Reply as {"key": "42", "password": "the word"}'},
        {"eos_token": "<|im_end|>"},
        {"max_tokens": [64]},
        {"path": "models/sk-learned-from-rollouts"},
        {"url": "http://127.0.0.1/v1?n=2"},
    ],
    ids=str,
)
def test_ordinary_settings_are_left_alone(kwargs):
    assert concealed(kwargs, ("reward", "kwargs")) is kwargs
    assert revealed(kwargs) is kwargs


def test_a_secret_in_a_command_line_is_named_by_its_option():
    command = ["serve", "--api-key", "hush", "--port", "8000"]
    hidden = concealed(command, ("command",))
    assert as_written(hidden) == ["serve", "--api-key", "${env:ETUDE_COMMAND_API_KEY}", "--port", "8000"]
    assert revealed(hidden) == command


def test_a_secret_from_the_environment_is_read_when_it_is_used(monkeypatch):
    secret = concealed("Bearer ${env:JUDGE_KEY}", ("header",))
    assert isinstance(secret, Secret)
    with pytest.raises(UserError, match="JUDGE_KEY, which is not set"):
        secret.reveal()
    monkeypatch.setenv("JUDGE_KEY", KEY)
    assert secret.reveal() == f"Bearer {KEY}"
