"""The New run tab, in a browser."""

import json
import shutil

import pytest
from browsing import button, error_at, field, fill, open_tab, settle, visit
from playwright.sync_api import expect
from tiny_runs import ROWS, write_rows

from etude.config.loading import load_config, parse_tree, validate


@pytest.fixture
def form(page, site):
    visit(page, site, tab="new")
    return page


@pytest.fixture
def sound(form, site, tiny_model):
    """A form that passes the check."""
    fill(
        form,
        {"run.dir": "mine", "model.path": tiny_model, "data.train_files": write_rows(site.folder / "a.jsonl", ROWS)},
    )
    return form


def config_in(page):
    settle(page)
    return validate(parse_tree(page.locator("#yaml").text_content(), "the form"))


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("data.train_files", "missing.jsonl"),
        ("data.val_files", "missing"),  # this is not known to be a file, so it is left to the check
        ("reward", "missing.py:score"),
        ("rollout.agent", "missing.py:run"),
        ("rollout.tools", "[calculator, missing.py:weather]"),
    ],
)
def test_a_missing_file_is_marked_at_its_field_and_nothing_starts(form, site, key, text):
    fill(form, {"run.dir": "mine", key: text})
    form.evaluate("document.querySelectorAll('details').forEach((section) => (section.open = false))")
    button(form, "Start").click()
    expect(form.locator("#verdict")).to_contain_text("mine was not started")
    expect(error_at(form, key)).to_contain_text("missing")
    expect(error_at(form, key)).to_be_in_viewport()
    expect(form.locator('[aria-invalid="true"]')).to_be_focused()
    assert not site.runs.exists()


def test_a_refusal_clears_once_the_missing_file_is_there(form, site):
    fill(form, {"data.train_files": "late.jsonl"})
    button(form, "Check").click()
    expect(form.locator("#verdict")).to_contain_text("The check failed")
    write_rows(site.folder / "late.jsonl", ROWS)
    expect(error_at(form, "data.train_files")).to_have_count(0)
    expect(form.locator("#verdict")).not_to_contain_text("failed")


def test_what_only_the_check_finds_stands_at_its_field_until_the_form_changes(sound, site):
    (site.folder / "broken.py").write_text("def score(reply, task):\n    return 1 / 0\n")
    fill(sound, {"reward": "{path: broken.py:score, in_process: true}"})
    button(sound, "Start").click()
    expect(error_at(sound, "reward")).to_contain_text("ZeroDivisionError")
    assert not site.runs.exists()
    fill(sound, {"reward": "math"})
    expect(sound.locator("#new-run")).not_to_contain_text("ZeroDivisionError")
    expect(sound.locator("#verdict")).not_to_contain_text("not started")


def test_a_verdict_holds_the_checks_warnings_and_clears_when_the_form_changes(sound):
    fill(sound, {"optim.schedule.warmup_steps": 50})
    button(sound, "Check").click()
    expect(sound.locator("#verdict")).to_contain_text("The check passed, with")
    expect(sound.locator("#outcome .warn").first).to_contain_text("all 40 steps are warm-up")
    expect(sound.locator("#outcome")).to_contain_text("Run: 40 steps of 8 prompts x 8 replies")
    expect(sound.locator("#memory")).to_contain_text("It fits")
    expect(sound.locator("#verdict")).to_contain_text("The run fits this machine")
    fill(sound, {"data.train_files": "missing.jsonl"})
    expect(sound.locator("#verdict")).to_contain_text("1 setting needs correcting")
    expect(sound.locator("#outcome")).to_be_empty()


def test_check_says_whether_a_quantised_run_fits_a_card_of_the_size_given(sound, site, tiny_model):
    large = shutil.copytree(tiny_model, site.folder / "large")  # the check reads no weights
    shape = {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 32}
    (large / "config.json").write_text(json.dumps(json.loads((large / "config.json").read_text()) | shape))
    fill(sound, {"model.path": large, "model.quantize": "int8"})
    card = sound.get_by_label("Check for a GPU of")
    card.fill("large")
    button(sound, "Check").click()
    expect(sound.locator("#start-error")).to_contain_text("a number of GB")
    card.fill("4")
    button(sound, "Check").click()
    expect(sound.locator("#verdict")).to_contain_text("does not fit a GPU of 4 GB")
    expect(sound.locator("#memory")).to_contain_text("held in int8")
    card.fill("80")
    expect(sound.locator("#outcome")).to_be_empty()


def test_a_start_can_be_cancelled_while_it_is_checked(sound, site, hold):
    hold("check")
    button(sound, "Start").click()
    expect(sound.locator("#verdict")).to_contain_text("Checking mine before it starts")
    button(sound, "Cancel").click()
    expect(button(sound, "Start")).to_be_enabled()
    assert not site.runs.exists()


def test_the_users_own_data_is_not_mixed_with_the_recipes_tasks_unless_they_ask(form, site):
    (site.folder / "mine.csv").write_text("prompt,answer\n1+1?,2\n")
    fill(form, {"data.train_files": "mine.csv"})
    assert config_in(form).data.generator is None and config_in(form).data.train_files[0].path == "mine.csv"
    expect(form.locator('[data-hint="data.generator.kind"]')).to_contain_text("Your data alone is used")
    fill(form, {"data.train_files": ""})
    assert config_in(form).data.generator.kind == "word_problems"
    fill(form, {"data.train_files": "mine.csv", "data.generator.kind": "arithmetic"})
    assert config_in(form).data.generator.kind == "arithmetic"
    expect(form.locator('[data-hint="data.generator.kind"]')).to_contain_text("50% of the tasks are generated")


def test_the_form_outlasts_a_reload_and_another_starting_point_and_its_secret_is_not_stored(form):
    reward = "{path: exact, kwargs: {api_key: a-typed-secret}}"
    fill(form, {"reward": reward, "rollout.group_size": 3})
    field(form, "run.steps").fill("77")
    form.reload()
    for key, text in {"run.steps": "77", "rollout.group_size": "3", "reward": reward}.items():
        expect(form.locator(f'[data-key="{key}"]')).to_have_value(text)
        expect(form.locator(f'[data-key="{key}"]')).to_be_visible()
    stored = form.evaluate("JSON.stringify([localStorage, sessionStorage, location.href])")
    assert "a-typed-secret" not in stored and "${env:" in stored
    form.get_by_label("Start from").select_option("guessing")
    expect(field(form, "run.steps")).to_have_value(str(load_config("guessing").run.steps))
    open_tab(form, "Runs")
    open_tab(form, "New run")
    form.locator("#undo").click()
    expect(field(form, "run.steps")).to_have_value("77")
    expect(field(form, "reward")).to_have_value(reward)
    expect(form.get_by_label("Start from")).to_have_value("recipe:quickstart")


def test_each_kind_keeps_its_own_settings_and_shows_only_those_that_it_uses(form):
    fill(form, {"tuner.rank": 16, "tuner.target_modules": "q_proj", "tuner.kind": "vera"})
    assert (
        config_in(form).tuner
        == validate({"model": {"path": "a"}, "tuner": {"kind": "vera", "target_modules": "q_proj"}}).tuner
    )
    fill(form, {"tuner.kind": "lora", "data.train_files": "some/rows", "algorithm.kind": "sft"})
    assert config_in(form).tuner.rank == 16
    expect(
        form.locator('[data-key="reward"], [data-key="rollout.group_size"], [data-key^="data.generator"]')
    ).to_have_count(0)
    assert not {"reward", "rollout"} & parse_tree(form.locator("#yaml").text_content(), "the form").keys()
    fill(form, {"algorithm.kind": "grpo"})
    expect(field(form, "rollout.max_new_tokens")).to_have_value("32")


def test_a_system_prompt_is_taken_as_it_is_typed(form):
    for text in ('"Yes" or "no"', '"Quoted"', "It's\ntwo lines: [a]"):
        fill(form, {"data.system_prompt": text})
        assert config_in(form).data.system_prompt == text


def test_a_distillation_asks_for_its_teacher_and_takes_over_no_reward(form):
    fill(form, {"algorithm.kind": "distill"})
    expect(form.locator("#essential").locator(error_at(form, "algorithm.teacher.path"))).to_contain_text("is required")
    fill(form, {"algorithm.teacher.path": "runs/expert"})
    assert config_in(form).algorithm.teacher.path == "runs/expert" and config_in(form).reward == ()
    fill(form, {"algorithm.kind": "grpo"})
    expect(field(form, "reward")).to_have_value("math")


def test_agents_and_tools_have_a_section_of_their_own(form):
    form.get_by_text("Agents and tools", exact=True).click()
    form.get_by_label("rollout.tools").fill("[calculator, {mcp: {url: 'http://127.0.0.1:9/mcp?key=a-typed-secret'}}]")
    assert len(config_in(form).rollout.functions) == 2 and "a-typed-secret" not in form.content()
    assert "a-typed-secret" not in form.evaluate("JSON.stringify([localStorage, sessionStorage])")
    expect(form.locator("#section-agents").get_by_label("rollout.agent")).to_be_visible()


@pytest.mark.parametrize("width", [1400, 390])
def test_check_and_start_stay_in_sight(form, width):
    form.set_viewport_size({"width": width, "height": 700})
    field(form, "run.shard").scroll_into_view_if_needed()
    assert form.evaluate("scrollY") > 700 and form.evaluate("document.documentElement.scrollWidth") <= width
    for name in ("Check", "Start"):
        expect(button(form, name)).to_be_in_viewport(ratio=1)
