"""Exports a run's model as one GGUF file, which llama.cpp runs. It needs the `gguf` extra."""

import logging
from pathlib import Path

import torch

from etude.api.export.chat_template import fix_variable
from etude.api.export.destination import check_file_destination, file_written_whole
from etude.api.export.gguf.families import Unconvertible, settings_of
from etude.api.export.gguf.tensors import gguf_tensors
from etude.api.export.gguf.vocabulary import Vocabulary
from etude.api.export.gguf.writing import MARK, OWN_TYPES, check_type, round_as_written, write_gguf
from etude.api.export.probes import check_equal, logits_of, probe_inputs
from etude.api.export.prompting import runs_prompting, turn_ends
from etude.config.loading import replace
from etude.config.tree import Config
from etude.errors import UserError
from etude.loading.policies import load_tuned, merged, read_model, sketch_tuner
from etude.model.backend import choose_backend
from etude.model.loading import load_architecture, set_precision, sketch_network
from etude.model.quantization import make_plain
from etude.runs.checkpoints import Checkpoint
from etude.runs.opening import lineage

log = logging.getLogger("etude")

_THINKING = "enable_thinking"
"""llama.cpp gives this variable a value of its own, so the run's would count for nothing as a default."""


def export_gguf(config: Config, checkpoint: Checkpoint, out: Path, kind: str, *, overwrite: bool) -> None:
    """Writes the checkpoint's model to the file `out`, with its weights in the GGUF type `kind`."""
    check_type(kind)
    check_file_destination(out, MARK.encode(), overwrite)
    try:
        _export(replace(config, {"model.fast_path": False}), checkpoint, out, kind)
    except Unconvertible as cause:  # only the merge shows whether a tuner has parted the head from the embedding
        raise UserError(
            f"This model cannot be written as GGUF: {cause}. Export it as a folder, which llama.cpp's own "
            "convert_hf_to_gguf.py may be able to convert."
        ) from None


def _export(config: Config, checkpoint: Checkpoint, out: Path, kind: str) -> None:
    base, tokenizer = lineage(config)[-1].model.path, runs_prompting(config)[0]
    _check_convertible(config, base)
    Vocabulary.of(tokenizer, len(tokenizer))
    if _THINKING in (variables := config.data.chat_template_kwargs):
        fix_variable(tokenizer, _THINKING, variables[_THINKING])

    saved = read_model(checkpoint)  # read it now, since a run that is still going may prune it
    with file_written_whole(out) as file:
        tuned, probe = load_tuned(config, choose_backend("cpu", config.model.dtype)), probe_inputs(tokenizer, None)
        network = set_precision(tuned.policy.network, torch.float32)
        start = logits_of(network, probe)
        tuned.restore(checkpoint, saved)
        trained = logits_of(network, probe)
        check_equal(logits_of(make_plain(merged(tuned.tuner, torch.float32)), probe), trained)
        vocabulary, stops = Vocabulary.of(tokenizer, network.config.vocab_size), turn_ends(network, tokenizer, config)
        write_gguf(file, network, vocabulary, stops, kind, Path(base).name, checkpoint.step)
    said = f"Wrote step {checkpoint.step} to {out}, in {kind}: {out.stat().st_size / 2**20:,.0f} MB."
    if kind not in OWN_TYPES:
        log.info(said)
        return
    round_as_written(network, kind)
    error, learned = ((one - trained).abs().mean().item() for one in (logits_of(network, probe), start))
    log.info(f"{said} Rounding its weights moves the logits by {error:.2g} on average, and training by {learned:.2g}.")
    if kind != "f32" and error > learned / 2:
        log.warning("The rounding error is large beside what was learned. Score the file, or choose a wider type.")


def _check_convertible(config: Config, base: str) -> None:
    """Raises `Unconvertible` or `Unmergeable` for a run that no GGUF file can hold. It reads no weights."""
    if config.algorithm.kind == "reward_model":
        raise Unconvertible("it is a reward model")
    settings_of(load_architecture(base))
    tuner = sketch_tuner(config, torch.float32)
    tuner.check_mergeable()
    settings_of(tuner.network.config)  # a tuner may have added layers
    list(gguf_tensors(sketch_network(tuner.network.config, torch.float32), 1))
