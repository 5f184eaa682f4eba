"""Whole runs on pictures, and the commands that use them."""

import io
import json
import shutil
import warnings
from collections import Counter

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from PIL import Image
from tiny_runs import write_rows
from tiny_vision import TASKS, VisionSetup, noise
from torch.testing import assert_close

import etude
from etude.config.loading import load_config
from etude.data.generators.families.shapes import COLOURS
from etude.loading.plan import make_plan
from etude.loading.policies import load_trained, load_tuned
from etude.runs.opening import open_run

EVERY_PART = {"freeze_vit": False, "freeze_aligner": False}


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def by_brightness(reply, task):
    """Only looking tells which kind of character is wanted."""
    bright = np.asarray(task.images[0]).mean() > 127
    return float(reply.isdigit() if bright else reply.isalpha())


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
@pytest.mark.sampled(every=2)
def test_a_model_learns_what_only_the_picture_tells(family, runs, model_of):
    rows = []
    for index in range(8):
        shades = np.asarray(noise(index)) // 4 + 192 * (index % 2)
        Image.fromarray(shades.astype(np.uint8)).save(runs.folder / f"{index}.png")
        rows.append({"prompt": "?", "image": f"{index}.png"})
    write_rows(runs.folder / "train.jsonl", rows[:4])
    write_rows(runs.folder / "val.jsonl", rows[4:])
    changes = {"model.path": model_of(family), "data.shuffle": False, "run.steps": 30, "run.eval_every": 30}
    changes |= {
        "reward": {"path": by_brightness, "in_process": True},
        "rollout": {"group_size": 24, "max_new_tokens": 1},
    }
    metrics = runs.train(changes).metrics
    assert metrics[0]["val/reward"] <= 0.5 and metrics[-1]["val/reward"] == 1
    assert max(line["sampler/logprob_gap"] for line in metrics[1:]) < 1e-4


@pytest.mark.parametrize("tuner", [{}, EVERY_PART], ids=["frozen", "trained"])
@pytest.mark.thorough
def test_resume_is_exact(tuner, vision_runs):
    vision_runs.assert_resumes_exactly({"tuner": tuner})


@pytest.mark.parametrize("tuner", ["lora_ga", "adalora", "vera", "boft", "fourierft", "reft", "lisa", "llama_pro"])
@pytest.mark.sampled(every=5)
def test_each_tuner_trains_a_vision_model(tuner, vision_runs):
    settings = {"kind": tuner} | {"fourierft": {"n_frequency": 50}, "lora_ga": {"rank": 2}}.get(tuner, {})
    settings |= {} if tuner in ("reft", "lisa", "llama_pro") else EVERY_PART
    metrics = vision_runs.train({"tuner": settings, "algorithm.kl_coef": 0.01}).metrics[1:]
    assert metrics[0]["kl"] == 0 < metrics[-1]["kl"]
    assert max(line["sampler/logprob_gap"] for line in metrics) < 1e-4


@pytest.mark.parametrize(
    "tuner", [{}, EVERY_PART, {"kind": "full", "freeze_aligner": False}, {"kind": "full", **EVERY_PART}]
)
@pytest.mark.parametrize("family", ["idefics3", "llava", "qwen2_5_vl", "qwen3_vl", "gemma3"])
@pytest.mark.sampled(every=11)
def test_in_bfloat16(family, tuner, vision_runs, model_of):
    changes = {"model.path": model_of(family), "model.dtype": "bfloat16", "tuner": tuner, "algorithm.kl_coef": 0.01}
    metrics = vision_runs.train(changes | {"run.steps": 2}).metrics[1:]
    assert metrics[0]["kl"] == 0 < metrics[-1]["kl"]
    assert max(line["sampler/logprob_gap"] for line in metrics) < 0.1


def test_text_rows_pass_through_a_run_in_which_only_the_aligner_trains(vision_runs):
    changes = {"tuner": {"kind": "full", "freeze_llm": True, "freeze_aligner": False}, "data.shuffle": False}
    metrics = vision_runs.train(
        changes | {"data.rollout_batch_size": 1, "rollout.group_size": 12, "run.steps": 4}
    ).metrics
    assert metrics[4]["groups/informative"] == 1 and metrics[4]["grad_norm"] == 0 < metrics[3]["grad_norm"]
    text = {
        "data.train_files": write_rows(vision_runs.folder / "text.jsonl", [{"prompt": "?"}]),
        "data.val_files": None,
    }
    with pytest.raises(etude.UserError, match="no task has an image"):
        vision_runs.train(changes | text, "other")


def test_an_adapter_of_the_text_half_alone_goes_on_training(model_of, tmp_path):
    config = peft.LoraConfig(target_modules=["gate_proj"], init_lora_weights=False)
    text_half = peft.get_peft_model(tiny.network(), config)
    text_half.save_pretrained(tmp_path)
    seeing = VisionSetup(model_of("llava"), {"model.adapter": str(tmp_path), "tuner": "peft"})
    loaded = load_tuned(seeing.config, seeing.policy.backend).policy.trainable().values()
    saved = [weight for weight in text_half.parameters() if weight.requires_grad]
    assert len(loaded) == 4 and all(map(torch.equal, loaded, saved))


def test_a_users_generator_makes_pictures_that_another_run_can_read(vision_runs):
    def generate(groups):
        return [etude.Task("which?", "1", [noise(50 + len(groups))])]

    folder = vision_runs.train({"data.train_files": None, "data.generator": generate}).dir
    again = make_plan(vision_runs.config({"data.train_files": folder / "tasks"}))
    assert [task.images[0].tobytes() for task in again.data.rows] == [noise(50).tobytes(), noise(52).tobytes()]


def test_a_changed_picture_or_bound_makes_another_run(vision_runs):
    vision_runs.train()
    with pytest.raises(etude.UserError, match=r"data\.max_pixels was"):
        vision_runs.train({"run.steps": 4, "data.max_pixels": 400})
    noise(99).save(vision_runs.folder / "6.png")
    with pytest.raises(etude.UserError, match="content of the tasks"):
        vision_runs.train({"run.steps": 4})


def test_episodes_can_be_shown_without_the_data(vision_runs):
    folder = shutil.move(vision_runs.train({"data.shuffle": False}).dir, vision_runs.folder / "moved")
    episodes = lines((folder / "episodes/step-000002.jsonl").read_text())
    assert Image.open(folder / episodes[0]["images"][0]).tobytes() == noise(2).tobytes()
    assert episodes[-1]["images"] == []
    assert len(list((folder / "images").iterdir())) == 9


def test_a_reward_in_a_worker_gets_pil_images(vision_runs):
    (file := vision_runs.folder / "widths.py").write_text(
        "def reward(completions, images=None, **_):\n"
        "    return [own[0].width if own else 0 for own in images or [None] * len(completions)]\n"
    )
    folder = vision_runs.train({"reward": f"{file}:reward", "data.shuffle": False, "run.steps": 2}).dir
    rewards = [e["reward"] for n in (1, 2) for e in lines((folder / f"episodes/step-00000{n}.jsonl").read_text())]
    assert rewards[::4] == [24, 48, 24, 0]


def test_check(vision_runs, command):
    config = vision_runs.yaml({"data.max_pixels": 288})
    rows = lines(command("check", config, "--rows")[1])
    assert [row["images"] for row in rows[:4]] == [[[16, 16]], [[24, 12]], [[16, 16]], []]
    assert rows[0]["prompt"] == "<user><image>how many?<end><assistant>"
    code, report, _ = command("check", config)
    assert code == 0 and "[4 x <image>]" in report and "16 x 16" in report and "the fast path" in report


def test_eval_and_chat_repeat_the_runs_validation(vision_runs, command, monkeypatch):
    result = vision_runs.train()
    scores = json.loads(command("eval", result.dir, "--json")[1])
    assert scores["reward"]["mean"] == pytest.approx(result.metrics[-1]["val/reward"])

    wanted = [episode["reply"] for episode in lines((result.dir / "validation/step-000003.jsonl").read_text())]
    assert len(set(wanted[:3])) > 1
    asked = [{"messages": [{"role": "user", "content": "how many?"}], "images": [f"{n}.png"]} for n in (8, 9, 10)]
    asked += [{"prompt": "and this?", "images": ["8.png"]}, {"prompt": "?", "images": ["gone.png"]}]
    monkeypatch.setattr("sys.stdin", io.StringIO("".join(json.dumps(line) + "\n" for line in asked)))
    *answers, later, refused = lines(command("chat", result.dir, "rollout.max_new_tokens=6", "--json")[1])
    assert [answer["reply"] for answer in answers] == wanted[:3]
    assert "reply" in later and "gone.png is missing" in refused["error"]

    monkeypatch.setattr("sys.stdin", io.StringIO("/image 9.png\nhow many?\n"))
    assert command("chat", result.dir, "rollout.max_new_tokens=6")[1] == wanted[1] + "\n"


@pytest.mark.parametrize("family", ["idefics3", "llava", "qwen2_5_vl", "qwen3_vl", "gemma3"])
@torch.no_grad()
@pytest.mark.thorough
def test_an_export_computes_what_the_run_did_on_pictures(family, vision_runs, model_of, command):
    with torch.enable_grad():
        folder = vision_runs.train({"model.path": model_of(family), "tuner": EVERY_PART}).dir
    seeing, (config, checkpoint) = VisionSetup(model_of(family)), open_run(folder)
    groups = seeing.groups()
    wanted = load_trained(config, seeing.policy.backend, checkpoint, seeing.processing).policy.logprobs(groups, 1.0)
    assert command("export", folder, "merged")[0] == command("export", folder, "adapter", "--adapter")[0] == 0
    load = transformers.AutoModelForImageTextToText.from_pretrained
    assert (seeing.one_at_a_time(TASKS, groups, network=load(model_of(family))) - wanted).abs().max() > 0.01
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.AutoPeftModel.from_pretrained("adapter").eval()
    for network in (load("merged"), adapted, etude.load(folder)[0]):
        assert_close(seeing.one_at_a_time(TASKS, groups, network=network), wanted, atol=3e-4, rtol=0)
    assert VisionSetup(str(vision_runs.folder / "merged")).groups() == groups


def test_the_exported_processor_keeps_the_runs_bound(vision_runs, command):
    folder = vision_runs.train({"data.max_pixels": 256}).dir
    assert command("export", folder, "out")[0] == 0
    asked = [{"role": "user", "content": [{"type": "image", "image": noise(0)}, {"type": "text", "text": "?"}]}]
    for processor in (transformers.AutoProcessor.from_pretrained("out"), etude.load(folder)[1]):
        inputs = processor.apply_chat_template(asked, tokenize=True, return_dict=True, return_tensors="pt")
        assert inputs["pixel_values"].shape[1] == 1


def count_blobs(image, colour):
    """Each circle lies within a cell of its own, and covers that cell's centre."""
    return int((np.asarray(image)[64::128, 64::128] == colour).all(-1).sum())


def test_shapes_have_true_answers_and_held_out_pictures_of_their_own(model_of):
    small = [f"model.path={model_of('llava')}", "data.generator.pictures=6", "data.generator.val_size=60"]
    supply = make_plan(load_config("shapes", small)).sources
    held_out, trained = supply.validation, supply.source.take(30)
    for task in held_out + trained:
        assert count_blobs(task.images[0], COLOURS[task.prompt.split()[2]]) == int(task.answer)
    assert len({task.images for task in trained}) == 6
    assert not {task.images for task in trained} & {task.images for task in held_out}
    assert max(Counter(task.answer for task in held_out).values()) < 20


@pytest.mark.real_model
def test_the_real_model_takes_a_step_on_shapes(command, tmp_path):
    small = ("data.generator.val_size=2", "data.generator.pictures=1", "data.rollout_batch_size=2", "run.steps=1")
    code, _, error = command("train", "shapes", *small, f"run.dir={tmp_path}/run")
    assert code == 0 and "plain padded path" not in error, error
    step = lines((tmp_path / "run/metrics.jsonl").read_text())[-1]
    assert step["sampler/logprob_gap"] < 0.1 and 2 * 64 < step["tokens/prompt"] < 2 * 100
