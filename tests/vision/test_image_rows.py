"""Rows with images, from a file to the prompt's tokens."""

import base64
import csv
import json
import random
import shutil

import datasets
import pytest
import transformers
from tiny_runs import write_rows
from tiny_vision import FAST, ID, VisionSetup, noise, placeholders

from etude.config.loading import load_config, replace
from etude.errors import UserError
from etude.loading.plan import make_plan
from etude.model.vision.bounds import bound
from etude.types import Task

ASKED = "<user><image>what?<end><assistant>"


@pytest.fixture
def plan(tmp_path, model_of):
    (tmp_path / "pictures").mkdir()
    for seed in range(4):
        noise(seed, (40, 20)).save(tmp_path / f"pictures/{seed}.png")

    def make(rows, family="idefics3", **data):
        file = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else str(rows)
        return make_plan(load_config({"model": {"path": model_of(family)}, "data": {"train_files": file, **data}}))

    return make


def prompts(plan):
    return [plan.renderer.render(task) for task in plan.data.rows]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_each_trainers_way_of_writing_a_row_gives_the_same_prompt(plan, tmp_path):
    path, words = "pictures/0.png", {"type": "text", "text": "what?"}
    uri = "data:image/png;base64," + base64.b64encode((tmp_path / path).read_bytes()).decode()
    rows = [
        {"prompt": "what?", "images": [path]},
        {"prompt": "<image>what?", "image": path},
        {"prompt": "what?", "images": None, "image": path},
        {"prompt": [{"role": "user", "content": "<image>what?"}], "images": [{"bytes": None, "path": path}]},
        {"prompt": user({"type": "image", "text": None}, words), "images": [uri]},
        {"prompt": user({"type": "image", "image": path}, words)},
        {"prompt": user({"type": "image_url", "image_url": {"url": uri}}, words)},
    ]
    first, *others = prompts(plan(rows))
    assert (first.text, first.images[0].size) == (ASKED, (40, 20))
    assert others == [first] * 6

    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Question", "Image"], ["what?", path], ["what?", repr([path])]])
    assert prompts(plan(tmp_path / "rows.csv")) == [first] * 2
    keyed = plan(
        [{"prompt": "what?", "about": {"photo": "0.png"}}], image_key="about.photo", image_dir=tmp_path / "pictures"
    )
    assert prompts(keyed) == [first]


def test_pil_images_in_parquet_and_arrow(plan, tmp_path):
    features = datasets.Features(problem=datasets.Value("string"), images=datasets.List(datasets.Image()))
    table = datasets.Dataset.from_dict({"problem": ["what?", "none"], "images": [[noise(5)], []]}, features)
    table.to_parquet(tmp_path / "rows.parquet")
    table.save_to_disk(tmp_path / "saved")
    for name in ("rows.parquet", "saved"):
        with_image, without = plan(tmp_path / name).data.rows
        assert with_image.images[0].tobytes() == noise(5).tobytes()
        assert not without.images and "images" not in with_image.extra


def test_text_rows_stand_among_image_rows(plan):
    empty = [{"images": None}, {"images": []}, {"images": ""}, {"image": {"bytes": None, "path": None}}, {}]
    made = plan([{"prompt": "what?"} | cells for cells in [*empty, {"images": ["pictures/0.png"]}]])
    assert [prompt.text for prompt in prompts(made)] == [ASKED.replace("<image>", "")] * 5 + [ASKED]


def test_marks_place_several_images_and_survive_format_prompt(plan, tmp_path):
    (template := tmp_path / "format.jinja").write_text("look {{ content }}.")
    rows = [{"prompt": text, "images": ["pictures/1.png", "pictures/0.png"]} for text in ("a<image>b<image>", "c")]
    marked, unmarked = prompts(plan(rows, "qwen3_vl", format_prompt=template))
    place = "<|vision_start|><|image_pad|><|vision_end|>"
    assert marked.text == f"<user>look a{place}b{place}.<end><assistant>"
    assert unmarked.text == f"<user>{place}{place}look c.<end><assistant>"
    assert [one.load().tobytes() for one in marked.images] == [noise(n, (40, 20)).tobytes() for n in (1, 0)]


def test_a_template_for_plain_text_still_gets_the_images(plan, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{% for m in messages %}{{ m.content }}.{% endfor %}")
    rows = [{"prompt": "what?", "image": "pictures/0.png"}]
    assert prompts(plan(rows, chat_template=template))[0].text == "<image>what?."
    assert (
        prompts(plan(rows, "qwen3_vl", chat_template="off"))[0].text
        == "<|vision_start|><|image_pad|><|vision_end|>what?"
    )


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "<image><image>?", "image": "pictures/0.png"}, "2 <image> marks for 1 image"),
        ({"prompt": "<image>?"}, "1 <image> mark for 0 images"),
        ({"prompt": "<|video_pad|>?", "image": "pictures/0.png"}, "keeps for images"),
        ({"prompt": "?", "image": "pictures/9.png"}, "9.png is missing"),
        ({"prompt": "?", "image": "pictures"}, "not a file"),
        ({"prompt": "?", "image": "rows.jsonl"}, "not an image"),
        ({"prompt": user({"type": "image"})}, "an image part, and the row has no image"),
        ({"prompt": "?", "image": 7}, "none of a path"),
        ({"prompt": "?", "image": "http://127.0.0.1/a.png"}, "image_urls.allow"),
        ({"prompt": "?", "image": "thin.png"}, "aspect ratio"),
    ],
)
def test_a_bad_image_names_its_row(row, cause, plan, tmp_path):
    noise(0, (900, 2)).save(tmp_path / "thin.png")
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{cause}"):
        plan([{"prompt": "fine"}, row], "qwen2_5_vl")


def test_a_text_model_refuses_images_and_takes_a_mark_as_text(plan, tiny_model):
    config = replace(plan([{"prompt": "?", "image": "pictures/0.png"}]).config, {"model.path": tiny_model})
    with pytest.raises(UserError, match=r"line 1: .*reads text only"):
        make_plan(config)
    with open(config.data.train_files[0].path, "w") as file:  # noqa: PTH123
        json.dump({"prompt": "<image>?"}, file)
    assert prompts(make_plan(config))[0].text == "<user><image>?<end><assistant>"


def test_a_processor_that_cannot_load_matters_only_for_images(plan, model_of, tmp_path):
    config = plan([{"prompt": "?", "image": "pictures/0.png"}]).config
    (shutil.copytree(model_of("idefics3"), tmp_path / "model") / "preprocessor_config.json").unlink()
    with pytest.raises(UserError, match="cannot load the image processor"):
        make_plan(replace(config, {"model.path": str(tmp_path / "model")}))
    text_rows = write_rows(tmp_path / "text.jsonl", [{"prompt": "?"}])
    on_text = make_plan(replace(config, {"model.path": str(tmp_path / "model"), "data.train_files": text_rows}))
    assert prompts(on_text)[0].text == "<user>?<end><assistant>"


def test_an_older_llava_folder_gets_its_patch_size_from_the_model(model_of, tmp_path):
    (shutil.copytree(model_of("llava"), tmp_path / "model") / "processor_config.json").unlink()
    assert VisionSetup(str(tmp_path / "model")).groups() == VisionSetup(model_of("llava")).groups()


def test_a_rare_mark_in_a_file_of_text_is_text(plan):
    rows = [{"prompt": "a"}, {"prompt": "b"}, {"prompt": "svg has <image>?"}]
    assert prompts(plan(rows, "qwen3_vl"))[2].text == "<user>svg has <image>?<end><assistant>"
    with pytest.raises(UserError, match="line 3: the prompt has 1 <image> mark for 0 images"):
        plan([*rows, {"prompt": "c", "image": "pictures/0.png"}], "qwen3_vl")


def test_doubtful_images_are_warned_of(plan, tmp_path, monkeypatch, notes):
    assert "If img holds one, set data.image_key" in plan([{"prompt": "?", "img": "pictures/0.png"}]).data.warnings[0]
    monkeypatch.chdir(tmp_path / "pictures")
    assert "the one in the working folder" in plan([{"prompt": "?", "image": "0.png"}]).data.warnings[0]
    rows = [{"prompt": "?", "image": "pictures/0.png"}]
    plan(rows, min_pixels=600, max_pixels=1000)
    plan(rows, "llava_next", max_pixels=100)
    assert "The next size needs 1,280" in notes.text and "even past data.max_pixels" in notes.text


def test_a_processor_that_tiles_by_shape_is_bounded():
    images = transformers.GotOcr2ImageProcessorPil(size={"height": 16, "width": 16}, crop_to_patches=True)
    for most, tiles in ((256, 1), (1024, 3)):
        settings = bound(images, "internvl", None, most).settings
        assert len(images([noise(0, (64, 32))], **settings)["pixel_values"]) == tiles


def test_length_counts_image_tokens_and_truncation_never_cuts_them(plan):
    rows = [{"prompt": "abcdefgh<image>ijklmnop<image>?", "images": ["pictures/0.png"] * 2}, {"prompt": "short"}]
    whole = prompts(plan(rows, "llava"))[0]
    assert whole.tokens.count(ID["<image>"]) == 32 and plan(rows, "llava").longest_prompt == len(whole.tokens)
    assert plan(rows, "llava", max_prompt_length=len(whole.tokens) - 1).data.train_count == 1
    cut = prompts(plan(rows, "llava", max_prompt_length=len(whole.tokens) - 12, overlong="truncate"))[0]
    assert cut.text == "<user>abcde<image>\n<image>\n<end><assistant>"
    assert cut.tokens.count(ID["<image>"]) == 32
    with pytest.raises(UserError, match=r"images leave no room.*max_pixels"):
        plan(rows, "llava", max_prompt_length=30, overlong="truncate")


@pytest.mark.parametrize(
    ("family", "bounds", "tokens"),
    [
        ("idefics3", {}, 20),  # its processor enlarges the picture to four tiles and an overview
        ("idefics3", {"max_pixels": 256}, 4),
        ("smolvlm", {"max_pixels": 1000}, 4),
        ("smolvlm", {"max_pixels": 1279}, 4),
        ("smolvlm", {"max_pixels": 1280}, 20),
        ("qwen2_5_vl", {}, 4),
        ("qwen2_5_vl", {"max_pixels": 64}, 1),
        ("qwen3_vl", {"min_pixels": 4096}, 64),  # past the processor's own limit
    ],
)
def test_the_bounds_hold_for_the_model_too(family, bounds, tokens, model_of):
    seeing = VisionSetup(model_of(family), {f"data.{key}": value for key, value in bounds.items()})
    prompt = seeing.renderer.render(Task("?", images=[noise(0, (16, 16))]))
    assert prompt.tokens.count(placeholders(seeing.policy.network)[0]) == tokens
    assert seeing.policy.encoder.features(prompt.images[0]).states.shape[1] == tokens


@pytest.mark.parametrize("family", FAST)
@pytest.mark.sampled(every=2)
def test_any_size_is_spelled_as_the_processor_spells_it(family, model_of):
    seeing, rng = VisionSetup(model_of(family)), random.Random(0)
    for _ in range(60):
        image = noise(0, (rng.randint(4, 90), rng.randint(4, 90)))
        prompt = seeing.renderer.render(Task("a<image>b", images=[image]))
        theirs = seeing.processing.processor(text=[prompt.text], images=[[image]], add_special_tokens=False)
        assert list(prompt.tokens) == list(theirs["input_ids"][0])


def test_tasks_are_told_apart_by_the_content_of_their_images(plan, tmp_path):
    rows = [{"prompt": "what?", "image": f"pictures/{seed}.png"} for seed in range(4)]
    made = plan(rows, val_fraction=0.25)
    assert (made.data.train_count, len(made.validation), made.data.warnings) == (3, 1, [])

    before = plan(rows).data_fingerprint
    moved = shutil.copytree(tmp_path, tmp_path / "moved", ignore=shutil.ignore_patterns("moved"))
    elsewhere = plan(moved / "rows.jsonl")
    assert elsewhere.data_fingerprint == before
    assert prompts(elsewhere)[0].images[0].source.startswith(str(moved))
    noise(9, (40, 20)).save(moved / "pictures/3.png")
    assert plan(moved / "rows.jsonl").data_fingerprint != before
    (moved / "pictures/3.png").unlink()
    with pytest.raises(UserError, match=r"line 4: .*missing"):
        plan(moved / "rows.jsonl")
