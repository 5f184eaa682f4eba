import copy
import gc
import json
import logging
import os
import socketserver
import sys
import threading
from collections import defaultdict
from functools import cache
from itertools import count

import pytest
from filelock import FileLock

from etude.system import secrets

pytest.register_assert_rewrite("tiny", "tiny_runs", "tiny_updates", "tiny_vision", "several_turns")
pytest.register_assert_rewrite("kill_runs", "serve_load")


# These share a server, a pair of processes or a slow import, so each file stays with one worker.
TOGETHER = ("test_two_ranks.py", "test_combinations.py", "test_in_a_browser.py", "test_server.py")
TOGETHER += (
    "test_new_run_tab.py",
    "test_runs_tab.py",
    "test_samples_tab.py",
    "test_chat_tab.py",
    "test_against_trl.py",
)

if "PYTEST_XDIST_WORKER" in os.environ:  # workers' spinning threads would take each other's cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # for the tests that ask for more threads


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/gpu on a real card, and not on an emulated one")


def pytest_configure(config):
    gc.set_threshold(50_000)  # importing torch and transformers makes many objects, and little garbage
    if not config.getoption("--gpu"):  # Triton reads this when it is imported
        os.environ["TRITON_INTERPRET"] = "1"
        return
    import torch

    if not torch.cuda.is_available():
        raise pytest.UsageError("--gpu needs a card, and torch finds none.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    places = defaultdict(count)
    for item in items:
        if (sampled := item.get_closest_marker("sampled")) and next(places[item.function]) % sampled.kwargs["every"]:
            item.add_marker(pytest.mark.thorough)
        if item.get_closest_marker("real_model") or {"browser", "pair"} & set(item.fixturenames):
            item.add_marker(pytest.mark.thorough)
        if item.path.name in TOGETHER:
            item.add_marker(pytest.mark.xdist_group(item.path.name))
    items.sort(key=lambda item: not item.get_closest_marker("real_model"))  # or one worker ends long after the others


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that torch and transformers have imported


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, pytestconfig):
    """Prepared rows go to a folder of each worker's own, and models stay put.

    The C kernels are named by a hash of their source, so they are kept in pytest's cache. One worker builds them.
    """
    from huggingface_hub import constants

    from etude.kernels.cpu import library

    cache_home = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux":
            (cache_home / "etude").mkdir()
            (cache_home / "etude/kernels").symlink_to(kernels := pytestconfig.cache.mkdir("kernels"))
            patch.setattr(library, "_built", FileLock(kernels / "lock")(library._built))
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(cache_home))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a power cut could show that a file was not synced, and syncing takes a seventh of a tiny run's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def short_model_configs():
    """At each load, transformers writes the whole config into a log message that is never shown."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.PreTrainedConfig.__repr__", object.__repr__)
        yield


@pytest.fixture(autouse=True)
def nothing_left_to_later_tests():
    """Loading a user's file adds its folder to the import path, and a config's secrets are hidden from then on."""
    path, known = sys.path.copy(), secrets._in_use.copy()
    yield
    sys.path[:] = path
    secrets._in_use.intersection_update(known)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import tiny

    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def finished_runs():
    """Holds the runs that `Runs.finished` has trained."""
    return {}


@pytest.fixture(scope="session")
def built_once(tiny_model):
    """Gives stand-ins, by name, for the functions that would build the shared model anew for each run."""
    from etude.loading.policies import count_tuned, load_network

    counts, loaded = {}, cache(load_network)

    def count(config, dtype):
        if config.model.path != tiny_model or config.tuner.kind != "lora":
            return count_tuned(config, dtype)
        if (key := (config.tuner.model_dump_json(), dtype)) not in counts:
            counts[key] = count_tuned(config, dtype)
        return counts[key]

    def load(path, backend, quantize, **options):
        if path != tiny_model or quantize or backend.device.type != "cpu":
            return load_network(path, backend, quantize, **options)
        return copy.deepcopy(loaded(path, backend))

    return {"etude.loading.memory_plan.count_tuned": count, "etude.loading.policies.load_network": load}


@pytest.fixture
def runs(tiny_model, finished_runs, built_once, tmp_path, monkeypatch, request):
    """Tiny runs in this test's folder. They draw no curves, which would take most of their time."""
    from tiny_runs import Runs

    monkeypatch.setattr("etude.api.launch.session.draw_curves", lambda lines, file: None)
    if not request.node.get_closest_marker("thorough"):
        for name, stand_in in built_once.items():
            monkeypatch.setattr(name, stand_in)
    monkeypatch.chdir(tmp_path)
    return Runs(tiny_model, tmp_path, finished_runs)


@pytest.fixture
def run_with_an_early_best(runs):
    """A finished run of three steps, whose best checkpoint is its first."""
    falling = {"optim.schedule": {"kind": "linear"}, "run.best_metric": "lr", "optim.lr": 0.03}
    return runs.finished(falling | {"run.eval_every": 1})


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    import tiny_vision

    return cache(lambda family: tiny_vision.save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def vision_runs(runs, model_of):
    """`runs`, on questions about images with a text row among them."""
    from tiny_runs import write_rows
    from tiny_vision import noise

    rows = []
    for index in range(13):
        noise(index, (24 + index % 2 * 24, 24)).save(runs.folder / f"{index}.png")
        rows.append({"prompt": "how many?", "answer": index, "images": None if index % 4 == 3 else [f"{index}.png"]})
    rows[11]["prompt"] = "how few?"
    runs.base["model"]["path"] = model_of("idefics3")
    write_rows(runs.folder / "train.jsonl", rows[:8])
    write_rows(runs.folder / "val.jsonl", rows[8:])
    return runs


@pytest.fixture
def dead_hub(monkeypatch):
    """A hub that hangs up, for this process and those that it starts. Gives the first line of each request."""
    from huggingface_hub import constants

    asked = []

    class HangingUp(socketserver.StreamRequestHandler):
        def handle(self):
            asked.append(self.rfile.readline())

    with socketserver.TCPServer(("127.0.0.1", 0), HangingUp) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{hub.server_address[1]}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("datasets.config.HF_ENDPOINT", url)
        yield asked
        hub.shutdown()


@pytest.fixture
def write(tmp_path):
    """Saves bytes, text, or a list of rows as JSON Lines."""

    def write(content, name="train.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture(scope="session")
def byte_tokenizer():
    from byte_tokenizer import build_tokenizer

    return build_tokenizer


@pytest.fixture
def notes(caplog):
    caplog.set_level(logging.INFO, "etude")
    return caplog


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `etude` in this process. Returns its exit code, standard output and standard error."""
    from etude import cli

    monkeypatch.setattr(cli, "keep_freed_memory", lambda: None)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["etude", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    return run
