import random
from contextlib import suppress
from itertools import permutations

import pyarrow
import pytest
import settings_page

from etude import Config, UserError
from etude.config import schema
from etude.config.loading import load_config, recipes, replace
from etude.config.yaml_text import dump_yaml, parse_yaml

BASE = ["model.path=owner/model", "data.train_files=owner/data"]
TEXT = "model: {path: owner/model}\ndata:\n  train_files: owner/data\n  system_prompt: café\noptim:\n  lr: 1e-5\n"


def test_the_defaults():
    config = load_config(None, BASE)
    assert (config.tuner.kind, config.tuner.rank, config.tuner.alpha) == ("lora", 8, 32)
    assert (config.algorithm.kind, config.algorithm.kl_coef, config.reward[0].path) == ("grpo", 0, "math")
    assert (config.rollout.group_size, config.rollout.max_new_tokens, config.run.steps) == (8, 256, 100)


@pytest.mark.parametrize("name", recipes())
def test_a_recipe_loads_and_dumps_back_equal(name, tmp_path):
    config = load_config(name)
    (tmp_path / "copy.yaml").write_text(dump_yaml(config.model_dump(mode="json")))
    assert load_config(tmp_path / "copy.yaml") == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_file_as_people_save_it(encoding, line_end, tmp_path):
    (tmp_path / "config.yaml").write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    config = load_config(tmp_path / "config.yaml")
    assert (config.optim.lr, config.data.system_prompt) == (1e-5, "café")


def test_any_text_survives_being_saved():
    rng = random.Random(0)
    pieces = [*"0017e.-+_:#'\"\n ~", "null", "no", "true", "é", "\u2028", "\x85", "<<", "1e-5", "2024-01-01"]
    texts = ["".join(rng.choices(pieces, k=rng.randint(0, 4))) for _ in range(1000)]
    assert parse_yaml(dump_yaml(texts), "test") == texts


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT + "optim:\n  lr: 1\n", "line 7.*optim is already on line 5"),
        ("model:\n\tpath: x\n", "line 2.*spaces, not tabs"),
        ("- model\n", "must hold sections"),
        ("model:\xa0\n  path: a\n", "no-break spaces"),
        ("a: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
        ("a: " + "[" * 5000, "nested more than 32"),
        ("a: &a [*a]\n", "aliases"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "aliases"),
    ],
)
def test_bad_yaml_is_refused_with_its_cause(text, message, tmp_path):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "config.yaml")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("rollout.group_sise=4", "Unknown key rollout.group_sise. Did you mean rollout.group_size?"),
        ("steps=4", "Did you mean run.steps?"),
        ("rollout.temperature=0", "rollout.temperature: must be greater than 0, not 0."),
        ("optim.lr=.nan", "optim.lr: must be a finite number"),
        ("run.steps=many", "run.steps: must be a valid integer"),
        ("tuner.kind=lorra", "Did you mean lora?"),
        ("optim.schedule.patience=3", "not a setting of optim.schedule.kind constant"),
        ("model=gpt2", "such as model.path"),
        ("algorithm={kl_coef: 0.1, kl_estimator: k1}", "k1 has no gradient"),
        ("algorithm.reference.decay=0.9", "while kl_coef is 0"),
        ("data.train_files=null", "there are no tasks"),
        ("run.steps", "key=value"),
        ("algorithm.beta=0.04", "Did you mean algorithm.kl_coef?"),
        ("num_generations=4", "Did you mean rollout.group_size?"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(setting, message):
    with pytest.raises(UserError) as caught:
        load_config(None, [*BASE, setting])
    assert message in str(caught.value)


def test_overrides_open_short_forms_and_keep_text_as_typed():
    settings = ["reward.weight=2", "optim.schedule=plateau", "optim.schedule.patience=3", "data.system_prompt=a: #b"]
    config = load_config(None, [*BASE, *settings, "data.answer_key=007", "rollout.stop=</answer>"])
    assert (config.reward[0].path, config.reward[0].weight, config.optim.schedule.patience) == ("math", 2, 3)
    assert (config.data.system_prompt, config.data.answer_key, config.rollout.stop) == ("a: #b", "007", ("</answer>",))


def test_a_new_kind_drops_the_old_kinds_settings(tmp_path):
    (tmp_path / "config.yaml").write_text(TEXT + "tuner: {rank: 4}\n")
    assert load_config(tmp_path / "config.yaml", ["tuner.kind=full"]).tuner.kind == "full"


def test_paths_are_found_here_or_beside_the_config(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    for name in ("project/train.jsonl", "project/reward.py", "val.jsonl"):
        (tmp_path / name).touch()
    text = "model: {path: a/b}\ndata: {train_files: train.jsonl, val_files: val.jsonl@test}\nreward: reward.py:score"
    (tmp_path / "project/config.yaml").write_text(text)
    monkeypatch.chdir(tmp_path)
    config = load_config("project/config.yaml")
    assert config.data.train_files[0].path == f"{tmp_path}/project/train.jsonl"
    assert config.data.val_files[0].path == f"{tmp_path}/val.jsonl@test"
    assert (config.reward[0].path, config.model.path) == (f"{tmp_path}/project/reward.py:score", "a/b")


def test_the_settings_page_is_current():
    assert settings_page.PAGE.read_text(encoding="utf-8") == settings_page.settings_page(), settings_page.__doc__


@pytest.mark.parametrize(
    "settings",
    [
        ("algorithm.kl_coef=0.05", "algorithm=ppo", "algorithm.critic.rank=4", "algorithm.critic=adapter"),
        ("tuner.rank=64", "tuner=vera"),
        ("tuner.rank=8", "tuner.kind=vera"),
        ("optim.schedule.warmup_steps=5", "optim.schedule=cosine"),
        ("data.generator.share=0.25", "data.generator=arithmetic"),
        ("data.generator.share=0.25", "data.generator=mine.py:Tasks"),
        ("reward.weight=2", "reward=exact"),
        ("reward.timeout=60", "rollout.env=guessing", "rollout.env.val_size=3"),
    ],
    ids=" ".join,
)
def test_every_override_holds_in_any_order(settings):
    [config] = {load_config(None, [*BASE, *order]).model_dump_json() for order in permutations(settings)}
    for left_out in settings:
        with suppress(UserError):
            assert load_config(None, [*BASE, *(s for s in settings if s != left_out)]).model_dump_json() != config


def test_of_two_overrides_that_cannot_both_hold_the_later_does():
    assert load_config(None, [*BASE, "tuner=lisa", "tuner.kind=vera"]).tuner.kind == "vera"
    assert load_config(None, [*BASE, "tuner.kind=vera", "tuner.rank=4", "tuner=full"]).tuner.kind == "full"
    assert load_config(None, [*BASE, "data.generator.share=0.25", "data.generator=null"]).data.generator is None
    assert load_config(None, [*BASE, "tuner=vera", "tuner.rank=512", "tuner=lora"]).tuner.rank == 8
    assert load_config(None, [*BASE, "reward=judge", "reward.kwargs.url=a", "reward=math"]).reward[0].kwargs == {}
    with pytest.raises(UserError, match="rank"):
        load_config(None, [*BASE, "tuner.rank=4", "tuner.kind=full"])


def test_a_setting_of_the_reward_leaves_it_the_environments():
    [reward] = load_config("guessing", ["reward.timeout=60"]).reward
    assert (reward.path, reward.timeout) == ("env", 60)


def test_a_word_that_is_also_a_files_name_stays_a_word(tmp_path, monkeypatch):
    (tmp_path / "off").mkdir()
    monkeypatch.chdir(tmp_path)
    assert load_config(None, [*BASE, "data.chat_template=off"]).data.chat_template == "off"


def test_an_adapters_folder_goes_on_training_from_a_dictionary_and_from_a_config(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "owner/model"}')
    tree = {"model": {"path": tmp_path}, "data": {"train_files": "owner/data"}}
    assert load_config(tree).tuner.kind == load_config(Config(**tree)).tuner.kind == "peft"
    assert load_config(Config(**tree, tuner="lora")).tuner.kind == "lora"


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"data": {"train_files": pyarrow.table({"prompt": ["a"]})}}, "takes no Table object. Save the rows"),
        ({"data": {"train_files": [{"prompt": "a", "answer": 1}] * 2000}}, "takes no rows. Save the rows"),
        ({"tuner": object()}, "tuner takes no object object. Give its settings"),
        ({"model": {"path": object()}}, "Give a hub id"),
        ({"run.steps": 3}, "write steps within run"),
    ],
)
@pytest.mark.thorough
def test_what_another_trainer_would_take_is_refused_in_a_few_lines(part, message):
    with pytest.raises(UserError, match=message) as caught:
        load_config({"model": {"path": "a/b"}} | part)
    assert len(str(caught.value)) < 2000


def test_other_trainers_names_lead_to_keys_that_exist():
    assert set(schema._ELSEWHERE.values()) <= set(schema.all_keys())


def test_replacing_settings_leaves_the_given_ones_as_they_were():
    schedule = {"kind": "plateau", "patience": 1}
    config = replace(load_config("quickstart"), {"optim.schedule": schedule, "optim.schedule.patience": 5})
    assert config.optim.schedule.patience == 5 and schedule == {"kind": "plateau", "patience": 1}
