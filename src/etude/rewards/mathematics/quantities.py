"""Reads a plain number exactly, with its percent sign or unit."""

import re
from dataclasses import dataclass
from fractions import Fraction

from etude.rewards.mathematics.notation import as_words

_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d{0,2}(?: \d{3})+|\d+)(?:\.\d+)?|\.\d+)"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?) ?(?:"
    rf"(?:(?P<whole>\d+) ?)?\\frac ?\{{ ?(?P<top>-?{_DECIMAL}) ?\}} ?\{{ ?(?P<bottom>-?{_DECIMAL}) ?\}}"
    rf"|(?:(?P<whole_before_slash>\d+) (?=\d{{1,2}}/))?(?P<above>{_DECIMAL}) ?/ ?(?P<below>-?{_DECIMAL})"
    r"|(?P<integer>\d*)\.(?P<fixed>\d*)\\(?:overline|bar) ?\{(?P<repeating>\d+)\}"
    rf"|(?P<decimal>{_DECIMAL})(?:[eE](?P<power>[-+]?\d{{1,3}})"
    r"| ?(?:\\times|\\cdot|\*|x) ?10\^\{(?P<power_of_ten>[-+]?\d{1,3})\})?"
    r")(?P<percent> ?\\%)?"
)
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_UNITS = {
    spelling: spellings.split()[0]
    for spellings in (
        *("mm millimeter millimetre", "cm centimeter centimetre", "m meter metre", "km kilometer kilometre"),
        *("in inch inches", "ft foot feet", "yd yard", "mi mile", "mg milligram", "g gram", "kg kilogram"),
        *("lb pound", "oz ounce", "ml milliliter millilitre", "l liter litre", "gal gallon", "mph", "kph"),
        *("s sec second", "min minute", "h hr hour", "day", "week", "month", "yr year", "am", "pm"),
        *("dollar usd", "cent", "deg degree", "rad radian", "kb kilobyte", "mb megabyte", "gb gigabyte"),
    )
    for spelling in spellings.split()
}
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:or|not|plus|minus|squared|cubed|factorial|root|power|halves|thirds?|fourths?|fifths?|tenths?|"
    r"sin|cos|tan|log|ln|exp)\b"
)
_SUFFIX = re.compile(r"(?:[^\W\d_]|[ ./'-]|(?<=[a-z])\^\{-?[123]\})+")
_METRES = ("m", "m^{2}", "m^{3}", "m/s")
_ROUNDED_DIGITS = 6


@dataclass(frozen=True)
class Quantity:
    value: Fraction
    percent: bool = False
    unit: str | None = None
    """This is set only for a unit whose spellings are all known. Any other word after a number is ignored."""
    places: int | None = None
    """This is the number of decimal places, if the number is written as a decimal."""

    def matches(self, other: "Quantity") -> bool:
        """True if two quantities are equal. 28% equals both 28 and 0.28, since data sets write it either way."""
        if self.unit and other.unit and self.unit != other.unit:
            return False
        if self.value == other.value or self._is_rounding_of(other) or other._is_rounding_of(self):
            return True
        percent, plain = (self, other) if self.percent else (other, self)
        return self.percent != other.percent and percent.value == 100 * plain.value

    @property
    def tolerance(self) -> Fraction:
        """Returns how far a non-terminating value may be from this one: zero, unless this has many decimals."""
        if self.places is None or self.places < _ROUNDED_DIGITS:
            return Fraction(0)
        enough_digits = abs(self.value) * 10**self.places >= 10 ** (_ROUNDED_DIGITS - 1)
        # The second bound is for a gold answer that was printed from a float.
        return max(Fraction(1, 2 * 10**self.places), abs(self.value) / 10**15) if enough_digits else Fraction(0)

    def _is_rounding_of(self, other: "Quantity") -> bool:
        denominator = other.value.denominator
        endless = pow(10, denominator.bit_length(), denominator) != 0
        return endless and abs(self.value - other.value) <= self.tolerance


def read_quantity(text: str) -> Quantity | None:
    """Parses normalized `text` as a quantity, or returns None if it holds anything more."""
    match = _NUMBER.match(text)
    if match is None:
        return None
    suffix = text[match.end() :]
    if suffix and not is_unit(suffix):
        return None
    try:
        value = _value(match)
    except ZeroDivisionError:
        return None
    words = as_words(suffix).lower().replace(".", "").split()
    while words and words[0] in _SCALES:
        value *= _SCALES[words.pop(0)]
    unit = _known_unit(words[0]) if len(words) == 1 else None
    places = len(match[0].partition(".")[2]) if match[0] == f"{match['sign']}{match['decimal']}" else None
    return Quantity(-value if match["sign"] == "-" else value, bool(match["percent"]), unit, places)


def is_unit(suffix: str) -> bool:
    """True if the text after a number is words. In `2x`, `2 ab` and `2\\text{i}` it is mathematics."""
    words = as_words(suffix).lower()
    if not _SUFFIX.fullmatch(words) or _CHANGES_THE_VALUE.search(words) or words in ("i", "e"):
        return False
    first = re.match(r"[ /-]*([^\W\d_]*)", words.replace(".", ""))
    assert first is not None
    if "\\text{" in suffix:
        return suffix.lstrip(" /").startswith("\\text{")
    if len(first[1]) == 1 and first[1].isascii():
        return words.startswith(first[1]) and first[1] in _UNITS and (suffix[0] == " " or words in _METRES)
    if _known_unit(first[1]) or first[1] in ("st", "nd", "rd", "th", "sq", "of", "per") or not first[1].isascii():
        return not re.match("[α-ω]", first[1])
    return len(first[1]) > 2 and (suffix[0] in " /-" or len(first[1]) > 3)


def _known_unit(word: str) -> str | None:
    return _UNITS.get(word) or (_UNITS.get(word.removesuffix("s")) if len(word) > 2 else None)


def _value(match: re.Match[str]) -> Fraction:
    def part(*names: str) -> Fraction:
        digits = next((match[name] for name in names if match[name]), "0")
        return Fraction(digits.replace(",", "").replace(" ", ""))

    if match["decimal"]:
        return part("decimal") * Fraction(10) ** int(part("power", "power_of_ten"))
    if match["repeating"]:
        tail = part("repeating") / (Fraction(10) ** len(match["repeating"]) - 1)
        return part("integer") + (part("fixed") + tail) / Fraction(10) ** len(match["fixed"])
    return part("whole", "whole_before_slash") + part("top", "above") / part("bottom", "below")
