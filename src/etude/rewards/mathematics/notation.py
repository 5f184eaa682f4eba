"""Normalizes the many ways of writing an answer to plain LaTeX."""

import re
import unicodedata

_SYMBOLS = str.maketrans(
    dict.fromkeys("−–‐‑﹣", "-")
    | {"×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": "/", "⁄": "/", "±": r"\pm ", "∓": r"\mp ", "π": r"\pi "}
    | {"∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∪": r"\cup ", "∅": r"\emptyset "}
    | {"∈": r"\in ", "°": r"^\circ ", "º": r"^\circ ", "\u200b": "", "。": "."}
)
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_TEXT_COMMAND = r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:rm|it|sf)|mbox)\s*\{"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=[\w)}])\*\*(?=[\w(-])", "^"),
        (r"\*\*|`|(?<!\\)\\[()\[\]]|\\?[$€£¥₹₩₽]", ""),
        (r"\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])\.?|\\displaystyle|\\!\s*", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
        (r"\s+", " "),
        (r" ?\{ ?, ?\} ?", ","),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"\\(?:mathbf|boldsymbol|bm) ?\{([^{}]*)\}", r"\1"),
        (_TEXT_COMMAND, r"\\text{"),
        (r"\\text\{ ?\}", ""),
        (r"\\text\{([ei])\}", r" \1"),
        (r"(?<=\d)\^(?:\{\\text\{(st|nd|rd|th)\}\}|\\text\{(st|nd|rd|th)\}|\{(st|nd|rd|th)\})", r"\1\2\3"),
        (r"\\text\{ ?([-+]?\d[^{}]*|[,;]|and|or|\\?%) ?\}", r" \1 "),
        (r"\^ ?(?:\\circ|\{ ?\\circ ?\})(?: ?(?:[CF]\b|\\text\{ ?[CF]\}))?|\\degree", " degrees"),
        (r"\\?%|(?:\\text\{ ?)(?:percent|pct) ?\}|\b(?:per ?cent|percentage|pct)\b", r"\\%"),
        (r"(?:√|(?<![\\a-z])sqrt) ?(?:\(([^()]*)\)|\{([^{}]*)\}|(\d+|[a-z]))", r"\\sqrt{\1\2\3}"),
        (r"(?<![\\a-zA-Z])pi\b", r"\\pi"),
        (r"\+/-", r"\\pm "),
        (r"\^(-?\d+)", r"^{\1}"),
        (r"\s+", " "),
    )
]


def normalize(text: str) -> str:
    if not text.isascii():
        text = _SUPERSCRIPT.sub(lambda match: f"^{{{_compatible(match[0])}}}", text)
        text = _VULGAR_FRACTION.sub(lambda match: r"\frac{{{}}}{{{}}}".format(*_compatible(match[0]).split("⁄")), text)
        text = _compatible(text.translate(_SYMBOLS))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip(' "“”*').rstrip(" .,;")


def as_words(text: str) -> str:
    """Returns normalized text without its `\\text{}` wrappers."""
    return re.sub(r"\\text\{([^{}]*)\}", r"\1", text).strip(" .")


def _compatible(text: str) -> str:
    return unicodedata.normalize("NFKC", text)
