import json
import logging

import pytest

from shardline.config.schema import Config, KlConfig, RolloutConfig
from shardline.monitor.health import Health

CONFIG = Config(kl=KlConfig(warn=0.5, halt=2))
FINE = {
    "critic/score/max": 1,
    "critic/score/min": 0,
    "critic/advantages/max": 1,
    "critic/advantages/min": -1,
    "response_length/clip_ratio": 0.2,
    "actor/entropy": 2,
    "actor/ref_kl": 0.1,
    "training/rollout_logprob_gap/mean": 0.01,
    "training/nonfinite_in_a_row": 0,
}


@pytest.fixture
def warnings(monkeypatch):
    """Straight from the logger, which a run earlier in this process may have cut off from pytest's."""
    messages, handler, logger = [], logging.Handler(), logging.getLogger("shardline")
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(logger, "handlers", [handler])
    return messages


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"critic/score/min": 1}, "every response scored 1"),
        ({"critic/advantages/max": 0, "critic/advantages/min": 0}, "every advantage is 0"),
        ({"response_length/clip_ratio": 0.9}, "90% of the responses were cut off"),
        ({"actor/entropy": 0.1}, "entropy has collapsed from 2 to 0.1"),
        ({"training/rollout_logprob_gap/mean": 0.3}, "drifting apart"),
        ({"actor/ref_kl": 0.6}, "above kl.warn"),
        ({"actor/early_stop": 1}, "kl.early_stop"),
        ({"critic/nonfinite_updates": 2}, "2 of the critic's updates"),
    ],
)
def test_each_warning_is_given_once_in_a_while(warnings, change, words):
    health = Health(CONFIG)
    assert health.review(1, FINE) is None
    assert not warnings
    assert not any(health.review(step, FINE | change) for step in range(2, 60))
    assert [message.partition(":")[0] for message in warnings] == ["Step 2", "Step 52"]
    assert words in warnings[0]


def test_responses_of_a_fixed_length_are_not_called_cut_off(warnings):
    Health(Config(rollout=RolloutConfig(ignore_eos=True))).review(1, FINE | {"response_length/clip_ratio": 1})
    assert not warnings


@pytest.mark.parametrize(
    ("change", "words"),
    [({"actor/ref_kl": 2.5}, "above kl.halt"), ({"training/nonfinite_in_a_row": 3}, "non-finite gradient")],
)
def test_a_halt_says_what_to_change(change, words):
    health = Health(CONFIG)
    message = health.review(1, FINE | change)
    assert words in message
    assert "actor.lr" in message
    assert health.good_until(1) < 1


def test_trouble_is_traced_to_the_weights_that_caused_it_also_after_a_resume():
    health, good_until = Health(CONFIG), []
    for step, kl in enumerate([0, 0.1, 0.2, 0.6, 0.9, 0.3], 1):
        health.review(step, FINE | {"actor/ref_kl": kl})
        state, health = json.dumps(health.state_dict()), Health(CONFIG)
        health.load_state_dict(json.loads(state))
        good_until.append(health.good_until(step))
    assert good_until == [1, 2, 3, 2, 2, 6]  # step 4 sampled from what step 3 left
    assert health.first_entropy == 2
