import re
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

from etude.ui.chats import Chats
from etude.ui.commands import command
from etude.ui.guard import Guard
from etude.ui.library import Library

WAITING = """
import os, sys, time
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05) if os.path.exists(os.path.dirname(sys.argv[1])) else sys.exit(1)
os.execv(sys.argv[2], sys.argv[2:])
"""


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


@pytest.fixture(scope="session")
def serve():
    return serving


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


@pytest.fixture(scope="module")
def context(browser):
    """Tests share this, so that the page's scripts are fetched and compiled once."""
    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        context.set_default_timeout(120_000)
        yield context


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    """The page, served from a thread of this process, so that a test can hold back the commands that it runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
        patch.chdir(folder := tmp_path_factory.mktemp("site"))
        import uvicorn

        from etude.ui.app import build_app

        with socket.create_server(("127.0.0.1", 0)) as listener, closing(Chats()) as chats:
            root, app = f"http://127.0.0.1:{listener.getsockname()[1]}", build_app(Library(folder / "runs"), chats)
            guard = Guard(app, "token", "127.0.0.1")
            web = uvicorn.Server(uvicorn.Config(guard, log_config=None, ws="none", timeout_graceful_shutdown=1))
            thread = threading.Thread(target=web.run, args=([listener],), daemon=True)
            thread.start()
            yield SimpleNamespace(link=f"{root}/token/", root=root, folder=folder, runs=folder / "runs")
            web.should_exit = True
            thread.join()


@pytest.fixture
def site(shared_site, monkeypatch):
    """The shared site, with no runs."""
    monkeypatch.chdir(shared_site.folder)
    shutil.rmtree(shared_site.runs, ignore_errors=True)
    return shared_site


@pytest.fixture
def page(context, site):
    from browsing import watched_page

    with watched_page(context, site.root) as page:
        yield page


@pytest.fixture
def hold(monkeypatch, tmp_path):
    """Makes a verb of `etude` wait before it runs. Returns a function that lets it go on."""
    gates = tmp_path / "gates"
    gates.mkdir()

    def hold(verb):
        gate = gates / f"{verb}-{len(list(gates.iterdir()))}"

        def held(*arguments):
            waiting = [sys.executable, "-S", "-c", WAITING, str(gate)] if arguments[0] == verb else []
            return [*waiting, *command(*arguments)]

        monkeypatch.setattr("etude.ui.commands.command", held)
        return gate.touch

    yield hold
    shutil.rmtree(gates)  # which ends any command that still waits
