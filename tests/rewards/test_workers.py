import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from etude.errors import RunError, UserError
from etude.rewards.probe import RewardHangs

MISHAPS = """
    import asyncio, os, sys

    def score(reply):
        if reply == "hang":
            9 ** 9 ** 9 ** 9
        if reply == "crash":
            os._exit(3)
        if reply == "exit":
            sys.exit(1)
        return float(reply)

    def single(reply, task):
        return score(reply)

    def batch(completions, **kwargs):
        return [score(one) for one in completions]

    async def waiting(reply, task):
        await asyncio.sleep(3600 if reply == "sleep" else 0.01)
        return score(reply)
"""
SCRIPT = """
    from etude.config.reward import RewardConfig
    from etude.rewards.grader import Grader
    from etude.types import Episode, Group, Task

    def grade(reward):
        with Grader([RewardConfig(path=reward, timeout=600)], 0) as grader:
            groups, _ = grader.grade([Group(Task("?", "7"), (Episode((), (), "7", "eos", 0),))], 1)
        return groups[0].episodes[0].reward
"""


def ended(processes):
    """Waits for the processes to end. One that is dead but that nobody has reaped counts."""

    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    give_up = time.monotonic() + 30
    while any(map(running, processes)) and time.monotonic() < give_up:
        time.sleep(0.02)
    return not any(map(running, processes))


@pytest.mark.parametrize("entry", ["single", "batch", "waiting"])
@pytest.mark.parametrize(
    ("mishap", "message"), [("hang", "timed out"), ("crash", "exit code 3"), ("exit", "SystemExit")]
)
@pytest.mark.sampled(every=5)
def test_a_mishap_costs_only_its_episode(entry, mishap, message, write, make_grader, group, rewards_of, caplog):
    grader = make_grader({"path": f"{write(MISHAPS)}:{entry}", "timeout": 0.5 if mishap == "hang" else 60})
    assert rewards_of(grader, group("1", mishap, "2"), group("3", "4")) == [1, None, 2, 3, 4]
    assert message in caplog.text
    assert rewards_of(grader, group("5"), step=2) == [5]


@pytest.mark.parametrize("in_process", [False, True])
def test_an_async_call_is_cancelled_at_its_deadline(in_process, write, make_grader, group, rewards_of, caplog):
    grader = make_grader({"path": f"{write(MISHAPS)}:waiting", "timeout": 0.5, "in_process": in_process})
    assert rewards_of(grader, group("1", "sleep", "2")) == [1, None, 2]
    assert "timed out after 0.5 s" in caplog.text


def test_a_reward_that_always_dies_is_not_tried_on_every_episode(tmp_path, make_grader, group):
    def die(reply, task):
        with (tmp_path / "calls").open("a") as calls:
            calls.write("x")
        os._exit(1)

    with pytest.raises(RunError, match="process died"):
        make_grader(die).grade([group(*"abcdefgh")] * 8, 1)
    assert len((tmp_path / "calls").read_text()) == 8


@pytest.mark.parametrize("parameters", ["completions", "reply, task"])
@pytest.mark.sampled(every=2)
def test_a_reward_that_always_hangs_costs_three_deadlines(parameters, write, tmp_path, make_grader, group):
    path = write(f"""
        import time

        def reward({parameters}):
            with open({str(tmp_path / "calls")!r}, "a") as calls:
                calls.write("x")
            time.sleep(3600)
    """)
    with pytest.raises(RunError, match="timed out"):
        make_grader({"path": path, "timeout": 0.3}).grade([group(*"abcdefgh")] * 8, 1)
    assert len((tmp_path / "calls").read_text()) == 3


def test_an_async_reward_that_always_hangs_is_given_up_and_fails_the_probe(make_grader, group):
    started = []

    async def hang(reply, task):
        started.append(reply)
        await asyncio.Event().wait()

    grader = make_grader({"path": hang, "timeout": 0.02, "concurrency": 8, "in_process": True})
    with pytest.raises(RunError, match="timed out"):
        grader.grade([group(*"abcdefgh")] * 8, 1)
    assert len(started) <= 16
    with pytest.raises(RewardHangs, match="any trial reply"):
        grader.probe(group().task)


def test_a_reward_whose_forked_child_returns_is_an_error(make_grader, group, rewards_of, caplog):
    def forking(reply, task):
        if reply != "plain" and (child := os.fork()):
            os.waitpid(child, 0)
        elif reply == "exits":
            sys.exit()
        return 1

    grader = make_grader(forking)
    assert rewards_of(grader, group("plain", "returns", "exits", "plain")) == [1, None, 1, 1]
    assert "the child process returned too" in caplog.text


def test_a_worker_that_died_between_steps_costs_nothing(make_grader, group, rewards_of):
    grader = make_grader(lambda reply, task: os.getpid())
    [first] = rewards_of(grader, group("a"))
    worker = psutil.Process(int(first))
    worker.kill()
    assert ended([worker])
    assert rewards_of(grader, group("a"), step=2)[0] not in (first, None)


def test_a_file_that_kills_its_process_as_it_loads_is_explained(write, make_grader):
    with pytest.raises(UserError, match=r"loading the rewards.*exit code 4"):
        make_grader(write("import os\nos._exit(4)"))


def test_async_calls_run_together_and_keep_their_order(write, make_grader, group, rewards_of):
    path = write("""
        import asyncio

        everyone = asyncio.Barrier(4)

        async def reward(reply, task):
            await everyone.wait()
            await asyncio.sleep(0.04 - int(reply) / 100)
            return int(reply)
    """)
    grader = make_grader({"path": path, "timeout": 10})
    assert rewards_of(grader, group(*"0123")) == rewards_of(grader, group(*"0123"), step=2) == [0, 1, 2, 3]


def test_concurrency_bounds_async_calls(make_grader, group, rewards_of):
    running = []

    async def count(reply, task):
        running.append(reply)
        await asyncio.sleep(0.01)
        seen = len(running)
        running.pop()
        return seen

    assert max(rewards_of(make_grader({"path": count, "concurrency": 3}), group(*"abcdefgh"))) == 3


def test_concurrency_spreads_plain_calls_over_processes(make_grader, group):
    grader = make_grader({"path": lambda reply, task: {"reward": int(reply), "pid": os.getpid()}, "concurrency": 2})
    [graded], _ = grader.grade([group(*"01234")], 1)
    assert [episode.reward for episode in graded.episodes] == [0, 1, 2, 3, 4]
    assert len({episode.scores["pid"] for episode in graded.episodes} - {os.getpid()}) == 2


def test_a_reward_file_may_start_a_process_pool_of_its_own(write, make_grader, group, rewards_of):
    source = """
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context

        def double(text):
            return 2 * int(text)

        def reward(reply, task):
            with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
                return pool.submit(double, reply).result()
    """
    assert rewards_of(make_grader(write(source, "math.v2.py")), group("4")) == [8]


def test_prints_go_to_standard_error(write, make_grader, group, rewards_of, capfd):
    path = write("import os\nprint('loading')\ndef reward(reply, task):\n    return os.write(1, b'grading')")
    assert rewards_of(make_grader(path), group("a")) == [7]
    assert tuple(capfd.readouterr()) == ("", "loading\ngrading")


def test_a_worker_stays_light(make_grader, group, rewards_of):
    grader = make_grader(["math", lambda reply, task: len({"torch", "pydantic", "sympy", "numpy"} & set(sys.modules))])
    assert rewards_of(grader, group("8")) == [0]


def test_a_grader_outlives_the_thread_that_built_it(make_grader, group, rewards_of):
    def uses_signals(reply, task):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        return os.getpid()

    with ThreadPoolExecutor(1) as thread:
        grader = thread.submit(make_grader, uses_signals).result()
        [first] = thread.submit(rewards_of, grader, group("a")).result()
    assert rewards_of(grader, group("a"), step=2) == [first]


def test_what_cannot_be_pickled_runs_in_process(make_grader, group, rewards_of):
    lock, seen = threading.Lock(), []

    def record(reply, task):
        with lock:
            seen.append(reply)
        return 1

    with pytest.raises(UserError, match="in_process"):
        make_grader(record)
    assert rewards_of(make_grader([{"path": record, "in_process": True}, "math"]), group("7", "8")) == [2, 1]
    assert seen == ["7", "8"]


def test_an_async_reward_runs_in_process_under_a_running_loop(make_grader, group, rewards_of):
    async def one(reply, task):
        return 1

    async def notebook_cell():
        rewards = [{"path": path, "in_process": True} for path in (one, lambda reply, task: one(reply, task))]
        return rewards_of(make_grader(rewards), group("a"))

    assert asyncio.run(notebook_cell()) == [2]


def test_close_ends_every_process(make_grader, group):
    before = set(psutil.Process().children())
    with make_grader({"path": "math", "concurrency": 2}) as grader:
        grader.grade([group("7", "8")], 1)
        assert set(psutil.Process().children()) - before
    assert set(psutil.Process().children()) - before == set()


def test_a_script_without_a_main_guard_runs_once(write, tmp_path):
    (tmp_path / "work").mkdir()
    write("raise RuntimeError('shadows the standard library')", "work/random.py")
    path = write(SCRIPT + "\n    scale = 3\n    print(grade(lambda reply, task: scale * int(reply)))", "train.py")
    assert subprocess.check_output([sys.executable, path], text=True, cwd=tmp_path / "work") == "21.0\n"


def test_ctrl_c_does_not_reach_a_worker(write):
    ending = """
    import os, signal
    signal.signal(signal.SIGINT, lambda *details: print("interrupted"))
    terminal_group = os.getpgrp()
    print(grade(lambda reply, task: os.killpg(terminal_group, signal.SIGINT) or 1))
    """
    command = [sys.executable, write(SCRIPT + ending, "train.py")]
    assert subprocess.check_output(command, text=True, start_new_session=True) == "interrupted\n1.0\n"


def test_a_hung_worker_and_its_children_end_when_the_trainer_is_killed(write):
    ending = """
    import subprocess, sys

    def hang(reply, task):
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
        print("hanging")
        return 9 ** 9 ** 9 ** int(reply)

    grade(hang)
    """
    with subprocess.Popen([sys.executable, write(SCRIPT + ending, "train.py")], stderr=subprocess.PIPE) as trainer:
        assert trainer.stderr.readline() == b"hanging\n"
        descendants = psutil.Process(trainer.pid).children(recursive=True)
        trainer.kill()
    assert len(descendants) == 3 and ended(descendants)
