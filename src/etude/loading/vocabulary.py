"""Finds, before any weights are loaded, a token that a run uses and the model's embedding has no row for."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from etude.chat.prompts import PromptRenderer
from etude.chat.transcripts import Transcriber
from etude.config.tree import Config
from etude.model.vocabulary import missing_row
from etude.runs.opening import lineage
from etude.types import Task


def check_tokens_are_embedded(
    config: Config,
    architecture: Any,
    tokenizer: Any,
    renderer: PromptRenderer,
    transcriber: Transcriber | None,
    tasks: Iterable[Task],
) -> None:
    """A spare token does no harm while nothing uses it, and some published tokenizers have one."""
    rows = architecture.get_text_config().vocab_size
    if not (spare := {token for token in tokenizer.get_vocab().values() if token >= rows}):
        return
    for adapter in filter(None, (earlier.model.adapter for earlier in lineage(config))):
        from etude.tuners.peft_layers import adapters_vocabulary

        rows = max(rows, adapters_vocabulary(adapter) or 0)
    spare = {token for token in spare if token >= rows}.difference([getattr(architecture, "image_token_id", None)])
    # Only a template or a bare prompt can write a special token, and one task shows what the template writes.
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    for task in islice(tasks, 1 if spare <= special and renderer.has_template else None) if spare else ():
        paths = [path for one in transcriber.group(task).episodes for path in one.trajectories] if transcriber else []
        for tokens in (renderer.render(task).tokens, [tokenizer.eos_token_id], *(path.tokens for path in paths)):
            if used := spare.intersection(tokens):
                raise missing_row(min(used), rows, tokenizer.convert_ids_to_tokens(min(used)))
