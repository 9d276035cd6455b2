"""Placeholders carry tokens through a chat template that must not be tokenized from the template's output.

    @@shardline-3@@           Span 3 of a conversation: tokens that the policy sampled. Decoding and
                              encoding them again could give other ids.
    @@shardline-x3c2f733e@@   Escaped text, in hexadecimal: here "</s>" from a tool's result. It is spelled
                              out in ordinary tokens, so that it cannot forge a turn.

Their characters survive any template, including one that writes JSON.
"""

import re

PREFIX = "@@shardline-"
PATTERN = re.compile(rf"{PREFIX}(?:(?P<span>[0-9]{{1,9}})|x(?P<escaped>(?:[0-9a-f]{{2}})+))@@")


def for_span(index: int) -> str:
    return f"{PREFIX}{index}@@"


def for_text(text: str) -> str:
    return f"{PREFIX}x{text.encode().hex()}@@"


def text_of(placeholder: re.Match[str]) -> str:
    """Returns the text that a placeholder escapes. A span's placeholder is returned as it is."""
    if not placeholder["escaped"]:
        return placeholder[0]
    return bytes.fromhex(placeholder["escaped"]).decode(errors="replace")


def unescape(text: str) -> str:
    return PATTERN.sub(text_of, text)
