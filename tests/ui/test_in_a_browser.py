import json
import os
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from browsing import button, choice, error_at, field, open_tab, visit, watched_page
from PIL import Image
from playwright.sync_api import expect
from run_folders import write_run
from tiny_runs import ROWS, saved_steps, write_rows

from etude.config.loading import load_config
from etude.images.finding import Finder
from etude.runs.folder import RunFolder
from etude.runs.notes import NOTES
from etude.types import Episode, Group, Task, Trajectory

SECRET = "my plain password"
MARKUP = "<img src=x onerror='window.ran=1'><b>b</b> ![a](/x.png) {{7*7}} ${window.ran=1} @children"
# It holds each step back until the test allows it, so that no step of the test depends on timing.
REWARD = """
import pathlib, time

def compute_score(reward_inputs, api_key):
    assert api_key[::-1] == "drowssap nialp ym"
    allowed, taken = (pathlib.Path(__file__).with_name(name) for name in ("allowed", "taken"))
    if len(reward_inputs) == 16:
        while taken.exists() and len(taken.read_text()) >= int(allowed.read_text() or 0):
            time.sleep(0.05)
        with taken.open("a") as file:
            file.write(".")
    return [{"overall": sum(map(str.isdigit, one["response"])) / 6} for one in reward_inputs]
"""


@pytest.fixture
def page(context, server):
    with watched_page(context, server.root) as page:
        yield page


def open_form(page, server):
    visit(page, server, tab="new")
    expect(page.locator("#yaml")).to_contain_text("word_problems")


def test_each_tuner_shows_its_own_fields_and_gives_the_command_lines_config(page, server, tmp_path):
    open_form(page, server)
    field(page, "run.dir").fill("name")
    for kind in field(page, "tuner.kind").locator("option").all_inner_texts()[1:-1]:
        field(page, "tuner.kind").select_option(kind)
        expect(page.locator("#command")).to_contain_text(f"tuner.kind={kind} ")
        expected = load_config("quickstart", [f"tuner.kind={kind}", f"run.dir={server.runs / 'name'}"])
        shown = page.locator("#section-tuner label").all_text_contents()
        assert set(shown) == {f"tuner.{name}" for name in type(expected.tuner).model_fields} - {"tuner.kind"}
        (tmp_path / "form.yaml").write_text(page.locator("#yaml").text_content())
        assert load_config(tmp_path / "form.yaml") == expected
    field(page, "tuner.kind").select_option("lora")
    field(page, "tuner.rank").fill("0")
    expect(error_at(page, "tuner.rank")).to_contain_text("greater than or equal to 1")
    button(page, "Start").click()
    expect(page.locator("#verdict")).to_contain_text("name was not started")
    assert not (server.runs / "name").exists()


def test_another_local_server_learns_nothing_that_opens_the_page(browser, server):
    heard = []

    class Neighbour(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(f"{self.requestline}\n{self.headers}")
            self.send_error(404)

    with ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as neighbour, browser.new_context() as context:
        threading.Thread(target=neighbour.serve_forever, daemon=True).start()
        page, address = context.new_page(), f"http://127.0.0.1:{neighbour.server_port}/"
        open_form(page, server)
        page.evaluate("address => { location.href = address }", address)
        page.wait_for_url(address)
        neighbour.shutdown()
        assert heard and not any(server.token in request for request in heard)
        assert (context.cookies(), page.evaluate("[document.referrer, localStorage.length]")) == ([], ["", 0])
        assert page.goto(f"{server.root}/config").status == 401


def test_users_and_models_text_stays_text(page, server, tmp_path):
    name = "<img src=x onerror=ran=1>"
    folder = write_run(server.runs / name, "failed", error=MARKUP, line={f"val/source/{MARKUP}": 1})
    Image.new("RGB", (40, 30), "red").save(tmp_path / "red.png")
    picture = Finder([tmp_path], None).image_ref("red.png")
    turns = ({"role": "user", "content": "Go"}, {"role": "tool", "content": f"tool: {MARKUP}"})
    played = Episode((Trajectory((), (), (), (picture,)),), turns, MARKUP, "eos", 0, reward=1, events={"turns": 2})
    groups = [Group(Task("Go", MARKUP, id=MARKUP), (played,))]
    folder.log_episodes("validation", 0, groups)
    (folder.path / NOTES).write_text(json.dumps({"after_step": 1, "warning": True, "text": MARKUP}))
    folder.log_tasks(1, [Task(f"made: {MARKUP}")])
    page.goto(server.link)
    page.get_by_role("button", name=name, exact=True).click()
    expect(page.locator("#run-head")).to_contain_text(MARKUP)
    expect(page.locator("#run-notes")).to_contain_text(MARKUP)
    expect(page.locator("#run-charts")).to_contain_text(MARKUP)
    open_tab(page, "Samples")
    choice(page, "From").select_option("Validation")
    button(page, "Follow").click()
    expect(page.locator("#samples")).to_contain_text(f"One task through {name}")
    expect(page.locator("#samples .reply")).to_contain_text(f"tool: {MARKUP}")
    expect(page.locator("#samples img")).to_have_js_property("naturalWidth", 40)
    choice(page, "From").select_option("Generated tasks")
    expect(page.locator("#samples")).to_contain_text(f"made: {MARKUP}")
    page.get_by_label("Search").fill("<img src")
    expect(page.locator("#samples mark")).to_have_text("<img src")
    assert page.evaluate("window.ran") is None and page.locator('img[src*="x"]').count() == 0


def test_a_run_from_the_form_to_an_export_and_past_a_restart_of_the_server(
    page, context, server, serve, tiny_model, request
):
    """It ends the server, and so comes last."""
    allowed, run = server.folder / "allowed", RunFolder(server.runs / "mine")
    allowed.write_text("2")
    request.addfinalizer(lambda: allowed.write_text("9"))
    (server.folder / "reward.py").write_text(REWARD)
    rows = write_rows(server.folder / "rows; touch ran.jsonl", ROWS)
    settings = {"rollout": {"group_size": 8, "max_new_tokens": 6}, "data": {"rollout_batch_size": 2}}
    (server.folder / "mine.yaml").write_text(json.dumps(settings | {"run": {"steps": 5, "eval_every": 1}}))
    open_form(page, server)
    page.locator("#yaml-file").set_input_files(server.folder / "mine.yaml")
    expect(error_at(page, "model.path")).to_contain_text("is required")
    texts = {"run.dir": "mine", "model.path": tiny_model, "data.train_files": rows}
    reward = f"{{path: reward.py:compute_score, timeout: 600, kwargs: {{api_key: {SECRET}}}}}"
    texts |= {"reward": reward, "data.val_fraction": "0.25"}
    for key, text in texts.items():
        field(page, key).fill(text)
    button(page, "Start").click()
    curve = page.locator('figure[aria-label="Reward"] polyline').first
    expect(page.locator("#run-summary")).to_contain_text("step 2 of 5")
    expect(curve).to_have_js_property("points.length", 2)
    allowed.write_text("3")
    expect(curve).to_have_js_property("points.length", 3)

    button(page, "Stop and save").click()
    expect(page.locator("#run-summary .tag")).to_have_text("stopping")
    allowed.write_text("4")
    expect(page.locator("#run-summary .tag")).to_have_text("stopped")
    assert saved_steps(run.path)[-1] == 4
    button(page, "Resume").click()
    expect(page.locator("#run-summary .tag")).to_have_text("running")

    open_tab(page, "Samples")
    expect(page.locator("#samples")).to_contain_text("Step 4")
    expect(page.locator("#samples .group")).to_have_count(2)
    prompt = run.episodes("episodes", 4)[0]["prompt"]
    page.get_by_label("Search").fill(prompt)
    expect(page.locator("#samples")).to_contain_text("1 of 2 groups")
    page.locator("#step input[type=number]").fill("2")
    expect(page.locator("#samples")).to_contain_text("Step 2")

    open_tab(page, "Chat")
    first, last = (run.episodes("validation", step)[0] for step in (0, 4))
    expect(choice(page, "Checkpoint").locator(":checked")).to_have_text("last (step 4)")
    page.get_by_label("Message").fill(first["prompt"])
    button(page, "Send").click()
    expect(button(page, "Edit and send again")).to_be_visible()
    for side, episode in (("start", first), ("trained", last)):
        assert page.locator(f".answer.{side} .text").text_content()[:3] == episode["reply"][:3]

    open_tab(page, "Runs")
    page.get_by_label("To", exact=True).fill("-my model")
    button(page, "Export").click()
    expect(page.locator("#exported")).to_contain_text("Exported mine")
    assert (server.folder / "-my model/model.safetensors").exists() and not (server.folder / "ran.jsonl").exists()

    assert SECRET not in page.content()
    open_tab(page, "New run")
    assert "${env:ETUDE_REWARD_API_KEY}" in page.locator("#command").text_content()
    assert SECRET not in page.content()
    expect(field(page, "run.dir")).to_have_value("mine-2")
    assert [file for file in server.folder.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()] == []

    open_tab(page, "Runs")
    expect(page.locator("#run-summary .tag")).to_have_text("running")
    os.killpg(server.process.pid, signal.SIGINT)  # as Ctrl-C does
    assert server.process.wait() == 0
    with serve(server.folder, f"--port={server.port}") as restarted:
        with page.expect_response(lambda answer: answer.status == 401):
            pass
        expect(page.locator("#lost")).to_contain_text("open the new link")
        expect(page.locator("#lost")).to_be_visible()
        expect(page.locator("#run-summary .tag")).to_have_text("unknown")
        expect(page.locator("#run-list")).not_to_contain_text("running")
        later = context.new_page()
        visit(later, restarted, run="mine")
        expect(later.locator("#run-summary .tag")).to_have_text("running")
        open_tab(later, "New run")
        expect(field(later, "data.train_files")).to_have_value(rows)
        assert "${env:ETUDE_REWARD_API_KEY}" in field(later, "reward").input_value()
    allowed.write_text("9")
    while run.in_use():
        time.sleep(0.1)
    assert run.status()["state"] == "finished" and [line["step"] for line in run.metrics()] == list(range(6))
