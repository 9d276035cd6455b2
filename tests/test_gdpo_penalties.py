"""A run says at start-up which penalties `algorithm.gdpo_keys` leaves out of the reward."""

import pytest

from shardline.config.load import from_dict

GDPO = {
    "algorithm.advantage": "gdpo",
    "algorithm.gdpo_keys": ["format", "accuracy"],
    "rollout.samples_per_prompt": 4,
    "kl.coef": 0.1,
}
OVERLONG = {"reward.overlong_tokens": 8}


@pytest.mark.parametrize(
    ("overrides", "ignored"),
    [
        ({}, ["The KL penalty (kl.coef=0.1)"]),
        (OVERLONG, ["The KL penalty (kl.coef=0.1)", "reward.overlong_tokens"]),
        (OVERLONG | {"kl.coef": 0}, ["reward.overlong_tokens"]),
        ({"kl.placement": "loss"}, []),
        (OVERLONG | {"algorithm.gdpo_keys": []}, []),  # the penalties are then one more reward
    ],
)
def test_each_ignored_penalty_is_named(caplog, overrides, ignored):
    from_dict(GDPO | overrides)
    assert [message.partition(" has no effect")[0] for message in caplog.messages] == ignored
