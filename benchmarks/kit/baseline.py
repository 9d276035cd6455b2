"""A GRPO step as one would first write it: transformers' `generate`, padded rows and whole logits."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardline.config.schema import Config
from shardline.runtime.device import claim_device, kind_of, peak_memory, reset_peak_memory, synchronize

MICRO_BATCH = 16


def baseline_steps(config: Config, steps: int) -> list[dict[str, float]]:
    """The same work and precision as the trainer's, under its metric names."""
    device, path, count = claim_device(), config.model.path, config.rollout.samples_per_prompt
    dtype, new = kind_of(device).compute_dtype(config.model.dtype), config.rollout.max_new_tokens
    actor, reference, sampler = (
        AutoModelForCausalLM.from_pretrained(path, dtype=kind).to(device)
        for kind in (torch.float32, dtype, dtype)
    )
    optimizer = torch.optim.AdamW(actor.parameters(), lr=config.actor.lr, fused=True)
    tokenizer = AutoTokenizer.from_pretrained(path, padding_side="left", pad_token="<|endoftext|>")
    texts = [json.loads(line)["prompt"] for line in Path(config.data.train[0]).read_text().splitlines()]
    texts = [text for text in texts[: config.train.prompts_per_step] for _ in range(count)]
    prompts = tokenizer(texts, padding=True, return_tensors="pt").to(device)
    mask = torch.nn.functional.pad(prompts.attention_mask, (0, new), value=1)
    parts, records = torch.arange(len(texts), device=device).split(MICRO_BATCH), []

    @contextmanager
    def phase(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        synchronize(device)
        records[-1][f"timing_s/{name}"] = time.perf_counter() - start

    def log_probs(model: Any, ids: Tensor, rows: Tensor) -> Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            output = model(ids[rows, :-1], mask[rows, :-1], logits_to_keep=new, use_cache=False)
        return output.logits.float().log_softmax(-1).gather(2, ids[rows, -new:, None])[..., 0]

    for _ in range(steps):
        records.append({"perf/total_num_tokens": float(mask.sum())})
        reset_peak_memory(device)
        with phase("step"):
            with phase("update_weights"):
                sampler.load_state_dict(actor.state_dict())
            with phase("gen"):
                lengths = {"max_new_tokens": new, "min_new_tokens": new}
                ids = sampler.generate(**prompts, **lengths, do_sample=True, top_k=0, pad_token_id=0)
            with phase("ref"), torch.no_grad():
                ref = torch.cat([log_probs(reference, ids, rows) for rows in parts])
            with phase("update_actor"):
                scores = torch.rand(len(texts) // count, count, device=device)
                advantages = ((scores - scores.mean(1, True)) / scores.std(1, keepdim=True)).view(-1, 1)
                for rows in parts:
                    now = log_probs(actor, ids, rows)
                    kl = (ref[rows] - now).exp() - (ref[rows] - now) - 1
                    losses = config.kl.coef * kl - advantages[rows] * (now - now.detach()).exp()
                    (losses.sum() / ref.numel()).backward()
                torch.nn.utils.clip_grad_norm_(actor.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        records[-1]["perf/max_memory_allocated_gb"] = peak_memory(device) / 2**30
    return records
