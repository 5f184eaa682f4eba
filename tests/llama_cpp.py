"""Runs a GGUF file with the real llama.cpp, on loopback."""

import json
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress

EXACT = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
PROGRAM = shutil.which("llama-server")


@contextmanager
def serving(file, *options):
    """Yields a function that posts a body to a route of llama-server, and returns the answer."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, **body):
        data = json.dumps(body).encode() if body else None
        with opener.open(f"http://127.0.0.1:{port}{route}", data, timeout=300) as answer:
            return json.load(answer)

    command = [PROGRAM, "--model", file, "--host", "127.0.0.1", "--port", str(port), "--offline", "--no-warmup"]
    command += ["--threads", "1", "--parallel", "1", "--ctx-size", "256", "--fit", "off", *options]
    with tempfile.TemporaryFile() as said, subprocess.Popen(command, stdout=said, stderr=said) as server:
        try:
            while True:
                with suppress(OSError):
                    ask("/health")
                    break
                if server.poll() is not None:
                    said.seek(0)
                    raise RuntimeError(said.read().decode(errors="replace")[-3000:])
                time.sleep(0.02)
            yield ask
        finally:
            server.kill()
