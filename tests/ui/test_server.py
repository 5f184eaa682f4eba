import http.client
import json
import socket
from pathlib import Path

import psutil
import pytest
from run_folders import write_run


def ask(server, path, method="GET", token=True, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    path = f"/{server.token}{path}" if token else path
    connection.request(method, path, headers={name.replace("_", "-"): text for name, text in headers.items()})
    answer = connection.getresponse()
    answer.body = answer.read()
    connection.close()
    return answer


@pytest.mark.parametrize("path", ["/", "/wrong/", "/%C3%A9/", "/config", "/theme.css", "/image", "/none"])
def test_nothing_is_answered_without_the_token(server, path):
    assert ask(server, path, token=False).status == 401
    assert ask(server, "/gradio_api/queue/join", "POST", token=False).status == 401


def test_the_token_lets_in_only_at_the_start_of_the_path_and_leaves_no_cookie(server):
    answer = ask(server, "/")
    assert answer.status == 200 and len(server.token) >= 32
    assert "set-cookie" not in answer.headers
    assert "default-src 'self'" in answer.headers["content-security-policy"]
    for path in (f"/?token={server.token}", f"/config/{server.token}/", f"/{server.token[:-1]}/"):
        assert ask(server, path, token=False, Cookie=f"etude-{server.port}={server.token}").status == 401


def test_other_names_and_origins_are_refused_even_with_the_token(server):
    for host in ("example.com", f"127.0.0.1.example.com:{server.port}", "example.com@127.0.0.1", "[", ""):
        assert ask(server, "/config", Host=host).status == 403
    for origin in ("http://example.com", "null", "http://127.0.0.1:1"):
        assert ask(server, "/config", Origin=origin).status == 403
    assert ask(server, "/config", Host="localhost:9", Origin="http://localhost:9").status == 200
    assert json.loads(ask(server, "/config", X_Forwarded_Host="example.com").body)["root"] + "/" == server.link


def test_only_a_runs_own_images_are_served(server):
    images = write_run(server.runs / "run").path / "images"
    images.mkdir()
    (images / "own.png").write_bytes(b"own")
    (secret := server.folder / "secret.png").write_bytes(b"secret")
    (images / "link.png").symlink_to(secret)
    assert ask(server, "/image?run=run&name=images/own.png").body == b"own"
    names = ["images/link.png", "../../secret.png", "images/../../../secret.png", secret, "config.yaml", "images/%00"]
    paths = [f"/image?run=run&name={name}" for name in names] + ["/image?run=..&name=secret.png"]
    paths += [f"/gradio_api/file={secret}", "/gradio_api/file=secret.png", f"/gradio_api/proxy={server.root}/"]
    paths += [f"/static/{'%2e%2e/' * 12}{secret}", f"/assets/{secret}", "/gradio_api/info", "/openapi.json"]
    assert {path: status for path in paths if (status := ask(server, path).status) not in (403, 404)} == {}
    assert ask(server, "/gradio_api/upload", "POST").status == 404


def test_the_server_is_on_loopback_alone_without_analytics_or_torch(server):
    assert json.loads(ask(server, "/config").body)["analytics_enabled"] is False
    process = psutil.Process(server.process.pid)
    connections = process.net_connections("inet")
    assert connections and {end.ip for one in connections for end in (one.laddr, one.raddr) if end} == {"127.0.0.1"}
    if hasattr(process, "memory_maps"):
        libraries = {Path(region.path).name for region in process.memory_maps()}
        assert any("arrow" in name for name in libraries) and not any("torch" in name for name in libraries)


def test_a_busy_port_and_a_missing_extra_are_explained(command, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, error = command("ui", "--port", taken.getsockname()[1])
    assert code == 2 and "already in use" in error
    monkeypatch.setattr("etude.errors.find_spec", lambda name: None)
    assert command("ui")[::2] == (2, 'Error: The web page needs gradio. Run: pip install "gradio<7,>=6.34"\n')
