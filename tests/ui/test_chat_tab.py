"""The Chat tab, in a browser."""

import shutil
import sys

import pytest
from browsing import button, choice, open_tab, settle, visit
from PIL import Image
from playwright.sync_api import expect
from run_folders import group, save_checkpoint, write_run

from etude.runs.folder import RunFolder
from etude.ui.commands import command

# Stands in for `etude chat --json`, so that a reply can be kept waiting. It says what it was asked.
PARTNER = """
import json, os, sys, time
say = lambda **answer: print(json.dumps(answer), flush=True)
for count, line in enumerate(sys.stdin, 1):
    request = json.loads(line)
    asked, turns = request["messages"][-1]["content"], []
    if "crash" in asked:
        sys.exit("Out of memory")
    if "refuse" in asked:
        say(error="Refused")
        continue
    if "for ever" in asked:
        say(turns=[{"role": "assistant", "content": "Once upon"}])
        while not os.path.exists(request["stop_file"]):
            time.sleep(0.02)
    if "tool" in asked and "--start" not in sys.argv:
        turns += [{"role": "assistant", "content": "<think>Hm.</think>calculator(expression='6*7')"}]
        turns += [{"role": "tool", "name": "calculator", "content": "42"}]
    heard = "|".join(message["content"] for message in request["messages"])
    reply = f"{sys.argv[2]} line {count}, {len(request['images'])} images: {heard}"
    say(reply=reply, stop="eos", turns=[*turns, {"role": "assistant", "content": reply}])
"""


def stand_in(verb, *rest):
    return [sys.executable, "-S", "-c", PARTNER, *rest]


@pytest.fixture
def folder(site, monkeypatch, request):
    """A run with one checkpoint, beside another."""
    monkeypatch.setattr("etude.ui.chats.command", stand_in)
    folders = [write_run(site.runs / name) for name in ("other", "mine")]
    for one in folders:
        save_checkpoint(one, 1, reward=0.9, weights=request.node.name)
    return folders[-1]


@pytest.fixture
def chat(page, site, folder):
    visit(page, site, tab="chat", run="mine")
    return page


def send(page, text):
    count = page.locator(".exchange").count()
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    expect(page.locator(".exchange")).to_have_count(count + 1)


def answer(page, side="trained"):
    return page.locator(f".answer.{side}").last


def test_a_reply_streams_and_is_stopped_by_the_button_or_by_the_next_message(chat):
    send(chat, "Go on for ever")
    expect(answer(chat)).to_contain_text("Once upon")
    expect(answer(chat).locator(".tag")).to_have_text("writing…")
    button(chat, "Stop").click()
    expect(chat.locator(".answer .tag")).to_have_text(["stopped"] * 2)
    send(chat, "Again for ever")
    for side in ("start", "trained"):
        expect(answer(chat, side)).to_contain_text("Once upon")
    send(chat, "Enough")
    expect(answer(chat)).to_contain_text("line 3, 0 images: Go on for ever|Once upon|Again for ever|Once upon|Enough")
    expect(chat.get_by_label("Message")).to_have_value("")


@pytest.mark.thorough
def test_a_conversation_outlasts_other_tabs_a_reload_and_its_checkpoint(chat, folder):
    save_checkpoint(folder, 2, reward=0.1)
    choice(chat, "Checkpoint").select_option("step 2")
    send(chat, "Hello")
    expect(answer(chat)).to_contain_text("--checkpoint=2")
    chat.get_by_label("Message").fill("Half a thought")
    open_tab(chat, "Samples")
    choice(chat, "Run").select_option("other")
    open_tab(chat, "Chat")
    chat.reload()
    expect(answer(chat)).to_contain_text("Hello")
    expect(chat.get_by_label("Message")).to_have_value("Half a thought")
    for step in (3, 4):
        save_checkpoint(folder, step, reward=0.2)
    listed = ["last (step 4)", "best (step 1)", "step 4", "step 3", "step 1"]
    expect(choice(chat, "Checkpoint").locator("option")).to_have_text(listed)
    expect(chat.locator("#composer")).to_contain_text("has been removed, so the last one answers")
    send(chat, "Still there?")
    expect(answer(chat)).to_contain_text("--checkpoint=4")
    expect(chat.locator(".answer.trained b")).to_have_text(["After step 2", "After step 4"])
    choice(chat, "Run").select_option("other")
    expect(chat.locator(".exchange")).to_have_count(0)
    choice(chat, "Run").select_option("mine")
    expect(chat.locator(".exchange")).to_have_count(2)


def test_the_two_sides_line_up_and_tool_turns_are_shown(chat):
    send(chat, "Use a tool")
    expect(answer(chat).locator(".role")).to_have_text(
        ["thought", "calls calculator", "calculator returns", "assistant"]
    )
    send(chat, "Thanks")
    for side in ("start", "trained"):
        expect(answer(chat, side)).to_contain_text("|Thanks")
    start, trained = (answer(chat, side).bounding_box() for side in ("start", "trained"))
    assert start["y"] == trained["y"] and start["x"] < trained["x"]


def test_a_conversation_begins_with_the_example_that_the_runs_tasks_share(chat, folder):
    example = [{"role": "user", "content": "1+1?"}, {"role": "assistant", "content": "Two"}]
    tasks = [group([*example, {"role": "user", "content": asked}], {"a": 0}) for asked in ("2+2?", "3+3?")]
    folder.log_episodes("episodes", 1, tasks)
    send(chat, "4+4?")
    expect(answer(chat)).to_contain_text("images: 1+1?|Two|4+4?")
    expect(chat.locator("#shared-messages")).to_contain_text("Two")


@pytest.mark.thorough
def test_a_message_that_fails_is_given_back_with_its_image_and_is_not_heard_later(chat, tmp_path):
    (tmp_path / "text.png").write_text("no image")
    chat.locator("#attach input").set_input_files(tmp_path / "text.png")
    expect(chat.locator("#chat-problem")).to_contain_text("not an image")
    Image.new("RGB", (40, 30), "red").save(tmp_path / "red.png")
    chat.locator("#attach input").set_input_files(tmp_path / "red.png")
    expect(chat.locator("#attachments img")).to_have_count(1)
    send(chat, "refuse")
    expect(answer(chat)).to_contain_text("Refused")
    button(chat, "Edit and send again").click()
    expect(chat.get_by_label("Message")).to_have_value("refuse")
    settle(chat)
    send(chat, "What colour?")
    expect(answer(chat)).to_contain_text("line 2, 1 images: <image>What colour?")
    send(chat, "crash")
    expect(answer(chat)).to_contain_text("Out of memory")
    send(chat, "Again")
    expect(answer(chat)).to_contain_text("line 1, 1 images")
    expect(answer(chat)).not_to_contain_text("crash")


def test_a_run_that_takes_a_deleted_ones_name_answers_for_itself(page, site, runs, monkeypatch):
    monkeypatch.setattr("etude.ui.chats.command", lambda *words: (stand_in if "--start" in words else command)(*words))
    replies, path = [], site.runs / "again"
    for seed in (0, 1):
        shutil.rmtree(path, ignore_errors=True)
        runs.train({"run.dir": str(path), "run.seed": seed, "optim.lr": 0.1})
        logged = RunFolder(path).episodes("validation", 3)[0]
        if seed:
            expect(page.locator(".answer.trained")).to_contain_text("an earlier run of this name")
            button(page, "New conversation").click()
            expect(page.locator(".exchange")).to_have_count(0)
        else:
            visit(page, site, tab="chat")
        send(page, logged["prompt"])
        expect(button(page, "Edit and send again")).to_be_visible()
        replies.append(answer(page).locator(".text").last.text_content()[:4])
        assert replies[-1] == logged["reply"][:4]
    assert replies[0] != replies[1]
