"""Our side of compare_trl_supervised.py: the whole training loop, which pauses after it has logged a step."""

from typing import Any

from turns import Turns

import shardline
from shardline.lifecycle.steps import StepLoop
from shardline.monitor.logger import RunLogger


def main() -> None:
    turns = Turns()
    job = turns.job
    start = RunLogger.__init__
    write = RunLogger.write
    commit = StepLoop.commit_step
    trained_tokens = []

    def start_and_wait(*args: Any) -> None:
        start(*args)
        turns.wait()

    def commit_and_count(loop: StepLoop) -> Any:
        batch, metrics = commit(loop)
        trained_tokens.append(int(batch.lengths.sum()))
        return batch, metrics

    def write_and_wait(logger: RunLogger, step: int, metrics: dict[str, float], *batches: Any) -> None:
        write(logger, step, metrics, *batches)
        turns.end_step(
            trained_tokens.pop(),
            metrics["perf/max_memory_allocated_gb"],
            tokens_so_far=metrics["num_tokens"],
            loss=metrics["train/loss"],
            **{name: seconds for name, seconds in metrics.items() if name.startswith("timing_s/")},
        )

    RunLogger.__init__ = start_and_wait
    StepLoop.commit_step = commit_and_count
    RunLogger.write = write_and_wait
    shardline.train(
        {
            "model": {"path": job.model, "dtype": "float32"},
            "data": {"train": job.row_file},
            "train": {"method": job.algorithm, "steps": 10**6, "prompts_per_step": job.rows},
            "actor": {"lr": job.lr},
            "output": {"dir": job.folder, "save_every": 0},
        }
    )


if __name__ == "__main__":
    main()
