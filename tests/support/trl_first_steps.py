"""A script that takes one step with TRL's trainers for each job in a JSON file, and writes what they log.

It runs in a process of its own, because accelerate keeps global state.
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer


def first_step(job, folder):
    settings = {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "max_steps": 1,
        "per_device_train_batch_size": len(job["rows"]),
        "pad_to_multiple_of": None,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **job["settings"],
    }
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    tokenizer.chat_template = job["template"] or tokenizer.chat_template
    arguments = {"train_dataset": Dataset.from_list(job["rows"]), "processing_class": tokenizer}
    if job["method"] == "sft":
        trainer = SFTTrainer(job["model"], args=SFTConfig(**settings), **arguments)
    elif job["method"] == "dpo":
        reference = None
        if job["reference"]:
            reference = AutoModelForCausalLM.from_pretrained(job["reference"], dtype=torch.float32)
        trainer = DPOTrainer(job["model"], reference, DPOConfig(**settings), **arguments)
    else:
        trainer = RewardTrainer(job["model"], args=RewardConfig(**settings), **arguments)
    trainer.train()
    return trainer.state.log_history[0]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    jobs = json.loads((folder / "jobs.json").read_text())
    logs = {name: first_step(job, folder / "trl-run") for name, job in jobs.items()}
    (folder / "logs.json").write_text(json.dumps(logs))
