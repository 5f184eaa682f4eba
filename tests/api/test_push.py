"""`etude export --push-to-hub`, against a stand-in for the hub on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tiny
import yaml
from huggingface_hub import constants

TOKEN = "hf_" + "x7" * 17


class Hub(ThreadingHTTPServer):
    """Holds at most one repository, `me/mine`. It asks for every file within the commit itself."""

    private, refuses_commits = None, False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.files = f"http://127.0.0.1:{self.server_port}", {}

    def answer(self, route, body):
        if route == "/api/validate-yaml":
            return 200, {}
        if route == "/api/repos/create":
            asked, exists = json.loads(body), self.private is not None
            assert (asked["organization"], asked["name"]) == ("me", "mine")
            self.private = self.private if exists else asked.get("private") or asked.get("visibility") == "private"
            return 409 if exists else 200, {"url": f"{self.url}/me/mine"}
        if self.private is None:
            return 404, {"error": "Repository not found"}
        if route == "/api/models/me/mine":
            return 200, {"id": "me/mine", "private": self.private, "siblings": [{"rfilename": n} for n in self.files]}
        if route.endswith("/preupload/main"):
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [{"path": file["path"]} | modes for file in json.loads(body)["files"]]}
        assert route.endswith("/commit/main")
        if self.refuses_commits:
            return 403, {"error": f"The token {TOKEN} may not write"}
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                self.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del self.files[line["value"]["path"]]
        return 200, {"commitUrl": f"{self.url}/me/mine/commit/{'0' * 40}", "commitOid": "0" * 40}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        assert self.headers["Authorization"] == f"Bearer {TOKEN}"
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.server.answer(self.path.partition("?")[0], body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        for name, value in {"ENDPOINT": running.url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield running
        running.shutdown()


@pytest.fixture
def run(runs, write):
    code = write(
        "def score(reply, task, api_key):\n    return len(reply)\n\ndef own(rewards):\n    return rewards\n", "a.py"
    )
    reward = {"path": f"{code}:score", "kwargs": {"api_key": "hush-hush-1234"}, "in_process": True}
    changes = {"reward": reward, "algorithm.advantage": f"{code}:own", "rollout.temperature": 0.9}
    return runs.train(changes | {"run.steps": 1})


@pytest.mark.parametrize("options", [[], ["--adapter"]])
def test_a_push_is_private_and_holds_the_export_with_no_secret_or_local_path(options, run, hub, command, tmp_path):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    assert command("export", run.dir, "out", "--overwrite", "--push-to-hub=me/mine", *options)[0] == 0
    assert hub.private is True
    assert set(hub.files) == {file.name for file in Path("out").glob("[!.]*")} - {"notes.txt"}
    weights = "adapter_model.safetensors" if options else "model.safetensors"
    assert hub.files[weights] == Path("out", weights).read_bytes()
    for hidden in (str(tmp_path.parent), "hush-hush", TOKEN):
        assert not [name for name, content in hub.files.items() if hidden.encode() in content]
    training, settings = (
        yaml.safe_load(part.split("```")[0]) for part in hub.files["README.md"].decode().split("```yaml")[1:3]
    )
    assert training["starting model"].startswith("model")
    assert training["held-out reward at the start"] == pytest.approx(run.metrics[0]["val/reward"])
    assert training["held-out reward"] == pytest.approx(run.metrics[1]["val/reward"])
    assert settings["algorithm"]["advantage"] == "a.py:own" and settings["rollout"]["temperature"] == 0.9


def test_nothing_is_published_or_replaced_unasked(run, hub, command, monkeypatch):
    def push(*options):
        return command("export", run.dir, "out", "--push-to-hub=me/mine", *options)

    hub.private, hub.files = False, {"adapter_config.json": b"old", "paper.pdf": b"kept"}
    assert "is public" in push()[2] and "already holds adapter_config.json" in push("--public")[2]
    assert "takes OWNER/NAME" in push("--push-to-hub=mine")[2] and not Path("out").exists()
    hub.refuses_commits = True
    code, _, error = push("--public", "--overwrite")
    assert code == 1 and "The export is in out" in error and TOKEN not in error and Path("out/config.json").exists()
    hub.refuses_commits = False
    assert push("--public", "--overwrite")[0] == 0
    assert "adapter_config.json" not in hub.files and {"paper.pdf", "model.safetensors"} <= set(hub.files)
    monkeypatch.delenv("HF_TOKEN")
    assert "needs a token" in push("--public", "--overwrite")[2]


def test_a_gguf_file_is_pushed_with_a_card_and_may_be_public(runs, hub, command, byte_tokenizer, tmp_path):
    tokenizer = json.loads(byte_tokenizer().backend_tokenizer.to_str())
    tokenizer["model"] |= {"merges": [["a", "b"]], "vocab": tokenizer["model"]["vocab"] | {"ab": 258}}
    byte_tokenizer().save_pretrained(tiny.save_model(tmp_path / "base", vocab_size=259))
    (tmp_path / "base/tokenizer.json").write_text(json.dumps(tokenizer))
    run = runs.train({"model.path": str(tmp_path / "base"), "run.steps": 1})
    for name in ("one.gguf", "two.gguf"):
        assert command("export", run.dir, name, "--push-to-hub=me/mine", "--public")[0] == 0
        assert hub.files[name] == Path(name).read_bytes()
    assert hub.private is False and b"llama-server --model one.gguf" in hub.files["README.md"]
