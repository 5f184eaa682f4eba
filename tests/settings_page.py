"""Writes docs/settings.md from the config tree: python tests/settings_page.py"""

import json
from pathlib import Path

from etude.config.schema import choices_in, kinds_of, sections_in
from etude.config.tree import Config

PAGE = Path(__file__).parents[1] / "docs/settings.md"
OPENING = """# Settings

Every key, with its default. Write one in YAML, or as `section.key=value` on the command line. `kind` picks a variant,
and can stand for its section: `tuner=boft`. This page is made from the code by `tests/settings_page.py`.
"""


def tables(section, key):
    rows, inner = [], []
    for name, field in section.model_fields.items():
        if variants := sections_in(field.annotation):
            if name != "val_files":  # its entries are those of train_files, less the weight
                inner += [(variant, f"{key}.{name}".lstrip(".")) for variant in dict.fromkeys(variants)]
            if not field.description:
                continue
        elif name == "kind" and not field.description:
            continue
        default = "required" if field.is_required() else f"`{json.dumps(field.get_default(call_default_factory=True))}`"
        options = "" if variants or len(named := choices_in(field.annotation)) < 2 else f" One of: {', '.join(named)}."
        rows.append(f"| `{name}` | {default.replace(chr(34), '')} | {' '.join(field.description.split())}{options} |")
    if rows:
        kinds = f", kind {' or '.join(kinds_of(section))}" if kinds_of(section) else ""
        yield "\n".join(
            [f"## {key or 'At the top'}{kinds}\n", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""]
        )
    for variant, inner_key in inner:
        yield from tables(variant, inner_key)


def settings_page():
    return "\n".join([OPENING, *tables(Config, "")])


if __name__ == "__main__":
    PAGE.write_text(settings_page(), encoding="utf-8")
