"""Runs as a user starts them, with processes that die."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import psutil
import pytest
from tiny_runs import assert_same_within_rounding, record

import etude
from etude.runs.folder import RunFolder

# The first rank to grade step 3 dies, unless one already has. Each rank leaves its number.
REWARD = """
import os, pathlib, signal
from helper import share_of_digits

def reward(completions, trainer_state, **_):
    folder = pathlib.Path({folder!r})
    (folder / f"pid-{{os.getpid()}}").touch()
    leader = (folder / "run/status.json").exists() and f": {{os.getpid()}}," in (folder / "run/status.json").read_text()
    if trainer_state.global_step == 2 and len(completions) == 4 and not leader and (folder / "armed").exists():
        (folder / "armed").unlink()
        {also}
        os.kill(os.getpid(), signal.SIGKILL)
    return [share_of_digits(text) for text in completions]
"""
HELPER = "def share_of_digits(text):\n    return sum(map(str.isdigit, text)) / 6\n"
ETUDE = [sys.executable, "-m", "etude", "train"]


def fragile(runs, also="pass"):
    """Settings for four steps, with the unbroken run of one process to compare with."""
    (code := runs.folder / "code").mkdir()
    (code / "helper.py").write_text(HELPER)
    (code / "fragile.py").write_text(REWARD.format(folder=str(runs.folder), also=also))
    changes = {"reward.path": f"{code}/fragile.py:reward", "run.steps": 4, "run.save_every": 1, "data.val_files": None}
    unbroken = runs.train(changes, "unbroken").dir
    (runs.folder / f"pid-{os.getpid()}").unlink()
    (runs.folder / "armed").touch()
    return changes, unbroken


def assert_no_rank_is_left(folder):
    ranks = [int(file.name[4:]) for file in folder.glob("pid-*")]
    assert len(ranks) >= 2
    alive = [psutil.Process(pid) for pid in ranks if psutil.pid_exists(pid)]
    assert [one for one in psutil.wait_procs(alive, 30)[1] if one.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.thorough
def test_a_killed_rank_ends_the_job_and_torchrun_resumes_it_on_two_nodes(runs):
    changes, unbroken = fragile(runs)
    config = runs.yaml(changes | {"run.processes": 2, "run.shard": True})
    ended = subprocess.run([*ETUDE, config], capture_output=True, text=True, timeout=300)
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    assert "Error: Process 1 was killed by SIGKILL" in ended.stderr and ended.stderr.count("step 2/4") == 1
    status = RunFolder(runs.folder / "run").status()
    assert (status["state"], status["step"]) == ("failed", 2) and "processes is gone" in status["error"]
    assert_no_rank_is_left(runs.folder)

    with socket.create_server(("127.0.0.1", 0)) as listener, store_on(listener) as port:
        nodes = [subprocess.Popen([*ETUDE, runs.folder / "run"], env=as_torchrun(rank, port)) for rank in range(2)]
        assert [node.wait(300) for node in nodes] == [0, 0]
    assert_same_within_rounding(runs.folder / "run", unbroken)


@pytest.mark.thorough
def test_a_sharded_run_makes_up_for_a_failed_evaluation(runs):
    outage = runs.folder / "outage"

    def reward(reply, task):
        if task.id.startswith("val") and outage.exists() and (outage.parent / "run/episodes").exists():
            raise ConnectionError
        return len(set(reply))

    changes = {"reward": {"path": reward, "in_process": True}, "run.eval_every": 1}
    unbroken = record(runs.train(changes, "unbroken").dir)["metrics"]
    changes |= {"run.processes": 2, "run.shard": True}
    outage.touch()
    with pytest.raises(etude.RunError, match="3 validation batches in a row"):
        runs.train(changes)
    outage.unlink()
    metrics = record(runs.train(changes).dir)["metrics"]
    assert len(metrics) == 4 and metrics[-1] == pytest.approx(unbroken[-1], rel=2e-3, abs=2e-5)


@pytest.mark.thorough
def test_an_error_that_one_rank_meets_in_a_sharded_pass_is_told(runs):
    leader = os.getpid()

    def loss(logprobs, old_logprobs, advantages):
        assert os.getpid() == leader, "only here"
        return -logprobs * advantages

    with pytest.raises(etude.RunError, match=r"(?s)Process 1 failed: .*only here"):
        runs.train({"algorithm.loss": loss, "run.processes": 2, "run.shard": True})


@contextmanager
def store_on(listener):
    """What torchrun's agent keeps for its workers, but on loopback alone: the agent would listen everywhere."""
    from torch.distributed import TCPStore

    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=os.dup(listener.fileno()))
    yield port
    del store


def as_torchrun(rank, port):
    place = {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "MASTER_PORT": port}
    actor = {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    return os.environ | {name: str(value) for name, value in place.items()} | actor | {"GLOO_SOCKET_IFNAME": "lo"}


JOIN = """
import sys, time
import etude.api.launch as launch
from types import SimpleNamespace

def train_as(config, ranks, callbacks):
    assert ranks.gather(lambda: ranks.rank) == [0, 1]

launch.train_as = train_as
for attempt in range(4):
    if int(sys.argv[1]) == attempt % 2:
        time.sleep(0.5)  # so that the other rank finds only what the last attempt left
    launch._train_under_torchrun(SimpleNamespace(model=SimpleNamespace(device="cpu")), None)
"""


@pytest.mark.thorough
def test_each_attempt_under_torchrun_joins_anew_through_the_same_store():
    with socket.create_server(("127.0.0.1", 0)) as listener, store_on(listener) as port:
        nodes = [
            subprocess.Popen([sys.executable, "-c", JOIN, str(rank)], env=as_torchrun(rank, port)) for rank in range(2)
        ]
        try:
            assert [node.wait(90) for node in nodes] == [0, 0]
        finally:
            for node in nodes:
                node.kill()


LEADER = """
import os, stat
from etude.api.launch.here import everywhere, with_followers

def describe(ranks):
    return ranks.gather(lambda: (os.getpid(), stat.S_ISFIFO(os.fstat(0).st_mode)))[1]

def hang(ranks):
    ranks.gather(lambda: None)
    os._exit(0) if ranks.is_rank_zero else __import__("time").sleep(600)

with with_followers(2, "cpu") as ranks:
    print(*everywhere(ranks, describe), flush=True)
    everywhere(ranks, hang)
"""


@pytest.mark.thorough
def test_a_busy_follower_ends_with_its_leader_without_waiting_on_standard_input():
    """On Windows, a thread that waits on a pipe there deadlocks the import of NumPy."""
    with subprocess.Popen([sys.executable, "-c", LEADER], stdout=subprocess.PIPE, text=True) as leader:
        follower, has_pipe = leader.stdout.readline().split()
    alive = [psutil.Process(pid) for pid in [int(follower)] if psutil.pid_exists(pid)]
    assert [one for one in psutil.wait_procs(alive, 30)[1] if one.status() != psutil.STATUS_ZOMBIE] == []
    assert has_pipe == "False"


# Ray listens on every interface, whatever it is told. So it runs in a network of its own that has only loopback.
ON_RAY = """
import json, os, subprocess, sys
import ray, etude

config, scratch = sys.argv[1:]
cluster = ray.init(num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=2**27, _temp_dir=scratch)
try:
    print(json.dumps({"step": etude.train(config).step}))
finally:
    ray.shutdown()
"""
OFFLINE = ["unshare", "--net", "--map-root-user"]
LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 1))
os.execv(sys.executable, [sys.executable, "-c", *sys.argv[1:]])
"""


@pytest.mark.thorough
def test_a_ray_cluster_trains_loses_a_worker_and_finishes_with_the_code_that_it_was_sent(runs):
    if not shutil.which("unshare") or subprocess.run([*OFFLINE, "true"]).returncode:
        pytest.skip("Ray is started only in a network namespace, and this system gives none")
    # As on a node that is taken away, the worker is told to end just before it is killed, and passes that on.
    told_to_end = "(folder / 'run/STOP').write_text('at once')"
    changes, unbroken = fragile(runs, also=f"__import__('shutil').rmtree(folder / 'code'); {told_to_end}")
    config = runs.yaml(changes | {"run.processes": 2, "run.ray": {"address": "auto", "restarts": 1}})
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory(prefix="ray") as scratch:  # short, as it holds sockets
        ended = subprocess.run(
            [*OFFLINE, sys.executable, "-c", LOOPBACK_UP, ON_RAY, config, scratch],
            env=os.environ | quiet,
            capture_output=True,
            text=True,
            timeout=600,
        )
    assert ended.returncode == 0 and '{"step": 4}' in ended.stdout, ended.stderr
    assert "A worker was lost" in ended.stderr and not (runs.folder / "code").exists()
    assert_same_within_rounding(runs.folder / "run", unbroken)
    assert_no_rank_is_left(runs.folder)
