"""Times the torch engine on a few long responses, with and without speculative decoding."""

import argparse
import time
from dataclasses import replace

import numpy as np
import torch

from shardline.config.resources import Resources
from shardline.config.schema import Config, ModelConfig
from shardline.engine.builtin.engine import TorchEngine
from shardline.engine.fixed_requests import FixedRequests
from shardline.engine.interface import Request, SamplingParams
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import local_shards
from shardline.rendering.tokenizer import load_tokenizer, stop_ids
from shardline.weights.building import materialize, stored_tensors
from shardline.weights.loading import StoredModel

QUESTION = (
    "A shop sells 48 pens in April and half as many in May. How many is that in all? Reason step by step."
)


TRIALS = 3


def start_engine(path: str) -> TorchEngine:
    stored = StoredModel(path)
    model = stored.empty(torch.float32, None).model
    materialize(model, torch.device("cpu"))
    weights = stored_tensors(model)
    stored.fill(weights)

    config = Config(model=ModelConfig(path))
    engine = TorchEngine(config, Mesh(config.parallel), load_tokenizer(path), Resources())
    engine.update_weights(local_shards(weights.items()))
    return engine


def timed_run(engine: TorchEngine, requests: list[Request], drafting: bool) -> tuple[float, dict]:
    """Returns the seconds that the requests took, and the ids of each response by its key."""
    engine.config = replace(engine.config, drafting=drafting)
    source = FixedRequests(list(requests))
    start = time.perf_counter()
    engine.run(source)
    seconds = time.perf_counter() - start
    return seconds, {key: response.ids.tolist() for key, response in source.responses.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--responses", type=int, default=1)
    options = parser.parse_args()

    engine = start_engine(options.model)
    messages = [{"role": "user", "content": QUESTION}]
    chat = engine.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    prompt = np.array(chat["input_ids"], np.int32)
    sampling = SamplingParams(256, stop_ids=stop_ids(options.model, engine.tokenizer))
    engine.run(
        FixedRequests([Request(0, prompt, 0, SamplingParams(2))])
    )  # the first run prepares the weights

    plain_total = 0.0
    drafting_total = 0.0
    for trial in range(TRIALS):
        requests = [Request(key, prompt, 100 * trial + key, sampling) for key in range(options.responses)]
        plain_seconds, plain_ids = timed_run(engine, requests, drafting=False)
        drafting_seconds, drafting_ids = timed_run(engine, requests, drafting=True)
        if plain_ids != drafting_ids:
            raise SystemExit("Drafting changed the ids.")
        plain_total += plain_seconds
        drafting_total += drafting_seconds
    speedup = plain_total / drafting_total
    print(f"Without: {plain_total:.1f} s. With drafting: {drafting_total:.1f} s. {speedup:.2f}x.")


if __name__ == "__main__":
    main()
