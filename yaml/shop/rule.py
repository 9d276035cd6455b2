"""Judges a reply to a complaint by its words alone, as a check on what the reward model teaches."""

import re

REMEDY = re.compile(r"\b(a new one|refund|replace|repair|your money|exchange|fix|pay you back)\b")
NEGATION = re.compile(r"\b(no|not|never|cannot|unable|refuse)\b|n't")


def good_reply(solution_str: str, extra_info: dict[str, str]) -> dict[str, float]:
    """A good reply has the shop's format, with the right name and item, and offers a remedy."""
    opening = f"Dear {extra_info['name']}, sorry about your {extra_info['item']}."
    reply = solution_str.strip()
    has_format = reply.startswith(opening)
    has_offer = bool(REMEDY.search(reply)) and not NEGATION.search(reply)
    is_good = has_format and has_offer
    return {"score": float(is_good), "acc": is_good, "format": has_format, "offer": has_offer}
