"""Prints what `etude eval` finds."""

from typing import Any

from rich.console import Console
from rich.table import Table

from etude.runs.display import plain


def print_scores(scores: dict[str, Any]) -> None:
    paired, console = "difference" in scores, Console()
    columns = [f"step {scores['step']}", "start", "difference"] if paired else ["score"]
    table = Table("source", "tasks", "measure", *columns, box=None, pad_edge=False)
    sources = scores["sources"]
    for source, source_scores in [*([("all", scores)] if len(sources) > 1 else []), *sources.items()]:
        for row, name in enumerate(name for name in source_scores if name == "reward" or name.startswith("pass@")):
            cells = [_shown(source_scores[name])]
            if paired:
                cells += [_shown(source_scores["start"][name]), _shown(source_scores["difference"][name], sign="+")]
            table.add_row(*(["", ""] if row else [plain(source), f"{source_scores['tasks']:,}"]), name, *cells)
    console.width = max(console.width, 120) if not console.is_terminal else console.width
    console.print(table)
    drawn = f"Sampled at temperature {scores['temperature']:g}, {scores['samples']} per task"
    notes = [
        f"{drawn if scores['temperature'] else 'Greedy; add --samples 8 for pass@k'}. Brackets hold 95% intervals.",
        f"A reward of {scores['passing']:g} or more passes. {scores['cut_off']:.0%} of replies were cut off.",
    ]
    if scores["unscored"]:
        notes.append(f"{scores['unscored']:,} replies got no reward, and are left out.")
    print("", *notes, sep="\n")


def _shown(interval: dict[str, float | None] | None, sign: str = "") -> str:
    if interval is None:
        return "none"
    bounds = "" if interval["low"] is None else f" ({interval['low']:{sign}.3f}, {interval['high']:{sign}.3f})"
    return f"{interval['mean']:{sign}.3f}{bounds}"
