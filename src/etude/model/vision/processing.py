"""Wraps a model's own processor, within the run's pixel bounds.

It gives an image's tensors, and its spelling: the placeholder text that the image expands to in a prompt.
"""

import copy
import hashlib
import json
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor
from transformers.image_utils import SizeDict

from etude.errors import RunError, UserError
from etude.images.decoding import encode
from etude.images.image_ref import ImageRef
from etude.model.loading import explained, find_file
from etude.model.vision.bounds import bound
from etude.model.vision.parts import FAST_VISION_FAMILIES, MULTI_AXIS_FAMILIES, TILING_FAMILIES, placeholder_tokens

_SETTINGS_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_APART = "1234"  # separates images in a text, so that their spellings can be split apart
_KEPT_SPELLINGS = 1024


class Processing:
    def __init__(
        self, path: str, architecture: Any, tokenizer: Any, min_pixels: int | None, max_pixels: int | None
    ) -> None:
        self._family, self._tokenizer = architecture.model_type, tokenizer
        with explained(path, "image processor"):
            self.processor = processor = _load(path, architecture, tokenizer)
            self.token: str = getattr(processor, "boi_token", None) or processor.image_token
            """The token that a chat template writes for one image."""
            self._hold_to(min_pixels, max_pixels)
            self.smallest().spell([sample_image().size])
        placeholders = tokenizer.convert_ids_to_tokens(list(placeholder_tokens(architecture)))
        self.reserved: tuple[str, ...] = tuple(sorted({self.token, *filter(None, placeholders)}))
        start, end = (getattr(architecture, f"vision_{side}_token_id", None) for side in ("start", "end"))
        fences = tokenizer.convert_ids_to_tokens([start, end]) if start and end else ()
        self.fenced_token = self.token.join(fences) if fences and all(fences) else self.token

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.processor.to_json_string().encode()).hexdigest()

    def smallest(self) -> "Processing":
        """Returns a copy that makes images as small as it can, for a quick check."""
        small = copy.copy(self)
        small.processor = copy.copy(self.processor)
        small.processor.image_processor = copy.deepcopy(self.processor.image_processor)
        small._hold_to(None, 128 * 128)
        return small

    def spell(self, sizes: Sequence[tuple[int, int]]) -> list[str]:
        """Returns the text that replaces `token` for each image of a prompt, given their sizes.

        Raises `ValueError` if the processor refuses them.
        """
        if self._family in FAST_VISION_FAMILIES:  # these treat each image alone
            return [self._spelled([size])[0] for size in sizes]
        return self._spelled(sizes)

    def unexpanded(self, tokens: Sequence[int], sizes: Sequence[tuple[int, int]]) -> list[int]:
        """Returns `tokens` with each image's spelling collapsed to one placeholder, for a server that expands it."""
        left, done = list(tokens), []
        for spelling in self.spell(sizes):
            spelled = self._tokenizer.encode(spelling, add_special_tokens=False)
            start = next(
                (at for at in range(len(left)) if left[at] == spelled[0] and left[at : at + len(spelled)] == spelled),
                None,
            )
            if start is None:
                raise RunError(f"{self._family} prompts with images cannot be sent to vLLM. Use the native engine.")
            done += [*left[:start], self._tokenizer.convert_tokens_to_ids(self.token)]
            left = left[start + len(spelled) :]
        return done + left

    def pixels(self, image: ImageRef) -> dict[str, Tensor]:
        """Returns one image's inputs to `get_image_features`, on the fast path.

        It uses no tokenizer, so any thread may call it.
        """
        return dict(self.processor.image_processor([image.load()], return_tensors="pt"))

    def inputs(self, images: Sequence[ImageRef]) -> dict[str, Tensor]:
        """Returns the model's inputs for a prompt that holds just these images."""
        return self._process([image.load() for image in images])

    def _hold_to(self, least: int | None, most: int | None) -> None:
        self._spellings: dict[Hashable, list[str]] = {}
        self.bounded = bound(self.processor.image_processor, self._family, least, most)
        for name, value in self.bounded.settings.items():
            setattr(self.processor.image_processor, name, SizeDict(**value) if name == "size" else value)

    def _process(self, images: list[Image.Image]) -> dict[str, Tensor]:
        text = _APART.join(["", *[self.token] * len(images), ""])
        return dict(self.processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt"))

    def _spelled(self, sizes: Sequence[tuple[int, int]]) -> list[str]:
        key = tuple(map(self._shape_class, sizes))
        if key not in self._spellings:
            if len(self._spellings) == _KEPT_SPELLINGS:
                self._spellings.clear()
            inputs = self._process([Image.new("RGB", size, "white") for size in sizes])
            ids = inputs["input_ids"][0].tolist()
            text = self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
            before, *spellings, after = text.split(_APART)
            if (before + after).strip() or len(spellings) != len(sizes) or "cross_attention_mask" in inputs:
                raise UserError(
                    f"model.path: {self._family} models do not take each image at its place among the tokens, "
                    "so Etude cannot train them on images. Choose another model."
                )
            self._spellings[key] = [one.strip(" ") for one in spellings]  # some tokenizers add a space after a tag
        return self._spellings[key]

    def _shape_class(self, size: tuple[int, int]) -> Hashable:
        """Returns a key that is equal for image sizes with the same spelling.

        A data set with many sizes then need not be processed just to count its tokens.
        """
        images = self.processor.image_processor
        if self._family in (*TILING_FAMILIES, *MULTI_AXIS_FAMILIES):
            patches: Hashable = images.get_number_of_image_patches(size[1], size[0], {})
            return patches
        return () if self._family == "llava" and getattr(images, "do_center_crop", False) else size


def sample_image() -> ImageRef:
    """Returns a test image that is not square, and in which no two regions look alike."""
    ramps = (Image.linear_gradient("L"), Image.linear_gradient("L").rotate(90), Image.radial_gradient("L"))
    return ImageRef.of(encode(Image.merge("RGB", ramps).resize((128, 96))))


def token_types(inputs: dict[str, Tensor], tokens: Tensor) -> dict[str, Tensor]:
    """Adapts the result of `Processing.inputs` to `tokens`, by rebuilding its token type ids.

    `input_ids` and `attention_mask` are left out.
    """
    ids = inputs["input_ids"]
    made = {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask")}
    for name in [name for name in made if name.endswith("token_type_ids")]:
        made[name] = torch.isin(tokens.cpu(), ids[inputs[name] != 0]).long()
    return made


def processor_chat_template(path: str) -> str | None:
    """Returns the template in chat_template.json, if any. Older models keep it there, where tokenizers miss it."""
    file = None if find_file(path, "chat_template.jinja") else find_file(path, "chat_template.json")
    with explained(path, "chat template"):
        return str(json.loads(Path(file).read_bytes())["chat_template"]) if file else None


def copy_processor(path: str, folder: Path, processing: Processing | None) -> None:
    """Copies the processor's files to `folder` with the run's pixel bounds, so that an export sees images alike."""
    changes = processing.bounded.settings if processing else {}
    for name in _SETTINGS_FILES:
        if (file := find_file(path, name)) is None:
            continue
        whole = json.loads(Path(file).read_bytes())
        settings = (whole if name == _SETTINGS_FILES[0] else whole.get("image_processor")) or {}
        for older in ("min_pixels", "max_pixels") if "size" in changes else ():
            settings.pop(older, None)
        settings.update(changes)
        (folder / name).write_text(json.dumps(whole, indent=2) + "\n", encoding="utf-8")


def _load(path: str, architecture: Any, tokenizer: Any) -> Any:
    # SmolVLM's own class adds only video to Idefics3's, and needs two more packages for that.
    whole: Any = transformers.Idefics3Processor if architecture.model_type in TILING_FAMILIES else _class_named_in(path)
    whole = whole or transformers.PROCESSOR_MAPPING[type(architecture)]
    # Video processors need torchvision, and no video is ever given.
    names = [name for name in whole.get_attributes() if name != "video_processor"]
    if whole.get_attributes()[: len(names)] == names:
        blind = {"get_attributes": classmethod(lambda _: names), "video_processor": None}
        whole = type(whole.__name__, (whole,), blind)
    processor = whole.from_pretrained(path, tokenizer=tokenizer, trust_remote_code=False)
    # older model folders lack these settings
    if architecture.model_type.startswith("llava") and getattr(processor, "patch_size", 1) is None:
        processor.patch_size = architecture.vision_config.patch_size
        processor.vision_feature_select_strategy = architecture.vision_feature_select_strategy
        processor.num_additional_image_tokens = int(architecture.vision_config.model_type == "clip_vision_model")
    return processor


def _class_named_in(path: str) -> Any:
    """Returns the processor class that the model's files name, which may be another family's, as Pixtral's is."""
    for file in filter(None, (find_file(path, name) for name in _SETTINGS_FILES[:2])):
        if name := json.loads(Path(file).read_bytes()).get("processor_class"):
            return getattr(transformers, name, None)
    return None
