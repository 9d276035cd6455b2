"""Log-probs, values and gradients of vision-language models on every layout, against plain transformers."""

import pytest

from support.image_cases import Case, check_cases
from support.ranks import on_ranks
from support.tiny_vision import VISION_FAMILIES

ALL_ROLES = ("actor", "critic", "reference")
SMALL = {"max_tokens": 40, "max_tokens_no_grad": 40}


def every_family(tiny_vision, **settings):
    return [
        Case(tiny_vision(family), train_vision, **settings)
        for family in VISION_FAMILIES
        for train_vision in (False, True)
    ]


def test_every_family_on_one_rank(tiny_vision):
    on_ranks(1, check_cases, every_family(tiny_vision))


@pytest.mark.sweep
def test_every_family_on_four_ranks_with_ulysses(tiny_vision):
    cases = every_family(tiny_vision, layout={"sequence": 2}, roles=ALL_ROLES)
    cases += every_family(tiny_vision, layout={"sequence": 4}, resources=SMALL)
    on_ranks(4, check_cases, cases)
