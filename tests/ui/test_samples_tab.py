"""The Samples tab, in a browser."""

import pytest
from browsing import button, choice, open_tab, settle, visit
from playwright.sync_api import expect
from run_folders import group, offline, write_run

from etude.runs.folder import RunFolder
from etude.types import Episode, Group, Task

WORSE, BETTER = "Worse than at the start", "Better than at the start"


def evaluate(folder, step, rewards):
    tasks = [group(f"Task {index}", {"reply": reward}, str(index)) for index, reward in enumerate(rewards)]
    folder.log_episodes("validation", step, tasks)
    folder.log_metrics({"step": step, "val/reward": sum(rewards) / len(rewards)})


def heading(page):
    return page.locator("#samples h2")


def test_another_run_is_shown_at_its_own_last_step_and_unfiltered(page, site):
    short, long = write_run(site.runs / "short", steps=0), write_run(site.runs / "long", steps=0)
    for folder, steps in ((short, (0, 1)), (long, (0, 1, 20))):
        for step in steps:
            evaluate(folder, step, [int(step < 20 or index >= 10) for index in range(30)])
    visit(page, site, tab="samples", run="short", log="validation")
    button(page, "The step before").click()
    choice(page, "Only").select_option(WORSE)
    expect(page.locator("#samples")).to_contain_text("0 of 30")
    choice(page, "Run").select_option("long")
    expect(heading(page)).to_have_text("Step 20 of long")
    expect(choice(page, "Only")).to_have_value("All")
    choice(page, "Only").select_option(WORSE)
    expect(page.locator("#samples")).to_contain_text("10 of 30")


def test_a_reload_keeps_the_tab_the_run_the_step_and_the_search(page, site):
    folder = write_run(site.runs / "older")
    write_run(site.runs / "newer")
    for step in (1, 2, 3):
        folder.log_episodes("episodes", step, [group("Apples", {"a": 0}), group("Pears", {"a": 0})])
    visit(page, site)
    button(page, "older").click()
    open_tab(page, "Samples")
    button(page, "The step before").click()
    expect(heading(page)).to_have_text("Step 2 of older")
    page.get_by_label("Search").fill("pears")
    page.reload()
    expect(heading(page)).to_have_text("Step 2 of older")
    expect(page.locator("#samples")).to_contain_text("1 of 2 groups")
    page.go_back()
    expect(page.locator("#run-summary")).to_contain_text("older")


def test_the_slider_offers_only_logged_steps_and_new_ones_leave_the_reader_where_they_are(page, site):
    folder = write_run(site.runs / "going")
    visit(page, site, tab="samples")
    expect(page.locator("#samples")).to_contain_text("No samples yet")
    folder.log_episodes("episodes", 10, [group("Early", {"a": 0})])
    expect(heading(page)).to_have_text("Step 10 of going")
    for step in (20, 35):
        folder.log_episodes("episodes", step, [group("Late", {"a": 0})])
    slider = page.get_by_role("slider")
    expect(slider).to_have_attribute("max", "2")
    expect(heading(page)).to_have_text("Step 10 of going")
    open_tab(page, "Samples")
    expect(heading(page)).to_have_text("Step 35 of going")
    slider.press("ArrowLeft")
    expect(heading(page)).to_have_text("Step 20 of going")
    page.get_by_role("spinbutton", name="Step").fill("12")
    expect(heading(page)).to_have_text("Step 10 of going")
    page.get_by_label("Search").focus()
    expect(page.get_by_role("spinbutton", name="Step")).to_have_value("10")


@pytest.mark.parametrize(
    ("kind", "labels", "before", "up", "down", "said"),
    [
        ("sft", [None], [-2.0], [-1.0], [-3.0], "worse: loss 2 → 3"),
        ("dpo", [1, 0], [0.0, 0.0], [-1.0, -3.0], [2.0, 2.5], "worse: margin 0 → -0.5"),
        ("kto", [0], [0.0], [-1.0], [1.0], "worse: score 0 → 1"),
    ],
)
def test_an_offline_runs_tasks_are_better_or_worse_by_their_score(page, site, kind, labels, before, up, down, said):
    folder = write_run(site.runs / kind, steps=0, overrides=offline(kind))
    replies = {f"reply {index}": label for index, label in enumerate(labels)}
    for step, scores in ((0, [before] * 3), (5, [up, down, before])):
        folder.log_episodes("validation", step, [group(name, replies, name) for name in ("Up", "Down", "Same")], scores)
        folder.log_metrics({"step": step, "val/loss": 1.0})
    visit(page, site, tab="samples", log="validation")
    for only, name in ((BETTER, "Up"), (WORSE, "Down")):
        choice(page, "Only").select_option(only)
        settle(page)
        expect(page.locator(".group")).to_have_count(1)
        expect(page.locator(".group")).to_contain_text(name)
    expect(page.locator(".group")).to_contain_text(said)


def test_a_distillation_is_shown_by_its_kl_and_not_as_a_reward_that_abstains(page, site, runs):
    teacher = runs.train({"optim.lr": 0.1}, "teacher").dir
    algorithm = {"kind": "distill", "teacher": str(teacher)}
    run = runs.train({"run.dir": str(site.runs / "student"), "algorithm": algorithm, "reward": None})
    first, last = (RunFolder(run.dir).episodes("validation", step) for step in (0, 3))
    better = sum(new["advantage"] > old["advantage"] for old, new in zip(first, last, strict=True))
    visit(page, site)
    expect(page.locator("#run-list")).to_contain_text("held-out KL from the teacher")
    expect(page.locator("figure h3")).to_contain_text(["KL from the teacher"])
    open_tab(page, "Samples")
    expect(page.locator(".reply").first).to_contain_text("KL from the teacher")
    expect(page.locator("#samples")).not_to_contain_text("abstained")
    choice(page, "From").select_option("Validation")
    choice(page, "Only").select_option(BETTER)
    expect(page.locator("#samples")).to_contain_text(f"{better} of 5")
    assert better > 0


def test_close_rewards_are_told_apart_and_a_search_marks_visible_text_only(page, site):
    cut_off = Group(Task("Count"), (Episode((), (), "one two", "length", 0, reward=100.1),))
    groups = [group("What LENGTH?", {"a": 100.0, "b": 100.2, "c": 100.2004}), cut_off]
    write_run(site.runs / "close").log_episodes("episodes", 1, groups)
    visit(page, site, tab="samples")
    tags = ["reward 100.2004", "reward 100.2", "reward 100", "reward 100.1", "cut off"]
    expect(page.locator(".reply .tag")).to_have_text(tags)
    page.get_by_label("Search").fill("length")
    expect(page.locator("#samples")).to_contain_text("1 of 2 groups")
    expect(page.locator("#samples mark")).to_have_text(["LENGTH"])


def test_thoughts_calls_and_results_are_drawn_apart_and_text_runs_its_own_way(page, site):
    call = '<tool_call>{"name": "calculator", "arguments": {"expression": "6*7"}}</tool_call>'
    messages = (
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": f"<think>I should multiply.</think>One moment. {call}"},
        {"role": "tool", "name": "calculator", "content": "42"},
        {"role": "assistant", "content": "התשובה היא 42."},
    )
    episode = Episode((), messages, messages[-1]["content"], "eos", 0, reward=1, events={"turns": 2})
    write_run(site.runs / "tools").log_episodes("episodes", 1, [Group(Task("Go"), (episode,))])
    visit(page, site, tab="samples")
    for kind, texts in {"thought": ["I should multiply."], "call": [call], "result": ["42"]}.items():
        expect(page.locator(f".reply .{kind} p")).to_have_text(texts)
    said = page.locator(".reply .said p")
    expect(said).to_have_text(["One moment.", "התשובה היא 42."])
    expect(said.first).to_have_css("direction", "ltr")
    expect(said.last).to_have_css("direction", "rtl")
