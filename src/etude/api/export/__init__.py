"""Exports a run's model, as a folder for plain transformers or PEFT, or as Python objects."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from etude.api.export.base_files import copy_tokenizer, keep_base_configs
from etude.api.export.chat_template import set_runs_template
from etude.api.export.destination import check_destination, written_whole
from etude.chat.reply_format import ReplyFormat
from etude.chat.template import ChatTemplate
from etude.config.loading import replace
from etude.config.tree import Config
from etude.errors import RunError, UserError
from etude.loading.policies import load_trained, load_tuned, merged, reward_head
from etude.loading.prompting import load_prompting, tokenizer_source
from etude.model.backend import Backend, choose_backend
from etude.model.heads import as_classifier
from etude.model.loading import (
    load_network,
    load_tokenizer,
    open_network,
    set_precision,
    stop_tokens,
    without_progress_bars,
)
from etude.model.policy import Policy
from etude.model.quantization import make_plain, widened_when_read
from etude.model.vision.parts import reads_images
from etude.model.vision.processing import Processing, copy_processor, sample_image, token_types
from etude.runs.checkpoints import Checkpoint
from etude.runs.model_card import model_card
from etude.runs.opening import lineage, open_run, starting_run
from etude.system.removal import remove_files
from etude.tuners.base import Unmergeable
from etude.types import Trajectory

log = logging.getLogger("etude")

_PROBE = "A baker has 12 eggs and buys 30 more. How many eggs does she have? She has 12 + 30 = 42 eggs."
_EXACT = Backend(torch.device("cpu"), torch.float32)
_TOLERANCE = 1e-3  # relative to the largest logit, in float32


def load(run_dir: str | os.PathLike[str], checkpoint: str | int = "last") -> tuple[Any, Any]:
    """Returns a run's trained model and its tokenizer, as transformers objects.

    `checkpoint` is `last`, `best` or a step. For a vision-language model, the processor takes the tokenizer's place.
    The tuner is merged into the weights, except for ReFT, which cannot be merged and stays on the model as hooks. A
    reward model is returned as a sequence classifier. Quantised weights are widened to the run's precision.
    """
    config, chosen = open_run(Path(run_dir).expanduser(), str(checkpoint))
    backend = choose_backend(config.model.device, config.model.dtype)
    tuner = load_trained(replace(config, {"model.fast_path": False}), backend, chosen).tuner
    with suppress(Unmergeable):
        merged(tuner, backend.dtype)
    tokenizer, processing = _prompting(config)
    network = make_plain(tuner.network).requires_grad_(False)
    if config.algorithm.kind == "reward_model":
        network = as_classifier(network, reward_head(network, chosen), _padding(tokenizer))
    else:
        _stop_at_a_turns_end(network, tokenizer, config)
    return network, processing.processor if processing else tokenizer


def export(
    config: Config, checkpoint: Checkpoint, out: Path, *, adapter: bool, dtype: str | None, overwrite: bool
) -> None:
    """Writes the checkpoint's model, or its adapter, to the folder `out`.

    The files appear there only after they have been loaded again and shown to give the same logits.
    """
    check_destination(out, config, overwrite)
    scoring = config.algorithm.kind == "reward_model"
    if adapter and scoring:
        raise UserError("A reward model exports only as a whole sequence classifier. Export it without --adapter.")
    if adapter and (starting_run(config) or (config.model.adapter and config.tuner.kind != "peft")):
        raise UserError(
            "This run started from merged weights that exist in no folder, so an adapter would have no base to go on. "
            "Export it without --adapter."
        )
    config = replace(config, {"model.fast_path": False})
    usual = torch.float32 if adapter else choose_backend("cpu", config.model.dtype).dtype
    precision = getattr(torch, dtype) if dtype else usual
    with written_whole(out) as folder:
        error, learned = _write(config, checkpoint, folder, precision, adapter=adapter)
        if precision != torch.float32 and error > learned / 2:
            if dtype:
                log.warning("The rounding error is large beside what was learned. --dtype float32 has none.")
            else:
                log.info("bfloat16 would round away much of what was learned, so the export is in float32.")
                remove_files(folder, [file.name for file in folder.glob("model*.safetensors*")])
                precision = torch.float32
                error, learned = _write(config, checkpoint, folder, precision, adapter=adapter)
    log.info(
        f"Wrote step {checkpoint.step} to {out}, in {str(precision).removeprefix('torch.')}. Its logits are within "
        f"{error:.2g} of the trained model's on average, and training moved them by {learned:.2g}."
    )


def _write(
    config: Config, checkpoint: Checkpoint, folder: Path, precision: torch.dtype, *, adapter: bool
) -> tuple[float, float]:
    """Writes and checks all of an export's files.

    Returns the mean distance of the trained model's logits from the export's, and from the starting model's.
    """
    scoring, base = config.algorithm.kind == "reward_model", lineage(config)[-1].model.path
    backend, (tokenizer, processing) = choose_backend("cpu", config.model.dtype), _prompting(config)
    tuned, probe = load_tuned(config, backend), _probe(tokenizer, None if scoring else processing)
    vision = reads_images(tuned.policy.network.config)
    network = set_precision(tuned.policy.network, torch.float32)
    head = reward_head(network, checkpoint) if scoring else None
    start = _logits(network, probe)
    tuned.restore(checkpoint)
    trained = _logits(network, probe)

    if adapter:
        from etude.tuners.peft_layers import with_adapter, write_adapter

        files, kind = tuned.tuner.as_peft(), type(network) if vision else None
        del tuned, network
        for stage in dict.fromkeys([torch.float32, precision]):  # float32 first, to tell a bug from rounding
            write_adapter(files, folder, config.model.path, stage, kind)
            untuned = set_precision(load_network(config.model.path, backend, config.model.quantize), torch.float32)
            written = _logits(with_adapter(untuned, folder), probe)
            if stage == torch.float32:
                _check_equal(written, trained)
        if config.model.quantize:
            del untuned
            widened = with_adapter(set_precision(open_network(config.model.path, backend), torch.float32), folder)
            log.info(
                f"Load the base in {config.model.quantize}, as it was trained. On the base as it was published, this "
                f"adapter's logits are {(_logits(widened, probe) - trained).abs().mean():.2g} from the trained model's."
            )
    elif head:
        whole = Trajectory((*probe["input_ids"][0].tolist(), 0), (probe["input_ids"].shape[1],), ())
        start, trained = torch.zeros(1), head(Policy(network, _EXACT, fast=False).states([[whole]])).detach()
        classifier = as_classifier(merged(tuned.tuner, torch.float32), head, _padding(tokenizer))
        _check_equal(_logits(classifier, probe), trained)
        _save(set_precision(classifier, precision), base, folder)
        del tuned, network, classifier
        with without_progress_bars():
            reloaded = transformers.AutoModelForSequenceClassification.from_pretrained(
                folder, dtype=torch.float32, use_kernels=False
            )
        written = _logits(reloaded, probe)
        if precision == torch.float32:
            _check_equal(written, trained)
    else:
        _check_equal(_logits(merged(tuned.tuner, torch.float32), probe), trained)
        _stop_at_a_turns_end(network, tokenizer, config)
        _save(set_precision(network, precision), base, folder)
        rounded = _logits(widened_when_read(network), probe)
        # Some buffers, such as Gemma's embedding scale, are not saved but rebuilt in the precision of loading.
        narrow = {name: buffer for name, buffer in network.named_buffers() if buffer.dtype == torch.bfloat16}
        del tuned, network
        reloaded = open_network(str(folder), _EXACT)
        for name, buffer in narrow.items():
            reloaded.get_buffer(name).copy_(buffer)
        written = _logits(reloaded, probe)
        _check_equal(written, rounded)

    copy_tokenizer(tokenizer_source(config), tokenizer, folder)
    if load_tokenizer(str(folder)).encode(_PROBE) != tokenizer.encode(_PROBE):
        raise RunError("The exported tokenizer gives other tokens than the run's. Nothing was written.")
    if vision:
        copy_processor(base, folder, processing)
    (folder / "README.md").write_text(model_card(config, checkpoint, adapter=adapter, vision=vision), encoding="utf-8")
    return (written - trained).abs().mean().item(), (trained - start).abs().mean().item()


def _save(network: Any, base: str, folder: Path) -> None:
    with without_progress_bars():
        make_plain(network).save_pretrained(folder)
    keep_base_configs(base, folder)


def _prompting(config: Config) -> tuple[Any, Processing | None]:
    tokenizer, processing = load_prompting(config)
    set_runs_template(tokenizer, config.data, scoring=config.algorithm.kind == "reward_model")
    if isinstance(processing, str):
        return tokenizer, None
    processing.processor.chat_template = tokenizer.chat_template
    return tokenizer, processing


def _stop_at_a_turns_end(network: Any, tokenizer: Any, config: Config) -> None:
    stops = stop_tokens(network, tokenizer) | ReplyFormat(ChatTemplate(tokenizer, None, config.data)).stop_tokens
    network.generation_config.eos_token_id = sorted(stops) or None


def _padding(tokenizer: Any) -> int | None:
    """Returns the pad token id for a sequence classifier, or None if there is no safe one.

    A classifier scores the last token that is not padding, so a conversation must not end with the pad token.
    """
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant")]
    ending = tokenizer.apply_chat_template(turns, tokenize=False) if tokenizer.chat_template else ""
    return None if not tokenizer.pad_token or ending.endswith(tokenizer.pad_token) else int(tokenizer.pad_token_id)


def _probe(tokenizer: Any, processing: Processing | None) -> dict[str, Tensor]:
    """Returns the inputs on which logits are compared.

    They include an image if the model takes one, so that the vision encoder and the aligner are checked too.
    """
    tokens = torch.tensor([tokenizer.encode(_PROBE)])
    if processing is None:
        return {"input_ids": tokens}
    inputs = processing.smallest().inputs([sample_image()])
    tokens = torch.cat([inputs["input_ids"], tokens], dim=1)
    return token_types(inputs, tokens) | {"input_ids": tokens}


@torch.no_grad()
def _logits(network: Any, probe: dict[str, Tensor]) -> Tensor:
    logits: Tensor = network(**probe, use_cache=False).logits
    return logits


def _check_equal(found: Tensor, wanted: Tensor) -> None:
    gap = (found - wanted).abs().max()
    if not gap <= _TOLERANCE * wanted.abs().max():
        raise RunError(f"The exported model's logits differ from the trained one's by {gap:.2g}. Nothing was written.")
