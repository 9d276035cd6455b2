"""TRL's side of compare_trl_supervised.py: its own trainers, which pause after they have logged a step."""

import json
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer
from trl.trainer import utils
from turns import Turns

turns = Turns()
job = turns.job
trained_per_pass: list[int] = []


class TakeTurns(TrainerCallback):
    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        turns.wait()

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        trained = sum(trained_per_pass)
        trained_per_pass.clear()
        turns.end_step(trained, tokens_so_far=logs["num_tokens"], loss=logs["loss"])


def make_trainer() -> Any:
    settings = {
        "output_dir": job.folder,
        "use_cpu": True,
        "bf16": False,
        "model_init_kwargs": {"dtype": torch.float32},
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "learning_rate": job.lr,
        "max_steps": 10**6,
        "per_device_train_batch_size": job.trl_micro_batch,
        "gradient_accumulation_steps": job.rows // job.trl_micro_batch,
        "pad_to_multiple_of": None,  # The default pads to 128, for the sake of GPU kernels.
        "max_length": None,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    rows = [json.loads(line) for line in Path(job.row_file).read_text().splitlines()]
    arguments = {"train_dataset": Dataset.from_list(rows), "callbacks": [TakeTurns]}
    if job.algorithm == "sft":
        settings["packing"] = True
        settings["max_length"] = job.trl_rows_per_pack * (job.prompt_tokens + job.answer_tokens)
        settings["per_device_train_batch_size"] //= job.trl_rows_per_pack
        return SFTTrainer(job.model, args=SFTConfig(**settings), **arguments)
    if job.algorithm == "dpo":
        return DPOTrainer(job.model, args=DPOConfig(**settings), **arguments)
    return RewardTrainer(job.model, args=RewardConfig(**settings), **arguments)


def count_trained(inputs: dict[str, torch.Tensor]) -> int:
    """Returns the number of tokens that get a loss. For a reward model, that is one per text."""
    if job.algorithm == "sft":
        return int((inputs["labels"][:, 1:] != -100).sum())
    if job.algorithm == "dpo":
        return int(inputs["completion_mask"].sum())
    return len(inputs["input_ids"])


def main() -> None:
    if job.skip_prompt_logits:
        # In this module the function only decides which tokens get logits. The kernel stays the CPU's.
        assert hasattr(utils, "_use_triton")
        utils._use_triton = lambda device: True
    trainer = make_trainer()
    compute_loss = trainer.compute_loss

    def count_and_compute_loss(model: Any, inputs: dict[str, torch.Tensor], **kwargs: Any) -> Any:
        trained_per_pass.append(count_trained(inputs))
        return compute_loss(model, inputs, **kwargs)

    trainer.compute_loss = count_and_compute_loss
    trainer.train()


if __name__ == "__main__":
    main()
