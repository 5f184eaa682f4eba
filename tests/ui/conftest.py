import re
import shutil
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from etude.ui.commands import command


@contextmanager
def serving(folder, *arguments):
    process = subprocess.Popen(
        command("ui", "--port=0", *arguments), cwd=folder, stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    try:
        link = re.search(r"(http://(.*):(\d+))/(.*)/", process.stdout.readline())
        yield SimpleNamespace(
            link=link[0],
            root=link[1],
            host=link[2],
            port=int(link[3]),
            token=link[4],
            folder=folder,
            runs=folder / "runs",
            process=process,
        )
    finally:
        process.terminate()
        process.communicate()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("page")) as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("these tests drive a browser: install Debian's chromium")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=120_000)  # a start imports torch, on a machine that may be busy
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", offline])


@pytest.fixture
def page(browser, server):
    """Afterwards, it must have had no fault and asked no other host for anything."""
    faults = []
    with browser.new_context(viewport={"width": 1400, "height": 1000}) as context:
        page = context.new_page()
        page.on("request", lambda sent: sent.url.startswith((server.root, "data:", "blob:")) or faults.append(sent.url))
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.on("response", lambda answer: answer.status == 401 and faults.append(answer.url))
        page.on("pageerror", faults.append)
        yield page
    assert not faults
