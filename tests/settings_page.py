"""Writes docs/settings.md from the config tree: python tests/settings_page.py"""

import json
import re
from collections import defaultdict
from pathlib import Path

from etude.config.schema import choices_in, kinds_of, sections_in
from etude.config.tree import Config

PAGE = Path(__file__).parents[1] / "docs/settings.md"
OPENING = """# Settings

Every key, with its default. Write one in YAML, or as `section.key=value` on the command line. `kind` picks a variant,
and can stand for its section: `tuner=boft`. A key that several kinds share is described under the first of them, and
named under the others. This page is made from the code by `tests/settings_page.py`.
"""


def row_of(name, field):
    """Returns the key's row, or None if its own tables say all that there is to say."""
    variants = sections_in(field.annotation)
    if (variants or name == "kind") and not field.description:
        return None
    default = "required" if field.is_required() else f"`{json.dumps(field.get_default(call_default_factory=True))}`"
    options = "" if variants or len(named := choices_in(field.annotation)) < 2 else f" One of: {', '.join(named)}."
    return f"| `{name}` | {default.replace(chr(34), '')} | {' '.join(field.description.split())}{options} |"


def tables(section, key, shown):
    """Yields the section's table, and those of the sections in it.

    A key that several kinds share is described once. `shown` maps each such key to a link to where that was.
    """
    kinds = kinds_of(section)
    title = f"{key or 'At the top'}{', kind ' * bool(kinds)}{' or '.join(kinds)}"
    anchor = re.sub(r"[.,]", "", title).replace(" ", "-")
    rows, shared, inner = [], defaultdict(list), []
    for name, field in section.model_fields.items():
        row, variants = row_of(name, field), tuple(dict.fromkeys(sections_in(field.annotation)))
        if kinds and name != "kind":
            link = f"[`{kinds[0]}`](#{anchor})"
            if (first := shown.setdefault((key, name, row, variants), link)) != link:
                shared[first].append(f"`{name}`")
                continue
        rows += [row] if row else []
        if name != "val_files":  # its entries are those of train_files, less the weight
            inner += [(variant, f"{key}.{name}".lstrip(".")) for variant in variants]
    table = ["\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows])] if rows else []
    also = [f"It also has these keys of {link}: {', '.join(names)}." for link, names in shared.items()]
    if table or also:
        yield "\n\n".join([f"## {title}", *table, *also]) + "\n"
    for variant, inner_key in inner:
        yield from tables(variant, inner_key, shown)


def settings_page():
    return "\n".join([OPENING, *tables(Config, "", {})])


if __name__ == "__main__":
    PAGE.write_text(settings_page(), encoding="utf-8")
