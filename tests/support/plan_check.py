"""The memory plan beside what one model really holds."""

import numpy as np

from shardline.config.load import load_config
from shardline.data.batch import Batch
from shardline.data.samples import Prompt, Sample
from shardline.parallel.mesh import Mesh
from shardline.plan.anatomy import model_sizes
from shardline.plan.estimate import MemoryEstimate, total
from shardline.plan.fitting import choose
from support.live_memory import LiveMemory
from support.models import sharded

PROMPT, RESPONSE, GROUP, TOKENS = 32, 112, 2, 512
SETTINGS = (
    f"data.max_prompt_tokens={PROMPT} rollout.max_new_tokens={RESPONSE} rollout.samples_per_prompt={GROUP} "
    f"train.max_tokens_per_rank={TOKENS} train.max_tokens_no_grad={TOKENS} "
    "algorithm.advantage=grpo kl.coef=0 memory.recompute=false memory.keep_gathered=false"
)


def full_length_batch(prompts, vocabulary):
    random = np.random.default_rng(0)

    def ids(count):
        return random.integers(3, vocabulary, count, dtype=np.int32)

    groups = [Prompt(position, position, ids(PROMPT)) for position in range(prompts)]
    return Batch([Sample(prompt, index, ids(RESPONSE)) for prompt in groups for index in range(GROUP)])


def planned_and_measured(path, overrides):
    """Per phase, the plan's bytes and this rank's peak of live tensor bytes."""
    config = load_config(None, [f"model.path={path}", *SETTINGS.split(), *overrides.split()])
    mesh = Mesh(config.parallel)
    estimate = MemoryEstimate(config, model_sizes(config), mesh.size, 2**36, mesh.device_kind)
    resources = choose(estimate)
    packs = 2 * mesh.size // mesh.tensor.size  # the peak comes with the second one, or a full pipeline
    packs *= 2 if config.parallel.pipeline > 1 else 1
    batch = full_length_batch(
        packs * TOKENS // (PROMPT + GROUP * RESPONSE), estimate.models["actor"].vocab_size
    )
    measured = {}
    with LiveMemory() as memory:
        model = sharded("actor", path, config, mesh, resources)
        model.state()  # creates Adam's state
        memory.take_peak()
        model.forward(batch, entropy=True)
        measured["old_log_prob"] = memory.take_peak()
        model.backward(batch, lambda _, output: output.log_probs.sum())
        model.step(1e-6, model.grad_norm())
        measured["update_actor"] = memory.take_peak()
    phases = estimate.phases(resources)
    return {name: (total(phases[name]), size) for name, size in measured.items()}


def worst_of_ranks(results):
    """Per phase, the plan's bytes over those of the fullest rank."""
    return {name: results[0][name][0] / max(result[name][1] for result in results) for name in results[0]}
