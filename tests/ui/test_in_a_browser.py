import json
import os
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image
from playwright.sync_api import expect
from run_folders import group, write_run
from tiny_runs import ROWS, saved_steps, write_rows

from etude.config.loading import load_config
from etude.images.finding import Finder
from etude.runs.folder import RunFolder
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


def open_tab(page, name):
    page.get_by_role("tab", name=name, exact=True).click()


def open_form(page, server):
    page.goto(server.link)
    expect(page.locator("#yaml")).to_contain_text("word_problems")
    open_tab(page, "New run")


def field(page, key):
    found = page.locator(f'[data-key="{key}"]')
    found.evaluate("input => input.closest('details')?.setAttribute('open', '')")
    return found


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_each_tuner_shows_its_own_fields_and_gives_the_command_lines_config(page, server, tmp_path):
    open_form(page, server)
    field(page, "run.dir").fill("name")
    for kind in field(page, "tuner.kind").locator("option").all_inner_texts()[1:-1]:
        field(page, "tuner.kind").select_option(kind)
        expect(page.locator("#command")).to_contain_text(f"tuner.kind={kind} ")
        expected = load_config("quickstart", [f"tuner.kind={kind}", f"run.dir={server.runs / 'name'}"])
        shown = page.locator("#section-tuner label").all_inner_texts()
        assert set(shown) == {f"tuner.{name}" for name in type(expected.tuner).model_fields} - {"tuner.kind"}
        (tmp_path / "form.yaml").write_text(page.locator("#yaml").text_content())
        assert load_config(tmp_path / "form.yaml") == expected
    field(page, "tuner.kind").select_option("lora")
    field(page, "tuner.rank").fill("0")
    expect(page.locator('[data-error="tuner.rank"]')).to_contain_text("greater than or equal to 1")
    button(page, "Start").click()
    expect(page.locator("#outcome")).to_contain_text("tuner.rank")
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
    folder.log_tasks(1, [Task(f"made: {MARKUP}")])
    page.goto(server.link)
    page.get_by_role("button", name=name, exact=True).click()
    expect(page.locator("#run-notes")).to_contain_text(MARKUP)
    expect(page.locator("#run-charts")).to_contain_text(MARKUP)
    open_tab(page, "Samples")
    page.get_by_label("Validation").check()
    button(page, "Follow through the run").click()
    expect(page.locator("#samples")).to_contain_text("One task through the run")
    expect(page.locator("#samples .reply")).to_contain_text(f"tool: {MARKUP}")
    expect(page.locator("#samples img")).to_have_js_property("naturalWidth", 40)
    page.get_by_label("Generated tasks").check()
    expect(page.locator("#samples")).to_contain_text(f"made: {MARKUP}")
    assert page.evaluate("window.ran") is None and page.locator('img[src*="x"]').count() == 0


def test_input_is_about_the_run_that_is_shown_and_a_narrow_window_holds_it_all(page, server):
    for name, step in (("first", 1), ("second", 2)):
        write_run(server.runs / name).log_episodes("episodes", step, [group(f"Of the {name}", {"a": 0})])
    page.goto(server.link)
    expect(page.locator("#run-summary")).to_contain_text("second")
    page.get_by_label("Until step").fill("77")
    button(page, "first").click()
    expect(page.get_by_label("Until step")).to_have_value("100")
    page.set_viewport_size({"width": 400, "height": 800})
    chart = page.locator("figure").first.bounding_box()
    assert chart["width"] <= page.locator("#run-charts").bounding_box()["width"]
    open_tab(page, "Samples")
    expect(page.locator("#samples")).to_contain_text("Of the first")
    page.locator("#samples-run input").fill("second")
    page.keyboard.press("Enter")
    expect(page.locator("#samples")).to_contain_text("Of the second")


def test_samples_show_a_runs_first_step_and_later_ones_leave_the_reader_where_they_are(page, server):
    folder = write_run(server.runs / "going")
    page.goto(server.link)
    expect(page.locator("#run-summary")).to_contain_text("going")
    open_tab(page, "Samples")
    expect(page.locator("#samples")).to_contain_text("No samples yet")
    folder.log_episodes("episodes", 1, [group("Early", {"a": 0})])
    expect(page.locator("#samples")).to_contain_text("Early")
    folder.log_episodes("episodes", 5, [group("Late", {"a": 0})])
    expect(page.locator("#step input[type=range]")).to_have_attribute("max", "5")
    expect(page.locator("#samples")).to_contain_text("Early")
    page.locator("#step input[type=range]").press("End")
    expect(page.locator("#samples")).to_contain_text("Late")


def test_a_run_from_the_form_to_an_exported_model(page, server, tiny_model, request):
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
    expect(page.locator('[data-error="model.path"]')).to_contain_text("is required")
    texts = {"run.dir": "mine", "model.path": tiny_model, "data.train_files": "missing.jsonl"}
    reward = f"{{path: reward.py:compute_score, timeout: 600, kwargs: {{api_key: {SECRET}}}}}"
    texts |= {"reward": reward, "data.val_fraction": "0.25"}
    for key, text in texts.items():
        field(page, key).fill(text)
    button(page, "Start").click()
    expect(page.locator("#run-notes")).to_contain_text("Why it failed")
    expect(page.locator("#run-notes")).to_contain_text("missing.jsonl")

    open_tab(page, "New run")
    field(page, "data.train_files").fill(rows)
    button(page, "Check").click()
    expect(page.locator("#outcome")).to_contain_text("Run: 5 steps of 2 prompts x 8 replies")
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
    expect(page.get_by_label("Checkpoint").last).to_have_value("step 4")
    page.get_by_label("Message").fill(first["prompt"])
    button(page, "Send").click()
    for side, episode in (("start", first), ("trained", last)):
        reply = page.locator(f"#side-{side} .assistant")
        expect(reply).to_be_attached()
        assert reply.text_content()[:3] == episode["reply"][:3]

    open_tab(page, "Runs")
    page.get_by_role("button", name="Export", exact=False).first.click()
    page.get_by_label("To folder").fill("-my model")
    button(page, "Export the model").click()
    expect(page.locator("#exported")).to_contain_text("Exported")
    assert (server.folder / "-my model/model.safetensors").exists() and not (server.folder / "ran.jsonl").exists()

    assert "${env:ETUDE_REWARD_API_KEY}" in page.locator("#command").text_content()
    assert SECRET not in page.content()
    assert [file for file in server.folder.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()] == []

    page.close()
    os.killpg(server.process.pid, signal.SIGINT)  # as Ctrl-C does
    assert server.process.wait() == 0
    allowed.write_text("9")
    while run.in_use():
        time.sleep(0.1)
    assert run.status()["state"] == "finished" and [line["step"] for line in run.metrics()] == list(range(6))
