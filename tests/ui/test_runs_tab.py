"""The Runs tab, in a browser."""

import shutil
from pathlib import Path

import tiny
from browsing import button, choice, open_tab, visit
from byte_tokenizer import build_tokenizer
from gguf import GGUFReader
from playwright.sync_api import expect
from run_folders import LINE, offline, save_checkpoint, write_run

from etude.runs.folder import RunFolder

FLAKY = """
def score(reply, task):
    kind = sum(map(ord, reply)) % 3
    if kind == 0 and len(reply) > 3:
        raise KeyError("a third of the replies")
    return None if kind == 1 and task.prompt.startswith("0") else len(set(reply)) / 6
"""


def chart(page, title):
    return page.locator(f'figure[aria-label="{title}"]')


def test_the_page_says_all_that_the_terminal_said_of_a_reward_that_raises(page, site, runs, command):
    (file := runs.folder / "flaky.py").write_text(FLAKY)
    changes = {"run.dir": str(site.runs / "flaky"), "reward.path": f"{file}:score", "optim.schedule.warmup_steps": 9}
    code, summary, said = command("train", runs.yaml(changes | {"rollout.group_size": 12}))
    warnings = [line.removeprefix("Warning: ") for line in said.splitlines() if line.startswith("Warning: ")]
    assert code == 0 and len(warnings) >= 2
    visit(page, site)
    for text in (*warnings, "KeyError: 'a third of the replies'"):
        expect(page.locator("#run-notes")).to_contain_text(text)
    expect(page.locator("#run-list")).to_contain_text(f"{len(warnings)} warnings")
    expect(page.locator(".tag.finished")).to_have_count(0)
    expect(chart(page, "Replies that got no reward")).to_contain_text("reward/errors")
    expect(page.locator("#ending .headline")).to_have_text(summary.strip().splitlines()[0])
    expect(page.locator("#ending")).to_contain_text("After (")

    open_tab(page, "Samples")
    logs = {step: RunFolder(site.runs / "flaky").episodes("episodes", step) for step in (1, 2, 3)}
    for failed, words in ((True, "the reward failed"), (False, "the reward abstained")):
        step = next(step for step, log in logs.items() if any(one.get("failed") is failed for one in log))
        page.get_by_role("spinbutton", name="Step").fill(str(step))
        expect(page.locator("#samples h2")).to_contain_text(f"Step {step}")
        count = len({(one["group"], one["reply"]) for one in logs[step] if one.get("failed") is failed})
        expect(page.locator(".reply", has_text=words)).to_have_count(count)


def test_an_export_belongs_to_its_own_run_and_its_advice_names_controls(page, site, runs, hold, write):
    runs.train({"run.dir": str(site.runs / "first"), "run.steps": 1})
    save_checkpoint(write_run(site.runs / "second"), 3)
    write("keep", "taken/mine.jsonl")
    release = hold("export")
    visit(page, site, run="first")
    page.get_by_label("To", exact=True).fill(str(runs.folder / "taken"))
    button(page, "Export").click()
    expect(page.locator("#exported")).to_contain_text("Exporting first")
    release()
    expect(page.locator("#exported")).to_contain_text("first was not exported")
    expect(page.locator("#exported")).to_contain_text("tick “Replace an earlier export”")

    release = hold("export")
    page.get_by_label("Replace an earlier export").check()
    button(page, "Export").click()
    button(page, "second").click()
    expect(page.locator("#run-summary")).to_contain_text("second")
    expect(page.locator("#row-first")).to_contain_text("exporting")
    expect(page.get_by_label("To", exact=True)).to_have_value("")
    release()
    expect(page.locator("#row-first")).not_to_contain_text("exporting")
    expect(page.locator("#exported")).to_have_count(0)
    button(page, "first").click()
    expect(page.locator("#exported")).to_contain_text("Exported first")
    assert (runs.folder / "taken/model.safetensors").exists() and (runs.folder / "taken/mine.jsonl").exists()


def test_a_gguf_file_is_exported_at_the_chosen_precision(page, site, runs):
    tokenizer = build_tokenizer().train_new_from_iterator(["a GGUF file needs merges"], 264)
    model = tiny.save_model(runs.folder / "base", vocab_size=len(tokenizer), intermediate_size=64)
    tokenizer.save_pretrained(model)
    runs.train({"run.dir": str(site.runs / "mine"), "run.steps": 1, "model.path": model})
    visit(page, site)
    choice(page, "As").select_option("gguf")
    page.get_by_label("To", exact=True).fill(str(runs.folder / "mine"))
    button(page, "Export").click()
    expect(page.locator("#export-problem")).to_contain_text("name ends in .gguf")
    page.get_by_label("To", exact=True).fill(str(runs.folder / "mine.gguf"))
    choice(page, "Precision").select_option("q8_0")
    button(page, "Export").click()
    expect(page.locator("#exported")).to_contain_text("Exported mine")
    assert "Q8_0" in {tensor.tensor_type.name for tensor in GGUFReader(runs.folder / "mine.gguf").tensors}


def test_only_exports_that_can_work_are_offered(page, site):
    for name in ("reft", "full", "lora"):
        save_checkpoint(write_run(site.runs / name, overrides=[f"tuner={name}"]), 3)
    visit(page, site, run="reft")
    expect(page.locator("#export")).to_contain_text("ReFT edits hidden states")
    expect(button(page, "Export")).to_have_count(0)
    button(page, "lora").click()
    expect(choice(page, "As")).to_contain_text("PEFT adapter")
    page.get_by_label("To", exact=True).fill("typed.gguf")
    expect(choice(page, "As")).to_have_value("gguf")
    button(page, "full").click()
    expect(page.locator("#run-summary")).to_contain_text("full")
    expect(choice(page, "As")).not_to_contain_text("PEFT adapter")


def test_a_run_that_is_starting_can_be_stopped(page, site, hold):
    write_run(site.runs / "slow", "stopped")
    hold("train")
    visit(page, site)
    button(page, "Resume").click()
    expect(page.locator("#run-summary .tag")).to_have_text("starting")
    button(page, "Stop").click()
    expect(page.locator("#run-summary .tag")).to_have_text("stopped")
    expect(button(page, "Resume")).to_be_enabled()


def test_a_resume_does_not_start_if_its_changed_settings_are_refused(page, site, runs):
    folder = runs.train({"run.dir": str(site.runs / "mine"), "run.steps": 1, "reward": "exact"}).dir
    visit(page, site)
    for changes, cause in [
        ("optim.lr=fast", "optim.lr: must be a valid number"),
        ("reward=missing.py:score", "There is no file missing.py"),
        ("tuner.rank=2", "tuner.rank"),
    ]:
        page.get_by_label("Change settings").fill(changes)
        button(page, "Train further").click()
        expect(page.locator("#run-head")).to_contain_text(cause)
    expect(page.locator("#run-summary .tag")).to_have_text("finished")
    assert not (folder / "console.log").exists()
    page.get_by_label("Change settings").fill("optim.lr=0.125")
    expect(page.locator("#run-head")).not_to_contain_text("was not resumed")


def test_two_runs_share_their_charts_and_what_is_typed_stays_with_its_run(page, site):
    write_run(site.runs / "first", overrides=["tuner.rank=4"], line=LINE | {"reward/mean": 0.25})
    write_run(site.runs / "second")
    visit(page, site, run="second")
    page.get_by_label("Until step").fill("77")
    button(page, "Compare first").click()
    expect(chart(page, "Reward").locator("polyline")).to_have_count(2)
    page.reload()
    expect(chart(page, "Reward").locator(".last")).to_have_text(["0.5", "0.25"])
    expect(page.locator("#run-key b")).to_have_text(["● second", "● first"])
    expect(page.locator("#differences")).to_contain_text("tuner.rank")
    expect(page.get_by_label("Until step")).to_have_value("77")
    button(page, "first").click()
    expect(page.get_by_label("Until step")).to_have_value("100")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_chart_tells_apart_rewards_that_are_close_together(page, site):
    folder = write_run(site.runs / "close", steps=0)
    for step, reward in enumerate((100.0, 100.12, 100.2), 1):
        folder.log_metrics(LINE | {"step": step, "reward/mean": reward})
    visit(page, site)
    expect(page.locator("#run-list")).to_contain_text("100 → 100.2")
    expect(chart(page, "Reward").locator('text[text-anchor="end"]')).to_have_text(
        ["100", "100.05", "100.1", "100.15", "100.2"]
    )


def test_an_offline_run_has_no_chart_of_groups(page, site):
    line = {"loss": 1.0, "reply/cut_off": 0.0, "reply/length": 9, "time/step": 1.0}
    write_run(site.runs / "sft", overrides=offline("sft"), line=line)
    visit(page, site)
    expect(page.locator("figure h3")).to_have_text(["Loss", "Reply length, in tokens"])


def test_a_stored_run_of_format_1_is_shown_whole(page, site):
    shutil.copytree(Path(__file__).parents[1] / "format-1/run", site.runs / "old")
    visit(page, site)
    expect(page.locator("#ending")).to_contain_text("after step 2")
    expect(chart(page, "Reward")).to_be_visible()
    expect(choice(page, "Checkpoint")).to_contain_text("last (step 2)")
    open_tab(page, "Samples")
    logged = RunFolder(site.runs / "old").episodes("episodes", 2)
    expect(page.locator("#samples .group")).to_have_count(logged[-1]["group"] + 1)
