import shlex

import pytest
from run_folders import config, write_run

from etude.config.loading import load_config, parse_tree, recipes
from etude.config.schema import all_keys, kinds_of, sections_in
from etude.config.tree import Config
from etude.config.yaml_text import parse_value, value_as_text
from etude.errors import UserError
from etude.ui import form, slots
from etude.ui.faults import field_at_fault
from etude.ui.library import Library
from etude.ui.pages.new_run import draft_of, starting_texts

BASE = {"model.path": "some/model", "data.generator.kind": "arithmetic"}
TUNERS = [kind for one in sections_in(Config.model_fields["tuner"].annotation) for kind in kinds_of(one)]


def choices_of_kind(texts):
    """Each kind of each section within the one that was chosen last."""
    yield texts
    within = list(texts)[-1].removesuffix("kind") if texts else ""
    for field in form.fields(texts):
        if field.key.startswith(within) and field.key.endswith(".kind") and field.key not in texts:
            for kind in field.choices:
                yield from choices_of_kind(texts | {field.key: kind})


def test_every_key_of_the_config_has_a_field():
    shown = {field.key for texts in choices_of_kind({}) for field in form.fields(texts)}
    lists = ("reward.", "data.train_files.", "data.val_files.")
    keys = {key for key in all_keys() if not key.startswith(lists)}
    assert {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)} == shown


@pytest.mark.parametrize("kind", TUNERS)
def test_the_form_its_yaml_and_its_command_give_one_config(kind, tmp_path):
    texts = BASE | {"tuner.kind": kind, "model.adapter": "some/adapter", "data.system_prompt": "{it's} $HOME: `a` #b"}
    own = [field for field in form.fields(texts) if field.key.startswith("tuner.") and field.key != "tuner.kind"]
    assert all(field.help for field in own)
    texts |= {field.key: str(int(field.default) + 1) for field in own if field.default.isdecimal()}
    draft = form.read(texts)
    assert draft.errors == {}
    assert draft.config.data.system_prompt == "{it's} $HOME: `a` #b"
    assert all(str(getattr(draft.config.tuner, f.key[6:])).startswith(texts[f.key]) for f in own if f.key in texts)
    (tmp_path / "form.yaml").write_text(draft.yaml)
    words = shlex.split(draft.command.replace("\\\n", ""))
    assert words[:2] == ["etude", "train"]
    assert load_config(None, words[2:]) == load_config(tmp_path / "form.yaml") == draft.config


@pytest.mark.parametrize("name", recipes())
def test_a_recipe_comes_through_the_form_unchanged(name):
    assert form.read(form.texts_of(parse_tree(recipes()[name].read_text(), name))).config == load_config(name)


def test_a_run_is_a_starting_point_without_its_folder_or_its_tuners_rate(tmp_path):
    settings = ["tuner=vera", "reward=[math, {path: exact, weight: 2}]", "data.system_prompt='a\\n'"]
    write_run(tmp_path / "old", overrides=[*settings, "optim.lr=0.03", "run.dir=/elsewhere"])
    texts = starting_texts(Library(tmp_path), "run", "old") | {"run.dir": "new"}
    assert draft_of(Library(tmp_path), texts).config == config(*settings, f"run.dir={tmp_path / 'new'}")
    assert len(texts) == 6


@pytest.mark.parametrize(
    ("texts", "key", "said"),
    [
        ({"tuner.rank": "0"}, "tuner.rank", "greater than or equal to 1"),
        ({"model.path": ""}, "model.path", "is required"),
        ({"data.generator.kind": ""}, "data.train_files", "no tasks"),
        ({"rollout.group_size": "1"}, "rollout.group_size", "2 or more"),
        ({"tuner.kind": "adalora", "tuner.target_r": "99"}, "tuner.target_r", "above init_r"),
        ({"reward": "[{path: math, weight: heavy}]"}, "reward", "valid number"),
        ({"optim.betas": "[0.9"}, "optim.betas", "not valid YAML"),
        ({"data.generator.kind": "reasoning_gym"}, "data.generator.name", "is required"),
    ],
)
def test_an_error_stands_beside_its_field(texts, key, said):
    draft = form.read(BASE | texts)
    assert list(draft.errors) == [key] and said in draft.errors[key] and draft.config is None


def test_a_tuners_own_settings_come_first():
    keys = [field.key for field in form.fields({}) if field.key.startswith("tuner.")]
    assert keys[:2] == ["tuner.kind", "tuner.rank"]


def test_another_kinds_texts_are_passed_over():
    assert form.read(BASE | {"tuner.kind": "lisa", "tuner.rank": "0"}).config == config("tuner=lisa")


def test_a_file_may_be_incomplete_but_no_key_of_it_is_lost():
    assert form.texts_of({"tuner": "boft", "run": {"steps": 0}}) == {"tuner.kind": "boft", "run.steps": "0"}
    with pytest.raises(UserError, match=r"Did you mean run\.steps"):
        form.texts_of({"model": {"path": "a"}, "run": {"stepz": 1}})


@pytest.mark.parametrize("value", ["", " a", "1", "007", "null", "[a", "'a'", "a\nb", "é: #", 1e-5, None, {"a": [1]}])
def test_a_value_is_read_back_from_its_text(value):
    assert parse_value(value_as_text(value), "key") == value


@pytest.mark.parametrize("name", ["", "..", "../out", "/tmp/out", "a/b", "-x", "a;b", "taken"])
def test_a_new_run_needs_a_free_name_within_the_folder(name, tmp_path):
    write_run(tmp_path / "taken")
    assert list(draft_of(Library(tmp_path), BASE | {"run.dir": name}).errors) == ["run.dir"]


@pytest.mark.parametrize(
    "settings",
    [
        ["model.adapter=a/b", "tuner=lora"],
        ["rollout.env=guessing", "reward=math"],
        ["algorithm={kind: distill, teacher: c/d}", "reward=math"],
        ["algorithm={kind: distill, teacher: {url: 'http://127.0.0.1:9/v1', model: m}}"],
    ],
)
def test_a_choice_that_looks_like_a_default_but_is_none_here_is_kept(settings):
    config = load_config(None, ["model.path=a/b", "data.train_files=a/b", *settings])
    assert form.read(form.changed_texts(config)).config == config


@pytest.mark.parametrize(
    "reward",
    [
        "{path: exact, kwargs: {api_key: typed-secret}}",
        "[exact, {path: judge, kwargs: {url: 'http://127.0.0.1:9/v1?key=typed-secret', model: m}}]",
    ],
)
def test_a_typed_secret_goes_to_the_environment_and_not_into_the_yaml_or_the_command(reward):
    draft = form.read(BASE | {"reward": reward})
    ((variable, secret),) = draft.secrets.items()
    assert secret == "typed-secret"
    for shown in (draft.yaml, draft.command):
        assert secret not in shown and f"${{env:{variable}}}" in shown


def test_a_secret_in_an_older_runs_config_is_not_shown(tmp_path):
    (write_run(tmp_path / "old").path / "config.yaml").write_text(
        "model: {path: a}\ndata: {generator: arithmetic}\nreward: {path: exact, kwargs: {api_key: saved-secret}}\n"
    )
    library = Library(tmp_path)
    for shown in (library.open("old").config_text, starting_texts(library, "run", "old")["reward"]):
        assert "saved-secret" not in shown and "${env:" in shown


@pytest.mark.parametrize(
    "text", ['"a"', '"a" or "b"', "'", "", "null", "true", "1e5", "[a", "a\nb", " a", "a\n", '"a\\n"']
)
def test_a_text_setting_comes_through_the_form_unchanged(text):
    saved = config(f"data.system_prompt={value_as_text(text)}", f"data.prompt_key={value_as_text(text or 'a')}")
    assert form.read(form.changed_texts(saved)).config == saved


@pytest.mark.parametrize(
    "settings",
    [
        ["data.train_files=a/b", "data.generator=arithmetic", "tuner={kind: vera, rank: 3}"],
        ["data.train_files=a/b", "algorithm={kind: dpo, beta: 0.5}", "reward=exact", "rollout.max_new_tokens=9"],
        ["data.train_files=a/b", "data.max_reply_length=9", "algorithm={kind: ppo, critic: {kind: adapter, rank: 2}}"],
    ],
)
def test_no_setting_of_a_loaded_config_is_hidden_or_set_aside(settings):
    texts = form.changed_texts(load_config(None, ["model.path=a/b", *settings]))
    assert slots.texts_in(slots.slots_for(texts)) == texts


@pytest.mark.parametrize(
    ("message", "key"),
    [
        ("model.path: cannot load the config of a/b.\nreward.py", "model.path"),
        ("rollout.env failed to start:\nKeyError", "rollout.env.path"),
        ("Reward score failed on the trial reply '7'", "reward"),
        ("/home/me/rows.csv, row 3: there is no prompt. Set data.prompt_key.", "data.train_files"),
        ("The longest prompt has 9 tokens. Raise rollout.max_episode_tokens above that.", "rollout.max_episode_tokens"),
        ("There is no reward in a model.", ""),
    ],
)
def test_the_checks_refusal_finds_its_field(message, key):
    texts = {one.key: "" for one in form.fields({})} | {"data.train_files": "data/rows.csv", "reward": "reward.py"}
    assert field_at_fault(message, texts) == key
