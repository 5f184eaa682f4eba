"""Gives an export its base model's own config and tokenizer files, changed only where the run changed them.

transformers saves these files in its newest form, which older versions and other programs refuse or silently misread.
With the base's own files, an export opens wherever its base does.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import transformers

from etude.model.loading import find_file, load_architecture

_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)
_NOT_SETTINGS = ("_name_or_path", "transformers_version")


def keep_base_configs(base: str, folder: Path) -> None:
    """Rewrites the config files that transformers saved in `folder` as the base's, with the settings that differ."""
    if (file := find_file(base, "config.json")) is not None:
        saved = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict()
        _write(folder / "config.json", _without_code(_patched(_read(file), load_architecture(base).to_dict(), saved)))
    generation = folder / "generation_config.json"
    if generation.is_file() and (file := find_file(base, generation.name)) is not None:
        _write(generation, _read(file) | {"eos_token_id": _read(generation).get("eos_token_id")})


def copy_tokenizer(source: str, tokenizer: Any, folder: Path) -> None:
    """Copies the files that `tokenizer` was loaded from, with its present chat templates in place of theirs."""
    for name in {*_TOKENIZER_FILES, *tokenizer.vocab_files_names.values()}:
        if (file := find_file(source, name)) is not None:
            shutil.copyfile(file, folder / name)
    settings = folder / "tokenizer_config.json"
    if settings.is_file() and "auto_map" in (own := _read(settings)):
        _write(settings, _without_code(own))
    if not (templates := tokenizer.chat_template):
        return
    named = templates if isinstance(templates, dict) else {"default": templates}
    for name, template in named.items():
        path = folder / ("chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja")
        path.parent.mkdir(exist_ok=True)
        path.write_text(template, encoding="utf-8", newline="")
    # Older programs look for the template in these two files alone.
    listed = [{"name": name, "template": text} for name, text in named.items()] if named is templates else templates
    if settings.is_file() and (own := _read(settings)).get("chat_template") not in (None, listed):
        _write(settings, own | {"chat_template": listed})
    if named is not templates and find_file(source, "chat_template.json"):
        _write(folder / "chat_template.json", {"chat_template": templates})


def _patched(written: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """Applies to a config as `written` the changes from `before`, which is how it loads, to `after`."""
    patched = {key: value for key, value in written.items() if key in after or key not in before}
    for key, value in after.items():
        if key in _NOT_SETTINGS or value == before.get(key):
            continue
        if key == "dtype":
            patched |= dict.fromkeys({"dtype", "torch_dtype"}.intersection(written) or ["dtype"], value)
        elif not (key.endswith("_config") and isinstance(value, dict) and isinstance(before.get(key), dict)):
            patched[key] = value
        elif isinstance(written.get(key), dict):
            patched[key] = _patched(written[key], before[key], value)
        elif key == "text_config":  # an older config has these settings at its top level
            patched = _patched(patched, before[key], value)
    return patched


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    """Drops the names of the base's own Python files, which the run did not use and the export does not hold.

    With them, `trust_remote_code=True` would open the base, and fail on the export.
    """
    return {key: value for key, value in settings.items() if key != "auto_map"}


def _read(file: str | Path) -> dict[str, Any]:
    return dict(json.loads(Path(file).read_bytes()))


def _write(file: Path, settings: dict[str, Any]) -> None:
    file.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
