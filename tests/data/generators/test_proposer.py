import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import fmean

import pytest
from tiny_runs import write_rows

import etude
from etude.data.generators.proposer import SampleFns
from etude.rewards.mathematics import stated_answer
from etude.types import Episode, Group

STORY = "a cook has 3 eggs and buys 4. how many now?"


def saying(*batches, asked=None):
    """Each request gets the next batch of replies. One that ends in ... was cut off."""
    batches = iter(batches)

    def ask(tasks, seeds, **sampling):
        if asked is not None:
            asked.extend(task.prompt for task in tasks)
        return [
            Group(task, tuple(Episode((), (), t, "length" if t.endswith("...") else "eos", 0) for t in next(batches)))
            for task in tasks
        ]

    return ask


@pytest.fixture
def proposer(task_sources):
    def make(write, solve=None, changes=None, **settings):
        generator = {"kind": "proposer", "prompts": 1, "val_size": 0} | settings
        made = task_sources({"data.generator": generator, "rollout.group_size": 8} | (changes or {}))
        made.lend(SampleFns(write, solve, stated_answer))
        return made.source

    return make


def test_proposals_earn_for_being_valid_new_and_solved_sometimes(proposer, rolled_out):
    asked = []
    first = ["20+1", "20 + 2 = 5", "20+3\nand", "20+4", "20 + 1", "twenty", "20 + 4...", "20+5"]
    source = proposer(saying(first, *[["no"] * 8] * 9, asked=asked), examples=2)
    tasks = source.take(4)
    assert [(task.prompt, task.answer) for task in tasks] == [(f"What is 20 + {n}?", f"2{n}") for n in (1, 2, 3, 4)]
    batch = source.observe(rolled_out(tasks, lambda task: {"21": 2, "22": 6, "23": 0, "24": 8}[task.answer]))
    (group,) = batch.to_learn_from
    # The last had no place in the batch, and gets what the others earned on average.
    assert [episode.reward for episode in group.episodes] == [0.75, 0.25, 0, 0, -0.5, -1, -1, 0.25]
    assert (batch.metrics["proposer/valid"], batch.metrics["proposer/new"]) == (6 / 8, 5 / 8)

    assert source.take(1)[0].answer == "25"
    later = [task for _ in range(8) for task in source.take(2)]
    assert len({task.prompt for task in later if task.origin == "first-examples"}) > 12
    shown = Counter(
        message["content"] for request in asked[1:] for message in request if message["role"] == "assistant"
    )
    assert {text for text, _ in shown.most_common(2)} == {"20 + 1", "20 + 2"}


def test_a_proposal_never_repeats_a_held_out_task(proposer, runs, rolled_out):
    held_out = write_rows(runs.folder / "held.jsonl", [{"prompt": "What is 20 + 1?", "answer": 21}])
    source = proposer(saying(["20+1"] * 8), changes={"data.val_files": held_out})
    tasks = source.take(4)
    assert {task.origin for task in tasks} == {"first-examples"}
    assert source.observe(rolled_out(tasks, lambda task: 1)).metrics["tasks/dropped/held_out"] == 8


@pytest.fixture
def one_row(runs):
    return {"data.train_files": write_rows(runs.folder / "one.jsonl", [{"prompt": STORY, "answer": 7}])}


def test_a_variant_inherits_its_answer_only_with_the_same_numbers(proposer, one_row, rolled_out):
    good = "with 3 eggs and 4 more, how many has the cook?"
    texts = [f"Here it is:\n{good}", STORY, good.replace("4", "5"), f"it is 7: {good}", "3, 4?", f"{good}...", "", ""]
    source = proposer(saying(texts), changes=one_row, form="variants")
    row, variant = tasks = source.take(2)
    assert (variant.prompt, variant.answer) == (good, "7")
    assert variant.extra == {"answer": 7, "variant_of": row.id, "answer_source": "model-labelled: inherited"}
    (group,) = source.observe(rolled_out(tasks, lambda task: 4)).to_learn_from
    assert [episode.reward for episode in group.episodes] == [0.5, -0.5, *[-1] * 6]


def test_a_variant_of_a_question_ends_with_one(proposer, one_row):
    good = "with 3 eggs and 4 more, how many has the cook?"
    texts = ["the cook has 3 eggs, with 4 that were given away.", f"{good}\n\nAnswer: seven", *[""] * 6]
    tasks = proposer(saying(texts), changes=one_row, form="variants", share=1).take(4)
    assert {task.prompt for task in tasks if task.origin == "proposed"} == {good}


def test_a_voted_answer_needs_a_majority(proposer, one_row, rolled_out):
    texts = [STORY.replace("4", "5"), STORY.replace("4", "6"), *[""] * 6]
    votes = saying(["3 + 5 = 8", "It is 8 eggs.", r"\boxed{8}", "9"], ["9", "9", "10", "so 9..."])
    source = proposer(saying(texts), votes, one_row, form="variants", label="vote", votes=4, share=1)
    tasks = source.take(4)
    made = [task for task in tasks if task.origin == "proposed"]
    (group,) = source.observe(rolled_out(tasks, lambda task: 2)).to_learn_from
    assert [episode.reward for episode in group.episodes[:3]] == [0.75, 0, -1]
    assert [(t.prompt, t.answer, t.extra["answer_source"]) for t in made] == [(texts[0], "8", "model-labelled: voted")]


@pytest.fixture
def digits_are_valid(monkeypatch):
    """A random model writes no expression by chance, so here any short run of digits passes for one."""

    def read(self, proposal, examples):
        return (
            etude.Task(f"{proposal.reply}?", "1", extra={"expression": proposal.reply})
            if proposal.reply.isdigit()
            else None
        )

    monkeypatch.setattr("etude.data.generators.proposals.Expressions.read", read)


@pytest.mark.thorough
def test_resume_is_exact_while_proposals_are_played_and_trained(runs, digits_are_valid):
    generator = {"kind": "proposer", "max_new_tokens": 1, "val_size": 4, "pool_size": 6}
    metrics = runs.assert_resumes_exactly({"data.generator": generator, "data.solved_at": 0.3}).metrics[1:]
    assert sum(line["proposer/new"] > 0 for line in metrics) > 2


def test_the_policy_learns_to_propose_only_when_it_is_trained_to(runs, logged, digits_are_valid):
    (template := runs.folder / "format.jinja").write_text("{{ content }} and nothing of this in a request")
    changes = {"data.train_files": None, "data.format_prompt": template, "run.steps": 24, "rollout.group_size": 12}
    changes["reward"] = {"path": lambda reply, task: 0.0, "in_process": True}
    valid = {}
    for train in (True, False):
        generator = {"kind": "proposer", "max_new_tokens": 2, "train": train}
        result = runs.train(changes | {"data.generator": generator}, str(train))
        valid[train] = fmean(line["proposer/valid"] for line in result.metrics[-4:])
        proposals = [e for e in logged(result.dir, "episodes", 9) if e["origin"] == "proposer"]
        assert len(proposals) == 24 and {e["group"] for e in proposals} == {2, 3}
        assert all((e["advantage"] is not None) == train for e in proposals)
        assert max(line["sampler/logprob_gap"] for line in result.metrics[1:]) < 1e-4
    assert valid[True] > valid[False] + 0.4


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            serving.asked.append((self.headers["Authorization"], body))
            serving.path = self.path
            self.send_response(401 if len(serving.asked) > serving.limit else 200)
            self.end_headers()
            reply = f"<think>\n1 + 1 = 2\n</think>\n\n{body['seed'] % 9999} + 1\nEnjoy!"
            self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as serving:
        serving.asked, serving.limit = [], 8
        threading.Thread(target=serving.serve_forever, args=(0.01,)).start()
        yield serving
        serving.shutdown()


def test_another_model_proposes_and_its_failure_loses_nothing(server, runs, logged, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    endpoint = {"url": f"http://127.0.0.1:{server.server_port}/v1", "model": "other", "extra_body": {"top_p": 0.9}}
    changes = {"data.generator": {"kind": "proposer", "prompts": 1, "endpoint": endpoint}, "data.train_files": None}
    with pytest.raises(etude.RunError, match=r"The proposer at .* HTTP 401"):
        runs.train(changes)
    server.limit = 99
    result = runs.train(changes)
    assert len(server.asked) == 4 * 4 and {authorization for authorization, _ in server.asked} == {None}
    assert server.asked[0][1]["top_p"] == 0.9 and {"max_tokens", "stop"}.isdisjoint(server.asked[0][1])
    assert all(int(row["answer"]) == int(row["prompt"].split()[2]) + 1 for row in logged(result.dir, "tasks", 3))
    assert [e["origin"] for e in logged(result.dir, "episodes", 3)[::4]] == ["proposed", "proposed", "proposer"]
    assert not any(b"made-up-key" in file.read_bytes() for file in result.dir.rglob("*") if file.is_file())


def test_secrets_in_an_endpoint_reach_only_its_server(server, runs, notes):
    def train(key, steps):
        url = f"http://127.0.0.1:{server.server_port}/v1?key={key}"
        endpoint = {"url": url, "model": "other", "extra_body": {"api_key": key}}
        generator = {"kind": "proposer", "prompts": 1, "endpoint": endpoint}
        runs.train({"data.generator": generator, "data.train_files": None, "run.steps": steps})
        assert server.path == f"/v1/chat/completions?key={key}" and server.asked[-1][1]["api_key"] == key

    with pytest.raises(etude.RunError, match="HTTP 401") as caught:
        train("sk-hush-first-12345678", 3)
    server.limit = 99
    train("sk-hush-other-12345678", 3)
    files = [file for file in (runs.folder / "run").rglob("*") if file.is_file()]
    assert "hush" not in f"{caught.value}{notes.text}" and not any(b"sk-hush" in file.read_bytes() for file in files)
