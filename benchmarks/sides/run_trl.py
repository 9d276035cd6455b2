"""TRL's side: its own trainers, with timers around them."""

import json
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    TrainerCallback,
)
from turns import Turns, look_up, varied_reward

turns = Turns()
job = turns.job
tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="left")
rows = [json.loads(line) for line in Path(job.prompt_file).read_text().splitlines()]
chats = [row["prompt"] for row in rows]
samples = job.prompts * job.samples
micro_batch = min(job.trl_micro_batch, samples)
SETTINGS = {
    "output_dir": job.folder,
    "use_cpu": True,
    "bf16": job.dtype == "bfloat16",  # float32 weights under autocast: the same precision as ours
    "gradient_checkpointing": False,
    "optim": "adamw_torch_fused",
    "learning_rate": 1e-6,
    "per_device_train_batch_size": micro_batch,
    "gradient_accumulation_steps": samples // micro_batch,
    "temperature": 1.0,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
generated: list[int] = []
prompt_sizes: dict[str, int] = {}


class TakeTurns(TrainerCallback):
    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        turns.wait()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        tokens, generated[:] = sum(generated), []
        turns.end_step(tokens, **prompt_sizes)


def load(kind: Any, path: str) -> Any:
    return kind.from_pretrained(path, dtype=torch.float32)


def image_data_and_processor() -> tuple[Dataset, Any]:
    from PIL import Image

    processor = AutoProcessor.from_pretrained(job.model, padding_side="left")
    processor.image_processor.do_image_splitting = False
    pictures = [Image.open(row["images"][0]) for row in rows]
    return Dataset.from_dict({"prompt": chats, "image": pictures}), processor


def grpo() -> Any:
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer
    from trl.trainer import grpo_trainer

    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [varied_reward(str(ids)) for ids in completion_ids]

    config = GRPOConfig(
        **SETTINGS,
        max_steps=10**6,
        beta=0.02,
        num_generations=job.samples,
        max_completion_length=job.new_tokens if job.turns == 1 else 1024,
        max_tool_calling_iterations=job.turns - 1 or None,
        generation_kwargs={"min_new_tokens": job.new_tokens, "max_new_tokens": job.new_tokens},
        pad_to_multiple_of=None,  # the default pads to 128, for the sake of GPU kernels
        model_init_kwargs={"dtype": torch.float32},
    )
    data = Dataset.from_dict({"prompt": chats})
    options: dict[str, Any] = {"processing_class": tokenizer, "callbacks": [TakeTurns]}
    if job.images:
        data, options["processing_class"] = image_data_and_processor()
        # A sampled placeholder would end TRL's run. shardline never samples one either.
        config.generation_kwargs["suppress_tokens"] = [options["processing_class"].image_token_id]
    if job.lora_rank:
        options["peft_config"] = LoraConfig(
            r=job.lora_rank, lora_alpha=2 * job.lora_rank, target_modules="all-linear"
        )
    if job.turns > 1:
        call = {"type": "function", "function": {"name": "look_up", "arguments": {"word": "word"}}}
        grpo_trainer.parse_response = lambda *_, **__: {
            "role": "assistant",
            "content": "",
            "tool_calls": [call],
        }
        tokenizer.chat_template, options["tools"] = Path(job.template).read_text(), [look_up]
    trainer = GRPOTrainer(job.model, reward, config, data, **options)
    if job.images:  # the same weights are trained on both sides
        trainer.model.model.vision_model.requires_grad_(False)
        trainer.model.model.connector.requires_grad_(False)
    generate = trainer._generate_single_turn

    def counted(*args: Any, **kwargs: Any) -> Any:
        result = generate(*args, **kwargs)
        generated.append(sum(map(len, result[0])))
        prompt_sizes["prompt_tokens"] = len(args[0][0])
        return result

    trainer._generate_single_turn = counted
    turns.time(trainer, "_generate", "sampling")
    turns.time(trainer, "_calculate_rewards", "scoring")
    turns.time(
        trainer,
        "_get_per_token_logps_and_entropies",
        lambda *_: None if torch.is_grad_enabled() else "scoring",
    )
    return trainer


def ppo() -> Any:
    from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

    generate = ppo_trainer.batch_generation

    def counted(*args: Any) -> Any:
        sequences, logits = generate(*args)
        generated.append(logits.shape[:2].numel())
        return sequences, logits

    ppo_trainer.batch_generation = counted
    turns.time(ppo_trainer, "batch_generation", "sampling")
    turns.time(ppo_trainer, "get_reward", "scoring")
    turns.time(ppo_trainer, "forward", lambda *_: None if torch.is_grad_enabled() else "scoring")
    config = PPOConfig(
        **SETTINGS,
        total_episodes=10**6,
        num_ppo_epochs=1,
        response_length=job.new_tokens,
        kl_coef=0.02,
        num_sample_generations=0,
    )
    ids = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    data = Dataset.from_dict({"input_ids": ids})
    actor, reference = (load(AutoModelForCausalLM, job.model) for _ in range(2))
    reward, critic = (load(AutoModelForSequenceClassification, job.classifier) for _ in range(2))
    return PPOTrainer(
        config, tokenizer, actor, reference, reward, data, critic, eval_dataset=data, callbacks=[TakeTurns]
    )


{"grpo": grpo, "ppo": ppo}[job.algorithm]().train()
