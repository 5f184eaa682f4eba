"""Rewords the advice in a command's messages, so that it names the page's controls and not the command's flags."""

import re

_REWORDINGS = {
    r" Set it in the config, or add \S+ to the command\.": "",
    r"add --overwrite": "tick “Replace an earlier export”",
    r"--overwrite": "“Replace an earlier export”",
    r"without --adapter": "as a whole model",
    r"Add --quantize (\w+)": r"Choose the precision \1",
    r"--(?:dtype|quantize) (\w+)": r"The precision \1",
    r"`etude export (.+) FOLDER --checkpoint (\d+)` writes": r"an export of step \2 of \1 is written to",
    r"To continue: etude train .*": "Resume goes on from there.",
}


def for_the_page(message: str) -> str:
    for pattern, words in _REWORDINGS.items():
        message = re.sub(pattern, words, message)
    return message
