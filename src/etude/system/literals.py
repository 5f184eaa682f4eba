"""Parses a list or an object that is stored as text. Only literals are read, and no code is run."""

import ast
import json
import warnings
from typing import Any

_LONGEST_LITERAL = 1 << 20  # Python's parser needs hundreds of bytes for each character.


def unpack(value: Any) -> Any:
    """Returns the list or object that a string spells out, in JSON or as pandas writes it.

    Any other value is returned unchanged.
    """
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        if len(value) > _LONGEST_LITERAL:
            return value
    try:
        with warnings.catch_warnings(action="ignore"):
            # NumPy puts a line break between the items of an array, and no comma.
            literal = ast.literal_eval(value.strip().replace("}\n {", "}, {"))
            return json.loads(json.dumps(literal))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
