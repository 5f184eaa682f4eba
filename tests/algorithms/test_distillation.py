"""On-policy distillation, held to plain transformers one reply at a time."""

import shutil
import statistics
from dataclasses import replace

import pytest
import tiny
import torch
import transformers
from teacher_server import TeacherServer
from tiny_runs import ROWS, assert_same_within_rounding, saved_steps, write_rows
from tiny_updates import TEMPERATURE, Setup, assert_same_gradient

import etude
from etude.algorithms.distillation import Distillation
from etude.algorithms.teachers import Teacher
from etude.chat.prompts import PromptRenderer
from etude.chat.teacher_prompts import TeacherPrompts
from etude.config.data import DataConfig
from etude.config.loading import load_config
from etude.kernels.quantized import BYTES_PER_VALUE
from etude.loading import teachers
from etude.loading.plan import make_plan, plan_for_any_prompt
from etude.model.quantization import read_weights
from etude.runs.folder import RunFolder
from etude.runs.opening import open_run
from etude.types import Episode, Group, Task, Trajectory


@pytest.fixture(scope="module")
def expert(tmp_path_factory):
    """A model of another family, with the same tokenizer."""
    return tiny.save_model(tmp_path_factory.mktemp("expert"), "qwen3", seed=1)


@pytest.fixture
def server(expert):
    with TeacherServer(expert) as running:
        yield running
        running.shutdown()


@pytest.fixture
def taught(monkeypatch):
    """Collects each training step's groups, with the teacher's log-probs of them."""
    seen, logprobs = [], Teacher.logprobs

    def noting(teacher, groups):
        seen.append((groups, logprobs(teacher, groups)))
        return seen[-1][1]

    monkeypatch.setattr(Teacher, "logprobs", noting)
    return seen


def distill(teacher, **settings):
    return {"algorithm": {"kind": "distill", "teacher": teacher} | settings}


def trajectories(groups):
    return [one for group in groups for episode in group.episodes for one in episode.trajectories]


def plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


@pytest.mark.parametrize(("reward_coef", "micro_batch_tokens", "epochs"), [(0, 1000, 1), (0.5, 15, 1), (0.5, 1000, 2)])
@pytest.mark.sampled(every=2)
def test_the_gradient_is_that_of_the_teachers_logprob_less_the_students(reward_coef, micro_batch_tokens, epochs):
    setup, expert = Setup(micro_batch_tokens), tiny.network("qwen3", seed=1)
    settings = distill("any", reward_coef=reward_coef, epochs=epochs)
    config = etude.Config(model={"path": "tiny"}, rollout={"temperature": TEMPERATURE}, **settings)
    teacher = Teacher(
        lambda batch: tiny.one_at_a_time(expert, tiny.flat(batch), TEMPERATURE),
        TeacherPrompts(None, "", lambda _: None),
    )
    setup.algorithm = Distillation(setup.learner, config.algorithm, config.rollout, teacher)
    groups, terms, means, gaps = setup.groups(), [], [], []
    for group in groups:
        rewards = [episode.reward for episode in group.episodes if episode.reward is not None]
        for episode in group.episodes:
            ours = tiny.one_at_a_time(setup.policy.network, episode.trajectories, TEMPERATURE)
            gaps.append(tiny.one_at_a_time(expert, episode.trajectories, TEMPERATURE) - ours.detach())
            earned = 0 if episode.reward is None else episode.reward - statistics.mean(rewards)
            advantages = gaps[-1] + reward_coef * earned / (statistics.stdev(rewards) + 1e-6)
            terms.append(-advantages * ours)
            means.append(advantages.mean().item())
    wanted = setup.gradient_of(torch.cat(terms).mean())

    result = setup.learn(groups, 1)
    assert_same_gradient(setup.gradients[0], wanted)
    assert tiny.flat(result.advantages) == pytest.approx(means, abs=1e-4)
    assert result.metrics["teacher/kl"] == pytest.approx(-torch.cat(gaps).mean().item(), abs=1e-4)


def test_the_expected_gradient_is_that_of_the_exact_reverse_kl():
    """Each possible token is a reply, weighted by its probability."""
    setup, expert = Setup(), tiny.network("qwen3", seed=1)
    config = etude.Config(model={"path": "tiny"}, rollout={"temperature": TEMPERATURE}, **distill("any"))
    teacher = Teacher(
        lambda batch: tiny.one_at_a_time(expert, tiny.flat(batch), TEMPERATURE),
        TeacherPrompts(None, "", lambda _: None),
    )
    algorithm = Distillation(setup.learner, config.algorithm, config.rollout, teacher)
    prompt, group = (5, 9, 7), setup.groups()[0]
    ours, theirs = (
        (model(input_ids=torch.tensor([prompt])).logits[0, -1] / TEMPERATURE).log_softmax(-1)
        for model in (setup.policy.network, expert)
    )
    wanted = setup.gradient_of(torch.sum(ours.exp() * (ours - theirs)))
    each = [Trajectory((*prompt, token), (3,), (logprob,)) for token, logprob in enumerate(ours.tolist())]
    group = replace(group, episodes=tuple(replace(group.episodes[0], trajectories=(one,)) for one in each))
    advantages = algorithm.advantages([group])
    for reply, logprob in zip(advantages.minibatches[0], ours, strict=True):
        reply.weight = logprob.exp().item()
    algorithm.update(advantages, 1)
    assert_same_gradient(setup.gradients[0], wanted)


@pytest.mark.thorough
def test_a_folder_teaches_without_a_reward_and_the_student_nears_it(runs, expert, taught, command):
    del runs.base["reward"]
    runs.base |= distill(expert)
    changes = {"rollout.group_size": 1, "data.rollout_batch_size": 32, "run.steps": 12, "optim.lr": 0.02}
    run = runs.train(changes | {"rollout.temperature": 0.8, "run.eval_every": 6})
    groups, found = taught[1]
    torch.testing.assert_close(found, tiny.one_at_a_time(plain(expert), trajectories(groups), 0.8), atol=1e-4, rtol=0)
    assert run.metrics[-1]["teacher/kl"] < 0.7 * run.metrics[1]["teacher/kl"]
    assert run.metrics[-1]["val/loss"] < run.metrics[0]["val/loss"]
    assert not {"reward/mean", "reply/unscored", "val/reward"} & {name for line in run.metrics for name in line}
    assert load_config(run.dir).run.best_metric == "val/loss"
    code, _, error = command("eval", run.dir)
    assert code == 2 and "Add reward=" in error
    assert command("eval", run.dir, "reward.path=exact")[0] == 0


def test_a_quantised_run_shares_its_codes(runs, taught, monkeypatch):
    runs.base["model"]["quantize"] = "nf4"
    first = runs.train({"optim.lr": 0.03, "run.steps": 1}, "first")
    pairs, share = [], teachers.share_frozen_weights
    monkeypatch.setattr(teachers, "share_frozen_weights", lambda *both: pairs.append(both) or share(*both))
    runs.train(distill(str(first.dir)) | {"run.steps": 1})
    groups, found = taught[0]
    wanted = tiny.one_at_a_time(etude.load(first.dir)[0], trajectories(groups))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    teacher, student = ({w.codes.data.data_ptr() for w in one.parameters() if hasattr(w, "codes")} for one in pairs[0])
    assert len(teacher) == 14 and teacher == student


@pytest.mark.thorough
def test_a_run_shares_the_bases_weights_and_must_stay_as_it_was(runs, taught, monkeypatch, command):
    first = runs.train({"optim.lr": 0.03, "tuner": {"target_modules": ["q_proj", "up_proj"], "rank": 2}}, "first")
    pairs, share = [], teachers.share_frozen_weights
    monkeypatch.setattr(teachers, "share_frozen_weights", lambda *both: pairs.append(both) or share(*both))
    runs.train(distill("first"))
    groups, found = taught[0]
    wanted = tiny.one_at_a_time(etude.load(first.dir)[0], trajectories(groups))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    teacher, student = pairs[0]
    held = {weight.data_ptr() for weight in student.parameters()}
    own = [name for name, weight in teacher.named_parameters() if weight.data_ptr() not in held]
    assert own and all("lora_" in name for name in own)

    assert command("train", "first", "run.steps=4")[0] == 0
    code, _, error = command("train", "run", "run.steps=4")
    assert code == 2 and "The teacher's weights" in error
    assert command("train", "run", "run.steps=4", "algorithm.teacher.checkpoint=3")[0] == 0


def test_a_student_that_trains_every_weight_leaves_its_teacher_alone(runs, tiny_model, taught):
    run = runs.train(distill(tiny_model, reward_coef=1) | {"tuner": "full"})
    assert run.metrics[1]["teacher/kl"] == pytest.approx(0, abs=1e-5) != run.metrics[3]["teacher/kl"]
    groups, found = taught[-1]
    torch.testing.assert_close(found, tiny.one_at_a_time(plain(tiny_model), trajectories(groups)), atol=1e-4, rtol=0)


def test_only_the_teacher_sees_its_column(runs, tiny_model, taught, command):
    rows = [row | {"worked": f"it is {row['answer']}" if index else ""} for index, row in enumerate(ROWS[:4])]
    teacher = {"path": tiny_model, "column": "worked", "prompt": "{column}. {prompt}"}
    changes = distill(teacher) | {"data.train_files": write_rows(runs.folder / "worked.jsonl", rows), "run.steps": 2}
    runs.train(changes)
    tokenizer, model = tiny.tokenizer(), plain(tiny_model)
    for groups, found in taught:
        shown = []
        for group in groups:
            hint = group.task.extra["worked"]
            prompt = tokenizer.encode(f"<user>{hint and hint + '. '}{group.task.prompt}<end><assistant>")
            for one in trajectories([group]):
                assert tokenizer.decode(one.tokens[: one.actions[0]]) == f"<user>{group.task.prompt}<end><assistant>"
                shown.append(tiny.trajectory(prompt, one.tokens[one.actions[0] :]))
        torch.testing.assert_close(found, tiny.one_at_a_time(model, shown), atol=1e-4, rtol=0)

    code, said, _ = command("check", runs.yaml(changes, "other"))
    assert code == 0 and "<user>it is 1. 0+1?<end><assistant>" in said and "which adds 0.0 GB" in said
    code, _, error = command("check", runs.yaml(changes, "other"), "algorithm.teacher.column=worker")
    assert code == 2 and "Did you mean worked?" in error


def test_the_column_leaves_later_turns_as_they_were():
    prompts = TeacherPrompts(PromptRenderer(tiny.tokenizer(), DataConfig()), "{prompt} {column}", lambda task: "hint")
    encode = tiny.tokenizer().encode
    rest = "<end><assistant>a<end><user>more<end><assistant>b<end>"
    own = Trajectory(tuple(encode(f"<user>1+1?{rest}")), (7, 8, 16, 17), (0.0,) * 4)
    (shown,) = prompts.trajectories(Group(Task("1+1?"), (Episode((own,), (), "b", "done", 0),)))
    assert list(shown.tokens) == encode(f"<user>1+1? hint{rest}")
    assert [shown.tokens[at] for at in shown.actions] == encode("a<end>b<end>")


def test_a_server_teaches_as_its_model_does_and_its_key_is_not_saved(runs, expert, server, monkeypatch):
    monkeypatch.setattr("etude.algorithms.teacher_server.pause_after", lambda *_: 0)
    monkeypatch.setenv("TEACHER_KEY", server_key := "hush-hush-1234")
    server.key, server.faults = server_key, [(503, "busy")]
    served = runs.train(distill({"url": server.url, "model": "expert", "api_key_env": "TEACHER_KEY"}), "served")
    assert not server.faults
    assert_same_within_rounding(served.dir, runs.train(distill(expert)).dir)
    assert not any(server_key.encode() in file.read_bytes() for file in served.dir.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("answer", "cause"), [((200, {"choices": [{}]}), "without prompt_logprobs"), ((400, "too long"), "too long")]
)
@pytest.mark.sampled(every=2)
def test_a_server_that_fails_costs_no_step(answer, cause, runs, server, command):
    config = runs.yaml(distill({"url": server.url, "model": "expert"}) | {"run.steps": 1})
    assert command("train", config)[0] == 0
    server.faults = [answer]
    code, _, error = command("train", config, "run.steps=2")
    assert code == 1 and cause in error and saved_steps(runs.folder / "run") == [1]
    code, _, error = command("check", config, "algorithm.teacher.model=other")
    assert code == 2 and "does not exist" in error


def test_what_only_training_cannot_do_is_refused_only_there(runs, server, command):
    changes = distill({"url": server.url, "model": "expert"}) | {"data.selection": "informative", "run.steps": 1}
    for change, cause in (({"rollout.temperature": 0.5}, "temperature 1"), ({"reward": []}, "Set reward")):
        with pytest.raises(etude.UserError, match=cause):
            runs.train(changes | change)
    run = runs.train(changes)
    code, said, _ = command("eval", run.dir, "rollout.temperature=0.5")
    assert code == 0 and "temperature 0.5" in said
    assert not plan_for_any_prompt(open_run(run.dir)[0]).config.reward


def test_another_tokenizer_is_refused_with_the_cause(runs, expert, server, byte_tokenizer, command):
    other = shutil.copytree(expert, runs.folder / "other")
    byte_tokenizer().save_pretrained(other)
    for verb in ("check", "train"):
        code, _, error = command(verb, runs.yaml(distill(str(other))))
        assert code == 2 and "algorithm.teacher: its tokenizer differs" in error and "'<end>', which is 0" in error
    server.tokenizer = lambda: None
    server.tokenizer.encode = lambda text, **_: [1 + token % 40 for token in tiny.tokenizer().encode(text)]
    code, _, error = command("train", runs.yaml(distill({"url": server.url, "model": "expert"})))
    assert code == 2 and "its tokenizer differs" in error and not (runs.folder / "run").exists()


@pytest.mark.parametrize("curriculum", ["adaptive", "uniform"])
def test_a_curriculum_that_no_reward_can_move_is_warned_of(curriculum, runs, expert, notes):
    generator = {"kind": "arithmetic", "val_size": 4, "curriculum": curriculum}
    make_plan(runs.config(distill(expert) | {"reward": [], "data.generator": generator}))
    assert ("never leaves the level" in notes.text) == (curriculum == "adaptive")


def test_a_teacher_that_is_prompted_otherwise_is_warned_of(runs, expert, notes):
    runs.train(distill(expert) | {"run.steps": 1}, "alike")
    assert "prompted as the teacher was" not in notes.text
    runs.train(distill(expert) | {"run.steps": 1, "data.chat_template": "off"})
    assert "prompted as the teacher was" in notes.text


@pytest.mark.thorough
def test_a_teacher_sees_the_images(vision_runs, expert):
    base = vision_runs.base["model"]["path"]
    run = vision_runs.train(distill(base) | {"run.steps": 1})
    assert any(one["images"] for one in RunFolder(run.dir).episodes("episodes", 1))
    assert run.metrics[1]["teacher/kl"] == pytest.approx(0, abs=1e-5)
    with pytest.raises(etude.UserError, match="the tasks have images"):
        vision_runs.train(distill({"url": "http://127.0.0.1:9", "model": "any"}), "other")


@pytest.mark.parametrize("reward_coef", [0, pytest.param(0.5, marks=pytest.mark.thorough)])
@pytest.mark.thorough
def test_it_resumes_exactly(reward_coef, runs, expert):
    runs.base |= distill(expert)
    runs.assert_resumes_exactly(distill(expert, reward_coef=reward_coef) | ({} if reward_coef else {"reward": []}))


@pytest.mark.thorough
def test_it_resumes_exactly_with_a_quantised_teacher(runs, tiny_model):
    unbroken = runs.assert_resumes_exactly(distill({"path": tiny_model, "quantize": "nf4"}))
    assert unbroken.metrics[1]["teacher/kl"] != pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ([], "algorithm.teacher is required"),
        (["algorithm.teacher=http://127.0.0.1:9/v1"], "a server is given as"),
        (["algorithm.teacher.url=http://127.0.0.1:9/v1"], "Set model"),
        (["algorithm.teacher=a/b", "algorithm.teacher.prompt=hello"], "Name that in column"),
        (["algorithm.teacher=a/b", "algorithm.refills=2"], "while reward_coef is 0"),
        (["algorithm.teacher=a/b", "algorithm.reward_coef=1", "reward=[]"], "at least one reward"),
        (["algorithm.teacher=a/b", "algorithm.reward_coef=1", "rollout.group_size=1"], "must be 2 or more"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, cause):
    with pytest.raises(etude.UserError, match=cause):
        load_config(None, ["model.path=a/b", "data.train_files=a/c", "algorithm=distill", *overrides])


def test_a_quantised_teacher_scores_as_its_rounded_weights_do_and_shares_a_quantised_base(runs, expert, taught, notes):
    runs.train(distill({"path": expert, "quantize": "nf4"}) | {"run.steps": 1, "data.val_files": []})
    (groups, found), network = taught[0], plain(expert)
    unrounded = tiny.one_at_a_time(network, trajectories(groups), 1.0)
    read_weights(network, network.device, "nf4")
    torch.testing.assert_close(found, tiny.one_at_a_time(network, trajectories(groups), 1.0), atol=1e-4, rtol=1e-4)
    assert (found - unrounded).abs().max() > 0.01

    base = runs.base["model"]["path"]
    runs.train(distill({"path": base, "quantize": "nf4"}) | {"run.steps": 1, "model.quantize": "nf4"}, "shared")
    total = sum(weight.numel() for weight in plain(base).parameters())
    assert f"shares {total:,} of its {total:,}" in notes.text
    with pytest.raises(etude.UserError, match="is a run, which is held as it was trained"):
        runs.train(distill({"path": str(runs.folder / "run"), "quantize": "nf4"}), "refused")


def test_the_estimate_of_a_quantised_teacher_leaves_its_embeddings_and_head_whole(runs, expert):
    sizes = {name: weight.numel() for name, weight in plain(expert).named_parameters()}
    linear = sum(size for name, size in sizes.items() if "_proj" in name)
    for kind, each in ((None, 4), ("nf4", BYTES_PER_VALUE["nf4"])):
        estimate = teachers.teacher_bytes(runs.config(distill({"path": expert, "quantize": kind})), torch.float32)
        assert estimate == int(linear * each) + 4 * (sum(sizes.values()) - linear)
