"""Times the torch engine on the last long responses of a real model, with drafting and without."""

import argparse
import time
from dataclasses import replace

import numpy as np
import torch

from shardline.config.resources import Resources
from shardline.config.schema import Config, ModelConfig
from shardline.engine.builtin.engine import TorchEngine
from shardline.engine.interface import Request, SamplingParams
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import held_shards
from shardline.rendering.tokenizer import load_tokenizer, stop_ids
from shardline.rollout.feeds import OneTurn
from shardline.weights.building import materialize, stored_tensors
from shardline.weights.loading import StoredModel

QUESTION = (
    "A shop sells 48 pens in April and half as many in May. How many is that in all? Reason step by step."
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--responses", type=int, default=1)
    options = parser.parse_args()
    config, tokenizer, stored = (
        Config(model=ModelConfig(options.model)),
        load_tokenizer(options.model),
        StoredModel(options.model),
    )
    materialize(model := stored.empty(torch.float32, None).model, torch.device("cpu"))
    stored.fill(weights := stored_tensors(model))
    engine = TorchEngine(config, Mesh(config.parallel), tokenizer, Resources())
    engine.update_weights(held_shards(weights.items()))
    chat = tokenizer.apply_chat_template([{"role": "user", "content": QUESTION}], add_generation_prompt=True)
    prompt, sampling = (
        np.array(chat["input_ids"], np.int32),
        SamplingParams(256, stop_ids=stop_ids(options.model, tokenizer)),
    )
    engine.run(OneTurn([Request(0, prompt, 0, SamplingParams(2))]))  # prepares the weights
    seconds, ids = {False: 0.0, True: 0.0}, {}
    for trial in range(3):
        for drafting in seconds:
            engine.config = replace(engine.config, drafting=drafting)
            feed = OneTurn(
                [Request(key, prompt, 100 * trial + key, sampling) for key in range(options.responses)]
            )
            start = time.perf_counter()
            engine.run(feed)
            seconds[drafting] += time.perf_counter() - start
            ids[drafting] = {key: response.ids.tolist() for key, response in feed.responses.items()}
        if ids[False] != ids[True]:
            raise SystemExit("Drafting changed the ids.")
    plain, drafted = seconds[False], seconds[True]
    print(f"Without: {plain:.1f} s. With drafting: {drafted:.1f} s. {plain / drafted:.2f}x.")


if __name__ == "__main__":
    main()
