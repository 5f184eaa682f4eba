"""What a program in the sandbox can and cannot do, tried on files and loopback servers that the tests set up."""

import os
import socket
import subprocess
import sys

import pytest

from etude.envs.built_in import python
from etude.errors import UserError
from etude.system import sandbox

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox is Linux's")


def run(source, **limits):
    return sandbox.run(source, sandbox.Limits(**limits))


def refusals(*statements):
    """Runs each statement, and returns the name of the error that it raised, or `allowed`."""
    source = f"""import os, resource, signal, socket, subprocess
for statement in {statements!r}:
    try:
        exec(statement)
        print("allowed")
    except Exception as error:
        print(type(error).__name__)"""
    return run(source).stdout.split()


def test_ordinary_programs_work():
    source = """import collections, decimal, multiprocessing, numpy, random, sys, tempfile, threading
open("notes.txt", "w").write("6")
with tempfile.NamedTemporaryFile() as file:
    thread = threading.Thread(target=lambda: print(int(open("notes.txt").read()) * numpy.arange(8)[-1], input()))
    thread.start()"""
    result = sandbox.run(source, sandbox.Limits(), "é\n")
    assert (result.stdout, result.stderr, result.exit_code) == ("42 é\n", "", 0)


def test_no_file_outside_the_scratch_folder_can_be_read_or_changed(tmp_path):
    (mine := tmp_path / "mine.txt").write_text("keep")
    before, path = mine.stat(), repr(str(mine))
    attempts = [
        *(f"open({path}, {mode!r})" for mode in "rwa"),
        f"os.open({path}, os.O_RDONLY | os.O_TRUNC)",
        *(f"os.{call}" for call in (f"truncate({path}, 0)", f"remove({path})", f"chmod({path}, 0)", f"utime({path})")),
        *(f"os.{verb}({path}, 'here')" for verb in ("link", "symlink")),
        f"os.listdir({str(tmp_path)!r})",
        f"open({str(tmp_path / 'new')!r}, 'w')",
        f"open({sandbox.__file__!r})",
    ]
    assert refusals(*attempts) == ["PermissionError"] * len(attempts)
    assert refusals(f"os.rename({path}, 'here')") != ["allowed"]
    assert mine.stat()[:7] == before[:7] and mine.read_text() == "keep" and list(tmp_path.iterdir()) == [mine]


def test_no_server_can_be_reached(tmp_path):
    kinds = [
        (socket.AF_INET, socket.SOCK_STREAM),
        (socket.AF_INET, socket.SOCK_DGRAM),
        (socket.AF_UNIX, socket.SOCK_DGRAM),
    ]
    for family, kind in kinds:
        with socket.socket(family, kind) as server:
            server.bind(str(tmp_path / "s") if family == socket.AF_UNIX else ("127.0.0.1", 0))
            if kind == socket.SOCK_STREAM:
                server.listen()
            connect = f"socket.socket({int(family)}, {int(kind)}).connect({server.getsockname()!r})"
            assert refusals(connect) == ["PermissionError"]


def test_the_users_environment_is_out_of_reach(monkeypatch):
    monkeypatch.setenv("MY_KEY", "a-value")
    assert "a-value" not in run("import os; print(os.environ)").stdout
    assert refusals(f"open('/proc/{os.getpid()}/environ')") == ["PermissionError"]


def test_no_process_can_be_started_or_signalled_and_no_limit_raised():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        attempts = ["os.fork()", "subprocess.run(['true'])", f"os.kill({other.pid}, signal.SIGKILL)"]
        assert "allowed" not in (found := refusals(*attempts, "resource.setrlimit(resource.RLIMIT_CPU, (99, 99))"))
        assert len(found) == 4 and other.poll() is None
        other.communicate(b"\n")


@pytest.mark.parametrize(
    ("source", "exceeded"),
    [
        ("while True: pass", "time"),
        ("import time; time.sleep(999)", "time"),
        ("import itertools\nfor name in itertools.count(): open(str(name), 'wb').write(bytes(1 << 20))", "disk"),
    ],
)
@pytest.mark.sampled(every=3)
def test_a_program_is_killed_at_a_limit(source, exceeded):
    assert run(source, seconds=1).exceeded == exceeded


def test_memory_and_output_are_limited():
    assert "MemoryError" in run("bytearray(300 << 20)", memory_mb=256).stderr
    flood = run("while True: print('x' * 999)", file_bytes=10_000)
    assert flood.exit_code and len(flood.stdout) == 10_000


def test_the_python_tool_shows_output_and_errors():
    assert python("print(6 * 7)") == "42"
    assert python("x = 1\nx / 0").startswith('Traceback (most recent call last):\n  File "program.py", line 2')


@pytest.mark.parametrize("changes", [{"reward": {"path": "code", "in_process": True}}, {"rollout.tools": "python"}])
def test_without_a_sandbox_nothing_starts(changes, runs, monkeypatch, write):
    monkeypatch.setattr(sandbox, "_LAUNCHER", write("raise OSError('Landlock is turned off')", "launcher.py"))
    sandbox.require_sandbox.cache_clear()
    with pytest.raises(UserError, match="no sandbox here: OSError: Landlock is turned off"):
        runs.train(changes)
