"""Exports a run's model, as a folder for plain transformers or PEFT, as a GGUF file, or as Python objects."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from etude.api.export.base_files import copy_tokenizer, keep_base_configs
from etude.api.export.chained import check_joinable, earlier_adapters, is_chained, joined
from etude.api.export.destination import check_destination, written_whole
from etude.api.export.hub import HubRepository
from etude.api.export.probes import PROBE, check_equal, logits_of, probe_inputs
from etude.api.export.prompting import runs_prompting, turn_ends
from etude.config.loading import replace
from etude.config.tree import Config
from etude.errors import RunError, UserError, require_extra
from etude.loading.policies import load_trained, load_tuned, merged, reward_head
from etude.loading.prompting import tokenizer_source
from etude.model.backend import Backend, choose_backend
from etude.model.heads import as_classifier
from etude.model.loading import (
    load_network,
    load_tokenizer,
    open_network,
    set_precision,
    without_progress_bars,
)
from etude.model.policy import Policy
from etude.model.quantization import make_plain, widened_when_read
from etude.model.vision.parts import reads_images
from etude.model.vision.processing import copy_processor
from etude.runs.checkpoints import Checkpoint
from etude.runs.model_card import model_card
from etude.runs.opening import lineage, open_run
from etude.system.removal import remove_files
from etude.tuners.base import Unmergeable
from etude.types import Trajectory

log = logging.getLogger("etude")

_EXACT = Backend(torch.device("cpu"), torch.float32)
_GGUF_TYPES = {None: "f16", "bfloat16": "bf16", "float32": "f32"}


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
    tokenizer, processing = runs_prompting(config)
    network = make_plain(tuner.network).requires_grad_(False)
    if config.algorithm.kind == "reward_model":
        network = as_classifier(network, reward_head(network, chosen), _padding(tokenizer))
    else:
        _stop_at_a_turns_end(network, tokenizer, config)
    return network, processing.processor if processing else tokenizer


def export(
    config: Config,
    checkpoint: Checkpoint,
    out: Path,
    *,
    adapter: bool,
    dtype: str | None,
    overwrite: bool,
    quantize: str | None = None,
    push_to_hub: str | None = None,
    public: bool = False,
) -> None:
    """Writes the checkpoint to `out`, as a GGUF file if its name ends so, and uploads it if that is asked for."""
    as_gguf = out.suffix.lower() == ".gguf"
    mistakes = {
        "--quantize is for a GGUF file. Give OUT a name that ends in .gguf.": quantize and not as_gguf,
        "--quantize and --dtype both say how the weights are stored. Keep one.": quantize and dtype,
        "A GGUF file holds the whole model. Remove --adapter, or export a folder.": adapter and as_gguf,
        "--public is for --push-to-hub OWNER/NAME.": public and push_to_hub is None,
    }
    if made := [message for message, is_made in mistakes.items() if is_made]:
        raise UserError(made[0])
    hub = None
    if push_to_hub is not None:
        hub = HubRepository(push_to_hub, out, is_file=as_gguf, public=public, overwrite=overwrite)
    if as_gguf:
        require_extra("gguf", "gguf", "GGUF export")
        from etude.api.export.gguf import export_gguf

        export_gguf(config, checkpoint, out, (quantize or _GGUF_TYPES[dtype]).lower(), overwrite=overwrite)
    else:
        _export_folder(config, checkpoint, out, adapter=adapter, dtype=dtype, overwrite=overwrite)
    if hub:
        hub.push(model_card(config, checkpoint, adapter=False, gguf=out.name), f"Add step {checkpoint.step}")


def _export_folder(
    config: Config, checkpoint: Checkpoint, out: Path, *, adapter: bool, dtype: str | None, overwrite: bool
) -> None:
    """Writes the checkpoint's model, or its adapter, to the folder `out`.

    The files appear there only after they have been loaded again and shown to give the same logits.
    """
    check_destination(out, config, overwrite)
    scoring = config.algorithm.kind == "reward_model"
    if adapter and scoring:
        raise UserError("A reward model exports only as a whole sequence classifier. Export it without --adapter.")
    if adapter and is_chained(config):
        check_joinable(config)
    config = replace(config, {"model.fast_path": False})
    usual = torch.float32 if adapter else choose_backend("cpu", config.model.dtype).dtype
    precision = getattr(torch, dtype) if dtype else usual
    with written_whole(out) as folder:
        error, learned = _write(config, checkpoint, folder, precision, adapter=adapter)
        if adapter and precision == torch.float32 and is_chained(config) and error > learned / 2:
            log.warning(
                "The last stage trained on merged weights that were rounded, which one adapter cannot reproduce. The "
                "error is large beside what was learned, so prefer an export without --adapter."
            )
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
    backend, (tokenizer, processing) = choose_backend("cpu", config.model.dtype), runs_prompting(config)
    tuned, probe = load_tuned(config, backend), probe_inputs(tokenizer, None if scoring else processing)
    vision = reads_images(tuned.policy.network.config)
    network = set_precision(tuned.policy.network, torch.float32)
    head = reward_head(network, checkpoint) if scoring else None
    start = logits_of(network, probe)
    tuned.restore(checkpoint)
    trained = logits_of(network, probe)

    if adapter:
        from etude.tuners.peft_layers import with_adapter, write_adapter

        files, kind = tuned.tuner.as_peft(), type(network) if vision else None
        del tuned, network
        exact, quantize = trained, lineage(config)[-1].model.quantize
        if is_chained(config):  # in bfloat16 each merge was rounded, so the files are held to the chain in float32
            files, backend = joined([*earlier_adapters(config, _EXACT), files]), _EXACT
            exact = logits_of(load_trained(config, _EXACT, checkpoint).policy.network, probe)
        for stage in dict.fromkeys([torch.float32, precision]):  # float32 first, to tell a bug from rounding
            write_adapter(files, folder, base, stage, kind)
            untuned = set_precision(load_network(base, backend, quantize), torch.float32)
            written = logits_of(with_adapter(untuned, folder), probe)
            if stage == torch.float32:
                check_equal(written, exact)
        if quantize:
            del untuned
            widened = with_adapter(set_precision(open_network(base, backend), torch.float32), folder)
            gap = (logits_of(widened, probe) - trained).abs().mean()
            log.info(
                f"Load the base in {quantize}, as it was trained. On the base as it was published, this "
                f"adapter's logits are {gap:.2g} from the trained model's."
            )
    elif head:
        whole = Trajectory((*probe["input_ids"][0].tolist(), 0), (probe["input_ids"].shape[1],), ())
        start, trained = torch.zeros(1), head(Policy(network, _EXACT, fast=False).states([[whole]])).detach()
        classifier = as_classifier(merged(tuned.tuner, torch.float32), head, _padding(tokenizer))
        check_equal(logits_of(classifier, probe), trained)
        _save(set_precision(classifier, precision), base, folder)
        del tuned, network, classifier
        with without_progress_bars():
            reloaded = transformers.AutoModelForSequenceClassification.from_pretrained(
                folder, dtype=torch.float32, use_kernels=False
            )
        written = logits_of(reloaded, probe)
        if precision == torch.float32:
            check_equal(written, trained)
    else:
        check_equal(logits_of(merged(tuned.tuner, torch.float32), probe), trained)
        _stop_at_a_turns_end(network, tokenizer, config)
        _save(set_precision(network, precision), base, folder)
        rounded = logits_of(widened_when_read(network), probe)
        # Some buffers, such as Gemma's embedding scale, are not saved but rebuilt in the precision of loading.
        narrow = {name: buffer for name, buffer in network.named_buffers() if buffer.dtype == torch.bfloat16}
        del tuned, network
        reloaded = open_network(str(folder), _EXACT)
        for name, buffer in narrow.items():
            reloaded.get_buffer(name).copy_(buffer)
        written = logits_of(reloaded, probe)
        check_equal(written, rounded)

    copy_tokenizer(tokenizer_source(config), tokenizer, folder)
    if load_tokenizer(str(folder)).encode(PROBE) != tokenizer.encode(PROBE):
        raise RunError("The exported tokenizer gives other tokens than the run's. Nothing was written.")
    if vision:
        copy_processor(base, folder, processing)
    (folder / "README.md").write_text(model_card(config, checkpoint, adapter=adapter, vision=vision), encoding="utf-8")
    return (written - trained).abs().mean().item(), (trained - start).abs().mean().item()


def _save(network: Any, base: str, folder: Path) -> None:
    with without_progress_bars():
        make_plain(network).save_pretrained(folder)
    keep_base_configs(base, folder)


def _stop_at_a_turns_end(network: Any, tokenizer: Any, config: Config) -> None:
    network.generation_config.eos_token_id = sorted(turn_ends(network, tokenizer, config)) or None


def _padding(tokenizer: Any) -> int | None:
    """Returns the pad token id for a sequence classifier, or None if there is no safe one.

    A classifier scores the last token that is not padding, so a conversation must not end with the pad token.
    """
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant")]
    ending = tokenizer.apply_chat_template(turns, tokenize=False) if tokenizer.chat_template else ""
    return None if not tokenizer.pad_token or ending.endswith(tokenizer.pad_token) else int(tokenizer.pad_token_id)
